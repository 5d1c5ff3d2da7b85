"""`jagged_to_padded_dense` and its inverse, `dense_to_jagged`.

Both match dense[b, i] with values[offsets[b] + i] within sequence b. The first writes
`padding_value` past a sequence's end, and the second writes zeros for rows that `dense` lacks.
"""

from functools import lru_cache
from typing import Any

import torch

from ..checks import check_offsets
from ..op import Dim, Op, Spec, Tensors
from .sequences import check_length, movable, row_places, starts_scratch, surely


def _pad_check(
    values: torch.Tensor, offsets: torch.Tensor, max_len: int, padding_value: float
) -> None:
    if values.dim() == 0:
        raise ValueError("values has shape [] but must be [rows, ...]")
    check_offsets("offsets", offsets)
    check_length("max_len", max_len)
    if not (values.is_floating_point() or values.is_complex() or values.dtype == torch.bool):
        limits = torch.iinfo(values.dtype)
        if not limits.min <= padding_value <= limits.max:
            raise ValueError(
                f"padding_value is {padding_value} but {values.dtype} values hold only "
                f"{limits.min} to {limits.max}"
            )


def _pad_outputs(values: Any, offsets: Any, max_len: Dim, *_: Any) -> list[Spec]:
    return [Spec((offsets.shape[0] - 1, max_len, *values.shape[1:]), values.dtype)]


def _padding(value: float, dtype: torch.dtype) -> torch.Tensor:
    """Unlike `torch.full`, this takes -1e9 for fp16, as a model that was narrowed needs."""
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype)


@lru_cache(maxsize=64)
def _padding_words(text: str, dtype: torch.dtype) -> list[int]:
    """Takes the value as text, because 0.0 and -0.0 would be one key."""
    return _padding(float(text), dtype).repeat(16 // dtype.itemsize).view(torch.int64).tolist()


def _pad_reference(
    values: torch.Tensor, offsets: torch.Tensor, max_len: int, padding_value: float
) -> list[torch.Tensor]:
    out = values.new_empty(_pad_outputs(values, offsets, max_len)[0].shape)
    movable(out).fill_(movable(_padding(padding_value, values.dtype)))
    sequence, position = row_places(offsets)
    kept = (position < max_len).nonzero()[:, 0]
    movable(out)[sequence[kept], position[kept]] = movable(values).index_select(0, kept)
    return [out]


def _pad_launch(
    outputs: Tensors,
    scratch: Tensors,
    values: torch.Tensor,
    offsets: torch.Tensor,
    max_len: int,
    padding_value: float,
) -> None:
    from .move_kernel import launch_pad

    fill = _padding_words(str(padding_value), values.dtype)
    launch_pad(outputs[0], values, offsets, scratch[0], fill)


def _pad_backward(
    grads: Tensors, wanted: Any, values: Spec, offsets: torch.Tensor, *_: Any
) -> dict[str, torch.Tensor]:
    unpad: Any = torch.ops.tensorrt_llm._dense_to_jagged
    return {"values": unpad(grads[0], offsets, values.shape[0])}


JAGGED_TO_PADDED_DENSE = Op(
    name="jagged_to_padded_dense",
    signature="(Tensor values, Tensor offsets, SymInt max_len, float padding_value=0.0) -> Tensor",
    check=_pad_check,
    outputs=_pad_outputs,
    reference=_pad_reference,
    launch=_pad_launch,
    scratch=lambda values, offsets, *_: [starts_scratch(offsets.shape[0])],
    offsets={"offsets": "values"},
    backward=_pad_backward,
    saved=("offsets",),
)


def _unpad_check(dense: torch.Tensor, offsets: torch.Tensor, total_len: int) -> None:
    if dense.dim() < 2:
        raise ValueError(
            f"dense has shape {list(dense.shape)} but must be [sequences, length, ...]"
        )
    check_offsets("offsets", offsets)
    check_length("total_len", total_len)
    if surely(offsets.shape[0] != dense.shape[0] + 1):
        raise ValueError(
            f"offsets has {offsets.shape[0]} entries but must have one more than the "
            f"{dense.shape[0]} sequences of dense"
        )


def _unpad_reference(
    dense: torch.Tensor, offsets: torch.Tensor, total_len: int
) -> list[torch.Tensor]:
    out = dense.new_zeros((total_len, *dense.shape[2:]))
    sequence, position = row_places(offsets)
    kept = (position < dense.shape[1]).nonzero()[:, 0]
    movable(out)[kept] = movable(dense)[sequence[kept], position[kept]]
    return [out]


def _unpad_launch(
    outputs: Tensors, scratch: Tensors, dense: torch.Tensor, offsets: torch.Tensor, total_len: int
) -> None:
    from .move_kernel import launch_unpad

    launch_unpad(outputs[0], dense, offsets, scratch[0])


def _unpad_backward(
    grads: Tensors, wanted: Any, dense: Spec, offsets: torch.Tensor, total_len: int
) -> dict[str, torch.Tensor]:
    pad: Any = torch.ops.tensorrt_llm._jagged_to_padded_dense
    return {"dense": pad(grads[0], offsets, dense.shape[1])}


DENSE_TO_JAGGED = Op(
    name="dense_to_jagged",
    signature="(Tensor dense, Tensor offsets, SymInt total_len) -> Tensor",
    check=_unpad_check,
    outputs=lambda dense, _, total_len: [Spec((total_len, *dense.shape[2:]), dense.dtype)],
    reference=_unpad_reference,
    launch=_unpad_launch,
    scratch=lambda dense, offsets, _: [starts_scratch(offsets.shape[0])],
    output_offsets={"offsets": 0},
    backward=_unpad_backward,
    saved=("offsets",),
)
