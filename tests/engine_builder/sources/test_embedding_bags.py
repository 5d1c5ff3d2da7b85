"""`nn.EmbeddingBag` becomes our op, from both exporters and from a saved module."""

import numpy as np
import onnx
import pytest
import torch
from support.models.jagged import TABLE, ops
from support.models.jagged import export as export_function
from torch import nn

from serrate.engine_builder import InputError, build_engine, load_engine
from serrate.engine_builder.batching.plan import Planner
from serrate.engine_builder.graph.evaluate import Session
from serrate.engine_builder.runtime.cuda_graphs.buckets import RowBuckets
from serrate.engine_builder.runtime.runners.whole import RowPadding
from serrate.engine_builder.sources.bags.replace import replace_bags
from serrate.engine_builder.sources.onnx_file import read_source

pytestmark = pytest.mark.filterwarnings("ignore")
ITEMS, PADDING = 12, 2
AXES = {
    "ids": {0: "rows"},
    "starts": {0: "users"},
    "weights": {0: "rows"},
    "tags": {0: "tag_rows"},
    "offsets": {0: "entries"},
    "matrix": {0: "users", 1: "width"},
}


class Bags(nn.Module):
    """Each mode with starts, with offsets and with a matrix, with and without a padding id."""

    def __init__(self, paddings):
        super().__init__()
        torch.manual_seed(0)
        self.kinds = nn.ModuleList(
            Kinds(mode, padding) for padding in paddings for mode in ("sum", "mean", "max")
        )

    def forward(self, ids, starts, weights, tags, offsets, matrix):
        pooled = [kinds(ids, starts, weights, tags, offsets, matrix) for kinds in self.kinds]
        return torch.cat(pooled, 1)


class Kinds(nn.Module):
    def __init__(self, mode, padding):
        super().__init__()
        self.is_sum = mode == "sum"
        # A given weight keeps its row at the padding id, which must then be left out.
        settings = {"mode": mode, "padding_idx": padding, "_weight": torch.randn(ITEMS, 4)}
        self.open = nn.EmbeddingBag(ITEMS, 4, **settings)
        self.closed = nn.EmbeddingBag(ITEMS, 4, include_last_offset=True, **settings)

    def forward(self, ids, starts, weights, tags, offsets, matrix):
        first = self.open(ids, starts, weights if self.is_sum else None)
        return torch.cat([first, self.closed(tags, offsets), self.open(matrix)], 1)


def drawn(lengths, tag_lengths, width=3):
    random = np.random.default_rng(lengths)
    ids = random.integers(ITEMS, size=sum(lengths))
    ids[:1] = PADDING
    return {
        "ids": ids,
        "starts": np.cumsum([0, *lengths[:-1]]),
        "weights": random.standard_normal(len(ids), np.float32),
        "tags": random.integers(ITEMS, size=sum(tag_lengths)),
        "offsets": np.cumsum([0, *tag_lengths]),
        "matrix": random.integers(ITEMS, size=(len(lengths), width)),
    }


EXAMPLE = drawn([2, 3, 0, 2], [1, 4, 3, 1])


def tensors(inputs):
    return tuple(map(torch.from_numpy, inputs.values()))


def export(model, inputs, path, dynamo):
    axes = {name: AXES[name] for name in inputs}
    shapes = {"dynamic_shapes": [*axes.values()]} if dynamo else {"dynamic_axes": axes}
    names = {"input_names": list(inputs), "output_names": ["output"]}
    torch.onnx.export(model, tensors(inputs), path, dynamo=dynamo, verbose=False, **names, **shapes)
    return path


@pytest.fixture(scope="module", params=["default exporter", "older exporter", "saved"])
def built(request, tmp_path_factory):
    folder, kind = tmp_path_factory.mktemp("bags"), request.param
    # PyTorch's older exporter refuses a padding id.
    model = Bags([None] if kind == "older exporter" else [None, PADDING]).eval()
    options = {"backend": "torch", "max_batch_size": 6, "max_num_tokens": 40}
    if kind == "saved":
        torch.jit.save(torch.jit.script(model), source := folder / "bags.pt")
        options["samples"] = EXAMPLE
    else:
        source = export(model, EXAMPLE, folder / "bags.onnx", kind == "default exporter")
    with load_engine(build_engine(source, **options), device="cpu") as engine:
        yield model, engine


