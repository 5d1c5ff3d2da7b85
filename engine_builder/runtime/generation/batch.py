"""What one step works on, as lists of integers on the host."""

from collections.abc import Sequence
from typing import NamedTuple

from ..decoding import Variant
from .request import Request

# In place of a token that the device chose in the step before, and the host may not have seen.
CHOSEN = -1
Columns = dict[str, list[int]]


class Choice(NamedTuple):
    """The sequences of a request that get a token, and their first row in the step's report."""

    request: Request
    indices: Sequence[int]
    row: int


# Each list has an entry for each token, for each sequence, or for each sequence and one more.
TOKEN_COLUMNS = ("tokens", "positions", "token_lanes")
OFFSET_COLUMNS = ("offsets", "cross_offsets")


class Batch:
    """The decoder's rows: parts of prompts, and the last token of each sequence that is growing."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.token_lanes: list[int] = []
        # Self-attention's sequences.
        self.offsets: list[int] = [0]
        self.lanes: list[int] = []
        self.lengths: list[int] = []
        # To cross-attention a request's beams are one sequence, so its keys are read once.
        self.cross_offsets: list[int] = [0]
        self.cross_lanes: list[int] = []
        self.cross_lengths: list[int] = []
        # The rows whose logits choose a token.
        self.picked: list[int] = []
        self.picked_lanes: list[int] = []
        self.picked_lengths: list[int] = []
        self.choices: list[Choice] = []

    @property
    def columns(self) -> Columns:
        return {name: values for name, values in vars(self).items() if name != "choices"}

    @property
    def variant(self) -> Variant:
        return Variant.covering(choice.request.variant for choice in self.choices)

    def add_prompt(self, request: Request, count: int) -> None:
        """The next `count` tokens of its prompt. After the last, each sequence gets a token."""
        start, end, prompt = request.length, request.length + count, request.search.prompt
        self.tokens += prompt[start:end]
        self.positions += range(start, end)
        self.token_lanes += request.lanes[:1] * count
        self.offsets.append(len(self.tokens))
        self.lanes.append(request.lanes[0])
        self.lengths.append(end)
        self._advance(request, end)
        if end == len(prompt):
            self._choose(request, request.lanes, [len(self.tokens) - 1] * len(request.lanes))

    def add_step(self, request: Request) -> None:
        lanes = [request.lanes[index] for index in request.search.running]
        first, count = len(self.tokens), len(lanes)
        self.tokens += [CHOSEN] * count
        self.positions += [request.length] * count
        self.token_lanes += lanes
        self.offsets += range(first + 1, first + count + 1)
        self.lanes += lanes
        self.lengths += [request.length + 1] * count
        self._advance(request, request.length + 1)
        self._choose(request, lanes, range(first, first + count))

    def _advance(self, request: Request, length: int) -> None:
        request.length = length
        self.cross_offsets.append(len(self.tokens))
        self.cross_lanes.append(request.lanes[0])
        self.cross_lengths.append(len(request.source))

    def _choose(self, request: Request, lanes: list[int], rows: Sequence[int]) -> None:
        self.choices.append(Choice(request, request.search.running, len(self.picked)))
        self.picked += rows
        self.picked_lanes += lanes
        self.picked_lengths += [request.length] * len(lanes)


def source_columns(requests: Sequence[Request]) -> Columns:
    """The encoder's rows."""
    columns: Columns = {"tokens": [], "positions": [], "token_lanes": [], "offsets": [0]}
    for request in requests:
        columns["tokens"] += request.source
        columns["positions"] += range(len(request.source))
        columns["token_lanes"] += request.lanes[:1] * len(request.source)
        columns["offsets"].append(len(columns["tokens"]))
    return columns
