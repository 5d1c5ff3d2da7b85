"""The pooling ops' entries in `registry.CASES`, as the fields of a `Case` by name."""

import torch
from torch import nn

from serrate.plugins import quantize_table

WIDTH, ENTRIES = 8, 11


def _history(draw, size):
    ids = torch.randint(ENTRIES, (size,), generator=draw.generator).to(draw.device)
    return {"ids": ids, "offsets": draw.offsets(2 + size % 3, size)}


def _table_batched_arguments(draw, size):
    tables = [draw.floats(ENTRIES, WIDTH), quantize_table(draw.floats(ENTRIES + 2, WIDTH))]
    offsets = draw.offsets(2 * (2 + size % 3), size)
    return [tables, _history(draw, size)["ids"], offsets, "sum,mean", draw.floats(size), 8, None]


class Pooling(nn.Module):
    """Three features with the same ids, of which two share a table."""

    def __init__(self, draw):
        super().__init__()
        self.table = draw.weight(ENTRIES, WIDTH)
        self.register_buffer("packed", quantize_table(draw.floats(ENTRIES, 2 * WIDTH), 4))

    def forward(self, ids, offsets):
        rows = ids.size(0)
        pooled = torch.ops.tensorrt_llm.table_batched_embedding_bag(
            [self.table, self.packed, self.table],
            torch.cat([ids, ids, ids]),
            torch.cat([offsets, offsets[1:] + rows, offsets[1:] + 2 * rows]),
            "sum,sum,mean",
            bits=4,
        )
        largest = torch.ops.tensorrt_llm.jagged_embedding_bag(self.table, ids, offsets, "max")
        return torch.cat([pooled, largest], 1)


POOLING_CASES = {
    "table_batched_embedding_bag": {
        "make_arguments": _table_batched_arguments,
        "module": Pooling,
        "make_inputs": _history,
        "dynamic_axes": {"ids": {0: "rows"}, "offsets": {0: "boundaries"}},
        "also_calls": ("jagged_embedding_bag",),
    },
}
