"""out[b] = the sum, mean or maximum of table[indices[r]] over the rows r of sequence b."""

from typing import Any

import torch
from torch.nn.functional import embedding_bag

from ..checks import FLOATS, INDICES, check_dtype, check_offsets, check_rank
from ..op import Dim, Op, Spec, Tensors
from .sequences import starts_scratch

_MODES = ("sum", "mean", "max")
# One program gathers at most this many rows of a bag.
CHUNK = 128


def _check(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    mode: str,
    per_sample_weights: torch.Tensor | None,
) -> None:
    check_rank("table", table, ["entries", "width"])
    check_dtype("table", table, FLOATS)
    check_rank("indices", indices, ["rows"])
    check_dtype("indices", indices, INDICES)
    check_offsets("offsets", offsets)
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r} but must be 'sum', 'mean' or 'max'")
    if per_sample_weights is None:
        return
    if mode != "sum":
        raise ValueError(f"per_sample_weights needs mode 'sum' but mode is {mode!r}")
    check_dtype("per_sample_weights", per_sample_weights, [table.dtype])
    if per_sample_weights.shape != indices.shape:
        raise ValueError(
            f"per_sample_weights has shape {list(per_sample_weights.shape)} but must be "
            f"{list(indices.shape)}, one for each index"
        )


def _check_values(
    table: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor, *_: Any
) -> None:
    used = indices[: int(offsets[-1])].long()
    if len(outside := ((used < 0) | (used >= len(table))).nonzero()):
        at = int(outside[0])
        raise ValueError(
            f"indices has {int(used[at])} at index {at} but the table has {len(table)} rows; "
            "check that the ids were made for this table"
        )


def _reference(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    mode: str,
    per_sample_weights: torch.Tensor | None,
) -> list[torch.Tensor]:
    used, lengths = int(offsets[-1]), offsets.diff()
    rows = table.index_select(0, indices[:used]).to(torch.promote_types(table.dtype, torch.float32))
    if rows.numel() == 0:
        return [table.new_zeros((len(lengths), table.shape[1]))]
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[:used, None]
    pooled = torch.segment_reduce(rows, mode, lengths=lengths)
    return [pooled.masked_fill(lengths[:, None] == 0, 0).to(table.dtype)]


def _cpu(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    mode: str,
    per_sample_weights: torch.Tensor | None,
) -> list[torch.Tensor]:
    used = int(offsets[-1])
    # PyTorch's fused op rounds narrow types more than once, and its maximum can skip a NaN.
    if table.dtype != torch.float32 or mode == "max" or used * table.shape[1] == 0:
        return _reference(table, indices, offsets, mode, per_sample_weights)
    weights = None if per_sample_weights is None else per_sample_weights[:used]
    bags = indices[:used].long(), table, offsets[:-1].long()
    return [embedding_bag(*bags, mode=mode, per_sample_weights=weights)]


def bags_scratch(rows: Dim, width: Dim, offsets: Spec) -> list[Spec]:
    chunks = (rows + CHUNK - 1) // CHUNK
    return [starts_scratch(offsets.shape[0]), Spec((chunks, width), torch.float32)]


def _scratch(table: Spec, indices: Spec, offsets: Spec, *_: Any) -> list[Spec]:
    return bags_scratch(indices.shape[0], table.shape[1], offsets)


def _launch(outputs: Tensors, scratch: Tensors, *arguments: Any) -> None:
    from .bag_kernel import launch_bags

    launch_bags(outputs[0], scratch[0], scratch[1], CHUNK, *arguments)


JAGGED_EMBEDDING_BAG = Op(
    name="jagged_embedding_bag",
    signature='(Tensor table, Tensor indices, Tensor offsets, str mode="sum", '
    "Tensor? per_sample_weights=None) -> Tensor",
    check=_check,
    outputs=lambda table, _, offsets, *__: [
        Spec((offsets.shape[0] - 1, table.shape[1]), table.dtype)
    ],
    reference=_reference,
    launch=_launch,
    cpu=_cpu,
    scratch=_scratch,
    offsets={"offsets": "indices"},
    indices={"indices": "table"},
    check_values=_check_values,
)
