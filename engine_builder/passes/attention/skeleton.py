"""Finds the two matmuls of an attention layer, and the steps between them.

    Softmax(softcap(MatMul(q, k) * scale) + bias + mask) @ v     [batch, heads, length, ...]

The matmuls may have the heads folded into the batch. `terms.py` works out what the steps add.
"""

import math
from dataclasses import dataclass, field

from ....plugins.checks import MAX_HEAD_SIZE
from ...format.dims import Dim, is_static, plain
from ...format.dtypes import FLOATS
from ...graph.edit import Editor
from ...graph.ir import Node, Tensor
from ...graph.walk import MASKED, Declined, describe, is_constant, only_reader, producer, scalar_of

_SCORE_STEPS = ("Add", "Sub", "Mul", "Div", "Cast", "Where", "Max", "Tanh")


@dataclass
class Scores:
    # What the steps start from, and what they give. Both are [batch, heads, length, length].
    product: Tensor
    logits: Tensor
    # The nodes between the two, last first.
    steps: list[Node] = field(default_factory=list)
    scale: float = 1.0
    softcap: float = 0.0
    # What is added, with the factor that it has in the logits.
    addends: list[tuple[Tensor, float]] = field(default_factory=list)

    @property
    def is_cross(self) -> bool:
        """Whether the keys have a length of their own."""
        return self.logits.shape[2] != self.logits.shape[3]

    @property
    def folded(self) -> Tensor:
        """The product before any reshape that parts the heads from the batch."""
        return self.product.inputs[0].inputs[0] if _unfolds(self.product) else self.product


def comes_from_matmul(tensor: Tensor, depth: int = 12) -> bool:
    node = producer(tensor)
    if node is None or depth == 0:
        return False
    if node.op == "MatMul":
        return not any(map(is_constant, node.inputs))
    passes = node.op in (*_SCORE_STEPS, "Reshape")
    return passes and any(comes_from_matmul(t, depth - 1) for t in node.inputs)


def _is_fold(whole: Tensor, folded: Tensor) -> bool:
    if len(whole.shape or ()) != 4 or folded.shape is None:
        return False
    return list(folded.shape) == [plain(whole.shape[0] * whole.shape[1]), *whole.shape[2:]]


def _unfolds(tensor: Tensor) -> bool:
    node = producer(tensor, "Reshape")
    return node is not None and _is_fold(tensor, node.inputs[0])


def match_scores(softmax: Node, opset: int) -> Scores:
    tensor = softmax.inputs[0]
    rank, fold = len(tensor.shape or ()), producer(tensor, "Reshape")
    if fold is not None and _is_fold(fold.inputs[0], tensor) and only_reader(tensor):
        tensor = fold.inputs[0]
    if len(tensor.shape or ()) != 4:
        raise Declined(f"the scores have shape {tensor.shape}, not [batch, heads, length, length]")
    if softmax.attrs.get("axis", -1 if opset >= 13 else 1) % rank != rank - 1:
        raise Declined("the softmax is not over the keys")
    scores = Scores(tensor, tensor)
    while True:
        if only_reader(scores.product) is None:
            raise Declined("the scores are read elsewhere too")
        if producer(scores.product, "MatMul") or _unfolds(scores.product):
            return scores
        _step_back(scores)


def _step_back(scores: Scores) -> None:
    node = scores.product.inputs[0]
    main = [index for index, tensor in enumerate(node.inputs) if comes_from_matmul(tensor)]
    if node.op not in _SCORE_STEPS or len(main) != 1:
        raise Declined(f"a {node.op} changes the scores in a way that is no bias or mask")
    if scores.softcap and node.op not in ("Mul", "Div", "Cast"):
        raise Declined("the soft cap comes after a bias or mask, not straight after the matmul")
    # The factor, or the value that takes the scores' place. A Where's condition comes first.
    others = [tensor for index, tensor in enumerate(node.inputs) if index != main[0]]
    value = scalar_of(others[-1]) if others else None
    if node.op in ("Mul", "Div"):
        if not value or not math.isfinite(value) or (node.op, main[0]) == ("Div", 1):
            raise Declined("the scores are scaled by something that is not one constant")
        scores.scale *= value if node.op == "Mul" else 1 / value
    elif node.op == "Tanh":
        # c tanh(x) is |c| tanh(c x / |c|), so the scale carries on through it.
        scores.softcap = abs(scores.scale)
    elif node.op in ("Add", "Sub"):
        subtracts = node.op == "Sub"
        scores.addends.append((others[0], scores.scale * (-1 if subtracts and not main[0] else 1)))
        scores.scale *= -1 if subtracts and main[0] else 1
    elif node.op in ("Where", "Max"):
        if value is None or value > MASKED or len(node.inputs) > 2 + (node.op == "Where"):
            raise Declined(f"a {node.op} replaces scores by a value that does not mask them")
    elif node.outputs[0].dtype not in FLOATS:
        raise Declined(f"the scores are cast to {node.outputs[0].dtype}")
    scores.steps.append(node)
    scores.product = node.inputs[main[0]]


