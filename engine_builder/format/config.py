"""What `config.json` holds. Field names are the engine format: add fields, with defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from .generation import GenerationConfig
from .tasks import TASKS, TaskName

# Format 2 has rules and op arguments that a reader of format 1 would pass over in silence.
FORMAT_VERSION = 2
# The reason of a `LongCheck` that nothing cut short.
AT_LIMIT = "the limit"

# Which requests can share a run and keep their answers, from the least to the most.
Merging = Literal["never", "same_length", "any_length"]


@dataclass
class TensorInfo:
    name: str
    dtype: str  # NumPy's name
    # Sizes, and expressions in the named input dimensions. None where it depends on values.
    shape: list[int | str | None] | None


@dataclass
class Range:
    min: int
    opt: int
    max: int
    # Set where the model, not a flag, is the reason for `max`.
    capped_by: str | None = None


Ranges = Mapping[str, Range]


@dataclass
class Limits:
    dims: dict[str, Range]
    max_num_tokens: int | None = None
    # The (batch, length) pairs of dimensions whose product `max_num_tokens` limits.
    token_dims: list[tuple[int | str, int | str]] = field(default_factory=list)
    # Whether tokens are counted after padding is removed.
    counts_packed_tokens: bool = False


@dataclass
class ValueRule:
    """What the values of an input, or of an index that the graph computes, must be."""

    tensor: str
    kind: Literal[
        "index",
        "feature_index",
        "mask",
        "offsets",
        "starts",
        "lengths",
        "counts",
        "divisor",
        "right_padded",
    ]
    # index: the size of the indexed axis, or one for each entry of the last axis.
    # feature_index: the rows of each feature's table.
    # offsets, starts, lengths: the number of rows. Starts are offsets without the last.
    # divisor: none. Its tensor is true where an integer divisor is 0.
    sizes: list[int | str] = field(default_factory=list)
    # Whether an index may count from the end.
    negative: bool = False
    reader: str = ""
    # counts, feature_index: the offsets or lengths of the sequences that they describe.
    within: str = ""
    # offsets, starts, lengths: the most rows of one sequence, if the model has such a limit.
    longest: int | None = None
    # right_padded: the id that marks padding, if the tensor holds ids and is no mask.
    padding: int | None = None
    # offsets, lengths: how many features they hold, one after another, as in a KeyedJaggedTensor.
    features: int = 1
    # offsets: whether they may end before the last row, as those of a summed EmbeddingBag may.
    spare_rows: bool = False


@dataclass
class Padding:
    """The input that marks padding, and its value there."""

    input: str
    value: int


@dataclass(frozen=True)
class Condition:
    """What the proof of merging assumes of one input's values."""

    tensor: str
    # The least and the greatest.
    within: tuple[int, int | str] | None = None
    # What no row begins with.
    first_not: int | None = None


@dataclass
class OutputError:
    """Relative L2 errors against the fp32 source, at the worst size."""

    # None until the engine has been checked.
    engine: float | None
    # That of the source, run by PyTorch at the engine's precision. None if it was not finite.
    own: float | None
    allowed: float


@dataclass
class LongCheck:
    """The longest sequence that is compared with the source."""

    sizes: dict[str, int]
    # Why it is no longer.
    reason: str
    # Empty if it is one of the small cases.
    errors: dict[str, OutputError] = field(default_factory=dict)


@dataclass
class CheckRecord:
    # "pending": it runs on load, because the build had no GPU. "off": --no-check.
    status: Literal["passed", "pending", "off"]
    sizes: list[dict[str, int]] = field(default_factory=list)
    largest: list[dict[str, int]] = field(default_factory=list)
    errors: dict[str, OutputError] = field(default_factory=dict)
    # Whether requests may be merged along the first axis: the graph proves it, and a trial agrees.
    batchable: bool = False
    # The same with the shorter ones padded on the right.
    batchable_across_lengths: bool = False
    # The trial's result for the source in fp32, where a faint leak between requests shows.
    source_merging: Merging = "never"
    # Where it passed. On another device it runs again.
    device: str | None = None
    # Whether a large request may be cut: the trial agreed, and no node mixes its sequences.
    cuttable: bool = False
    # A request that does not meet it runs alone.
    merging_condition: Condition | None = None
    # None for a model with no sequence.
    long: LongCheck | None = None
    # Whether drawn floats are positive, as the source is not finite on others.
    positive_floats: bool = False


@dataclass
class Platform:
    """What the stored plans were compiled by and for."""

    flavour: str
    version: str
    gpu: str

    def __str__(self) -> str:
        return f"{self.flavour} {self.version} on {self.gpu}"


@dataclass
class TextConfig:
    """How text becomes inputs, in an engine that holds a tokenizer."""

    task: TaskName
    # In tokens, with the special ones and the prompt.
    max_length: int
    pad_id: int = 0
    # The end at which a text is cut, if a request asks for that.
    cut_side: Literal["left", "right"] = "right"
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    # By prompt, the count of first tokens that the pooling leaves out.
    unpooled_tokens: dict[str, int] = field(default_factory=dict)
    # Whether embeddings have length 1, and whether a score is the sigmoid of the logit.
    normalized: bool = False
    sigmoid: bool = False
    # Whether the scores are the softmax of the logits.
    softmax: bool = False
    # One for each logit, if the model names them.
    labels: list[str] = field(default_factory=list)
    # How tokens become one embedding, in sentence-transformers' words. Only `/info` reads it.
    pooling: str | None = None
    # The token of what the vocabulary lacks. An entity shows the text in its place.
    unknown_id: int | None = None
    # By prompt, with "" for none: the text that holds a reranker's `{query}` and `{document}`.
    templates: dict[str, str] = field(default_factory=dict)
    # Whether the tokenizer adds its special tokens to a row. A chat template spells its own.
    adds_special_tokens: bool = True

    @property
    def route(self) -> str:
        return TASKS[self.task].route

    @property
    def label_names(self) -> list[str]:
        """A reranker's one logit has no name, so it gets the one that transformers would give."""
        return self.labels or ["LABEL_0"]

    @property
    def activation(self) -> str:
        return "sigmoid" if self.sigmoid else "softmax" if self.softmax else "none"


@dataclass
class EngineConfig:
    backend: str
    precision: str
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    plugins: dict[str, int]
    limits: Limits
    check: CheckRecord
    value_rules: list[ValueRule] = field(default_factory=list)
    padding: Padding | None = None
    # Whether spare rows and empty sequences can follow the jagged inputs and change no result.
    rows_are_independent: bool = False
    # What the passes and the backend did and declined to do.
    notes: list[str] = field(default_factory=list)
    tensorrt: Platform | None = None
    workspace_bytes: int | None = None
    # File name -> size and CRC-32, so that a damaged file is refused before it is used.
    files: dict[str, tuple[int, int]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION
    text: TextConfig | None = None
    # Package -> the version that built the engine.
    versions: dict[str, str] = field(default_factory=dict)
    generation: GenerationConfig | None = None
    # What some of the linear layers compute in: "none", "fp8" or "int8". The graph says which.
    quantization: str = "none"

    @property
    def number_formats(self) -> str:
        return self.precision + (f" with {self.quantization}" * (self.quantization != "none"))
