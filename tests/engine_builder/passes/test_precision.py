import numpy as np
import pytest
import torch
from support.graphs.pass_checks import (
    answers,
    assert_agrees,
    engine_of,
    error_of,
    notes_of,
    padded_batch,
    rewritten,
)
from support.models.text import (
    Encoder,
    export,
    pretrained_model,
    pretrained_onnx,
    tiny_model,
    tiny_onnx,
)
from support.models.toy_encoder import WIDTH, Toy

from serrate.engine_builder.graph.walk import is_constant, producer
from serrate.engine_builder.passes.rewrite import set_precision
from serrate.engine_builder.runtime.parts import parts_from_graph

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("kind", ["flan", "mpnet", "bert"])
def test_a_narrow_engine_is_as_accurate_as_pytorch(kind, precision, tmp_path):
    model, inputs = Encoder(tiny_model(kind)), padded_batch(150, pad=int(kind == "mpnet"))
    with engine_of(tiny_onnx(kind), tmp_path, "torch", precision=precision) as engine:
        found = assert_agrees(engine, model, inputs, dtype=DTYPES[precision], multiple=1.2)
    assert found["last_hidden_state"].dtype == torch.float32


def narrowed(path, precision):
    result = rewritten(path)
    set_precision(result, precision, {})
    return parts_from_graph(result.graph)


@pytest.mark.parametrize("precision", DTYPES)
def test_matmuls_are_narrow_and_no_cast_is_idle(precision):
    core = narrowed(tiny_onnx("flan"), precision).core
    matmuls = [node for node in core.nodes if node.op in ("MatMul", "jagged_attention")]
    assert {node.outputs[0].dtype.itemsize for node in matmuls} == {2}
    casts = [node for node in core.nodes if node.op == "Cast"]
    assert len({node.inputs[0].name for node in casts}) == len(casts)
    for node in casts:
        assert not is_constant(node.inputs[0])
        assert producer(node.inputs[0]).op not in ("Cast", "Reshape")
        assert node.inputs[0].dtype != node.outputs[0].dtype


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_cast_to_an_outputs_own_type_is_in_the_core(precision, tmp_path):
    parts = narrowed(export(Encoder(tiny_model("flan")).bfloat16(), tmp_path / "m.onnx"), precision)
    assert [node.op for node in parts.after.nodes] == ["Identity"]
    assert parts.core.outputs[0].dtype.name == "bfloat16"


def overflowing_t5():
    model = tiny_model("flan")
    for block in model.encoder.block:
        dense = block.layer[1].DenseReluDense
        dense.wi_1.weight.data *= 300
        dense.wo.weight.data *= 1000
    return Encoder(model)


def test_fp16_survives_a_feed_forward_that_overflows(tmp_path):
    model, inputs = overflowing_t5(), padded_batch(150)
    mask, (exact,) = inputs["attention_mask"], answers(model, inputs, torch.float64)
    assert not error_of(answers(model, inputs, torch.float16)[0], exact, mask) < 0.1
    path = export(model, tmp_path / "model.onnx")
    with engine_of(path, tmp_path, "torch", precision="fp16", max_seq_len=256) as engine:
        assert "scaled 2 matmuls" in notes_of(engine.config)
        # With three more bits than bf16, fp16 should be about eight times closer.
        assert_agrees(engine, model, inputs, dtype=torch.bfloat16, multiple=1 / 4)


def test_fp16_survives_values_that_overflow_in_attention(tmp_path):
    model = Toy()
    for projection in model.projections:
        projection.weight.data[2 * WIDTH :] *= 1e5
    path = export(model, tmp_path / "model.onnx")
    with engine_of(path, tmp_path, "torch", precision="fp16", max_seq_len=256) as engine:
        assert_agrees(engine, model, padded_batch(150), dtype=torch.bfloat16, multiple=1 / 4)


def test_a_t5_exported_in_fp16_still_clamps_what_overflows(tmp_path):
    model, inputs = overflowing_t5().half(), padded_batch(150)
    path = export(model, tmp_path / "model.onnx")
    with engine_of(path, tmp_path, "torch") as engine:
        assert "padding: removed" in notes_of(engine.config)
        assert_agrees(engine, model, inputs, dtype=torch.float16, multiple=1.2)


@pytest.mark.hub
def test_flan_t5_base_is_accurate_in_fp16(tmp_path):
    from transformers import AutoTokenizer

    name = "google/flan-t5-base"
    texts = ["translate English to German: The house is wonderful.", "Why is the sky blue?"]
    tokens = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    inputs = {key: tokens[key] for key in ("input_ids", "attention_mask")}
    with engine_of(pretrained_onnx(name), tmp_path, "torch", precision="fp16") as engine:
        assert "that come near fp16's range" in notes_of(engine.config)
        found, mask = engine.run(inputs)["last_hidden_state"], inputs["attention_mask"]
    model = Encoder(pretrained_model(name))
    with torch.no_grad():
        exact, in_bf16 = model(**inputs), model.bfloat16()(**inputs)
    assert found.isfinite().all()
    assert error_of(found, exact, mask) < error_of(in_bf16, exact, mask) / 4


class Angles(torch.nn.Module):
    def forward(self, positions):
        return (positions[..., None].float() @ torch.tensor([[1.0, 0.1]])).cos()


