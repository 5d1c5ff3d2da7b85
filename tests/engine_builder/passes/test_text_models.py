"""Hugging Face's encoders, from each exporter, against Hugging Face."""

import pytest
import torch
from support.graphs.pass_checks import (
    BACKENDS,
    assert_agrees,
    engine_of,
    notes_of,
    padded_batch,
    rewritten,
)
from support.models.text import (
    KINDS,
    Encoder,
    cached_onnx,
    example_inputs,
    export,
    pretrained_model,
    pretrained_onnx,
    tiny_model,
    tiny_onnx,
)
from support.models.toy_encoder import masked_mean
from support.tensorrt import needs_any
from torch.nn.functional import normalize

from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.runtime.parts import parts_from_graph

EXPORTS = [
    *((kind, dynamo, "eager") for kind in KINDS for dynamo in (False, True)),
    ("t5", False, "sdpa"),
    ("bert", False, "sdpa"),
    ("bert", True, "sdpa"),
]


def assert_packed(config, layers=2):
    assert f"fused {layers} of {layers}" in notes_of(config)
    assert "padding: removed" in notes_of(config)


def batch_for(kind, length=150):
    return padded_batch(length, pad=int(kind == "mpnet"))


@pytest.mark.parametrize(("kind", "dynamo", "attention"), EXPORTS)
def test_every_layer_fuses_and_packs(kind, dynamo, attention, tmp_path):
    model = Encoder(tiny_model(kind))
    for backend in BACKENDS:
        with engine_of(tiny_onnx(kind, dynamo, attention), tmp_path, backend) as engine:
            assert_packed(engine.config)
            for length in (1, 150):
                assert_agrees(engine, model, batch_for(kind, length))


@pytest.mark.parametrize(("kind", "dynamo", "attention"), EXPORTS)
def test_the_core_only_reshapes_around_attention(kind, dynamo, attention):
    parts = parts_from_graph(rewritten(tiny_onnx(kind, dynamo, attention)).graph)
    ops = [node.op for node in parts.core.nodes]
    assert not {"Transpose", "Cast", "Shape", "Expand", "Softmax"} & set(ops)
    # q, k, v and the result of each layer, and the mask that zeroes the output.
    assert ops.count("Reshape") == 2 * 4 + 1
    assert [node.op for node in parts.after.nodes] == ["Identity"]
    assert all(len(tensor.shape) == 1 for tensor in parts.core.inputs)


@pytest.mark.parametrize(
    ("kind", "dynamo"),
    [("t5", False), ("umt5", False), ("mpnet", False), ("bert", False), ("t5", True)],
)
def test_fixed_shapes(kind, dynamo, tmp_path):
    model, inputs = Encoder(tiny_model(kind)), batch_for(kind, 40)
    key = f"fixed-{kind}-{dynamo}"
    path = cached_onnx(key, lambda path: export(model, path, dynamo, inputs, dynamic=False))
    with engine_of(path, tmp_path, "torch") as engine:
        assert_packed(engine.config)
        assert_agrees(engine, model, inputs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["flan", "mpnet", "bert"])
def test_a_model_exported_narrow(kind, dtype, tmp_path):
    model = Encoder(tiny_model(kind)).to(dtype)
    path = export(model, tmp_path / "model.onnx")
    for backend in BACKENDS:
        with engine_of(path, tmp_path, backend) as engine:
            assert_packed(engine.config)
            found = assert_agrees(engine, model, batch_for(kind), dtype=dtype, multiple=1.5)
            assert found["last_hidden_state"].dtype == dtype


class SentenceEncoder(Encoder):
    def forward(self, input_ids, attention_mask):
        hidden = super().forward(input_ids, attention_mask)
        return hidden, normalize(masked_mean(self, hidden, attention_mask))


class Classifier(Encoder):
    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask, token_type_ids).pooler_output


class Unmasked(Encoder):
    def forward(self, input_ids):
        return self.model(input_ids).last_hidden_state


