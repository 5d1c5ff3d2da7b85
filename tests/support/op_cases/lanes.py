"""The entries of the lane ops in `registry.CASES`, as the fields of a `Case` by name."""

import torch
from torch import nn


def _integers(draw, low, high, *shape):
    return torch.randint(low, high, shape, generator=draw.generator).to(draw.device)


def _masked(draw, size):
    return [draw.floats(3, size), draw.mask(3, size)]


def _compressed(draw, size):
    return [draw.floats(3, size + 1), *_masked(draw, size)]


def _scattered(draw, size):
    indices = [_integers(draw, -1, 4, size), _integers(draw, 0, 6, size).int()]
    return [draw.floats(3, 5), indices, draw.floats(size), draw.mask(size)]


def _gathered(draw, size):
    ref, indices, _, mask = _scattered(draw, size)
    return [ref, indices, mask]


_ARGUMENTS = {
    "cumsum": _masked,
    "cummax": _masked,
    "load_expanded": _masked,
    "load_gather": _gathered,
    "scan_count": lambda draw, size: [draw.floats(3, size).round(), draw.mask(3, size)],
    "sort_key_val": lambda draw, size: [draw.floats(3, size), *_masked(draw, size), True],
    "bitcast": lambda draw, size: [draw.floats(size, 4), torch.int32],
    "pack": lambda draw, size: [
        *(draw.floats(3, size).float() for _ in range(2)),
        *("interleaved", torch.float16),
    ],
    "unpack": lambda draw, size: [draw.floats(3, 2 * size).half(), "interleaved", None],
    "all_reduce_population_count": lambda draw, size: [draw.mask(3, 2 * size), 2],
    "all_reduce_ffs": lambda draw, size: [~draw.mask(3, size), 1],
    "store_compressed": _compressed,
    "addupdate_compressed": _compressed,
    "store_scatter": _scattered,
    "addupdate_scatter": _scattered,
    "addupdate": lambda draw, size: [draw.floats(3, size), draw.floats(3, size)],
}
_NAMES = tuple(_ARGUMENTS)


class Reading(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.table = draw.weight(4, 4)

    def forward(self, x, ids, mask):
        counts, last = torch.ops.tensorrt_llm.scan_count(ids, mask)
        keys, values, kept = torch.ops.tensorrt_llm.sort_key_val(x, ids, mask, True)
        packed = torch.ops.tensorrt_llm.pack(x, keys, "interleaved", torch.float16)
        a, b = torch.ops.tensorrt_llm.unpack(packed, "interleaved")
        results = [
            torch.ops.tensorrt_llm.cumsum(a, last),
            torch.ops.tensorrt_llm.cummax(b),
            torch.ops.tensorrt_llm.load_expanded(keys, kept),
            torch.ops.tensorrt_llm.load_gather(self.table, [values, counts], mask),
            (torch.ops.tensorrt_llm.bitcast(packed, torch.int32) > 0).float(),
            torch.ops.tensorrt_llm.all_reduce_population_count(mask).float(),
            torch.ops.tensorrt_llm.all_reduce_ffs(last).float(),
        ]
        return torch.stack(results, -1)


class Writing(nn.Module):
    def __init__(self, draw):
        super().__init__()

    def forward(self, x, ids, mask):
        ref = x * 2
        torch.ops.tensorrt_llm.store_compressed(ref, x, mask)
        torch.ops.tensorrt_llm.addupdate_compressed(ref, x, ~mask)
        torch.ops.tensorrt_llm.store_scatter(ref, [ids - 1, ids], x, mask)
        torch.ops.tensorrt_llm.addupdate_scatter(ref, [ids, ids - 1], x)
        torch.ops.tensorrt_llm.addupdate(ref, x)
        return ref


def _model(module, also_calls):
    return {
        "module": module,
        "make_inputs": lambda draw, size: {
            "x": draw.floats(3, size),
            "ids": _integers(draw, 0, 5, 3, size),
            "mask": draw.mask(3, size),
        },
        "dynamic_axes": {name: {1: "lanes"} for name in ("x", "ids", "mask")},
        "also_calls": also_calls,
    }


LANE_CASES = {
    name: {"make_arguments": make, "has_kernel": not name.startswith(("bitcast", "all_reduce"))}
    for name, make in _ARGUMENTS.items()
}
LANE_CASES["cumsum"] |= _model(Reading, _NAMES[1:11])
LANE_CASES["store_compressed"] |= _model(Writing, _NAMES[12:])
