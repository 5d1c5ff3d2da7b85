"""What the installed ONNX Runtime lacks, computes wrongly without saying so, or crashes on."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ..format.dtypes import INT64
from .control_flow import all_bodies, attributes_of, bodies_of, is_control, standard_nodes
from .conversions import numpy_from_onnx
from .ir import Graph
from .walk import is_constant

# Versions that only allow more: other ranks or types, which ONNX Runtime then refuses by itself.
_ONLY_WIDENED = {(name, 29) for name in ("Gemm", "GatherND", "ScatterElements", "ScatterND")}
# The first opset whose Loop may carry a sequence.
_SEQUENCE_LOOPS = 13
_DIVISIONS = ("Div", "Mod")
_LOOKUP = re.compile(r"Name:'the sign for (.*?)' Status")


class Unsupported(Exception):
    """The message names the node, the cause and the remedy."""


@cache
def _schemas() -> list[Any]:
    state: Any = onnxruntime.capi.onnxruntime_pybind11_state  # pyright: ignore
    return state.get_all_operator_schema()


@cache
def runtime_operators() -> dict[tuple[str, str], int]:
    """The first opset of each, by domain and name. Some of its own are in ONNX's domain."""
    newest_first = sorted(_schemas(), key=lambda schema: -schema.since_version)
    return {(schema.domain, schema.name): schema.since_version for schema in newest_first}


@cache
def newest_runtime_opset() -> int:
    newest = max(schema.since_version for schema in _schemas() if not schema.domain)
    text = f'<ir_version: 8, opset_import: ["": {newest}]> g (float x) => (float y) {{y = Neg(x)}}'
    model = onnx.parser.parse_model(text).SerializeToString()
    try:
        onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    except Exception:
        # Some releases know the schemas of an opset that they refuse as unfinished.
        return newest - 1
    return newest


def fitted_to_runtime(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model at an opset that ONNX Runtime takes, which is often one behind the onnx package."""
    nodes = standard_nodes(model)
    for node in nodes:
        _refuse_known_faults(node)
    stamp, newest = model.opset_import[0], newest_runtime_opset()
    if stamp.version < _SEQUENCE_LOOPS and any(map(_carries_a_sequence, nodes)):
        return onnx.version_converter.convert_version(model, _SEQUENCE_LOOPS)
    if stamp.version <= newest:
        return model
    standard = (node.op_type for node in nodes if onnx.defs.has(node.op_type))
    schemas = (onnx.defs.get_schema(op, stamp.version) for op in standard)
    newer = {(s.name, s.since_version) for s in schemas if s.since_version > newest}
    changed = sorted(name for name, _ in newer - _ONLY_WIDENED)
    if not changed:
        stamp.version = newest
        return model
    try:
        return onnx.version_converter.convert_version(model, newest)
    except (RuntimeError, onnx.version_converter.ConvertError):
        raise Unsupported(
            f"it ends at opset {newest}, and the model needs {', '.join(changed)} of opset "
            f"{stamp.version}; export with opset {newest}, or upgrade onnxruntime"
        ) from None


def _carries_a_sequence(node: onnx.NodeProto) -> bool:
    carried = bodies_of(node)["body"].input if node.op_type == "Loop" else ()
    return any(value.type.HasField("sequence_type") for value in carried)


def _refuse_known_faults(node: onnx.NodeProto) -> None:
    """Each of these contradicts one of ONNX's published cases, in ONNX Runtime 1.32."""
    if node.op_type not in ("AveragePool", "ScatterElements", "ScatterND"):
        return
    given = attributes_of(node)
    if given.get("reduction") == b"mean" and newest_runtime_opset() < 29:
        raise Unsupported(
            f"it lacks the mean that {node.op_type} {node.name!r} takes; upgrade onnxruntime"
        )
    same = given.get("auto_pad", b"").startswith(b"SAME")
    overhangs = given.get("ceil_mode") and given.get("count_include_pad")
    if max(given.get("dilations") or [1]) > 1 and (same or overhangs):
        raise Unsupported(
            f"it differs from onnx 1.24 on AveragePool {node.name!r}, which has dilations with "
            f"{'auto_pad' if same else 'ceil_mode and count_include_pad'}; use a Pad node instead"
        )


def guard_divisions(model: onnx.ModelProto, graph: Graph) -> None:
    """Keeps ONNX Runtime from the integer divisions on which a CPU ends the process.

        a / b  ->  a / (b * sign) * sign        a % b  ->  a % (b * sign)

    `sign` is -1 for a divisor of -1, so the lowest integer wraps around, as in a multiplication.
    It is looked up in a table with no entry for a divisor of 0, on which ONNX Runtime 1.23 ends
    too. `model` is the export of `graph`, with its control flow opened.
    """
    types = {}
    for node in graph.nodes:
        if node.op in _DIVISIONS and _is_whole((divisor := node.inputs[1]).dtype):
            safe = is_constant(divisor) and not np.isin(divisor.values, (-1, 0)).any()
            types |= {} if safe else {node.outputs[0].name: divisor.dtype}
    if any(map(is_control, graph.nodes)):
        # Values inside a body carry no types.
        for body in _bodies(onnx.shape_inference.infer_shapes(model).graph):
            for value in (*body.value_info, *body.output):
                if code := value.type.tensor_type.elem_type:
                    types[value.name] = numpy_from_onnx(code)
    for part in (*_bodies(model.graph), model.graph) if types else ():
        _guard(part, types)


def divided_by_zero(message: str) -> str | None:
    """The node whose divisor was 0, if that is what this error of ONNX Runtime's means."""
    found = _LOOKUP.search(message)
    return found[1] if found else None


def _is_whole(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.kind in "iu"


def _bodies(graph: GraphProto) -> list[GraphProto]:
    """Each comes before the one that holds it."""
    return [body for node in graph.node for body in reversed(all_bodies(node))]


def _guard(graph: GraphProto, types: Mapping[str, np.dtype]) -> None:
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type not in _DIVISIONS or not _is_whole(types.get(node.output[0])):
            continue
        before = _safe_divisor(node, types[node.output[0]])
        sign, node.input[1] = (step.output[0] for step in before[-2:])
        if node.op_type == "Div":
            result, node.output[0] = node.output[0], f"{node.output[0]}/guarded"
            graph.node.insert(index + 1, helper.make_node("Mul", [node.output[0], sign], [result]))
        for step in reversed(before):
            graph.node.insert(index, step)


def _safe_divisor(division: NodeProto, dtype: np.dtype) -> list[NodeProto]:
    """The last two of these nodes give the sign and the new divisor."""
    nodes, divisor = [], division.input[1]

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        result = f"{division.output[0]}/guard_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [result], **attributes))
        return result

    def constant(values: Any, kind: np.dtype = INT64) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(values, kind)))

    wide = add("Cast", divisor, to=TensorProto.INT64)
    entry = add("Cast", add("Equal", wide, constant(-1)), to=TensorProto.INT64)
    entry = add("Where", add("Equal", wide, constant(0)), constant(2), entry)
    signs = constant([1, -1 if dtype.kind == "i" else 1], dtype)
    label = f"the sign for {division.op_type} {division.name!r}"
    add("Mul", divisor, add("Gather", signs, entry, name=label))
    return nodes
