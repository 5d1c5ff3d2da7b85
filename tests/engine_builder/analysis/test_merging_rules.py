"""The proof's verdict on one operator at a time, against ONNX Runtime alone and merged."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from support.graphs.small import write_model

from serrate.engine_builder.analysis.merging.proof import prove_merging
from serrate.engine_builder.batching.merge import Merger
from serrate.engine_builder.format.config import Padding, ValueRule
from serrate.engine_builder.options import BuildOptions
from serrate.engine_builder.passes.rewrite import rewrite_source
from serrate.engine_builder.sources.onnx_file import read_source

CONSTANTS = """int64 zero = {0}, int64 one = {1}, int64 four = {4}, int64[1] first = {0},
    int64[1] second = {1}, int64[1] third = {2}, int64[1] flat = {-1}, float nil = {0},
    float unit = {1}, float half = {0.5}, float low = {-1e9}, float[4] ones = {1, 1, 1, 1},
    float[4, 1] column = {1, 1, 1, 1}, float[6, 1] table = {1, 1, 1, 1, 1, 9}"""


def proved(folder, inputs, nodes, constants=""):
    """The proof, the engine's config, and ONNX Runtime's answer to a request."""
    text = f"g ({inputs}) => (float[] y) <{CONSTANTS}{constants}> {{ {nodes} }}"
    model = write_model(folder, text, opset=23)
    rewritten = rewrite_source(read_source(model), BuildOptions(max_batch_size=6))
    config, session = rewritten.config, onnxruntime.InferenceSession(model)
    if "mask" in inputs:
        rules = [*config.value_rules, ValueRule("mask", "mask")]
        config = replace(config, padding=Padding("mask", 0), value_rules=rules)
    return prove_merging(rewritten.graph, config), config, lambda feed: session.run(None, feed)[0]


def agree(config, answer, requests):
    merger = Merger(config, pad=True)
    together = {"y": answer(merger.merge(requests))}
    shares = merger.split(together, [*map(merger.layout.sizes, requests)])
    return all(
        np.allclose(share["y"], answer(request), atol=1e-5)
        for share, request in zip(shares, requests, strict=True)
    )


def on_rows(folder, nodes, constants=""):
    """The proof for a graph of `x`, and whether merging it does keep the answers."""
    count = "sizes = Shape(x)  count = Gather(sizes, zero)  rows = Range(zero, count, one)"
    proof, config, answer = proved(folder, "float[n, 4] x", f"{count}  {nodes}", constants)
    x = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    return proof, agree(config, answer, [{"x": x[:2]}, {"x": x[2:]}])


MIXED = {
    "a row of a table": "y = Gather(table, rows)",
    "a table by the row": """r = Unsqueeze(rows, second)  c = ArgMax<axis = 1>(x)
        z = Mod(c, one)  at = Concat<axis = 1>(r, z)  y = GatherND(table, at)""",
    "the first row for all": """c = ArgMax<axis = 1>(x)  at = Transpose(c)
        y = GatherElements<axis = 1>(x, at)""",
    "the nearest other row": """t = Transpose(x)  pairs = MatMul(x, t)  near = Neg(pairs)
        y = ReduceMax(near, second)""",
    "the same by Einsum": 'pairs = Einsum<equation = "ik,jk">(x, x)  y = ReduceSum(pairs, second)',
    "a multiple of the row": "r = Mul(rows, four)  y = Cast<to = 1>(r)",
    "rows in steps": "end = Mul(count, four)  r = Range(zero, end, four)  y = Cast<to = 1>(r)",
}


@pytest.mark.parametrize("name", MIXED)
def test_what_mixes_requests_is_neither_merged_nor_cut(name, tmp_path):
    proof, agrees = on_rows(tmp_path, MIXED[name])
    assert not agrees and proof.merging == "never" and proof.mixes


BEST = "best = ArgMax<axis = 1>(x)  all = Reshape(x, flat)"
APART = {
    "an implicit Einsum": 'y = Einsum<equation = "ij,jk">(x, column)',
    "an implicit Einsum with dots": 'y = Einsum<equation = "...j,j">(x, ones)',
    "a reduction of nothing": "y = ReduceSum<noop_with_empty_axes = 1>(x)",
    "a flat index": f"""{BEST}  starts = Mul(rows, four)  s = Unsqueeze(starts, second)
        at = Add(s, best)  each = Reshape(at, flat)  y = Gather(all, each)""",
    "a flat index in steps": f"""{BEST}  end = Mul(count, four)  starts = Range(zero, end, four)
        s = Unsqueeze(starts, second)  at = Add(s, best)  y = Gather(all, at)""",
    "a rotary table for each row": """head = Unsqueeze(x, second)  q = Unsqueeze(head, second)
        a, b = Split<axis = 2, num_outputs = 2>(head)  y = RotaryEmbedding(q, a, b)""",
    "the last state alone": """w = Constant<value = float[1, 1, 4] {1, 2, 3, 4}>()
        r = Constant<value = float[1, 1, 1] {1}>()  steps = Unsqueeze(x, first)
        "", y = RNN<hidden_size = 1>(steps, w, r)""",
    "forty squares": "s0 = Clip(x, nil, two)  "
    + "  ".join(f"s{i + 1} = Mul(s{i}, s{i})" for i in range(40))
    + "  y = Tanh(s40)",
    "two places compared": """best = ArgMax<axis = 1, keepdims = 0>(x)  at = Add(rows, best)
        later = Greater(at, rows)  y = Cast<to = 1>(later)""",
}


@pytest.mark.parametrize("name", APART)
def test_what_keeps_requests_apart_merges(name, tmp_path):
    proof, agrees = on_rows(tmp_path, APART[name], ", float two = {2}")
    assert agrees and proof.merging == "same_length"


TWINS = "minus = Neg(x)  both = Concat<axis = 0>(x, minus)  h = Relu(both)  n = Shape<end = 1>(x)"
UNPROVED = {
    "the second of two towers": f"{TWINS}  end = Add(n, n)  y = Slice(h, n, end)",
    "two towers split": f"""{TWINS}  parts = Concat<axis = 0>(n, n)  a, b = Split(h, parts)
        y = Sub(a, b)""",
    "a scale for each quantised row": """s = ReduceL1<keepdims = 0>(x, second)
        q = Cast<to = 3>(x)  y = DequantizeLinear<axis = 0>(q, s)""",
    "a scale for each row": "y = LayerNormalization(x, x)",
    "a diagonal": """r = Unsqueeze(rows, second)  same = Equal(r, rows)  t = Transpose(x)
        pairs = MatMul(x, t)  own = Where(same, pairs, nil)  y = ReduceSum(own, second)""",
}


@pytest.mark.parametrize("name", UNPROVED)
def test_what_does_not_mix_is_still_cut(name, tmp_path):
    proof, agrees = on_rows(tmp_path, UNPROVED[name])
    assert agrees and not proof.mixes


def on_lengths(folder, nodes, x, mask):
    """The proof for a graph of `x` and `mask`, and whether padding this row keeps its answer."""
    nodes = f"m = Cast<to = 1>(mask)  kept = Cast<to = 9>(mask)  {nodes}"
    proof, config, answer = proved(folder, "float[n, t] x, int64[n, t] mask", nodes)
    short = {"x": np.array([x], np.float32), "mask": np.array([mask])}
    long = {"x": np.ones((1, 4), np.float32), "mask": np.ones((1, 4), np.int64)}
    return proof, agree(config, answer, [short, long])


POOLED = "p = Softmax(s)  px = Mul(p, x)  y = ReduceSum(px, second)"
ADDED = "hidden = Sub(unit, m)  term = Mul(hidden, low)  s = Add(x, term)"
REACHED = {
    "two masks joined": f"""up = Greater(x, nil)  both = And(kept, up)  s = Where(both, x, low)
        {POOLED}""",
    "two masks in turn": f"""up = Greater(x, nil)  r = Where(up, x, low)  s = Where(kept, r, low)
        {POOLED}""",
    "two masks multiplied": f"""up = Greater(x, nil)  u = Cast<to = 1>(up)  both = Mul(m, u)
        hidden = Sub(unit, both)  term = Mul(hidden, low)  s = Add(x, term)  {POOLED}""",
    "a NaN that a test hides": """size = Abs(x)  signs = Div(x, size)  xm = Mul(signs, m)
        sum = ReduceSum(xm, second)  down = Less(sum, nil)  y = Cast<to = 1>(down)""",
    "a maximum with zeros": "xm = Mul(x, m)  y = ReduceMax(xm, second)",
    "a cast towards zero": """less = Sub(m, half)  whole = Cast<to = 7>(less)
        more = Add(whole, one)  sum = ReduceSum(more, second)  y = Cast<to = 1>(sum)""",
    "a scatter into fixed rows": """w = Constant<value = float[1, 8, 1] {0,0,0,0,0,0,0,0}>()
        peak = Slice(x, first, second, second)  p = Unsqueeze(peak, third)  base = Mul(p, w)
        c = Cast<to = 7>(x)  z = Mod(c, one)  at = Unsqueeze(z, third)  e = Exp(x)
        u = Unsqueeze(e, third)  y = ScatterElements<axis = 2>(base, at, u)""",
}


@pytest.mark.parametrize("name", REACHED)
def test_padding_that_reaches_an_answer_keeps_lengths_apart(name, tmp_path):
    proof, agrees = on_lengths(tmp_path, REACHED[name], [-1, -2], [1, 1])
    assert not agrees and proof.merging == "same_length"


NEEDS_A_TOKEN = {
    "a softmax": f"{ADDED}  {POOLED}",
    "a softmax spelled out": """s = Where(kept, x, low)  peak = ReduceMax(s, second)
        d = Sub(s, peak)  e = Exp(d)  total = ReduceSum(e, second)  p = Div(e, total)
        px = Mul(p, x)  y = ReduceSum(px, second)""",
    "the best position": f"{ADDED}  at = ArgMax<axis = 1>(s)  y = Cast<to = 1>(at)",
}


@pytest.mark.parametrize("name", NEEDS_A_TOKEN)
def test_a_row_with_no_token_runs_alone(name, tmp_path):
    _, agrees = on_lengths(tmp_path, NEEDS_A_TOKEN[name], [-100, -200], [0, 0])
    proof, agrees_with_one = on_lengths(tmp_path, NEEDS_A_TOKEN[name], [-100, -200], [1, 0])
    assert agrees_with_one and proof.merging == "any_length"
    assert not agrees and proof.condition.first_not == 0


IGNORED = {
    "a maximum of one operand": "same = Max(m)  xm = Mul(x, same)  y = ReduceSum(xm, second)",
    "a division with an epsilon": """size = Abs(x)  safe = Add(size, half)  signs = Div(x, safe)
        xm = Mul(signs, m)  sum = ReduceSum(xm, second)  t = Less(sum, nil)  y = Cast<to = 1>(t)""",
    "a maximum under two masks": """up = Greater(x, nil)  both = And(kept, up)
        s = Where(both, x, low)  y = ReduceMax(s, second)""",
    "a window and the mask": """sizes = Shape(x)  t = Gather(sizes, one)  p = Range(zero, t, one)
        q = Unsqueeze(p, second)  gap = Sub(p, q)  far = Abs(gap)  near = Less(far, four)
        keys = Unsqueeze(kept, second)  seen = And(near, keys)  row = Unsqueeze(x, second)
        s = Where(seen, row, low)  w = Softmax(s)  v = Unsqueeze(x, third)  y = MatMul(w, v)""",
    "one mask twice": f"""r = Where(kept, x, low)  hidden = Sub(unit, m)  term = Mul(hidden, low)
        s = Add(r, term)  {POOLED}""",
}


@pytest.mark.parametrize("name", IGNORED)
def test_padding_that_is_ignored_lets_any_lengths_merge(name, tmp_path):
    proof, agrees = on_lengths(tmp_path, IGNORED[name], [-1, -2], [1, 1])
    assert agrees and proof.merging == "any_length"
