"""Scans and reductions over the true lanes of each row. PyTorch's kernels do the reductions."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from ..checks import check_at_least, check_dtype
from ..op import Op, Spec, Tensors
from .common import accumulator, check_lanes, check_numbers, dense, like_first, scan_scratch


def _cumsum(x: torch.Tensor, mask: torch.Tensor | None) -> list[torch.Tensor]:
    terms = x if mask is None else x.masked_fill(~mask, 0)
    return [terms.cumsum(-1, dtype=accumulator(x.dtype)).to(x.dtype)]


def _cummax(x: torch.Tensor, mask: torch.Tensor | None) -> list[torch.Tensor]:
    if mask is None:
        return [x.cummax(-1).values]
    lowest = -torch.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return [torch.where(mask.cumsum(-1) > 0, x.masked_fill(~mask, lowest).cummax(-1).values, x)]


def _launch_scan(
    mode: str, outputs: Tensors, scratch: Tensors, x: torch.Tensor, mask: torch.Tensor | None
) -> None:
    from .scan_kernel import launch_scan

    launch_scan(mode, outputs[0], dense(x), dense(mask), scratch[0])


CUMSUM = Op(
    name="cumsum",
    signature="(Tensor x, Tensor? mask=None) -> Tensor",
    check=check_numbers,
    outputs=like_first,
    reference=_cumsum,
    launch=partial(_launch_scan, "sum"),
    scratch=lambda x, mask: [scan_scratch(x)],
)
CUMMAX = replace(CUMSUM, name="cummax", reference=_cummax, launch=partial(_launch_scan, "max"))


def _check_reduction(x: torch.Tensor, reduce: int) -> None:
    check_lanes("x", x)
    check_dtype("x", x, [torch.bool])
    check_at_least("reduce", reduce, 1)
    if x.shape[-1] % reduce:
        raise ValueError(f"reduce is {reduce} but must divide the {x.shape[-1]} lanes of x")


def _population(x: torch.Tensor) -> torch.Tensor:
    return x.sum(-1, keepdim=True, dtype=torch.int32)


def _first_true(x: torch.Tensor) -> torch.Tensor:
    if not x.shape[-1]:
        return _population(x)
    found, first = x.max(-1, keepdim=True)
    return first.masked_fill_(~found, x.shape[-1])


def _reduction_op(name: str, reduction: Callable[[torch.Tensor], torch.Tensor]) -> Op:
    def launch(outputs: Tensors, scratch: Tensors, x: torch.Tensor, _: int) -> None:
        outputs[0].copy_(reduction(x))

    return Op(
        name=name,
        signature="(Tensor x, int reduce=1) -> Tensor",
        check=_check_reduction,
        outputs=lambda x, reduce: [Spec((*x.shape[:-1], x.shape[-1] // reduce), torch.int32)],
        reference=lambda x, reduce: [
            reduction(x).int().repeat_interleave(x.shape[-1] // reduce, -1)
        ],
        launch=launch,
    )


ALL_REDUCE_POPULATION_COUNT = _reduction_op("all_reduce_population_count", _population)
ALL_REDUCE_FFS = _reduction_op("all_reduce_ffs", _first_true)
