"""The models that a server has, by name."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic

from ...engine_builder.format.tasks import TASKS
from .errors import DeviceLostError, NotFoundError, NotReadyError, RequestError, quoted
from .gauges import Board
from .memory import MemoryBudget
from .metadata import MODEL_VERSION
from .service import AnyHost, ModelService
from .settings import Settings
from .statistics import Recorder
from .tasks import SERVED_TASKS

# What an error calls a model that may have any of these tasks.
_KINDS = {(*SERVED_TASKS,): "a text model", (*TASKS,): "a text model that embeds or scores"}


class Repository(ABC, Generic[AnyHost]):
    def __init__(
        self,
        folders: Mapping[str, Path],
        settings: Settings,
        board: Board,
        recorders: Mapping[str, Recorder],
        index: int = 0,
    ) -> None:
        """`index` is this process's place among the server's front ends."""
        self.folders, self.settings = dict(folders), settings
        self.board, self.recorders = board, recorders
        self.budget = MemoryBudget(settings.max_body_size, board.held_bytes, index)
        self.loaded: dict[str, ModelService[AnyHost]] = {}
        self.device_fault: str | None = None

    @abstractmethod
    async def reload(self, name: str) -> None:
        """New requests go to the new engine, and those already admitted finish on the old one."""

    @abstractmethod
    async def metrics_page(self, accept: str) -> tuple[bytes, str]:
        """The whole server's metrics, with their media type."""

    @abstractmethod
    async def triton_statistics(self) -> dict[str, dict[str, Any]]:
        """The whole server's, by model."""

    def service_for(self, name: str, host: Any) -> ModelService[AnyHost]:
        gauges, recorder = self.board.models[name], self.recorders[name]
        return ModelService(name, self.folders[name], host, self.settings, gauges, recorder)

    def service(self, name: str, version: str = MODEL_VERSION) -> ModelService[AnyHost]:
        self.require_known(name, version)
        if self.device_fault is not None:
            raise DeviceLostError(f"the GPU has failed ({self.device_fault}); try another server")
        if not self.board.models[name].is_ready:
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
        return [name for name in self.folders if self.service(name).task in tasks]

    def choose_text_model(self, asked: str | None, *tasks: str) -> str:
        names = self.text_models(*tasks)
        # A hub name, OWNER/NAME, selects the engine that was built from it.
        name = names[0] if asked is None and len(names) == 1 else (asked or "").rpartition("/")[2]
        if name in names:
            return name
        kind = _KINDS.get(tasks) or " or ".join(SERVED_TASKS[task].noun for task in tasks)
        if not names:
            found = {name: self.service(name).task for name in self.folders}
            served = [f"{n!r} answers {SERVED_TASKS[t].route}" for n, t in found.items() if t]
            raise NotFoundError(
                f"none of this server's models is {kind}; "
                + (", ".join(served) or "build one from a hub name, a folder or with --tokenizer")
            )
        choices = f"choose from {', '.join(map(repr, names))}"
        if asked is None:
            raise RequestError(f"the body has no 'model' but this server has several; {choices}")
        raise NotFoundError(f"{quoted(asked)} is not {kind} of this server; {choices}")

    def index(self, only_ready: bool) -> list[dict[str, Any]]:
        models = self.board.models
        states = {name: "READY" if models[name].is_ready else "LOADING" for name in models}
        if self.device_fault is not None:
            states = dict.fromkeys(states, "UNAVAILABLE")
        shown = (name for name in states if states[name] == "READY" or not only_ready)
        return [{"name": name, "version": MODEL_VERSION, "state": states[name]} for name in shown]
