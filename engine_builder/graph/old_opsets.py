"""Raises a model to the oldest opset that the passes and backends know."""

import onnx
import onnx.inliner
import onnx.version_converter

from ..errors import BuildError, first_line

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
    try:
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


def _ranks(model: onnx.ModelProto) -> dict[str, int]:
    types = {v.name: v.type.tensor_type for v in (*model.graph.input, *model.graph.output)}
    return {name: len(kind.shape.dim) for name, kind in types.items() if kind.HasField("shape")}
