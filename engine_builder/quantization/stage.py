"""Refuses a quantization that cannot run, and takes a graph's layers through the other files."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..backends.base import Backend
from ..backends.machine import require_fp8
from ..check.answers import Answers
from ..errors import BuildError
from ..format.config import Limits
from ..format.dims import is_known, shape_at
from ..graph.ir import Graph
from ..options import DEFAULT_TOKENS, BuildOptions
from ..passes.simplify import Repeats
from ..report import listed
from .choice import accurate_layers, faster_layers
from .layers import Layer, Left, find_layers, note_input_scales
from .ranges import fit_int8, fix_scales
from .reference import activations, quantized_answers

logger = logging.getLogger("serrate")


class Quantized(NamedTuple):
    layers: list[Layer]
    answers: Answers
    # Those with only the weights rounded, for `verify_halves`.
    unrounded: Answers | None = None

    @property
    def kind(self) -> str:
        return self.layers[0].codes.kind if self.layers else "none"


def refuse_quantization(options: BuildOptions, backends: Sequence[Backend]) -> None:
    """Before the long work."""
    on_gpu = "cuda" in backends[-1].devices
    if options.quantization == "int8" and (on_gpu or options.plan):
        raise BuildError(
            "--quantization int8 is for the CPU, and neither a GPU's backend nor a plan runs it; "
            "give --backend onnxruntime and no --plan, or use --quantization fp8"
        )
    if options.quantization == "fp8" and not on_gpu:
        raise BuildError(
            "--quantization fp8 needs an Ada, Hopper or later GPU, but this engine is for the CPU; "
            "use --quantization int8, or build for a GPU with --backend torch"
        )
    if options.quantization == "fp8" and torch.cuda.is_available():
        require_fp8(torch.device("cuda"))


def quantize(
    graph: Graph,
    answers: Answers,
    options: BuildOptions,
    rows_of: Callable[[Layer], int],
    precision: str,
    device: torch.device,
    repeats: Repeats,
) -> Quantized:
    """Chooses layers of the rewritten `graph`. Set its precision, and then call `store_layers`."""
    kind, source = options.quantization, answers.source
    if kind == "none":
        return Quantized([], answers)
    logger.info("quantizing to %s", kind)
    layers, left = find_layers(graph, source, kind, device, repeats)
    if not layers:
        reasons = (f"{listed(names)}: {why}" for why, names in left.items())
        why = next(reasons, "no matmul has a weight in fp32, fp16 or bf16")
        raise BuildError(f"--quantization has no layer to quantize ({why}); leave it out")
    total, chooses = len(layers) + sum(map(len, left.values())), options.quantized_layers == "auto"
    if options.measures_activations:
        seen = activations(source, layers, answers.runs)
        if options.has_fixed_scales:
            fix_scales(layers, seen)
        elif kind == "int8":
            fit_int8(layers, seen, device)
        if chooses:
            layers = accurate_layers(layers, seen, device, left)
    if chooses and device.type == "cuda":
        layers = faster_layers(layers, rows_of, precision, device, left)
    answers = replace(answers, notes=[*answers.notes, *_notes(kind, layers, total, left)])
    if not layers:
        logger.warning("no layer gains from %s; --quantized-layers all overrules that", kind)
        return Quantized([], answers)
    note_input_scales(layers)
    return Quantized(layers, *quantized_answers(source, layers, answers))


def timed_rows(limits: Limits, options: BuildOptions) -> Callable[[Layer], int]:
    """A layer's rows in the largest run, or at the usual shape if one was given."""
    sizes = {name: s.opt if options.opt_shapes else s.max for name, s in limits.dims.items()}
    most = min(limits.max_num_tokens or DEFAULT_TOKENS, DEFAULT_TOKENS)

    def rows(layer: Layer) -> int:
        shape = layer.source.inputs[0].shape
        known = shape and is_known(shape[:-1], sizes)
        return max(1, min(math.prod(shape_at(shape[:-1], sizes)), most)) if known else most

    return rows


def _notes(kind: str, layers: Sequence[Layer], total: int, left: Left) -> Iterator[str]:
    fixed = [layer.name for layer in layers if layer.input_scale is not None]
    by_token = [layer.name for layer in layers if layer.input_scale is None]
    among = f"of {total} linear layer{'s' * (total != 1)}"
    for names, scaling in ((by_token, "a scale for each token"), (fixed, "fixed scales")):
        if names:
            yield f"quantization: {kind} in {len(names)} {among}, with {scaling}: {listed(names)}"
    for reason, names in left.items():
        yield f"quantization: left {listed(names)} wide, because {reason}"
