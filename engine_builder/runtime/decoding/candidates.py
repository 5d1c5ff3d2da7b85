"""The tokens that each row may go on with, and how beams choose among them."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ...format.catalog import Catalog


class Candidates(NamedTuple):
    """Each is [rows, candidates]. One that may not be chosen has the score minus infinity."""

    scores: torch.Tensor
    tokens: torch.Tensor
    ends: torch.Tensor
    # The catalog's node that each leads to.
    nodes: torch.Tensor

    def pick(self, parents: torch.Tensor, columns: torch.Tensor) -> "Candidates":
        return Candidates(*(each[parents, columns] for each in self))


def best_tokens(scores: torch.Tensor, end_tokens: torch.Tensor, width: int) -> Candidates:
    """Enough of each row's best tokens that `width` of them go on."""
    best, tokens = scores.topk(min(width + end_tokens.shape[1], scores.shape[1]))
    ends = (tokens[:, :, None] == end_tokens[:, None]).any(2)
    return Candidates(best, tokens, ends, torch.zeros_like(tokens))


class Trie:
    """A catalog on the device."""

    def __init__(self, catalog: Catalog, device: torch.device) -> None:
        fan_out = np.diff(catalog.offsets)
        self._tokens, self._first_child, self._fan_out = (
            torch.tensor(array, device=device)
            for array in (catalog.tokens, catalog.offsets, fan_out)
        )
        self._siblings = torch.arange(int(fan_out.max()), device=device)

    def children(self, scores: torch.Tensor, nodes: torch.Tensor) -> Candidates:
        """`nodes` is [rows, 1]. The root stands in for the children that a node lacks."""
        lacking = self._siblings >= self._fan_out[nodes]
        children = (self._first_child[nodes] + self._siblings).masked_fill_(lacking, 0)
        tokens = self._tokens[children].long()
        allowed = scores.gather(1, tokens).masked_fill_(lacking, -math.inf)
        return Candidates(allowed, tokens, self._fan_out[children] == 0, children)


def rank_beams(
    candidates: Candidates, beams: torch.Tensor, width: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives beam i its request's i-th best candidate: of those that go on, and then of all.

    Returns the candidates' scores, rows and columns, each [2, rows]. `beams` is each row's place
    in its request, whose rows are adjacent, and `width` is at least that of every request.
    """
    scores, rows = candidates.scores, len(beams)
    kept = min(width, scores.shape[1])
    both = torch.stack([scores.masked_fill(candidates.ends, -math.inf), scores])
    best, columns = (each.flatten(1) for each in both.topk(kept))
    # A sort by score and then by request leaves each request's candidates where its rows' were.
    first_rows = torch.arange(rows, device=beams.device) - beams
    order = best.argsort(dim=1, descending=True, stable=True)
    by_request = first_rows.int()[order // kept].argsort(dim=1, stable=True)
    chosen = order.gather(1, by_request.index_select(1, first_rows * kept + beams))
    return best.gather(1, chosen), chosen // kept, columns.gather(1, chosen)
