"""The ops that move jagged rows against a copy, and the embedding bag against PyTorch's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from ..harness.job import Bench
from ..harness.measure import agreement, graphed, relative_error
from .calls import Call, Contender, copy_call, plugin_ops, time_call_and_replay


def drawn_offsets(batch: int, longest: int, skewed: bool, seed: int, device: str) -> torch.Tensor:
    """Uniform from 1, or log-normal with median longest / 8 and sigma 1. The first is longest."""
    random = np.random.default_rng(seed)
    if skewed:
        lengths = random.lognormal(np.log(longest / 8), 1, batch).clip(1, longest).astype(np.int64)
    else:
        lengths = random.integers(1, longest + 1, batch)
    lengths[0] = longest
    return torch.tensor([0, *lengths.cumsum()], device=device)


def spread(skewed: bool) -> str:
    return "skewed" if skewed else "uniform"


@dataclass(frozen=True)
class Joined:
    """`batch` sequences of up to `left` + `right` rows of bf16."""

    batch: int
    left: int
    right: int
    width: int
    skewed: bool = False

    @property
    def name(self) -> str:
        return (
            f"{self.batch} x {spread(self.skewed)} {self.left} + {self.right}, width {self.width}"
        )


@dataclass(frozen=True)
class Bags:
    """`batch` bags of up to `longest` uniformly drawn rows of a table."""

    batch: int
    longest: int
    width: int
    skewed: bool = False
    dtype: str = "bfloat16"
    entries: int = 1_000_000

    @property
    def name(self) -> str:
        return (
            f"{self.batch} x {spread(self.skewed)} {self.longest}, width {self.width}, {self.dtype}"
        )


def move_calls(work: Joined, device: str) -> dict[str, tuple[Call, torch.Tensor, int]]:
    """For each op: a call, what it must give, and the bytes that it reads and writes."""
    ops, longest = plugin_ops(), work.left + work.right
    lefts = drawn_offsets(work.batch, work.left, work.skewed, 0, device)
    rights = drawn_offsets(work.batch, work.right, work.skewed, 1, device)
    offsets, positions = lefts + rights, torch.arange(longest, device=device)
    filled = positions < offsets.diff()[:, None]
    is_left = (positions < lefts.diff()[:, None])[filled]
    values = torch.randn(len(is_left), work.width, dtype=torch.bfloat16, device=device)
    left, right = values[is_left], values[~is_left]
    padded = values.new_zeros(work.batch, longest, work.width)
    padded[filled] = values
    sides, read_and_written = (work.left, work.right, lefts, rights), 2 * values.nbytes
    return {
        "concat_2D_jagged": (
            lambda: ops.concat_2D_jagged(left, right, *sides),
            values,
            read_and_written,
        ),
        "split_2D_jagged": (
            lambda: ops.split_2D_jagged(longest, values, *sides, 0, len(left))[0],
            left,
            read_and_written,
        ),
        "jagged_to_padded_dense": (
            lambda: ops.jagged_to_padded_dense(values, offsets, longest),
            padded,
            values.nbytes + padded.nbytes,
        ),
        "dense_to_jagged": (
            lambda: ops.dense_to_jagged(padded, offsets, len(values)),
            values,
            read_and_written,
        ),
    }


def moves(bench: Bench, work: Joined) -> None:
    contenders: list[Contender] = []
    calls = move_calls(work, bench.device)
    for name, (call, expected, moved) in calls.items():
        replay = graphed(call, bench.device)
        row = {"workload": work.name, "contender": name, "bytes": moved}
        contenders.append((row | {"agrees": torch.equal(replay(), expected)}, call, replay))
    for moved in sorted({moved for _, _, moved in calls.values()}):
        call = copy_call(moved, bench.device)
        row = {"workload": work.name, "contender": "copy", "bytes": moved}
        contenders.append((row, call, graphed(call, bench.device)))
    time_call_and_replay(bench, contenders)


def bag_calls(work: Bags, device: str) -> tuple[dict[str, Call], torch.Tensor]:
    """Each contender's sum, and the sum in fp64."""
    table = torch.randn(work.entries, work.width, dtype=getattr(torch, work.dtype), device=device)
    offsets = drawn_offsets(work.batch, work.longest, work.skewed, 0, device)
    indices = torch.randint(work.entries, (int(offsets[-1]),), device=device)
    op, starts = plugin_ops().jagged_embedding_bag, offsets[:-1]
    calls = {
        "jagged_embedding_bag": lambda: op(table, indices, offsets),
        "embedding_bag": lambda: embedding_bag(indices, table, starts, mode="sum"),
    }
    bag = torch.repeat_interleave(offsets.diff())
    exact = torch.zeros(work.batch, work.width, dtype=torch.float64, device=device)
    return calls, exact.index_add_(0, bag, table[indices].double())


def bags(bench: Bench, workloads: Sequence[Bags]) -> None:
    contenders: list[Contender] = []
    for work in workloads:
        calls, exact = bag_calls(work, bench.device)
        own = relative_error(calls["embedding_bag"](), exact)
        for name, call in calls.items():
            replay = graphed(call, bench.device)
            row = {"workload": work.name, "contender": name, **agreement(replay(), exact, own)}
            contenders.append((row, call, replay))
    time_call_and_replay(bench, contenders)
