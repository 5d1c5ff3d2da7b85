import pytest
import torch
from support.graphs.pass_checks import (
    BACKENDS,
    assert_agrees,
    checked_notes,
    engine_of,
    notes_of,
    padded_batch,
)
from support.models.text import export
from support.models.toy_encoder import Toy, hide_padding, masked_mean, t5_bias
from torch.nn.functional import normalize


def positions(hidden):
    return torch.arange(hidden.shape[1])[None, :, None]


def weighted_mean(model, hidden, mask):
    return (hidden * (mask[..., None] * (positions(hidden) + 1.0))).sum(1)


def spans(model, hidden, mask):
    start, end = model.classifier(hidden).split(1, -1)
    return start.squeeze(-1), end.squeeze(-1)


HEADS = {
    "first token": lambda _, hidden, mask: hidden[:, 0],
    "first token, sliced": lambda _, hidden, mask: hidden[:, :1].flatten(1),
    "classifier": lambda model, hidden, mask: model.classifier(model.mix(hidden[:, 0]).tanh()),
    "normalised mean": lambda model, hidden, mask: normalize(masked_mean(model, hidden, mask)),
    "weighted mean": weighted_mean,
    "maximum": lambda _, hidden, mask: hidden.masked_fill(mask[..., None] == 0, -1e9).amax(1),
    "normalised tokens": lambda _, hidden, mask: normalize(hidden, dim=-1),
    "tags": lambda model, hidden, mask: model.classifier(hidden).log_softmax(-1),
    "one feature": lambda _, hidden, mask: hidden[:, :, 3],
    "label": lambda _, hidden, mask: hidden.argmax(-1),
    "short label": lambda _, hidden, mask: hidden.argmax(-1).to(torch.int16),
    "short flags": lambda _, hidden, mask: (hidden > 0).to(torch.int16),
    "flag": lambda _, hidden, mask: hidden > 0,
    "added positions": lambda _, hidden, mask: hidden + positions(hidden),
}


@pytest.mark.parametrize("head", HEADS)
def test_padding_is_removed_under_a_head(head, tmp_path):
    assert "padding: removed" in checked_notes(Toy(head=HEADS[head]), tmp_path)


@pytest.mark.parametrize(
    "head", [spans, lambda model, h, mask: (h, h[:, 0]), lambda model, h, mask: (h, h)]
)
def test_padding_is_removed_under_two_outputs(head, tmp_path):
    assert "padding: removed" in checked_notes(Toy(head=head), tmp_path, outputs=2)


def shuffle_features(model, hidden, mask):
    batch, length, _ = hidden.shape
    return hidden.reshape(batch, length, 2, 8).transpose(2, 3).reshape(batch, length, 16)


BETWEEN = {
    "comparison": lambda _, hidden, mask: torch.where(hidden > 0, hidden, 0.1 * hidden),
    "masked": lambda _, hidden, mask: hidden * mask[..., None],
    "positions": lambda _, hidden, mask: hidden + (positions(hidden) / 7).sin(),
    "row constant": lambda _, hidden, mask: hidden + (mask.sum(1) / 8)[:, None, None],
    "halves": lambda _, hidden, mask: torch.cat([hidden[..., 8:], hidden[..., :8]], -1),
    "shuffle": shuffle_features,
    "flattened": lambda model, hidden, mask: model.mix(hidden.flatten(0, 1)).view(hidden.shape),
}


@pytest.mark.parametrize("step", BETWEEN)
def test_token_wise_steps_between_layers_are_packed(step, tmp_path):
    assert "padding: removed" in checked_notes(Toy(between=BETWEEN[step]), tmp_path)


def late_leak(model, hidden, mask):
    return (hidden * (mask[..., None] + (positions(hidden) > 20))).sum(1)


def mean_of_ratios(model, hidden, mask):
    # At a removed position this would be 0 / 0, and NaN times the mask is NaN.
    moved = hidden * (positions(hidden) + 1.0)
    return masked_mean(model, moved / moved.norm(dim=-1, keepdim=True), mask)


def last_unmasked(model, hidden, mask):
    return hidden[torch.arange(hidden.shape[0]), (mask.sum(1) - 1).clamp(min=0)]


