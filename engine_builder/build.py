"""read -> rewrite -> reference answers -> precision -> compile -> check -> write

Each stage returns what it found. None changes a config that it was given.
"""

import logging
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from .analysis.merging.proof import with_proof
from .backends.base import Backend
from .backends.program import choice_notes
from .backends.registry import BACKENDS, backends_to_try
from .check.answers import reference_answers
from .check.largest import verify_largest
from .check.text import check_text
from .errors import BackendError, BuildError, CheckError, EngineError
from .format import folder
from .format.cases import Case, LongCase, write_cases
from .format.config import EngineConfig
from .graph.edit import copy_graph
from .graph.files import read_graph, write_graph
from .graph.watch import watched
from .options import BuildOptions
from .passes.precision import own_precision
from .passes.rewrite import rewrite_source, set_precision
from .passes.sparsity import pack_sparse_weights, prune_weights
from .runtime.assemble import engine_from_graph
from .runtime.engine import Engine
from .runtime.parts import main_part
from .runtime.verify import verify_engine
from .sources.names import default_target, refuse_wrong_path
from .sources.onnx_file import read_source
from .sources.source import Source, read_model

if TYPE_CHECKING:
    from .sources.text.model import TextModel

logger = logging.getLogger("serrate")


class _Draft(NamedTuple):
    """A folder that holds a graph and is not yet an engine."""

    folder: Path
    cases: Sequence[Case]
    long: LongCase | None
    # The ONNX file, to ask if the engine fails at its limits. TorchScript is not run there.
    source: Path | None
    options: BuildOptions


def build_engine(
    model: str | PathLike[str], output: str | PathLike[str] | None = None, **options: Any
) -> Path:
    """Build the ONNX or TorchScript file `model` into `output`, by default `<model>.engine`.

    `model` may also be a text model's folder, or a `str` that is its hub name.
    The options are `build-engine`'s flags, as in `max_seq_len=512`. Returns the engine's path.
    A build that fails raises `BuildError` and leaves an earlier engine as it was.
    """
    known = [field.name for field in fields(BuildOptions)]
    if unknown := sorted(options.keys() - set(known)):
        raise BuildError(f"{unknown[0]!r} is not an option; the options are {', '.join(known)}")
    chosen = BuildOptions(**options)
    refuse_wrong_path(model)
    backends = backends_to_try(chosen.backend)
    target = default_target(model) if output is None else Path(output)
    folder.refuse_foreign_files(target)
    with TemporaryDirectory(prefix="serrate-") as scratch, watched():
        source = read_model(model, chosen, Path(scratch))
        with folder.staged_folder(target) as staging:
            config, draft = _write_graph(source, backends[0], staging)
            text = source.text
            # Its weights make room for the engine's.
            del source
            config = _compile_with_any(backends, config, draft)
            if text is not None:
                config = _add_tokenizer(text, config, draft)
            logger.info("writing %r", str(target))
            folder.write_config(staging, config)
    return target


def _write_graph(source: Source, backend: Backend, staging: Path) -> tuple[EngineConfig, _Draft]:
    """Rewrite the source, take its answers, set the precision, and write the graph and cases."""
    options, unpruned, pruning = source.options, None, []
    if options.sparsity == "prune":
        logger.info("pruning weights to 2:4")
        unpruned, pruning = copy_graph(source.graph), prune_weights(source.graph)
    rewritten = rewrite_source(source.graph, options, source.text is not None)
    rewritten.config.value_rules += source.rules
    precision, widened = _choose_precision(source, backend)
    device = BACKENDS["torch"].choose_device(None if "cuda" in backend.devices else "cpu")
    answers = reference_answers(source, unpruned, rewritten, precision, device)
    scaled = set_precision(rewritten, precision, answers.peaks)
    packed = [] if options.sparsity == "off" else pack_sparse_weights(rewritten.graph)
    write_graph(rewritten.graph, staging / folder.GRAPH, folder.WEIGHTS)
    notes = [*source.notes, *rewritten.config.notes, *widened]
    notes += [*pruning, *answers.notes, *scaled, *packed]
    config = replace(rewritten.config, precision=precision, check=answers.record, notes=notes)
    if not options.no_check:
        write_cases(answers.cases, config, staging / folder.CASES, answers.long)
    return config, _Draft(staging, answers.cases, answers.long, source.onnx_file, options)


