"""Cuts a graph into segments and builds a plan for each that TensorRT takes."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import torch

from ....plugins.adapters.tensorrt_flavours import is_rtx
from ...analysis.host_tensors import host_tensors
from ...errors import BackendError
from ...format.config import Limits, Ranges
from ...format.dims import dim_text
from ...graph.ir import Graph, Tensor
from ...graph.packed_weights import has_sparse_weights
from ...graph.plugin_nodes import op_of
from ...graph.walk import (
    ancestors,
    describe,
    names,
    present,
)
from ..host_tables import tables_that_do_not_fit
from ..machine import free_bytes
from ..segments import Segment, segments_from_graph
from .builder import Settings, require_target
from .layers import plugin_inputs
from .library import current_gpu, flavour, library
from .manifest import StepRecord, write_manifest
from .placement import Placement, place_nodes
from .plan_set import BuiltPlan, PlanSet
from .profiles import fits_profile, profiles_from_ranges


def compile_plans(
    graph: Graph,
    ranges: Ranges,
    folder: Path,
    workspace_bytes: int | None = None,
    limits: Limits | None = None,
    inside: bool | None = None,
) -> list[str]:
    """Write the plans and `plans.json` into `folder`, and return notes for the build's report.

    `limits` has the token budget of padded inputs. Plugins go `inside` the plans by default only
    with full TensorRT, as TensorRT-RTX has never run one there.
    """
    trt = library()
    settings = Settings(trt, current_gpu(), workspace_bytes, has_sparse_weights(graph))
    require_target(settings)
    inside = not is_rtx(trt) if inside is None else inside
    placement = place_nodes(graph, ranges, inside, _host_tables(graph))
    plans = PlanSet(folder, settings, profiles_from_ranges(ranges, is_rtx(trt), limits))
    # Only TensorRT knows all that it lacks. Each pass moves more nodes out of the plans.
    while True:
        segments = segments_from_graph(graph, placement.kind_of)
        parts = [segment.graph for segment in segments if segment.kind == "plan"]
        if not (refused := _unfit(parts, ranges) or plans.build(parts)):
            break
        refused = _placeable(graph, refused)
        if refused.keys() <= placement.refused.keys():
            raise BackendError(f"{next(iter(refused.values()))}; use --backend torch")
        placement.refused = refused | placement.refused
    files = iter(plans.keep(parts))
    write_manifest(
        folder, [_record(s, placement, next(files) if s.kind == "plan" else None) for s in segments]
    )
    return _notes(graph, segments, placement, flavour(trt))


def _host_tables(graph: Graph) -> list[Tensor]:
    """With no GPU, there is no telling what will fit."""
    if not torch.cuda.is_available():
        return []
    device = torch.device("cuda", torch.cuda.current_device())
    return tables_that_do_not_fit(graph, free_bytes(device))


def _unfit(parts: Sequence[Graph], ranges: Ranges) -> dict[str, str]:
    """Nodes that read the shape of an input that no profile can describe."""
    return {
        node.name: "a shape does not follow from the shapes of the inputs"
        for part in parts
        for tensor in part.inputs
        if not fits_profile(tensor.shape, ranges)
        for node in tensor.outputs
    }


def _placeable(graph: Graph, refused: dict[str, str]) -> dict[str, str]:
    """Shape arithmetic is copied into each segment that needs it, so its readers move instead."""
    host, moved = host_tensors(graph), dict(refused)
    for node in graph.nodes:
        for needed in ancestors(node.inputs, lambda tensor: tensor.name not in host):
            if needed.name in refused:
                moved.setdefault(node.name, refused[needed.name])
    return moved


def _record(segment: Segment, placement: Placement, plan: BuiltPlan | None) -> StepRecord:
    part = segment.graph
    inputs, outputs = names(part.inputs), names(part.outputs)
    if plan is not None:
        return plan.record(part)
    nodes = [present(node.outputs)[0].name for node in part.nodes]
    if segment.kind == "torch":
        return StepRecord("torch", inputs, outputs, nodes)
    sizes = [dim_text(placement.sizes[t.name]) for t in plugin_inputs(part.nodes[-1])[1]]
    return StepRecord("plugin", inputs, outputs, nodes[-1:], sizes)


def _notes(graph: Graph, segments: Sequence[Segment], placement: Placement, name: str) -> list[str]:
    plans = sum(segment.kind == "plan" for segment in segments)
    plugins = sum(bool(op_of(n)) and n.name not in placement.refused for n in graph.nodes)
    note = f"tensorrt: {name} built {plans} plan{'s' * (plans != 1)}"
    if plugins:
        where = "inside" if placement.inside else "between plans"
        note += f", with {plugins} plugin call{'s' * (plugins != 1)} {where}"
    host, by_reason = host_tensors(graph), defaultdict(list)
    for node in graph.nodes:
        if node.name in placement.refused and not host.issuperset(names(node.outputs)):
            by_reason[placement.refused[node.name]].append(describe(node))
    notes = [note]
    if has_sparse_weights(graph):
        notes.append("sparsity: the sparse-weights flag is set, and TensorRT chooses the layers")
    for reason, nodes in by_reason.items():
        listed = ", ".join(nodes[:3]) + (f" and {len(nodes) - 3} more" if len(nodes) > 3 else "")
        notes.append(f"tensorrt: the torch backend runs {listed}, because {reason}")
    return notes
