import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from support.graphs.pass_checks import BACKENDS, assert_agrees, engine_of, padded_batch, rewritten
from support.models.text import VOCABULARY, Encoder, tiny_model, tiny_onnx

from serrate.engine_builder.errors import BuildError, InputError


def graph_file(text, folder):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}')
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


@pytest.fixture
def text_graph(tmp_path):
    return graph_file(
        "g (float[b, n, 4] x, float[b, n] m) => (float[b, n, 4] y) { y = Relu(x) }", tmp_path
    )


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(("kind", "most"), [("mpnet", 512), ("bert", 256)])
def test_a_position_table_caps_the_length(kind, most, dynamo, tmp_path):
    model, path = Encoder(tiny_model(kind)), tiny_onnx(kind, dynamo)
    with engine_of(path, tmp_path, "torch") as engine:
        assert engine.config.limits.dims["length"].max == most
        assert_agrees(engine, model, padded_batch(most, pad=int(kind == "mpnet")))
        with pytest.raises(InputError, match=str(most)):
            engine.run(padded_batch(most + 1))
    with pytest.raises((IndexError, RuntimeError)):
        model(**padded_batch(most + 1))
    with pytest.raises(BuildError, match=f"asked to reach {most + 1}.* ends at {most}"):
        rewritten(path, max_seq_len=most + 1)


def test_a_relative_bias_caps_nothing():
    length = rewritten(tiny_onnx("t5"), max_seq_len=65536).config.limits.dims["length"]
    assert (length.max, length.capped_by) == (65536, None)


@pytest.mark.parametrize(
    ("options", "batch", "length", "tokens"),
    [
        ({}, (1, 8, 64), (1, 512, 4096), 16384),
        (dict(max_batch_size=4, max_seq_len=100), (1, 4, 4), (1, 100, 100), 400),
        (dict(max_seq_len=40960), (1, 8, 64), (1, 512, 40960), 40960),
        (dict(max_num_tokens=1000), (1, 8, 64), (1, 512, 1000), 1000),
        (dict(opt_shapes="m:2x7"), (2, 2, 2), (7, 7, 7), 14),
        (dict(min_shapes="m:2x3", max_shapes="x:5x9x4"), (2, 5, 5), (3, 9, 9), 45),
    ],
)
def test_ranges_follow_the_flags(text_graph, options, batch, length, tokens):
    limits = rewritten(text_graph, **options).config.limits
    assert [(span.min, span.opt, span.max) for span in limits.dims.values()] == [batch, length]
    assert limits.max_num_tokens == tokens


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_shapes="z:1x2"), "'z', which is not an input; the inputs are 'x', 'm'"),
        (dict(max_shapes="x:1x2x5"), r"\[1, 2, 5\] but the model's is \[b, n, 4\]"),
        (dict(max_shapes="x:1x2x4,m:1x3"), "'n' both 2 and 3"),
        (dict(max_shapes="m:1x3", max_seq_len=4), "'n' is limited to both 3 and 4"),
        (dict(min_shapes="m:1x9", max_shapes="m:1x3"), "'n' has min 9, opt 9 and max 3"),
        (dict(min_shapes="m:0x1"), "'b' has min 0"),
        (
            dict(max_seq_len=512, max_num_tokens=100),
            "is 100 but the other limits need at least 512",
        ),
    ],
)
def test_flags_that_cannot_hold_are_refused(text_graph, options, message):
    with pytest.raises(BuildError, match=message):
        rewritten(text_graph, **options)


def test_a_flag_with_nothing_to_limit_is_refused(tmp_path):
    path = graph_file("g (float[2, 3] x) => (float[2, 3] y) { y = Relu(x) }", tmp_path)
    with pytest.raises(BuildError, match="--max-seq-len has no dynamic dimension"):
        rewritten(path, max_seq_len=8)


@pytest.mark.parametrize("dynamo", [False, True])
def test_positions_that_always_fit_are_not_watched(dynamo):
    rules = rewritten(tiny_onnx("bert", dynamo)).config.value_rules
    assert [(rule.tensor, rule.kind, rule.sizes) for rule in rules] == [
        ("input_ids", "index", [VOCABULARY]),
        ("attention_mask", "mask", []),
    ]


@pytest.mark.parametrize(
    ("name", "value"), [("input_ids", -1), ("input_ids", VOCABULARY), ("attention_mask", 2)]
)
def test_a_value_that_breaks_a_rule_is_refused(name, value, tmp_path):
    inputs = padded_batch()
    inputs[name][0, 3] = value
    engine = engine_of(tiny_onnx("t5"), tmp_path, "torch")
    with engine, pytest.raises(InputError, match=f"found {value} at .* in {name!r}"):
        engine.run(inputs)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("index", "good", "bad"),
    [
        ("i = Add(x, one)", [1], [2]),
        ("i = Gather(far, x)", [0], [1]),
        ("s = Size(x)  i = Range(one, s, one)", [0, 0, 0], None),
    ],
)
def test_a_computed_index_is_checked_when_it_runs(backend, index, good, bad, tmp_path):
    text = f"""g (int64[n] x) => (float[?] y)
    <float[3] table = {{5, 6, 7}}, int64 one = {{1}}, int64[2] far = {{2, 3}}>
    {{ {index}  y = Gather(table, i) }}"""
    with engine_of(graph_file(text, tmp_path), tmp_path, backend) as engine:
        assert engine.run({"x": torch.tensor(good)})["y"][-1] == 7
        with pytest.raises(InputError):
            engine.run({"x": np.array(bad or [*good, 0])})