def assert_like_torch(model, inputs, found):
    with torch.no_grad():
        torch.testing.assert_close(torch.as_tensor(found), model(*tensors(inputs)))


def test_every_bag_becomes_the_op_and_its_inputs_are_jagged(built):
    model, engine = built
    notes = engine.config.notes
    assert f"embedding bags: {3 * len(model.kinds)} became jagged_embedding_bag" in notes
    assert "jagged: starts holds the starts of ids, weights" in notes
    assert "jagged: offsets holds the offsets of tags" in notes
    assert engine.config.check.batchable, notes


@pytest.mark.parametrize("lengths", [([1, 0, 9, 4, 0], [0, 3, 0, 1, 8]), ([5], [1])], ids=str)
def test_answers_are_pytorchs_at_other_sizes(built, lengths):
    model, engine = built
    inputs = drawn(*lengths, width=5)
    assert_like_torch(model, inputs, engine.run(inputs)["output"])


def test_requests_merge_and_are_cut(built):
    model, engine = built
    planner = Planner(engine.config)
    merger, requests = planner.merger, [drawn([3, 0], [1, 2]), drawn([0, 4, 1], [2, 0, 2])]
    sizes = [merger.layout.sizes(inputs) for inputs in requests]
    shares = merger.split(engine.run(merger.merge(requests)), sizes)
    for inputs, share in zip(requests, shares, strict=True):
        assert_like_torch(model, inputs, share["output"])
    large = drawn([30, 0, 20, 1, 2, 3, 4, 0, 5], [1, 2, 3, 0, 5, 6, 7, 8, 9])
    parts = [engine.run(piece.inputs) for piece in planner.plan(large).pieces]
    assert len(parts) > 1
    assert_like_torch(model, large, merger.join(parts)["output"])


@pytest.mark.parametrize(
    ("starts", "message"),
    [([1, 2, 5, 5], "starts at 1"), ([0, 5, 2, 5], "falls from 5"), ([0, 2, 5, 8], "only 7 rows")],
)
def test_bad_starts_are_refused(built, starts, message):
    with pytest.raises(InputError, match=f"'starts' .*{message}"):
        built[1].run(EXAMPLE | {"starts": np.array(starts)})


def one_bag(folder, dynamo):
    inputs = {name: EXAMPLE[name] for name in ("ids", "starts")}
    model = nn.EmbeddingBag(ITEMS, 4, mode="mean").eval()
    return model, export(model, inputs, folder / "bag.onnx", dynamo)


