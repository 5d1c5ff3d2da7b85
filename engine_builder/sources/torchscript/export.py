"""Exports a saved module to the graph that a build starts from."""

import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import torch

from ....plugins import OPS
from ....plugins.compat import script_inline_calls, script_type
from ....plugins.op import NAMESPACE
from ...errors import BuildError, InvalidInputs
from ...graph.conversions import onnx_from_numpy
from ...graph.walk import Graph
from ...options import BuildOptions
from ..onnx_file import read_source
from .axes import dynamic_axes
from .module import SavedModule, cause_of, load_module

# The newest that the TorchScript exporter writes.
_OPSET = 20
_STAND_INS = {"Tensor": torch.zeros(()), "int": 0, "float": 0.0, "bool": False}

logger = logging.getLogger("serrate")


def source_from_module(module: SavedModule, options: BuildOptions) -> Graph:
    try:
        outputs = list(module(module.samples))
    except InvalidInputs as error:
        raise BuildError(f"the module fails on the samples: {error}") from None
    axes = dynamic_axes(module, options)
    logger.info("exporting it to ONNX")
    # A copy, so that the check is against the module as it was saved.
    copy = load_module(module.path)
    # External weights are mapped, and a mapping outlives its file.
    with TemporaryDirectory(prefix="serrate-") as folder:
        path = Path(folder, "model.onnx")
        try:
            arguments = _settle_arguments(copy.forward, module)
            _spell_out_writes(copy.forward.graph)
            _return_dict_as_tuple(copy.forward.graph)
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                torch.onnx.export(
                    copy,
                    tuple(arguments.values()),
                    str(path),
                    input_names=list(arguments),
                    output_names=outputs,
                    dynamic_axes=axes,
                    opset_version=_OPSET,
                    dynamo=False,
                )
        except Exception as error:
            raise BuildError(
                f"PyTorch cannot export {str(module.path)!r} to ONNX ({cause_of(error)}); export "
                "the Python module with torch.onnx.export, and build that"
            ) from None
        _declare_inputs(path, module, axes)
        return read_source(path)


def _settle_arguments(forward: Any, module: SavedModule) -> dict[str, Any]:
    """What to export with. An argument with no sample keeps its default, and is no input."""
    graph, arguments = forward.graph, module.arguments(module.samples)
    with graph.insert_point_guard(next(graph.nodes(), graph.return_node())):
        pairs = list(zip(graph.inputs(), forward.schema.arguments, strict=True))
        for value, parameter in pairs[1:]:
            if parameter.name not in module.samples:
                value.replaceAllUsesWith(graph.insertConstant(parameter.default_value))
            if isinstance(parameter.type, script_type("Optional")):
                value.setType(kind := parameter.type.getElementType())
                if arguments[parameter.name] is None:
                    # The exporter takes no None, and nothing reads this any more.
                    arguments[parameter.name] = _STAND_INS.get(str(kind))
    return arguments


def _spell_out_writes(graph: Any) -> None:
    """`op(out, ...)` becomes `out.copy_(_op(out, ...))`, a write that the exporter follows."""
    script_inline_calls(graph)
    for node in list(_nodes(graph)):
        namespace, name = node.kind().split("::")
        if namespace != NAMESPACE or name not in OPS or not OPS[name].mutates:
            continue
        position = OPS[name].positions[str(OPS[name].mutates)]
        if (target := node.inputsAt(position)) in list(graph.inputs()):
            # The exporter's own copy of an argument would lead it to an op that it lacks.
            with graph.insert_point_guard(next(graph.nodes())):
                copy = graph.insert("aten::clone", [target])
            target.replaceAllUsesAfterNodeWith(copy.node(), copy)
        inputs = list(node.inputs())
        with graph.insert_point_guard(node):
            result = graph.insert(f"{NAMESPACE}::_{name}", inputs)
            graph.insert("aten::copy_", [_viewed_again(graph, inputs[position]), result])
        node.destroy()


def _viewed_again(graph: Any, target: Any) -> Any:
    """The exporter follows a write to `x[i]` only if that is taken just before it."""
    view = target.node()
    if view.kind() not in ("aten::select", "aten::slice"):
        return target
    whole, *rest = view.inputs()
    return graph.insert(view.kind(), [_viewed_again(graph, whole), *rest])


def _return_dict_as_tuple(graph: Any) -> None:
    made = next(graph.outputs()).node()
    if made.kind() == "prim::DictConstruct" and len(made.output().uses()) == 1:
        values = list(made.inputs())[1::2]
        packed = graph.appendNode(graph.create("prim::TupleConstruct", values)).output()
        packed.setType(script_type("Tuple")([value.type() for value in values]))
        made.output().replaceAllUsesWith(packed)
        made.destroy()


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _declare_inputs(path: Path, module: SavedModule, axes: dict[str, dict[int, str]]) -> None:
    """The exporter drops an argument that nothing reads, but a caller will still give it."""
    model = onnx.load(path, load_external_data=False)
    declared = {value.name: value for value in model.graph.input}
    if declared.keys() >= module.samples.keys():
        return
    for name, values in module.samples.items():
        shape = [axes.get(name, {}).get(axis, size) for axis, size in enumerate(values.shape)]
        if name not in declared:
            kind = onnx_from_numpy(values.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    path.write_bytes(model.SerializeToString())
