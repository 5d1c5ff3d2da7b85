"""What the proof of merging allows, what it names, and what the planner then does."""

import json

import numpy as np
import onnxruntime
import pytest
from support.graphs.small import write_model
from support.models.traits import Chain, Encoder, Recommender, assert_right, exported, with_trait

from serrate.engine_builder import InputError, build_engine, load_engine
from serrate.engine_builder.batching.plan import Planner
from serrate.engine_builder.inspection.summary import summary_of


def merging_note(config):
    return next((note for note in config.notes if note.startswith("merging: ")), "")


@pytest.mark.parametrize(
    "trait",
    [
        "counted positions",
        "masked convolution",
        "length first",
        "scaled rotary",
        "triangle",
        "tokens first",
        "mean transposed",
        "matmul",
        "first",
        "last token",
        "last by argmax",
        "maximum",
        "attention",
        "running",
    ],
)
def test_requests_of_any_length_merge(trait, tmp_path):
    config = assert_right(Encoder, with_trait(Encoder, trait), tmp_path)
    assert config.check.batchable_across_lengths and not merging_note(config)


@pytest.mark.parametrize(
    ("trait", "reason"),
    [
        ("positions from the end", "computes with the padded length"),
        ("parity", "computes with the padded length"),
        ("log length", "computes with the padded length"),
        ("wide convolution", "Conv '/conv/Conv' works along the length"),
        ("mean with padding", "ReduceMean '/ReduceMean' works along the length"),
        ("maximum with zeros", "ReduceMax '/ReduceMax' works along the length"),
        ("last 300", "padding does more than lengthen"),
        ("halved", "padding does more than lengthen"),
    ],
)
def test_padding_that_may_reach_an_output_keeps_lengths_apart(trait, reason, tmp_path):
    config = assert_right(Encoder, with_trait(Encoder, trait), tmp_path)
    assert config.check.batchable and not config.check.batchable_across_lengths
    assert merging_note(config).startswith("merging: only at equal") and reason in merging_note(
        config
    )


@pytest.mark.parametrize(
    "trait", ["a running total", "from a difference", "own length", "transposed", "by comparison"]
)
def test_jagged_requests_merge(trait, tmp_path):
    assert assert_right(Recommender, with_trait(Recommender, trait), tmp_path).check.batchable


@pytest.mark.parametrize(
    ("family", "trait", "reason"),
    [
        (Encoder, "batch past 7", "computes with the batch's size"),
        (Encoder, "rows past 6", "computes with a place in the batch"),
        (Encoder, "late rows", "computes with a place in the batch"),
        (Encoder, "tokens past 500", "makes one value from all the requests"),
        (Recommender, "by the longest", "ReduceMax '/ReduceMax' makes one value"),
        (Recommender, "by the total", "makes one value from all the requests"),
        (Recommender, "by its start", "computes with a place in the batch"),
        (Recommender, "rows so far", "works along the axis of the requests"),
    ],
)
def test_requests_that_mix_past_a_threshold_are_neither_merged_nor_cut(
    family, trait, reason, tmp_path
):
    config = assert_right(family, with_trait(family, trait), tmp_path)
    assert not config.check.batchable and not config.check.cuttable
    assert reason in merging_note(config)


@pytest.mark.parametrize("step", ["fold and swap", "roll", "shift", "gram", "sort", "triangle"])
def test_an_axis_is_followed_to_where_it_has_moved(step, tmp_path):
    steps = ("turn", "turn", step, "nothing") if step != "shift" else ("turn", step, "swap", "fold")
    assert merging_note(assert_right(Chain, steps, tmp_path)).startswith("merging: off")


@pytest.mark.parametrize("trait", ["summed window", "squared window", "band"])
def test_a_wide_window_is_fused_as_one(trait, tmp_path):
    config = assert_right(Encoder, with_trait(Encoder, trait), tmp_path)
    assert config.plugins and "window" in config.notes[0]


@pytest.mark.parametrize(
    "trait",
    [
        "one distance",
        "one query",
        "one key",
        "first 350",
    ],
)
def test_a_mask_that_changes_far_along_is_not_fused(trait, tmp_path):
    assert not assert_right(Encoder, with_trait(Encoder, trait), tmp_path).plugins


def ones(rows):
    return {"x": np.ones((rows, 2), np.float32)}


def planned(config, inputs, **options):
    return list(Planner(config, **options).plan(inputs).pieces)


# The halves are joined along the batch and parted again, for which there is no rule.
UNPROVED = """g (float[n, 2] x) => (float[n, 2] y) <int64[1] zero = {0}> {
    minus = Neg(x)  both = Concat<axis = 0>(x, minus)  cut = Relu(both)
    count = Shape<end = 1>(x)  y = Slice(cut, zero, count)
}"""
CLIPPED = """g (float[n, 2] x) => (float[n, 2] y) <float limit = {30}> {
    peak = ReduceMax(x)  scale = Max(peak, limit)  y = Div(x, scale)
}"""


def test_what_is_only_unproved_is_still_cut(tmp_path):
    config = load_engine(build_engine(write_model(tmp_path, UNPROVED), max_batch_size=4)).config
    assert not config.check.batchable and "Concat" in merging_note(config)
    pieces = planned(config, ones(10))
    assert [(len(piece.inputs["x"]), piece.key) for piece in pieces] == [(4, None)] * 2 + [
        (2, None)
    ]


