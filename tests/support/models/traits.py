"""Small models made of traits. Many traits show only at sizes past those of a build's check.

A model is a family, and a choice from each of its tables.
"""

import math
import warnings
from typing import ClassVar

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import nn

import serrate.plugins  # noqa: F401
from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.analysis.merging.proof import prove_merging
from serrate.engine_builder.batching.merge import Merger
from serrate.engine_builder.format.folder import GRAPH
from serrate.engine_builder.graph.files import read_graph

ops = torch.ops.tensorrt_llm
WIDTH, HEADS, ITEMS, LONGEST, MOST_SEQUENCES = 8, 2, 30, 900, 24
# Long sums in fp32, added in another order.
FP32_ERROR = 2e-4


def traced_size(x, axis):
    return torch._shape_as_tensor(x)[axis].float()


def positions(x, axis=1):
    return torch.arange(x.shape[axis])


def along_length(layer, x):
    return layer(x.transpose(1, 2)).transpose(1, 2)


def rotary(x, scale):
    angles = (positions(x, 2).float() * scale)[:, None] @ torch.tensor([[1.0, 0.03]])
    angles = torch.cat([angles, angles], -1)
    return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()


def hide(scores, hidden):
    # A query keeps itself, so that no row of scores is all masked.
    p = positions(scores, 2)
    return scores.masked_fill(hidden & (p[:, None] != p), -1e9)


def t5_bias(s, p):
    from transformers.models.t5.modeling_t5 import T5Attention

    buckets = T5Attention._relative_position_bucket(p - p[:, None], True, 32, 128)
    return s.bias(buckets).permute(2, 0, 1)


def by_rows(h, places):
    return h[torch.arange(h.shape[0]), places]


