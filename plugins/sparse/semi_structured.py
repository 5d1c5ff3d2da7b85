"""Prunes 4x4 tiles so that a matrix and its transpose are both 2:4, and applies such a mask."""

from dataclasses import replace
from typing import Any

import torch
from torch.nn import functional

from ..checks import check_dtype, check_rank
from ..op import Dim, Op, Spec, Tensors
from .groups import HALVES, bits_of, in_groups, magnitudes, packed_groups, rounded_up

BY_MAGNITUDE, CAUSAL = "largest_abs_values_greedy", "causal1122"
ALGORITHMS = ("", "largest_values_greedy", BY_MAGNITUDE, CAUSAL)


def _padded(matrix: torch.Tensor, value: int = 0) -> torch.Tensor:
    rows, columns = matrix.shape
    return functional.pad(matrix, (0, -columns % 64, 0, -rows % 64), value=value)


def _kept(input: torch.Tensor, algorithm: str) -> torch.Tensor:
    """A bool for each cell of the padded matrix. Padding ranks last."""
    bits = _padded(bits_of(input), 0 if algorithm == BY_MAGNITUDE else -1)
    keys = magnitudes(bits).int()
    keys = keys if algorithm == BY_MAGNITUDE else torch.where(bits < 0, -keys, keys)
    down, across = bits.shape[0] // 4, bits.shape[1] // 4
    keys = keys.view(down, 4, across, 4).transpose(1, 2).reshape(-1, 16)
    in_row, in_column = torch.zeros(2, len(keys), 4, dtype=torch.int8, device=keys.device)
    if algorithm == CAUSAL:
        keys = keys - (torch.arange(16, device=keys.device) // 4 << 16)
        in_row[:, :2] = 1
    kept = torch.zeros_like(keys, dtype=torch.bool)
    for cell in keys.argsort(dim=1, descending=True, stable=True).split(1, 1):
        fits = (in_row.gather(1, cell // 4) < 2) & (in_column.gather(1, cell % 4) < 2)
        kept.scatter_(1, cell, fits)
        in_row.scatter_add_(1, cell // 4, fits.to(torch.int8))
        in_column.scatter_add_(1, cell % 4, fits.to(torch.int8))
    return kept.view(down, across, 4, 4).transpose(1, 2).reshape(bits.shape)


def _masks_from_kept(kept: torch.Tensor) -> torch.Tensor:
    """A byte has two rows of a tile."""
    down, across = kept.shape[0] // 8, kept.shape[1] // 8
    cells = (
        kept.view(down, 2, 4, across, 2, 4).permute(0, 3, 1, 4, 2, 5).reshape(down, across, 8, 8)
    )
    return (cells << torch.arange(8, device=kept.device)).sum(-1).to(torch.uint8)


def _kept_from_masks(masks: torch.Tensor) -> torch.Tensor:
    down, across, _ = masks.shape
    cells = masks[..., None] >> torch.arange(8, dtype=torch.uint8, device=masks.device) & 1
    cells = cells.reshape(down, across, 2, 2, 4, 4).permute(0, 2, 4, 1, 3, 5)
    return _padded(cells.reshape(8 * down, 8 * across)).bool()


def _both_ways(input: torch.Tensor, kept: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The packed values and row-major words of the matrix, and of its transpose."""
    bits, rows, columns = _padded(bits_of(input)), rounded_up(len(input), 32), input.shape[1]
    sides = ((bits[:rows], kept[:rows]), (bits.T[:columns], kept.T[:columns]))
    packed = (packed_groups(in_groups(cells), in_groups(mask)) for cells, mask in sides)
    return [(values.view(input.dtype), words) for values, words in packed]


def _laid_out(values: torch.Tensor, words: torch.Tensor, use_cutlass: bool) -> list[torch.Tensor]:
    rows, pairs = len(words), words.shape[1] // 2
    # The axes become [pair of words, 32 rows, the 64 words of that square].
    squares = words.view(rows // 32, 2, 2, 8, pairs, 2).permute(4, 0, 3, 1, 5, 2)
    if use_cutlass:
        return [values, squares.reshape(pairs, rows, 2).permute(1, 2, 0)]
    tail = squares.reshape(pairs // 2, 2, rows // 128, 256).transpose(1, 2).flatten()
    tail = tail.view(values.dtype)
    return [torch.cat([values.flatten(), tail]), tail.view(rows // 128, pairs, 256)]


def _tiled(input: torch.Tensor, algorithm: str, use_cutlass: bool) -> list[torch.Tensor]:
    kept = _kept(input, algorithm)
    packed = [x for side in _both_ways(input, kept) for x in _laid_out(*side, use_cutlass)]
    return [*packed, _masks_from_kept(kept[: rounded_up(len(input), 32)])]


def _applied(input: torch.Tensor, threads_masks: torch.Tensor) -> list[torch.Tensor]:
    return [values for values, _ in _both_ways(input, _kept_from_masks(threads_masks))]


def _applied_dense(input: torch.Tensor, threads_masks: torch.Tensor) -> list[torch.Tensor]:
    return [input.masked_fill(~_kept_from_masks(threads_masks)[: len(input), : input.shape[1]], 0)]


def _check_input(input: torch.Tensor) -> None:
    check_rank("input", input, ["R", "C"])
    check_dtype("input", input, HALVES)
    if input.shape[1] % 32:
        raise ValueError(f"input has {input.shape[1]} columns; pad them to a multiple of 32")


def _check_tile(input: torch.Tensor, algorithm: str, use_cutlass: bool) -> None:
    _check_input(input)
    if algorithm not in ALGORITHMS:
        names = ", ".join(map(repr, ALGORITHMS))
        raise ValueError(f"algorithm is {algorithm!r} but must be one of {names}")
    if not use_cutlass and (input.shape[0] % 128 or input.shape[1] % 128):
        raise ValueError(
            f"input has shape {list(input.shape)}, but with use_cutlass=False both sizes must be "
            "multiples of 128; pad it"
        )


def _masks_shape(input: Any) -> tuple[Dim, ...]:
    return (rounded_up(input.shape[0], 32) // 8, rounded_up(input.shape[1], 64) // 8, 8)


def _check_apply(input: torch.Tensor, threads_masks: torch.Tensor) -> None:
    _check_input(input)
    check_dtype("threads_masks", threads_masks, [torch.uint8])
    if threads_masks.shape != _masks_shape(input):
        raise ValueError(
            f"threads_masks has shape {list(threads_masks.shape)} but must be "
            f"{list(_masks_shape(input))} for an input of shape {list(input.shape)}"
        )


def _side(rows: Dim, columns: Dim, dtype: torch.dtype, use_cutlass: bool) -> list[Spec]:
    if not use_cutlass:
        meta = Spec((rows // 128, columns // 32, 256), dtype)
        return [Spec((rows * columns * 9 // 16,), dtype), meta]
    rows, columns = rounded_up(rows, 32), rounded_up(columns, 64)
    return [Spec((rows, columns // 2), dtype), Spec((rows, 2, columns // 32), torch.int16)]


def _tile_outputs(input: Any, algorithm: str = "", use_cutlass: bool = True) -> list[Spec]:
    rows, columns = input.shape
    return [
        *_side(rows, columns, input.dtype, use_cutlass),
        *_side(columns, rows, input.dtype, use_cutlass),
        Spec(_masks_shape(input), torch.uint8),
    ]


def _restride(outputs: Tensors, input: torch.Tensor, algorithm: str, use_cutlass: bool) -> None:
    for meta in outputs[1:4:2] if use_cutlass else ():
        meta.as_strided_(meta.shape, (2, 1, 2 * meta.shape[0]))


def _launch_tile(
    outputs: Tensors, scratch: Tensors, input: torch.Tensor, algorithm: str, use_cutlass: bool
) -> None:
    from .semi_structured_kernel import launch_tile

    launch_tile(algorithm or ALGORITHMS[1], input, outputs[4], outputs[0:4:2], outputs[1:4:2])


def _launch_apply(outputs: Tensors, scratch: Tensors, input: Any, threads_masks: Any) -> None:
    from .semi_structured_kernel import launch_tile

    launch_tile(None, input, threads_masks, outputs)


SPARSE_SEMI_STRUCTURED_TILE = Op(
    name="sparse_semi_structured_tile",
    signature='(Tensor input, str algorithm="", bool use_cutlass=True) '
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    check=_check_tile,
    outputs=_tile_outputs,
    reference=_tiled,
    launch=_launch_tile,
    keeps_types=True,
    restride=_restride,
)
SPARSE_SEMI_STRUCTURED_APPLY = Op(
    name="sparse_semi_structured_apply",
    signature="(Tensor input, Tensor threads_masks) -> (Tensor, Tensor)",
    check=_check_apply,
    outputs=lambda input, _: _tile_outputs(input)[0:4:2],
    reference=_applied,
    launch=_launch_apply,
    keeps_types=True,
)
SPARSE_SEMI_STRUCTURED_APPLY_DENSE = replace(
    SPARSE_SEMI_STRUCTURED_APPLY,
    name="sparse_semi_structured_apply_dense",
    signature="(Tensor input, Tensor threads_masks) -> Tensor",
    outputs=lambda input, _: [Spec(input.shape, input.dtype)],
    reference=_applied_dense,
)
