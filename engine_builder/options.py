"""The options of a build. This module imports nothing heavy, so that `--help` is quick."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from os import PathLike
from typing import Any

from .errors import BuildError

BACKENDS = ("auto", "tensorrt", "torch", "onnxruntime")
PRECISION_NAMES = ("fp32", "fp16", "bf16")
SPARSITIES = ("auto", "off", "prune")
# The flag's names -> those of sentence-transformers.
POOLINGS = {"mean": "mean", "cls": "cls", "max": "max", "last": "lasttoken"}
DEFAULT_BATCH = 64
DEFAULT_LENGTH = 4096
DEFAULT_TOKENS = 16384

Shapes = str | Mapping[str, Sequence[int]]

_SHAPE_ITEM = re.compile(
    r"""\s*(?:'(?P<single>[^']+)'|"(?P<double>[^"]+)"|(?P<bare>[^,'"]+?))
    :(?P<dims>\[[\d,\s]*\]|\d+(?:x\d+)*|scalar)(?:\s*,|\s+|$)""",
    re.VERBOSE,
)


@dataclass(frozen=True)
class BuildOptions:
    backend: str = "auto"
    precision: str | None = None
    max_batch_size: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int | None = None
    min_shapes: Shapes | None = None
    opt_shapes: Shapes | None = None
    max_shapes: Shapes | None = None
    jagged: str | Sequence[str] = ()
    samples: str | PathLike[str] | Mapping[str, Any] | None = None
    keep_padding: bool = False
    no_check: bool = False
    workspace_bytes: int | None = None
    sparsity: str = "auto"
    pooling: str | None = None
    no_fusion: bool = False
    ignore_auto_map: bool = False

    def __post_init__(self) -> None:
        named = {"backend": BACKENDS, "precision": (*PRECISION_NAMES, None), "sparsity": SPARSITIES}
        for name, choices in (*named.items(), ("pooling", (*POOLINGS, None))):
            if getattr(self, name) not in choices:
                raise BuildError(
                    f"{name} is {getattr(self, name)!r} but must be one of "
                    f"{', '.join(filter(None, choices))}"
                )
        for name in ("max_batch_size", "max_seq_len", "max_num_tokens", "workspace_bytes"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= 1):
                raise BuildError(f"{name} is {value!r} but must be a whole number of at least 1")


def parse_shapes(shapes: Shapes | None) -> dict[str, tuple[int, ...]]:
    """trtexec's `ids:1x128,mask:1x128` or Polygraphy's `ids:[1,128] mask:[1,128]`."""
    if not isinstance(shapes, str):
        return {name: tuple(shape) for name, shape in (shapes or {}).items()}
    parsed, position = {}, 0
    while shapes[position:].strip():
        item = _SHAPE_ITEM.match(shapes, position)
        if item is None:
            raise BuildError(
                f"cannot read {shapes[position:]!r} as a shape; write name:1x128 or name:[1,128], "
                "with commas between inputs"
            )
        name = item["single"] or item["double"] or item["bare"]
        if name in parsed:
            raise BuildError(f"{shapes!r} gives {name!r} twice; keep one")
        parsed[name] = tuple(int(size) for size in re.findall(r"\d+", item["dims"]))
        position = item.end()
    return parsed


def parse_memory_pools(text: str) -> int:
    """The bytes in trtexec's `workspace:4096`. A bare number is MiB; B, K, M and G are units."""
    match = re.fullmatch(r"workspace:(\d+(?:\.\d+)?)(?:([KMG])(?:iB)?|(B))?", text, re.IGNORECASE)
    if match is None:
        raise BuildError(
            f"--memPoolSize is {text!r} but only the workspace pool can be set; "
            "write workspace:4096 (MiB) or workspace:4G"
        )
    return int(float(match[1]) * 1024 ** "BKMG".index((match[2] or match[3] or "M").upper()))


def sizes_from_shapes(
    inputs: Mapping[str, Sequence[int | str]], shapes: Shapes | None, flag: str
) -> dict[str, int]:
    """The size that a flag gives each named dimension of these inputs."""
    sizes: dict[str, int] = {}
    for pattern, shape in parse_shapes(shapes).items():
        matched = [name for name in inputs if "*" in pattern and fnmatchcase(name, pattern)]
        if not (matched := [pattern] if pattern in inputs else matched):
            raise BuildError(
                f"{flag} names {pattern!r}, which is not an input; "
                f"the inputs are {', '.join(map(repr, inputs))}"
            )
        for name in matched:
            pairs = list(zip(inputs[name], shape, strict=False))
            if len(shape) != len(inputs[name]) or any(type(d) is int and d != n for d, n in pairs):
                raise BuildError(
                    f"{flag} gives {name!r} the shape {list(shape)} but the model's is "
                    f"[{', '.join(map(str, inputs[name]))}]; match its rank and its fixed sizes"
                )
            for dim, size in pairs:
                if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                    raise BuildError(
                        f"{flag} gives dimension {dim!r} both {sizes[dim]} and {size}; "
                        "inputs that share a dimension need the same size"
                    )
    return sizes
