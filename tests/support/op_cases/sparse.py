"""The entries of the 2:4 ops in `registry.CASES`, as the fields of a `Case` by name."""

import torch
from torch import nn

from serrate.plugins.sparse.portable import SPARSE_PACK, SPARSE_PRUNE
from serrate.plugins.sparse.semi_structured import SPARSE_SEMI_STRUCTURED_TILE


def _halves(draw, *shape):
    """These ops take no fp32, so fp16 stands in for it."""
    values = draw.floats(*shape)
    return values.half() if values.dtype == torch.float32 else values


def _pruned(draw, *shape):
    return SPARSE_PRUNE.reference(_halves(draw, *shape))[0].contiguous()


def _masked(draw, size):
    masks = SPARSE_SEMI_STRUCTURED_TILE.reference(_halves(draw, size, 32), "", True)[-1]
    return [_halves(draw, size, 32), masks]


def _linear(draw, size):
    return [
        _halves(draw, size, 64),
        *SPARSE_PACK.reference(_pruned(draw, 24, 64)),
        _halves(draw, 24),
    ]


class Sparse(nn.Module):
    """Its values are small and whole, so that no order of summation changes a result."""

    def __init__(self, draw):
        super().__init__()
        self.weight = nn.Parameter(draw.floats(128, 128).round(), requires_grad=False)

    def forward(self, x):
        x = x.clamp(-3.0, 3.0).round()
        weight = torch.ops.tensorrt_llm.sparse_prune(self.weight + x[:1]).half()
        values, words = torch.ops.tensorrt_llm.sparse_pack(weight)
        y = torch.ops.tensorrt_llm.sparse_linear(x.half(), values, words).float()
        weight = torch.ops.tensorrt_llm.sparse_unpack(values, words)
        _, meta, _, _, masks = torch.ops.tensorrt_llm.sparse_semi_structured_tile(weight, "", False)
        packed, _ = torch.ops.tensorrt_llm.sparse_semi_structured_apply(weight, masks)
        kept = torch.ops.tensorrt_llm.sparse_semi_structured_apply_dense(weight, masks)
        return y + kept.float().sum(0) + packed.float().sum(1) + (meta[0, 0, :128] > 0).float()


def _tile(draw, size):
    """In cuSPARSELt's layout. The other has int16, which TensorRT lacks."""
    return [_halves(draw, 128 * (1 + size // 128), 128), "", False]


_ARGUMENTS = {
    "sparse_semi_structured_tile": _tile,
    "sparse_semi_structured_apply": _masked,
    "sparse_semi_structured_apply_dense": _masked,
    "sparse_prune": lambda draw, size: [draw.floats(size, size + 5)],
    "sparse_pack": lambda draw, size: [_pruned(draw, size, size + 5)],
    "sparse_unpack": lambda draw, size: SPARSE_PACK.reference(_pruned(draw, size, 64)),
    "sparse_linear": _linear,
}
SPARSE_CASES = {name: {"make_arguments": make} for name, make in _ARGUMENTS.items()}
SPARSE_CASES["sparse_semi_structured_tile"] |= {
    "module": Sparse,
    "make_inputs": lambda draw, size: {"x": draw.floats(size, 128)},
    "dynamic_axes": {"x": {0: "rows"}},
    "also_calls": tuple(_ARGUMENTS)[1:],
}