def test_spare_rows_go_to_a_spare_sequence_and_prelu_keeps_row_buckets(tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.prelu = nn.EmbeddingBag(ITEMS, 4), nn.PReLU(4)

        def forward(self, ids, starts):
            return self.prelu(self.bag(ids, starts))

    model, inputs = Model().eval(), {name: EXAMPLE[name] for name in ("ids", "starts")}
    path = build_engine(export(model, inputs, tmp_path / "m.onnx", False), max_batch_size=16)
    engine = load_engine(path, device="cpu")
    assert engine.config.rows_are_independent
    graph, layout = read_source(tmp_path / "m.onnx"), Planner(engine.config).merger.layout
    rule = RowBuckets(graph, layout, 2**30, False, None)
    assert rule.bucket({"rows": 7, "users": 8}) == {"rows": 64, "users": 16}
    assert rule.bucket({"rows": 7, "users": 16}) is None
    padded = RowPadding(graph, engine.config).padded(tensors(inputs), {"rows": 64, "users": 8})
    found = engine.run(dict(zip(inputs, padded, strict=True)))["output"]
    assert_like_torch(model, inputs, found[:4])
    empty = {"ids": np.zeros(0, np.int64), "starts": np.zeros(2, np.int64)}
    assert engine.run(empty)["output"].tolist() == [[0] * 4] * 2


def test_a_fixed_number_of_starts_leaves_no_room_for_spare_rows(tmp_path):
    model, path = nn.EmbeddingBag(ITEMS, 4).eval(), tmp_path / "m.onnx"
    example = tensors({name: EXAMPLE[name] for name in ("ids", "starts")})
    axes = {"input_names": ["ids", "starts"], "dynamic_axes": {"ids": AXES["ids"]}}
    torch.onnx.export(model, example, path, dynamo=False, **axes)
    assert not load_engine(build_engine(path, max_num_tokens=40)).config.rows_are_independent


STARTS = {
    "less the lengths": lambda n: n.cumsum(0) - n,
    "all but the last": lambda n: torch.cat([n.new_zeros(1), n.cumsum(0)])[:-1],
    "a zero in front": lambda n: torch.cat([n.new_zeros(1), n.cumsum(0)[:-1]]),
    "of fewer lengths": lambda n: torch.cat([n.new_zeros(1), n[:-1].cumsum(0)]),
}


def from_lengths(folder, starts):
    def pool(ids, lengths):
        return nn.functional.embedding_bag(ids, TABLE, starts(lengths), mode="max")

    inputs = {"ids": EXAMPLE["ids"], "lengths": np.array([2, 3, 0, 2])}
    return pool, export_function(folder, pool, inputs, ["rows", "users"])


@pytest.mark.parametrize("name", STARTS)
def test_starts_that_are_summed_from_lengths_make_those_jagged(tmp_path, name):
    pool, path = from_lengths(tmp_path, STARTS[name])
    engine = load_engine(build_engine(path, max_num_tokens=40), device="cpu")
    assert "jagged: lengths holds the lengths of ids" in engine.config.notes
    assert engine.config.check.batchable
    inputs = {"ids": np.arange(9), "lengths": np.array([0, 5, 1, 0, 3, 0])}
    assert_like_torch(pool, inputs, engine.run(inputs)["y"])


def closed(folder, mode):
    def pool(ids, offsets):
        return nn.functional.embedding_bag(ids, TABLE, offsets, mode=mode, include_last_offset=True)

    inputs = {"ids": np.arange(5), "offsets": np.array([0, 2, 5])}
    source = export_function(folder, pool, inputs, ["rows", "entries"])
    return load_engine(build_engine(source, max_batch_size=2, max_num_tokens=40), device="cpu")


SPARE_IDS = {"ids": np.arange(7), "offsets": np.array([0, 1, 4])}


def test_a_sum_passes_over_ids_after_the_last_offset_and_that_request_runs_alone(tmp_path):
    engine = closed(tmp_path, "sum")
    found, planner = engine.run(SPARE_IDS)["y"], Planner(engine.config)
    torch.testing.assert_close(torch.from_numpy(found), torch.stack([TABLE[0], TABLE[1:4].sum(0)]))
    requests = SPARE_IDS, SPARE_IDS | {"ids": np.arange(4)}
    assert [p.key is None for r in requests for p in planner.plan(r).pieces] == [True, False]
    with pytest.raises(InputError, match="this engine takes 2 to 3"):
        planner.plan(SPARE_IDS | {"offsets": np.arange(5)})


def test_a_mean_refuses_them_as_pytorch_and_its_export_disagree(tmp_path):
    with pytest.raises(InputError, match="'offsets' ends at 4 but must end at the number of rows"):
        closed(tmp_path, "mean").run(SPARE_IDS)


def test_offsets_that_another_op_reads_must_end_at_the_last_id(tmp_path):
    def spread(ids, offsets):
        sums = nn.functional.embedding_bag(
            ids, TABLE, offsets, mode="sum", include_last_offset=True
        )
        return ops.jagged_broadcast(sums, offsets, ids.shape[0])

    source = export_function(tmp_path, spread, SPARE_IDS | {"ids": np.arange(4)}, ["rows", "ends"])
    engine = load_engine(build_engine(source, max_num_tokens=40), device="cpu")
    with pytest.raises(InputError, match="'offsets' ends at 4 but must end at the number of rows"):
        engine.run(SPARE_IDS)


def summed(ids, starts):
    return nn.functional.embedding_bag(ids, TABLE, starts, mode="sum")


# The model, its inputs and their first axes.
ODD_STARTS = {
    "for two inputs": (
        lambda ids, tags, starts: summed(ids, starts) - summed(tags, starts),
        {"ids": np.arange(5), "tags": np.arange(3, 9), "starts": np.array([0, 2])},
        ["rows", "tag_rows", "users"],
    ),
    "of a flattened input": (
        lambda ids, starts: summed(ids.flatten(), starts),
        {"ids": np.arange(6).reshape(3, 2), "starts": np.array([0, 3])},
        ["rows", "users"],
    ),
}


@pytest.mark.parametrize("name", ODD_STARTS)
def test_starts_that_divide_no_one_input_build_without_samples(tmp_path, name):
    pool, inputs, axes = ODD_STARTS[name]
    engine = load_engine(build_engine(export_function(tmp_path, pool, inputs, axes)), device="cpu")
    inputs = inputs | {"starts": np.array([0, 0, 1, 4])}
    assert_like_torch(pool, inputs, engine.run(inputs)["y"])


def test_every_bag_of_a_large_batch_may_have_an_id(tmp_path):
    inputs = {"ids": np.arange(20000) % ITEMS, "starts": np.arange(20000)}
    source = export_function(tmp_path, summed, inputs, ["rows", "users"])
    engine = load_engine(build_engine(source, max_batch_size=20000, no_check=True), device="cpu")
    np.testing.assert_array_equal(engine.run(inputs)["y"], TABLE[inputs["ids"]])


def test_offsets_of_another_formula_need_samples(tmp_path):
    graph = read_source(from_lengths(tmp_path, lambda n: (n.cumsum(0) - n) // 2)[1])
    assert replace_bags(graph, has_samples=False).notes[0].endswith("give --samples")
    assert "1 became" in replace_bags(graph, has_samples=True).notes[0]


def test_a_loop_whose_bags_overlap_is_left_alone(tmp_path):
    _, path = one_bag(tmp_path, dynamo=False)
    model = onnx.load(path)
    ends = next(node for node in model.graph.node if node.op_type == "Slice")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([2]), "two"))
    ends.input[1] = "two"
    onnx.save(model, path)
    graph, _, (note,), _ = replace_bags(read_source(path), has_samples=False)
    assert note.endswith("because its bags are not those between each offset and the next")
    assert "Loop" in {node.op for node in graph.nodes}


def test_a_loop_that_fills_empty_bags_with_ones_is_left_alone_and_still_builds(tmp_path):
    _, path = one_bag(tmp_path, dynamo=True)
    model = onnx.load(path)
    (body,) = next(node for node in model.graph.node if node.op_type == "Loop").attribute
    choice = next(node for node in body.g.node if node.op_type == "If")
    (zeros,) = next(item for item in choice.attribute if item.name == "then_branch").g.initializer
    zeros.CopyFrom(onnx.numpy_helper.from_array(np.ones((1, 4), np.float32), zeros.name))
    onnx.save(model, path)
    inputs = {name: EXAMPLE[name] for name in ("ids", "starts")}
    engine = load_engine(build_engine(path, backend="torch", samples=inputs), device="cpu")
    assert any("an empty bag does not give a row of zeros" in n for n in engine.config.notes)
    assert engine.run(inputs)["output"][2].tolist() == [1] * 4


def test_the_check_reads_a_large_table_in_place(tmp_path):
    model = nn.EmbeddingBag(2**17, 32).eval()
    inputs = {"ids": np.array([5, 2**17 - 1, 77]), "starts": np.array([0, 2])}
    graph = read_source(export(model, inputs, tmp_path / "m.onnx", dynamo=False))
    (table,) = (t for t in graph.tensors().values() if t.shape == (2**17, 32))
    table.values = table.values.copy()
    session = Session(graph.nodes, graph.outputs, graph)
    given = [inputs[tensor.name] for tensor in session.inputs]
    assert_like_torch(model, inputs, session(*given)[0])
    # A copy would not see this.
    table.values.fill(0)
    assert not session(*given)[0].any()
