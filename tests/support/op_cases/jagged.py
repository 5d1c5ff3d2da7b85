"""The jagged ops' entries in `registry.CASES`, as the fields of a `Case`."""

import torch
from torch import nn

WIDTH, ENTRIES = 8, 11


def _sequences(size):
    return 2 + size % 3


def _two_sides(draw, size):
    return {
        "left": draw.floats(size, WIDTH),
        "right": draw.floats(size + 3, WIDTH),
        "offsets_left": draw.offsets(_sequences(size), size),
        "offsets_right": draw.offsets(_sequences(size), size + 3),
    }


def _one_side(draw, size):
    return {"values": draw.floats(size, WIDTH), "offsets": draw.offsets(_sequences(size), size)}


def _concat_arguments(draw, size):
    left, right, *offsets = _two_sides(draw, size).values()
    return [left, right, size, size + 3, *offsets, 2]


def _split_arguments(draw, size):
    left, right, *offsets = _two_sides(draw, size).values()
    return [2 * size + 3, torch.cat([left, right]), None, None, *offsets, 2, size]


def _lengths(draw, size):
    return draw.offsets(size, 5 * size).diff()


def _padded(draw, size):
    offsets = draw.offsets(_sequences(size), size)
    return [draw.floats(_sequences(size), 1 + size // 2, WIDTH), offsets, size]


def _bags(draw, size):
    indices = torch.randint(ENTRIES, (size,), generator=draw.generator).to(draw.device)
    offsets = draw.offsets(_sequences(size), size)
    return {"indices": indices, "offsets": offsets, "weights": draw.floats(size)}


def _bag_arguments(draw, size):
    indices, offsets, weights = _bags(draw, size).values()
    return [draw.floats(ENTRIES, WIDTH), indices, offsets, "sum", weights]


class Projected(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.weight = draw.weight(WIDTH, WIDTH, scale=WIDTH**-0.5)


class Concat(Projected):
    def forward(self, left, right, offsets_left, offsets_right):
        joined = torch.ops.tensorrt_llm.concat_2D_jagged(
            left @ self.weight, right, left.size(0), 64, offsets_left, offsets_right, 2
        )
        return joined @ self.weight


class Split(Projected):
    def forward(self, left, right, offsets_left, offsets_right):
        values = torch.cat([left, right]) @ self.weight
        first, second = torch.ops.tensorrt_llm.split_2D_jagged(
            values.size(0), values, None, None, offsets_left, offsets_right, 2, left.size(0)
        )
        return torch.cat([first + left, second * right])


class Offsets(nn.Module):
    def __init__(self, draw):
        super().__init__()

    def forward(self, lengths):
        return torch.ops.tensorrt_llm.lengths_to_offsets(lengths + 1) - 1


class Pad(Projected):
    def forward(self, values, offsets):
        max_len = values.size(0) // 2 + 1
        return torch.ops.tensorrt_llm.jagged_to_padded_dense(
            values @ self.weight, offsets, max_len, -1.5
        ).tanh()


class Unpad(nn.Module):
    """Adds to each row a vector for its position, scaled by where its sequence ends."""

    def __init__(self, draw):
        super().__init__()
        self.positions = draw.weight(6, WIDTH, scale=0.1)

    def forward(self, values, offsets):
        dense = offsets[1:].to(values.dtype).reshape(-1, 1, 1) * self.positions
        return values + torch.ops.tensorrt_llm.dense_to_jagged(dense, offsets, values.size(0))


class Bags(Projected):
    def __init__(self, draw):
        super().__init__(draw)
        self.table = draw.weight(ENTRIES, WIDTH)

    def forward(self, indices, offsets, weights):
        pooled = torch.ops.tensorrt_llm.jagged_embedding_bag(
            self.table, indices, offsets, per_sample_weights=weights
        )
        return pooled @ self.weight


_BOUNDARIES = {0: "boundaries"}
_ONE_SIDE = {"values": {0: "rows"}, "offsets": _BOUNDARIES}
_TWO_SIDES = {
    "left": {0: "left_rows"},
    "right": {0: "right_rows"},
    "offsets_left": _BOUNDARIES,
    "offsets_right": _BOUNDARIES,
}

JAGGED_CASES = {
    "concat_2D_jagged": (_concat_arguments, Concat, _two_sides, _TWO_SIDES),
    "split_2D_jagged": (_split_arguments, Split, _two_sides, _TWO_SIDES),
    "lengths_to_offsets": (
        lambda draw, size: [_lengths(draw, size)],
        Offsets,
        lambda draw, size: {"lengths": _lengths(draw, size)},
        {"lengths": {0: "sequences"}},
    ),
    "jagged_to_padded_dense": (
        lambda draw, size: [*_one_side(draw, size).values(), 1 + size // 2, -1.5],
        Pad,
        _one_side,
        _ONE_SIDE,
    ),
    "dense_to_jagged": (_padded, Unpad, _one_side, _ONE_SIDE),
    "jagged_embedding_bag": (
        _bag_arguments,
        Bags,
        _bags,
        {"indices": {0: "rows"}, "offsets": _BOUNDARIES, "weights": {0: "rows"}},
    ),
}
