"""Raises a model to the oldest opset that the passes and backends know."""

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter

from ..errors import BuildError, first_line
from ..graph.control_flow import constant_of, standard_nodes

OLDEST_OPSET = 11


def opset_of(model: onnx.ModelProto) -> int | None:
    return next((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), None)


def raised(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself, unless it is older."""
    opset = opset_of(model)
    if opset is None or opset >= OLDEST_OPSET:
        return model
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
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


def _spell_out_bounds(nodes: list[onnx.NodeProto]) -> None:
    """From opset 6 a Clip's missing bound is fp32's largest, which the converter would drop."""
    largest = float(np.finfo(np.float32).max)
    for node in (node for node in nodes if node.op_type == "Clip"):
        for name, bound in (("min", -largest), ("max", largest)):
            if all(attribute.name != name for attribute in node.attribute):
                node.attribute.append(onnx.helper.make_attribute(name, bound))


def _refuse_shrinking(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> None:
    """An old Resize takes the next sample as it shrinks, and a converted one the one before."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {n.output[0]: constant_of(n) for n in nodes if n.op_type == "Constant"}
    for node in (node for node in nodes if node.op_type == "Resize"):
        if any(attribute.s == b"linear" for attribute in node.attribute):
            continue
        scales = constants.get(node.input[1])
        if scales is None or onnx.numpy_helper.to_array(scales).min() < 1:
            raise ValueError(
                f"the nearest Resize {node.name!r} may shrink, and would round otherwise"
            )


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    types = {v.name: v.type.tensor_type for v in (*model.graph.input, *model.graph.output)}
    return {name: len(kind.shape.dim) for name, kind in types.items() if kind.HasField("shape")}
