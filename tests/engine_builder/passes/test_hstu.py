"""Padded HSTU attention between two conversions is fused, and its near misses are not."""

import numpy as np
import pytest
import torch
from support.graphs.pass_checks import notes_of, rewritten
from support.models.jagged import export, ops
from torch.nn.functional import silu

from serrate.engine_builder import build_engine, load_engine

pytestmark = pytest.mark.filterwarnings("ignore")
N, HEADS, WIDTH = 12, 2, 16


def hstu_mask(window=0, context=0, with_targets=True):
    def mask(lengths, targets):
        merged = max(context - 1, 0)
        top = (lengths - merged - targets if with_targets else lengths - merged)[:, None, None]
        ids = (torch.arange(N) - merged).clamp(min=0)
        i, j = ids[None, :, None], ids[None, None, :]
        if with_targets:
            i, j = torch.minimum(i, top), torch.minimum(j, top)
        allowed = (torch.arange(N)[:, None] == torch.arange(N)) | (i > j)
        if window:
            allowed = allowed & (i - j <= window)
        return allowed | ((i == 0) & (j < top)) if context else allowed

    return mask


class Padded(torch.nn.Module):
    def __init__(self, mask, scale=1 / N, fill=0.0, bias=0.0, einsum=True):
        super().__init__()
        self.mask, self.scale, self.fill, self.bias, self.einsum = mask, scale, fill, bias, einsum

    def forward(self, x, lengths, targets):
        offsets = ops.lengths_to_offsets(lengths)
        q, k, v = (
            ops.jagged_to_padded_dense(rows, offsets, N, self.fill)
            .view(-1, N, HEADS, WIDTH)
            .transpose(1, 2)
            for rows in (x, x.flip(1), x.sin())
        )
        scores = torch.einsum("bhid,bhjd->bhij", q, k) if self.einsum else q @ k.transpose(2, 3)
        scores = scores * 0.25 + self.bias if self.bias else scores * 0.25
        mask = self.mask(offsets[1:] - offsets[:-1], targets)[:, None]
        weights = silu(scores) * self.scale * mask
        mixed = torch.einsum("bhij,bhjd->bhid", weights, v) if self.einsum else weights @ v
        return ops.dense_to_jagged(mixed.transpose(1, 2).flatten(2), offsets, x.shape[0])


def drawn(lengths, targets):
    x = np.random.default_rng(lengths).standard_normal((sum(lengths), HEADS * WIDTH), np.float32)
    return {"x": x, "lengths": np.array(lengths), "targets": np.array(targets)}


def exported(model, folder, dynamo=False):
    example, axes = drawn([3, 5, 2], [1, 2, 0]), ["rows", "users", "users"]
    if not dynamo:
        return export(folder, model, example, axes)
    tensors, shapes = tuple(map(torch.from_numpy, example.values())), [{0: axis} for axis in axes]
    torch.onnx.export(model, tensors, path := folder / "m.onnx", dynamic_shapes=shapes)
    return path


FUSED = {
    "causal": (Padded(lambda *_: torch.ones(1, N, N).tril(), scale=0.3, einsum=False), False),
    "context": (Padded(hstu_mask(context=3, with_targets=False)), False),
    "targets": (Padded(hstu_mask(), einsum=False), False),
    "all, default exporter": (Padded(hstu_mask(window=4, context=2)), True),
}


def assert_fused_engine_agrees(name, folder, device):
    model, dynamo = FUSED[name]
    source = exported(model, folder, dynamo)
    path = build_engine(source, backend="torch", max_num_tokens=64, max_batch_size=8)
    with load_engine(path, device=device) as engine:
        config = engine.config
        assert "HSTU attention: fused 1 of 1" in config.notes, config.notes
        assert "jagged_to_padded_dense" not in config.plugins
        assert config.check.batchable and config.rows_are_independent, config.notes
        # Padding cuts the longest sequence, and the engine must as well.
        # The mask also takes more targets than rows and, with no context, fewer than none.
        least = -2 if name == "targets" else 0
        inputs = drawn([12, 0, 17, 1, 9, 4, 5], [3, 0, 2, 1, 9, 7, least])
        x, *counts = map(torch.from_numpy, inputs.values())
        exact, own = model(x.double(), *counts), model(x, *counts)
        # A GPU sums in another order, which the build's check allows for.
        (error,) = config.check.errors.values()
        allowed = 10 * (own - exact).norm() if device == "cpu" else error.allowed * exact.norm()
        for _ in range(4):
            (found,) = engine.run({info.name: inputs[info.name] for info in config.inputs}).values()
            assert (torch.from_numpy(found) - exact).norm() <= allowed


@pytest.mark.parametrize("name", FUSED)
def test_it_is_fused_and_agrees(name, tmp_path):
    assert_fused_engine_agrees(name, tmp_path, "cpu")


@pytest.mark.gpu
def test_it_agrees_on_a_gpu(tmp_path):
    assert_fused_engine_agrees("targets", tmp_path, "cuda")


def differs_once(lengths, targets):
    """At one history, far past the padded length."""
    pair = (torch.arange(N)[:, None] == 7) & (torch.arange(N) == 2)
    return hstu_mask()(lengths, targets) & ~(pair & (lengths - targets == 1000)[:, None, None])


def differs_below_zero(lengths, targets):
    pair = (torch.arange(N)[:, None] == 7) & (torch.arange(N) == 2)
    return hstu_mask()(lengths, targets) | (pair & (lengths - targets == -300)[:, None, None])


def reads_length(lengths, targets):
    return hstu_mask()(lengths, targets) & (torch.arange(N) < lengths[:, None, None] - 1)


DECLINED = {
    "query 7 and key 2, with a history of 1000": Padded(differs_once),
    "query 7 and key 2, with a history of -300": Padded(differs_below_zero),
    "reads a sequence's length other than less its targets": Padded(reads_length),
    "its mask is not hstu_mha's for query 0 and key 0": Padded(
        lambda *_: torch.ones(1, N, N).tril(-1)
    ),
    "it does not pad with zeros": Padded(hstu_mask(), fill=1.0),
    "as with a bias": Padded(hstu_mask(), bias=0.5),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_near_miss_is_left_alone(reason, tmp_path):
    config = rewritten(exported(DECLINED[reason], tmp_path)).config
    assert reason in notes_of(config) and "hstu_mha" not in config.plugins
