"""A KeyedJaggedTensor's values and lengths as a request: built, checked, merged, cut and padded."""

import numpy as np
import onnx
import pytest
import torch
from support.models.jagged import TABLE, export, ops
from support.models.keyed import ROWS, Keyed, answer, assert_like_torch, users
from support.tensorrt import needs_any, needs_rtx, notes_of

from serrate.engine_builder import BuildError, InputError, build_engine, load_engine
from serrate.engine_builder.batching.plan import Planner
from serrate.engine_builder.config import Range
from serrate.engine_builder.graph.files import read_graph
from serrate.engine_builder.runtime.runners.whole import RowPadding
from serrate.engine_builder.sources.bags.replace import replace_bags
from serrate.engine_builder.sources.onnx_file import read_source

pytestmark = pytest.mark.filterwarnings("ignore")
LIMITS = {"max_batch_size": 12, "max_num_tokens": 200}
TYPES = {"fp32": torch.float32, "fp16": torch.float16}


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    return Keyed().export(tmp_path_factory.mktemp("apart") / "model.onnx")


@pytest.fixture(scope="module")
def batched(tmp_path_factory):
    return Keyed(batched=True).export(tmp_path_factory.mktemp("batched") / "model.onnx")


@pytest.fixture(scope="module", params=["apart", "batched"])
def engine(request):
    path = build_engine(request.getfixturevalue(request.param), backend="torch", **LIMITS)
    with load_engine(path, device="cpu") as engine:
        yield engine


def test_one_op_pools_all_features_and_the_batch_counts_users(engine):
    config = engine.config
    assert config.plugins == {"lengths_to_offsets": 1, "table_batched_embedding_bag": 1}
    assert config.check.batchable and config.rows_are_independent, config.notes
    assert engine.slow_steps() == []
    assert (config.limits.dims["bags"].min, config.limits.dims["bags"].max) == (3, 36)
    for inputs in (users(12), users(1), users(3, longest=0)):
        assert_like_torch(engine.run(inputs)["y"], inputs)


def test_requests_merge_within_each_feature_and_are_cut_by_user(engine):
    planner, requests = Planner(engine.config), [users(2), users(1, longest=0), users(5)]
    merger = planner.merger
    sizes = [merger.layout.sizes(inputs) for inputs in requests]
    shares = merger.split(engine.run(merger.merge(requests)), sizes)
    for inputs, share in zip(requests, shares, strict=True):
        assert_like_torch(share["y"], inputs)
    pieces = list(planner.plan(large := users(30, longest=14)).pieces)
    assert len(pieces) > 2 and sum(piece.load.sequences for piece in pieces) == 30
    assert_like_torch(merger.join([engine.run(piece.inputs) for piece in pieces])["y"], large)


def test_bad_requests_are_refused_by_name(engine):
    inputs = users(4)
    with pytest.raises(InputError, match="'lengths' has 11 entries but needs 3 for each user"):
        engine.run(inputs | {"lengths": inputs["lengths"][1:]})
    with pytest.raises(InputError, match="'dense' describes 3 sequences but 'lengths' describes 4"):
        engine.run(inputs | {"dense": inputs["dense"][1:]})
    first = inputs["lengths"][:4].sum()
    for wrong in (ROWS[1], -1):
        inputs["values"][first] = wrong
        with pytest.raises(InputError, match=rf"{wrong} at \[{first}\].* feature 1, .* 0 to 6"):
            Planner(engine.config).plan(inputs)


def test_limits_are_rounded_to_whole_users(batched, tmp_path):
    shapes = {"min_shapes": "lengths:4", "opt_shapes": "lengths:8", "max_shapes": "lengths:10"}
    config = load_engine(build_engine(batched, tmp_path / "e", no_check=True, **shapes)).config
    assert config.limits.dims["bags"] == Range(6, 6, 9)
    with pytest.raises(BuildError, match="'bags' was given the sizes 4 to 5 but has 3 entries for"):
        build_engine(batched, min_shapes="lengths:4", max_shapes="lengths:5")


def test_short_bags_stay_accurate_in_an_fp16_engine_that_takes_long_ones(batched, tmp_path):
    options = {"backend": "torch", "precision": "fp16"}
    engine = load_engine(build_engine(batched, tmp_path / "e", **options), device="cpu")
    exact = answer(inputs := users(9, longest=1))
    error = (torch.from_numpy(engine.run(inputs)["y"]) - exact).norm()
    assert error <= 2 * (answer(inputs, torch.float16) - exact).norm()


def pool(ids, offsets, weights=None):
    return ops.table_batched_embedding_bag([TABLE, TABLE[:9]], ids, offsets, "sum", weights)


def weighted(lengths):
    random, count = np.random.default_rng(np.ravel(lengths)), np.sum(lengths)
    return {
        "ids": random.integers(9, size=count),
        "offsets": np.append(0, lengths).cumsum(),
        "weights": random.standard_normal(count, np.float32),
    }


