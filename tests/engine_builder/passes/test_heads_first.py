"""Work that a model does on q, k and v while their heads come before their tokens."""

import re

import pytest
import torch
from support.graphs.pass_checks import assert_agrees, engine_of, notes_of, padded_batch
from support.models.text import export
from support.models.toy_encoder import Toy, hide_future
from torch.nn.functional import layer_norm


class Heads(Toy):
    """Four heads of width 4. `change` gets and gives q, k and v."""

    def __init__(self, change, **hooks):
        super().__init__(**hooks)
        self.change = change

    def operands(self, layer, hidden):
        parts = self.projections[layer](hidden).split(16, -1)
        return self.change(*(p.reshape(*hidden.shape[:2], 4, 4).transpose(1, 2) for p in parts))


def on_q_and_k(function):
    return lambda q, k, v: (function(q), function(k), v)


def on_k_and_v(function):
    return lambda q, k, v: (q, function(k), function(v))


def waves(x, count):
    angles = (torch.arange(x.shape[2])[:, None] * torch.tensor([1.0, 0.25][:count])).to(x.dtype)
    return angles.cos(), angles.sin()


def in_pairs(x):
    (cos, sin), pairs = waves(x, 2), x.reshape(*x.shape[:3], 2, 2)
    a, b = pairs[..., 0], pairs[..., 1]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(3)


def in_part(x):
    (cos, sin), (a, b, rest) = waves(x, 1), x.split([1, 1, 2], -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos, rest], -1)


def regrouped(x):
    return x.reshape(*x.shape[:3], 2, 2).transpose(3, 4).flatten(3)


GAINS = torch.linspace(0.5, 2, 16).view(4, 1, 4)
PACKED = {
    "rotary in pairs": (on_q_and_k(in_pairs), ""),
    "rotary in part": (on_q_and_k(in_part), ""),
    "norm and gain by head": (on_q_and_k(lambda x: layer_norm(x, [4]) * GAINS), ""),
    "regrouped features": (on_q_and_k(regrouped), ""),
    "mean of the heads": (on_k_and_v(lambda x: x - x.mean(1, keepdim=True)), ""),
    "interleaved key heads": (
        on_k_and_v(lambda x: x[:, :2].repeat_interleave(2, 1)),
        ", 2 heads for each key head",
    ),
    "one broadcast key head": (on_k_and_v(lambda x: x[:, :1]), ", 4 heads for each key head"),
    # Head h reads key head h % 2, which is not the op's grouping.
    "tiled key heads": (on_k_and_v(lambda x: x[:, :2].repeat(1, 2, 1, 1)), ""),
    "repeated keys alone": (lambda q, k, v: (q, k[:, :2].repeat_interleave(2, 1), v), ""),
}


@pytest.mark.parametrize("name", PACKED)
def test_token_wise_work_is_packed(name, tmp_path):
    change, group = PACKED[name]
    model = Heads(change)
    with engine_of(export(model, tmp_path / "model.onnx"), tmp_path, "torch") as engine:
        notes = notes_of(engine.config)
        assert f"fused 2 of 2 (no bias, key mask{group})" in notes and "padding: removed" in notes
        assert_agrees(engine, model, padded_batch())


@pytest.mark.parametrize(("batch", "length"), [(1, 4), (4, 4), (2, 2)])
def test_fixed_sizes_that_equal_those_of_the_heads(batch, length, tmp_path):
    model = Heads(lambda q, k, v: (in_pairs(q) * GAINS, in_pairs(k[:, :1]), v[:, :1]))
    inputs = {name: rows[[3, 2, 1, 0][:batch]] for name, rows in padded_batch(length).items()}
    path = export(model, tmp_path / "model.onnx", inputs=inputs, dynamic=False)
    with engine_of(path, tmp_path, "torch") as engine:
        assert "padding: removed" in notes_of(engine.config)
        assert_agrees(engine, model, inputs)


@pytest.mark.parametrize(
    ("function", "op"),
    [(lambda x: x.cumsum(2), "CumSum"), (lambda x: x - x.mean(2, keepdim=True), "ReduceMean")],
)
def test_work_along_the_tokens_is_named(function, op, tmp_path):
    culprit = f"{op} '/{op}_\\d', between attention layers, is not token-wise"
    for hooks, start in (({}, "padding: kept, because"), ({"scores": hide_future}, "output, as")):
        model = Heads(on_q_and_k(function), **hooks)
        with engine_of(export(model, tmp_path / "model.onnx"), tmp_path, "torch") as engine:
            assert re.search(f"{start} {culprit}", notes_of(engine.config))
            assert_agrees(engine, model, padded_batch())
