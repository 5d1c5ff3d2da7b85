"""Whether models of target attention and of HSTU merge and take row buckets."""

import numpy as np
import onnx
import pytest
import torch
from support.models.jagged import TABLE, export, offsets_of, ops

from serrate.engine_builder import InputError, build_engine, load_engine

RANDOM = np.random.default_rng(0)
BUCKETS = "jagged: rows are independent, so CUDA graphs go by row bucket"


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def built(folder, function, extra, axes, **options):
    inputs = {"x": floats(7, 8), "offsets": offsets_of([3, 4])} | extra
    source = export(folder, function, inputs, ("rows", "entries", *axes))
    limits = {"max_batch_size": 4, "max_num_tokens": 32}
    return load_engine(build_engine(source, backend="torch", **limits, **options)), inputs


def merging_of(engine):
    notes = [note for note in engine.config.notes if note.startswith("merging: off")]
    assert engine.config.check.batchable == (not notes)
    return "".join(notes)


def test_target_attention_merges_and_takes_buckets(tmp_path):
    def model(x, offsets, targets):
        scores = (x * ops.jagged_broadcast(targets, offsets, x.shape[0])).sum(1, keepdim=True)
        return ops.jagged_sum(x * ops.jagged_softmax(scores, offsets), offsets)

    engine, _ = built(tmp_path, model, {"targets": floats(2, 8)}, ["users"])
    with engine:
        assert not merging_of(engine) and BUCKETS in engine.config.notes


def test_hstu_with_timestamps_and_new_rows_merges_and_takes_buckets(tmp_path):
    def model(x, offsets, times, targets, newest):
        x = ops.add_timestamp_positional_embeddings(x, offsets, times, TABLE, TABLE, 1.0, targets)
        x, bias = x.reshape(-1, 1, 8), (TABLE[:7, 0], TABLE[0], times)
        x = ops.hstu_mha(1, 0.5, x, x, x, offsets, None, 0, 0, torch.tensor(0.1), 0, *bias)
        last = ops.delta_hstu_mha(8, 0.5, newest.reshape(-1, 1, 8), x, x, offsets)
        return last.reshape(-1, 16)

    extra = {"times": np.arange(7) * 500, "targets": np.array([1, 0]), "newest": floats(2, 16)}
    engine, inputs = built(tmp_path, model, extra, ["rows", "users", "users"])
    with engine:
        assert not merging_of(engine) and BUCKETS in engine.config.notes
        with pytest.raises(InputError, match="'targets'"):
            engine.run(inputs | {"targets": np.array([4, 0])})


def scaled_by_the_batch(x, offsets):
    x = x.reshape(-1, 1, 8)
    return ops.hstu_mha(
        1, 0.5, x, x, x, offsets, attn_scale=1 / (offsets[1:] - offsets[:-1]).max().float()
    )


def as_many_queries_as_rows(x, offsets):
    x = x.reshape(-1, 1, 8)
    return ops.delta_hstu_mha(8, 0.5, x, x, x, offsets)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (scaled_by_the_batch, "makes one value from all the requests"),
        (as_many_queries_as_rows, "rows for each sequence may differ"),
    ],
)
def test_what_ties_requests_together_stops_both(tmp_path, model, reason):
    inputs = {"x": floats(6, 8), "offsets": offsets_of([3, 3])}
    engine, _ = built(tmp_path, model, inputs, [], no_check=True)
    with engine:
        assert reason in merging_of(engine) and BUCKETS not in engine.config.notes


def test_a_scale_from_lengths_stays_in_fp32_while_the_attention_goes_narrow(tmp_path):
    def model(x, offsets):
        return scaled_by_the_batch(x @ TABLE[:8], offsets) + 1

    engine, _ = built(tmp_path, model, {}, [], precision="bf16")
    with engine:
        graph = onnx.load(engine.path / "graph.onnx", load_external_data=False).graph
    types = {info.name: info.type.tensor_type.elem_type for info in graph.value_info}
    (node,) = (node for node in graph.node if node.op_type == "hstu_mha")
    q, scale = node.input[0], node.input[5]
    assert (types[q], types[scale]) == (onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT)
