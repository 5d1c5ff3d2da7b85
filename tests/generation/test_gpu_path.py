"""The program that a GPU runs: in Triton's interpreter, and on a GPU, each test with its engine."""

import numpy as np
import pytest
import torch
from support.generation import (
    VARIED,
    assert_generates_as_transformers,
    assert_logprobs_are_close,
    prompts_of,
    search,
)
from support.kernels.generating import generate_as_on_hopper
from support.models.decoders import MAX_DISTANCE, decoder_model, export_forward

from serrate.engine_builder import build_engine, load_engine

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
NEW = MAX_DISTANCE + 4


def test_hoppers_kernels_in_the_interpreter(folder_of, kind, interpreter):
    # The interpreter's bf16 matmuls are wrong.
    folder = folder_of(kind, backend="torch", precision="fp16")
    params = [search(beams, 3, logprobs=0) for beams in (1, 2)]
    results = interpreter.call(generate_as_on_hopper, folder, prompts_of(19, 2), params)
    assert_logprobs_are_close(results, decoder_model(kind), "fp16")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("precision", "backend"), [("bf16", "tensorrt"), ("bf16", "torch"), ("fp16", "torch")]
)
def test_logprobs_are_as_close_as_pytorchs(folder_of, kind, precision, backend):
    if backend == "tensorrt":
        pytest.importorskip("tensorrt_rtx")
    params = [search(beams, NEW, logprobs=0, **VARIED) for beams in (1, 4, 1)]
    with load_engine(folder_of(kind, backend=backend, precision=precision), "cuda") as engine:
        results = engine.generate(prompts_of(37, 1, 5), params)
        assert engine.graph_count and not engine.slow_steps()
    assert_logprobs_are_close(results, decoder_model(kind), precision)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flan", "bart", "gpt2", "qwen3"])
def test_steps_replay_graphs_and_never_wait(folder_of, kind):
    model, prompts = decoder_model(kind), prompts_of(37, 1, 9)
    with load_engine(folder_of(kind, backend="torch"), "cuda") as engine:
        at_load = engine.graph_count
        assert at_load and not engine.slow_steps()
        assert_generates_as_transformers(engine, model, prompts, NEW)
        # Other work than greedy decoding gets its graphs as it recurs.
        assert_generates_as_transformers(engine, model, prompts, NEW, **VARIED)
        assert engine.graph_count > at_load
        torch.cuda.set_sync_debug_mode("error")
        try:
            engine.generate(prompts, [search(beams, NEW, **VARIED) for beams in (1, 4, 1)])
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_full_batch_of_skewed_lengths(kind, tmp_path):
    """Heads of real sizes, split caches, steps of many tokens, and requests that wait."""
    sizes = {"flan": dict(d_kv=64), "qwen3": dict(head_dim=128, max_position_embeddings=1024)}
    model = decoder_model(kind, **sizes[kind])
    model.generation_config.save_pretrained(tmp_path)
    options = dict(task="generate", backend="torch", precision="bf16", max_seq_len=700)
    path = build_engine(export_forward(model, tmp_path / "m.onnx"), max_input_len=600, **options)
    draw = np.random.default_rng(0)
    prompts = prompts_of(600, *draw.lognormal(3.5, 1, 299).clip(1, 600).astype(int).tolist())
    params = [search(1, count, logprobs=0) for count in [80, *draw.integers(1, 40, 299).tolist()]]
    with load_engine(path, "cuda", kv_cache_size=2**30) as engine:
        results = engine.generate(prompts, params)
        assert engine.generator.usage()[:3] == (0, 0, 0)
    assert_logprobs_are_close(results[::10], model, "bf16")
