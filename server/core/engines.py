"""The repository of the process that owns the engines. It loads them, and keeps the statistics."""

import asyncio
import atexit
import gc
import logging
import threading
from collections.abc import Callable, Coroutine, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...engine_builder.errors import SerrateError, first_line
from .errors import RequestError, ServeError
from .gauges import Board
from .process_setup import limit_threads
from .repository import Repository
from .service import ModelService
from .settings import Settings
from .statistics import Metrics, Statistics

if TYPE_CHECKING:
    from .engine_host import EngineHost

logger = logging.getLogger("serrate")


class Engines(Repository["EngineHost"]):
    def __init__(
        self, folders: Mapping[str, Path], settings: Settings, board: Board | None = None
    ) -> None:
        board = board or Board(folders)
        self.metrics = Metrics()
        self.statistics = {n: Statistics(n, self.metrics, g) for n, g in board.models.items()}
        super().__init__(folders, settings, board, self.statistics)
        for gauges in board.models.values():
            gauges.room = settings.max_queue_size
        # This is set when serving must stop, and `failure` says why.
        self.ended, self.failure = threading.Event(), ""
        # With front ends, this gives them the loaded models, and waits until all have them.
        self.share: Callable[[], Coroutine[None, None, None]] | None = None
        self._reloading = asyncio.Lock()

    def load_all(self, loaded: Callable[[], None] = lambda: None) -> None:
        """`loaded` is called after each model, which is ready when that returns."""
        # This imports PyTorch, which takes seconds. By now the health routes answer.
        import_module(".engine_host", __package__)
        logger.info("engines compute on %d CPU threads", limit_threads(self.settings.threads))
        # A full collection would otherwise walk the libraries' objects, and stall every request.
        gc.collect()
        gc.freeze()
        # Triton 3.9 reports frozen objects as leaks when Python exits.
        atexit.register(gc.unfreeze)
        for name in self.folders:
            try:
                self.loaded[name] = self._load(name)
            except SerrateError as error:
                raise ServeError(f"cannot serve {name!r}: {error}") from error
            loaded()
            self.board.models[name].is_ready = True
        self._require_default_prompt()

    async def reload(self, name: str) -> None:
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
            if self.share is not None:
                await self.share()
            await old.retire()
            del old
            # An engine's graph has reference cycles, so only a collection frees its weights.
            await asyncio.to_thread(gc.collect)

    async def metrics_page(self, accept: str) -> tuple[bytes, str]:
        return self.metrics.page(accept)

    async def triton_statistics(self) -> dict[str, dict[str, Any]]:
        return {name: each.for_triton() for name, each in self.statistics.items()}

    def fail(self, failure: str) -> None:
        self.failure = self.failure or failure
        self.ended.set()

    def close(self) -> None:
        # Closing waits for the GPU, which raises an error if the GPU has failed.
        while self.loaded and self.device_fault is None:
            self.loaded.popitem()[1].host.close_now()

    def _load(self, name: str) -> "ModelService[EngineHost]":
        from .engine_host import EngineHost

        folder, statistics = self.folders[name], self.statistics[name]
        gauges = self.board.models[name]
        host = EngineHost(folder, self.settings, gauges, statistics, self._on_device_lost)
        service = self.service_for(name, host)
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
        self.fail(f"the GPU has failed ({fault}); start again")
