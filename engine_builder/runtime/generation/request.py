"""A request, and how far it has come."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...batching.outputs import RequestOutput
from ...errors import SerrateError
from ..decoding import PLAIN, Search, Variant

Listener = Callable[["Request", RequestOutput | SerrateError], None]


@dataclass(eq=False)
class Request:
    # The encoder's tokens. The decoder's prompt is `search.prompt`.
    source: Sequence[int]
    search: Search
    listener: Listener | None = None
    streams: bool = False
    # A stream's tokens are joined for this many seconds. Its next part is due at that time.
    interval: float = 0.0
    due: float = -math.inf
    variant: Variant = PLAIN
    # While it runs: a row of the cache's tables for each of its sequences, and its pages.
    lanes: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    # How many tokens of each sequence have been given to the decoder.
    length: int = 0
    # The lengths at which it grows by a token: from its prompt's, until it needs no more logits.
    growth: range = field(init=False)

    def __post_init__(self) -> None:
        start = len(self.search.prompt)
        self.growth = range(start, start + self.search.params.max_tokens - 1)

    @cached_property
    def prompt_token_ids(self) -> list[int]:
        return list(self.source or self.search.prompt)

    @property
    def slots(self) -> int:
        """The most keys that it stores. All its sequences share the prompt's."""
        return len(self.source) + self.growth.start + self.search.params.width * len(self.growth)
