"""Exports a saved module to the graph that a build starts from."""

import logging
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import torch

from ....plugins import OPS
from ....plugins.adapters.traced_scalars import ComputedScalarError
from ....plugins.compat import script_export_log, script_inline_calls, script_type
from ....plugins.op import NAMESPACE
from ...batching.draw import Inputs
from ...errors import BuildError, InvalidInputs
from ...graph.conversions import onnx_from_numpy
from ...graph.ir import Graph
from ...options import SHAPE_OPTIONS, BuildOptions, matching_inputs, parse_shapes
from ..onnx_file import read_source
from .bags import bags_as_nodes
from .module import SavedModule, cause_of, load_module
from .weights import attach_weights, tables_hidden

# The newest that the TorchScript exporter writes.
_OPSET = 20
# A module with a weight of this size is never in memory twice.
_LARGE_BYTES = 2**27
_STAND_INS = {"Tensor": torch.zeros(()), "int": 0, "float": 0.0, "bool": False}
# An input's name and one of its axes.
Axis = tuple[str, int]

logger = logging.getLogger("serrate")


def source_from_module(module: SavedModule, options: BuildOptions) -> Graph:
    try:
        outputs = list(module(module.samples))
    except InvalidInputs as error:
        raise BuildError(f"the module fails on the samples: {error}") from None
    axes = dynamic_axes(module, options)
    logger.info("exporting it to ONNX")
    if is_large := module.largest_weight >= _LARGE_BYTES:
        module.unload()
    # A copy, so that the check is against the module as it was saved.
    copy = load_module(module.path)
    # External weights are mapped, and a mapping outlives its file.
    with TemporaryDirectory(prefix="serrate-") as folder:
        path = Path(folder, "model.onnx")
        try:
            arguments = _settle_arguments(copy.forward, module)
            _spell_out_writes(copy.forward.graph)
            _return_dict_as_tuple(copy.forward.graph)
            log = script_export_log(logger.isEnabledFor(logging.DEBUG))
            quiet = warnings.catch_warnings(action="ignore")
            tables = tables_hidden(_OPSET) if is_large else nullcontext()
            with quiet, torch.no_grad(), log, bags_as_nodes(_OPSET), tables:
                torch.onnx.export(
                    copy,
                    tuple(arguments.values()),
                    str(path),
                    input_names=list(arguments),
                    output_names=outputs,
                    dynamic_axes=axes,
                    opset_version=_OPSET,
                    dynamo=False,
                    export_params=not is_large,
                    # What it folds would be lost with the weights. The build folds the same.
                    do_constant_folding=not is_large,
                )
            if is_large:
                attach_weights(path, copy, arguments)
        except ComputedScalarError as error:
            raise BuildError(f"cannot export {str(module.path)!r}: {error}") from None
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


def dynamic_axes(module: SavedModule, options: BuildOptions) -> dict[str, dict[int, str]]:
    """The name of each dynamic axis, by input, found by running the module at other sizes.

    Axes that have the same size in the samples, and can change together, are one dimension. The
    inputs that ran are added to `module.resized`.
    """
    samples, groups = module.samples, defaultdict(list)
    by_size = defaultdict(list)
    for name, values in samples.items():
        for axis, size in enumerate(values.shape):
            by_size[size].append((name, axis))
            groups[axis, size].append((name, axis))
    dividers = _dividers(samples)
    rows = {total for _, total in dividers.values()}
    asked = _asked_axes(samples, options)
    found: list[list[Axis]] = []

    def runs(members: list[Axis]) -> bool:
        resized = _grown(samples, members, dividers)
        if not module.survives(resized):
            return False
        module.resized.append(resized)
        return True

    for (axis, size), members in sorted(groups.items()):
        members = [m for m in members if not any(m in group for group in found)]
        # What follows the rows of a jagged input is a width, even if no weight fixes it.
        usual = axis == 0 or (axis == 1 and any(len(samples[n]) not in rows for n, _ in members))
        if not members or not (usual or asked.intersection(members)):
            continue
        rest = [m for m in by_size[size] if not any(m in group for group in found)]
        if axis == 0 and (sequences := _sequence_axes(samples, dividers, members)):
            if runs([member for group in sequences for member in group]):
                found += sequences
        elif runs(members) or (rest != members and runs(members := rest)):
            found.append(members)
        elif pinned := [member for member in groups[axis, size] if member in asked]:
            found.append(pinned)
    axes: dict[str, dict[int, str]] = defaultdict(dict)
    for group in found:
        for name, axis in group:
            axes[name][axis] = "_".join(map(str, group[0]))
    return dict(axes)


def _dividers(samples: Inputs) -> dict[str, tuple[bool, int]]:
    """Inputs that look like offsets (True) or lengths, each with the rows that it divides."""
    found = {}
    for name, values in samples.items():
        if values.ndim != 1 or values.dtype.kind != "i" or not values.size or values.min() < 0:
            continue
        is_offsets = bool(values.size > 1 and values[0] == 0 and (np.diff(values) >= 0).all())
        total = int(values[-1] if is_offsets else values.sum())
        others = (other for key, other in samples.items() if key != name and other.ndim)
        if total != len(values) and any(len(other) == total for other in others):
            found[name] = is_offsets, total
    return found


def _sequence_axes(
    samples: Inputs, dividers: dict[str, tuple[bool, int]], members: list[Axis]
) -> list[list[Axis]]:
    """If `members` count sequences: the first axes that do, and those of offsets, one longer."""
    size = len(samples[members[0][0]])
    for name, (is_offsets, _) in dividers.items():
        count = len(samples[name]) - is_offsets
        if is_offsets and size in (count, count + 1):
            firsts = [(key, len(values)) for key, values in samples.items() if values.ndim]
            groups = ([(key, 0) for key, n in firsts if n == want] for want in (count, count + 1))
            return [group for group in groups if group]
    return []


def _grown(
    samples: Inputs, members: Collection[Axis], dividers: dict[str, tuple[bool, int]]
) -> Inputs:
    """Each axis gets one more entry. A new row joins the last sequence; a new sequence is empty."""
    grown = {name: values.copy() for name, values in samples.items()}
    longer = {len(samples[name]) for name, axis in members if axis == 0}
    for name, (_, total) in dividers.items():
        grown[name][-1] += total in longer
    emptied = any(name in dividers for name, _ in members)
    for name, axis in members:
        values = grown[name]
        if not values.size:
            continue
        extra = values.take([-1], axis)
        # A whole number for each sequence is its length, or a count of some of its rows.
        is_offsets = name in dividers and dividers[name][0]
        if emptied and values.ndim == 1 and values.dtype.kind == "i" and not is_offsets:
            extra = np.zeros_like(extra)
        grown[name] = np.concatenate([values, extra], axis)
    return grown


def _asked_axes(samples: Inputs, options: BuildOptions) -> set[Axis]:
    """Axes to which a flag gives another size than the sample has."""
    return {
        (name, axis)
        for option in SHAPE_OPTIONS
        for pattern, shape in parse_shapes(getattr(options, option)).items()
        for name in matching_inputs(pattern, samples)
        for axis, (size, own) in enumerate(zip(shape, samples[name].shape, strict=False))
        if size != own
    }