def test_without_merging_a_request_is_still_cut(tmp_path):
    model = write_model(tmp_path, "g (float[n, 2] x) => (float[2, n] y) { y = Transpose(x) }")
    with load_engine(build_engine(model, max_batch_size=4)) as engine:
        x = np.arange(20, dtype=np.float32).reshape(10, 2)
        assert None not in [piece.key for piece in planned(engine.config, {"x": x})]
        pieces = planned(engine.config, {"x": x}, merge=False)
        assert [piece.key for piece in pieces] == [None] * 3
        joined = Planner(engine.config).merger.join([engine.run(piece.inputs) for piece in pieces])
    np.testing.assert_array_equal(joined["y"], x.T)


def test_an_engine_that_merged_by_trial_gets_the_proof_as_it_loads(tmp_path):
    path = build_engine(write_model(tmp_path, CLIPPED), max_batch_size=4)
    stored = json.loads((path / "config.json").read_text())
    del stored["check"]["cuttable"], stored["check"]["merging_condition"]
    stored["check"]["batchable"], stored["notes"] = True, []
    (path / "config.json").write_text(json.dumps(stored))
    config = load_engine(path).config
    assert not config.check.batchable and "ReduceMax" in merging_note(config)
    assert any(merging_note(config) in line for line in summary_of(path))
    with pytest.raises(InputError, match="takes 1 to 4"):
        planned(config, ones(10))


def test_a_request_that_the_proof_did_not_assume_runs_alone(tmp_path):
    """A row with no token asks for position -1, which flat data has in the row before."""
    model, options, _ = exported(Encoder, with_trait(Encoder, "last token"), tmp_path)
    config = load_engine(build_engine(model, **options)).config
    usual = Encoder.request(np.random.default_rng(0), 1, 5)
    assert planned(config, usual)[0].key is not None
    assert planned(config, usual | {"mask": 0 * usual["mask"]})[0].key is None


@pytest.mark.parametrize(
    ("text", "options", "reason"),
    [
        ("g (float[n] x) => (float[n] y) { y = Neg(x) }", {"no_check": True}, "--no-check"),
        ("g (float[n] x) => (float[n] y) { y = Neg(x) }", {"max_batch_size": 1}, "no batch of two"),
        ("g (float[4] x) => (float[4] y) { y = Neg(x) }", {}, "'x' has no dynamic first axis"),
        ("g (float[n] x) => (float[] y) { y = NonZero(x) }", {}, "output 'y' has no one axis"),
    ],
)
def test_an_engine_that_does_not_merge_says_why(text, options, reason, tmp_path):
    model = write_model(tmp_path, text.replace("float[] y", "int64[] y"))
    note = merging_note(load_engine(build_engine(model, **options)).config)
    assert note.startswith("merging: off, because") and reason in note


def test_no_fusion_leaves_attention_as_written(tmp_path):
    model, options, source = exported(Encoder, with_trait(Encoder, "mean"), tmp_path)
    with load_engine(build_engine(model, no_fusion=True, **options)) as engine:
        assert not engine.config.plugins and engine.config.check.batchable
        request = Encoder.request(np.random.default_rng(0), 3, 40)
        np.testing.assert_allclose(engine.run(request)["y"], source(request), atol=1e-5)


WEIGHED = """g (float[b, 1, t, 4] x, {kind}[b, t] weight) => (float[b, 1, t, 4] y)
<int64[2] middle = {{1, 2}}, int64[2] outer = {{1, 3}}, float zero = {{0}}, float low = {{-1e9}}> {{
    keys = Transpose<perm = [0, 1, 3, 2]>(x)  scores = MatMul(x, keys)
    w = Cast<to = 1>(weight)  {nodes}
}}"""
IN_THE_SCORES = """term = Log(w)  row = Unsqueeze(term, middle)  sum = Add(scores, row)
    p = Softmax(sum)  y = MatMul(p, x)"""
AFTERWARDS = """kept = Greater(w, zero)  row = Unsqueeze(kept, middle)
    seen = Where(row, scores, low)  p = Softmax(seen)  mixed = MatMul(p, x)
    column = Unsqueeze(w, outer)  y = Mul(mixed, column)"""


@pytest.mark.parametrize("kind", ["float", "int64"])
@pytest.mark.parametrize("nodes", [IN_THE_SCORES, AFTERWARDS], ids=["in the scores", "afterwards"])
def test_weights_are_not_held_to_0_and_1(nodes, kind, tmp_path):
    model = write_model(tmp_path, WEIGHED.format(kind=kind, nodes=nodes))
    weight = np.array([[1, 2.5, 0, 3]]).astype("float32" if kind == "float" else kind)
    feed = {
        "x": np.random.default_rng(0).standard_normal((1, 1, 4, 4), np.float32),
        "weight": weight,
    }
    (expected,) = onnxruntime.InferenceSession(model).run(None, feed)
    found = load_engine(build_engine(model, max_seq_len=300)).run(feed)["y"]
    np.testing.assert_allclose(found, expected, atol=1e-5)
