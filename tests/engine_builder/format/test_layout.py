import numpy as np
import pytest

from serrate.engine_builder.errors import InputError
from serrate.engine_builder.format.config import Limits, Padding, Range, TensorInfo, ValueRule
from serrate.engine_builder.format.layout import BatchLayout


def jagged(rows=10, entries=4):
    inputs = [
        TensorInfo("values", "float32", ["n", 8]),
        TensorInfo("offsets", "int64", ["m"]),
        TensorInfo("user", "int64", ["b"]),
    ]
    dims = {"n": Range(1, 1, rows), "m": Range(2, 2, entries), "b": Range(1, 1, 64)}
    return BatchLayout(inputs, [ValueRule("offsets", "offsets", ["n"])], Limits(dims))


def padded(packed):
    dims = {"b": Range(1, 1, 64), "s": Range(1, 1, 4)}
    limits = Limits(dims, 8, [("b", "s")], counts_packed_tokens=packed)
    return BatchLayout([TensorInfo("mask", "int64", ["b", "s"])], [], limits, Padding("mask", 0))


def test_each_dimension_has_one_role():
    assert jagged().roles == {"n": "rows", "m": "offsets", "b": "batch"}
    assert padded(True).roles == {"b": "batch", "s": "length"}
    image = BatchLayout([TensorInfo("x", "float32", ["b", 3, "h", "w"])], [])
    assert image.roles == {"b": "batch", "h": "other", "w": "other"}


def test_offsets_count_one_sequence_fewer_than_their_entries():
    assert jagged().count_sequences({"n": 9, "m": 4, "b": 3}) == 3
    sizes = {"n": 9, "m": 4, "b": 4}
    assert jagged().count_sequences(sizes) is None
    assert jagged().disagreement(sizes) == "'offsets' describes 3 sequences but 'user' describes 4"


def test_a_jagged_request_is_cut_by_its_rows_and_by_its_sequences():
    inputs = {"offsets": np.array([0, 6, 11, 12, 13, 14, 15])}
    assert jagged().cut_points(inputs, {}, 6) == [0, 1, 4, 6]
    with pytest.raises(InputError, match="sequence 0 of 'values' has 6 rows"):
        jagged(rows=5).cut_points(inputs, {}, 6)


@pytest.mark.parametrize(("packed", "points"), [(True, [0, 3, 5]), (False, [0, 2, 4, 5])])
def test_padding_counts_only_where_it_is_computed(packed, points):
    mask = np.array([[1, 1, 1, 1], [1, 0, 0, 0], [1, 0, 1, 0], [1, 1, 0, 0], [0, 0, 0, 1]])
    assert padded(packed).lengths({"mask": mask}).tolist() == [4, 1, 3, 2, 4]
    assert padded(packed).cut_points({"mask": mask}, {"b": 5, "s": 4}, 5) == points
