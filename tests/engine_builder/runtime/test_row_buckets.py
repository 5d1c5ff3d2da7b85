"""Which models may be padded to a bucket of rows, and the CUDA graphs of those that may."""

import numpy as np
import pytest
import torch
from support.models.jagged import (
    TABLE,
    assert_two_sides,
    export,
    export_two_sides,
    offsets_of,
    ops,
    two_sides_inputs,
)

from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.format.folder import GRAPH
from serrate.engine_builder.format.layout import BatchLayout
from serrate.engine_builder.graph.files import read_graph
from serrate.engine_builder.runtime.cuda_graphs.buckets import RowBuckets

IDS, OFFSETS = np.array([3, 1, 4, 1, 5]), offsets_of([2, 0, 3])


def engine_with(folder, after):
    """The model pools bags, then calls after(pooled, rows)."""

    def model(ids, offsets):
        return after(ops.jagged_embedding_bag(TABLE, ids, offsets), TABLE[ids])

    source = export(folder, model, {"ids": IDS, "offsets": OFFSETS}, ("rows", "entries"))
    return load_engine(build_engine(source, max_num_tokens=512)), model


def assert_runs_as(engine, model, *arrays):
    tensors = [torch.from_numpy(array) for array in arrays]
    inputs = {info.name: x for info, x in zip(engine.config.inputs, tensors, strict=True)}
    # On a GPU the third run replays a graph.
    for _ in range(3):
        torch.testing.assert_close(engine.run(inputs)["y"], model(*tensors))


@pytest.mark.parametrize(
    "after",
    [
        lambda pooled, rows: (pooled @ TABLE.T).softmax(1),
        lambda pooled, rows: pooled.cumsum(0)[:, 2:].amax(1),
    ],
    ids=["within rows", "from earlier rows"],
)
def test_rows_that_ignore_later_ones_are_bucketed(tmp_path, after):
    engine, model = engine_with(tmp_path, after)
    assert "jagged: rows are independent, so CUDA graphs go by row bucket" in engine.config.notes
    assert_runs_as(engine, model, IDS, OFFSETS)


@pytest.mark.parametrize(
    ("after", "reason"),
    [
        (lambda pooled, rows: pooled - rows.mean(0), "ReduceMean"),
        (lambda pooled, rows: pooled.softmax(0), "Softmax"),
        (lambda pooled, rows: pooled.flip(0), "Slice"),
        (lambda pooled, rows: pooled + pooled[-1], "Gather"),
        (lambda pooled, rows: pooled / rows.shape[0], "Div"),
        (lambda pooled, rows: torch.cat([pooled, rows]), "Concat"),
        (lambda pooled, rows: pooled @ rows.T, "not [rows, fixed sizes]"),
    ],
    ids=["mean", "softmax", "flip", "last", "count", "cat", "pairs"],
)
def test_a_model_that_would_see_the_padding_keeps_exact_shapes(tmp_path, after, reason):
    engine, model = engine_with(tmp_path, after)
    (note,) = (note for note in engine.config.notes if "CUDA graphs go by exact shape" in note)
    assert reason in note and not engine.config.rows_are_independent
    assert_runs_as(engine, model, IDS, OFFSETS)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    source = export_two_sides(tmp_path_factory.mktemp("two_sides"))
    return build_engine(source, backend="torch", max_num_tokens=4096)


@pytest.mark.gpu
def test_one_graph_serves_a_bucket_of_both_inputs(path):
    engine = load_engine(path)
    nearby = [([40, 20], [9, 1]), ([1], [64]), ([3] * 8, [0, 5] * 4), ([0, 0], [2, 0]), ([7], [0])]
    for seed, lengths in enumerate(nearby):
        inputs = two_sides_inputs(*lengths, seed)
        assert_two_sides(engine.run(inputs), inputs)
        assert engine.graph_count == min(seed, 1)


def test_only_a_slightly_larger_bucket_stands_in(path):
    engine = load_engine(path)
    rows = RowBuckets(read_graph(path / GRAPH), BatchLayout.of(engine.config), 0, False, None)

    def bucket(left, right, sequences):
        lengths = ([total] + [0] * (sequences - 1) for total in (left, right))
        return rows.bucket(engine.validate(two_sides_inputs(*lengths)))

    wanted, near, nearest = bucket(512, 512, 8), bucket(640, 640, 8), bucket(640, 512, 16)
    unfit = [bucket(896, 384, 8), bucket(768, 640, 8), bucket(512, 512, 32)]
    assert rows.stand_in(wanted, unfit) is None
    assert rows.stand_in(wanted, [*unfit, near]) == near
    assert rows.stand_in(wanted, [near, nearest, *unfit]) == nearest
    assert rows.stand_in(nearest, [near]) is None


@pytest.mark.gpu
def test_a_bucket_borrows_a_larger_graph_until_it_is_common(path):
    engine = load_engine(path)
    larger, smaller = two_sides_inputs([640], [512]), two_sides_inputs([500, 12], [3, 500])
    for inputs, runs, graphs in ((larger, 2, 1), (smaller, 64, 1), (smaller, 2, 2)):
        for _ in range(runs):
            assert_two_sides(engine.run(inputs), inputs)
        assert engine.graph_count == graphs


@pytest.mark.gpu
def test_many_sizes_share_few_graphs_and_results_outlive_later_runs(path):
    engine, random = load_engine(path), np.random.default_rng(0)
    draws = [random.integers(0, 30, (2, random.integers(1, 17))) for _ in range(300)]
    draws += [[[4096], [4096]], [[64] * 64, [1] * 64]] * 3
    requests = [two_sides_inputs(*lengths, seed) for seed, lengths in enumerate(draws)]
    results = [engine.run({k: torch.from_numpy(v).cuda() for k, v in r.items()}) for r in requests]
    for result, request in zip(results, requests, strict=True):
        assert_two_sides({name: value.cpu().numpy() for name, value in result.items()}, request)
    assert 4 < engine.graph_count < 40


@pytest.mark.gpu
def test_nan_left_in_spare_rows_reaches_no_later_run(path):
    engine, poisoned = load_engine(path), two_sides_inputs([30, 30], [30, 30])
    poisoned["values"][:] = np.nan
    for _ in range(3):
        engine.run(poisoned)
    inputs = two_sides_inputs([1, 0], [0, 1])
    assert_two_sides(engine.run(inputs), inputs)
    assert engine.graph_count == 1


@pytest.mark.parametrize("change", [-1, 3])
def test_a_model_that_counts_rows_for_an_empty_sequence(tmp_path, change):
    def model(ids, lengths):
        whole = ops.jagged_embedding_bag(TABLE, ids, ops.lengths_to_offsets(lengths))
        changed = ops.lengths_to_offsets((lengths + change).clamp(max=1))
        return whole + ops.jagged_embedding_bag(TABLE, ids, changed)

    inputs = {"ids": IDS, "lengths": np.array([2, 1, 2])}
    source = export(tmp_path, model, inputs, ("rows", "users"))
    engine = load_engine(build_engine(source, samples=inputs, max_num_tokens=512))
    assert engine.config.rows_are_independent
    assert_runs_as(engine, model, *inputs.values())
