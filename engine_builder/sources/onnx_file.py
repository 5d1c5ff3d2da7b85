"""Reads a user's ONNX file into the form that the passes expect, or refuses it with the cause."""

import math
from pathlib import Path

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter

from ...plugins import OPS
from ...plugins.op import NAMESPACE
from ..errors import BuildError, first_line
from ..format.dtypes import FP32, INT64
from ..graph.control_flow import (
    gives_containers,
    holds_plugins,
    inner_nodes,
    is_control,
    stored_node,
)
from ..graph.conversions import TORCH_FROM_NUMPY
from ..graph.edit import Editor, redirect, tidy
from ..graph.files import graph_from_model, model_from_file
from ..graph.ir import Graph, Node, Tensor
from ..graph.onnxruntime_guards import runtime_operators
from ..graph.walk import describe, free_inputs, is_constant, present, producer
from .dimensions import name_dimensions
from .old_opsets import raised


def read_source(path: Path, as_written: bool = False) -> Graph:
    """The graph with named nodes, symbolic input dimensions and no other shapes.

    Each output comes from an Identity of its own, so a pass can replace any other tensor freely.
    With `as_written` an old opset is not raised, and only ONNX Runtime can take the graph.
    """
    model = model_from_file(path)
    _refuse_containers(model.graph)
    try:
        graph = graph_from_model(model if as_written else raised(model), path.parent)
    except BuildError:
        raise
    except Exception as error:
        raise BuildError(f"{str(path)!r} is not a valid ONNX model: {first_line(error)}") from None
    if graph.opset > (newest := onnx.defs.onnx_opset_version()):
        raise BuildError(
            f"the model has opset {graph.opset} but the installed onnx ends at {newest}; upgrade "
            "onnx, or export the model with an older opset"
        )
    tidy(graph)
    editor = Editor(graph)
    seen = {""}
    for node in graph.nodes:
        node.name = editor.fresh(node.op) if node.name in seen else node.name
        seen.add(node.name)
        node.domain = None if node.domain in ("", "ai.onnx") else node.domain
        if is_control(node):
            _check_control(node, graph)
        else:
            _check_known(node.op, node.name, node.domain, graph)
        for tensor in node.outputs:
            tensor.shape = None
    for node in [node for node in graph.nodes if node.op == "Constant"]:
        _make_initializer(node)
    for node in [node for node in graph.nodes if node.op == "Gemm" and graph.opset >= 29]:
        _spell_out_gemm(node, editor)
    _check_edges(graph)
    name_dimensions(graph)
    for index, tensor in enumerate(graph.outputs):
        if is_constant(tensor):
            graph.outputs[index] = editor.variable(tensor.dtype, None)
            graph.outputs[index].name, tensor.name = tensor.name, editor.fresh("constant")
            editor.node("Identity", [tensor], [graph.outputs[index]])
        elif (node := producer(tensor)) is not None:
            inner = editor.variable(tensor.dtype, None)
            node.outputs[[t is tensor for t in node.outputs].index(True)] = inner
            redirect(tensor, inner)
            editor.node("Identity", [inner], [tensor])
    tidy(graph)
    return graph


def _refuse_containers(graph: onnx.GraphProto) -> None:
    """Before the import, which cannot read the type of a map."""
    makers = {name: node.op_type for node in graph.node for name in node.output}
    for side, values in (("input", graph.input), ("output", graph.output)):
        for value in values:
            if (kind := value.type.WhichOneof("value")) in (None, "tensor_type"):
                continue
            remedy = "stack or concatenate it in the model"
            if side == "input":
                remedy = "export the model with one for each part"
            elif makers.get(value.name) == "ZipMap":
                remedy = "export the model without its ZipMap (zipmap=False in skl2onnx)"
            raise BuildError(f"{side} {value.name!r} has {kind} but must be a tensor; {remedy}")
    for index, value in reversed(list(enumerate(graph.value_info))):
        if any(
            kind.HasField("map_type") for kind in (value.type, value.type.sequence_type.elem_type)
        ):
            del graph.value_info[index]


def _check_control(node: Node, graph: Graph) -> None:
    for inner in inner_nodes(stored_node(node)):
        _check_known(inner.op_type, inner.name, inner.domain, graph)
    if holds_plugins(node) and (node.op == "Scan" or gives_containers(node)):
        raise BuildError(
            f"{describe(node)} calls one of Serrate's ops, which control flow can only as an If "
            "or Loop that gives tensors and no list; unroll it, or move the op out of it"
        )


def _check_known(op: str, name: str, domain: str | None, graph: Graph) -> None:
    if domain == NAMESPACE:
        known = op in OPS
    elif not domain or domain == "ai.onnx":
        since = runtime_operators().get(("", op), math.inf)
        known = onnx.defs.has(op, graph.opset, "") or since <= graph.opset
    else:
        known = (domain, op) in runtime_operators()
    if not known:
        raise BuildError(
            f"{op} {name!r} in domain {domain or 'ai.onnx'!r} is an unknown operator; "
            f"replace it with standard ONNX operators or one of {', '.join(sorted(OPS))}"
        )


def _make_initializer(node: Node) -> None:
    ((key, value),) = node.attrs.items()
    plain_type = FP32 if "float" in key else INT64 if "int" in key else None
    values = value.values if is_constant(value) else np.asarray(value, plain_type)
    tensor = node.outputs[0]
    node.outputs.clear()
    tensor.to_constant(values)


def _spell_out_gemm(node: Node, editor: Editor) -> None:
    """From opset 29 its first operand has any rank, and passes and runtimes expect a matrix."""
    if node.domain or node.attrs.get("transA"):
        return
    (a, b, *bias), result = present(node.inputs), node.outputs.pop()

    def add(op: str, *inputs: Tensor) -> Tensor:
        return editor.add(op, inputs, result.dtype, None)

    def times(tensor: Tensor, factor: float) -> Tensor:
        if factor == 1:
            return tensor
        return add("Mul", tensor, add("CastLike", editor.constant(factor, FP32), tensor))

    b = add("Transpose", b) if node.attrs.get("transB") else b
    total = times(add("MatMul", a, b), node.attrs.get("alpha", 1))
    if bias and (beta := node.attrs.get("beta", 1)):
        total = add("Add", total, times(bias[0], beta))
    editor.node("Identity", [total], [result])


def _check_edges(graph: Graph) -> None:
    declared = {tensor.name for tensor in graph.inputs}
    for tensor in free_inputs(graph.nodes, graph.outputs):
        if tensor.name not in declared:
            raise BuildError(f"nothing in the model computes {tensor.name!r}; export it again")
    if not graph.inputs:
        raise BuildError("the model has no inputs; export it with at least one")
    for tensor in graph.inputs:
        if tensor.dtype not in TORCH_FROM_NUMPY:
            raise BuildError(
                f"input {tensor.name!r} has type {tensor.dtype} but must be a "
                f"tensor of {', '.join(map(str, TORCH_FROM_NUMPY))}"
            )
        if tensor.shape is None:
            raise BuildError(f"input {tensor.name!r} has no rank; export it with a shape")
