"""A side is one installation of Serrate, with processes that import it and no other.

A new process imports this module before it has chosen its side, so it must not import Serrate.
"""

import multiprocessing
import os
import sys
import tomllib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PACKAGES = ("serrate.plugins", "serrate.engine_builder", "serrate.server")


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


def link_checkout(site: Path) -> Path:
    """Lays this checkout out as an installation, whichever Serrate the environment holds."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    (site / "serrate").mkdir(parents=True)
    for package, source in project["tool"]["setuptools"]["package-dir"].items():
        site.joinpath(*package.split(".")).symlink_to(ROOT / source)
    return site


def verified_origin(site: str | Path) -> list[str]:
    """The real folders of Serrate's packages. Raises if any module comes from outside `site`.

    `serrate` is a namespace package, so Python would fill a gap from another installation.
    """
    files = {name: getattr(find_spec(name), "origin", None) for name in _PACKAGES}
    for name, module in list(sys.modules.items()):
        if name.startswith("serrate.") and (file := getattr(module, "__file__", None)):
            files[name] = file
    for name, file in files.items():
        home = Path(site, *name.split(".")[:2]).resolve()
        if file is None or not Path(file).resolve().is_relative_to(home):
            raise ImportError(f"{name} comes from {file}, not from {home}; install it there whole")
    return [str(Path(site, *name.split(".")).resolve()) for name in _PACKAGES]
