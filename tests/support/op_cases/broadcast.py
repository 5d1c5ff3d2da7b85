"""The entries of the broadcast ops in `registry.CASES`, as the fields of a `Case`."""

import torch
from torch import nn

FUNCTIONAL = tuple(f"broadcast_{name}" for name in ("add", "sub", "mul", "div"))
IN_PLACE = tuple(f"{name}_" for name in FUNCTIONAL)


def _arguments(draw, size):
    return [draw.floats(size, 5, 8), draw.floats(5, 1).abs() + 1]


def _inputs(draw, size):
    return {"x": draw.floats(size, 5, 8), "y": draw.floats(size, 1, 8)}


class Functional(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.scale, self.shift = draw.weight(5, 1), draw.weight(8)

    def forward(self, x, y):
        scaled = torch.ops.tensorrt_llm.broadcast_mul(self.scale, y)
        x = torch.ops.tensorrt_llm.broadcast_add(x, scaled)
        x = torch.ops.tensorrt_llm.broadcast_div(x, y * y + 1)
        return torch.ops.tensorrt_llm.broadcast_sub(self.shift, x)


class InPlace(Functional):
    def forward(self, x, y):
        x = x * 2
        torch.ops.tensorrt_llm.broadcast_mul_(x, self.scale)
        torch.ops.tensorrt_llm.broadcast_add_(x, y)
        torch.ops.tensorrt_llm.broadcast_div_(x, y * y + 1)
        torch.ops.tensorrt_llm.broadcast_sub_(x, self.shift)
        return x


_AXES = {"x": {0: "rows"}, "y": {0: "rows"}}
BROADCAST_CASES = {name: (_arguments,) for name in (*FUNCTIONAL, *IN_PLACE)} | {
    "broadcast_add": (_arguments, Functional, _inputs, _AXES, FUNCTIONAL[1:]),
    "broadcast_add_": (_arguments, InPlace, _inputs, _AXES, IN_PLACE[1:]),
}
