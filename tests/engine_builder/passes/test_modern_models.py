"""Hugging Face's models with rotary positions, shared key heads, windows and ALiBi, against it."""

import numpy as np
import pytest
import torch
from support.graphs.pass_checks import assert_agrees, engine_of, notes_of, padded_batch, rewritten
from support.models.modern import modern_folder, modern_model, modern_onnx
from support.models.text import Encoder, export
from support.tensorrt import needs_rtx

from serrate.engine_builder import BuildError, InputError, build_engine, load_engine
from serrate.engine_builder.analysis.merging.proof import prove_merging
from serrate.engine_builder.format.folder import GRAPH, read_config
from serrate.engine_builder.graph.files import read_graph
from serrate.engine_builder.runtime.parts import parts_from_graph

PAIRS = "2 heads for each key head"
# What the report says of a layer of each.
LAYERS = {
    "llama": f"2 of 2 (no bias, key mask, causal, {PAIRS})",
    "qwen3": f"2 of 2 (no bias, key mask, causal, {PAIRS})",
    "modernbert": "1 of 2 (no bias, key mask, window 8 back and 8 ahead)",
    "nomic": "2 of 2 (no bias, key mask)",
    "jina": "2 of 2 (no bias, key mask)",
    "eurobert": f"2 of 2 (no bias, key mask, {PAIRS})",
    "embeddinggemma": "1 of 2 (no bias, key mask, window 4 back and 4 ahead, 4 heads for each",
    "t5gemma": f"1 of 2 (no bias, key mask, window 8 back and 8 ahead, softcap 2, {PAIRS})",
    "mpt": "2 of 2 (ALiBi, key mask, causal)",
    "deberta": "2 of 2 (disentangled, 16 buckets, max_distance 64, key mask)",
    "mistral": f"2 of 2 (no bias, key mask, causal, window 7 back, {PAIRS})",
    "neox": "2 of 2 (no bias, key mask, causal)",
}
# The newer exporter takes seconds a model. `python -m support.models.modern` runs them all.
EXPORTS = [
    *((kind, False, "eager", "torch") for kind in LAYERS),
    ("embeddinggemma", False, "sdpa", "onnxruntime"),
    ("mpt", True, "eager", "onnxruntime"),
]


def assert_as_hugging_face(engine, model, batch):
    """In fp32, as several of these give NaN in fp64 once a row has padding on the left."""
    (found,), kept = engine.run(batch).values(), batch["attention_mask"] != 0
    with torch.no_grad():
        torch.testing.assert_close(found[kept], Encoder(model)(**batch)[kept], atol=2e-5, rtol=0)


@pytest.mark.parametrize(("kind", "dynamo", "attention", "backend"), EXPORTS)
def test_it_fuses_packs_and_merges(kind, dynamo, attention, backend, tmp_path):
    path, limit = modern_onnx(kind, dynamo, attention), 2048 if kind == "mpt" else 32768
    with engine_of(path, tmp_path, backend, max_seq_len=limit) as engine:
        notes, graph = notes_of(engine.config), read_graph(tmp_path / "engine" / GRAPH)
        assert f"fused {LAYERS[kind]}" in notes and "declined" not in notes
        assert "padding: removed" in notes
        assert prove_merging(graph, engine.config).merging == "any_length"
        core = parts_from_graph(graph).core
        assert not {"Transpose", "Expand"} & {node.op for node in core.nodes}
        # Ids, masks and positions are packed, and no table.
        assert all(np.prod(tensor.shape[1:]) == 1 for tensor in core.inputs)
        for length in (1, 70):
            assert_as_hugging_face(engine, modern_model(kind), padded_batch(length))


@pytest.mark.parametrize(
    ("fields", "description"),
    [
        (dict(position_buckets=256, max_position_embeddings=512), "256 buckets, max_distance 512"),
        (dict(position_buckets=-1, max_relative_positions=20), "distances up to 20"),
        (dict(pos_att_type=["p2c"], share_att_key=False), "16 buckets"),
    ],
)
def test_debertas_rule_is_learnt(fields, description, tmp_path):
    model = modern_model("deberta", num_hidden_layers=1, **fields)
    with engine_of(export(Encoder(model), tmp_path / "model.onnx"), tmp_path, "torch") as engine:
        assert f"fused 1 of 1 (disentangled, {description}" in notes_of(engine.config)
        assert_as_hugging_face(engine, model, padded_batch(530))


def test_pooling_may_share_its_mask_with_the_embeddings(tmp_path):
    class MeanPooled(Encoder):
        def forward(self, input_ids, attention_mask):
            kept = attention_mask[..., None].float()
            tokens = super().forward(input_ids, attention_mask)
            return (tokens * kept).sum(1) / kept.sum(1).clamp(min=1)

    model, batch = MeanPooled(modern_model("deberta", num_hidden_layers=1)), padded_batch(30)
    with engine_of(export(model, tmp_path / "model.onnx"), tmp_path, "torch") as engine:
        assert "padding: removed" in engine.config.notes
        with torch.no_grad():
            torch.testing.assert_close(*engine.run(batch).values(), model(**batch))


def test_another_rule_for_debertas_tables_is_declined(tmp_path, monkeypatch):
    from transformers.models.deberta_v2 import modeling_deberta_v2 as deberta

    real = deberta.make_log_bucket_position
    monkeypatch.setattr(
        deberta, "make_log_bucket_position", lambda d, *rule: real(d, *rule) * (d != 3000)
    )
    model = modern_model("deberta", num_hidden_layers=1)
    path = export(Encoder(model), tmp_path / "model.onnx")
    assert "fused 1 of 1" in notes_of(rewritten(path, max_seq_len=3000).config)
    notes = notes_of(rewritten(path, max_seq_len=3001).config)
    assert "position tables are not indexed by DeBERTa's bucket rule" in notes


