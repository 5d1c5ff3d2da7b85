"""What the builder learns about jagged inputs, and what an engine then refuses."""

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
from torch.nn.functional import pad

from serrate.engine_builder import BuildError, InputError, build_engine, load_engine
from serrate.engine_builder.batching.merge import Merger
from serrate.engine_builder.cli import main

IDS, LENGTHS = np.array([3, 1, 4, 1, 5]), np.array([2, 0, 3])
VALUES = TABLE.numpy()[IDS]
SUMS = np.stack([VALUES[:2].sum(0), 0 * VALUES[0], VALUES[2:].sum(0)])


def dividers(engine):
    rules = engine.config.value_rules
    return {r.tensor: (r.kind, *r.sizes) for r in rules if r.kind in ("offsets", "lengths")}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request, tmp_path_factory):
    source = export_two_sides(tmp_path_factory.mktemp("two_sides"))
    backend = "onnxruntime" if request.param == "cpu" else "torch"
    with load_engine(build_engine(source, backend=backend, max_num_tokens=512)) as engine:
        yield engine


def test_offsets_and_lengths_are_tied_to_their_values(engine):
    assert "jagged: offsets holds the offsets of ids" in engine.config.notes
    assert "jagged: lengths holds the lengths of values" in engine.config.notes
    most = {name: span.max for name, span in engine.config.limits.dims.items()}
    assert most == {"id_rows": 512, "value_rows": 512, "entries": 65, "users": 64}


@pytest.mark.parametrize(
    "lengths", [([2, 0, 5], [1, 0, 0]), ([0, 0], [3, 1]), ([4], [0]), ([0], [0])], ids=str
)
def test_empty_sequences_and_empty_sides(engine, lengths):
    inputs = two_sides_inputs(*lengths)
    assert_two_sides(engine.run(inputs), inputs)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("offsets", [0, 4, 2, 7], r"'offsets' .*decrease"),
        ("offsets", [1, 2, 2, 7], r"'offsets' starts at 1"),
        ("offsets", [0, 2, 2, 6], r"'offsets' ends at 6 but must end at the number of rows, 7"),
        ("offsets", [0, 2, 2, 2**40], rf"'offsets' ends at {2**40}"),
        ("lengths", [1, 1, 1], r"'lengths' adds up to 3 but must add up to the number of rows, 4"),
        ("lengths", [4, -1, 1], r"-1 at \[1\] in 'lengths'"),
        ("lengths", [2**63 - 1, 2**63 - 1, 6], r"at \[0\] in 'lengths'"),
        ("lengths", [1, 3], "'offsets' describes 3 sequences but 'lengths' describes 2"),
        ("ids", [0, 1, 2, 20, 4, 5, 6], r"20 at \[3\] in 'ids'"),
    ],
)
def test_bad_values_are_refused_by_name(engine, name, values, message):
    good = two_sides_inputs([2, 0, 5], [1, 0, 3])
    bad = good | {name: np.array(values)}
    # On a GPU the third call replays a graph, and tensors there are judged after the run.
    for _ in range(3):
        with pytest.raises(InputError, match=message):
            engine.run({key: torch.from_numpy(bad[key]).to(engine.device) for key in bad})
    assert_two_sides(engine.run(good), good)


def test_merged_requests_get_their_own_part_of_each_output(engine):
    assert engine.config.check.batchable
    lengths = [([2, 0], [1, 4]), ([0], [0]), ([5, 1, 1], [0, 0, 2])]
    requests = [two_sides_inputs(*pair, seed) for seed, pair in enumerate(lengths)]
    merger = Merger(engine.config, pad=False)
    merged = merger.merge(requests)
    assert merged["offsets"].tolist() == [0, 2, 2, 2, 7, 8, 9]
    assert merged["lengths"].tolist() == [1, 4, 0, 0, 0, 2]
    parts = merger.split(engine.run(merged), [*map(engine.validate, requests)])
    for part, request in zip(parts, requests, strict=True):
        assert_two_sides(part, request)


def pooling_engine(folder, to_offsets):
    def pool(ids, lengths):
        return ops.jagged_embedding_bag(TABLE, ids, to_offsets(lengths))

    source = export(folder, pool, {"ids": IDS, "counts": LENGTHS}, ("rows", "users"))
    return load_engine(build_engine(source, max_num_tokens=512))


@pytest.mark.parametrize(
    "to_offsets",
    [
        ops.lengths_to_offsets,
        lambda n: ops.lengths_to_offsets(n.int()),
        lambda n: torch.cat([n.new_zeros(1), n.cumsum(0)]),
        lambda n: pad(n.cumsum(0), (1, 0)),
        lambda n: pad(n, (1, 0)).cumsum(0),
    ],
    ids=["the op", "a cast", "cat of cumsum", "pad of cumsum", "cumsum of pad"],
)
def test_lengths_are_seen_through_a_running_total(tmp_path, to_offsets):
    engine = pooling_engine(tmp_path, to_offsets)
    assert dividers(engine) == {"counts": ("lengths", "rows")}
    assert engine.config.check.batchable and engine.config.rows_are_independent
    torch.testing.assert_close(engine.run({"ids": IDS, "counts": LENGTHS})["y"], SUMS)


