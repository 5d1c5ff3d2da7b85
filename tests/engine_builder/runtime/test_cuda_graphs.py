import gc

import numpy as np
import pytest
import torch
import triton
from support.graphs.small import hugging_face, padded_batch, unmasked_error, write_model
from support.models.text import tiny_model, tiny_onnx

from serrate.engine_builder import InputError, build_engine, load_engine
from serrate.engine_builder.runtime.cuda_graphs.buckets import MOST_GRAPHS

pytestmark = pytest.mark.gpu
OUTPUT = "last_hidden_state"
LIMITS = {"backend": "torch", "max_batch_size": 32, "max_seq_len": 512, "max_num_tokens": 4096}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return build_engine(tiny_onnx("flan"), tmp_path_factory.mktemp("cuda") / "e", **LIMITS)


@pytest.fixture(scope="module")
def engine(path):
    return load_engine(path)


def on_gpu(batch):
    return {name: torch.from_numpy(value).cuda() for name, value in batch.items()}


def random_batches(count, seed=0):
    random = np.random.default_rng(seed)
    for number in range(count):
        rows = int(random.integers(1, 33))
        lengths = random.integers(1, min(512, 4096 // rows) + 1, rows)
        yield padded_batch(lengths.tolist(), seed=number)


def test_buckets_match_hugging_face_and_results_outlive_later_runs(engine):
    edges = [[1], [128], [129], [256], [257], [512] * 8, [1] * 32, [300, 0, 5], [512, 511, 2]]
    batches = [*map(padded_batch, edges), *random_batches(20)]
    results = [engine.run(on_gpu(batch))[OUTPUT] for batch in batches]
    model = tiny_model("flan")
    for found, batch in zip(results, batches, strict=True):
        assert found.is_cuda
        assert unmasked_error(found, hugging_face(model, batch), batch) < 1e-5
        assert not found.cpu().numpy()[batch["attention_mask"] == 0].any()


def test_a_loaded_encoder_neither_compiles_nor_captures(engine, monkeypatch):
    compiled, graphs = [], engine.graph_count
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **k: compiled.append(k))
    for batch in random_batches(30, seed=1):
        engine.run(batch)
    assert not compiled
    assert engine.graph_count == graphs > 8


@pytest.mark.parametrize("lengths", [[9, 4], [400, 30]])
@pytest.mark.parametrize("bad", [-1, 96, 2**40])
def test_bad_ids_on_the_device_are_refused_and_harmless(engine, lengths, bad):
    batch = on_gpu(padded_batch(lengths))
    before = engine.run(batch)[OUTPUT]
    ids = batch["input_ids"].clone()
    ids[0, 2] = bad
    with pytest.raises(InputError, match=rf"{bad} at \[0, 2\]"):
        engine.run(batch | {"input_ids": ids})
    assert torch.equal(engine.run(batch)[OUTPUT], before)


def test_runs_on_two_streams_take_turns(engine):
    batches = [on_gpu(padded_batch([100, 60], seed=seed)) for seed in range(6)]
    expected = [engine.run(batch)[OUTPUT] for batch in batches]
    torch.cuda.synchronize()
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for number, batch in enumerate(batches):
        with torch.cuda.stream(streams[number % 2]):
            torch.cuda._sleep(5_000_000)
            results.append(engine.run({k: v.clone() for k, v in batch.items()})[OUTPUT])
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


def test_the_callers_tf32_is_neither_used_nor_changed(path):
    batch = padded_batch([60, 40])
    torch.set_float32_matmul_precision("high")
    try:
        found = load_engine(path).run(batch)[OUTPUT]
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert unmasked_error(found, hugging_face(tiny_model("flan"), batch), batch) < 1e-5


def test_inference_mode_may_come_and_go(path):
    batch = on_gpu(padded_batch([60, 40]))
    with torch.inference_mode():
        engine = load_engine(path)
        first = engine.run({name: value.clone() for name, value in batch.items()})[OUTPUT]
    assert torch.equal(engine.run(batch)[OUTPUT], first)


def test_convolutions_use_no_tf32(tmp_path):
    body = "g (float[n, 64, 32] x, float[64, 64, 3] w) => (float[n, 64, 30] y) { y = Conv(x, w) }"
    engine = load_engine(build_engine(write_model(tmp_path, body), backend="torch"))
    x, w = torch.randn(16, 64, 32), torch.randn(64, 64, 3)
    exact = torch.conv1d(x.double(), w.double())
    assert (engine.run({"x": x, "w": w})["y"] - exact).norm() < 1e-5 * exact.norm()


def test_memory_is_flat_and_is_given_back(path):
    gc.collect()
    engine = load_engine(path)
    batches = list(random_batches(100))
    allocated = []
    for _ in range(3):
        for batch in batches:
            engine.run(batch)
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[0] == allocated[2]
    engine.close()
    assert torch.cuda.memory_allocated() < allocated[0]


def test_an_engine_built_on_the_gpu_also_loads_on_the_cpu(path, engine):
    on_cpu, batch = load_engine(path, "cpu"), padded_batch([20, 7])
    assert on_cpu.config.check.device == "CPU"
    np.testing.assert_allclose(on_cpu.run(batch)[OUTPUT], engine.run(batch)[OUTPUT], atol=1e-4)


def test_a_shape_gets_a_graph_when_it_recurs_and_the_cache_is_bounded(tmp_path):
    body = "g (float[n, 8] x) => (float[n, n] y) { t = Transpose(x)  y = MatMul(x, t) }"
    engine = load_engine(build_engine(write_model(tmp_path, body), backend="torch"))

    def run(rows):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(engine.run({"x": x.cuda()})["y"].cpu(), x @ x.T)
        return engine.graph_count

    assert [run(3), run(3), run(3)] == [0, 1, 1]
    assert max(run(rows) for rows in [*range(1, 41)] * 70) == MOST_GRAPHS