@pytest.mark.parametrize(("rows", "axes"), [(1, {1: "length"}), (2, {1: "length"}), (2, {})])
def test_sizes_may_be_fixed(rows, axes, tmp_path):
    """The exporter then folds the rows' numbers, and the ramp, into constants."""
    model = modern_model("mpt", n_layers=1)
    batch = {name: values[2 : 2 + rows] for name, values in padded_batch().items()}
    options = dict(inputs=batch, dynamic=False, dynamic_axes=dict.fromkeys(batch, axes))
    path = export(Encoder(model), tmp_path / "model.onnx", **options)
    with engine_of(path, tmp_path, "torch") as engine:
        notes = notes_of(engine.config)
        assert "fused 1 of 1 (ALiBi, key mask, causal)" in notes and "padding: removed" in notes
        assert_as_hugging_face(engine, model, batch)


def test_a_stored_ramp_caps_the_length():
    assert rewritten(modern_onnx("mpt")).config.limits.dims["length"].max == 2048
    with pytest.raises(BuildError, match=r"asked to reach 2049 .* ends at 2048"):
        rewritten(modern_onnx("mpt"), max_seq_len=2049)


@pytest.mark.parametrize("kind", ["qwen3", "mpt"])
def test_angles_and_slopes_stay_exact_in_bf16(kind, tmp_path):
    ids = padded_batch(1500)["input_ids"][:1]
    batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    with engine_of(modern_onnx(kind), tmp_path, "torch", precision="bf16") as engine:
        assert_agrees(engine, Encoder(modern_model(kind)), batch, dtype=torch.bfloat16, multiple=1)
    nodes = read_graph(tmp_path / "engine" / GRAPH).nodes
    exact = [n.outputs[0] for n in nodes if n.op in ("Sin", "Cos")]
    exact += [t for n in nodes if n.op == "jagged_attention" for t in n.inputs[6:]]
    assert {tensor.dtype.name for tensor in exact} == {"float32"}


@pytest.mark.parametrize(
    ("kind", "pooling", "right_only"), [("qwen3", "last", False), ("modernbert", "cls", True)]
)
def test_a_folder_builds_and_is_held_to_right_padding_only_if_need_be(
    kind, pooling, right_only, tmp_path
):
    layers = ["sliding_attention" if right_only else "full_attention"]
    model, batch = modern_model(kind, num_hidden_layers=1, layer_types=layers), padded_batch()
    folder = modern_folder(model, tmp_path / "model")
    with load_engine(build_engine(folder, pooling=pooling, max_batch_size=6), "cpu") as engine:
        notes = notes_of(engine.config)
        assert "declined" not in notes and "padding: removed" in notes and "text check" in notes
        assert engine.config.check.batchable_across_lengths
        assert ("must be padded on the right" in notes) == right_only
        if right_only:
            with pytest.raises(InputError, match="pad on the right"):
                engine.run(batch)
            batch["attention_mask"] = batch["attention_mask"].sort(descending=True).values
        found, mask = engine.run(batch)["sentence_embedding"], batch["attention_mask"]
    places = (mask * torch.arange(23)).argmax(1) * (pooling == "last")
    with torch.no_grad():
        wanted = Encoder(model)(**batch)[torch.arange(6), places]
    real = mask.any(1)
    torch.testing.assert_close(found[real], wanted[real], atol=1e-4, rtol=0)


@needs_rtx
@pytest.mark.parametrize("kind", ["t5gemma", "deberta"])
def test_tensorrt_compiles_all_but_the_attention(kind, tmp_path):
    options = {"backend": "tensorrt", "precision": "bf16", "no_check": True, "max_seq_len": 64}
    path = build_engine(modern_onnx(kind), tmp_path / "engine", **options)
    (note,) = (note for note in read_config(path).notes if note.startswith("tensorrt"))
    assert note.endswith("built 3 plans, with 2 plugin calls between plans")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *((kind, "torch") for kind in LAYERS),
        *(pytest.param(k, "tensorrt", marks=needs_rtx) for k in ("qwen3", "modernbert", "deberta")),
    ],
)
def test_on_a_gpu_in_fp32_and_at_8192_tokens_in_bf16(kind, backend, tmp_path):
    model, longest = modern_model(kind), 2048 if kind == "mpt" else 8192
    options = dict(backend=backend, no_check=True, max_batch_size=8)
    # The older exporter cannot trace its mask in transformers 5.17.
    source = modern_onnx(kind, dynamo=kind == "embeddinggemma")
    exact = build_engine(source, tmp_path / "fp32", max_seq_len=128, **options)
    with load_engine(exact) as engine:
        for length in (1, 32, 70):
            assert_as_hugging_face(engine, model, padded_batch(length))
    if backend == "tensorrt":
        return
    options |= dict(precision="bf16", max_seq_len=longest, max_num_tokens=longest)
    ids = padded_batch(longest)["input_ids"][:1].cuda()
    batch, encoder = (
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        Encoder(model).cuda(),
    )
    with load_engine(build_engine(source, tmp_path / "bf16", **options)) as engine:
        (found,) = engine.run(batch).values()
    with torch.no_grad():
        expected = encoder(**batch)
        # As in a checkpoint, rotary frequencies stay in fp32.
        for weight in encoder.parameters():
            weight.data = weight.data.bfloat16()
        ratio = (found - expected).norm() / (encoder(**batch) - expected).norm()
    print(f"{kind}: {ratio:.2f} of eager PyTorch's error in bf16")
    assert ratio < 2
