"""An example of every op, and a small model that calls it.

Tests that run over the registry read this table, and fail for an op that is not in it. `size` is
any positive number; shapes depend on it alone, and values on `seed` too.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from support.op_cases.broadcast import BROADCAST_CASES
from support.op_cases.hstu import HSTU_CASES
from support.op_cases.jagged import JAGGED_CASES
from support.op_cases.lanes import LANE_CASES
from support.op_cases.paged import PAGED_CASES
from support.op_cases.pooling import POOLING_CASES
from support.op_cases.sparse import SPARSE_CASES
from torch import nn

import serrate.plugins  # noqa: F401

HEADS, BUCKETS, MAX_DISTANCE = 3, 16, 20


@dataclass(frozen=True)
class Case:
    # (draw, size) -> every argument of the op, by position.
    make_arguments: Callable
    # None if another case's model calls the op: exports and builds take most of the tests' time.
    module: type[nn.Module] | None = None
    # (draw, size) -> the module's inputs by name, in order.
    make_inputs: Callable | None = None
    # Input name -> {axis: name of the dimension}.
    dynamic_axes: dict[str, dict[int, str]] | None = None
    # The other ops that the model calls, once each.
    also_calls: tuple[str, ...] = ()
    # False if the launcher only calls PyTorch.
    has_kernel: bool = True

    def arguments(self, size, device="cpu", dtype=torch.float32, seed=0):
        return self.make_arguments(Draw(device, dtype, seed), size)

    def inputs(self, size, device="cpu", dtype=torch.float32, seed=0):
        return self.make_inputs(Draw(device, dtype, seed), size)

    def model(self, device="cpu", dtype=torch.float32):
        """The same weights on every call."""
        return self.module(Draw(device, dtype, seed=1234)).eval()

    def export(self, path, dynamo, size=9, dtype=torch.float32, scripted=False):
        """Write the model as ONNX, with one output named `output`."""
        model, inputs = self.model(dtype=dtype), self.inputs(size, dtype=dtype)
        if dynamo:
            axes = {"dynamic_shapes": {name: self.dynamic_axes.get(name) for name in inputs}}
        else:
            axes = {"dynamic_axes": self.dynamic_axes}
        torch.onnx.export(
            torch.jit.script(model) if scripted else model,
            tuple(inputs.values()),
            str(path),
            input_names=list(inputs),
            output_names=["output"],
            dynamo=dynamo,
            verbose=False,
            **axes,
        )
        return path


class Draw:
    """Seeded values that are the same on every device."""

    def __init__(self, device="cpu", dtype=torch.float32, seed=0):
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def floats(self, *shape, scale=1.0):
        return (scale * torch.randn(shape, generator=self.generator)).to(self.device, self.dtype)

    def weight(self, *shape, scale=1.0):
        return nn.Parameter(self.floats(*shape, scale=scale), requires_grad=False)

    def mask(self, *shape):
        return (torch.rand(shape, generator=self.generator) < 0.8).to(self.device)

    def offsets(self, sequences, rows):
        cuts = torch.randint(rows + 1, (sequences - 1,), generator=self.generator).sort().values
        return torch.tensor([0, *cuts.tolist(), rows], dtype=torch.int32, device=self.device)


def _jagged_attention_arguments(draw, size):
    q, k = (draw.floats(size, HEADS, 16) for _ in range(2))
    v, offsets = draw.floats(size, HEADS, 24), draw.offsets(2 + size % 3, size)
    table = draw.floats(HEADS, BUCKETS)
    released = [q, k, v, offsets, table, 0.25, False, True, MAX_DISTANCE, draw.mask(size)]
    return [*released, -1, -1, None, 0.0, None]


class JaggedAttention(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.qkv = draw.weight(32, 3 * HEADS * 16, scale=32**-0.5)
        self.table = draw.weight(HEADS, BUCKETS)
        self.out = draw.weight(HEADS * 16, 32, scale=(HEADS * 16) ** -0.5)
        self.heads, self.max_distance = HEADS, MAX_DISTANCE

    def forward(self, x, offsets, key_mask):
        q, k, v = (x @ self.qkv).reshape(-1, 3, self.heads, 16).unbind(1)
        mixed = torch.ops.tensorrt_llm.jagged_attention(
            q, k, v, offsets, self.table, 0.25, max_distance=self.max_distance, key_mask=key_mask
        )
        return x + mixed.flatten(1) @ self.out


def _disentangled_attention_arguments(draw, size):
    q, k, v, offsets = _jagged_attention_arguments(draw, size)[:4]
    tables = [draw.floats(2 * BUCKETS, HEADS, 16) for _ in range(2)]
    return [q, k, v, offsets, *tables, 0.125, BUCKETS, MAX_DISTANCE, draw.mask(size)]


class DisentangledAttention(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.qkv = draw.weight(32, 3 * HEADS * 16, scale=32**-0.5)
        self.keys, self.queries = (draw.weight(2 * BUCKETS, HEADS, 16) for _ in range(2))
        self.heads, self.buckets, self.max_distance = HEADS, BUCKETS, MAX_DISTANCE

    def forward(self, x, offsets, key_mask):
        q, k, v = (x @ self.qkv).reshape(-1, 3, self.heads, 16).unbind(1)
        return torch.ops.tensorrt_llm.disentangled_attention(
            q,
            k,
            v,
            offsets,
            self.keys,
            self.queries,
            0.125,
            self.buckets,
            self.max_distance,
            key_mask,
        )


class RelativePositionBias(nn.Module):
    """The queries are the last of the keys, so all three sizes come from shapes."""

    def __init__(self, draw):
        super().__init__()
        self.table = draw.weight(HEADS, BUCKETS)
        self.max_distance = MAX_DISTANCE

    def forward(self, scores):
        queries, keys = scores.size(1), scores.size(2)
        return scores + torch.ops.tensorrt_llm.relative_position_bias(
            self.table, queries, keys, True, self.max_distance, keys - queries
        )


class RelativeAttentionBias(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.table = draw.weight(HEADS, BUCKETS)
        self.heads, self.buckets, self.max_distance = HEADS, BUCKETS, MAX_DISTANCE

    def forward(self, scores):
        bias = torch.empty_like(scores)
        torch.ops.tensorrt_llm.relative_attention_bias(
            bias, self.table, self.heads, scores.size(1) - 1, self.buckets, True, self.max_distance
        )
        return scores + bias


def _attention_inputs(draw, size):
    return {
        "x": draw.floats(size, 32),
        "offsets": draw.offsets(2 + size % 3, size),
        "key_mask": draw.mask(size),
    }


_ATTENTION_AXES = {"x": {0: "rows"}, "offsets": {0: "boundaries"}, "key_mask": {0: "rows"}}

CASES = {
    "jagged_attention": Case(
        _jagged_attention_arguments, JaggedAttention, _attention_inputs, _ATTENTION_AXES
    ),
    "disentangled_attention": Case(
        _disentangled_attention_arguments, DisentangledAttention, _attention_inputs, _ATTENTION_AXES
    ),
    "relative_position_bias": Case(
        lambda draw, size: [draw.floats(HEADS, BUCKETS), size, size + 3, True, MAX_DISTANCE, 2],
        RelativePositionBias,
        lambda draw, size: {"scores": draw.floats(HEADS, size, size + size // 2)},
        {"scores": {1: "queries", 2: "keys"}},
    ),
    "relative_attention_bias": Case(
        lambda draw, size: [
            draw.floats(HEADS, size, size),
            draw.floats(HEADS, BUCKETS),
            *(HEADS, size - 1, BUCKETS, True, MAX_DISTANCE),
        ],
        RelativeAttentionBias,
        lambda draw, size: {"scores": draw.floats(HEADS, size, size)},
        {"scores": {1: "length", 2: "length"}},
    ),
}
CASES |= {name: Case(*fields) for name, fields in (JAGGED_CASES | HSTU_CASES).items()}
CASES |= {name: Case(*fields) for name, fields in BROADCAST_CASES.items()}
_AS_FIELDS = LANE_CASES | SPARSE_CASES | PAGED_CASES | POOLING_CASES
CASES |= {name: Case(**fields) for name, fields in _AS_FIELDS.items()}
# The ops whose case has a model.
MODELLED = sorted(name for name, case in CASES.items() if case.module)
