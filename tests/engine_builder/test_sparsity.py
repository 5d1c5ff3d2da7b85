"""--sparsity: what is found, pruned, stored and reported."""

import re

import numpy as np
import onnx
import pytest
import torch
from support.graphs.small import hugging_face, padded_batch, unmasked_error
from support.models.text import Encoder, export, tiny_model, tiny_onnx
from support.tensorrt import needs_rtx

from serrate.engine_builder import BuildError, build_engine, cli, load_engine
from serrate.engine_builder.format.folder import read_config

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
LIMITS = {"max_batch_size": 4, "max_seq_len": 80}
OUTPUT = "last_hidden_state"


def two_of_four(weight):
    """By NumPy alone. `weight` is [outputs, inputs]."""
    groups = weight.reshape(len(weight), -1, 4).copy()
    np.put_along_axis(groups, np.abs(groups).argsort(-1)[..., :2], 0, -1)
    return groups.reshape(weight.shape)


def pruned_encoder():
    """The feed-forward's second layer has 48 inputs, which cannot be 2:4 here."""
    model = tiny_model("flan")
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.in_features == 32:
            layer.weight.data = torch.from_numpy(two_of_four(layer.weight.detach().numpy()))
    return model


def notes(path):
    return "\n".join(note for note in read_config(path).notes if note.startswith("sparsity"))


def test_prune_equals_hugging_face_with_pruned_weights_and_reports_the_drift(tmp_path):
    path = build_engine(tiny_onnx("flan"), tmp_path / "e", sparsity="prune", **LIMITS)
    batch = padded_batch([40, 7, 22])
    with load_engine(path) as engine:
        found = engine.run(batch)[OUTPUT]
    assert unmasked_error(found, hugging_face(pruned_encoder(), batch), batch) < 2e-5
    report = notes(path)
    assert "pruned 12 weights" in report and "32 inputs" in report and "but in fp32" in report
    moved = unmasked_error(found, hugging_face(tiny_model("flan"), batch), batch)
    reported = float(re.search(rf"moves {OUTPUT} by ([\d.]+)%", report)[1]) / 100
    assert moved / 2 < reported < moved * 2


def test_auto_stores_2_4_weights_packed_and_changes_no_result(tmp_path):
    source, batch = tmp_path / "model.onnx", padded_batch([40, 7, 22])
    export(Encoder(pruned_encoder()), source, False)
    options = {"backend": "torch", "precision": "bf16", "no_check": True, **LIMITS}
    paths = [build_engine(source, tmp_path / s, sparsity=s, **options) for s in ("auto", "off")]
    packed, dense = (load_engine(path, "cpu").run(batch)[OUTPUT] for path in paths)
    np.testing.assert_array_equal(packed, dense)
    stored = [onnx.load(path / "graph.onnx").graph.initializer for path in paths]
    sizes = [sum(len(tensor.raw_data) for tensor in tensors) for tensors in stored]
    assert sizes[1] - sizes[0] == 2 * 2 * (4 * 32 * 32 + 2 * 48 * 32) * 7 // 16
    assert "q/MatMul'" in notes(paths[0]) and "(48 x 32): 2:4, stored packed" in notes(paths[0])
    assert "dense, " in notes(paths[0]) and not notes(paths[1])


def write_layers(folder, nodes, **weights):
    header = (
        '<ir_version: 10, opset_import: ["" : 18]> g (float[n, 32] x, int64[n] ids) => (float[] y)'
    )
    model = onnx.parser.parse_model(f"{header} {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in weights.items())
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def run(path, x):
    with load_engine(path, "cpu") as engine:
        return engine.run({"x": x, "ids": np.zeros(len(x), np.int64)})["y"]


WEIGHT = (
    np.random.default_rng(0).integers(1, 2**7, (32, 32)).astype(np.float32)
    + np.arange(32, dtype=np.float32) % 4 / 4
)
EYE = np.eye(32, dtype=np.float32)


@pytest.mark.parametrize(
    "nodes",
    ["y = Gemm<transB = 1>(x, w)", "t = Transpose(w)  y = MatMul(x, t)", "y = MatMul(x, turned)"],
)
def test_pruning_follows_the_axis_that_the_matmul_sums_over(nodes, tmp_path, capsys):
    source = write_layers(tmp_path, nodes, w=WEIGHT, turned=WEIGHT.T.copy())
    assert (
        cli.main([str(source), "--sparsity", "prune", "--backend=torch", "--fp16", "--quiet"]) == 0
    )
    assert "(32 x 32): 2:4, stored packed" in capsys.readouterr().out
    np.testing.assert_array_equal(run(tmp_path / "model.engine", EYE), two_of_four(WEIGHT).T)


def test_a_tied_embedding_is_not_pruned(tmp_path):
    nodes = "e = Gather(w, ids)  p = Gemm<transB = 1>(x, w)  y = Add(e, p)"
    source = write_layers(tmp_path, nodes, w=WEIGHT)
    path = build_engine(source, backend="torch", sparsity="prune", no_check=True)
    assert "pruned 0 weights" in notes(path) and "another use" in notes(path)
    np.testing.assert_array_equal(run(path, EYE), WEIGHT.T + WEIGHT[0])


def test_one_extra_value_or_the_wrong_axis_is_not_2_4(tmp_path):
    almost = two_of_four(WEIGHT)
    almost[-1, -4:] = [1, 1, 1, 0]
    for weight in (almost, two_of_four(WEIGHT).T.copy()):
        source = write_layers(tmp_path, "y = Gemm<transB = 1>(x, w)", w=weight)
        path = build_engine(source, backend="torch", precision="fp16", no_check=True)
        assert not notes(path)
        np.testing.assert_array_equal(run(path, EYE), weight.T)


@needs_rtx
def test_tensorrt_builds_with_its_sparse_weights_flag(tmp_path, monkeypatch):
    from serrate.engine_builder.backends.tensorrt import builder

    flags, build = [], builder._build

    def watched(trt_builder, network, config, settings):
        flags.append(config.get_flag(settings.trt.BuilderFlag.SPARSE_WEIGHTS))
        return build(trt_builder, network, config, settings)

    monkeypatch.setattr(builder, "_build", watched)
    source = write_layers(tmp_path, "y = Gemm<transB = 1>(x, w)", w=two_of_four(WEIGHT))
    for sparsity in ("auto", "off"):
        flags.clear()
        path = build_engine(source, backend="tensorrt", precision="fp16", sparsity=sparsity)
        assert set(flags) == {sparsity == "auto"} == {"flag is set" in notes(path)}


def test_an_unknown_choice_is_refused():
    with pytest.raises(BuildError, match="sparsity is 'on' but must be one of auto, off, prune"):
        build_engine("model.onnx", sparsity="on")


@pytest.mark.parametrize("width", [32, 24], ids=["timed", "too narrow"])
def test_a_call_of_sparse_linear_with_constants_is_a_layer_like_any_other(width, tmp_path):
    weight = two_of_four(WEIGHT[:width]).astype(np.float16)
    values, meta = torch.ops.tensorrt_llm.sparse_pack(torch.from_numpy(weight))
    nodes = "h = Cast<to = 10>(x)  p = tensorrt_llm.sparse_linear(h, v, m, b)  y = Cast<to = 1>(p)"
    bias = np.arange(width, dtype=np.float16)
    source = write_layers(tmp_path, nodes, v=values.numpy(), m=meta.numpy(), b=bias)
    path = build_engine(source, backend="torch", precision="bf16")
    assert ("sparse_linear" in notes(path)) == (width == 32)
    np.testing.assert_array_equal(run(path, EYE), weight.T + bias)
