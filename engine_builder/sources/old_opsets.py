"""Raises a model of an old opset to the oldest that the passes and backends know."""

from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from onnx import GraphProto, NodeProto, helper, numpy_helper

from ..errors import BuildError, first_line
from ..format.dtypes import FP32
from ..graph.control_flow import attributes_of, constant_of, standard_nodes
from ..graph.walk import OPEN_END

OLDEST_OPSET = 11


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), None)


def raised(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model at `OLDEST_OPSET`, unless it is newer."""
    opset = opset_of(model)
    if opset is None or opset >= OLDEST_OPSET:
        return model
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    if opset < 10:
        _spell_out_withdrawn(model.graph)
    nodes = standard_nodes(model)
    _spell_out_bounds(nodes)
    try:
        _refuse_shrinking(model, nodes)
        newer = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:
        # Its assertions begin with a C++ file and condition.
        cause = first_line(Exception(str(error).rpartition("` failed: ")[2]))
    else:
        # From opset 8, it takes the batch axis off whatever a Scan reads.
        before = _ranks(model)
        changed = [name for name, rank in _ranks(newer).items() if before.get(name, rank) != rank]
        if not changed:
            return newer
        cause = f"it changes the rank of {changed[0]!r}"
    raise BuildError(
        f"the model has opset {opset}, and onnx cannot convert it to {OLDEST_OPSET}, the oldest "
        f"supported ({cause}); export it again with a newer one"
    )


def _spell_out_bounds(nodes: list[NodeProto]) -> None:
    """From opset 6 a Clip's missing bound is fp32's largest, which the converter would drop."""
    largest = float(np.finfo(np.float32).max)
    for node in (node for node in nodes if node.op_type == "Clip"):
        for name, bound in (("min", -largest), ("max", largest)):
            if all(attribute.name != name for attribute in node.attribute):
                node.attribute.append(helper.make_attribute(name, bound))


def _refuse_shrinking(model: onnx.ModelProto, nodes: list[NodeProto]) -> None:
    """An old Resize takes the next sample as it shrinks, and a converted one the one before."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {n.output[0]: constant_of(n) for n in nodes if n.op_type == "Constant"}
    for node in (node for node in nodes if node.op_type == "Resize"):
        if any(attribute.s == b"linear" for attribute in node.attribute):
            continue
        scales = constants.get(node.input[1])
        if scales is None or numpy_helper.to_array(scales).min() < 1:
            raise ValueError(f"the nearest Resize {node.name!r} may shrink, and round otherwise")


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    types = {v.name: v.type.tensor_type for v in (*model.graph.input, *model.graph.output)}
    return {name: len(kind.shape.dim) for name, kind in types.items() if kind.HasField("shape")}


def _spell_out_withdrawn(graph: GraphProto) -> None:
    """ONNX Runtime still runs the operators that opset 10 withdrew. The converter knows none."""
    for index, node in reversed(list(enumerate(graph.node))):
        if not node.domain and (steps := _withdrawn_steps(node)):
            steps[-1].output[0] = node.output[0]
            del graph.node[index]
            for step in reversed(steps):
                graph.node.insert(index, step)


def _withdrawn_steps(node: NodeProto) -> list[NodeProto]:
    given = attributes_of(node)
    steps, x = [], next(iter(node.input), "")

    def add(op: str, *inputs: Any, **attributes: Any) -> str:
        read = [
            each
            if isinstance(each, str)
            else add("Constant", value=numpy_helper.from_array(np.array(each, FP32)))
            for each in inputs
        ]
        steps.append(helper.make_node(op, read, [f"{node.output[0]}/{len(steps)}"], **attributes))
        return steps[-1].output[0]

    match node.op_type:
        case "ImageScaler":
            bias = np.reshape(given.get("bias", 0), (-1, 1, 1))
            add("Add", add("Mul", x, given.get("scale", 1)), bias)
        case "Affine":
            add("Add", add("Mul", x, given.get("alpha", 1)), given.get("beta", 0))
        case "Scale":
            add("Mul", x, given.get("scale", 1))
        case "ScaledTanh" | "ParametricSoftplus":
            op = "Tanh" if node.op_type == "ScaledTanh" else "Softplus"
            add("Mul", add(op, add("Mul", x, given["beta"])), given["alpha"])
        case "ThresholdedRelu":
            above = add("Greater", x, given.get("alpha", 1))
            add("Mul", x, add("Cast", above, to=helper.np_dtype_to_tensor_dtype(FP32)))
        case "Crop":
            left, top, right, bottom = given["border"]
            ends = [-bottom or OPEN_END, -right or OPEN_END]
            if size := given.get("scale"):
                ends = [top + size[0], left + size[1]]
            add("Slice", x, starts=[top, left], ends=ends, axes=[2, 3])
    return steps