@pytest.mark.parametrize("dynamo", [False, True])
def test_sentence_embeddings(dynamo, tmp_path):
    model = SentenceEncoder(tiny_model("mpnet"))
    key, names = f"sentence-{dynamo}", ["tokens", "sentence"]
    path = cached_onnx(key, lambda path: export(model, path, dynamo, output_names=names))
    with engine_of(path, tmp_path, "torch") as engine:
        assert_packed(engine.config)
        assert_agrees(engine, model, batch_for("mpnet"))


def with_token_types(inputs):
    return inputs | {"token_type_ids": inputs["input_ids"] % 2}


def test_berts_pooler_with_token_types(tmp_path):
    model = Classifier(tiny_model("bert"))
    path = export(model, tmp_path / "model.onnx", inputs=with_token_types(example_inputs()))
    with engine_of(path, tmp_path, "torch") as engine:
        assert_packed(engine.config)
        assert_agrees(engine, model, with_token_types(batch_for("bert")))


@pytest.mark.parametrize("kind", ["t5", "mpnet", "bert"])
def test_a_model_with_no_mask_still_fuses(kind, tmp_path):
    model, ids = Unmasked(tiny_model(kind)), {"input_ids": batch_for(kind)["input_ids"]}
    path = export(model, tmp_path / "model.onnx", inputs=ids)
    with engine_of(path, tmp_path, "torch") as engine:
        assert "fused 2 of 2" in notes_of(engine.config)
        assert_agrees(engine, model, ids, torch.ones_like(ids["input_ids"]))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", pytest.param("tensorrt", marks=needs_any)])
@pytest.mark.parametrize(
    ("kind", "head", "outputs"),
    [("umt5", Encoder, 1), ("mpnet", SentenceEncoder, 2), ("bert", Classifier, 1)],
)
def test_tables_pooling_and_token_types_on_a_gpu(
    kind, head, outputs, backend, tmp_path, monkeypatch
):
    import triton

    model, typed = head(tiny_model(kind)), with_token_types if head is Classifier else dict
    names = [f"output_{index}" for index in range(outputs)]
    path = export(model, tmp_path / "m.onnx", inputs=typed(example_inputs()), output_names=names)
    limits = {"max_batch_size": 8, "max_seq_len": 160, "max_num_tokens": 1024}
    with load_engine(build_engine(path, backend=backend, precision="bf16", **limits)) as engine:
        assert_packed(engine.config)
        compiled, graphs = [], engine.graph_count
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
        for length in (7, 150):
            inputs = typed(batch_for(kind, length))
            assert_agrees(engine, model, inputs, dtype=torch.bfloat16, multiple=2)
        assert not compiled and engine.graph_count == graphs > 0


@pytest.mark.gpu
def test_bert_in_bf16_is_right_on_whichever_backend_auto_ends_with(tmp_path):
    limits = {"max_batch_size": 6, "max_seq_len": 40}
    path = build_engine(tiny_onnx("bert"), tmp_path / "e", precision="bf16", **limits)
    with load_engine(path) as engine:
        model, inputs = Encoder(tiny_model("bert")), batch_for("bert", 40)
        assert_agrees(engine, model, inputs, dtype=torch.bfloat16, multiple=2)


@pytest.mark.hub
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("google-t5/t5-small", 6),
        ("google/flan-t5-small", 8),
        ("sentence-transformers/all-mpnet-base-v2", 12),
    ],
)
def test_every_layer_of_a_pretrained_model_fuses_and_packs(name, layers, dynamo):
    config = rewritten(pretrained_onnx(name, dynamo)).config
    assert_packed(config, layers)
    assert "bidirectional bias, 32 buckets, max_distance 128, key mask" in notes_of(config)


@pytest.mark.hub
def test_a_file_from_another_exporter(tmp_path):
    from huggingface_hub import hf_hub_download

    class Typed(Encoder):
        def forward(self, *inputs):
            return self.model(*inputs).last_hidden_state

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model = Typed(pretrained_model("sentence-transformers/all-MiniLM-L6-v2"))
    with engine_of(path, tmp_path, "onnxruntime") as engine:
        assert_packed(engine.config, 6)
        assert engine.config.limits.dims["sequence_length"].max == 512
        assert_agrees(engine, model, with_token_types(padded_batch(70, vocabulary=30000)))
