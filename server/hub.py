"""Builds a hub model, or a model's folder, into the cache, so that one command serves it."""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ..engine_builder.child import call_in_child
from ..engine_builder.errors import first_line
from ..engine_builder.format.config import FORMAT_VERSION
from ..engine_builder.format.folder import (
    CONFIG,
    WEIGHTS,
    cache_folder,
    installed_versions,
    read_config,
)
from ..engine_builder.report import printable
from ..engine_builder.sources.generation.files import is_generator
from ..engine_builder.sources.names import is_text_model
from .core.errors import ServeError

logger = logging.getLogger("serrate")

_HUB_SECONDS = 10
_VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# No build reads these, and they change while the model does not.
_NOT_OF_THE_MODEL = re.compile(r"\..*|.*\.(engine|log|out)")


@dataclass(frozen=True)
class Recipe:
    # If a build fails in one of these, the next is tried.
    precisions: tuple[str, ...]
    max_batch_size: int
    max_num_tokens: int


# fp16 rounds an eighth as much as bf16, and the build scales the matmuls that near its range.
# Texts of 64 tokens reach both limits together.
_GPU = Recipe(("fp16", "bf16"), max_batch_size=256, max_num_tokens=16384)
_CPU = Recipe(("fp32",), max_batch_size=64, max_num_tokens=16384)


def needs_building(path: str) -> bool:
    """Whether it names a model. An engine's path, even a wrong or a damaged one, does not."""
    is_engine = Path(path).suffix == ".engine" or os.path.exists(Path(path, WEIGHTS))
    return not is_engine and is_text_model(path)