def test_a_bag_plus_an_input_for_each_user_is_merged(tmp_path):
    def pool(ids, offsets, user):
        return ops.jagged_embedding_bag(TABLE, ids, offsets) + user

    inputs = {"ids": IDS, "offsets": offsets_of(LENGTHS), "user": SUMS}
    inputs = {name: np.asarray(value) for name, value in inputs.items()}
    engine = load_engine(build_engine(export(tmp_path, pool, inputs, ("rows", "posts", "users"))))
    assert engine.config.check.batchable
    merger = Merger(engine.config, pad=False)
    together = engine.run(merger.merge([inputs, inputs]))
    for part in merger.split(together, [engine.validate(inputs)] * 2):
        np.testing.assert_allclose(part["y"], 2 * inputs["user"], atol=1e-5)
    # The largest size spreads its rows over several sequences.
    assert all(sizes["rows"] <= 1024 * sizes["users"] for sizes in engine.config.check.largest)


def test_offsets_from_other_arithmetic_are_checked_as_the_model_runs(tmp_path):
    inputs = {"ids": IDS, "pairs": np.array([1, 0, 1])}

    def pool(ids, pairs):
        return ops.jagged_embedding_bag(TABLE, ids, ops.lengths_to_offsets(2 * pairs))

    source = export(tmp_path, pool, inputs, ("rows", "users"))
    engine = load_engine(build_engine(source, samples=inputs))
    assert "pairs" not in dividers(engine) and not engine.config.check.batchable
    torch.testing.assert_close(engine.run(inputs)["y"][2], VALUES[2:4].sum(0))
    with pytest.raises(InputError, match="ends at 6"):
        engine.run(inputs | {"pairs": np.array([1, 1, 1])})


def test_more_targets_than_rows_are_refused(tmp_path):
    def attend(x, offsets, targets):
        heads = x.reshape(-1, 1, 8)
        return ops.hstu_mha(4, 1.0, heads, heads, heads, offsets, targets)

    inputs = {"x": VALUES, "offsets": offsets_of(LENGTHS), "targets": np.array([2, 0, 1])}
    source = export(tmp_path, attend, inputs, ("rows", "entries", "users"))
    engine = load_engine(build_engine(source, max_num_tokens=512))
    expected = attend(*map(torch.from_numpy, inputs.values())).numpy()
    torch.testing.assert_close(engine.run(inputs)["y"], expected)
    for targets, message in [
        ([2, 1, 1], r"1 at \[1\] in 'targets', but it counts rows of a sequence that has 0"),
        ([-1, 0, 1], r"-1 at \[0\] in 'targets'"),
        ([2, 0], "'targets' has 2 entries but needs one for each of 3 sequences"),
    ]:
        with pytest.raises(InputError, match=message):
            engine.run(inputs | {"targets": np.array(targets)})


def plain_sums(values, weights, offsets):
    """No op of ours says what the offsets are."""
    rows = torch.arange(values.shape[0])
    member = (rows >= offsets[:-1, None]) & (rows < offsets[1:, None])
    return member.float() @ (values * weights)


PLAIN = {"values": VALUES, "weights": np.ones((5, 1), np.float32), "cuts": offsets_of(LENGTHS)}


@pytest.fixture(scope="module")
def plain_source(tmp_path_factory):
    return export(tmp_path_factory.mktemp("plain"), plain_sums, PLAIN, ("a", "b", "c"))


def test_the_flag_declares_offsets(plain_source, tmp_path):
    flags = ["--jagged", "cuts:values,weights", "--max-num-tokens", "512", "--quiet"]
    assert not main([str(plain_source), "-o", str(tmp_path / "e"), *flags])
    engine = load_engine(tmp_path / "e")
    assert "jagged: cuts holds the offsets of values, weights" in engine.config.notes
    assert engine.config.check.batchable
    torch.testing.assert_close(engine.run(PLAIN)["y"], SUMS)
    with pytest.raises(InputError, match="'cuts' ends at 4"):
        engine.run(PLAIN | {"cuts": np.array([0, 4])})
    with pytest.raises(InputError, match=r"'weights' has shape \[1, 1\].* 5 in 'values'"):
        engine.run(PLAIN | {"weights": PLAIN["weights"][:1]})


def test_the_flag_takes_an_input_that_is_summed_for_lengths(tmp_path):
    def sums(values, counts):
        return plain_sums(values, 1, pad(counts.cumsum(0), (1, 0)))

    inputs = {"values": VALUES, "counts": LENGTHS}
    source = export(tmp_path, sums, inputs, ("rows", "users"))
    engine = load_engine(build_engine(source, jagged="counts:values", max_num_tokens=512))
    assert dividers(engine) == {"counts": ("lengths", "rows")}
    torch.testing.assert_close(engine.run(inputs)["y"], SUMS)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("cuts", "must be OFFSETS:VALUES"),
        ("cuts:value", "the inputs are 'values', 'weights', 'cuts'"),
        ("values:cuts", "takes 'values' for offsets"),
        ("cuts:cuts", "takes 'cuts' for values"),
    ],
)
def test_a_bad_declaration_is_explained(plain_source, tmp_path, declaration, message):
    with pytest.raises(BuildError, match=message):
        build_engine(plain_source, tmp_path / "e", jagged=[declaration])
