"""What the build and the runtime need of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path

import torch

from ..errors import EngineError
from ..format.config import EngineConfig, Platform, Ranges
from ..graph.ir import Graph
from ..options import PRECISION_NAMES
from .program import Program


class Backend(ABC):
    name: str
    # The kinds of device that it runs on.
    devices: tuple[str, ...]
    precisions: tuple[str, ...] = PRECISION_NAMES
    # Whether it runs Triton kernels on a GPU even for a graph with no plugin.
    generates_kernels = False
    # Whether it would rather load a packed core and the nodes around it as one program.
    joins_parts = False

    @property
    def around(self) -> "Backend":
        """The backend for the few nodes before and after a packed core."""
        return self

    @property
    def compiles(self) -> bool:
        """Whether it has a `compile` of its own. Cutting a graph for that takes time."""
        return type(self).compile is not Backend.compile

    def require_available(self) -> None:
        """Raises `BackendError`, with the remedy, if it cannot compile on this machine."""
        return

    def why_not_here(self) -> str | None:
        """Why this machine cannot run what it compiles. The check then waits."""
        return None if "cpu" in self.devices or torch.cuda.is_available() else "there is no GPU"

    def platform(self) -> Platform | None:
        """What its compiled files are tied to. A load on another platform compiles again."""
        return None

    def compile(
        self, graph: Graph, ranges: Ranges, folder: Path, config: EngineConfig
    ) -> list[str]:
        """Write the files that `load` needs beside the graph, and return notes for the report."""
        return []

    @abstractmethod
    def load(self, graph: Graph, ranges: Ranges, folder: Path, device: torch.device) -> Program:
        """`ranges` are the limits of the graph's dimensions."""

    @abstractmethod
    def describe(self, graph: Graph, folder: Path) -> Iterable[str]:
        """A line for each segment of the program, without loading it."""

    def choose_device(self, asked: str | torch.device | None = None) -> torch.device:
        """By default the current GPU, if the backend can use one."""
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        usual = "cuda" if count and "cuda" in self.devices else self.devices[0]
        try:
            device = torch.device(usual if asked is None else asked)
        except RuntimeError:
            raise EngineError(f"{asked!r} is not a device; give cpu, cuda or cuda:N") from None
        if device.type not in self.devices:
            raise EngineError(
                f"the device is {str(device)!r} but the {self.name} backend runs on "
                f"{' or '.join(self.devices)}; build with --backend torch to run on cpu or cuda"
            )
        if device.type == "cpu":
            return torch.device("cpu")
        if (device.index or 0) >= count:
            raise EngineError(
                f"the {self.name} engine needs the GPU {str(device)!r} but PyTorch finds {count}; "
                "load it where there is one, or build with --backend onnxruntime"
            )
        return torch.device(
            "cuda", torch.cuda.current_device() if device.index is None else device.index
        )