# (module, [batch, length, width], [batch, length, 1] mask)
EMBEDDINGS = {
    "plain": lambda s, x, m: x,
    "positions": lambda s, x, m: x + s.places(positions(x)),
    "counted positions": lambda s, x, m: x + s.places(m[..., 0].long().cumsum(1)),
    "positions from the end": lambda s, x, m: x + s.places(x.shape[1] - 1 - positions(x)),
    "masked convolution": lambda s, x, m: along_length(s.conv, x * m),
    "wide convolution": lambda s, x, m: along_length(s.conv, x),
    "length past 300": lambda s, x, m: x * (traced_size(x, 1) / 300).clamp(min=1),
    "parity": lambda s, x, m: x * (1 + (traced_size(x, 1) > 300) * (traced_size(x, 1) % 2)),
    "batch past 7": lambda s, x, m: x * (traced_size(x, 0) / 7).clamp(min=1),
    "rows past 6": lambda s, x, m: x * (1 + (positions(x, 0) > 6))[:, None, None],
    "tokens past 500": lambda s, x, m: x * (m.sum() / 500).clamp(min=1),
    "reversed": lambda s, x, m: x + x.flip(1) * (positions(x) > 280)[:, None],
    "length first": lambda s, x, m: (
        s.mix(x.transpose(0, 1).flatten(0, 1)).view(x.shape[1], x.shape[0], WIDTH).transpose(0, 1)
    ),
}
# [batch, heads, length, head size]
QUERIES = {
    "plain": lambda x: x,
    "rotary": lambda x: rotary(x, 1),
    "scaled rotary": lambda x: rotary(x, 0.5),
    "log length": lambda x: x * (traced_size(x, 2).log() / math.log(320)).clamp(min=1),
}
# (module, scores, positions)
SCORES = {
    "plain": lambda s, x, p: x,
    "bias": lambda s, x, p: x + t5_bias(s, p),
    "causal": lambda s, x, p: x.masked_fill(p > p[:, None], -1e9),
    "triangle": lambda s, x, p: x + torch.full((p.shape[0], p.shape[0]), -1e9).triu(1),
    "window": lambda s, x, p: hide(x, (p - p[:, None]).abs() > 400),
    "summed window": lambda s, x, p: x.masked_fill(p + 150 < p[:, None] - 150 - 150, -1e9),
    "squared window": lambda s, x, p: hide(x, (p - p[:, None]) ** 2 > 150_000),
    "band": lambda s, x, p: x + torch.full((p.shape[0], p.shape[0]), -1e9).triu(350),
    "one distance": lambda s, x, p: x.masked_fill(p - p[:, None] == 431, -1e9),
    "blocks": lambda s, x, p: hide(x, p // 384 != p[:, None] // 384),
    "one query": lambda s, x, p: x.masked_fill((p[:, None] == 377) & (p > 4), -1e9),
    "late keys": lambda s, x, p: x - 2.0 * (p > 333),
    "one key": lambda s, x, p: x + 4.0 * (p == 333),
    "far slope": lambda s, x, p: x - 0.02 * ((p - p[:, None]).abs() - 300).clamp(min=0),
    "half the length": lambda s, x, p: hide(x, p[:, None] - p > 280 + p.shape[0] // 4),
    "late rows": lambda s, x, p: hide(x, (positions(x, 0) > 6)[:, None, None, None] & (p > 2)),
}
# (scores, [batch, 1, 1, length] mask)
MASKS = {
    "added": lambda x, m: x + (1 - m) * -1e9,
    "filled": lambda x, m: x.masked_fill(m == 0, -1e9),
    "first 350": lambda x, m: x.masked_fill((m == 0) | (m.cumsum(-1) > 350), -1e9),
}
# (module, [batch, length, width], [batch, length, 1] mask)
POOLINGS = {
    "tokens": lambda s, h, m: h * m,
    "tokens first": lambda s, h, m: (h * m).transpose(0, 1),
    "mean": lambda s, h, m: (h * m).sum(1) / m.sum(1).clamp(min=1),
    "mean transposed": lambda s, h, m: ((h * m).sum(1) / m.sum(1)).T,
    "mean with padding": lambda s, h, m: (h * m).mean(1),
    "matmul": lambda s, h, m: (m.transpose(1, 2) @ h)[:, 0],
    "first": lambda s, h, m: h[:, 0],
    "last position": lambda s, h, m: h[:, -1] * m[:, -1],
    "last token": lambda s, h, m: by_rows(h, m[..., 0].long().sum(1) - 1),
    "last by argmax": lambda s, h, m: by_rows(h, (m[..., 0].long() * positions(h)).argmax(1)),
    "maximum": lambda s, h, m: h.masked_fill(m == 0, -1e4).amax(1),
    "maximum with zeros": lambda s, h, m: (h * m - 9 * m).amax(1),
    "attention": lambda s, h, m: ((h[..., :1] + (1 - m) * -1e9).softmax(1) * h).sum(1),
    "last 300": lambda s, h, m: (h * m)[:, -300:].sum(1),
    "first 300": lambda s, h, m: (h * m)[:, :300].sum(1),
    "halved": lambda s, h, m: along_length(lambda x: F.max_pool1d(x, 3, 2, 1), h * m - 9 * m),
    "running": lambda s, h, m: (h * m).cumsum(1) * m,
    "clipped by the batch": lambda s, h, m: (
        (y := (h * m).sum(1)) / (y.abs().max() / 200).clamp(min=1)
    ),
}


class Encoder(nn.Module):
    tables = (EMBEDDINGS, QUERIES, SCORES, MASKS, POOLINGS)
    axes: ClassVar = {"ids": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "length"}}

    def __init__(self, *traits):
        super().__init__()
        self.traits = [table[name] for table, name in zip(self.tables, traits, strict=True)]
        self.items, self.places = nn.Embedding(ITEMS, WIDTH), nn.Embedding(LONGEST + 1, WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.bias = nn.Embedding(32, HEADS)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=40, dilation=40)
        self.qkv.weight.data *= 2

    def forward(self, ids, mask):
        embed, turn, adjust, masked, pool = self.traits
        (batch, length), m = ids.shape, mask.float()
        x = embed(self, self.items(ids), m[..., None])
        q, k, v = self.qkv(x).view(batch, length, 3, HEADS, -1).permute(2, 0, 3, 1, 4).unbind(0)
        scores = adjust(self, turn(q) @ turn(k).transpose(-1, -2) / 2, positions(ids))
        mixed = masked(scores, m[:, None, None]).softmax(-1) @ v
        h = x + self.mix(mixed.transpose(1, 2).reshape(batch, length, WIDTH))
        return pool(self, h, m[..., None])

    @staticmethod
    def request(random, sequences, length):
        lengths = random.integers(1, length + 1, sequences)
        lengths[0] = length
        mask = np.arange(length) < lengths[:, None]
        mask[1::2, 2::5] = False
        return {"ids": random.integers(ITEMS, size=mask.shape), "mask": mask.astype(np.int64)}


def bag(s, x, n, o):
    return ops.jagged_to_padded_dense(x, o, LONGEST).sum(1)


def per_row(values, x, o):
    """A value for each sequence, given to each of its rows."""
    return ops.dense_to_jagged(values[:, None, None].expand(-1, LONGEST, 1), o, x.shape[0])


def members(x, o):
    rows = positions(x, 0)
    return ((rows >= o[:-1, None]) & (rows < o[1:, None])).float()


def attended(x, o):
    heads = x.view(-1, HEADS, WIDTH // HEADS)
    return ops.jagged_attention(heads, heads, heads, o).flatten(1)


OFFSETS = {
    "the op": ops.lengths_to_offsets,
    "a running total": lambda n: F.pad(n.cumsum(0), (1, 0)),
    "from a difference": lambda n: ops.lengths_to_offsets(
        (o := ops.lengths_to_offsets(n))[1:] - o[:-1]
    ),
}
# (module, [rows, width], lengths, offsets)
ROWS = {
    "plain": lambda s, x, n, o: s.mix(x),
    "own length": lambda s, x, n, o: x * per_row(n.float(), x, o).log1p(),
    "own position": lambda s, x, n, o: (
        x * (positions(x, 0)[:, None] - per_row(o[:-1].float(), x, o)).cos()
    ),
    "late rows": lambda s, x, n, o: x * (1 + (positions(x, 0) > 600))[:, None],
    "rows past 600": lambda s, x, n, o: x * (traced_size(x, 0) / 600).clamp(min=1),
    "late sequences": lambda s, x, n, o: x * per_row(1.0 + (positions(n, 0) > 6), x, o),
    "far rows": lambda s, x, n, o: x + F.pad(x, (0, 0, 500, 0))[:-500],
}
SEQUENCES = {
    "rows": lambda s, x, n, o: x,
    "sum": bag,
    "transposed": lambda s, x, n, o: bag(s, x, n, o).T,
    "mean": lambda s, x, n, o: bag(s, x, n, o) / n[:, None].clamp(min=1),
    "by comparison": lambda s, x, n, o: members(x, o) @ x,
    "rows so far": lambda s, x, n, o: (positions(x, 0) < o[1:, None] - 500).float() @ x,
    "by the longest": lambda s, x, n, o: bag(s, x, n, o) / n.max().clamp(min=300),
    "by the total": lambda s, x, n, o: bag(s, x, n, o) / o[-1].clamp(min=600),
    "by its start": lambda s, x, n, o: bag(s, x, n, o) * (1 + (o[:-1, None] > 600)),
    "last row": lambda s, x, n, o: x[o[1:] - 1],
}


class Recommender(nn.Module):
    tables = (OFFSETS, ROWS, SEQUENCES)
    axes: ClassVar = {"ids": {0: "rows"}, "lengths": {0: "users"}}

    def __init__(self, *traits):
        super().__init__()
        self.traits = [table[name] for table, name in zip(self.tables, traits, strict=True)]
        self.items, self.mix = nn.Embedding(ITEMS, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, ids, lengths):
        to_offsets, on_rows, on_sequences = self.traits
        given = lengths, to_offsets(lengths)
        return on_sequences(
            self, on_rows(self, attended(self.items(ids), given[1]), *given), *given
        )

    @staticmethod
    def request(random, sequences, length):
        lengths = random.integers(0, length // sequences + 2, sequences)
        lengths[-1] += 1
        return {"ids": random.integers(ITEMS, size=lengths.sum()), "lengths": lengths}


def folded(x, order):
    """Two axes become one and are parted again, in either order."""
    first, second = (x.shape[axis] for axis in order)
    return x.flatten(0, 1).tanh().reshape(first, second, -1)


def written(x):
    x = x.clone()
    x[:, 0] = 2 * x[:, -1]
    return x


# On three axes, any of which may hold the requests by now.
STEPS = {
    "nothing": lambda x: x,
    "turn": lambda x: x.permute(1, 2, 0),
    "swap": lambda x: x.transpose(0, 1),
    "fold": lambda x: folded(x, (0, 1)),
    "fold and swap": lambda x: folded(x, (1, 0)),
    "softmax": lambda x: x.softmax(1),
    "norm": lambda x: F.normalize(x, dim=2),
    "centre": lambda x: x - x.mean(1, keepdim=True),
    "running": lambda x: x.cumsum(1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(1, 1),
    "shift": lambda x: F.pad(x, (1, -1)),
    "first": lambda x: x + x[:, :1],
    "sort": lambda x: x.sort(1)[0],
    "gram": lambda x: (x @ x.transpose(-1, -2)).tanh() @ x,
    "einsum": lambda x: x * torch.einsum("abc,abd->ab", x, x)[..., None].tanh(),
    "triangle": lambda x: x.tril(),
    "pool": lambda x: F.avg_pool1d(x, 3, 1, 1),
    "pick": lambda x: x.gather(1, x.argmax(1, keepdim=True)) + x,
    "ramp": lambda x: x * (1 + positions(x, 1))[:, None],
    "size": lambda x: x / traced_size(x, 1),
    "twice": lambda x: torch.cat([x, -x], 1).relu().chunk(2, 1)[1],
    "repeat": lambda x: x.repeat(1, 2, 1),
    "write": written,
    "fill": lambda x: x + torch.ones(1, 1, 1).repeat(1, x.shape[1], 1),
}


class Chain(nn.Module):
    tables = (STEPS,) * 4
    axes: ClassVar = {"x": {0: "batch"}}

    def __init__(self, *traits):
        super().__init__()
        self.traits = [STEPS[name] for name in traits]

    def forward(self, x):
        for step in self.traits:
            x = step(x)
        return x

    @staticmethod
    def request(random, sequences, length):
        return {"x": random.standard_normal((sequences, 4, 6), np.float32)}


def exported(family, traits, folder):
    """That model's ONNX file, the options that give it room, and a function for its answers."""
    torch.manual_seed(0)
    module = family(*traits).eval().requires_grad_(False)
    example = family.request(np.random.default_rng(0), 3, 9)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            module,
            tuple(map(torch.from_numpy, example.values())),
            folder / "model.onnx",
            input_names=list(example),
            output_names=["y"],
            dynamic_axes=family.axes,
            opset_version=17,
            dynamo=False,
        )
    path, options = folder / "model.onnx", {"max_batch_size": MOST_SEQUENCES}
    if family is Recommender:
        # ONNX Runtime does not know the ops.
        options |= {"max_num_tokens": 2048, "jagged": "lengths:ids"}
        return (
            path,
            options,
            lambda request: module(*map(torch.from_numpy, request.values())).numpy(),
        )
    session = onnxruntime.InferenceSession(path)
    options |= {"max_seq_len": LONGEST} if family is Encoder else {}
    return path, options, lambda request: session.run(None, request)[0]


def with_trait(family, trait):
    """That family's plainest model with this one trait."""
    return [trait if trait in table else next(iter(table)) for table in family.tables]


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-3)


def assert_right(family, traits, folder, backend="onnxruntime", random=None):
    """Returns the engine's config."""
    random = random or np.random.default_rng(0)
    model, options, source = exported(family, traits, folder)
    with load_engine(build_engine(model, backend=backend, **options), "cpu") as engine:
        config = engine.config
        # What the proof alone allows, so that the check's trial cannot cover for it.
        proof = prove_merging(read_graph(engine.path / GRAPH), config)
        longest, short = (
            int(random.integers(LONGEST // 2, LONGEST + 1)),
            int(random.integers(1, 40)),
        )
        sizes = [(2, longest), (1, 21), (9, short), (1, int(random.integers(301, longest)))]
        requests = [family.request(random, *each) for each in sizes]
        for request in requests:
            assert error(engine.run(request)["y"], source(request)) <= FP32_ERROR
        if family is Encoder and proof.merging != "any_length":
            requests = [family.request(random, count, 320) for count in (2, 1, 9, 1)]
        if proof.merging != "never":
            merger = Merger(config, pad=proof.merging == "any_length")
            together = engine.run(merger.merge(requests))
            shares = merger.split(together, [*map(engine.validate, requests)])
            for share, request in zip(shares, requests, strict=True):
                assert error(share["y"], source(request)) <= FP32_ERROR
    assert config.check.batchable == (proof.merging != "never")
    assert config.check.batchable or any(n.startswith("merging: off") for n in config.notes)
    return config
