"""The entries of the HSTU ops and the jagged bmm in `registry.CASES`, as the fields of a `Case`."""

import torch
from torch import nn

HEADS, K, N = 2, 16, 24


def _sequences(size):
    return 2 + size % 3


def _candidates(draw, size):
    offsets = draw.offsets(_sequences(size), size)
    return {"offsets": offsets, "num_targets": offsets.diff() // 3}


def _times(draw, size):
    return 1_700_000_000 + torch.randint(10**5, (size,), generator=draw.generator).to(draw.device)


def _hstu_arguments(draw, size):
    q, k, v = (draw.floats(size, HEADS, width) for width in (K, K, N))
    released = [8, 0.25, q, k, v, *_candidates(draw, size).values(), 5, 2]
    bias = draw.floats(15), draw.floats(40), _times(draw, size), _times(draw, size)
    return [*released, draw.floats(size), 3, *bias]


def _delta_arguments(draw, size):
    arguments = _hstu_arguments(draw, size)[:9]
    arguments[2] = draw.floats(2 * _sequences(size), HEADS, K)
    return arguments


def _encoder_arguments(draw, size):
    offsets, targets = _candidates(draw, size).values()
    tables = draw.floats(9, K), draw.floats(40, K)
    rule = 0.5, targets, 2, True, "sqrt", 30
    return [draw.floats(size, K), offsets, _times(draw, size), *tables, *rule]


def _hstu_inputs(draw, size):
    rows = {"x": draw.floats(size, K), "times": _times(draw, size)}
    return rows | _candidates(draw, size) | {"newest": draw.floats(_sequences(size), 2, HEADS, K)}


def _bmm_arguments(draw, size):
    count = _sequences(size)
    operands = [draw.floats(size, K), draw.floats(count, K, N), draw.floats(count, N)]
    return [0, draw.offsets(count, size), *operands]


class Hstu(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.qkv = draw.weight(K, 3 * HEADS * K, scale=K**-0.5)
        self.heads, self.head_size = HEADS, K
        self.places, self.ages = draw.weight(9, K, scale=0.3), draw.weight(40, K, scale=0.3)
        self.distances, self.gaps = draw.weight(15), draw.weight(40)
        self.register_buffer("scale", draw.floats().abs() / 8)

    def forward(self, x, times, offsets, num_targets, newest):
        x = torch.ops.tensorrt_llm.add_timestamp_positional_embeddings(
            x, offsets, times, self.places, self.ages, 0.5, num_targets, 2
        )
        q, k, v = (x @ self.qkv).reshape(-1, 3, self.heads, self.head_size).unbind(1)
        mixed = torch.ops.tensorrt_llm.hstu_mha(
            8, 0.25, q, k, v, offsets, num_targets, 4, 2,
            self.scale, 1, self.distances, self.gaps, times,
        )  # fmt: skip
        last = torch.ops.tensorrt_llm.delta_hstu_mha(
            8, 0.25, newest.flatten(0, 1), k, mixed, offsets, num_targets
        )
        return last.flatten(1)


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
        _hstu_inputs,
        _JAGGED | {"times": {0: "rows"}, "num_targets": {0: "users"}, "newest": {0: "users"}},
        ("add_timestamp_positional_embeddings", "delta_hstu_mha"),
    ),
    "delta_hstu_mha": (_delta_arguments,),
    "add_timestamp_positional_embeddings": (_encoder_arguments,),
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
