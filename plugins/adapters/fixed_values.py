"""Evaluates what no input can change, in a graph that the `dynamo=False` exporter is writing.

The tracer makes a tensor of every size, so even `q.size(-1) ** -0.5` is a few nodes there.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch

from ..compat import script_attributes, script_weights
from ..op import NAMESPACE

# The exporter gives these operands of one type only after it has converted every node.
_PROMOTING = ("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max", "Equal", "Less", "Greater")
_PROMOTING += ("LessOrEqual", "GreaterOrEqual")
_RANDOM = ("onnx::Random", "onnx::Bernoulli", "onnx::Multinomial")
# A tensor's sizes, with None for one that is dynamic or unknown. None if the rank is unknown too.
Sizes = Sequence[int | None] | None
SizesOf = Callable[[Any], Sizes]


class _Varies(Exception):
    """An input may change the value."""


def fixed_value(
    graph: Any, position: int, op_sizes: Callable[[Any, SizesOf], Sizes]
) -> np.ndarray | None:
    """An argument of the call being converted, if constants, weights and fixed sizes decide it.

    `op_sizes` gives the sizes of an output of one of our ops, from those of its inputs.
    """

    # The exporter's own sizes prove nothing: where its inference fails, it keeps the traced ones.
    @cache
    def sizes_of(tensor: Any) -> Sizes:
        node, sizes = tensor.node(), exporter_sizes(tensor)
        if node.kind() == "prim::Param" and node.owningBlock().owningNode() is None:
            return sizes
        inferred = None
        if node.kind().startswith(f"{NAMESPACE}::"):
            inferred = op_sizes(tensor, sizes_of)
        elif _is_plain(node):
            inferred = _inferred_sizes(tensor, graph.opset, sizes_of, evaluator)
        return inferred or (sizes and [None] * len(sizes))

    evaluator, original = _Evaluator(graph.opset, sizes_of), graph.original_node.inputsAt(position)
    try:
        # The exporter may already have put such a traced size in place of the nodes that read it.
        for tensor, *axis in _sizes_read(original):
            axes = evaluator.evaluate(graph.env[axis[0]]) if axis else ...
            _fixed(evaluator.shape(graph.env[tensor])[axes])
        return evaluator.evaluate(graph.env[original])
    except _Varies:
        return None


def _sizes_read(original: Any) -> Iterator[list[Any]]:
    """The inputs of each `aten::size` that a value of the model's own graph is computed from."""
    seen, pending = {original}, [original]
    while pending:
        node = pending.pop().node()
        if node.kind() == "aten::size":
            yield list(node.inputs())
        else:
            fresh = set(node.inputs()) - seen
            seen |= fresh
            pending += fresh


class _Evaluator:
    def __init__(self, opset: int, sizes_of: SizesOf) -> None:
        self._opset, self._sizes_of = opset, sizes_of
        self._weights, self._known = script_weights(), {}

    def evaluate(self, value: Any) -> np.ndarray:
        if (name := value.debugName()) in self._weights:
            return _array(self._weights[name])
        if value not in self._known:
            node = value.node()
            self._known.update(zip(node.outputs(), self._run(node), strict=True))
        return self._known[value]

    def _run(self, node: Any) -> Sequence[np.ndarray]:
        if not _is_plain(node) or node.kind().startswith(_RANDOM):
            raise _Varies
        kind, inputs = node.kind().removeprefix("onnx::"), list(node.inputs())
        if kind == "Constant":
            return [_array(script_attributes(node)["value"])]
        if kind == "Shape":
            return [_fixed(self.shape(inputs[0]))]
        if kind in ("Gather", "Slice") and inputs[0].node().kind() == "onnx::Shape":
            # Only the sizes that are picked need be fixed.
            arrays = [self.shape(inputs[0].node().inputsAt(0)), *map(self.evaluate, inputs[1:])]
            return [_fixed(self._compute(node, arrays)[0])]
        arrays = [self.evaluate(each) for each in inputs]
        if kind in _PROMOTING and len({array.dtype for array in arrays}) > 1:
            is_float = any(array.dtype.kind == "f" for array in arrays)
            arrays = [array.astype(np.float32 if is_float else np.int64) for array in arrays]
        return self._compute(node, arrays)

    def shape(self, tensor: Any) -> np.ndarray:
        if (sizes := self._sizes_of(tensor)) is None:
            raise _Varies
        return np.array([-1 if size is None else size for size in sizes], np.int64)

    def _compute(self, node: Any, arrays: list[np.ndarray]) -> list[np.ndarray]:
        from onnx.reference import ReferenceEvaluator

        proto = _proto(node)
        feeds: dict[str, Any] = dict(zip(proto.input, arrays, strict=True))
        results: Any = ReferenceEvaluator(proto, opsets={"": self._opset}).run(None, feeds)
        return [np.asarray(result) for result in results]


