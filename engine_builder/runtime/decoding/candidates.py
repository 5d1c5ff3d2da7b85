"""The tokens that each row may go on with, and how a row or a request's beams choose one."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ...format.catalog import Catalog
from .rows import Row, Variant
from .sampling import sample


class Candidates(NamedTuple):
    """Each is [rows, candidates]. One that may not be chosen has the score minus infinity."""

    scores: torch.Tensor
    tokens: torch.Tensor
    ends: torch.Tensor
    # The catalog's node that each leads to.
    nodes: torch.Tensor


class Choice(NamedTuple):
    """One of the `Candidates` for each row, and the row that it came from. Each is [rows]."""

    scores: torch.Tensor
    tokens: torch.Tensor
    ends: torch.Tensor
    nodes: torch.Tensor
    parents: torch.Tensor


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


def choose_alone(
    scores: torch.Tensor,
    children: Candidates | None,
    row: Row[torch.Tensor],
    lengths: torch.Tensor,
    variant: Variant,
) -> Choice:
    """Each row's own choice, greedy or sampled: of the catalog's `children`, or of all tokens."""
    scores = children.scores if children else scores
    best, column = scores.max(1, keepdim=True)
    if variant.samples:
        drawn = sample(scores, best, row, lengths, variant)
        column = torch.where(row.temperature > 0, drawn, column)
    own, column = torch.arange(len(scores), device=scores.device), column[:, 0]
    if children:
        return Choice._make([*(each[own, column] for each in children), own])
    # The host tells an end token by itself.
    return Choice(best[:, 0], column, torch.zeros_like(own, dtype=torch.bool), own * 0, own)


def choose_beams(candidates: Candidates, row: Row[torch.Tensor], width: int) -> list[Choice]:
    """Gives beam i its request's i-th best candidate: first of those that go on, then of all.

    A request's rows are adjacent and in order, and `width` is at least that of every request.
    """
    totals = (candidates.scores + row.score).nan_to_num_(-math.inf, neginf=-math.inf)
    both = torch.stack([totals.masked_fill(candidates.ends, -math.inf), totals])
    kept, beams = min(width, totals.shape[1]), row.beam[:, 0].clamp(min=0)
    best, columns = (each.flatten(1) for each in both.topk(kept))
    # A sort by score and then by request leaves each request's candidates where its rows' were.
    first_rows = torch.arange(len(beams), device=beams.device) - beams
    order = best.argsort(dim=1, descending=True, stable=True)
    by_request = first_rows.int()[order // kept].argsort(dim=1, stable=True)
    chosen = order.gather(1, by_request.index_select(1, first_rows * kept + beams))
    parents, columns = chosen // kept, columns.gather(1, chosen)
    fields = best.gather(1, chosen), *(each[parents, columns] for each in candidates[1:]), parents
    return [*map(Choice._make, zip(*fields, strict=True))]
