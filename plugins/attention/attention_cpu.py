"""`jagged_attention` on the CPU: PyTorch's fused attention, a block of queries at a time.

A block meets only the keys that its window reaches, so memory is linear in rows, and with a window
time is too.
"""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.nn.functional import scaled_dot_product_attention

from .call import AttentionCall

# A block has at most this many scores, or 16 queries.
BLOCK_SCORES = 2**23
# A block is scored against the keys that any of its queries sees, so a window wants short ones.
_WINDOW_BLOCK, _ONE_SIDED_BLOCK = 64, 256


def attend_on_cpu(call: AttentionCall) -> torch.Tensor:
    out = call.v.new_zeros(*call.q.shape[:2], call.v.shape[2])
    by_lengths = defaultdict(list)
    for queries, keys in call.sequences():
        if queries and keys and out.numel():
            by_lengths[len(queries), len(keys)].append((queries, keys))
    for lengths, sequences in by_lengths.items():
        runs = list(_runs(call, sequences))
        for queries, keys in _blocks(call, *lengths):
            bias = _bias(call, queries, keys, lengths[1] - lengths[0])
            for query_rows, key_rows, count, masked in runs:
                q, result = (_batch(x, query_rows, count, queries) for x in (call.q, out))
                k, v = (_batch(x, key_rows, count, keys) for x in (call.k, call.v))
                seen = bias
                if masked and call.key_mask is not None:
                    kept = call.key_mask[key_rows][keys].nonzero()[:, 0]
                    k, v = k[:, :, kept], v[:, :, kept]
                    seen = None if bias is None else bias[..., kept]
                if k.numel():
                    result.copy_(attend_block(call, q.float(), k.float(), v.float(), seen))
    return out


def _runs(
    call: AttentionCall, sequences: list[tuple[range, range]]
) -> Iterator[tuple[slice, slice, int, bool]]:
    """Rows of queries and of keys, how many sequences they hold, and whether any key is masked."""
    count, (first, last) = len(sequences), (sequences[0], sequences[-1])
    spans = [slice(first[side].start, last[side].stop) for side in (0, 1)]
    # Neighbours of one length are a dense batch, which takes a quarter less time.
    dense = all(spans[side].stop - spans[side].start == count * len(first[side]) for side in (0, 1))
    # A softcap stores its scores, which a batch would multiply.
    if dense and not call.softcap and not _is_masked(call, spans[1]):
        yield spans[0], spans[1], count, False
        return
    for queries, keys in sequences:
        key_rows = slice(keys.start, keys.stop)
        yield slice(queries.start, queries.stop), key_rows, 1, _is_masked(call, key_rows)


def _is_masked(call: AttentionCall, rows: slice) -> bool:
    return call.key_mask is not None and not call.key_mask[rows].all()


def _blocks(call: AttentionCall, query_len: int, key_len: int) -> Iterator[tuple[slice, slice]]:
    """Blocks of a sequence's queries, each with the keys that it may see."""
    left, right = call.window
    block, widest = query_len, key_len
    if left >= 0 and right >= 0:
        block, widest = _WINDOW_BLOCK, min(key_len, left + right + _WINDOW_BLOCK)
    elif left >= 0 or right >= 0:
        block = _ONE_SIDED_BLOCK
    block = max(16, min(block, BLOCK_SCORES // (call.q.shape[1] * widest)))
    for first in range(0, query_len, block):
        end, lead = min(first + block, query_len), key_len - query_len
        low = 0 if left < 0 else max(0, first + lead - left)
        high = key_len if right < 0 else min(key_len, end + lead + right)
        if low < high:
            yield slice(first, end), slice(low, high)


def _bias(call: AttentionCall, queries: slice, keys: slice, lead: int) -> torch.Tensor | None:
    """`[1, heads or 1, queries, keys]`, where query 0 is at the position of key `lead`."""
    if call.bias_table is None and call.alibi_slopes is None and call.window == (-1, -1):
        return None
    relative = torch.arange(keys.start - lead - queries.stop + 1, keys.stop - lead - queries.start)
    # Each row is a stretch of one line of values, a step further left than the row above.
    return call.bias(relative, torch.float32).unfold(1, keys.stop - keys.start, 1).flip(1)[None]


def _batch(tensor: torch.Tensor, rows: slice, count: int, part: slice) -> torch.Tensor:
    """A part of each of the `count` sequences in `rows`, as `[count, heads, part, width]`."""
    # In one step, as a short sequence takes about as long as four.
    (_, heads, width), (row, head, column) = tensor.shape, tensor.stride()
    return tensor.as_strided(
        (count, heads, part.stop - part.start, width),
        ((rows.stop - rows.start) // count * row, head, row, column),
        tensor.storage_offset() + (rows.start + part.start) * row,
    )


def attend_block(
    call: AttentionCall,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    if not call.softcap:
        grouped = k.shape[1] != q.shape[1]
        return scaled_dot_product_attention(q, k, v, bias, scale=call.scale, enable_gqa=grouped)
    # The query heads of a group become more rows of one head.
    scores = (q.reshape(*k.shape[:2], -1, q.shape[3]) @ k.mT).view(*q.shape[:3], -1)
    scores = scores.mul_(call.scale / call.softcap).tanh_().mul_(call.softcap)
    weights = softmax_or_zeros(scores if bias is None else scores.add_(bias))
    return (weights.view(*k.shape[:2], -1, k.shape[2]) @ v).view(*q.shape[:3], -1)


def softmax_or_zeros(scores: torch.Tensor) -> torch.Tensor:
    """A row with no key gets weights of zero."""
    return scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0)