def exporter_sizes(tensor: Any) -> Sizes:
    return tensor.type().varyingSizes() if tensor.type().kind() == "TensorType" else None


def _inferred_sizes(tensor: Any, opset: int, source_sizes: SizesOf, evaluator: _Evaluator) -> Sizes:
    """Symbolic shape inference over the standard nodes that lead to the tensor."""
    from onnx import helper
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

    def described(value: Any) -> Any:
        name, sizes = value.debugName(), source_sizes(value)
        if sizes is None or value.type().dtype() is None:
            return helper.make_empty_tensor_value_info(name)
        dims = [f"dim_{value.unique()}_{i}" if n is None else n for i, n in enumerate(sizes)]
        dtype = _array(torch.empty(0, dtype=value.type().dtype())).dtype
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), dims)

    nodes, sources, seen, pending = set(), [], {tensor}, [tensor]
    while pending:
        node = (value := pending.pop()).node()
        is_list = node.kind() == "prim::ListConstruct" and str(value.type()) == "List[int]"
        if _is_plain(node) or is_list:
            nodes.add(node)
            fresh = {each for each in node.inputs() if not each.node().mustBeNone()} - seen
            seen |= fresh
            pending += fresh
        else:
            sources.append(value)
    ordered = sorted(nodes, key=lambda node: node.outputsAt(0).unique())
    protos = [each for node in ordered for each in _protos(node, evaluator)]
    output = helper.make_empty_tensor_value_info(tensor.debugName())
    graph = helper.make_graph(protos, "sizes", list(map(described, sources)), [output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
    # The steps of its `infer_shapes`, which writes a file to the working directory when it fails.
    inference: Any = SymbolicShapeInference(2**31 - 1, False, False, 0)
    try:
        inference._preprocess(model)
        inference._infer_impl()
        dims = inference.known_vi_[output.name].type.tensor_type.shape.dim
    # It raises errors of many types for a graph that it cannot follow.
    except Exception:
        return None
    return [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]


def _is_plain(node: Any) -> bool:
    return node.kind().startswith("onnx::") and not list(node.blocks())


def _protos(node: Any, evaluator: _Evaluator) -> list[Any]:
    """The node in a form that ONNX Runtime's inference follows."""
    from onnx import helper, numpy_helper

    # `unflatten` computes its axis with one.
    if node.kind() == "onnx::Mod":
        with suppress(_Varies):
            value = numpy_helper.from_array(evaluator.evaluate(node.output()))
            return [helper.make_node("Constant", [], [node.output().debugName()], value=value)]
    if node.kind() != "prim::ListConstruct":
        return [_proto(node)]
    # The exporter joins a list of sizes only in a later pass.
    name = node.output().debugName()
    axes, items = f"{name}/axes", [f"{name}/{index}" for index in range(node.inputsSize())]
    return [
        helper.make_node("Constant", [], [axes], value=numpy_helper.from_array(np.array([0]))),
        *(
            helper.make_node("Unsqueeze", [value.debugName(), axes], [item])
            for value, item in zip(node.inputs(), items, strict=True)
        ),
        helper.make_node("Concat", items, [name], axis=0),
    ]


def _proto(node: Any) -> Any:
    from onnx import helper, numpy_helper

    attributes: dict[str, Any] = {
        name: numpy_helper.from_array(_array(value)) if isinstance(value, torch.Tensor) else value
        for name, value in script_attributes(node).items()
    }
    inputs = ["" if each.node().mustBeNone() else each.debugName() for each in node.inputs()]
    outputs = [each.debugName() for each in node.outputs()]
    return helper.make_node(node.kind().removeprefix("onnx::"), inputs, outputs, **attributes)


def _fixed(sizes: np.ndarray) -> np.ndarray:
    if (sizes < 0).any():
        raise _Varies
    return sizes


def _array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