def test_a_matmul_of_positions_stays_wide(tmp_path):
    positions = torch.arange(2000)[None]
    path = export(Angles(), tmp_path / "model.onnx", inputs={"positions": positions})
    with engine_of(path, tmp_path, "torch", precision="bf16") as engine:
        (found,) = engine.run({"positions": positions}).values()
    np.testing.assert_allclose(found, Angles()(positions), atol=1e-6)


class Joined(torch.nn.Module):
    def forward(self, x):
        return torch.cat([x.sin(), x.cos()], -1) @ torch.eye(8)


def test_parts_are_narrowed_before_they_are_joined(tmp_path):
    x = torch.linspace(-2, 2, 24).reshape(2, 3, 4)
    path = export(Joined(), tmp_path / "model.onnx", inputs={"x": x})
    result = rewritten(path)
    set_precision(result, "bf16", {})
    (concat,) = (node for node in result.graph.nodes if node.op == "Concat")
    assert {tensor.dtype.itemsize for tensor in concat.inputs} == {2}
    with engine_of(path, tmp_path, "torch", precision="bf16") as engine:
        (found,) = engine.run({"x": x}).values()
    assert torch.equal(found, Joined()(x).bfloat16().float())


class Turned(torch.nn.Module):
    """Scales its input by the cosine of an angle that grows with the position."""

    def __init__(self, angles):
        super().__init__()
        self.angles, self.linear = angles, torch.nn.Linear(4, 4)
        self.rates = torch.tensor([[1.0, 0.3, 0.1, 0.03]])
        self.places = torch.arange(2048.0)

    def forward(self, x):
        return self.linear(x) * self.angles(self, torch.arange(x.shape[1])).cos()


@pytest.mark.parametrize(
    "angles",
    [
        lambda s, p: (p.float() / 2)[:, None] @ s.rates,
        lambda s, p: torch.einsum("i,j->ij", p.float() + 1, s.rates[0]),
        lambda s, p: s.places[: p.shape[0], None] @ s.rates,
        lambda s, p: (s.places[:, None] * s.rates)[p],
        lambda s, p: torch.ops.tensorrt_llm.broadcast_mul(p.float()[:, None], s.rates),
    ],
    ids=["scaled", "einsum", "a buffer", "a table of angles", "an op"],
)
def test_what_derives_from_positions_is_not_rounded(angles, tmp_path):
    torch.manual_seed(0)
    model, x = Turned(angles), torch.randn(1, 2048, 4)
    path = export(model, tmp_path / "model.onnx", inputs={"x": x[:, :9]})
    with (
        engine_of(path, tmp_path, "torch", precision="bf16", max_seq_len=2048) as engine,
        torch.no_grad(),
    ):
        (found,), expected = engine.run({"x": x}).values(), model(x)
    # The linear layer's two operands and its result are rounded.
    assert (found - expected).norm() <= 3 * torch.finfo(torch.bfloat16).eps * expected.norm()


ops = torch.ops.tensorrt_llm
RATES, PLACES = torch.tensor([[1.0, 0.3, 0.1, 0.03]]), torch.arange(2048.0)[:, None]


def through_padding(values):
    offsets = torch.arange(2) * values.shape[0]
    padded = ops.jagged_to_padded_dense(values, offsets, len(PLACES))
    return ops.dense_to_jagged(padded, offsets, values.shape[0])


# From positions and a [1, length] float mask to values that grow along the length.
RAMPS = {
    "a stored table": lambda p, m: (PLACES * RATES)[p],
    "a stored table turned": lambda p, m: (PLACES * RATES).T[:, p].T,
    "a slice of one": lambda p, m: (PLACES * RATES)[: p.shape[0]] @ torch.eye(4),
    "a float mask": lambda p, m: m.cumsum(1)[0, :, None] @ RATES,
    "two coordinates": lambda p, m: (
        torch.stack([p, p // 2], 1).float() @ RATES.repeat(2, 1) @ torch.eye(4)
    ),
    "a matrix of rates": lambda p, m: (
        (p[:, None, None] * RATES.view(2, 2)).flatten(1) @ torch.eye(4)
    ),
    "a scan": lambda p, m: ops.broadcast_mul(ops.cumsum(torch.ones_like(m)).T, RATES),
    "jagged moves": lambda p, m: through_padding(p[:, None] * RATES),
}


class Stepped(torch.nn.Module):
    """Scales its input by a difference of neighbours, which rounding would destroy."""

    def __init__(self, ramp):
        super().__init__()
        self.ramp, self.linear = ramp, torch.nn.Linear(4, 4)

    def forward(self, x, kept):
        ramp = self.ramp(torch.arange(x.shape[1]), kept)
        return self.linear(x)[:, 1:] * (ramp[1:] - ramp[:-1])


@pytest.mark.parametrize("name", RAMPS)
def test_positions_are_not_rounded_where_no_sine_reads_them(name, tmp_path):
    torch.manual_seed(0)
    model, inputs = (
        Stepped(RAMPS[name]),
        {"x": torch.randn(1, 2048, 4), "kept": torch.ones(1, 2048)},
    )
    path = export(model, tmp_path / "model.onnx", inputs={k: v[:, :9] for k, v in inputs.items()})
    options = {"precision": "bf16", "max_seq_len": 2048, "no_check": True}
    with engine_of(path, tmp_path, "torch", **options) as engine, torch.no_grad():
        taken = {info.name: inputs[info.name] for info in engine.config.inputs}
        (found,), expected = engine.run(taken).values(), model(**inputs)
    assert (found - expected).norm() <= 3 * torch.finfo(torch.bfloat16).eps * expected.norm()
