"""The options of a build. This module imports nothing heavy, so that `--help` is quick."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from os import PathLike
from typing import Any

from .errors import BuildError

BACKENDS = ("auto", "tensorrt", "torch", "onnxruntime")
PRECISION_NAMES = ("fp32", "fp16", "bf16")
PADDING_SIDES = ("any", "right")
SPARSITIES = ("auto", "off", "prune")
QUANTIZATIONS = ("none", "fp8", "int8")
QUANTIZED_LAYERS = ("auto", "all")
ACTIVATION_SCALES = ("token", "fixed")
TABLE_QUANTIZATIONS = ("none", "int8", "int4")
# The flag's names -> those of sentence-transformers.
POOLINGS = {"mean": "mean", "cls": "cls", "max": "max", "last": "lasttoken"}
# With this one, the engine gives a vector for each token.
NO_POOLING = "none"
TASK_NAMES = ("auto", "embed", "rerank", "classify", "token-classify", "sparse", "generate")
# The options that only one task has.
_TASK_OF = {"pooling": "embed", "template": "rerank", "score_tokens": "rerank"}
_TASK_OF |= dict.fromkeys(("max_input_len", "max_beam_width", "catalog"), "generate")
TEXT_OPTIONS = (*_TASK_OF, "task")
SHAPE_OPTIONS = ("min_shapes", "opt_shapes", "max_shapes")
DEFAULT_BATCH = 64
DEFAULT_LENGTH = 4096
DEFAULT_TOKENS = 16384

Shapes = str | Mapping[str, Sequence[int]]

_SHAPE_ITEM = re.compile(
    r"""\s*(?:'(?P<single>[^']+)'|"(?P<double>[^"]+)"|(?P<bare>[^,'"]+?))
    :\s*(?P<dims>\[[\d,\s]*\]|\d+(?:[x\u00d7]\d+)*|scalar)(?:\s*,|\s+|$)""",
    re.VERBOSE | re.IGNORECASE,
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
    plan: str | PathLike[str] | None = None
    padding_side: str | None = None
    task: str = "auto"
    tokenizer: str | PathLike[str] | None = None
    template: str | None = None
    score_tokens: str | Sequence[str] = ()
    max_input_len: int | None = None
    max_beam_width: int | None = None
    catalog: str | PathLike[str] | None = None
    table_quantization: str = "none"
    quantization: str = "none"
    quantized_layers: str = "auto"
    activation_scales: str | None = None

    def __post_init__(self) -> None:
        named = {"backend": BACKENDS, "precision": (*PRECISION_NAMES, None), "sparsity": SPARSITIES}
        named |= {"pooling": (*POOLINGS, NO_POOLING, None), "task": TASK_NAMES}
        named |= {"padding_side": (*PADDING_SIDES, None), "table_quantization": TABLE_QUANTIZATIONS}
        named |= {"quantization": QUANTIZATIONS, "quantized_layers": QUANTIZED_LAYERS}
        named |= {"activation_scales": (*ACTIVATION_SCALES, None)}
        for name, choices in named.items():
            if isinstance(given := getattr(self, name), str):
                object.__setattr__(self, name, given.lower())
            if getattr(self, name) not in choices:
                raise BuildError(
                    f"{name} is {given!r} but must be one of {', '.join(filter(None, choices))}"
                )
        if self.plan is not None and not (self.plan and isinstance(self.plan, str | PathLike)):
            raise BuildError(f"plan is {self.plan!r} but must be a file's name, such as model.plan")
        if not isinstance(self.catalog, str | PathLike | None):
            raise BuildError(f"catalog is {self.catalog!r:.60} but must be a JSON file's name")
        limits = ("max_batch_size", "max_seq_len", "max_num_tokens", "max_input_len")
        for name in (*limits, "max_beam_width", "workspace_bytes"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value >= 1):
                raise BuildError(f"{name} is {value!r} but must be a whole number of at least 1")
        self._settle_text_options()
        self._check_quantization()

    @property
    def has_fixed_scales(self) -> bool:
        given = self.samples is not None and self.activation_scales != "token"
        return self.quantization == "fp8" and given

    @property
    def measures_activations(self) -> bool:
        """Whether quantizing needs runs of the source, even with no check."""
        chooses = self.quantization == "fp8" and self.quantized_layers == "auto"
        return chooses or self.has_fixed_scales or self.quantization == "int8"

    def _check_quantization(self) -> None:
        for name in ("quantized_layers", "activation_scales"):
            if self.quantization == "none" and getattr(self, name) != getattr(BuildOptions, name):
                raise BuildError(f"{flag_of(name)} needs --quantization; add that, or leave it out")
        if self.activation_scales == "fixed" and not self.has_fixed_scales:
            raise BuildError(
                "--activation-scales fixed needs --quantization fp8, and --samples to take the "
                "scales from; add those, or leave it out"
            )

    def _settle_text_options(self) -> None:
        """Afterwards `task` is the one that other options imply, and `score_tokens` a tuple."""
        for name, task in _TASK_OF.items():
            if getattr(self, name) in (None, (), []):
                continue
            if self.task not in ("auto", task):
                raise BuildError(
                    f"{flag_of(name)} is for the task {task} but the task is {self.task}; leave "
                    "one of them out"
                )
            object.__setattr__(self, "task", task)
        if isinstance(tokens := self.score_tokens, str):
            tokens = [token.strip() for token in tokens.split(",")]
        if len(tokens) > 2 or not all(isinstance(token, str) and token for token in tokens):
            raise BuildError(
                f"--score-tokens is {self.score_tokens!r} but must be the token for a relevant "
                "document, and perhaps that for another, as in yes,no"
            )
        object.__setattr__(self, "score_tokens", tuple(tokens))
        if self.template is not None and not all(
            slot in str(self.template) for slot in ("{query}", "{document}")
        ):
            raise BuildError(
                f"--template is {self.template!r} but must hold {{query}} and {{document}}, as in "
                "'Query: {query} Document: {document} Relevant:'"
            )


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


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


def matching_inputs(pattern: str, inputs: Collection[str]) -> list[str]:
    if pattern in inputs:
        return [pattern]
    return [name for name in inputs if "*" in pattern and fnmatchcase(name, pattern)]


def respelled(words: Sequence[str], flags: Iterable[str]) -> list[str]:
    """A command line with `--max_batch_size`, `--FP16` and the like spelled as in `flags`."""

    def letters(flag: str) -> str:
        return re.sub("[-_]", "", flag).lower()

    known = {letters(flag): flag for flag in flags if flag.startswith("--")}
    end = words.index("--") if "--" in words else len(words)
    spelled = [
        known.get(letters(flag), flag) + sign + value
        if flag.startswith("--")
        else flag + sign + value
        for flag, sign, value in (word.partition("=") for word in words[:end])
    ]
    return [*spelled, *words[end:]]


def sizes_from_shapes(
    inputs: Mapping[str, Sequence[int | str]], shapes: Shapes | None, flag: str
) -> dict[str, int]:
    """The size that a flag gives each named dimension of these inputs."""
    sizes: dict[str, int] = {}
    for pattern, shape in parse_shapes(shapes).items():
        if not (matched := matching_inputs(pattern, inputs)):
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