LEAKS = {
    "mean": (lambda _, hidden, mask: hidden.mean(1), "ReduceMean"),
    "maximum": (lambda _, hidden, mask: hidden.amax(1), "ReduceMax"),
    "last token": (lambda _, hidden, mask: hidden[:, -1], "Gather"),
    "second token": (lambda _, hidden, mask: hidden[:, 1], "Gather"),
    "first two tokens": (lambda _, hidden, mask: hidden[:, :2].sum(1), "Slice"),
    "token by count": (last_unmasked, ""),
    "inverted mask": (lambda _, h, mask: (h * (1 - mask[..., None]) + 1).sum(1), "ReduceSum"),
    "shifted mask": (lambda _, h, mask: (h * mask.roll(1, 1)[..., None]).sum(1), "ReduceSum"),
    "mask that opens late": (late_leak, "ReduceSum"),
    "mean of ratios": (mean_of_ratios, "ReduceSum"),
    "softmax over tokens": (lambda _, hidden, mask: hidden.softmax(1), "Softmax"),
    "running sum": (lambda _, hidden, mask: hidden.cumsum(1), "CumSum"),
}


@pytest.mark.parametrize("head", LEAKS)
def test_padding_that_reaches_an_output_is_kept(head, tmp_path):
    hook, op = LEAKS[head]
    notes = checked_notes(Toy(head=hook), tmp_path)
    assert "fused 2 of 2" in notes
    assert f"padding: kept, because {op}" in notes
    assert "lets padded positions reach an output" in notes


@pytest.mark.parametrize(
    "step",
    [
        lambda model, hidden, mask: model.convolution(hidden.transpose(1, 2)).transpose(1, 2),
        lambda _, hidden, mask: hidden - hidden.mean(1, keepdim=True),
        lambda _, hidden, mask: hidden.flip(1),
    ],
)
def test_mixing_tokens_between_layers_keeps_the_padding(step, tmp_path):
    notes = checked_notes(Toy(between=step), tmp_path)
    assert "fused 2 of 2" in notes
    assert "between attention layers, is not token-wise" in notes


class Convolved(Toy):
    def forward(self, input_ids, attention_mask):
        hidden = self.convolution(self.embedding(input_ids).transpose(1, 2)).transpose(1, 2)
        return self.encode(hidden, attention_mask)


def test_mixing_tokens_before_the_first_layer_runs_before_packing(tmp_path):
    assert "padding: removed" in checked_notes(Convolved(), tmp_path)


class Counted(Toy):
    def forward(self, input_ids, attention_mask):
        mask = torch.arange(input_ids.shape[1])[None] < attention_mask.sum(1, keepdim=True)
        return super().forward(input_ids, mask)


def test_positions_are_not_zeroed_by_a_mask_that_the_model_computes(tmp_path):
    assert "no single input marks the positions" in checked_notes(Counted(), tmp_path)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [5, 150])
def test_masked_positions_are_zero_unless_padding_is_kept(backend, length, tmp_path):
    path, batch = export(Toy(), tmp_path / "model.onnx"), padded_batch(length)
    mask = batch["attention_mask"]
    with engine_of(path, tmp_path, backend) as engine:
        assert not engine.run(batch)["last_hidden_state"][mask == 0].any()
    with engine_of(path, tmp_path, backend, keep_padding=True) as engine:
        assert "--keep-padding was given" in notes_of(engine.config)
        assert_agrees(engine, Toy(), batch, mask.any(1, keepdim=True).expand_as(mask))


def biased(model, scores, mask):
    return hide_padding(model, scores + t5_bias(model, scores), mask)


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 16), (2, 2), (6, 6), (6, 16), (2, 200)])
@pytest.mark.parametrize("head", [None, masked_mean, lambda _, hidden, mask: hidden.mean(1)])
def test_fixed_sizes_that_equal_other_axes(batch, length, head, tmp_path):
    model = Toy(biased, head=head)
    rows = [3, 2, 1, 0, 4, 5][:batch]
    inputs = {name: values[rows] for name, values in padded_batch(length).items()}
    path = export(model, tmp_path / "model.onnx", inputs=inputs, dynamic=False)
    with engine_of(path, tmp_path, "torch") as engine:
        assert "fused 2 of 2" in notes_of(engine.config)
        if length > 1:
            assert ("padding: removed" in notes_of(engine.config)) == (head in (None, masked_mean))
        assert_agrees(engine, model, inputs)