def built(function, folder):
    source = export(folder, function, weighted([[1, 2], [3, 0]]), ["rows", "entries", "rows"])
    return build_engine(source, backend="torch", **LIMITS)


def test_offsets_and_weights_go_by_feature_too(tmp_path):
    path = built(lambda ids, offsets, weights: pool(ids, offsets, weights.abs()), tmp_path)
    engine = load_engine(path, device="cpu")
    assert engine.config.check.batchable and engine.config.rows_are_independent
    merger = Planner(engine.config).merger
    requests = [weighted([[2, 0, 1], [1, 1, 4]]), weighted([[3], [2]])]
    merged = merger.merge(requests)
    assert merged["offsets"].tolist() == [0, 2, 2, 3, 6, 7, 8, 12, 14]
    whole = engine.run(merged)["y"]
    np.testing.assert_allclose(whole, np.concatenate([engine.run(r)["y"] for r in requests]))
    for part, request in zip(merger.cuts(merged, [0, 3, 4]), requests, strict=True):
        np.testing.assert_equal(part, request)
    padding = RowPadding(read_graph(path / "graph.onnx"), engine.config)
    padded = padding.padded([*map(torch.from_numpy, merged.values())], {"rows": 14, "entries": 13})
    found = engine.run(dict(zip(merged, padded, strict=True)))["y"]
    np.testing.assert_allclose(found, np.pad(whole, ((0, 2), (0, 0))))


def test_ids_that_two_ops_read_must_fit_both_tables(tmp_path):
    def twice(ids, offsets, weights):
        swapped = ops.table_batched_embedding_bag([TABLE[:9], TABLE], ids, offsets)
        return pool(ids, offsets, weights) + swapped

    engine, inputs = load_engine(built(twice, tmp_path), device="cpu"), weighted([[2, 1], [0, 3]])
    expected = twice(*map(torch.from_numpy, inputs.values()))
    torch.testing.assert_close(torch.from_numpy(engine.run(inputs)["y"]), expected)
    for at, feature in ((0, 0), (5, 1)):
        with pytest.raises(InputError, match=f"table of feature {feature}, so .* 0 to 8"):
            engine.run(inputs | {"ids": np.where(np.arange(6) == at, 9, 0)})


def test_spare_users_are_added_to_each_feature(batched):
    path = build_engine(batched, batched.parent / "padded", backend="torch", **LIMITS)
    engine, inputs = load_engine(path, device="cpu"), users(3)
    sizes = {"users": 8, "bags": 24, "ids": len(inputs["values"])}
    padding = RowPadding(read_graph(path / "graph.onnx"), engine.config)
    padded = padding.padded([*map(torch.from_numpy, inputs.values())], sizes)
    assert_like_torch(engine.run(dict(zip(inputs, padded, strict=True)))["y"][:3], inputs)


