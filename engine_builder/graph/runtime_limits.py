"""What the installed ONNX Runtime lacks, or computes wrongly without saying so."""

from functools import cache
from typing import Any

import onnx
import onnx.version_converter
import onnxruntime

from .control import standard_nodes

# Versions that only allow more: other ranks or types, which ONNX Runtime then refuses by itself.
_ONLY_WIDENED = {(name, 29) for name in ("Gemm", "GatherND", "ScatterElements", "ScatterND")}


class Unsupported(Exception):
    """The message names the node, the cause and the remedy."""


@cache
def _schemas() -> list[Any]:
    state: Any = onnxruntime.capi.onnxruntime_pybind11_state  # pyright: ignore
    return state.get_all_operator_schema()


@cache
def runtime_operators() -> frozenset[tuple[str, str]]:
    return frozenset((schema.domain, schema.name) for schema in _schemas())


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
    if stamp.version <= newest:
        return model
    schemas = (onnx.defs.get_schema(node.op_type, stamp.version) for node in nodes)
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


def _refuse_known_faults(node: onnx.NodeProto) -> None:
    """Each of these contradicts one of ONNX's published cases, in ONNX Runtime 1.32."""
    if node.op_type not in ("AveragePool", "ScatterElements", "ScatterND"):
        return
    given = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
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
