"""The torch backend's sparse matmuls: their results, and when they are chosen."""

import pytest
import torch
from support.kernels.sparse_steps import forced_sparse
from support.oracles.attention import assert_as_accurate

from serrate.engine_builder.backends.pytorch.fusion.nodes import Linear
from serrate.engine_builder.backends.pytorch.linear.method import first_that_takes
from serrate.engine_builder.backends.pytorch.linear.sparse import by_rows
from serrate.engine_builder.backends.pytorch.linear.sparse_matmuls import (
    Span,
    SparseWeight,
    timed_spans,
)


@pytest.mark.parametrize("place", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_candidate_gives_the_blocks_answer(place, request):
    counts = (3, 40, 77, 0)
    if place == "cuda":
        notes, calls, results = forced_sparse("cuda", counts)
    else:
        notes, calls, results = request.getfixturevalue("interpreter").call(
            forced_sparse, "cpu", counts
        )
    assert notes == [
        "sparsity: 'gate', 'up', 'down' and 1 more: sparse at 1-16 rows (2.00x), "
        "17-64 rows (2.00x), 65-256 rows (2.00x)"
    ]
    # Three matmuls. The gate's operands are copied once, to check its twin.
    assert calls == (3, 2)
    for result in results:
        assert_as_accurate(*result)


def test_a_size_runs_sparse_only_where_that_won():
    eager, aligned = frozenset({(False, False), (False, True)}), frozenset({(False, True)})
    spans = [
        Span(1, 16, None, eager, 1.4),
        Span(17, 64, None, frozenset(), 0.9),
        Span(65, 256, 0, frozenset({(True, True)}), 1.2),
        Span(257, 512, 0, aligned, 1.2),
    ]
    matmuls = [lambda x, span=span: span.last for span in spans]
    matmul, short = (
        first_that_takes([by_rows(some, matmuls), lambda x: "dense"]) for some in (spans, spans[:1])
    )
    wanted = {0: "dense", 16: 16, 17: "dense", 128: "dense", 272: 512, 273: "dense", 4096: 512}
    assert {rows: matmul(torch.empty(rows, 0)) for rows in wanted} == wanted
    assert short(torch.empty(17, 0)) == "dense"


@pytest.mark.gpu
def test_timing_reaches_every_size_and_refuses_a_wrong_matmul():
    weight = torch.ops.tensorrt_llm.sparse_prune(torch.randn(512, 256, device="cuda").bfloat16())
    sparse = SparseWeight(weight, None)
    spans = list(timed_spans(Linear([]), sparse, lambda x: x @ weight.T))
    assert spans[-1].last == 16384 and all(span.speed > 0 for span in spans)
    wrong = next(timed_spans(Linear([]), sparse, lambda x: x @ weight.T * 1.1))
    assert (wrong.wins, wrong.speed) == (frozenset(), 0)