def match_mix(softmax: Node) -> Node:
    """The matmul of the weights and the values."""
    tensor = softmax.outputs[0]
    while True:
        readers = {node.op: node for node in tensor.outputs}
        if len(tensor.outputs) == 2 and readers.keys() == {"IsNaN", "Where"}:
            # PyTorch's zeros for a query with no keys, which the kernel gives too.
            test, fill, _ = readers["Where"].inputs
            if test is readers["IsNaN"].outputs[0] and only_reader(test) and scalar_of(fill) == 0:
                tensor = readers["Where"].outputs[0]
                continue
        node = only_reader(tensor)
        if node is None:
            raise Declined("the attention weights are read elsewhere too")
        if node.op == "MatMul" and node.inputs[0] is tensor:
            return node
        result = node.outputs[0]
        refolds = node.op == "Reshape" and (_is_fold(tensor, result) or _is_fold(result, tensor))
        if not refolds and (node.op != "Cast" or result.dtype not in FLOATS):
            raise Declined(f"the attention weights go to a {node.op}, not straight to the values")
        tensor = result


def heads_apart(tensor: Tensor, scores: Scores) -> list[Dim]:
    """The shape of a matmul's operand, with heads that are folded into the batch parted from it."""
    shape, lead = list(tensor.shape or ()), list(scores.logits.shape[:2])
    return [*lead, *shape[1:]] if len(shape) == 3 and shape[0] == math.prod(lead) else shape


def check_operands(scores: Scores, matmul: Node, mix: Node, editor: Editor, cross: bool) -> None:
    """With `cross`, the keys may have a length of their own."""
    tensors = [*matmul.inputs, mix.inputs[1]]
    q, k, v = (heads_apart(tensor, scores) for tensor in tensors)
    mixed_ranks = any(len({len(t.shape or ()) for t in n.inputs}) > 1 for n in (matmul, mix))
    if mixed_ranks or any(len(shape) != 4 for shape in (q, k, v)):
        raise Declined("q, k and v are not all [batch, heads, length, head size]")
    (batch, heads, length, size), keys = q, k[3]
    if keys != length and not cross:
        raise Declined(f"queries and keys differ in length ({length} and {keys})")
    if list(scores.logits.shape) != [batch, heads, length, keys]:
        raise Declined(
            f"the scores have shape {[batch, heads, length, keys]}, but with their bias or mask "
            f"{scores.logits.shape}"
        )
    # One key head may serve them all.
    shared = 1 if k[1] == 1 else heads
    if k != [batch, shared, size, keys] or v[:3] != [batch, shared, keys]:
        raise Declined(f"q {q}, k {k} and v {v} are broadcast")
    if not is_static([heads, size, v[3]]) or max(size, v[3]) > MAX_HEAD_SIZE:
        raise Declined(f"heads must be fixed in number and at most {MAX_HEAD_SIZE} wide")
    if any(not is_static([dim]) and str(dim) not in editor.input_axes for dim in (batch, length)):
        raise Declined(f"the batch ({batch}) or length ({length}) is not an input's dimension")
    if any(tensor.dtype not in FLOATS for tensor in tensors):
        raise Declined(f"{describe(matmul)} is {tensors[0].dtype}, not fp32, fp16 or bf16")


def unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """Exporters of scaled_dot_product_attention put the root of the scale on q and on k."""
    node = producer(tensor, "Mul", "Div")
    if node is not None:
        for operand, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "Mul")]:
            if (value := scalar_of(other)) and operand.shape == tensor.shape:
                return operand, value if node.op == "Mul" else 1 / value
    return tensor, 1.0
