"""The special tokens and token types that a tokenizer puts around a text or a pair."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# No vocabulary has these ids. Each stands for a whole text.
_SLOTS = (2**32 - 2, 2**32 - 1)


class Frame:
    """A post-processor moves texts whole and never reads them, so one trial shows all it does.

    Joining lists of ids is then much quicker than cutting and post-processing each encoding.
    """

    def __init__(self, tokenizer: "Tokenizer", texts: int, adds_special: bool) -> None:
        trials = [tokenizer.encode("", add_special_tokens=False) for _ in range(texts)]
        for trial, slot in zip(trials, _SLOTS, strict=False):
            trial.pad(1, pad_id=slot)
        whole = tokenizer.post_process(*trials, add_special_tokens=adds_special)
        self._ids = whole.ids
        self._types = np.array(whole.type_ids, np.int8) if any(whole.type_ids) else None
        self.special = sum(token not in _SLOTS for token in self._ids)
        # Where the first text begins, if no other comes before it.
        self.start = self._ids.index(_SLOTS[0])

    def around(self, parts: list[list[int]]) -> tuple[np.ndarray, np.ndarray | None]:
        """The row's ids, and its types unless all are 0."""
        ids, counts = [], []
        for token in self._ids:
            piece = [token] if token < _SLOTS[0] else parts[token - _SLOTS[0]]
            ids += piece
            counts.append(len(piece))
        types = None if self._types is None else self._types.repeat(counts)
        return np.array(ids, np.int32), types
