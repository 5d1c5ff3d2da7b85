"""Makes a build's check cases from the source model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any

import numpy as np

from ..batching.draw import Inputs, draw_inputs
from ..batching.validate import InputRules
from ..errors import BuildError, CheckError, InputError, InvalidInputs
from ..format.cases import Case
from ..format.config import EngineConfig
from ..format.dims import plain
from ..format.dtypes import BF16, FP32
from ..format.layout import BatchLayout
from ..graph.conversions import array_from_tensor
from ..graph.evaluate import Probe
from ..graph.plugin_nodes import op_of
from ..graph.walk import Graph, Tensor
from ..options import BuildOptions
from ..passes.rewrite import Rewritten
from ..runtime.inputs import InputTensors
from ..sources.samples import load_samples
from ..sources.torchscript.module import SavedModule
from .reference import Reference
from .sizes import small_sizes


def cases_from_source(
    reference: Reference, rewritten: Rewritten, options: BuildOptions, module: SavedModule | None
) -> list[Case]:
    graph, config = rewritten.graph, rewritten.config
    if module is not None:
        drawn = [read_samples(module.samples, config)]
        for inputs in module.resized:
            # Those past the engine's limits are left out.
            with suppress(BuildError):
                drawn.append(read_samples(inputs, config))
    elif options.samples is not None:
        drawn = [read_samples(options.samples, config)]
    else:
        distances = [node.attrs.get("max_distance", 0) for node in graph.nodes if op_of(node)]
        sizes = small_sizes(config, max(distances, default=0))
        drawn = [draw_inputs(config, entry) for entry in sizes]
    cases, failure = [], None
    for inputs in drawn:
        try:
            cases.append(Case(inputs, reference(inputs), {}))
        except InvalidInputs as error:
            failure = error
    if module is not None and failure is not None:
        raise CheckError(
            f"PyTorch's ONNX export fails where the module runs ({failure}); if it froze a size, "
            "fix the shapes with --opt-shapes"
        )
    if not cases and options.samples is not None:
        raise CheckError(f"the source model fails on the samples: {failure}")
    if not cases:
        raise CheckError(
            f"the source model fails on drawn inputs ({failure}), so the engine cannot be "
            "checked; give valid ones with --samples FILE.npz"
        )
    for keep in rewritten.keeps:
        _leave_out_padding(cases, graph, keep, config)
    return cases


def _leave_out_padding(
    cases: Sequence[Case], graph: Graph, keep: Tensor, config: EngineConfig
) -> None:
    probe = Probe(graph, [keep], []) if keep.inputs else None
    batch, length = keep.shape
    for case in cases:
        sizes = BatchLayout.of(config).sizes(case.inputs)
        kept = np.asarray(probe(sizes, case.inputs)[0] if probe else case.inputs[keep.name])
        for output in graph.outputs[: len(config.outputs)]:
            if list((output.shape or ())[:2]) == [batch, length]:
                case.compared[output.name] = kept
            elif list((output.shape or ())[:1]) == [plain(batch * length)]:
                case.compared[output.name] = kept.reshape(-1)


def read_samples(samples: str | PathLike[str] | Mapping[str, Any], config: EngineConfig) -> Inputs:
    """The user's example inputs, checked as a run's are."""
    given = load_samples(samples)
    for info in config.inputs:
        # An .npz file cannot hold bf16.
        if info.dtype == BF16.name and getattr(given.get(info.name), "dtype", None) == FP32:
            given[info.name] = given[info.name].astype(BF16)
    rules = InputRules(config)
    try:
        tensors = InputTensors(config.inputs)(given)
        inputs = {name: array_from_tensor(tensor.cpu()) for name, tensor in tensors.items()}
        rules.check_values(inputs, rules.sizes(inputs))
    except InputError as error:
        raise BuildError(f"the samples are not valid inputs: {error}") from None
    return inputs
