"""What one step works on, as columns of integers on the host."""

from array import array
from collections.abc import Sequence
from functools import partial

import numpy as np

from ..decoding import PLAIN, Variant
from .request import Request

# A column grows as a list does, but is copied as memory. The device reads its bits as int64; they
# are unsigned here as Python fills such an array three times as quickly.
column = partial(array, "Q")
Columns = dict[str, array]

# Each column has an entry for each token, for each sequence, or for each sequence and one more.
TOKEN_COLUMNS = ("tokens", "positions", "token_lanes")
OFFSET_COLUMNS = ("offsets", "cross_offsets")


class Batch:
    """The decoder's rows: the last token of each growing sequence, then parts of prompts."""

    def __init__(self, growing: Sequence[Request] = ()) -> None:
        # The sequences of each request that get a token, in the order of the step's report.
        self.choices = {request: request.search.running for request in growing}
        lanes, lengths, ends = [], [], [0]
        for request, indices in self.choices.items():
            request.length = length = request.length + 1
            for index in indices:
                lanes.append(request.lanes[index])
                lengths.append(length)
            ends.append(len(lanes))
        # Self-attention's sequences.
        self.lanes, self.lengths = column(lanes), column(lengths)
        self.offsets = _counting(0, len(lanes) + 1)
        # A lane stands for the token that the device last chose there, which the host may not have
        # seen. A prompt's token is given as `~token`.
        self.tokens, self.token_lanes = self.lanes[:], self.lanes[:]
        self.positions = _from_numpy(np.frombuffer(self.lengths, np.int64) - 1)
        # To cross-attention a request's beams are one sequence, so its keys are read once.
        self.cross_offsets = column(ends)
        self.cross_lanes = column([request.lanes[0] for request in growing])
        self.cross_lengths = column([len(request.source) for request in growing])
        # The rows whose logits choose a token.
        self.picked = self.offsets[:-1]
        self.picked_lanes, self.picked_lengths = self.lanes[:], self.lengths[:]

    @property
    def columns(self) -> Columns:
        return {name: values for name, values in vars(self).items() if name != "choices"}

    @property
    def variant(self) -> Variant:
        return Variant.covering(
            [each.variant for each in self.choices if each.variant is not PLAIN]
        )

    def add_prompt(self, request: Request, count: int) -> None:
        """The next `count` tokens of its prompt. After the last, each sequence gets a token."""
        start, end, prompt = request.length, request.length + count, request.search.prompt
        request.length, lanes = end, request.lanes
        self.tokens += _from_numpy(~np.frombuffer(column(prompt[start:end]), np.int64))
        self.positions += _counting(start, end)
        self.token_lanes += repeated(lanes[0], count)
        self.offsets.append(len(self.tokens))
        self.lanes.append(lanes[0])
        self.lengths.append(end)
        self.cross_offsets.append(len(self.tokens))
        self.cross_lanes.append(lanes[0])
        self.cross_lengths.append(len(request.source))
        if end == len(prompt):
            self.choices[request] = request.search.running
            self.picked += repeated(len(self.tokens) - 1, len(lanes))
            self.picked_lanes.fromlist(lanes)
            self.picked_lengths += repeated(end, len(lanes))


def source_columns(requests: Sequence[Request]) -> Columns:
    """The encoder's rows."""
    columns = {name: column() for name in TOKEN_COLUMNS} | {"offsets": column([0])}
    for request in requests:
        columns["tokens"] += column(request.source)
        columns["positions"] += _counting(0, len(request.source))
        columns["token_lanes"] += repeated(request.lanes[0], len(request.source))
        columns["offsets"].append(len(columns["tokens"]))
    return columns


def _from_numpy(values: np.ndarray) -> array:
    return column(values.tobytes())


def _counting(start: int, end: int) -> array:
    return _from_numpy(np.arange(start, end, dtype=np.int64))


def repeated(value: int, count: int) -> array:
    return column([value]) * count
