"""The cases of the two ops on a paged cache."""

import torch
from torch import nn

HEADS, KEY_HEADS, PAGE, BUCKETS, MAX_DISTANCE = 4, 2, 4, 16, 20


def _shuffled(draw, count):
    return torch.randperm(count, generator=draw.generator).to(draw.device, torch.int32)


def _attention_arguments(draw, size):
    sequences, width = 2 + size % 3, size // PAGE + 2
    offsets = draw.offsets(sequences, size)
    pages = draw.floats(sequences * width, PAGE, KEY_HEADS, 16 + 24)
    table = _shuffled(draw, sequences * width).view(sequences, width)
    cache = [pages, offsets, table, offsets.diff() + 3]
    terms = [draw.floats(HEADS, BUCKETS), 0.25, True, False, MAX_DISTANCE, -1, -1, None, 0.0]
    return [draw.floats(size, HEADS, 16), *cache, *terms]


def _write_arguments(draw, size):
    k, v = draw.floats(size, KEY_HEADS, 16), draw.floats(size, KEY_HEADS, 24)
    return [draw.floats(size, PAGE, KEY_HEADS, 40), k, v, _shuffled(draw, size * PAGE)[:size]]


class DecodingStep(nn.Module):
    """Each sequence has a page, whose last slot takes its new token."""

    def __init__(self, draw):
        super().__init__()
        self.qkv = draw.weight(32, (HEADS + 2 * KEY_HEADS) * 16, scale=32**-0.5)
        self.table = draw.weight(HEADS, BUCKETS)
        self.parts, self.page = [HEADS, KEY_HEADS, KEY_HEADS], PAGE

    def forward(self, x, past):
        q, k, v = (x @ self.qkv).reshape(-1, sum(self.parts), 16).split(self.parts, 1)
        offsets, pages = torch.arange(x.size(0) + 1, device=x.device), past.clone()
        own = offsets[1:] - 1
        torch.ops.tensorrt_llm.write_pages(pages, k, v, offsets[1:] * self.page - 1)
        return torch.ops.tensorrt_llm.paged_attention(
            q, pages, offsets, own[:, None], torch.full_like(own, self.page), self.table, 0.25, True
        )


def _step_inputs(draw, size):
    return {"x": draw.floats(size, 32), "past": draw.floats(size, PAGE, KEY_HEADS, 32)}


PAGED_CASES = {
    "write_pages": dict(
        make_arguments=_write_arguments,
        module=DecodingStep,
        make_inputs=_step_inputs,
        dynamic_axes={"x": {0: "batch"}, "past": {0: "batch"}},
        also_calls=("paged_attention",),
    ),
    "paged_attention": dict(make_arguments=_attention_arguments),
}
