"""The pooling ops' entries in `registry.CASES`, as the fields of a `Case` by name."""

import torch
from torch import nn

from serrate.plugins import quantize_table

WIDTH, ENTRIES = 8, 11


def _history(draw, size):
    ids = torch.randint(ENTRIES, (size,), generator=draw.generator).to(draw.device)
    return {"ids": ids, "offsets": draw.offsets(2 + size % 3, size)}


def _table_batched_arguments(draw, size):
    # Each further type or width of table is a branch, and a second for every compile.
    tables = [quantize_table(draw.floats(ENTRIES + extra, WIDTH)) for extra in (0, 2)]
    offsets = draw.offsets(2 * (2 + size % 3), size)
    return [tables, _history(draw, size)["ids"], offsets, "sum,mean", draw.floats(size), 8, None]


def _rows(draw, size):
    return [draw.floats(size, 2, 3), _history(draw, size)["offsets"]]


def _broadcast_arguments(draw, size):
    offsets = _history(draw, size)["offsets"]
    return [draw.floats(len(offsets) - 1, 2, 3), offsets, size]


class Pooling(nn.Module):
    """Three features with the same ids, of which two share a table. They then attend to the ids."""

    def __init__(self, draw):
        super().__init__()
        self.table, self.width = draw.weight(ENTRIES, WIDTH), WIDTH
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
        items = self.table[ids]
        query = torch.ops.tensorrt_llm.jagged_broadcast(pooled[:, -self.width :], offsets, rows)
        scores = (query * items).mean(1, keepdim=True)
        weights = torch.ops.tensorrt_llm.jagged_softmax(scores, offsets)
        return torch.cat([pooled, torch.ops.tensorrt_llm.jagged_sum(weights * items, offsets)], 1)


POOLING_CASES = {
    "table_batched_embedding_bag": {
        "make_arguments": _table_batched_arguments,
        "module": Pooling,
        "make_inputs": _history,
        "dynamic_axes": {"ids": {0: "rows"}, "offsets": {0: "boundaries"}},
        "also_calls": ("jagged_broadcast", "jagged_softmax", "jagged_sum"),
    },
    "jagged_broadcast": {"make_arguments": _broadcast_arguments},
    "jagged_softmax": {"make_arguments": _rows},
    "jagged_sum": {"make_arguments": _rows},
}
