"""The entries of `hstu_mha` and the jagged bmm in `registry.CASES`, as the fields of a `Case`."""

import torch
from torch import nn

HEADS, K, N = 2, 16, 24


def _sequences(size):
    return 2 + size % 3


def _candidates(draw, size):
    offsets = draw.offsets(_sequences(size), size)
    return {"offsets": offsets, "num_targets": offsets.diff() // 3}


def _hstu_arguments(draw, size):
    q, k, v = (draw.floats(size, HEADS, width) for width in (K, K, N))
    return [8, 0.25, q, k, v, *_candidates(draw, size).values(), 5, 2]


def _bmm_arguments(draw, size):
    count = _sequences(size)
    operands = [draw.floats(size, K), draw.floats(count, K, N), draw.floats(count, N)]
    return [0, draw.offsets(count, size), *operands]


class Hstu(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.qkv = draw.weight(K, 3 * HEADS * K, scale=K**-0.5)
        self.heads, self.head_size = HEADS, K

    def forward(self, x, offsets, num_targets):
        q, k, v = (x @ self.qkv).reshape(-1, 3, self.heads, self.head_size).unbind(1)
        mixed = torch.ops.tensorrt_llm.hstu_mha(8, 0.25, q, k, v, offsets, num_targets, 0, 2)
        return mixed.flatten(1)


class PerUserHead(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.to_dense, self.to_bias = draw.weight(7, K * N, scale=0.1), draw.weight(7, N)
        self.k, self.n = K, N

    def forward(self, x, offsets, users):
        dense = (users @ self.to_dense).reshape(-1, self.k, self.n)
        return torch.ops.tensorrt_llm.jagged_dense_bmm_broadcast_add(
            x.size(0), offsets, x, dense, users @ self.to_bias
        )


_JAGGED = {"x": {0: "rows"}, "offsets": {0: "boundaries"}}

HSTU_CASES = {
    "hstu_mha": (
        _hstu_arguments,
        Hstu,
        lambda draw, size: {"x": draw.floats(size, K), **_candidates(draw, size)},
        {**_JAGGED, "num_targets": {0: "sequences"}},
    ),
    "jagged_dense_bmm_broadcast_add": (
        _bmm_arguments,
        PerUserHead,
        lambda draw, size: {
            "x": draw.floats(size, K),
            "offsets": draw.offsets(_sequences(size), size),
            "users": draw.floats(_sequences(size), 7),
        },
        {**_JAGGED, "users": {0: "sequences"}},
    ),
}
