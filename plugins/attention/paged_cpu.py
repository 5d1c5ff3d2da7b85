"""`paged_attention` on the CPU, a sequence at a time.

A step's matmuls empty the processor's caches, and each call of PyTorch then takes about 10 us. So
a step makes few calls, and reads its keys in place where their pages are adjacent.
"""

from functools import lru_cache
from itertools import pairwise

import torch

from .attention_cpu import attend_block, attend_on_cpu
from .paged_call import PagedCall
from .t5_buckets import buckets_from_relative


def attend_to_pages(call: PagedCall) -> torch.Tensor:
    (rows, heads, d), (count, size, _, width) = call.q.shape, call.pages.shape
    terms, table, offsets = call.terms(), call.page_table.numpy(), call.offsets.tolist()
    has_terms = call.bias_table is not None or call.alibi_slopes is not None
    left, right = terms.window
    parts = []
    sequences = zip(pairwise(offsets), call.lengths.tolist(), strict=True)
    for index, ((start, end), length) in enumerate(sequences):
        if start == end:
            continue
        pages = table[index, : -(-max(length, 0) // size)].tolist()
        is_whole = pages and min(pages) >= 0 and max(pages) < count
        if not is_whole or (end - start > 1 and (has_terms or max(left, right) >= 0)):
            parts.append(attend_on_cpu(_alone(call, index, start, end).gathered()))
            continue
        length = min(length, len(pages) * size)
        first = 0 if left < 0 else max(length - left - 1, 0)
        k, v = _keys_and_values(call, pages, first, length)
        q, bias = _heads_first(call.q, start, end - start, 0, d), _bias(call, length - first)
        parts.append(attend_block(terms, q, k, v, bias)[0].transpose(0, 1))
    if offsets[-1] < rows or not parts:
        parts.append(call.q.new_zeros(rows - offsets[-1], heads, width - d))
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(call.q.dtype)


def _alone(call: PagedCall, index: int, start: int, end: int) -> PagedCall:
    one, offsets = slice(index, index + 1), torch.tensor([0, end - start])
    cache = {"page_table": call.page_table[one], "lengths": call.lengths[one]}
    return call._replace(q=call.q[start:end], offsets=offsets, **cache)


def _keys_and_values(
    call: PagedCall, pages: list[int], first: int, end: int
) -> tuple[torch.Tensor, torch.Tensor]:
    stored, d, start = call.pages, call.q.shape[2], pages[0] * call.pages.shape[1]
    if not (stored.is_contiguous() and pages == [*range(pages[0], pages[0] + len(pages))]):
        stored, start = stored.index_select(0, torch.tensor(pages)).contiguous(), 0
    rows = (stored, start + first, end - first)
    return _heads_first(*rows, 0, d), _heads_first(*rows, d, stored.shape[3] - d)


def _heads_first(x: torch.Tensor, first: int, rows: int, column: int, width: int) -> torch.Tensor:
    """A part of `[..., heads, columns]` as `[1, heads, rows, width]`, in fp32."""
    heads, columns = x.shape[-2:]
    row, head, step = x.stride() if x.dim() == 3 else (heads * columns, columns, 1)
    offset = x.storage_offset() + first * row + column * step
    return x.as_strided((1, heads, rows, width), (0, head, row, step), offset).float()


def _bias(call: PagedCall, keys: int) -> torch.Tensor | None:
    """That of a query at the last of so many keys."""
    if call.alibi_slopes is not None:
        return call.terms().bias(torch.arange(1 - keys, 1)[None], torch.float32)[None]
    if (table := call.bias_table) is None:
        return None
    buckets = _buckets_behind(keys, table.shape[1], call.is_bidirectional, call.max_distance)
    return table.index_select(1, buckets).float().view(1, -1, 1, keys)


@lru_cache(maxsize=256)
def _buckets_behind(
    keys: int, count: int, is_bidirectional: bool, max_distance: int
) -> torch.Tensor:
    return buckets_from_relative(torch.arange(1 - keys, 1), count, is_bidirectional, max_distance)
