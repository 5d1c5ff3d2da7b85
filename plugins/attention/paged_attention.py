"""`jagged_attention` for new queries, against keys and values that lie in the pages of a cache."""

from typing import Any

import torch

from ..checks import (
    INDICES,
    MAX_HEAD_SIZE,
    check_dtype,
    check_key_heads,
    check_offsets,
    check_rank,
)
from ..jagged.sequences import check_rows
from ..op import Op, Spec, Tensors, allocate
from .call import MAX_ROWS
from .jagged_attention import JAGGED_ATTENTION, check_terms, fill_band
from .paged_call import SPLIT_ROWS, PagedCall
from .paged_cpu import attend_to_pages
from .write_pages import check_pages


def _check(*arguments: Any) -> None:
    call = PagedCall(*arguments)
    q, pages, table = call.q, call.pages, call.page_table
    check_pages(pages)
    check_rank("q", q, ["rows", "heads", "head size"])
    check_dtype("q", q, [pages.dtype])
    check_rows("q", q.shape[0], MAX_ROWS)
    check_key_heads("pages", pages.shape[2], q.shape[1])
    if not (1 <= q.shape[2] <= MAX_HEAD_SIZE and 1 <= pages.shape[3] - q.shape[2] <= MAX_HEAD_SIZE):
        raise ValueError(
            f"pages is {pages.shape[3]} wide but must hold a key of q's head size, {q.shape[2]}, "
            f"and a value, each of 1 to {MAX_HEAD_SIZE}"
        )
    check_offsets("offsets", call.offsets)
    check_rank("page_table", table, ["sequences", "pages of a sequence"])
    check_rank("lengths", call.lengths, ["sequences"])
    for name, tensor in (("page_table", table), ("lengths", call.lengths)):
        check_dtype(name, tensor, INDICES)
        if tensor.shape[0] != call.offsets.shape[0] - 1:
            raise ValueError(
                f"{name} has {tensor.shape[0]} sequences but offsets divides q into "
                f"{call.offsets.shape[0] - 1}"
            )
    check_terms(call.terms())


def _scratch(*arguments: Any) -> list[Spec]:
    call = PagedCall(*arguments)
    # The offsets' faults. Then each split's weighted values, with the logarithm of its weights.
    partial = (SPLIT_ROWS, call.pages.shape[3] - call.q.shape[2] + 1)
    specs = [Spec((1,), torch.int32), Spec(partial, torch.float32)]
    return specs + ([Spec((call.q.shape[1], call.band.width), torch.float32)] if call.band else [])


def _band_values(call: PagedCall, values: torch.Tensor) -> torch.Tensor:
    assert call.bias_table is not None
    return fill_band(values, call.bias_table, call.is_bidirectional, call.max_distance)


def _prepare(*arguments: Any) -> dict[str, Any]:
    call = PagedCall(*arguments)
    if call.bias_table is None:
        return {}
    (values,) = allocate(_scratch(*arguments)[2:], call.bias_table.device)
    return {"band_values": _band_values(call, values)}


def _launch(
    outputs: Tensors,
    scratch: Tensors,
    *arguments: Any,
    band_values: torch.Tensor | None = None,
    settled: bool = False,
) -> None:
    from .paged_kernel import launch_attention

    if outputs[0].numel() == 0:
        return
    call = PagedCall(*arguments)
    if call.band and band_values is None:
        band_values = _band_values(call, scratch[2])
    launch_attention(outputs[0], call, scratch[0], scratch[1], band_values, settled)


PAGED_ATTENTION = Op(
    name="paged_attention",
    signature="(Tensor q, Tensor pages, Tensor offsets, Tensor page_table, Tensor lengths, "
    "Tensor? bias_table=None, float scale=1.0, bool causal=False, bool is_bidirectional=True, "
    "int max_distance=128, int window_left=-1, int window_right=-1, Tensor? alibi_slopes=None, "
    "float softcap=0.0) -> Tensor",
    check=_check,
    outputs=lambda q, pages, *_: [Spec((*q.shape[:2], pages.shape[3] - q.shape[2]), q.dtype)],
    reference=lambda *arguments: JAGGED_ATTENTION.reference(*PagedCall(*arguments).gathered()),
    launch=_launch,
    cpu=lambda *arguments: [attend_to_pages(PagedCall(*arguments))],
    scratch=_scratch,
    prepare=_prepare,
    prepared_from=("bias_table",),
    reads_early=("offsets", "lengths"),
    offsets={"offsets": "q"},
)
