"""A side is one copy of Serrate, with processes that import it and no other.

A new process imports this module before it has chosen its side, so it must not import Serrate.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("plugins", "engine_builder", "server")
_PACKAGES = tuple(f"serrate.{folder}" for folder in FOLDERS)


@dataclass(frozen=True)
class Side:
    name: str
    site: Path  # holds serrate/
    folder: Path  # for its engines and compiled kernels

    def environment(self) -> dict[str, str]:
        paths = (str(self.site), str(ROOT), os.environ.get("PYTHONPATH"))
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "TRITON_CACHE_DIR": str(self.folder / "kernels"),
            # Idle OpenMP threads spin by default, which would slow the next process's turn.
            "OMP_WAIT_POLICY": "PASSIVE",
        }

    def process(self) -> ProcessPoolExecutor:
        """One new interpreter, which keeps its state from call to call."""
        spawn = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, spawn, initializer=_enter, initargs=(self,))


def _enter(side: Side) -> None:
    os.environ.update(side.environment())
    sys.path.insert(0, str(side.site))


def source_in(folder: Path) -> Path | None:
    """Where the packages are: at the top of a checkout, or in an installation's serrate/."""
    places = (folder, folder / "serrate")
    return next((p for p in places if all((p / name).is_dir() for name in FOLDERS)), None)


def linked_side(name: str, source: Path, folder: Path) -> Side:
    """Every side is imported through a link, so that a checkout needs no installing."""
    site = folder / "site"
    (site / "serrate").mkdir(parents=True)
    for package in FOLDERS:
        (site / "serrate" / package).symlink_to(source.resolve() / package)
    return Side(name, site, folder)


def verified_origin(site: str | Path) -> Path:
    """The real folder of Serrate's packages. Raises if any module comes from outside `site`.

    `serrate` is a namespace package, so Python would fill a gap from another installation.
    """
    files = {name: getattr(find_spec(name), "origin", None) for name in _PACKAGES}
    for name, module in list(sys.modules.items()):
        if name.startswith("serrate.") and (file := getattr(module, "__file__", None)):
            files[name] = file
    for name, file in files.items():
        home = Path(site, *name.split(".")[:2]).resolve()
        if file is None or not Path(file).resolve().is_relative_to(home):
            raise ImportError(f"{name} comes from {file}, not from {home}, which lacks it")
    return Path(site, "serrate", FOLDERS[0]).resolve().parent
