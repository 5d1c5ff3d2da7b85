"""A ScatterND is dropped only if it replaces all of its data, in order."""

import numpy as np
import onnxruntime
import pytest
from support.graphs.pass_checks import engine_of, rewritten
from support.graphs.small import write_model

GRAPH = """g (float[n, n] x, float[n, n] new) => (float[n, n] y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64 back = {{-1}}, int64[1] last = {{-1}},
     int64[1] first = {{0}}, int64[1] far = {{-9999}}> {{
    shape = Shape(x)  n = Gather(shape, zero)  up = Range(zero, n, one)
    down = Slice(up, last, far, first, last)  column = Unsqueeze(up, last)
    i = Expand({rows}, shape)  j = Expand({columns}, shape)
    a = Unsqueeze(i, last)  b = Unsqueeze(j, last)  at = Concat<axis = -1>(a, b)
    z = ScatterND<reduction = "{reduction}">(x, at, new)  y = Neg(z) }}"""


@pytest.mark.parametrize(
    ("rows", "columns", "reduction", "dropped"),
    [
        ("column", "up", "none", True),
        ("column", "up", "add", False),
        ("up", "column", "none", False),
        ("column", "down", "none", False),
    ],
)
def test_only_a_whole_overwrite_in_order_is_dropped(rows, columns, reduction, dropped, tmp_path):
    path = write_model(tmp_path, GRAPH.format(rows=rows, columns=columns, reduction=reduction))
    assert ("ScatterND" not in {node.op for node in rewritten(path).graph.nodes}) == dropped
    x, new = np.random.default_rng(0).standard_normal((2, 5, 5), np.float32)
    (wanted,) = onnxruntime.InferenceSession(path).run(None, {"x": x, "new": new})
    with engine_of(path, tmp_path, "onnxruntime") as engine:
        np.testing.assert_array_equal(engine.run({"x": x, "new": new})["y"], wanted)