def _choose_precision(source: Source, backend: Backend) -> tuple[str, list[str]]:
    """The precision, and a note if it is not the one that was wanted."""
    wanted = source.options.precision or own_precision(source.graph)
    if wanted in backend.precisions:
        return wanted, []
    if source.options.precision:
        logger.warning("the %s backend computes in fp32, not %s", backend.name, wanted)
    return "fp32", [f"precision: fp32, not {wanted}, as ONNX Runtime runs on the CPU"]


def _compile_with_any(
    backends: Sequence[Backend], config: EngineConfig, draft: _Draft
) -> EngineConfig:
    backend, *others = backends
    try:
        return _compile(backend, config, draft)
    except (BackendError, CheckError) as error:
        if not others:
            raise
        logger.warning("TensorRT failed, so the %s backend is used: %s", others[0].name, error)
        notes = [*config.notes, f"{backend.name}: not used, because {error}"]
    for path in draft.folder.iterdir():
        if path.name not in (folder.GRAPH, folder.WEIGHTS, folder.CASES):
            path.unlink()
    return _compile_with_any(others, replace(config, notes=notes), draft)


def _compile(backend: Backend, config: EngineConfig, draft: _Draft) -> EngineConfig:
    """Compile and check what was written, so that the check sees what a load will."""
    staging, cases, long, source, options = draft
    graph = read_graph(staging / folder.GRAPH)
    notes = backend.compile(*main_part(graph, config.limits), staging, config.workspace_bytes)
    config = replace(
        config, backend=backend.name, tensorrt=backend.platform(), notes=[*config.notes, *notes]
    )
    if "cpu" not in backend.devices and not torch.cuda.is_available():
        return with_proof(graph, config)
    logger.info("loading the %s engine", backend.name)
    try:
        engine = engine_from_graph(graph, config, backend.choose_device(), staging, staging)
    except EngineError as error:
        raise BackendError(str(error)) from error
    with engine:
        notes = [*config.notes, *choice_notes(engine.programs), *_slow_notes(engine, backend)]
        if options.no_check:
            return with_proof(graph, replace(config, notes=notes))
        logger.info("checking it against the source model")
        record = verify_engine(engine, cases, long)
        if options.samples is None and source is not None:
            logger.info("running it at its limits")
            largest, short = verify_largest(engine, cases, partial(read_source, source))
            record, notes = replace(record, largest=largest), [*notes, *short]
    return with_proof(graph, replace(config, notes=notes, check=record))


def _slow_notes(engine: Engine, backend: Backend) -> list[str]:
    steps = engine.slow_steps() if "cuda" in backend.devices else []
    if engine.device.type == "cuda":
        return [f"no CUDA graph: {step}" for step in steps]
    return [f"fallback: {step}, in ONNX Runtime" for step in steps if step.endswith("the CPU")]


def _add_tokenizer(text: "TextModel", config: EngineConfig, draft: _Draft) -> EngineConfig:
    """Store the tokenizer, and check the whole engine from text to answer."""
    from .sources.text.quiet import libraries_quiet

    staging, options = draft.folder, draft.options
    tokenizer = text.loaded.tokenizer.backend_tokenizer.to_str()
    (staging / folder.TOKENIZER).write_text(tokenizer, encoding="utf-8")
    config = replace(config, text=text.config)
    folder.write_config(staging, config)
    # Pruning changes the answers on purpose.
    answers = config.check.status == "passed" and options.sparsity != "prune"
    logger.info("checking it against sentence-transformers")
    with libraries_quiet():
        result = check_text(text.name, text.loaded, staging, config, answers)
    return replace(config, notes=[*config.notes, text.summary(), result])
