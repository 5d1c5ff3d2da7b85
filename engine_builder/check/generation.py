"""The source model's logits for token ids that are drawn, which a generator is held to."""

import logging
from collections.abc import Iterator

import numpy as np
import torch

from ..errors import CheckError, InvalidInputs
from ..format.cases import Case, checked_tokens
from ..format.config import CheckRecord
from ..format.dtypes import INT64
from ..format.generation import GenerationConfig
from ..format.markers import DECODER_IDS, IDS, INPUT_LEN, LOGITS, SEQ_LEN
from ..graph.edit import Editor, copy_graph, tidy
from ..graph.ir import Graph
from ..graph.shape_inference import annotate_shapes
from ..options import BuildOptions
from ..passes.generation.forward import read_forward
from .answers import Answers
from .reference import Reference, allowed_errors

# Both sides of the long case pass several pages, and a tile of the kernel's keys.
_LONG, _LONGEST = 80, 1024

logger = logging.getLogger("serrate")


def generation_answers(
    source: Graph,
    config: GenerationConfig,
    reach: int,
    precision: str,
    device: torch.device,
    options: BuildOptions,
) -> Answers:
    """The long case goes past `reach`, the distance up to which a bias or window changes."""
    if options.no_check and precision != "fp16" and not options.measures_activations:
        return Answers(source, [], {}, CheckRecord("off"), [])
    logger.info("running the source model")
    graph = _some_logits(source, config.vocab_size)
    reference, sizes = Reference(graph, precision == "fp16"), [*_sizes(config, reach)]
    try:
        drawn = [_draw(config, each) for each in sizes]
        cases = [Case(ids, reference(ids), {}) for ids in drawn]
    except InvalidInputs as error:
        raise CheckError(f"the source model fails on drawn token ids: {error}") from None
    peaks = reference.peaks
    if options.no_check:
        return Answers(graph, [], peaks, CheckRecord("off"), [], runs=drawn)
    # Its copy of the weights makes room for PyTorch's.
    del reference
    logger.info("measuring PyTorch's own error in %s", precision)
    errors = allowed_errors(graph, cases, precision, device)
    return Answers(
        graph, cases, peaks, CheckRecord("pending", sizes, errors=errors), [], runs=drawn
    )


def _some_logits(source: Graph, vocab_size: int) -> Graph:
    """The source, from int64 ids to `[length, checked tokens]`."""
    graph = copy_graph(source)
    read_forward(graph)
    annotate_shapes(graph)
    editor, (logits,), tokens = Editor(graph), graph.outputs, checked_tokens(vocab_size)
    logits.name = editor.fresh("all_logits")
    inputs = [logits, editor.constant(tokens, INT64)]
    some = editor.add("Gather", inputs, logits.dtype, [*logits.shape[:2], len(tokens)], axis=2)
    graph.outputs = [editor.reshape(some, some.shape[1:])]
    graph.outputs[0].name = LOGITS
    tidy(graph)
    return graph


def _sizes(config: GenerationConfig, reach: int) -> Iterator[dict[str, int]]:
    long = min(max(_LONG, reach + reach // 2), _LONGEST)
    for source, target in ((long, long), (3, 7)):
        # One place is left for a new token.
        sizes = {SEQ_LEN: min(target, config.max_seq_len - 1)}
        yield (
            {INPUT_LEN: min(source, config.max_input_len)} | sizes if config.has_encoder else sizes
        )


def _draw(config: GenerationConfig, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    draw = np.random.default_rng(sizes[SEQ_LEN])
    target = draw.integers(config.vocab_size, size=(1, sizes[SEQ_LEN]))
    if not config.has_encoder:
        return {IDS: target}
    source = draw.integers(config.source_vocab_size, size=(1, sizes[INPUT_LEN]))
    return {IDS: source, DECODER_IDS: target}
