"""Vets a text model, loads it with the library that defines its task, and writes it as ONNX."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import BuildError
from ...options import SHAPE_OPTIONS, BuildOptions, flag_of
from ..names import is_text_model, refuse_wrong_tokenizer
from .files import clean_copy, require_package
from .vetting import vet

if TYPE_CHECKING:
    from .model import TextModel
    from .origin import Origin

logger = logging.getLogger("serrate")


def read_text_model(model: str, options: BuildOptions, path: Path) -> "TextModel":
    """`model` is a folder, a hub name, or an ONNX file with `options.tokenizer`."""
    text = load_text_model(model, options, path.with_name("files"))
    from .quiet import libraries_quiet

    with libraries_quiet():
        logger.info("exporting it to ONNX")
        text.write(path)
    return text


def open_origin(model: str, options: BuildOptions, scratch: Path) -> "Origin":
    """The vetted files of `model`, or of `options.tokenizer` if there is one."""
    _refuse_flags(model, options)
    name = model if options.tokenizer is None else os.fspath(options.tokenizer)
    logger.info("loading %r", name)
    description, task = vet(name, options)
    copy = clean_copy(name, description.subfolders, scratch)
    # Only now, as the libraries take seconds to import.
    from .origin import Origin

    origin = Origin(description, copy, task, options)
    if origin.warning:
        logger.warning("%s", origin.warning)
    return origin


def load_text_model(model: str, options: BuildOptions, scratch: Path) -> "TextModel":
    origin = open_origin(model, options, scratch)
    from .classifier import Classifier
    from .onnx_model import OnnxModel
    from .quiet import libraries_quiet
    from .sentence import SentenceModel
    from .templated import TemplateReranker

    with libraries_quiet():
        if options.tokenizer is not None:
            return OnnxModel(origin, Path(model))
        if options.template is not None:
            return TemplateReranker(origin)
        return Classifier(origin) if origin.task in Classifier.TASKS else SentenceModel(origin)


def _refuse_flags(model: str, options: BuildOptions) -> None:
    require_package("sentence_transformers", model if options.tokenizer is None else None)
    if options.tokenizer is not None:
        if is_text_model(model):
            raise BuildError(
                f"--tokenizer is for an ONNX file, and {model!r} has its own; leave the flag out"
            )
        refuse_wrong_tokenizer(options.tokenizer)
    for option in (*SHAPE_OPTIONS, "jagged"):
        if getattr(options, option):
            raise BuildError(
                f"{flag_of(option)} does not apply to a text model; "
                "use --max-batch-size, --max-seq-len and --max-num-tokens"
            )
