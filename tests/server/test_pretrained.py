"""The main job: stock exports of real models, fused, and answering over HTTP."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.models.text import Encoder, pretrained_model, pretrained_onnx
from support.servers.serving import serving

pytestmark = pytest.mark.hub

LAYERS = {
    "google-t5/t5-small": 6,
    "google/flan-t5-small": 8,
    "sentence-transformers/all-mpnet-base-v2": 12,
}
# The shortest, both sides of a tile's edge and of `max_distance`, and the longest.
LENGTHS = (1, 2, 3, 17, 64, 65, 130, 512)


def padded_batch(config, length):
    """Four rows: full, padded on the right, padded on the left, and with holes."""
    rng = np.random.default_rng(length)
    mask = np.ones((4, length), np.int64)
    mask[1, max(1, length // 3) :] = 0
    mask[2, : length * 3 // 4] = 0
    mask[3] = rng.random(length) < 0.6
    mask[3, rng.integers(length)] = 1
    ids = rng.integers(5, min(config.vocab_size, 30_000), mask.shape)
    # Holes keep their ids, as when a caller masks words out.
    ids[1:3][mask[1:3] == 0] = config.pad_token_id
    return {"input_ids": ids, "attention_mask": mask}


def worst_error(answer, expected, mask):
    """The relative L2 error over a row's unmasked tokens, in the worst row."""
    errors = [
        np.linalg.norm((got - want)[real]) / np.linalg.norm(want[real])
        for got, want, real in zip(answer, expected, mask.astype(bool), strict=True)
    ]
    return np.max(errors)


@pytest.mark.parametrize("name", LAYERS)
def test_both_exports_are_fused_and_match_hugging_face(name, tmp_path):
    from serrate.engine_builder import build_engine

    engines = [
        # For time: the limit shortens the run at the largest size, and one engine is not checked.
        build_engine(
            pretrained_onnx(name, dynamo), tmp_path / exporter, max_num_tokens=1536, no_check=dynamo
        )
        for exporter, dynamo in (("traced", False), ("dynamo", True))
    ]
    for engine in engines:
        plugins = json.loads((engine / "config.json").read_text())["plugins"]
        assert plugins == {"jagged_attention": LAYERS[name]}
    model = pretrained_model(name)
    with serving(*engines) as server, torch.no_grad():
        for length in LENGTHS:
            inputs = padded_batch(model.config, length)
            expected = Encoder(model)(*map(torch.from_numpy, inputs.values())).numpy()
            for engine in engines:
                answer = server.run(engine.name, inputs)["last_hidden_state"]
                error = worst_error(answer, expected, inputs["attention_mask"])
                print(f"{name}, {engine.name}, length {length}: {error:.1e}")
                assert error < 1e-4, (engine.name, length)
    # pytest keeps its last folders, and these are up to 0.9 GB.
    shutil.rmtree(tmp_path)


def test_the_demo(tmp_path):
    demo = Path(__file__).parents[2] / "examples" / "demo.py"
    done = subprocess.run([sys.executable, demo], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert 0 < float(re.search(r"against Hugging Face: (\S+)", done.stdout)[1]) < 1e-4
    assert re.search(r"through HTTP: [\d.]+ ms", done.stdout)
    assert "The translation equals Hugging Face's." in done.stdout
    assert [path.name for path in tmp_path.iterdir()] == ["build"]
    shutil.rmtree(tmp_path)
