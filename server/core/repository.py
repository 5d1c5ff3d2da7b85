"""The models that one process serves, by name, and their reloading."""

import asyncio
import gc
import logging
import threading
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...engine_builder.errors import SerrateError, first_line
from ...engine_builder.format.tasks import TASKS
from .errors import DeviceLostError, NotFoundError, NotReadyError, RequestError, ServeError, quoted
from .memory import MemoryBudget
from .metadata import MODEL_VERSION
from .process_setup import limit_threads
from .settings import Settings
from .statistics import Metrics, Statistics

if TYPE_CHECKING:
    from .service import ModelService

logger = logging.getLogger("serrate")


class Repository:
    def __init__(self, folders: Mapping[str, Path], settings: Settings) -> None:
        self.folders, self.settings = dict(folders), settings
        self.budget, self.metrics = MemoryBudget(settings.max_body_size), Metrics()
        self.statistics = {name: Statistics(name, self.metrics) for name in folders}
        self.loaded: dict[str, ModelService] = {}
        # This is set when serving must stop. `device_fault` says why, if the GPU is the cause.
        self.ended = threading.Event()
        self.device_fault: str | None = None
        self._reloading = asyncio.Lock()

    def load_all(self) -> None:
        # This imports PyTorch, which takes seconds. By now the health routes answer.
        import_module(".service", __package__)
        logger.info("engines compute on %d CPU threads", limit_threads(self.settings.threads))
        # A full collection would otherwise walk the libraries' objects, and stall every request.
        gc.collect()
        gc.freeze()
        for name in self.folders:
            try:
                self.loaded[name] = self._load(name)
            except SerrateError as error:
                raise ServeError(f"cannot serve {name!r}: {error}") from error
        self._require_default_prompt()

    async def reload(self, name: str) -> None:
        """New requests go to the new engine, and those already admitted finish on the old one."""
        self.service(name)
        async with self._reloading:
            try:
                new = await asyncio.to_thread(self._load, name)
            # PyTorch reports a GPU that has no room for both engines as a RuntimeError.
            except (SerrateError, RuntimeError, MemoryError) as error:
                raise RequestError(
                    f"model {name!r} keeps its old engine, because its folder did not "
                    f"load: {first_line(error)}"
                ) from None
            old, self.loaded[name] = self.loaded[name], new
            await old.retire()
            del old
            # An engine's graph has reference cycles, so only a collection frees its weights.
            await asyncio.to_thread(gc.collect)

    def service(self, name: str, version: str = MODEL_VERSION) -> "ModelService":
        self.require_known(name, version)
        if self.device_fault is not None:
            raise DeviceLostError(f"the GPU has failed ({self.device_fault}); try another server")
        if name not in self.loaded:
            raise NotReadyError(f"model {name!r} is still loading; try again later")
        return self.loaded[name]

    def require_known(self, name: str, version: str = MODEL_VERSION) -> None:
        if name not in self.folders:
            served = ", ".join(map(repr, self.folders))
            raise NotFoundError(f"there is no model {quoted(name)}; this server has {served}")
        if version != MODEL_VERSION:
            raise NotFoundError(
                f"model {name!r} has no version {quoted(version)}; its version is {MODEL_VERSION}"
            )

    def require_ready(self) -> None:
        for name in self.folders:
            self.service(name)

    def text_models(self, *tasks: str) -> list[str]:
        """Raises until every model is loaded, because only then is its task known."""
        texts = {name: self.service(name).config.text for name in self.folders}
        return [name for name, text in texts.items() if text and text.task in tasks]

    def choose_text_model(self, asked: str | None, *tasks: str) -> str:
        names = self.text_models(*tasks)
        # A hub name, OWNER/NAME, selects the engine that was built from it.
        name = names[0] if asked is None and len(names) == 1 else (asked or "").rpartition("/")[2]
        if name in names:
            return name
        nouns = [TASKS[task].noun for task in tasks]
        kind = "a text model" if len(tasks) == len(TASKS) else " or ".join(nouns)
        if not names:
            texts = {name: self.service(name).config.text for name in self.folders}
            served = [f"{name!r} answers {text.route}" for name, text in texts.items() if text]
            raise NotFoundError(
                f"none of this server's models is {kind}; "
                + (", ".join(served) or "build one from a hub name, a folder or with --tokenizer")
            )
        choices = f"choose from {', '.join(map(repr, names))}"
        if asked is None:
            raise RequestError(f"the body has no 'model' but this server has several; {choices}")
        raise NotFoundError(f"{quoted(asked)} is not {kind} of this server; {choices}")

    def index(self) -> list[dict[str, Any]]:
        states = {name: "READY" if name in self.loaded else "LOADING" for name in self.folders}
        if self.device_fault is not None:
            states = dict.fromkeys(states, "UNAVAILABLE")
        return [{"name": name, "version": MODEL_VERSION, "state": states[name]} for name in states]

    def close(self) -> None:
        # Closing waits for the GPU, which raises an error if the GPU has failed.
        while self.loaded and self.device_fault is None:
            self.loaded.popitem()[1].close()

    def _load(self, name: str) -> "ModelService":
        from .service import ModelService

        folder, statistics = self.folders[name], self.statistics[name]
        service = ModelService(name, folder, self.settings, statistics, self._on_device_lost)
        logger.info("loaded %r from %r on %s", name, str(folder), service.device_name)
        text = service.config.text
        if text and text.task == "rerank" and not (text.sigmoid or self.settings.sigmoid_scores):
            logger.warning(
                "%r scores with logits, but clients of Cohere and TEI expect 0 to 1; for those, "
                "give --sigmoid-scores",
                name,
            )
        return service

    def _require_default_prompt(self) -> None:
        if (prompt := self.settings.default_prompt_name) is None:
            return
        texts = {name: s.config.text for name, s in self.loaded.items() if s.config.text}
        known = sorted({each for text in texts.values() for each in text.prompts})
        if prompt not in known:
            raise ServeError(
                f"--default-prompt-name is {prompt!r} but no model has that prompt; their prompts "
                f"are {', '.join(map(repr, known)) or 'none'}"
            )
        for name, text in texts.items():
            if prompt not in text.prompts:
                logger.warning("%r has no prompt %r, so it keeps its own default", name, prompt)

    def _on_device_lost(self, fault: str) -> None:
        self.device_fault = self.device_fault or fault
        self.ended.set()
