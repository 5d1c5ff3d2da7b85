"""The engine folder: written beside its place, then swapped in whole."""

import ctypes
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ..errors import BuildError, EngineError
from .config import FORMAT_VERSION, EngineConfig

CONFIG, GRAPH, WEIGHTS, CASES = "config.json", "graph.onnx", "weights.bin", "check.npz"
TOKENIZER = "tokenizer.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PACKAGES = ("serrate", "torch", "triton", "onnx", "onnxruntime", "tensorrt", "tensorrt-rtx")


def write_config(folder: Path, config: EngineConfig) -> None:
    """Call last: it records the size and checksum of every other file."""
    files = sorted(path for path in folder.iterdir() if path.name != CONFIG)
    config = replace(config, files={p.name: (p.stat().st_size, _checksum(p)) for p in files})
    (folder / CONFIG).write_text(json.dumps(asdict(config), indent=2) + "\n", encoding="utf-8")


def read_config(folder: Path) -> EngineConfig:
    path = folder / CONFIG
    if folder.is_file():
        raise EngineError(
            f"{str(folder)!r} is a file, but an engine is a folder; make one with build-engine"
        )
    try:
        text = path.read_bytes()
        version = json.loads(text)["format_version"]
    except OSError as error:
        raise EngineError(
            f"cannot read {str(path)!r}: {error.strerror}; give a folder that build-engine wrote"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise EngineError(f"{str(path)!r} is not an engine's config; build it again") from None
    if version != FORMAT_VERSION:
        raise EngineError(
            f"{str(folder)!r} has format {version!r} but this release reads format "
            f"{FORMAT_VERSION}; upgrade Serrate or build the engine again"
        )
    try:
        return TypeAdapter(EngineConfig).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise EngineError(
            f"{str(path)!r} is damaged at {where!r} ({first['msg']}); build the engine again"
        ) from None


def verify_files(folder: Path, config: EngineConfig) -> None:
    for name, (size, checksum) in config.files.items():
        path, remedy = folder / name, "copy or build the engine again"
        if path.name != name:
            raise EngineError(f"the engine lists {name!r}, outside its folder; {remedy}")
        try:
            if (found := path.stat().st_size) != size:
                raise EngineError(f"{str(path)!r} has {found} bytes but must have {size}; {remedy}")
            if _checksum(path) != checksum:
                raise EngineError(f"{str(path)!r} has changed since the build; {remedy}")
        except OSError as error:
            raise EngineError(f"cannot read {str(path)!r}: {error.strerror}; {remedy}") from None


def _checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum


@contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """An empty folder that becomes `target` if the block succeeds."""
    target = target.resolve()
    staging = target.parent / f".building-{secrets.token_hex(6)}"
    try:
        refuse_foreign_files(target)
        staging.mkdir(parents=True)
        yield staging
        for path in staging.iterdir():
            with open(path, "r+b") as file:
                os.fsync(file.fileno())
        refuse_foreign_files(target)
        _swap(staging, target)
    except OSError as error:
        raise _cannot_write(target, error) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def refuse_foreign_files(target: Path) -> None:
    """Replacing `target` may delete only what a build wrote."""
    remedy = "move it, or choose another place with -o"
    try:
        if not target.exists():
            return
        found = {path.name for path in target.iterdir()}
    except NotADirectoryError:
        raise BuildError(
            f"{str(target)!r} is a file, but an engine is a folder; {remedy}"
        ) from None
    except OSError as error:
        raise _cannot_write(target, error) from None
    try:
        config = json.loads((target / CONFIG).read_bytes())
        ours = {CONFIG, *config["files"]} if "format_version" in config else set()
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if foreign := sorted(found - ours):
        raise BuildError(
            f"{str(target)!r} holds {foreign[0]!r}, which is not part of an engine and would be "
            f"lost; {remedy}"
        )


def _cannot_write(target: Path, error: OSError) -> BuildError:
    return BuildError(
        f"cannot write {str(target)!r}: {error.strerror or error}; choose another place with -o"
    )


def _swap(staging: Path, target: Path) -> None:
    """Afterwards `staging` is the old engine, or gone."""
    if not target.exists():
        staging.rename(target)
        return
    exchange = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    paths = (_AT_FDCWD, os.fsencode(staging), _AT_FDCWD, os.fsencode(target))
    if exchange is not None and exchange(*paths, _RENAME_EXCHANGE) == 0:
        return
    old = target.rename(staging.with_name(staging.name + "-old"))
    try:
        staging.rename(target)
    except OSError:
        old.rename(target)
        raise
    old.rename(staging)


@cache
def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def installed_versions() -> dict[str, str]:
    return {package: found for package in _PACKAGES if (found := _version(package))}
