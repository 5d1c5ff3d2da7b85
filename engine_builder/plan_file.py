"""`--plan FILE`: one TensorRT plan for the whole model, for a program of the user's own."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from ..plugins.adapters.tensorrt_flavours import parser_environment, parses_plugins
from .backends.tensorrt.library import flavour, library
from .backends.tensorrt.manifest import read_manifest
from .backends.tensorrt.whole import WHOLE_PLAN, whole_profiles
from .compiling import Draft, compile_apart
from .errors import BackendError, BuildError
from .format.config import EngineConfig
from .graph.ir import Graph
from .graph.plugin_nodes import op_of
from .report import listed
from .sources.source import Source

# "ftrt", "ptrt" or "vtrt", by the flavour and version of TensorRT.
_PLAN_START = rb"[a-z]trt"
_PROMISES = {"mask": "hold only 0 and 1", "right_padded": "have its padding on the right"}


@dataclass
class StagedPlan:
    """A folder beside the plan's place, so that moving it there cannot fail halfway."""

    target: Path
    folder: Path

    def publish(self) -> None:
        (step,) = read_manifest(self.folder)
        with open(self.folder / step.file, "r+b") as file:
            os.fsync(file.fileno())
        (self.folder / step.file).replace(self.target.resolve())


@contextmanager
def staged_plan(target: Path, engine: Path) -> Iterator[StagedPlan]:
    """Fails at once if TensorRT is missing or `target` is no place for a plan."""
    _refuse_place(target, engine)
    WHOLE_PLAN.require_available()
    try:
        (parent := target.resolve().parent).mkdir(parents=True, exist_ok=True)
        scratch = TemporaryDirectory(prefix=".building-", dir=parent)
    except OSError as error:
        raise BuildError(
            f"cannot write {str(target)!r}: {error.strerror}; give --plan another file"
        ) from None
    with scratch as folder:
        yield StagedPlan(target, Path(folder))


def _refuse_place(target: Path, engine: Path) -> None:
    fault = None
    if target.resolve().is_relative_to(engine.resolve()):
        fault = f"is in the engine's folder {str(engine)!r}, which a build replaces"
    elif os.path.isdir(target) or engine.resolve().is_relative_to(target.resolve()):
        fault = "is a folder"
    elif os.path.exists(target) and not _is_plan(target):
        fault = "is not a plan and would be lost"
    if fault:
        raise BuildError(f"--plan {str(target)!r} {fault}; give another file, such as model.plan")


def _is_plan(path: Path) -> bool:
    """An empty file counts, as `mktemp` makes one."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        return re.fullmatch(b"|" + _PLAN_START, file.read(4)) is not None


def refuse_plugins(graph: Graph, source: Source) -> None:
    """Before the long work, if this TensorRT cannot put the graph's plugins in a plan."""
    trt = library()
    if parses_plugins(trt) or not (needed := sorted({n.op for n in graph.nodes if op_of(n)})):
        return
    # The model's own calls would stay.
    written = source.graph if source.written is None else source.written
    unfuse = "" if any(map(op_of, written.nodes)) else "add --no-fusion, or "
    raise BackendError(
        f"the plan needs the plugin {listed(needed)}, but {flavour(trt)} {trt.__version__} takes "
        f"no plugins in a plan; {unfuse}use full TensorRT or TensorRT-RTX 1.7 or later"
    )


def compile_plan(draft: Draft, target: Path) -> list[str]:
    """Compile and check the plan in the draft's folder, and return the report's lines."""
    skipped = WHOLE_PLAN.why_not_here() or (None if draft.cases else "--no-check was given")
    if not skipped and any(None in (info.shape or ()) for info in draft.config.outputs):
        skipped, draft = "an output's shape depends on values", draft._replace(cases=())
    try:
        with TemporaryDirectory(prefix="serrate-") as links:
            environment = parser_environment(library(), Path(links))
            config = compile_apart(WHOLE_PLAN, draft, environment=environment).config
    except BuildError as error:
        raise type(error)(f"cannot make the plan {str(target)!r}: {error}") from error
    return [f"plan: {line}" for line in _report(config, target, skipped)]


def _report(config: EngineConfig, target: Path, skipped: str | None) -> Iterator[str]:
    assert config.tensorrt is not None
    yield f"{target}, {config.number_formats}, built by {config.tensorrt}"
    loader = f"{config.tensorrt.flavour} {config.tensorrt.version}"
    if config.plugins:
        yield (
            f"holds the plugin {listed(sorted(config.plugins))}, so it loads with {loader} in "
            "Python, after register_plugins()"
        )
    else:
        yield f"holds no plugin, so it loads with {loader} and no Serrate"
    # A plan cannot refuse a mask, so it may fuse less than the engine does.
    yield from (note for note in config.notes if note.startswith(("attention: declined", "quant")))
    for index, ranges in enumerate(whole_profiles(config.limits)):
        spans = "; ".join(f"{name} {span.min} to {span.max}" for name, span in ranges.items())
        yield f"profile {index}: {spans or 'fixed shapes'}"
    for rule in config.value_rules:
        if rule.kind in _PROMISES:
            yield f"{rule.tensor!r} must {_PROMISES[rule.kind]}, which a plan cannot check"
    if skipped:
        yield f"not checked, because {skipped}"
    else:
        worst = max(config.check.errors.values(), key=lambda e: (e.engine or 0) / e.allowed)
        yield (
            f"checked on {config.check.device}; error {worst.engine:.1e} "
            f"(allowed {worst.allowed:.1e})"
        )
