"""Builds a PyTorch model's export with the build's own check off, and compares the two."""

import copy
from pathlib import Path

import torch
from support.models.text import VOCABULARY, export

from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.options import BuildOptions
from serrate.engine_builder.passes.rewrite import rewrite_source
from serrate.engine_builder.sources.onnx_file import read_source

BACKENDS = ("onnxruntime", "torch")
# The engine's error against fp64, over PyTorch's. Sums run in other orders and tanh is a fit.
FP32_MULTIPLE = 10


def padded_batch(length=23, pad=0, vocabulary=VOCABULARY):
    """Rows in turn: full, padded on the right, on the left, with holes, empty, and one token."""
    ids = torch.randint(2, vocabulary, (6, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1, length // 2 + 1 :] = 0
    mask[2, : length // 3] = 0
    mask[3, 1::3] = 0
    mask[4] = 0
    mask[5] = torch.arange(length) == length // 2
    return {"input_ids": ids.masked_fill(mask == 0, pad), "attention_mask": mask}


def rewritten(path, **options):
    return rewrite_source(read_source(Path(path)), BuildOptions(**options))


def notes_of(config):
    return "\n".join(config.notes)


def engine_of(path, folder, backend, **options):
    built = build_engine(path, folder / "engine", backend=backend, **{"no_check": True} | options)
    return load_engine(built, device="cpu")


def answers(module, inputs, dtype):
    module = copy.deepcopy(module).to(dtype)
    arguments = [t.to(dtype) if t.is_floating_point() else t for t in inputs.values()]
    with torch.no_grad():
        outputs = module(*arguments)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def error_of(found, exact, mask):
    """Relative L2 error at unmasked tokens, or for other outputs in the rows that have any."""
    counted = mask != 0 if found.shape[:2] == mask.shape else (mask != 0).any(1)
    gap = found.double()[counted] - exact.double()[counted]
    return float(gap.norm() / exact.double()[counted].norm())


def assert_agrees(engine, module, inputs, mask=None, dtype=torch.float32, multiple=FP32_MULTIPLE):
    mask = inputs["attention_mask"] if mask is None else mask
    found = engine.run({info.name: inputs[info.name] for info in engine.config.inputs})
    exact, own = answers(module, inputs, torch.float64), answers(module, inputs, dtype)
    for (name, values), wanted, theirs in zip(found.items(), exact, own, strict=True):
        assert values.shape == wanted.shape, name
        assert values.isfinite()[wanted.isfinite()].all(), name
        assert error_of(values, wanted, mask) <= multiple * error_of(theirs, wanted, mask), name
    return found


def checked_notes(module, folder, lengths=(150,), outputs=1, **options):
    """The build's notes, once both backends have agreed with the module at every padding."""
    names = [f"output_{index}" for index in range(outputs)]
    path = export(module, folder / "model.onnx", output_names=names)
    for backend in BACKENDS:
        with engine_of(path, folder, backend, **options) as engine:
            for length in lengths:
                assert_agrees(engine, module, padded_batch(length))
    return notes_of(engine.config)
