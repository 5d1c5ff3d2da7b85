"""What a promise of right padding unlocks, and that a run holds its caller to it."""

import pytest
import torch
from support.graphs.pass_checks import assert_agrees, engine_of, notes_of, padded_batch, rewritten
from support.models.text import export
from support.models.toy_encoder import Toy, distances, hide, hide_future

from serrate.engine_builder import BuildError, InputError, build_engine, load_engine
from serrate.engine_builder.cli import main


def near(model, scores, mask):
    return hide(scores, (mask[:, None, None, :] != 0) & (distances(scores).abs() <= 2))


def first(model, hidden, mask):
    return hidden[:, 0]


def picked(place):
    return lambda _, hidden, mask: hidden[torch.arange(hidden.shape[0]), place(mask)]


def gathered(model, hidden, mask):
    return hidden.gather(1, (mask.sum(1) - 1)[:, None, None].expand(-1, 1, 16))[:, 0]


def right_padded_batch():
    batch = padded_batch()
    batch["attention_mask"] = (torch.arange(23) < torch.tensor([23, 12, 1, 5, 22, 2])[:, None]) * 1
    return batch


UNLOCKED = {
    "causal, last by count": (hide_future, picked(lambda mask: mask.sum(1) - 1), False),
    "causal, last by count, dynamo": (hide_future, picked(lambda mask: mask.sum(1) - 1), True),
    "causal, last gathered": (hide_future, gathered, False),
    "window, first": (near, first, False),
}


@pytest.mark.parametrize("name", UNLOCKED)
def test_right_padding_unlocks_fusion_and_packing(name, tmp_path):
    scores, head, dynamo = UNLOCKED[name]
    model = Toy(scores, head=head)
    path = export(model, tmp_path / "model.onnx", dynamo)
    notes = notes_of(rewritten(path).config)
    assert "declined 2 of 2" in notes and "--padding-side right allows it" in notes
    with engine_of(path, tmp_path, "torch", padding_side="right") as engine:
        notes = notes_of(engine.config)
        assert "fused 2 of 2" in notes and "padding: removed" in notes
        assert_agrees(engine, model, right_padded_batch())
        with pytest.raises(InputError, match=r"\[2, 0\] in 'attention_mask'.* pad on the right"):
            engine.run(padded_batch())


def test_the_highest_kept_position_needs_no_promise(tmp_path):
    model = Toy(hide_future, head=picked(lambda m: (torch.arange(m.shape[1]) * m).argmax(-1)))
    with engine_of(export(model, tmp_path / "model.onnx"), tmp_path, "torch") as engine:
        assert "padding: removed" in notes_of(engine.config)
        assert_agrees(engine, model, padded_batch())


PAST_THE_END = {
    "one past the last": picked(lambda mask: mask.sum(1) % mask.shape[1]),
    "the count of another row": picked(lambda mask: (mask.sum(1) - 1).flip(0)),
    "mean": lambda _, hidden, mask: hidden.mean(1),
}


@pytest.mark.parametrize("head", PAST_THE_END)
def test_padding_on_the_right_that_is_read_stays(head, tmp_path):
    for scores, note in ((hide_future, "padding: kept"), (near, "declined 2 of 2")):
        model = Toy(scores, head=PAST_THE_END[head])
        path = export(model, tmp_path / "model.onnx")
        with engine_of(path, tmp_path, "torch", padding_side="right") as engine:
            notes = notes_of(engine.config)
            assert note in notes and "lets padded positions reach an output" in notes
            assert "allows it" not in notes
            assert_agrees(engine, model, right_padded_batch())


def test_keep_padding_gives_a_window_its_own_values_at_padding(tmp_path):
    model, batch = Toy(near), right_padded_batch()
    path = export(model, tmp_path / "model.onnx")
    with engine_of(path, tmp_path, "torch", keep_padding=True) as engine:
        assert "as --keep-padding asks for it" in notes_of(engine.config)
        assert_agrees(engine, model, batch, torch.ones_like(batch["attention_mask"]))


def test_the_flag_builds_a_checked_engine_that_merges(tmp_path, capsys):
    path = export(Toy(near, head=first), tmp_path / "model.onnx")
    assert main([str(path), "--padding-side", "right", "--max-seq-len", "40", "--quiet"]) == 0
    report = capsys.readouterr().out
    assert "mask: 'attention_mask' must be padded on the right" in report
    assert "; batchable" in report and "merging:" not in report


class SASRec(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.items = torch.nn.Embedding(100, 16)
        self.encoder = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)

    def forward(self, ids):
        padding, future = ids == 0, torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)
        hidden = self.encoder(self.items(ids), future, padding, is_causal=True)
        return hidden[torch.arange(ids.shape[0]), (~padding).sum(1) - 1]


def test_token_ids_that_mark_their_own_padding_can_make_the_promise(tmp_path):
    model, path = SASRec().eval(), tmp_path / "model.onnx"
    example = (torch.tensor([[5, 6, 7], [3, 4, 0]]),)
    torch.onnx.export(model, example, path, dynamic_shapes=[{0: "batch", 1: "length"}])
    assert "--padding-side right allows it" in notes_of(rewritten(path).config)
    built = build_engine(path, backend="torch", padding_side="right", max_seq_len=32)
    with load_engine(built) as engine:
        assert "fused 1 of 1" in notes_of(engine.config) and engine.config.check.batchable
        ids = torch.tensor([[9, 8, 7, 6, 5], [2, 0, 0, 0, 0], [4, 4, 3, 0, 0]])
        (found,) = engine.run({"ids": ids}).values()
        torch.testing.assert_close(found.cpu(), model(ids).detach())
        with pytest.raises(InputError, match=r"0 at \[1, 0\] in 'ids'.* pad on the right"):
            engine.run({"ids": ids.flip(1)})


def test_the_promise_needs_a_mask(tmp_path):
    class Unmasked(Toy):
        def forward(self, input_ids):
            return super().forward(input_ids, None)

    ids = {"input_ids": padded_batch()["input_ids"]}
    path = export(Unmasked(None), tmp_path / "model.onnx", inputs=ids)
    with pytest.raises(BuildError, match="--padding-side right needs an input that is 1 at tokens"):
        rewritten(path, padding_side="right")


def test_the_promise_says_nothing_of_a_second_mask(tmp_path):
    class Two(Toy):
        def forward(self, input_ids, attention_mask, decoder_mask):
            self.hooks["scores"] = near
            encoded = super().forward(input_ids, attention_mask)
            self.hooks["scores"] = hide_future
            return self.encode(encoded, decoder_mask).mean(1)

    inputs = padded_batch() | {"decoder_mask": padded_batch()["attention_mask"]}
    path = export(Two(), tmp_path / "model.onnx", inputs=inputs)
    assert "fused" not in notes_of(rewritten(path, padding_side="right").config)
