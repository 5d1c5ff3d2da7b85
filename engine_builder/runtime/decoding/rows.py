"""What a step knows of each row, and which work the rows need between them."""

from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class Row(NamedTuple, Generic[T]):
    """Numbers on the host, and [rows, 1] tensors in a step. The defaults are plain greedy."""

    temperature: T = 0
    top_p: T = 1
    repetition_penalty: T = 1
    # A beam's sum of log-probabilities. It changes at each step.
    score: T = 0
    # From here on they are integers. This one is the catalog's node, and changes at each step.
    node: T = 0
    # The row's place among its request's beams, or -1.
    beam: T = -1
    top_k: T = 0
    random_key: T = 0
    ngram_size: T = 0
    # The length from which the row may end, and that at which it gets `forced_last`.
    min_length: T = 0
    last_length: T = 0
    # Tokens, or -1.
    forced_first: T = -1
    forced_last: T = -1


SCORE, NODE = Row._fields.index("score"), Row._fields.index("node")


def unpack(table: torch.Tensor) -> tuple[Row[torch.Tensor], torch.Tensor]:
    """A table holds a `Row` and then end tokens, padded with -1. Float64 keeps both exact."""
    reals, integers = table[:, :NODE].float(), table[:, NODE:].long()
    count = len(Row._fields) - NODE
    return Row(*reals.split(1, 1), *integers[:, :count].split(1, 1)), integers[:, count:]


class Variant(NamedTuple):
    """The work that a step does, and so a part of the key of its CUDA graph.

    A row gets the same token under every variant that covers its own. Sizes are rounded up, so
    that the variants are few. The default is plain greedy decoding.
    """

    # Whether some token is forced, or a sequence may not end yet.
    constrains: bool = False
    penalises: bool = False
    ngram_size: int = 0
    # How many of a sequence's first tokens the step must see.
    history: int = 0
    samples: bool = False
    # How many of the best tokens hold every row's top_k, and every row's top_p.
    top_k: int = 0
    top_p: int = 0
    logprobs: bool = False
    beam_width: int = 0

    @classmethod
    def covering(cls, variants: Iterable["Variant"]) -> "Variant":
        return cls._make(map(max, zip(cls(), *set(variants), strict=True)))