class CachedEngine:
    """The engine that suits a model and a device. Its `folder` is known before it is built."""

    def __init__(self, model: str, device: str | None) -> None:
        self._model = model
        self.gpu, self._visible = _choose_gpu(device)
        self._recipe = _GPU if self.gpu else _CPU
        is_local = os.path.isdir(model)
        # A folder is known by its files alone, wherever it lies.
        source = None if is_local else model
        key = source, self.gpu, self._recipe, FORMAT_VERSION, installed_versions()
        name = f"{Path(os.path.abspath(model)).name[:48]}-{_digest(key)}"
        revisions = cache_folder().absolute() / "engines" / name
        revision = _folder_revision(model) if is_local else _hub_revision(model, revisions)
        self.folder = revisions / f"{revision}.engine"

    def build_if_missing(self) -> None:
        """Prints what was chosen. A build swaps its folder in whole, so one that exists is done."""
        if not self.folder.exists():
            try:
                self._build_in_turn()
            except OSError as error:
                raise ServeError(
                    f"cannot build into {str(self.folder.parent)!r}: {error.strerror}; set "
                    "SERRATE_CACHE_DIR to a folder that can be written"
                ) from None
        config = read_config(self.folder)
        if made := config.generation:
            limits = f"{made.max_batch_size} sequences a step, {made.max_input_len} tokens a prompt"
        else:
            texts, tokens = self._recipe.max_batch_size, config.limits.max_num_tokens
            length = f", {config.text.max_length} tokens a text" if config.text else ""
            limits = f"{texts} texts and {tokens} tokens a run{length}"
        _say(
            f"Chose for {self._model} on {self.gpu or 'CPU'}: {config.backend}, "
            f"{config.precision}; at most {limits}; cached in {self.folder}"
        )

    def _build_in_turn(self) -> None:
        revisions = self.folder.parent
        revisions.mkdir(parents=True, exist_ok=True)
        with open(revisions / "lock", "a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _say(f"Waiting for another server's build of {self._model}")
                fcntl.flock(lock, fcntl.LOCK_EX)
            if self.folder.exists():
                return
            # A build that was killed leaves its hidden folder, as large as the weights.
            for unfinished in revisions.glob(".*"):
                shutil.rmtree(unfinished, ignore_errors=True)
            if not any(self._build(each, lock.fileno()) for each in self._recipe.precisions):
                raise ServeError(
                    f"{self._model!r} did not build, for the reason above; to choose the options, "
                    "run build-engine and serve the folder that it writes"
                )

    def _build(self, precision: str, lock: int) -> bool:
        _say(f"Building {self._model} in {precision} for {self.gpu or 'CPU'}")
        flags: dict[str, object] = {"output": self.folder, "precision": precision}
        # The build's own limits for generation keep a long prompt from stalling the others.
        if not is_generator(self._model):
            flags["max-batch-size"] = self._recipe.max_batch_size
            flags["max-num-tokens"] = self._recipe.max_num_tokens
        command = [sys.executable, "-P", "-m", "serrate.engine_builder.cli"]
        command += [*(f"--{flag}={value}" for flag, value in flags.items()), "--", self._model]
        environment = {**os.environ, _VISIBLE_GPUS: self._visible}
        # The child holds the lock too, in case it outlives a server that is killed.
        with subprocess.Popen(
            command, stdout=sys.stderr, env=environment, pass_fds=[lock]
        ) as build:
            try:
                return build.wait() == 0
            finally:
                # Unlike SIGKILL, this lets a build that is still running clean up.
                build.terminate()
                build.wait()


def _choose_gpu(device: str | None) -> tuple[str | None, str]:
    """The GPU's name, or None for the CPU, and the `CUDA_VISIBLE_DEVICES` that shows only it."""
    if device == "cpu":
        return None, ""
    if not (match := re.fullmatch(r"cuda(?::(\d{1,4}))?", device or "cuda")):
        raise ServeError(f"{device!r} is not a device; give cpu, cuda or cuda:N")
    index = int(match[1] or 0)
    if (name := call_in_child(partial(_gpu_name, index))) is not None:
        visible = os.environ.get(_VISIBLE_GPUS)
        return name, visible.split(",")[index] if visible else str(index)
    if device is not None:
        raise ServeError(f"PyTorch finds no GPU {device!r}; check the driver, or give --device cpu")
    return None, ""


def _gpu_name(index: int) -> str | None:
    """It runs in a child, so that the server's main process needs neither PyTorch nor the GPU."""
    import torch

    is_there = torch.cuda.is_available() and index < torch.cuda.device_count()
    return torch.cuda.get_device_name(index) if is_there else None


def _folder_revision(model: str) -> str:
    """From the files' contents: images and archives give different files the same time."""
    digests, cache = {}, cache_folder().resolve()
    for parent, folders, files in os.walk(model, followlinks=True):
        folders[:] = [
            name
            for name in folders
            if not _NOT_OF_THE_MODEL.fullmatch(name) and Path(parent, name).resolve() != cache
        ]
        for name in files:
            if _NOT_OF_THE_MODEL.fullmatch(name) or not os.path.isfile(path := Path(parent, name)):
                continue
            # A file that cannot be read is either not needed, or named by the build's error.
            with suppress(OSError), open(path, "rb") as file:
                digests[str(path.relative_to(model))] = hashlib.file_digest(file, "sha256").digest()
    return _digest(sorted(digests.items()))


def _hub_revision(model: str, revisions: Path) -> str:
    """The hub's newest commit. Without the hub, that of the last build or the last download."""
    missing = f"{model!r} does not exist"
    remedy = "give a folder that build-engine wrote"
    if find_spec("huggingface_hub") is None:
        raise ServeError(f"{missing}; {remedy}, or for a hub name install serrate[text]")
    from huggingface_hub import model_info, try_to_load_from_cache

    try:
        if commit := model_info(model, timeout=_HUB_SECONDS).sha:
            return commit
        cause = "its answer names no commit"
    # The hub's client raises the errors of whichever HTTP library it uses.
    except Exception as error:
        cause = first_line(error)
    if built := list(revisions.glob("*.engine")):
        logger.warning("using the last build of %r, as the hub gave no revision (%s)", model, cause)
        return max(built, key=os.path.getmtime).stem
    with suppress(ValueError):
        if isinstance(config := try_to_load_from_cache(model, CONFIG), str):
            return Path(config).parent.name
    raise ServeError(
        f"{missing}, and the hub does not give a model of that name ({cause}); {remedy}, or "
        "check the name, and set HF_TOKEN for a private model"
    )


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _say(line: str) -> None:
    print(printable(line), flush=True)
