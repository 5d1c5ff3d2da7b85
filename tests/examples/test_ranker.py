"""The example's ranker from training to HTTP, against the same model in plain PyTorch."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support.servers.serving import assert_error, json_request, serving
from support.tensorrt import needs_any

from serrate.engine_builder import InputError, build_engine, load_engine

ROOT = Path(__file__).parents[2]
# Neither is part of the installed package.
sys.path += [str(ROOT), str(ROOT / "examples")]

import hstu_ranker as example  # noqa: E402

from benchmarks.models.ranker import padded_inputs, padded_scores  # noqa: E402

SIZES = example.Sizes(layers=2, width=32, heads=2, head_size=16, items=50, hidden=8, max_seq_len=16)
LIMITS = {"max_batch_size": 16, "max_num_tokens": 512}
# Each user's numbers of past items and of candidates.
USERS = [(12, 3), (0, 2), (150, 1), (1, 40), (7, 0), (33, 5)]
gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.* is deprecated")


def user(number):
    history, candidates = USERS[number]
    return example.made_up_batch(SIZES, [history], [candidates], seed=number)


def batch_of(numbers):
    return {name: torch.cat([user(n)[name] for n in numbers]) for name in example.INPUTS}


def arrays_of(numbers):
    return {name: tensor.numpy() for name, tensor in batch_of(numbers).items()}


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = example.Ranker(SIZES)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    losses = example.train(model, batch_of([0, 1, 3, 5]), steps=8)
    return model.eval().requires_grad_(False), before, losses


@pytest.fixture(scope="module")
def model(trained):
    return trained[0]


@pytest.fixture(scope="module")
def assert_scores(model):
    """Compares with each user run alone in fp64, allowing three times PyTorch's own error."""

    def alone(dtype):
        typed = example.Ranker(SIZES).requires_grad_(False)
        typed.load_state_dict(model.state_dict())
        return [
            padded_scores(typed.to(dtype), *padded_inputs(user(n))).double()
            if candidates
            else torch.zeros(0, dtype=torch.float64)
            for n, (_, candidates) in enumerate(USERS)
        ]

    exact = alone(torch.float64)
    types = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
    own = {
        name: (torch.cat(alone(dtype)) - torch.cat(exact)).abs().max().item()
        for name, dtype in types.items()
    }

    def check(scores, numbers, precision="fp32"):
        found = torch.tensor(scores.tolist(), dtype=torch.float64)
        expected = torch.cat([exact[n] for n in numbers])
        torch.testing.assert_close(found, expected, rtol=0, atol=3 * own[precision] + 1e-6)

    return check


@pytest.fixture(scope="module")
def scripted(model, tmp_path_factory):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    path = tmp_path_factory.mktemp("script") / "ranker.pt"
    torch.jit.save(torch.jit.script(model), path)
    return torch.jit.load(path)


@pytest.fixture(scope="module")
def source(scripted, tmp_path_factory):
    path = tmp_path_factory.mktemp("onnx") / "ranker.onnx"
    return example.export(scripted, batch_of([0, 1]), path)


@pytest.fixture(scope="module")
def path(source):
    return build_engine(source, **LIMITS)


def test_training_lowers_the_loss_and_reaches_every_weight(trained):
    model, before, losses = trained
    assert losses[-1] < losses[0]
    assert not [name for name, value in model.state_dict().items() if value.equal(before[name])]


@gpu
def test_gradients_on_a_gpu_are_those_on_the_cpu():
    def gradients(device):
        torch.manual_seed(0)
        model = example.Ranker(SIZES).to(device)
        batch = {name: ids.to(device) for name, ids in batch_of(range(6)).items()}
        found = torch.autograd.grad(model(**batch).sum(), list(model.parameters()))
        return torch.cat([each.flatten().cpu() for each in found])

    found, expected = gradients("cuda"), gradients("cpu")
    # The build check's floor for fp32.
    assert (found - expected).norm() <= 2e-5 * expected.norm()


def test_eager_and_scripted_scores(model, scripted, assert_scores):
    for module in (model, scripted):
        assert_scores(module(**batch_of(range(6))), range(6))


def assert_engine_scores(engine, assert_scores):
    assert engine.config.check.status == "passed" and engine.config.check.batchable
    # On a GPU, a bucket that recurs is replayed from a CUDA graph.
    for numbers in [range(6), [5, 2, 0], [1], [4], [0], [3, 3], [1, 4]] * 3:
        scores = engine.run(batch_of(numbers))["scores"]
        assert_scores(scores, numbers, engine.config.precision)
    assert bool(engine.graph_count) == (engine.device.type == "cuda")


@pytest.mark.parametrize(
    ("backend", "precision"),
    [
        ("onnxruntime", "fp32"),
        ("torch", "fp32"),
        ("torch", "bf16"),
        pytest.param("torch", "fp16", marks=gpu),
        pytest.param("tensorrt", "fp16", marks=[gpu, needs_any]),
    ],
)
def test_scores_do_not_depend_on_batch_mates(
    source, assert_scores, backend, precision, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    path = build_engine(source, tmp_path / "e", backend=backend, precision=precision, **LIMITS)
    with load_engine(path) as engine:
        assert_engine_scores(engine, assert_scores)


@needs_any
def test_tensorrt_plans_build_without_a_gpu(source, tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("with a GPU, another test builds the plans and runs them")
    pytest.importorskip("tensorrt_rtx", reason="only TensorRT-RTX builds without a GPU")
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    path = build_engine(source, tmp_path / "e", backend="tensorrt", precision="fp16", **LIMITS)
    assert "torch backend" not in (path / "config.json").read_text()
    assert list(path.glob("*.plan"))


def test_the_default_exporter_gives_the_same_engine(model, path, assert_scores, tmp_path):
    source = example.export(model, batch_of([0, 1, 5]), tmp_path / "ranker.onnx")
    with load_engine(build_engine(source, **LIMITS)) as engine, load_engine(path) as older:
        assert engine.config.plugins == older.config.plugins
        assert engine.config.rows_are_independent and older.config.rows_are_independent
        assert_engine_scores(engine, assert_scores)


def test_lengths_that_do_not_add_up_are_refused(path):
    batch = batch_of([0, 5])
    with load_engine(path) as engine:
        for name in ("history_lengths", "candidate_lengths"):
            with pytest.raises(InputError, match=f"'{name}' adds up to"):
                engine.run(batch | {name: batch[name] + 1})


def test_a_server_merges_users_and_keeps_their_scores(path, assert_scores):
    requests = [[number % 6] if number % 4 else [5, 1, 0] for number in range(96)]
    with serving(path) as server, ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda numbers: server.run("ranker", arrays_of(numbers)), requests)
        for reply, numbers in zip(replies, requests, strict=True):
            assert_scores(reply["scores"], numbers)
        (counts,) = server.http.get("/v2/models/ranker/stats").json()["model_stats"]
        assert counts["execution_count"] < len(requests)

        wrong = arrays_of([0]) | {"history_lengths": np.array([11])}
        assert_error(server.infer("ranker", json_request(wrong)), 400, "'history_lengths'")
