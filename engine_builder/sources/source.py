"""Reads whatever the user gave as one source graph."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import BuildError
from ..format.config import ValueRule
from ..graph.ir import Graph
from ..options import TEXT_OPTIONS, BuildOptions, flag_of
from .bags.replace import replace_bags
from .dimensions import split_dimensions
from .generation.files import GenerationFiles
from .generation.read import generates, read_generator
from .names import is_text_model
from .onnx_file import read_source
from .runtime_operators.spell import spell_out
from .text.read import read_text_model
from .torchscript.export import source_from_module
from .torchscript.module import SavedModule, is_torch_file

if TYPE_CHECKING:
    from .text.model import TextModel

logger = logging.getLogger("serrate")


@dataclass(frozen=True)
class Source:
    graph: Graph
    # With any limit that the model's own files set.
    options: BuildOptions
    # What the graph was made from. The check also compares with each that there is.
    onnx_file: Path | None = None
    module: SavedModule | None = None
    text: "TextModel | None" = None
    generation: GenerationFiles | None = None
    # The file's own graph, where `graph` spells out ONNX Runtime's operators or replaces loops.
    written: Graph | None = None
    rules: Sequence[ValueRule] = ()
    # The inputs of offsets that may end before their rows do.
    may_end_early: frozenset[str] = frozenset()
    # For the report: where the graph is not as the file has it.
    notes: Sequence[str] = ()


def read_model(model: str | PathLike[str], options: BuildOptions, scratch: Path) -> Source:
    """`scratch` is an empty folder that lasts as long as the build."""
    if generates(model, options):
        graph, files = read_generator(model, options, scratch)
        return _spelled_out(Source(graph, options, generation=files))
    if is_text_model(model) or options.tokenizer is not None:
        path = scratch / "model.onnx"
        text = read_text_model(os.fspath(model), options, path)
        options = replace(options, max_seq_len=text.max_seq_len(options))
        return replace(_read_onnx(path, options), text=text)
    for option in TEXT_OPTIONS:
        if getattr(options, option) != getattr(BuildOptions, option):
            raise BuildError(
                f"{flag_of(option)} is for a text model's folder or hub name, not {str(model)!r}; "
                "leave it out, or give an ONNX file its --tokenizer"
            )
    logger.info("reading %r", str(path := Path(model)))
    if not is_torch_file(path):
        return _read_onnx(path, options)
    module = SavedModule(path, options)
    graph, _, notes, early = replace_bags(source_from_module(module, options), has_samples=True)
    return Source(graph, options, module=module, may_end_early=early, notes=notes)


def _read_onnx(path: Path, options: BuildOptions) -> Source:
    notes = split_dimensions(graph := read_source(path), options)
    written, early = None, frozenset[str]()
    if not options.no_fusion:
        graph, written, found, early = replace_bags(graph, options.samples is not None)
        notes += found
    source = Source(
        graph, options, onnx_file=path, written=written, may_end_early=early, notes=notes
    )
    return _spelled_out(source)


def _spelled_out(source: Source) -> Source:
    graph, options = source.graph, source.options
    if (spelled := spell_out(graph, any_mask=options.keep_padding or options.no_fusion)) is None:
        return source
    written = graph if source.written is None else source.written
    notes = [*source.notes, *spelled.notes]
    return replace(source, graph=spelled.graph, written=written, rules=spelled.rules, notes=notes)
