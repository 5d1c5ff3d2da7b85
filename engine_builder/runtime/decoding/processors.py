"""Penalties and bans, in transformers' order. Each changes [rows, vocabulary] scores in place.

`history` holds each row's tokens, with anything past its length. `lengths` is [rows, 1].
"""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from .rows import Row


def penalise_repeats(
    scores: torch.Tensor, history: torch.Tensor, lengths: torch.Tensor, penalty: torch.Tensor
) -> None:
    # A token that repeats writes the same value each time.
    seen = torch.where(_positions(history) < lengths, history, history[:, :1])
    old = scores.gather(1, seen)
    scores.scatter_(1, seen, torch.where(old < 0, old * penalty, old / penalty))


def ban_repeated_ngrams(
    scores: torch.Tensor,
    history: torch.Tensor,
    lengths: torch.Tensor,
    sizes: torch.Tensor,
    largest: int,
) -> None:
    """Bans each token that once followed the row's last `size - 1` tokens."""
    count = largest - 1
    suffix = _last_tokens(history, lengths, count)
    before = pad(history, (count, 0), value=-1).unfold(1, count, 1)[:, :-1]
    too_far = _positions(suffix) < largest - sizes
    follows = ((before == suffix[:, None]) | too_far[:, None]).all(2)
    _ban(scores, history, follows & (_positions(history) < lengths) & (sizes > 0))


class BadWords:
    """Bans the last token of each word wherever the rest of it has just come."""

    def __init__(self, words: Sequence[Sequence[int]], device: torch.device) -> None:
        longest = max(map(len, words))
        padded = torch.tensor([[-1] * (longest - len(word)) + [*word] for word in words])
        self._prefixes, self._last = padded[:, :-1].to(device), padded[:, -1].to(device)
        self.needs_history = longest > 1

    def ban(
        self, scores: torch.Tensor, history: torch.Tensor | None, lengths: torch.Tensor
    ) -> None:
        if history is None or not self.needs_history:
            scores.scatter_(1, self._last.expand(len(scores), -1), -math.inf)
            return
        suffix = _last_tokens(history, lengths, self._prefixes.shape[1])
        matches = ((suffix[:, None] == self._prefixes) | (self._prefixes < 0)).all(2)
        _ban(scores, self._last.expand_as(matches), matches)


def constrain(
    scores: torch.Tensor, row: Row[torch.Tensor], end_tokens: torch.Tensor, lengths: torch.Tensor
) -> None:
    """Keeps a short sequence from ending. A forced token gets the score 0, and no rival."""
    _ban(scores, end_tokens.clamp(min=0), (end_tokens >= 0) & (lengths < row.min_length))
    forced = row.forced_first.masked_fill(lengths != 1, -1)
    forced = torch.where(lengths == row.last_length, row.forced_last, forced)
    is_forced, token = forced >= 0, forced.clamp(min=0)
    score = scores.gather(1, token).masked_fill_(is_forced, 0)
    scores.masked_fill_(is_forced, -math.inf).scatter_(1, token, score)


def _ban(scores: torch.Tensor, tokens: torch.Tensor, where: torch.Tensor) -> None:
    # Adding gives one result in any order, where a token stands both banned and not.
    scores.scatter_add_(1, tokens, scores.new_zeros(where.shape).masked_fill_(where, -math.inf))


def _last_tokens(history: torch.Tensor, lengths: torch.Tensor, count: int) -> torch.Tensor:
    """-1 stands before the start of a sequence."""
    places = lengths + torch.arange(-count, 0, device=history.device)
    return history.gather(1, places.clamp(0, history.shape[1] - 1)).masked_fill_(places < 0, -1)


def _positions(tokens: torch.Tensor) -> torch.Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device)
