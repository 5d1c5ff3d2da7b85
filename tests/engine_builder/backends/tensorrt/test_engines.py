"""Engines that run, with whichever TensorRT is installed."""

import ctypes
import gc
import json
import logging
import os
import shutil
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.failing_backends import Mistranslating
from support.graphs.small import hugging_face, padded_batch, unmasked_error, write_model
from support.models.text import Encoder, export, tiny_model, tiny_onnx
from support.op_cases.registry import CASES, MODELLED
from support.servers.serving import serving
from support.tensorrt import needs_any, notes_of, op_onnx

from serrate.engine_builder import EngineError, InputError, build_engine, load_engine
from serrate.engine_builder.backends import registry
from serrate.engine_builder.backends.tensorrt import plan_step
from serrate.engine_builder.inspection.cli import main as inspect_engine
from serrate.engine_builder.runtime.cuda_graphs import buckets

pytestmark = [pytest.mark.gpu, needs_any]
OUTPUT = "last_hidden_state"
LIMITS = {"backend": "tensorrt", "max_batch_size": 16, "max_seq_len": 256, "max_num_tokens": 1024}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return build_engine(tiny_onnx("flan"), tmp_path_factory.mktemp("plans") / "flan", **LIMITS)


def allowed_error(engine):
    return engine.config.check.errors[OUTPUT].allowed


def rewrite_config(path, change):
    config = json.loads((path / "config.json").read_text())
    change(config)
    (path / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("kind", "precision"),
    [("flan", "bf16"), ("mpnet", "fp16"), ("bert", "fp32"), ("mpnet", "bf16"), ("bert", "bf16")],
)
def test_an_encoder_matches_hugging_face(kind, precision, tmp_path):
    path = build_engine(tiny_onnx(kind), tmp_path / "e", precision=precision, **LIMITS)
    with load_engine(path) as engine:
        assert engine.config.check.status == "passed" and engine.graph_count
        assert "torch backend" not in notes_of(path)
        for lengths in ([1], [128], [129, 3, 60], [256] * 4, [2] * 16):
            batch = padded_batch(lengths)
            expected = hugging_face(tiny_model(kind), batch)
            assert unmasked_error(engine.run(batch)[OUTPUT], expected, batch) < allowed_error(
                engine
            )


def test_contexts_take_only_a_share_of_the_gpu(path, monkeypatch):
    memory = torch.cuda.get_device_properties(0).total_memory
    monkeypatch.setattr(plan_step, "_CONTEXT_BYTES", memory // 8)
    with load_engine(path) as engine:
        # The core's smallest bucket, and the short run.
        assert engine.graph_count == 2
        for lengths in ([3, 100], [256] * 4):
            found = engine.run(batch := padded_batch(lengths))[OUTPUT]
            expected = hugging_face(tiny_model("flan"), batch)
            assert unmasked_error(found, expected, batch) < allowed_error(engine)


@pytest.mark.parametrize("name", MODELLED)
def test_a_model_that_calls_an_op_matches_pytorch(name, tmp_path):
    case = CASES[name]
    samples = {key: tensor.numpy() for key, tensor in case.inputs(9).items()}
    path = build_engine(op_onnx(name), tmp_path / "e", backend="tensorrt", samples=samples)
    with load_engine(path) as engine:
        # The third run of a shape replays a CUDA graph.
        for seed, size in enumerate((9, 20, 9, 9, 20)):
            inputs = case.inputs(size, seed=seed)
            found, expected = engine.run(inputs)["output"], case.model()(**inputs)
            allowed = engine.config.check.errors["output"].allowed
            assert (found - expected).double().norm() <= allowed * expected.double().norm()
        # Both sizes of a jagged model fall in one bucket.
        assert engine.graph_count == (1 if engine.config.rows_are_independent else 2)


@pytest.mark.parametrize("call", ["MatMul(x, w)", "Gemm<transB = 1>(x, w, b)"])
def test_one_bf16_matmul_is_right(call, tmp_path):
    text = f"g (float[n, 64] x, float[64, 64] w, float[64] b) => (float[] y) {{ y = {call} }}"
    path = build_engine(write_model(tmp_path, text), backend="tensorrt", precision="bf16")
    assert load_engine(path).config.check.errors["y"].engine < 1e-2


def test_fp16_is_right_at_40_tokens(tmp_path):
    """TensorRT-RTX 1.4 is 70% off there if a matmul has no batch axis."""
    model, limits = tiny_model("flan", num_layers=1), {"max_batch_size": 1, "max_seq_len": 40}
    source = export(Encoder(model), tmp_path / "model.onnx")
    with load_engine(
        build_engine(source, backend="tensorrt", precision="fp16", **limits)
    ) as engine:
        found = engine.run(batch := padded_batch([40]))[OUTPUT]
        assert unmasked_error(found, hugging_face(model, batch), batch) < allowed_error(engine)


def test_it_answers_through_serve_engine(path):
    batch = padded_batch([40, 7, 22])
    with serving(path) as server:
        found = server.run("flan", batch)[OUTPUT]
    assert unmasked_error(found, hugging_face(tiny_model("flan"), batch), batch) < 2e-5


def resident_bytes():
    """Less the free pages that glibc would keep."""
    ctypes.CDLL(None).malloc_trim(0)
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


class HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]


