"""The engine folder: written beside its place, then swapped in whole."""

import ctypes
import json
import os
import re
import secrets
import shutil
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from ..errors import BuildError, EngineError
from .catalog import CATALOG
from .config import FORMAT_VERSION, EngineConfig

CONFIG, GRAPH, WEIGHTS, CASES = "config.json", "graph.onnx", "weights.bin", "check.npz"
TOKENIZER = "tokenizer.json"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_PACKAGES = ("serrate", "torch", "triton", "onnx", "onnxruntime", "tensorrt", "tensorrt-rtx")
_PLANS = re.compile(r"plans\.json|segment-\d+\.plan")
# File managers leave these in any folder that they show or copy.
_LITTER = re.compile(r"\.DS_Store|\._.*|(eh)?thumbs\.db|desktop\.ini|\.directory|Icon\r", re.I)
# How a build's files begin. The graph's first fields are its IR version and its producer.
_CONFIG_START = rb'\{\s+"backend": "\w+",\s+"precision": "\w+",\s+"inputs": \[\s+\{\s+"name"'
_TOKENIZER_START = rb'\{"version":"'
_GRAPH_START = rb"\x08.\x12\x07serrate"
# The graph was rewritten on the strength of these fields, and cannot confirm all that they say.
_SEALED = (
    "precision",
    "inputs",
    "outputs",
    "limits",
    "value_rules",
    "padding",
    "rows_are_independent",
)
_SEALS = "field_checksums"


def write_config(folder: Path, config: EngineConfig) -> None:
    """Call last: it records the size and checksum of every other file, and seals some fields."""
    files = sorted(path for path in folder.iterdir() if path.name != CONFIG)
    config = replace(config, files={p.name: (p.stat().st_size, _checksum(p)) for p in files})
    fields = asdict(config)
    fields[_SEALS] = {name: _seal(fields[name]) for name in _SEALED}
    (folder / CONFIG).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def changed_fields(folder: Path) -> list[str] | None:
    """The sealed fields that differ from what the build wrote. None if it sealed none."""
    fields = _stored_fields(folder)
    if not isinstance(seals := fields.get(_SEALS), dict):
        return None
    return [name for name in _SEALED if seals.get(name) != _seal(fields.get(name))]


def _seal(value: Any) -> int:
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def _stored_fields(folder: Path) -> dict[str, Any]:
    """Empty unless the config can be read and is an engine's."""
    try:
        fields = json.loads((folder / CONFIG).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and {"format_version", "files"} <= {*fields} else {}


@cache
def _config_parser() -> TypeAdapter[EngineConfig]:
    return TypeAdapter(EngineConfig)


def read_config(folder: Path) -> EngineConfig:
    path = folder / CONFIG
    if folder.is_file():
        raise EngineError(
            f"{str(folder)!r} is a file, but an engine is a folder; make one with build-engine"
        )
    try:
        text = path.read_bytes().removeprefix(BOM_UTF8)
        version = json.loads(text)["format_version"]
    except OSError as error:
        raise EngineError(
            f"cannot read {str(path)!r}: {error.strerror}; give a folder that build-engine wrote"
        ) from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise EngineError(f"{str(path)!r} is not an engine's config; build it again") from None
    if version not in range(1, FORMAT_VERSION + 1):
        raise EngineError(
            f"{str(folder)!r} has format {version!r} but this release reads formats 1 to "
            f"{FORMAT_VERSION}; upgrade Serrate or build the engine again"
        )
    try:
        return _config_parser().validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise EngineError(
            f"{str(path)!r} is damaged at {where!r} ({first['msg']}); build the engine again"
        ) from None


def verify_files(folder: Path, config: EngineConfig) -> None:
    remedy = "copy or build the engine again"
    for name, (size, checksum) in config.files.items():
        path = folder / name
        if path.name != name or "\0" in name:
            raise EngineError(f"the engine lists {name!r}, outside its folder; {remedy}")
        try:
            if (found := path.stat().st_size) != size:
                raise EngineError(f"{str(path)!r} has {found} bytes but must have {size}; {remedy}")
            if _checksum(path) != checksum:
                raise EngineError(f"{str(path)!r} has changed since the build; {remedy}")
        except OSError as error:
            raise EngineError(f"cannot read {str(path)!r}: {error.strerror}; {remedy}") from None
    if unlisted := sorted(_needed_files(folder, config) - config.files.keys()):
        raise EngineError(
            f"{str(folder / CONFIG)!r} does not list {unlisted[0]!r}, which the engine needs; "
            f"{remedy}"
        )


def _needed_files(folder: Path, config: EngineConfig) -> set[str]:
    needed = {GRAPH, WEIGHTS}
    if config.check.status != "off":
        needed.add(CASES)
    if config.text is not None or (config.generation and config.generation.has_tokenizer):
        needed.add(TOKENIZER)
    if config.generation and config.generation.has_catalog:
        needed.add(CATALOG)
    if config.backend == "tensorrt":
        needed |= {"plans.json", *filter(_PLANS.fullmatch, (p.name for p in folder.glob("*")))}
    return needed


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
        foreign = _foreign_files(target)
    except NotADirectoryError:
        raise BuildError(
            f"{str(target)!r} is a file, but an engine is a folder; {remedy}"
        ) from None
    except OSError as error:
        raise _cannot_write(target, error) from None
    if foreign:
        raise BuildError(
            f"{str(target)!r} holds {foreign[0]!r}, which is not part of an engine and would be "
            f"lost; {remedy}"
        )


def _foreign_files(target: Path) -> list[str]:
    """The engine may be damaged, so any one of its config and its graph can show that it is one."""
    paths, fields = sorted(target.iterdir()), _stored_fields(target)
    listed = fields["files"] if isinstance(fields.get("files"), dict) else {}
    starts = ((target / GRAPH, _GRAPH_START), (target / CONFIG, _CONFIG_START))
    is_engine = bool(fields) or any(_starts_with(*start) for start in starts)

    def is_ours(path: Path) -> bool:
        if path.name == TOKENIZER:
            # Someone may have put a tokenizer beside an engine that has none.
            if fields:
                return TOKENIZER in listed or bool(fields.get("text"))
            return _starts_with(path, _TOKENIZER_START)
        if path.name in (CONFIG, GRAPH, WEIGHTS, CASES, CATALOG) or _PLANS.fullmatch(path.name):
            return True
        return path.name in listed and listed[path.name] == [path.stat().st_size, _checksum(path)]

    return [
        path.name
        for path in paths
        if path.is_dir() or not (_LITTER.fullmatch(path.name) or (is_engine and is_ours(path)))
    ]


def _starts_with(path: Path, pattern: bytes) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return re.match(pattern, file.read(128), re.DOTALL) is not None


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


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("SERRATE_CACHE_DIR") or os.path.join(caches, "serrate"))


@cache
def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def installed_versions() -> dict[str, str]:
    return {package: found for package in _PACKAGES if (found := _version(package))}
