"""Makes a written graph into a checked engine, with one backend or with the faster of two."""

import importlib
import logging
import math
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from .analysis.merging.proof import with_proof
from .backends.base import Backend
from .backends.program import choice_notes
from .check.largest import verify_largest
from .check.speed import Times, usual_and_smallest_times
from .child import call_in_child
from .errors import BackendError, BuildError, EngineError
from .format import folder
from .format.cases import Case, LongCase
from .format.config import EngineConfig
from .graph.files import read_graph
from .runtime.assemble import engine_from_graph
from .runtime.engine import Engine
from .runtime.parts import main_part
from .runtime.verify import verify_engine
from .sources.onnx_file import read_source

logger = logging.getLogger("serrate")


class Draft(NamedTuple):
    """A folder that holds a graph and is not yet an engine."""

    folder: Path
    config: EngineConfig
    # Empty with --no-check.
    cases: Sequence[Case]
    long: LongCase | None
    # The ONNX file, to ask if the engine fails at its limits. None if it is not run there.
    source: Path | None


class Compiled(NamedTuple):
    config: EngineConfig
    times: Times


def compile_fastest(backends: Sequence[Backend], draft: Draft) -> EngineConfig:
    """Of two backends, the first may fail in any way, and the second writes no file."""
    if len(backends) == 1:
        return compile_draft(backends[0], draft).config
    built, notes = {}, []
    for backend, attempt in zip(backends, (compile_apart, compile_draft), strict=True):
        try:
            built[backend.name] = attempt(backend, draft, timed=True)
        except BuildError as error:
            if backend is backends[-1] and not built:
                raise
            (other,) = (other.name for other in backends if other is not backend)
            logger.warning("the %s backend failed, so %s is used: %s", backend.name, other, error)
            notes.append(f"{backend.name}: not used, because {error}")
    name, timings = fastest({name: compiled.times for name, compiled in built.items()})
    if name != backends[0].name:
        _delete_compiled(draft.folder)
    config = built[name].config
    return replace(config, notes=[*config.notes, *notes, *timings])


def fastest(times: Mapping[str, Times]) -> tuple[str, list[str]]:
    """The backend with the least geometric mean at the sizes that all ran, and the report's lines.

    With no such size it is the last.
    """
    names = list(times)
    shared = [sizes for sizes in times[names[0]] if all(sizes in times[name] for name in names)]
    best = min(reversed(names), key=lambda name: math.prod(times[name][at] for at in shared))
    if len(names) == 1:
        return best, []
    notes = [f"backend: {best}, " + ("the faster" if shared else "as drawn inputs cannot be timed")]
    for sizes in shared:
        each = ", ".join(f"{name} {times[name][sizes]:,.0f}" for name in names)
        notes.append(f"microseconds at {sizes}: {each}")
    return best, notes


def _delete_compiled(staging: Path) -> None:
    for path in staging.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name not in (folder.GRAPH, folder.WEIGHTS, folder.CASES):
            path.unlink()


def compile_apart(
    backend: Backend,
    draft: Draft,
    timed: bool = False,
    environment: Mapping[str, str] | None = None,
) -> Compiled:
    """`compile_draft` in a process of its own, on the same GPU and with the same TensorRT."""
    torch.cuda.empty_cache()
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
    imported = [name for name in ("tensorrt", "tensorrt_rtx") if name in sys.modules]
    work = partial(compile_draft, backend, draft, timed)
    return call_in_child(partial(_like_parent, device, imported, work), environment)


def _like_parent(device: int, imported: Sequence[str], work: Callable[[], Compiled]) -> Compiled:
    for name in imported:
        importlib.import_module(name)
    with torch.cuda.device(device):
        return work()


def compile_draft(backend: Backend, draft: Draft, timed: bool = False) -> Compiled:
    """Compile and check what was written, so that the check sees what a load will."""
    staging, config, cases, long, source = draft
    backend.require_available()
    graph = read_graph(staging / folder.GRAPH)
    notes = []
    if backend.compiles:
        notes = backend.compile(*main_part(graph, config), staging, config)
    config = replace(
        config, backend=backend.name, tensorrt=backend.platform(), notes=[*config.notes, *notes]
    )
    if backend.why_not_here():
        return Compiled(with_proof(graph, config), {})
    logger.info("loading the %s engine", backend.name)
    try:
        engine = engine_from_graph(graph, config, backend.choose_device(), staging, staging)
    except EngineError as error:
        raise BackendError(str(error)) from error
    with engine:
        notes = [*engine.config.notes, *choice_notes(engine.programs)]
        notes += _slow_notes(engine, backend)
        record = config.check
        if cases:
            logger.info("checking it against the source model")
            record = verify_engine(engine, cases, long)
        if cases and source is not None:
            logger.info("running it at its limits")
            largest, short = verify_largest(
                engine, cases, record.long, partial(read_source, source)
            )
            record, notes = replace(record, largest=largest), [*notes, *short]
        times = usual_and_smallest_times(engine, cases) if timed else {}
    return Compiled(with_proof(graph, replace(config, notes=notes, check=record)), times)


def _slow_notes(engine: Engine, backend: Backend) -> list[str]:
    steps = engine.slow_steps() if "cuda" in backend.devices else []
    if engine.device.type == "cuda":
        return [f"no CUDA graph: {step}" for step in steps]
    return [f"fallback: {step}, in ONNX Runtime" for step in steps if step.endswith("the CPU")]