def heap_bytes():
    """In use. It shows a slow leak that fragmentation hides in resident memory."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapInfo
    counts = mallinfo2().counts
    mapped, allocated = counts[4], counts[7]
    return mapped + allocated


def memory_growth(engine, make_inputs, runs=10_000):
    """Bytes gained in PyTorch's allocator, on the host and in its heap, after the first fifth of
    the runs. The host counts at its lowest, as TensorRT-RTX's cache fills and is dropped in turns.

    TensorRT's own GPU memory shows only in the device's total, which other processes change too.
    """
    random, marks, host = np.random.default_rng(0), [], []
    for count in (runs // 5, runs - runs // 5):
        for run in range(count):
            engine.run(make_inputs(random))
            if run % 20 == 0:
                host.append((resident_bytes(), heap_bytes()))
        gc.collect()
        marks.append(np.array([torch.cuda.memory_reserved(), -torch.cuda.mem_get_info()[0]]))
    lows = [fifth.min(0) for fifth in np.array_split(host, 5)]
    (reserved, device), (resident, heap) = marks[1] - marks[0], lows[-1] - lows[1]
    growth = np.array([reserved, resident, device, heap])
    print("growth in bytes:", growth)
    if "PYTEST_XDIST_WORKER" not in os.environ:
        assert growth[2] <= 2**24
    return growth[[0, 1, 3]]


def test_ten_thousand_changing_batches_leave_memory_flat(path):
    def batch(random):
        rows = int(random.integers(1, 17))
        return padded_batch(random.integers(1, min(256, 1024 // rows) + 1, rows).tolist())

    with load_engine(path) as engine:
        assert (memory_growth(engine, batch) <= [2**22, 2**23, 2**23]).all()


# TensorRT-RTX loses 0.7 MB with each context, and 8000 new shapes take 16 of them.
@pytest.mark.parametrize(
    ("step", "lost"), [(1, 16 * 700_000), (10, 0)], ids=["ever new shapes", "400 shapes"]
)
def test_runs_without_buckets_keep_only_what_contexts_lose(tmp_path, monkeypatch, step, lost):
    # With no run in a CUDA graph, both readings of 400 shapes then follow a fresh start.
    monkeypatch.setattr(buckets, "MOST_GRAPHS", 0)
    monkeypatch.setattr(plan_step, "_MOST_RUNS", 1999)
    text = """g (float[rows, columns] x) => (float[rows, rows] y) {
        t = Transpose(x)  p = MatMul(x, t)  y = Softmax(p)
    }"""
    model, values = write_model(tmp_path, text), np.ones(200 * 200, np.float32)
    path = build_engine(model, backend="tensorrt", max_shapes="x:200x200")

    def inputs(random):
        rows, columns = step * random.integers(1, 200 // step + 1, 2)
        return {"x": values[: rows * columns].reshape(rows, columns)}

    with load_engine(path) as engine:
        assert (memory_growth(engine, inputs) <= [2**22, 2**24 + lost, 2**22 + lost]).all()


def test_nodes_that_tensorrt_lacks_run_between_plans(tmp_path):
    text = """g (float[n, 3, 3] x) => (float[n] y, int16[n, 3, 3] z) {
        a = Tanh(x)  d = Cast<to = 11>(a)  s = Mul(d, d)  f = Cast<to = 1>(s)
        t = Det(f)  y = Neg(t)  z = Cast<to = 5>(x)
    }"""
    x = 3 * np.random.default_rng(0).standard_normal((5, 3, 3), np.float32)
    with load_engine(build_engine(write_model(tmp_path, text), backend="tensorrt")) as engine:
        found = engine.run({"x": x})
    np.testing.assert_allclose(found["y"], -np.linalg.det(np.tanh(x) ** 2), atol=1e-5)
    np.testing.assert_array_equal(found["z"], x.astype(np.int16))


def test_an_ops_refusal_reaches_the_caller_and_the_engine_lives_on(tmp_path):
    case = CASES["relative_attention_bias"]
    samples = {"scores": case.inputs(9)["scores"].numpy()}
    text = """g (float[3, a, b] scores, float[3, 16] table) => (float[3, a, b] y) {
        one = Constant<value = int64 {1}>()  shape = Shape(scores)  a = Gather(shape, one)
        last = Sub(a, one)
        bias = tensorrt_llm.relative_attention_bias<num_head = 3, num_bucket = 16,
            is_bidirectional = 1, max_distance = 20>(scores, table, last)
        y = Add(scores, bias)
    }"""
    samples["table"] = np.ones((3, 16), np.float32)
    path = build_engine(write_model(tmp_path, text), backend="tensorrt", samples=samples)
    with load_engine(path) as engine:
        with pytest.raises(InputError, match=r"out has shape \[3, 9, 4\]"):
            engine.run(samples | {"scores": samples["scores"][..., :4].copy()})
        np.testing.assert_array_equal(engine.run(samples)["y"], samples["scores"] + 1)


def test_plans_from_another_gpu_are_compiled_again_with_a_warning(path, tmp_path, caplog):
    copy = shutil.copytree(path, tmp_path / "copy")
    rewrite_config(copy, lambda config: config["tensorrt"].update(gpu="Other GPU", version="0.1"))
    before = {file.name: file.read_bytes() for file in copy.iterdir()}
    batch = padded_batch([30, 4])
    with caplog.at_level(logging.WARNING, "serrate"), load_engine(copy) as engine:
        found = engine.run(batch)[OUTPUT]
    assert "0.1 on Other GPU" in caplog.text and torch.cuda.get_device_name() in caplog.text
    assert unmasked_error(found, hugging_face(tiny_model("flan"), batch), batch) < 2e-5
    assert before == {file.name: file.read_bytes() for file in copy.iterdir()}


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_a_damaged_plan_is_an_error_even_with_a_matching_checksum(path, tmp_path, damage):
    copy = shutil.copytree(path, tmp_path / "copy")
    plan = copy / "segment-0.plan"
    data = plan.read_bytes()
    data = data[: len(data) // 2] if damage == "cut" else bytes(len(data))
    plan.write_bytes(data)
    rewrite_config(copy, lambda c: c["files"].update({plan.name: [len(data), zlib.crc32(data)]}))
    with pytest.raises(EngineError, match=r"segment-0\.plan.*build the engine again"):
        load_engine(copy)


def test_auto_warns_and_takes_torch_when_a_plan_fails_the_check(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(registry, "TENSORRT", Mistranslating())
    model = write_model(tmp_path, "g (float[n] x) => (float[n] y) { y = Sin(x) }")
    x = np.linspace(-1, 1, 9, dtype=np.float32)
    with load_engine(build_engine(model)) as engine:
        assert engine.config.backend == "torch" and "tensorrt engine differs" in caplog.text
        np.testing.assert_allclose(engine.run({"x": x})["y"], np.sin(x), atol=1e-6)


def test_kept_padding_runs_in_every_profile_and_never_on_stream_0(tmp_path, monkeypatch):
    streams, real = set(), plan_step._execute

    def record(context, stream, current):
        streams.add(stream.cuda_stream)
        return real(context, stream, current)

    monkeypatch.setattr(plan_step, "_execute", record)
    path = build_engine(tiny_onnx("flan"), tmp_path / "e", no_fusion=True, **LIMITS)
    with load_engine(path) as engine:
        for lengths in ([256] * 4, [204] * 5, [113] * 9, [64] * 16, [3], [256] * 4):
            batch = padded_batch(lengths)
            expected = hugging_face(tiny_model("flan"), batch)
            error = unmasked_error(engine.run(batch)[OUTPUT], expected, batch)
            assert error < allowed_error(engine)
    assert streams and 0 not in streams


def test_two_engines_serve_under_load_while_one_reloads(path, tmp_path):
    """The unfused one runs outside CUDA graphs while the other captures."""
    unfused = build_engine(tiny_onnx("flan"), tmp_path / "unfused", no_fusion=True, **LIMITS)
    batches = [padded_batch([1 + 7 * n % 200] * (1 + n % 4), seed=n) for n in range(40)]
    answers = [hugging_face(tiny_model("flan"), batch) for batch in batches]
    done = threading.Event()

    def client(number):
        errors = []
        while not done.is_set():
            index = (5 * number + len(errors)) % len(batches)
            found = server.run(("flan", "unfused")[number % 2], batches[index])[OUTPUT]
            errors.append(unmasked_error(found, answers[index], batches[index]))
        return errors

    with serving(path, unfused) as server, ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(client, number) for number in range(8)]
        try:
            for name in ("flan", "unfused", "flan"):
                assert server.http.post(f"/v2/repository/models/{name}/load").status_code == 200
        finally:
            done.set()
        errors = [each.result() for each in clients]
    print(f"{sum(map(len, errors))} answers, the worst {max(map(max, errors)):.1e}")
    assert all(len(each) > 3 and all(error < 5e-5 for error in each) for each in errors)


def test_inspect_engine_times_its_steps(path, capsys):
    assert inspect_engine([str(path), "--bench", "--runs=2"]) == 0
    shown = capsys.readouterr().out
    assert "%  jagged_attention" in shown and "the whole run" in shown


def test_the_cache_is_written_and_a_damaged_one_is_ignored(path, cache_folder):
    load_engine(path).close()
    gc.collect()
    files = list((cache_folder / "tensorrt").iterdir())
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:-9])
    batch = padded_batch([12])
    with load_engine(path) as engine:
        found = engine.run(batch)[OUTPUT]
    assert unmasked_error(found, hugging_face(tiny_model("flan"), batch), batch) < 2e-5
