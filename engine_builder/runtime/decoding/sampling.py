"""Draws a token for each row, with temperature, top-k and top-p, and with no full sort.

The noise is a hash of the row's key and length, so a draw depends on nothing else in the batch.
"""

import math

import torch
from torch.nn.functional import pad

from .rows import Row, Variant

# A draw picks a block of this many tokens and then one of them, so few tokens need noise.
_BLOCK = 512
# Top-p finds its cutoff in two rounds of this many bins. They span 32 below the best score, in
# steps of 2**-17, which is four roundings of an fp32 logit of that size.
_BIN_BITS = 11
_BINS = 2**_BIN_BITS
_STEPS_PER_UNIT = _BINS**2 // 32
# SplitMix64's constants, as signed integers.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIXES = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


def sample(
    scores: torch.Tensor,
    best: torch.Tensor,
    row: Row[torch.Tensor],
    lengths: torch.Tensor,
    variant: Variant,
) -> torch.Tensor:
    """A column of `scores` for each row, as [rows, 1]. `best` is each row's greatest score."""
    scores = (scores - best).div_(row.temperature.clamp(min=1e-30))
    columns, top = scores.shape[1], scores
    if variant.top_k:
        top = scores.topk(min(variant.top_k, columns)).values
        kth = top.gather(1, (row.top_k - 1).clamp_(0, top.shape[1] - 1))
        kth.masked_fill_(row.top_k == 0, -math.inf)
        for each in scores, top:
            each.masked_fill_(each < kth, -math.inf)
    if variant.top_p:
        cutoff = _top_p_cutoff(top if variant.top_p <= variant.top_k else scores, row.top_p)
        scores.masked_fill_(scores <= cutoff, -math.inf)
    return _draw(scores.exp_(), row.random_key, lengths)


def _top_p_cutoff(scores: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """The greatest score that each row leaves out. The best score of each is 0."""
    mass = scores.exp().double()
    # Tokens too unlikely to matter are spread over the last bins, as adds to one bin would queue.
    spread = torch.arange(scores.shape[1], device=scores.device) % 128 * (_BINS + 1)
    # fmin drops NaN, so a failed row stays inside the histogram.
    depth = torch.fmin(scores * -_STEPS_PER_UNIT, (_BINS**2 - 1 - spread).float()).long()
    coarse, fine = depth >> _BIN_BITS, depth & (_BINS - 1)
    outer, missing = _bin_that_reaches(mass.sum(1, keepdim=True) * top_p, coarse, mass)
    inner, _ = _bin_that_reaches(missing, fine, mass.masked_fill_(coarse != outer, 0))
    cutoff = (outer * _BINS + inner + 1) / -_STEPS_PER_UNIT
    return cutoff.masked_fill_(top_p >= 1, -math.inf)


def _bin_that_reaches(
    target: torch.Tensor, bins: torch.Tensor, mass: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The first bin at which the mass so far reaches `target`, and what was missing before it."""
    histogram = mass.new_zeros(len(mass), _BINS).scatter_add_(1, bins, mass)
    running = histogram.cumsum(1)
    found = (running < target).sum(1, keepdim=True).clamp_(max=_BINS - 1)
    return found, target - (running - histogram).gather(1, found)


def _draw(weights: torch.Tensor, keys: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """An exponential race. Unlike a running sum, it seldom changes with the logits' rounding."""
    rows, columns = weights.shape
    blocks = pad(weights, (0, -columns % _BLOCK)).reshape(rows, -1, _BLOCK)
    noise = _exponential_noise(keys, lengths, _BLOCK + blocks.shape[1])
    block = (blocks.sum(2) / noise[:, _BLOCK:]).argmax(1, keepdim=True)
    inside = blocks.gather(1, block[:, :, None].expand(-1, -1, _BLOCK))[:, 0]
    column = block * _BLOCK + (inside / noise[:, :_BLOCK]).argmax(1, keepdim=True)
    return column.clamp_(max=columns - 1)


def _exponential_noise(keys: torch.Tensor, lengths: torch.Tensor, count: int) -> torch.Tensor:
    counters = keys + lengths * count + torch.arange(count, device=keys.device)
    bits = counters * _GAMMA
    for shift, factor in _MIXES:
        bits = (bits ^ _high_bits(bits, shift)) * factor
    return -((_high_bits(bits, 12).double() + 0.5) * 2.0**-52).log()


def _high_bits(bits: torch.Tensor, shift: int) -> torch.Tensor:
    return (bits >> shift) & (2 ** (64 - shift) - 1)
