"""Pruning a weight along its rows, and the row-major packed form that engines store."""

from collections.abc import Sequence
from typing import Any

import torch

from ..checks import FLOATS, check_dtype, check_rank
from ..op import Op, Spec, Tensors
from .groups import (
    HALVES,
    bits_of,
    in_groups,
    is_two_of_four,
    largest_two,
    packed_groups,
    rounded_up,
    slots_in,
    unpacked_groups,
)


def _check_weight(weight: torch.Tensor, types: Sequence[torch.dtype]) -> None:
    check_rank("weight", weight, ["N", "K"])
    check_dtype("weight", weight, types)


def _check_pattern(weight: torch.Tensor) -> None:
    if not is_two_of_four(weight):
        row, group = (in_groups(weight != 0).sum(-1) > 2).nonzero()[0].tolist()
        raise ValueError(
            f"weight has more than two nonzero values in row {row}, columns {4 * group} to "
            f"{4 * group + 3}; prune it with sparse_prune first"
        )


def check_packed(values: torch.Tensor, meta: torch.Tensor) -> None:
    check_rank("values", values, ["N", "K / 2"])
    check_dtype("values", values, HALVES)
    check_rank("meta", meta, ["N", "K / 32"])
    check_dtype("meta", meta, [torch.int32])
    if values.shape[0] != meta.shape[0] or values.shape[1] != 16 * meta.shape[1]:
        raise ValueError(
            f"values has shape {list(values.shape)} and meta {list(meta.shape)}, but they must be "
            "[N, K / 2] and [N, K / 32], as sparse_pack gives them"
        )


def check_meta_values(meta: torch.Tensor) -> None:
    first, second = slots_in(meta).unbind(-1)
    if (first >= second).any():
        row, group = (first >= second).nonzero()[0].tolist()
        raise ValueError(
            f"meta names columns {int(first[row, group])} and {int(second[row, group])} in row "
            f"{row}, group {group}, but the first must be the lower; make it with sparse_pack"
        )


def _pruned(weight: torch.Tensor) -> Tensors:
    groups = in_groups(bits_of(weight))
    kept = groups.masked_fill(~largest_two(groups), 0).flatten(1)
    return [kept[:, : weight.shape[1]].view(weight.dtype)]


def _packed(weight: torch.Tensor) -> Tensors:
    groups = in_groups(bits_of(weight), 32)
    values, words = packed_groups(groups, groups.view(weight.dtype) != 0)
    meta = words.flatten().view(torch.int32).view(len(groups), groups.shape[1] // 8)
    return [values.view(weight.dtype), meta]


def _pack_outputs(weight: Any) -> list[Spec]:
    rows, words = weight.shape[0], rounded_up(weight.shape[1], 32) // 32
    return [Spec((rows, 16 * words), weight.dtype), Spec((rows, words), torch.int32)]


def _launch_prune(outputs: Tensors, scratch: Tensors, weight: torch.Tensor) -> None:
    from .portable_kernel import launch_prune

    launch_prune(outputs[0], None, weight)


def _launch_pack(outputs: Tensors, scratch: Tensors, weight: torch.Tensor) -> None:
    from .portable_kernel import launch_prune

    launch_prune(outputs[0], outputs[1], weight)


def _launch_unpack(outputs: Tensors, scratch: Tensors, values: Any, meta: Any) -> None:
    from .portable_kernel import launch_unpack

    launch_unpack(outputs[0], values, meta)


SPARSE_PRUNE = Op(
    name="sparse_prune",
    signature="(Tensor weight) -> Tensor",
    check=lambda weight: _check_weight(weight, FLOATS),
    outputs=lambda weight: [Spec(weight.shape, weight.dtype)],
    reference=_pruned,
    launch=_launch_prune,
)
SPARSE_PACK = Op(
    name="sparse_pack",
    signature="(Tensor weight) -> (Tensor, Tensor)",
    check=lambda weight: _check_weight(weight, HALVES),
    outputs=_pack_outputs,
    reference=_packed,
    launch=_launch_pack,
    check_values=_check_pattern,
    keeps_types=True,
)
SPARSE_UNPACK = Op(
    name="sparse_unpack",
    signature="(Tensor values, Tensor meta) -> Tensor",
    check=check_packed,
    outputs=lambda values, meta: [Spec((values.shape[0], 2 * values.shape[1]), values.dtype)],
    reference=lambda values, meta: [unpacked_groups(values, meta)],
    launch=_launch_unpack,
    check_values=lambda values, meta: check_meta_values(meta),
    keeps_types=True,
)
