import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from support.kernels import op_worker
from support.kernels.spans import spans_on

from serrate.engine_builder.runtime.cuda_graphs.buckets import ladder
from serrate.engine_builder.runtime.runners.packed import spans_from_mask


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=6)))
def test_spans_run_from_the_first_kept_token_to_the_last(keep):
    for from_start in (False, True):
        expected = []
        for number, row in enumerate(keep):
            kept = [column for column, flag in enumerate(row) if flag] or [0]
            columns = range(0 if from_start else kept[0], kept[-1] + 1)
            expected.append([number * len(row) + column for column in columns])
        offsets, index = spans_from_mask(keep, from_start)
        assert [part.tolist() for part in np.split(index, offsets[1:-1])] == expected


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_kernels_find_the_same_spans(device):
    random = np.random.default_rng(0)
    shapes = [(1, 1), (5, 7), (3, 2100), *[(1100, 3)] * (device == "cuda")]
    cases = [
        (random.random(shape) < min(3 / shape[1], 0.4), from_start, room)
        for shape in shapes
        for from_start, room in ((False, shape[0] * shape[1]), (True, shape[0]))
    ]
    if device == "cuda":
        results = spans_on(device, cases)
    else:
        with op_worker.Worker(interpret=True) as worker:
            results = worker.call(spans_on, device, cases)
    for (keep, from_start, room), (offsets, places) in zip(cases, results, strict=True):
        ends, found = spans_from_mask(keep, from_start)
        assert offsets.tolist() == [*ends, ends[-1], ends[-1]]
        assert places.tolist() == [*np.pad(found, (0, room))[:room], -1]


def test_buckets_round_up_little():
    rungs = np.array(ladder(40000, coarse=False))
    assert rungs[-1] == 40000
    assert (np.diff(rungs) <= np.maximum(128, rungs[:-1] / 16)).all()
