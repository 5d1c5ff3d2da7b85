"""The rewrites of matmuls that a plan for TensorRT-RTX needs."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...format.dims import Dim
from ...format.dtypes import BF16, BOOL, FP32, NARROW
from ...graph.conversions import converted
from ...graph.edit import Editor, tidy
from ...graph.ir import Graph, Tensor
from ...graph.walk import is_constant, names, origin, present, producer

# Linear in each of their first two inputs. A third input is added.
_BILINEAR = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
# Each result then starts at an address that vector loads take.
_ROW_BYTES = 16


def split_fp32_matmuls(graph: Graph) -> None:
    """Keeps fp32's accuracy on TensorRT-RTX, which multiplies in TF32 whatever its flags say.

        f(x, w)  ->  f(high(x), high(w)) + (f(x - high(x), w) + f(high(x), w - high(w)))

    `high` rounds to bf16, which TF32 holds exactly. The other two terms are 256 times smaller, and
    so is what TF32 loses of them.
    """
    editor, halves = Editor(graph), {}
    for node in list(graph.nodes):
        if node.domain or node.op not in _BILINEAR or node.outputs[0].dtype != FP32:
            continue
        if node.op == "Einsum" and len(node.inputs) != 2:
            continue
        x, w, *added = node.inputs
        for tensor in (x, w):
            if tensor.name not in halves:
                halves[tensor.name] = _halves(editor, tensor)
        (x_high, x_low), (w_high, w_low) = halves[x.name], halves[w.name]
        result = node.outputs[0]
        main, *small = (editor.variable(FP32, result.shape) for _ in range(3))
        node.inputs, node.outputs = [x_high, w_high, *added], [main]
        for operands, term in zip(((x_low, w), (x_high, w_low)), small, strict=True):
            editor.node(node.op, operands, [term], **node.attrs)
        editor.node(
            "Add", [main, _finite(editor, editor.add("Add", small, FP32, result.shape))], [result]
        )
    tidy(graph)


def _halves(editor: Editor, tensor: Tensor) -> tuple[Tensor, Tensor]:
    if is_constant(tensor):
        high = converted(converted(tensor.values, BF16), FP32)
        with np.errstate(invalid="ignore"):
            return editor.constant(high), editor.constant(tensor.values - high)
    high = editor.cast(editor.cast(tensor, BF16), FP32)
    return high, editor.add("Sub", [tensor, high], FP32, tensor.shape)


def _finite(editor: Editor, correction: Tensor) -> Tensor:
    """An infinite operand makes the correction NaN, and the main term alone is then right."""
    broken = editor.add("IsNaN", [correction], BOOL, correction.shape)
    return editor.add(
        "Where", [broken, editor.constant(0, FP32), correction], FP32, correction.shape
    )


def batch_matmuls(graph: Graph) -> None:
    """Gives each 16-bit matmul of two matrices a batch axis of 1.

        x[T, K] @ w[K, N]  ->  (x[None] @ w)[0]

    Without it, TensorRT-RTX 1.4 may fuse one with its neighbours into a kernel that gives NaN in
    bf16, or wrong values at a few row counts in fp16.
    """
    editor = Editor(graph)
    for node in list(graph.nodes):
        if node.domain or node.op not in ("MatMul", "Gemm") or node.outputs[0].dtype not in NARROW:
            continue
        (x, w, *bias), result, attrs = present(node.inputs), node.outputs[0], node.attrs
        if not len(x.shape or ()) == len(w.shape or ()) == 2:
            continue
        x = editor.transpose(x, [1, 0]) if attrs.get("transA") else x
        w = editor.transpose(w, [1, 0]) if attrs.get("transB") else w
        rows = _first_axis(editor, "Unsqueeze", x, [1, *x.shape], graph.opset)
        batched = editor.add("MatMul", [rows, w], x.dtype, [1, *result.shape])
        total = _first_axis(editor, "Squeeze", batched, result.shape, graph.opset)
        total = _scaled(editor, total, attrs.get("alpha", 1))
        for term in bias:
            terms = [total, _scaled(editor, term, attrs.get("beta", 1))]
            total = editor.add("Add", terms, x.dtype, result.shape)
        node.outputs, total.inputs[0].outputs = [], [result]
    tidy(graph)


def _first_axis(
    editor: Editor, op: str, tensor: Tensor, shape: Sequence[Dim], opset: int
) -> Tensor:
    if opset < 13:
        return editor.add(op, [tensor], tensor.dtype, shape, axes=[0])
    return editor.add(op, [tensor, editor.sizes([0])], tensor.dtype, shape)


def _scaled(editor: Editor, tensor: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return tensor
    terms = [editor.cast(tensor, FP32), editor.constant(factor, FP32)]
    return editor.cast(editor.add("Mul", terms, FP32, tensor.shape), tensor.dtype)


def stack_matmuls(graph: Graph) -> dict[str, list[str]]:
    """Makes one matmul of those that read the same rows and leave the plan, as q, k and v do.

        x[T, K] @ a[K, N], x @ b[K, N]  ->  x @ stack(a, b)[2, K, N]

    A plugin takes only dense tensors, so the results are stacked and not set side by side. Returns
    each new output with the outputs that it replaces.
    """
    editor, groups, stacks = Editor(graph), defaultdict(list), {}
    for output in graph.outputs:
        if not output.outputs and (found := _linear(output)):
            rows, *constants = found
            groups[rows.name, *(constant.shape for constant in constants)].append((output, found))
    for group in groups.values():
        if len(group) < 2:
            continue
        outputs, found = zip(*group, strict=True)
        (rows, *_), weights, *biases = zip(*found, strict=True)
        dtype, shape = outputs[0].dtype, [len(group), *outputs[0].shape]
        weight = editor.constant(np.stack([tensor.values for tensor in weights]))
        stack = editor.add("MatMul", [rows, weight], dtype, shape)
        for bias in biases:
            values = np.stack([tensor.values.reshape(1, -1) for tensor in bias])
            stack = editor.add("Add", [stack, editor.constant(values)], dtype, shape)
        stacks[stack.name] = names(outputs)
        graph.outputs = [t for t in graph.outputs if t.name not in stacks[stack.name]] + [stack]
    tidy(graph)
    return stacks


def _linear(output: Tensor) -> list[Tensor] | None:
    """The rows, the weight and any bias that make `output`."""
    result, bias = origin(output, ("Identity",)), []
    if len(result.outputs) > 1:
        return None
    if (add := producer(result, "Add")) is not None:
        result, *bias = sorted(add.inputs, key=is_constant)
        if not is_constant(bias[0]) or list(bias[0].shape) != list(output.shape[-1:]):
            return None
    matmul = producer(result, "MatMul")
    if matmul is None or (bias and len(result.outputs) > 1):
        return None
    rows, weight = matmul.inputs
    if (
        is_constant(rows)
        or not is_constant(weight)
        or not len(rows.shape) == len(weight.shape) == 2
    ):
        return None
    dense = list(result.shape) == list(output.shape) and weight.values[0].nbytes % _ROW_BYTES == 0
    return [rows, weight, *bias] if dense else None
