"""Short runs, padded up to a bucket. On the CPU a bucket's program runs in place of its graph."""

import numpy as np
import pytest
import torch
from support.graphs.small import padded_batch
from support.models.text import Encoder, export, tiny_model

from serrate.engine_builder import InputError, build_engine, load_engine
from serrate.engine_builder.runtime.cuda_graphs.cache import Captured
from serrate.engine_builder.runtime.runners import packed, short

LIMITS = {"backend": "torch", "max_batch_size": 4, "max_seq_len": 200}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Pooled(Encoder):
    def forward(self, input_ids, attention_mask):
        tokens, kept = super().forward(input_ids, attention_mask), attention_mask[..., None]
        return tokens * kept, (tokens * kept).sum(1) / kept.sum(1)


class LastToken(Encoder):
    def forward(self, input_ids, attention_mask):
        tokens = super().forward(input_ids, attention_mask)
        return (tokens[torch.arange(input_ids.shape[0]), attention_mask.sum(1) - 1],)


class ByPaddedLength(Encoder):
    def forward(self, input_ids, attention_mask):
        return ((super().forward(input_ids, attention_mask) * attention_mask[..., None]).mean(1),)


class Eager:
    """Has a CUDA graph's fixed buffers."""

    def __init__(self, program, rule, device):
        self._rule, self._captured = rule, {}
        for bucket in rule.at_load:
            inputs = rule.inputs(bucket, ())
            outputs = [output.clone() for output in program(*inputs)]
            self._captured[id(bucket)] = Captured(self, program, bucket, inputs, outputs)

    def find(self, sizes):
        self._last = self._captured.get(id(self._rule.bucket(sizes)))
        return self._last

    def replay(self):
        last = self._last
        for fixed, output in zip(last.outputs, last.program(*last.inputs), strict=True):
            fixed.copy_(output)


@pytest.fixture
def counted(monkeypatch):
    """The replays, and the runs that took the path of longer batches."""
    calls = []

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: calls.append(name) or real(*given))

    count(Captured, "replay"), count(packed.PackedRunner, "__call__")
    return calls


def engine_for(model, device, folder, monkeypatch):
    names = ["first", "second"][: 1 + isinstance(model, Pooled)]
    path = build_engine(export(model, folder / "model.onnx", output_names=names), **LIMITS)
    if device == "cpu":
        monkeypatch.setattr(short, "can_capture", lambda *_: True)
        monkeypatch.setattr(short, "GraphCache", Eager)
    return load_engine(path, device)


def assert_right(engine, model, batch):
    found = engine.run({name: torch.from_numpy(a).to(engine.device) for name, a in batch.items()})
    with torch.no_grad():
        expected = model(*map(torch.from_numpy, batch.values()))
    for result, wanted in zip(found.values(), expected, strict=True):
        assert result.shape == wanted.shape
        assert (result.cpu() - wanted).norm() < 2e-5 * wanted.norm()
    return found


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["bert", "mpnet"])
def test_any_short_batch_is_one_replay(kind, device, counted, tmp_path, monkeypatch):
    model = Pooled(tiny_model(kind))
    engine = engine_for(model, device, tmp_path, monkeypatch)
    first = assert_right(engine, model, padded_batch([32]))
    kept = {name: result.clone() for name, result in first.items()}
    # A shorter run follows a longer one in each bucket.
    for lengths in ([30], [5], [1], [128], [65], [200], [129], [60, 9, 33], [40, 2, 7], [3] * 4):
        counted.clear()
        assert_right(engine, model, padded_batch(lengths, seed=len(lengths)))
        assert counted == ["replay"]
    assert all(torch.equal(first[name], kept[name]) for name in kept)
    batch = padded_batch([9])
    with pytest.raises(InputError, match=r"96 at \[0, 0\]"):
        engine.run(batch | {"input_ids": np.full((1, 9), 96)})
    assert_right(engine, model, batch)


@pytest.mark.parametrize("device", DEVICES)
def test_a_model_that_sees_its_padding_is_never_padded(device, counted, tmp_path, monkeypatch):
    model = ByPaddedLength(tiny_model("bert"))
    engine = engine_for(model, device, tmp_path, monkeypatch)
    for length, is_short in ((31, False), (32, True)):
        counted.clear()
        assert_right(engine, model, padded_batch([length]))
        assert ("__call__" not in counted) == is_short


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_that_breaks_the_proofs_condition_is_not_padded(
    device, counted, tmp_path, monkeypatch
):
    model = LastToken(tiny_model("bert"))
    engine = engine_for(model, device, tmp_path, monkeypatch)
    assert engine.config.check.merging_condition is not None
    for lengths, is_short in (([9], True), ([9, 7], False)):
        counted.clear()
        assert_right(engine, model, padded_batch(lengths))
        assert ("__call__" not in counted) == is_short
