"""Gives attention that no pass has fused to PyTorch's fused attention, which stores no scores.

    Softmax(MatMul(q, k) * scale + terms) @ v  ->  scaled_dot_product_attention(q, k, v, terms)

The terms are still computed as the model writes them.
"""

from collections.abc import Container, Sequence
from contextlib import nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from ....format.dtypes import BF16, BOOL, FLOATS, FP32
from ....graph.edit import Editor, tidy
from ....graph.ir import Graph, Node, Tensor
from ....graph.walk import RESHAPES, axis_of, is_constant, origin, producer, scalar_of
from ...program import Run
from .nodes import Attention, last_reader, replace_nodes

# Added to this, any score is lost to rounding.
_ABSORBS = -1e30
# cuDNN's would compile for each new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MOST_STEPS = 8


def find_attention(graph: Graph, host: Container[str]) -> None:
    editor = Editor(graph)
    # Layers mostly share their terms.
    masks: dict[tuple, Tensor] = {}
    for softmax in [node for node in graph.nodes if node.op == "Softmax" and not node.domain]:
        logits = softmax.inputs[0]
        if (
            len(logits.shape or ()) != 4
            or logits.name in host
            or axis_of(softmax, graph.opset) != 3
        ):
            continue
        steps, mix = _steps(graph, logits, _MOST_STEPS), _mix(graph, softmax.outputs[0])
        if steps is None or mix is None:
            continue
        (matmul, _), *rest = steps
        operands = [*matmul.inputs, mix.inputs[1]]
        if any(is_constant(t) or t.dtype != operands[0].dtype or t.shape is None for t in operands):
            continue
        if any(list(t.shape[:-2]) != list(logits.shape[:2]) for t in operands):
            continue
        if matmul.outputs[0].shape != logits.shape or not _fits(operands[0], rest):
            continue
        scale, terms = _scale_and_terms(editor, rest)
        if terms is not None:
            if (key := (terms.name, operands[0].dtype)) not in masks:
                masks[key] = _finite(editor, terms, operands[0])
            operands.append(masks[key])
        replace_nodes(graph, [mix], Attention(scale), operands, mix.outputs)
    tidy(graph)


# A node on the way from the matmul, and which of its inputs holds the scores.
_Step = tuple[Node, int]


def _steps(graph: Graph, tensor: Tensor, most: int) -> list[_Step] | None:
    node = producer(tensor)
    if node is None or node.domain or not most or tensor.dtype not in FLOATS:
        return None
    if last_reader(graph, tensor) is None or len(tensor.outputs) > 1:
        return None
    if node.op == "MatMul":
        return [(node, 0)]
    numbers = [scalar_of(each) for each in node.inputs]
    places = {"Add": (0, 1), "Cast": (0,), "Mul": (0, 1), "Div": (0,), "Where": (1, 2)}
    for place in places.get(node.op, ()):
        if node.op in ("Mul", "Div") and not 0 < (numbers[1 - place] or 0) < -_ABSORBS:
            continue
        if node.op == "Where" and not (numbers[3 - place] or 0) <= _ABSORBS:
            continue
        if earlier := _steps(graph, node.inputs[place], most - 1):
            return [*earlier, (node, place)]
    return None


def _mix(graph: Graph, weights: Tensor) -> Node | None:
    readers = {node.op: node for node in weights.outputs}
    if any(output is weights for output in graph.outputs):
        return None
    if len(weights.outputs) == 2 and readers.keys() == {"IsNaN", "Where"}:
        # Zeros for a query with no keys, which PyTorch's attention gives too.
        test, fill, _ = readers["Where"].inputs
        is_guard = test is readers["IsNaN"].outputs[0] and scalar_of(fill) == 0
        return _mix(graph, readers["Where"].outputs[0]) if is_guard else None
    node = last_reader(graph, weights)
    if node is not None and node.op == "Cast" and node.outputs[0].dtype in FLOATS:
        return _mix(graph, node.outputs[0])
    return node if node and node.op == "MatMul" and node.inputs[1] is not weights else None


def _fits(q: Tensor, steps: Sequence[_Step]) -> bool:
    """PyTorch takes the terms in the type of q. bf16 holds a mask, but would round a bias."""
    for node, place in steps:
        if node.op in ("Add", "Where") and q.dtype not in (FP32, BF16):
            return False
        if node.op == "Add":
            term = node.inputs[1 - place]
            choice = producer(origin(term, RESHAPES | {"Cast", "Expand"}), "Where")
            values = [scalar_of(t) for t in choice.inputs[1:]] if choice else [None]
            is_mask = all(v is not None and (v == 0 or v <= _ABSORBS) for v in values)
            if term.shape is None or not (q.dtype == FP32 or is_mask):
                return False
        if node.op == "Where" and node.inputs[0].shape is None:
            return False
    return True


def _scale_and_terms(editor: Editor, steps: Sequence[_Step]) -> tuple[float, Tensor | None]:
    """The terms are what the steps make of zero scores."""
    scale, terms = 1.0, None
    for node, place in steps:
        if node.op in ("Mul", "Div"):
            scale *= (scalar_of(node.inputs[1 - place]) or 1) ** (1 if node.op == "Mul" else -1)
        if node.op == "Add" and terms is None:
            terms = editor.cast(node.inputs[1 - place], FP32)
        elif node.op == "Where" or (terms is not None and node.op != "Cast"):
            inputs = [*node.inputs]
            inputs[place] = editor.constant(0, FP32) if terms is None else terms
            inputs = [editor.cast(t, FP32) if t.dtype in FLOATS else t for t in inputs]
            terms = editor.add(node.op, inputs, FP32, _broadcast(inputs))
    return scale, terms


def _broadcast(tensors: Sequence[Tensor]) -> list:
    shapes = [[1, 1, 1, 1, *tensor.shape][-4:] for tensor in tensors]
    return [next((size for size in sizes if size != 1), 1) for sizes in zip(*shapes, strict=True)]


def _finite(editor: Editor, terms: Tensor, q: Tensor) -> Tensor:
    """The lowest number would overflow in the kernels, and then a row of it would give zeros."""
    low = editor.constant(_ABSORBS, FP32)
    is_low = editor.add("Less", [terms, low], BOOL, terms.shape)
    halved = editor.add("Mul", [terms, editor.constant(0.5, FP32)], FP32, terms.shape)
    return editor.cast(editor.add("Where", [is_low, halved, terms], FP32, terms.shape), q.dtype)


def attention_run(plan: Attention) -> Run:
    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        q, turned_k, v, *terms = tensors
        operands = [x if x.stride(-1) == 1 else x.contiguous() for x in (q, turned_k.mT, v)]
        mask = terms[0][(None,) * (4 - terms[0].dim())] if terms else None
        # The kernels take a mask that is broadcast along any axis but the keys.
        mask = None if mask is None else mask.expand(-1, -1, -1, v.shape[2]).contiguous()
        with sdpa_kernel(_KERNELS) if q.is_cuda else nullcontext():
            return [scaled_dot_product_attention(*operands, attn_mask=mask, scale=plan.scale)]

    return run
