import pytest
import torch
from support.graphs.pass_checks import (
    BACKENDS,
    assert_agrees,
    checked_notes,
    engine_of,
    notes_of,
    padded_batch,
    rewritten,
)
from support.models.text import example_inputs, export
from support.models.toy_encoder import (
    Toy,
    distances,
    hide,
    hide_future,
    hide_padding,
    masked_mean,
    t5_bias,
)


def keys(mask):
    return mask[:, None, None, :]


def with_bias(bias):
    return lambda model, scores, mask: hide_padding(model, scores + bias(model, scores), mask)


def within(allowed):
    return lambda model, scores, mask: hide(scores, (keys(mask) != 0) & allowed(distances(scores)))


SPELLINGS = {
    "bert": lambda _, scores, mask: scores + (1.0 - keys(mask)) * -10000.0,
    "fill": lambda _, scores, mask: scores.masked_fill(keys(mask) == 0, -torch.inf),
    "where": lambda _, scores, mask: torch.where(keys(mask).bool(), scores, -1e9),
    "subtract": lambda _, scores, mask: scores - (1 - keys(mask)) * 1e9,
    "scaled after": lambda model, scores, mask: 0.5 * hide_padding(model, scores, mask),
    "negated": lambda model, scores, mask: hide_padding(model, 0 - scores, mask),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_key_mask_fuses_however_it_is_spelled(spelling, tmp_path):
    notes = checked_notes(Toy(SPELLINGS[spelling]), tmp_path)
    assert "fused 2 of 2 (no bias, key mask)" in notes
    assert "padding: removed" in notes


@pytest.mark.parametrize(
    ("buckets", "bidirectional", "distance"), [(32, False, 128), (64, True, 256), (320, True, 800)]
)
def test_the_bias_rule_is_learnt(buckets, bidirectional, distance, tmp_path):
    bias = with_bias(lambda model, scores: t5_bias(model, scores, bidirectional, distance))
    notes = checked_notes(Toy(bias, buckets=buckets), tmp_path, lengths=[distance + 9])
    direction = "bidirectional" if bidirectional else "unidirectional"
    assert f"fused 2 of 2 ({direction} bias, {buckets} buckets, max_distance {distance}" in notes


@pytest.mark.parametrize("head", [None, masked_mean, lambda _, hidden, mask: hidden[:, -1]])
def test_a_causal_decoder_with_t5_bias_fuses(head, tmp_path):
    def scores(model, scores, mask):
        return hide_future(model, scores + t5_bias(model, scores, bidirectional=False), mask)

    notes = checked_notes(Toy(scores, head=head), tmp_path)
    assert (
        "fused 2 of 2 (unidirectional bias, 32 buckets, max_distance 128, key mask, causal)"
        in notes
    )


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_no_mask_fuses(causal, tmp_path):
    scores = (lambda _, scores, mask: hide(scores, distances(scores) <= 0)) if causal else None
    notes = checked_notes(Toy(scores), tmp_path)
    assert f"fused 2 of 2 (no bias, no mask{', causal' * causal})" in notes
    assert "the model has no mask" in notes


def test_scores_that_go_straight_to_the_softmax_fuse_at_any_length(tmp_path):
    class Unscaled(Toy):
        def encode(self, hidden, mask):
            q, k, v = self.operands(0, hidden)
            return ((q @ k.transpose(2, 3)).softmax(-1) @ v).transpose(1, 2).flatten(2)

    assert "fused 1 of 1 (no bias, no mask)" in checked_notes(
        Unscaled(), tmp_path, max_seq_len=5000
    )


def first_key_always(model, scores, mask):
    return hide(scores, (keys(mask) != 0) | (torch.arange(scores.shape[-1]) == 0))


def alibi(model, scores):
    return -distances(scores).abs() * torch.tensor([0.5, 0.1])[:, None, None]


def clipped_distance(model, scores):
    return model.table(distances(scores).clamp(-16, 15) + 16).permute(2, 0, 1)


def late_decay(model, scores):
    return -0.5 * (distances(scores).abs() - 300.0).relu()


def stored_mask(model, scores, mask):
    length = scores.shape[-1]
    return hide(scores, (keys(mask) != 0) & model.band[:length, :length])


def cap(scores):
    return 2 * (scores / 2).tanh()


def ramp(scores, first):
    positions = torch.arange(first, first + scores.shape[-1])
    return positions * torch.tensor([0.25, 0.1])[:, None, None]


def ramp_to_zero(model, scores, mask):
    return hide_future(model, scores + ramp(scores, 1 - scores.shape[-1]), mask)


def ramp_by_length(model, scores, mask):
    return hide_future(model, scores + ramp(scores, 0) / scores.shape[-1], mask)


def ramp_twice(model, scores, mask):
    term = ramp(scores, 0)
    return hide_future(model, scores + term + term, mask)


def triangles(model, scores, mask):
    band = torch.ones_like(scores[0, 0]).tril(2).triu(-5)
    return hide(scores, (keys(mask) != 0) & (band != 0))


def weakly_masked_alibi(model, scores, mask):
    return scores + 60 * alibi(model, scores) + (1.0 - keys(mask)) * -10000.0


def assigned_mask(model, scores, mask):
    """A causal mask that is assigned to a slice of itself, as in version 4 of transformers."""
    length = mask.shape[1]
    term = torch.full((length, length), -1e30).triu(1).expand(mask.shape[0], 1, -1, -1).clone()
    term[:, :, :, :length] = term[:, :, :, :length].masked_fill(keys(mask) == 0, -1e30)
    return scores + term


def floored_ramp(model, scores, mask):
    return hide_future(model, (scores - 500 * ramp(scores, 0)).max(torch.tensor(-1e4)), mask)


def mask_read_twice(model, scores, mask):
    return hide_padding(model, scores + (1.0 - keys(mask)) * -10000.0, mask)


VARIANTS = {
    "window": (within(lambda d: d.abs() < 5), "window 4 back and 4 ahead"),
    "lopsided window": (within(lambda d: (d > -300) & (d < 2)), "window 299 back and 1 ahead"),
    "window by its square": (within(lambda d: d * d < 90000), "window 299 back and 299 ahead"),
    "window by a ratio": (within(lambda d: d.abs() / 1000 < 0.3), "window 299 back and 299 ahead"),
    "stored window": (stored_mask, "key mask, window 300 ahead"),
    "filled window": (within(lambda d: d.abs() < torch.full_like(d, 300)), "window 299 back"),
    "window of triangles": (triangles, "window 5 back and 2 ahead"),
    "alibi": (with_bias(alibi), "(ALiBi, key mask)"),
    "alibi as a ramp": (ramp_to_zero, "(ALiBi, key mask, causal)"),
    "soft cap": (lambda m, s, mask: hide_padding(m, cap(s), mask), "softcap 2"),
    "negated soft cap": (lambda m, s, mask: hide_padding(m, -3 * s.tanh(), mask), "softcap 3"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_is_learnt(name, tmp_path):
    scores, description = VARIANTS[name]
    model = Toy(scores)
    model.band = torch.ones(400, 400, dtype=torch.bool).tril(300)
    notes = checked_notes(model, tmp_path, lengths=[340], max_seq_len=400)
    assert "fused 2 of 2" in notes and "padding: removed" in notes
    assert description in notes


MORE = "the mask does more than hide padding, future keys and keys outside a window"
NO_BIAS = "what is added to the scores is neither a bucketed relative bias nor ALiBi"
KEYLESS = "padding on the left, which has no key, may reach an output"
ALONG = "works along the length"


def past_300(measure):
    """Hides some keys only in a band of lengths, where no probe at the longest one looks."""

    def scores(model, scores, mask):
        positions = torch.arange(scores.shape[-1])
        size = measure(positions)
        hidden = (size > 300) & (size < 350) & (positions > 3)
        return hide_padding(model, scores.masked_fill(hidden, -1e9), mask)

    return scores


NEAR_MISSES = {
    "window with a gap": (dict(scores=within(lambda d: (d.abs() < 320) & (d != 300))), MORE),
    "dilated": (dict(scores=within(lambda d: d % 2 == 0)), MORE),
    "global token": (dict(scores=first_key_always), MORE),
    "soft mask": (dict(scores=lambda _, s, mask: s - 3.0 * (1 - keys(mask))), MORE),
    "alibi that levels off": (dict(scores=with_bias(lambda m, s: alibi(m, s).clamp(-99))), NO_BIAS),
    "alibi that outweighs the mask": (dict(scores=weakly_masked_alibi), "mask is too weak"),
    "ramp both ways": (dict(scores=with_bias(lambda _, s: ramp(s, 0))), "ALiBi only if causal"),
    "ramp with a floor": (dict(scores=floored_ramp), NO_BIAS),
    "mask read twice": (dict(scores=mask_read_twice), "reads 'attention_mask' in more than one"),
    "ramp twice": (dict(scores=ramp_twice), NO_BIAS),
    "ramp by length": (dict(scores=ramp_by_length), "computes with the padded length"),
    "length from the last position": (dict(scores=past_300(lambda p: p.max())), ALONG),
    "length from a sum of ones": (dict(scores=past_300(lambda p: (p >= 0).sum())), ALONG),
    "length from flipped positions": (dict(scores=past_300(lambda p: p + p.flip(0))), ALONG),
    "late decay": (dict(scores=with_bias(late_decay)), NO_BIAS),
    "doubled bias": (dict(scores=with_bias(lambda m, s: 2 * t5_bias(m, s))), NO_BIAS),
    "mirrored bias": (dict(scores=with_bias(lambda m, s: t5_bias(m, s).transpose(2, 3))), NO_BIAS),
    "another rule": (dict(scores=with_bias(clipped_distance)), "not indexed by T5's bucket rule"),
    "soft cap after the bias": (
        dict(scores=lambda m, s, mask: hide_padding(m, cap(s + alibi(m, s)), mask)),
        "the soft cap comes after a bias or mask",
    ),
    "scale by length": (
        dict(scores=lambda m, s, mask: hide_padding(m, s * mask.sum().float().log(), mask)),
        "scaled by something that is not one constant",
    ),
    "head mask": (
        dict(weights=lambda _, w, mask: w * torch.tensor([1.0, 0.0])[:, None, None]),
        "the attention weights go to a Mul",
    ),
    "causal mean": (dict(scores=hide_future, head=lambda _, h, mask: h.mean(1)), KEYLESS),
    "causal first token": (dict(scores=hide_future, head=lambda _, h, mask: h[:, 0]), KEYLESS),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name, tmp_path):
    hooks, reason = NEAR_MISSES[name]
    notes = checked_notes(Toy(**hooks), tmp_path, lengths=[340], max_seq_len=400)
    assert "declined 2 of 2" in notes and "warning: the engine is slow" in notes
    assert reason in notes


@pytest.mark.parametrize(
    ("width", "limit", "note"),
    [
        (6000, 8192, "window 5999 back and 5999 ahead"),
        (99_999, 100_000, "window 99998 back and 99998 ahead"),
        (100_000, 100_000, "fused 2 of 2 (no bias, key mask)"),
    ],
)
def test_a_window_of_any_width_is_seen(width, limit, note, tmp_path):
    path = export(Toy(within(lambda d: d.abs() < width)), tmp_path / "model.onnx")
    assert note in notes_of(rewritten(path, max_seq_len=limit).config)


def test_a_mask_that_is_assigned_in_place_fuses_at_any_length(tmp_path):
    notes = checked_notes(Toy(assigned_mask), tmp_path, max_seq_len=32768)
    assert "fused 2 of 2 (no bias, key mask, causal)" in notes and "padding: removed" in notes


def test_a_window_wider_than_the_limit_is_no_window(tmp_path):
    notes = checked_notes(Toy(within(lambda d: d.abs() < 300)), tmp_path, max_seq_len=200)
    assert "fused 2 of 2 (no bias, key mask)" in notes


class Folded(Toy):
    """Its matmuls have the heads folded into the batch."""

    def encode(self, hidden, mask):
        q, k, v = (tensor.flatten(0, 1) for tensor in self.operands(0, hidden))
        batch, length, _ = hidden.shape
        scores = torch.bmm(q, k.transpose(1, 2)).view(batch, -1, length, length)
        weights = hide_padding(self, scores, mask).flatten(0, 1).softmax(-1)
        return torch.bmm(weights, v).view(batch, 2, length, 8).transpose(1, 2).flatten(2)


def test_heads_that_are_folded_into_the_batch_fuse(tmp_path):
    notes = checked_notes(Folded(), tmp_path)
    assert "fused 1 of 1 (no bias, key mask)" in notes and "padding: removed" in notes


class WithWeights(Toy):
    def forward(self, input_ids, attention_mask):
        seen = []
        self.hooks["weights"] = lambda _, weights, mask: seen.append(weights) or weights
        return super().forward(input_ids, attention_mask), seen[-1]


def test_weights_that_are_an_output_stay(tmp_path):
    notes = checked_notes(WithWeights(), tmp_path, outputs=2)
    assert "fused 1 of 2" in notes
    assert "the attention weights are read elsewhere too" in notes
    assert "padding: kept" in notes


class Cross(Toy):
    def forward(self, input_ids, attention_mask, queries):
        _, k, v = self.operands(0, self.embedding(input_ids))
        q, _, _ = self.operands(1, self.embedding(queries))
        return hide_padding(self, q @ k.transpose(2, 3), attention_mask).softmax(-1) @ v


@pytest.mark.parametrize("backend", BACKENDS)
def test_cross_attention_stays(backend, tmp_path):
    axes = {name: {0: "batch", 1: "length"} for name in example_inputs()}
    axes["queries"] = {0: "batch", 1: "count"}
    inputs = example_inputs() | {"queries": torch.ones(2, 9, dtype=torch.int64)}
    path = export(Cross(), tmp_path / "model.onnx", inputs=inputs, dynamic_axes=axes)
    with engine_of(path, tmp_path, backend) as engine:
        assert "queries and keys differ in length" in notes_of(engine.config)
        assert_agrees(engine, Cross(), padded_batch() | {"queries": torch.arange(30).view(6, 5)})


class Segments(Toy):
    def forward(self, input_ids, attention_mask):
        self.hooks["scores"] = lambda _, s, mask: hide(s, keys(mask) == mask[:, None, :, None])
        return super().forward(input_ids, attention_mask)


def test_a_mask_of_segments_stays_and_takes_any_number(tmp_path):
    path = export(Segments(), tmp_path / "model.onnx")
    inputs = padded_batch() | {"attention_mask": 1 + torch.arange(6 * 23).view(6, 23) // 5}
    with engine_of(path, tmp_path, "torch") as engine:
        assert MORE in notes_of(engine.config)
        assert_agrees(engine, Segments(), inputs)


class OwnPadding(Toy):
    def __init__(self, pad, shift=0):
        super().__init__(lambda _, scores, ids: hide(scores, keys(ids) != pad))
        self.shift = shift

    def forward(self, input_ids):
        ids = input_ids - self.shift if self.shift else input_ids
        return self.encode(self.embedding(ids.abs() if self.shift else ids), input_ids)


@pytest.mark.parametrize(("pad", "shift"), [(0, 0), (1, 0), (0, 1)])
def test_ids_can_mark_their_own_padding(pad, shift, tmp_path):
    model, batch = OwnPadding(pad, shift), padded_batch(150, pad)
    mask = batch.pop("attention_mask")
    path = export(model, tmp_path / "model.onnx", inputs=batch)
    with engine_of(path, tmp_path, "torch") as engine:
        assert "padding: removed" in notes_of(engine.config)
        assert (engine.config.padding.input, engine.config.padding.value) == ("input_ids", pad)
        assert_agrees(engine, model, batch, mask)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32])
def test_a_mask_that_is_true_at_padding(dtype, tmp_path):
    model = Toy(lambda _, scores, padding: scores + keys(padding).float() * -1e9)
    batch = padded_batch(150)
    mask = batch["attention_mask"]
    batch["attention_mask"] = (1 - mask).to(dtype)
    path = export(model, tmp_path / "model.onnx", inputs=batch)
    with engine_of(path, tmp_path, "torch") as engine:
        assert "padding: removed" in notes_of(engine.config)
        assert engine.config.padding.value == 1
        assert_agrees(engine, model, batch, mask)
