"""What a step knows of each row, and which work the rows need between them."""

from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

import torch

T = TypeVar("T")


class Row(NamedTuple, Generic[T]):
    """Numbers on the host, and [rows, 1] tensors in a step."""

    temperature: T
    top_p: T
    repetition_penalty: T
    # A beam's sum of log-probabilities. It changes at each step.
    score: T
    # From here on they are integers. This one is the catalog's node, and changes at each step.
    node: T
    # The row's place among its request's beams, or -1.
    beam: T
    top_k: T
    random_key: T
    ngram_size: T
    # The length from which the row may end, and that at which it gets `forced_last`.
    min_length: T
    last_length: T
    # Tokens, or -1.
    forced_first: T
    forced_last: T


GREEDY = Row._make([0] * len(Row._fields))._replace(
    top_p=1, repetition_penalty=1, beam=-1, forced_first=-1, forced_last=-1
)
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
        distinct = set(variants)
        return cls._make(map(max, PLAIN, *distinct)) if distinct else PLAIN


PLAIN = Variant()
