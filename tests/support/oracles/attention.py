"""Answers from Hugging Face and PyTorch, and a tolerance taken from PyTorch's own error."""

from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only


def widened(values):
    """`values` with every float tensor in fp64."""
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, values)


def moved(values, device):
    """`values` on `device`. Unlike `.to`, it keeps a view's strides and storage offset."""

    def move(tensor):
        storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).to(device)
        return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, move, values)


def assert_as_accurate(actual, pytorch, exact):
    """`actual` is about as near to the fp64 `exact` as PyTorch's answer at the same precision."""
    actual, pytorch, exact = actual.cpu(), pytorch.cpu(), exact.cpu()
    assert (actual.shape, actual.dtype) == (pytorch.shape, pytorch.dtype)
    if not actual.is_floating_point() or actual.numel() == 0:
        assert torch.equal(actual, pytorch)
        return
    own_error = (pytorch.double() - exact).abs().max()
    one_rounding = torch.finfo(actual.dtype).eps / 2 * exact.abs().max()
    # Tensor cores build an fp32 product from three TF32 ones, which costs two bits.
    factor = 8 if actual.dtype == torch.float32 else 2
    error = (actual.double() - exact).abs().max()
    assert error <= factor * max(own_error, one_rounding), f"{error=}, PyTorch's {own_error=}"


@torch.no_grad()
def t5_bias(table, query_len, key_len, is_bidirectional=True, max_distance=128, query_offset=0):
    from transformers.models.t5.modeling_t5 import T5Attention, T5Config

    config = T5Config(
        d_model=1,
        d_kv=1,
        num_heads=table.shape[0],
        relative_attention_num_buckets=table.shape[1],
        relative_attention_max_distance=max_distance,
    )
    config.is_decoder = not is_bidirectional
    layer = T5Attention(config, has_relative_attention_bias=True, layer_idx=0)
    layer.relative_attention_bias.weight.data = table.T
    return layer.compute_bias(query_offset + query_len, key_len)[0, :, query_offset:]


def sdpa_by_sequence(
    q,
    k,
    v,
    offsets,
    bias_table=None,
    scale=1.0,
    causal=False,
    is_bidirectional=True,
    max_distance=128,
    key_mask=None,
    window_left=-1,
    window_right=-1,
    alibi_slopes=None,
    softcap=0.0,
    key_offsets=None,
):
    """PyTorch's attention with a stored mask. A softcap goes through Gemma 2's own attention."""
    heads, key_offsets = q.shape[1], offsets if key_offsets is None else key_offsets
    out = torch.zeros(len(q), heads, v.shape[2], dtype=v.dtype)
    longest = int(torch.cat([offsets.diff(), key_offsets.diff()]).max()) if len(offsets) > 1 else 0
    square = torch.zeros(heads, longest, longest, dtype=q.dtype)
    if bias_table is not None:
        square = t5_bias(bias_table, longest, longest, is_bidirectional, max_distance).to(q.dtype)
    if alibi_slopes is not None:
        distances = (torch.arange(longest) - torch.arange(longest)[:, None]).abs()
        square = (square - alibi_slopes[:, None, None] * distances).to(q.dtype)
    band = torch.ones(longest, longest, dtype=torch.bool)
    band = band.tril() if causal else band
    band = band.triu(-min(window_left, longest)) if window_left >= 0 else band
    band = band.tril(min(window_right, longest)) if window_right >= 0 else band
    sequences = zip(pairwise(offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    for (start, end), (key_start, key_end) in sequences:
        if start == end or key_start == key_end:
            continue
        # The last query and the last key are both in the square's last place.
        corner = (..., slice(start - end, None), slice(key_start - key_end, None))
        allowed = band[corner]
        if key_mask is not None:
            allowed = allowed & (key_mask[key_start:key_end] != 0)
        operands = [
            x.transpose(0, 1) for x in (q[start:end], *(x[key_start:key_end] for x in (k, v)))
        ]
        mask = square[corner].masked_fill(~allowed, -torch.inf)
        if softcap:
            result = _gemma_attention(*operands, mask, scale, softcap)
        else:
            result = scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True)
        out[start:end] = result.transpose(0, 1).masked_fill(~allowed.any(1)[:, None, None], 0)
    return out


def _gemma_attention(q, k, v, mask, scale, softcap):
    from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

    layer = SimpleNamespace(num_key_value_groups=len(q) // len(k), training=False)
    operands = (x[None] for x in (q, k, v, mask))
    result, _ = eager_attention_forward(layer, *operands, scaling=scale, softcap=softcap)
    return result[0].transpose(0, 1)
