"""Small jagged models as a user would write and export them, and their answers by plain loops."""

import warnings

import numpy as np
import torch
from torch import nn

import serrate.plugins  # noqa: F401

ops = torch.ops.tensorrt_llm
ITEMS, WIDTH = 20, 8
TABLE = torch.randn(ITEMS, WIDTH, generator=torch.Generator().manual_seed(0))


def export(folder, function, inputs, axes, outputs=("y",)):
    """`axes` names the first axis of each input."""
    model, path = nn.Module(), folder / "model.onnx"
    model.forward = lambda *tensors: function(*tensors)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            tuple(map(torch.from_numpy, inputs.values())),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes={name: {0: axis} for name, axis in zip(inputs, axes, strict=True)},
            dynamo=False,
        )
    return path


def offsets_of(lengths):
    return np.cumsum([0, *lengths], dtype=np.int64)


def two_sides(ids, offsets, values, lengths):
    """One side has offsets and the other lengths. Each output splits by another count."""
    value_offsets = ops.lengths_to_offsets(lengths)
    joined = ops.concat_2D_jagged(TABLE[ids], values, 0, 0, offsets, value_offsets)
    heads = ops.jagged_to_padded_dense(joined, offsets + value_offsets, 3)
    cut = ops.dense_to_jagged(heads, offsets + value_offsets, joined.shape[0])
    padded = ops.jagged_to_padded_dense(values, value_offsets, 3)
    return cut, ops.jagged_embedding_bag(TABLE, ids, offsets), padded, values + 1


def export_two_sides(folder):
    axes = ("id_rows", "entries", "value_rows", "users")
    outputs = ("cut", "pooled", "padded", "shifted")
    return export(folder, two_sides, two_sides_inputs([2, 3], [4, 0]), axes, outputs)


def two_sides_inputs(id_lengths, value_lengths, seed=0):
    random = np.random.default_rng(seed)
    return {
        "ids": random.integers(ITEMS, size=sum(id_lengths)),
        "offsets": offsets_of(id_lengths),
        "values": random.standard_normal((sum(value_lengths), WIDTH), np.float32),
        "lengths": np.array(value_lengths, np.int64),
    }


def assert_two_sides(found, inputs):
    lefts = np.split(TABLE.numpy()[inputs["ids"]], inputs["offsets"][1:-1])
    rights = np.split(inputs["values"], inputs["lengths"].cumsum()[:-1])
    joined = [np.concatenate(pair) for pair in zip(lefts, rights, strict=True)]
    exact = {
        "cut": np.concatenate([rows * (np.arange(len(rows)) < 3)[:, None] for rows in joined]),
        "padded": np.stack([np.pad(rows, ((0, 3), (0, 0)))[:3] for rows in rights]),
        "shifted": inputs["values"] + 1,
    }
    for name, expected in exact.items():
        np.testing.assert_array_equal(found[name], expected, name, strict=True)
    sums = np.stack([rows.sum(0, np.float64) for rows in lefts])
    # The bound on a sum of n terms in fp32, in any order.
    bound = np.stack([len(rows) * 2.0**-24 * abs(rows).sum(0) for rows in lefts])
    assert found["pooled"].shape == sums.shape and (abs(found["pooled"] - sums) <= bound).all()
