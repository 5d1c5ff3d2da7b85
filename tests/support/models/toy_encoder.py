"""A small encoder with a hook at each place where models differ from the stock ones."""

import math

import torch
from support.models.text import VOCABULARY
from torch import nn

WIDTH, HEADS = 16, 2


def distances(scores):
    """Key position minus query position."""
    positions = torch.arange(scores.shape[-1])
    return positions[None, :] - positions[:, None]


def hide(scores, allowed):
    return scores + torch.where(allowed, 0.0, -1e30).to(scores.dtype)


def hide_padding(model, scores, mask):
    return hide(scores, mask[:, None, None, :] != 0)


def hide_future(model, scores, mask):
    return hide(scores, (mask[:, None, None, :] != 0) & (distances(scores) <= 0))


def t5_bias(model, scores, bidirectional=True, max_distance=128):
    from transformers.models.t5.modeling_t5 import T5Attention

    rule = (bidirectional, len(model.table.weight), max_distance)
    buckets = T5Attention._relative_position_bucket(distances(scores), *rule)
    return model.table(buckets).permute(2, 0, 1)[None]


def masked_mean(model, hidden, mask):
    weights = mask[..., None].expand(hidden.size()).to(hidden.dtype)
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


class Toy(nn.Module):
    """Each hook takes the model, a tensor and the mask."""

    def __init__(self, scores=hide_padding, weights=None, between=None, head=None, buckets=32):
        super().__init__()
        hooks = dict(scores=scores, weights=weights, between=between, head=head)
        self.hooks = {name: hook for name, hook in hooks.items() if hook}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.embedding = nn.Embedding(VOCABULARY, WIDTH)
            self.table = nn.Embedding(buckets, HEADS)
            self.projections = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
            self.mix = nn.Linear(WIDTH, WIDTH)
            self.convolution = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
            self.classifier = nn.Linear(WIDTH, 2)
        self.eval()

    def hook(self, name, tensor, mask):
        return self.hooks[name](self, tensor, mask) if name in self.hooks else tensor

    def operands(self, layer, hidden):
        batch, length, _ = hidden.shape
        parts = self.projections[layer](hidden).split(WIDTH, -1)
        return [part.reshape(batch, length, HEADS, -1).transpose(1, 2) for part in parts]

    def encode(self, hidden, mask):
        for layer in range(2):
            q, k, v = self.operands(layer, hidden)
            scores = q @ k.transpose(2, 3) / math.sqrt(WIDTH // HEADS)
            weights = self.hook("weights", self.hook("scores", scores, mask).softmax(-1), mask)
            mixed = (weights @ v).transpose(1, 2).flatten(2)
            hidden = nn.functional.layer_norm(hidden + 4 * self.mix(mixed), [WIDTH])
            if layer == 0:
                hidden = self.hook("between", hidden, mask)
        return self.hook("head", hidden, mask)

    def forward(self, input_ids, attention_mask):
        return self.encode(self.embedding(input_ids), attention_mask)
