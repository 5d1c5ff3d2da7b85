"""input @ weight.T + bias, for a weight in the portable packed form."""

import math
from typing import Any

import torch
from torch.nn import functional

from ..checks import check_dtype
from ..op import Op, Spec, Tensors
from .groups import rounded_up, unpacked_groups
from .portable import check_meta_values, check_packed

# Each 16 rows expand the weight again. Past this, unpacking it once for cuBLAS is less work.
MOST_ROWS = 32
# K is split into at most this many parts, so that a narrow weight fills the GPU too.
MOST_SPLITS = 16


def _check(input: torch.Tensor, values: torch.Tensor, meta: torch.Tensor, bias: Any) -> None:
    check_packed(values, meta)
    check_dtype("input", input, [values.dtype])
    if input.dim() == 0 or rounded_up(input.shape[-1], 32) != 2 * values.shape[1]:
        raise ValueError(
            f"input has shape {list(input.shape)}, but its last axis, rounded up to a multiple of "
            f"32, must be the packed weight's {2 * values.shape[1]} columns"
        )
    if bias is not None:
        check_dtype("bias", bias, [values.dtype])
        if bias.shape != values.shape[:1]:
            raise ValueError(f"bias has shape {list(bias.shape)} but must be [{values.shape[0]}]")


def _reference(input: torch.Tensor, values: Any, meta: Any, bias: Any) -> list[torch.Tensor]:
    weight = unpacked_groups(values, meta)[:, : input.shape[-1]].float()
    result = functional.linear(input.float(), weight, None if bias is None else bias.float())
    return [result.to(input.dtype)]


def _scratch(input: Any, values: Any, *_: Any) -> list[Spec]:
    rows, (columns, pairs) = math.prod(input.shape[:-1]), values.shape
    return [
        Spec((MOST_SPLITS, min(rows, MOST_ROWS), columns), torch.float32),
        Spec((columns * (rows > MOST_ROWS), 2 * pairs), values.dtype),
    ]


def _launch(
    outputs: Tensors,
    scratch: Tensors,
    input: torch.Tensor,
    values: torch.Tensor,
    meta: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    from .linear_kernel import launch_matmul
    from .portable_kernel import launch_unpack

    (partials, weight), rows = scratch, math.prod(input.shape[:-1])
    x, out = input.reshape(rows, input.shape[-1]), outputs[0].view(rows, len(values))
    # Both kernels are launched, one on no rows, so that no later count of rows compiles.
    few = rows * (rows <= MOST_ROWS)
    launch_matmul(out[:few], x[:few], values, meta, bias, partials)
    launch_unpack(weight, values[: len(weight)], meta[: len(weight)])
    if rows > few and bias is None:
        torch.mm(x, weight[:, : x.shape[1]].T, out=out)
    elif rows > few and bias is not None:
        torch.addmm(bias, x, weight[:, : x.shape[1]].T, out=out)


SPARSE_LINEAR = Op(
    name="sparse_linear",
    signature="(Tensor input, Tensor values, Tensor meta, Tensor? bias=None) -> Tensor",
    check=_check,
    outputs=lambda input, values, *_: [Spec((*input.shape[:-1], values.shape[0]), input.dtype)],
    reference=_reference,
    launch=_launch,
    scratch=_scratch,
    check_values=lambda input, values, meta, bias: check_meta_values(meta),
    keeps_types=True,
)