NEAR_MISSES = {
    "has no one axis whose size is the sum": lambda ids, offsets, weights: (
        weights[:, None] * TABLE[ids] + 0 * pool(ids, offsets).sum()
    ),
    "computes with a place|does not line its operands up": lambda ids, offsets, weights: pool(
        ids, offsets, weights * torch.arange(ids.shape[0])
    ),
    "works along the axis of the requests": lambda ids, offsets, weights: pool(
        ids, offsets, weights.cumsum(0)
    ),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_rows_that_are_read_in_their_order_do_not_merge(reason, tmp_path):
    config = load_engine(built(NEAR_MISSES[reason], tmp_path)).config
    (note,) = (note for note in config.notes if note.startswith("merging: off"))
    assert any(part in note for part in reason.split("|")) and not config.check.batchable


def test_features_that_are_split_by_other_totals_stay_apart(apart, tmp_path):
    model = onnx.load(apart)
    split = next(node for node in model.graph.node if "values" in node.input)
    joined = next(node for node in model.graph.node if split.input[1] in node.output)
    joined.input[:] = joined.input[::-1]
    onnx.save(model, path := tmp_path / "swapped.onnx")
    graph, _, notes, _ = replace_bags(read_source(path), has_samples=False)
    assert [node.op for node in graph.nodes].count("Loop") == 3
    assert all("is left as written" in note for note in notes)


def test_a_trace_that_froze_the_split_is_named(tmp_path, caplog):
    example, axes = users(4), ["users", "ids", "bags"]
    model = Keyed().requires_grad_(False)
    notes = replace_bags(read_source(export(tmp_path, model, example, axes)), False).notes
    assert "froze how many ids each feature has" in notes[0] and "dynamo=True" in caplog.text


@pytest.mark.parametrize(("kind", "least", "most"), [("int8", 1e-4, 0.02), ("int4", 0.02, 0.3)])
def test_quantized_tables_report_how_far_outputs_move(apart, kind, least, most, tmp_path):
    inputs = users(12)
    path = build_engine(apart, tmp_path / "e", table_quantization=kind, samples=inputs, **LIMITS)
    engine, exact = load_engine(path, device="cpu"), answer(inputs)
    moved = float((torch.from_numpy(engine.run(inputs)["y"]) - exact).norm() / exact.norm())
    notes = engine.config.notes
    reported = next(note for note in notes if note.startswith("tables: quantizing moves y by"))
    assert least < moved < most
    assert float(reported.split()[5].removesuffix("%;")) == pytest.approx(100 * moved, abs=2e-3)
    assert any(note.startswith(f"tables: 3 of 3 in {kind}") for note in notes)
    assert engine.config.check.batchable and engine.config.rows_are_independent


def test_a_single_bag_is_quantized_as_pytorch_does_and_a_maximum_is_not(tmp_path):
    other = TABLE + 1

    def bags(ids, lengths):
        offsets = ops.lengths_to_offsets(lengths)
        most = ops.jagged_embedding_bag(other, ids, offsets, "max")
        return torch.cat([ops.jagged_embedding_bag(TABLE, ids, offsets), most], 1)

    inputs = {"ids": np.arange(9), "lengths": np.array([4, 0, 5])}
    source = export(tmp_path, bags, inputs, ["rows", "users"])
    engine = load_engine(build_engine(source, table_quantization="int8", **LIMITS), device="cpu")
    notes = "\n".join(engine.config.notes)
    assert "1 of 2 in int8" in notes and "other than by a sum or a mean" in notes
    assert engine.config.check.batchable and engine.config.rows_are_independent
    packed = torch.ops.quantized.embedding_bag_byte_prepack(TABLE)
    pool = torch.ops.quantized.embedding_bag_byte_rowwise_offsets
    expected = pool(packed, torch.arange(9), torch.tensor([0, 4, 4]))
    torch.testing.assert_close(torch.from_numpy(engine.run(inputs)["y"][:, :8]), expected)


def test_quantization_needs_a_table(tmp_path):
    source = export(tmp_path, lambda ids: TABLE[ids], {"ids": np.arange(3)}, ["rows"])
    with pytest.raises(BuildError, match=r"has no table to store \(the model has no embedding bag"):
        build_engine(source, table_quantization="int8")


def test_quantized_tables_in_a_narrow_engine(batched, tmp_path):
    options = {"backend": "torch", "precision": "bf16", "table_quantization": "int8"}
    check = load_engine(build_engine(batched, tmp_path / "e", **options, **LIMITS)).config.check
    assert check.status == "passed" and check.errors["y"].own is not None


@needs_rtx
def test_tensorrt_takes_every_other_node(apart, tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    path = build_engine(apart, tmp_path / "e", backend="tensorrt", precision="fp16", **LIMITS)
    assert list(path.glob("*.plan"))
    assert "torch backend" not in notes_of(path) and "ONNX Runtime" not in notes_of(path)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("source", "backend", "precision"),
    [
        ("batched", "torch", "fp32"),
        ("apart", "torch", "fp16"),
        pytest.param("batched", "tensorrt", "fp16", marks=needs_any),
    ],
)
def test_on_a_gpu_requests_replay_from_row_buckets(
    source, backend, precision, request, tmp_path, monkeypatch
):
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path / "cache"))
    options = {"backend": backend, "precision": precision, **LIMITS}
    path = build_engine(request.getfixturevalue(source), tmp_path / "e", **options)
    with load_engine(path) as engine:
        assert engine.slow_steps() == [] and engine.config.check.batchable
        for inputs in [users(5), users(3, longest=0), users(12), users(6)] * 4:
            assert_like_torch(engine.run(inputs)["y"], inputs, TYPES[precision])
        assert engine.graph_count


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_on_a_gpu_quantized_tables_give_the_cpus_answers(batched, kind, tmp_path):
    path = build_engine(batched, tmp_path / "e", backend="torch", table_quantization=kind, **LIMITS)
    with load_engine(path) as on_gpu, load_engine(path, device="cpu") as on_cpu:
        allowed = on_gpu.config.check.errors["y"].allowed
        for inputs in [users(7)] * 4:
            found, expected = (engine.run(inputs)["y"] for engine in (on_gpu, on_cpu))
            assert np.linalg.norm(found - expected) <= 2 * allowed * np.linalg.norm(expected)


def test_a_constant_length_for_each_user_merges(tmp_path):
    def padded(ids):
        return ops.jagged_to_padded_dense(
            TABLE[ids], ops.lengths_to_offsets(torch.ones_like(ids)), 2
        )

    source = export(tmp_path, padded, {"ids": np.arange(3)}, ["users"])
    config = load_engine(build_engine(source)).config
    assert config.check.batchable, config.notes
