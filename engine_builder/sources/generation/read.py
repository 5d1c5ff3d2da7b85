"""Decides whether a model generates, and reads its forward pass and its files."""

import logging
import os
from dataclasses import replace
from os import PathLike
from pathlib import Path

from ...errors import BuildError
from ...graph.ir import Graph
from ...options import SHAPE_OPTIONS, BuildOptions, flag_of
from ..names import is_text_model
from ..onnx_file import read_source
from ..text.read import open_origin
from ..torchscript.module import is_torch_file
from .files import GenerationFiles, is_generator, read_files
from .optimum import exported_files, join

_NOT_FOR_GENERATION = (*SHAPE_OPTIONS, "jagged", "samples", "plan", "padding_side")
_NOT_FOR_GENERATION += ("keep_padding", "no_fusion")

logger = logging.getLogger("serrate")


def generates(model: str | PathLike[str], options: BuildOptions) -> bool:
    if options.task != "auto" or not is_text_model(model):
        return options.task == "generate"
    return is_generator(os.fspath(model))


def read_generator(
    model: str | PathLike[str], options: BuildOptions, scratch: Path
) -> tuple[Graph, GenerationFiles]:
    _refuse_flags(options)
    name, options = os.fspath(model), replace(options, task="generate")
    if not is_text_model(model):
        if is_torch_file(Path(name)):
            raise BuildError(f"{name!r} is TorchScript, which cannot generate; export it to ONNX")
        return _read_exported([Path(name)], options.tokenizer, options, scratch)
    if options.tokenizer is None and (paths := exported_files(name)):
        return _read_exported(paths, name, options, scratch)
    origin, path = open_origin(name, options, scratch / "files"), scratch / "model.onnx"
    # Only now, as transformers takes seconds to import.
    from .pretrained import export_forward, with_tokenizer

    files = with_tokenizer(read_files(name), origin, needed=False)
    export_forward(origin, path)
    return read_source(path), files


def _read_exported(
    paths: list[Path], folder: str | PathLike[str] | None, options: BuildOptions, scratch: Path
) -> tuple[Graph, GenerationFiles]:
    """`folder` has the tokenizer and the settings. Without one, settings may be beside the file."""
    origin = None
    if folder is not None:
        origin = open_origin(str(paths[0]), replace(options, tokenizer=folder), scratch / "files")
    files = read_files(os.fspath(folder or paths[0].parent))
    if origin is not None:
        from .pretrained import with_tokenizer

        files = with_tokenizer(files, origin, needed=options.tokenizer is not None)
    logger.info("reading %s", " and ".join(repr(str(path)) for path in paths))
    graphs = [read_source(path) for path in paths]
    return join(*graphs) if len(graphs) > 1 else graphs[0], files


def _refuse_flags(options: BuildOptions) -> None:
    given = [flag_of(name) for name in _NOT_FOR_GENERATION if getattr(options, name)]
    for flag in [*given, *["--sparsity prune"] * (options.sparsity == "prune")]:
        raise BuildError(f"{flag} does not apply to a model that generates; leave it out")
