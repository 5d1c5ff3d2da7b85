"""ONNX files written as text, and padded batches with Hugging Face's answers."""

import numpy as np
import onnx
import onnxruntime
import torch
from support.models.text import VOCABULARY, Encoder

from serrate.engine_builder import build_engine, load_engine


def write_model(folder, body, name="model.onnx", opset=18):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "acme" : 1]>\n'
    onnx.save(onnx.parser.parse_model(header + body), folder / name)
    return folder / name


def padded_batch(lengths, width=None, seed=0):
    """Rows padded on the right, on the left and with a hole, in turn."""
    width = width or max(lengths)
    ids = np.random.default_rng(seed).integers(3, VOCABULARY, (len(lengths), width))
    mask = np.zeros_like(ids)
    for row, length in enumerate(lengths):
        start = width - length if row % 3 == 1 else 0
        mask[row, start : start + length] = 1
        if row % 3 == 2 and length > 2:
            mask[row, length // 2] = 0
    return {"input_ids": ids, "attention_mask": mask}


def hugging_face(model, batch):
    with torch.no_grad():
        return Encoder(model)(*map(torch.from_numpy, batch.values())).float().numpy()


def unmasked_error(found, expected, batch):
    kept = batch["attention_mask"] == 1
    found = found.cpu().numpy() if isinstance(found, torch.Tensor) else found
    return np.linalg.norm(found[kept] - expected[kept]) / np.linalg.norm(expected[kept])


def assert_as_onnxruntime(model, *feeds, **options):
    """Build on both CPU backends and compare with the untouched file. Returns the torch engine."""
    session = onnxruntime.InferenceSession(model)
    for backend in ("onnxruntime", "torch"):
        engine = load_engine(build_engine(model, backend=backend, **options), "cpu")
        for feed in feeds:
            for got, wanted in zip(engine.run(feed).values(), session.run(None, feed), strict=True):
                np.testing.assert_allclose(got, wanted, 1e-5, 1e-5, strict=True)
    return engine
