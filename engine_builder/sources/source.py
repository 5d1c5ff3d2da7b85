"""Reads whatever the user gave as one source graph."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import BuildError
from ..format.config import ValueRule
from ..graph.ir import Graph
from ..options import SHAPE_OPTIONS, BuildOptions
from .dimensions import split_dimensions
from .names import is_text_model
from .onnx_file import read_source
from .runtime_operators.spell import spell_out
from .text.files import clean_copy
from .text.vetting import vet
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
    # The file's own graph, where `graph` spells out ONNX Runtime's operators.
    written: Graph | None = None
    rules: Sequence[ValueRule] = ()
    # For the report: where the graph is not as the file has it.
    notes: Sequence[str] = ()


def read_model(model: str | PathLike[str], options: BuildOptions, scratch: Path) -> Source:
    """`scratch` is an empty folder that lasts as long as the build."""
    if is_text_model(model):
        return _read_text_model(os.fspath(model), options, scratch / "model.onnx")
    if options.pooling is not None:
        raise BuildError(
            f"--pooling is for a text model's folder or hub name, not {str(model)!r}; leave it out"
        )
    logger.info("reading %r", str(path := Path(model)))
    if not is_torch_file(path):
        return _read_onnx(path, options)
    module = SavedModule(path, options)
    return Source(source_from_module(module, options), options, module=module)


def _read_onnx(path: Path, options: BuildOptions) -> Source:
    notes = split_dimensions(graph := read_source(path), options)
    source = Source(graph, options, onnx_file=path, notes=notes)
    if (spelled := spell_out(graph, any_mask=options.keep_padding or options.no_fusion)) is None:
        return source
    notes += spelled.notes
    return replace(source, graph=spelled.graph, written=graph, rules=spelled.rules, notes=notes)


def _read_text_model(name: str, options: BuildOptions, path: Path) -> Source:
    if find_spec("sentence_transformers") is None:
        raise BuildError(
            f"{name!r} is not a file, and building from a hub name or a model's folder needs "
            "more packages; run pip install '.[text]' in Serrate's folder"
        )
    for option in (*SHAPE_OPTIONS, "jagged"):
        if getattr(options, option):
            raise BuildError(
                f"--{option.replace('_', '-')} does not apply to a text model; "
                "use --max-batch-size, --max-seq-len and --max-num-tokens"
            )
    logger.info("loading %r", name)
    description = vet(name, options.pooling, options.ignore_auto_map)
    copy = clean_copy(name, description.subfolders, path.with_name("files"))
    warning = None
    if description.ignored_code:
        warning = (
            f"the auto_map of {' and '.join(description.ignored_code)} is ignored, so this is "
            "transformers' native model, which may differ from the model's own code"
        )
        logger.warning("%s", warning)
    # Only now, as sentence-transformers takes seconds to import.
    from .text.model import TextModel, export, load_model, text_config
    from .text.quiet import libraries_quiet

    with libraries_quiet():
        loaded = load_model(name, description, options.pooling, copy)
        text = TextModel(name, loaded, text_config(name, loaded, options), warning)
        logger.info("exporting it to ONNX")
        export(name, loaded, text.config, path)
    options = replace(options, max_seq_len=text.config.max_length)
    return Source(read_source(path), options, onnx_file=path, text=text)
