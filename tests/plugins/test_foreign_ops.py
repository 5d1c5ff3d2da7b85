"""Models that call FBGEMM or `hstu::hstu_mha` export and build with no change."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from support.models.jagged import export, offsets_of
from support.oracles.hstu import hstu_mask
from torch import nn

from serrate.engine_builder import BuildError, build_engine, load_engine
from serrate.engine_builder.sources.torchscript.libraries import define_hstu_mha

pytestmark = pytest.mark.filterwarnings("ignore")
AXES = {"values": {0: "rows"}, "lengths": {0: "users"}}


@pytest.fixture(scope="module")
def fbgemm():
    reason = "needs the fbgemm-gpu-cpu of requirements-dev.txt"
    # Here it is imported after Serrate. The last test has the other order.
    pytest.importorskip("fbgemm_gpu", reason=reason, exc_type=ImportError)
    return torch.ops.fbgemm


class Jagged(nn.Module):
    def forward(self, values, lengths):
        offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
        padded = torch.ops.fbgemm.jagged_to_padded_dense(values, [offsets], [4], -1.5)
        dense = torch.ops.fbgemm.jagged_2d_to_dense(values, offsets, 4).cumsum(1)
        column = torch.ops.fbgemm.jagged_1d_to_dense(values[:, 0].contiguous(), offsets, 4, 7)
        rows = [
            torch.ops.fbgemm.dense_to_jagged(dense, [offsets], values.shape[0])[0],
            torch.ops.fbgemm.jagged_dense_elementwise_add_jagged_output(values, [offsets], dense)[
                0
            ],
            torch.ops.fbgemm.jagged_dense_elementwise_mul(values, [offsets], dense)[0],
            torch.ops.fbgemm.jagged_dense_bmm(values, offsets, padded[:, :3].contiguous(), 4)[0],
        ]
        return torch.cat(rows, 1), padded + column[:, :, None]


def drawn(lengths):
    values = np.random.default_rng(lengths).standard_normal((sum(lengths), 3), np.float32)
    return {"values": values, "lengths": np.array(lengths)}


def tensors(inputs):
    return tuple(map(torch.from_numpy, inputs.values()))


def engine_of(model, kind, folder):
    example, path = drawn([2, 4, 0, 1]), folder / "model.onnx"
    options = {"backend": "torch", "max_num_tokens": 64, "max_batch_size": 8}
    if kind == "saved":
        torch.jit.save(torch.jit.script(model), path := folder / "model.pt")
        options["samples"] = example
    else:
        dynamo = kind == "default exporter"
        shapes = {"dynamic_shapes": [*AXES.values()]} if dynamo else {"dynamic_axes": AXES}
        torch.onnx.export(
            model, tensors(example), path, input_names=[*AXES], dynamo=dynamo, **shapes
        )
    return load_engine(build_engine(path, **options), device="cpu")


KINDS = ["default exporter", "older exporter", "saved"]


@pytest.mark.parametrize("kind", KINDS)
def test_fbgemms_ops_give_fbgemms_answers(fbgemm, kind, tmp_path):
    engine = engine_of(Jagged().eval(), kind, tmp_path)
    assert engine.config.plugins["lengths_to_offsets"] == 1
    assert engine.config.check.batchable, engine.config.notes
    # The third sequence is longer than the padded length.
    inputs = drawn([0, 3, 6, 0, 4, 1])
    found = [*map(torch.from_numpy, engine.run(inputs).values())]
    torch.testing.assert_close(found, [*Jagged()(*tensors(inputs))])


def test_two_jagged_axes_are_refused(fbgemm, tmp_path):
    def nested(values, outer, inner):
        return fbgemm.jagged_to_padded_dense(values, [outer, inner], [2, 2])

    inputs = {"values": np.ones((3, 2), np.float32), "a": offsets_of([2]), "b": offsets_of([1, 2])}
    with pytest.raises(ValueError, match="it has 2 jagged axes but Serrate's ops have one"):
        export(tmp_path, nested, inputs, ["rows", "a", "b"])


def test_compiled_calls_stay_fbgemms(fbgemm):
    cumsum = torch.compile(lambda x: fbgemm.asynchronous_complete_cumsum(x), backend="aot_eager")
    # Ours takes only vectors.
    assert cumsum(torch.tensor([[1, 2], [3, 4]])).tolist() == [[0, 1, 3], [0, 3, 7]]


class Attention(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.causal = causal

    def forward(self, values, lengths):
        x, offsets = values[:, None], torch.ops.tensorrt_llm.lengths_to_offsets(lengths)
        return torch.ops.hstu.hstu_mha(
            8, 0.5, x, 2 * x, x + 1, offsets, self.causal, None, None,
            0, 0, 0, None, None, None, False, False,
        )  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_metas_attention_becomes_ours(kind, tmp_path):
    """Meta's library needs a GPU, so the op has the builder's own definition."""
    define_hstu_mha()
    engine, inputs = engine_of(Attention().eval(), kind, tmp_path), drawn([5, 0, 3])
    assert engine.config.plugins["hstu_mha"] == 1
    parts = torch.from_numpy(inputs["values"]).split([5, 0, 3])
    expected = torch.cat([nn.functional.silu(x @ x.T).tril() @ (x + 1) / 8 for x in parts])
    (found,) = engine.run(inputs).values()
    torch.testing.assert_close(torch.from_numpy(found)[:, 0], expected)


class Scaled(nn.Module):
    def forward(self, values, lengths):
        x, offsets = values[:, None], torch.ops.tensorrt_llm.lengths_to_offsets(lengths)
        scale = values[:, 0].sigmoid()
        # A window of 1, which the last 3 rows do not have, and 2 rows of context.
        return torch.ops.hstu.hstu_mha(
            8, 0.5, x, 2 * x, x + 1, offsets, True, None, scale,
            1, 3, 2, None, None, None, False, False,
        )  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_metas_scale_and_full_rows_reach_ours(kind, tmp_path):
    define_hstu_mha()
    engine, inputs = engine_of(Scaled().eval(), kind, tmp_path), drawn([9, 0, 3])
    expected = [
        (nn.functional.silu(x @ x.T) * hstu_mask(len(x), None, 1, 2, full=3))
        @ (x + 1)
        * x[:, :1].sigmoid()
        for x in torch.from_numpy(inputs["values"]).split([9, 0, 3])
    ]
    (found,) = engine.run(inputs).values()
    torch.testing.assert_close(torch.from_numpy(found)[:, 0], torch.cat(expected))


def test_attention_that_ours_lacks_is_refused(tmp_path):
    define_hstu_mha()
    with pytest.raises(BuildError, match="Serrate's hstu_mha needs causal to be 1"):
        engine_of(Attention(causal=False).eval(), "saved", tmp_path)


FBGEMM_FIRST = """
import io, torch, fbgemm_gpu, serrate.plugins
class Model(torch.nn.Module):
    def forward(self, lengths):
        return torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
torch.onnx.export(Model(), (torch.tensor([1, 2]),), file := io.BytesIO(), dynamo=False)
assert b"lengths_to_offsets" in file.getvalue()
"""


def test_fbgemm_may_be_imported_first(fbgemm):
    result = subprocess.run([sys.executable, "-c", FBGEMM_FIRST], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
