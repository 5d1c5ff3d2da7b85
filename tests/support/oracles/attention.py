"""Answers from Hugging Face and PyTorch, and a tolerance taken from PyTorch's own error."""

from itertools import pairwise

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
):
    out = torch.zeros(v.shape, dtype=v.dtype)
    longest = int(offsets.diff().max()) if len(offsets) > 1 else 0
    bias = torch.zeros(q.shape[1], longest, longest, dtype=q.dtype)
    if bias_table is not None:
        bias = t5_bias(bias_table, longest, longest, is_bidirectional, max_distance).to(q.dtype)
    for start, end in pairwise(offsets.tolist()):
        length = end - start
        allowed = torch.ones(length, length, dtype=torch.bool)
        allowed = allowed.tril() if causal else allowed
        if key_mask is not None:
            allowed = allowed & (key_mask[start:end] != 0)
        result = scaled_dot_product_attention(
            *(x[start:end].transpose(0, 1) for x in (q, k, v)),
            bias[:, :length, :length].masked_fill(~allowed, -torch.inf),
            scale=scale,
        )
        out[start:end] = result.transpose(0, 1).masked_fill(~allowed.any(1)[:, None, None], 0)
    return out
