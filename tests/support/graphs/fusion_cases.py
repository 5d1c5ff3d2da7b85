"""Small graphs that the torch backend fuses, and near misses."""

from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
import onnx

from serrate.engine_builder.format.dims import parse_dim, shape_at
from serrate.engine_builder.format.dtypes import is_float
from serrate.engine_builder.graph.files import graph_from_model
from serrate.engine_builder.graph.shape_inference import annotate_shapes

TYPES = {"float": 1, "float16": 10, "bfloat16": 16}
NUMBERS = """float half = {0.5}, float one = {1}, float two = {2}, float three = {3},
    float root = {1.4142135}, float cubic = {0.044715}, float gain = {0.7978845608},
    float epsilon = {0.001}, float zero = {0}, int64[1] last = {-1}, int64[1] first = {0}"""


@dataclass
class Case:
    """ONNX text. T is the type under test, inputs named w... are weights, y... are outputs."""

    inputs: str
    body: str
    # The steps expected on a Hopper GPU in a 16-bit type, and on the CPU in fp32.
    gpu: str | None = None
    cpu: str | None = None
    outputs: int = 1


def tanh_gelu(x, y, cubic="cubic"):
    return f"""g0 = Mul({x}, half)  g1 = Pow({x}, three)  g2 = Mul(g1, {cubic})  g3 = Add({x}, g2)
        g4 = Mul(g3, gain)  g5 = Tanh(g4)  g6 = Add(g5, one)  {y} = Mul(g0, g6) """


def rms_norm(x, y):
    return f"""r0 = Cast<to=1>({x})  r1 = Pow(r0, two)  r2 = ReduceMean(r1, last)
        r3 = Add(r2, epsilon)  r4 = Sqrt(r3)  r5 = Div(one, r4)  r6 = Mul(r0, r5)
        r7 = Mul(wg, r6)  {y} = Cast<to=T>(r7) """


def gate(cubic="cubic"):
    return f"""a = MatMul(x, w0)  b = MatMul(x, w1)  c = Cast<to=1>(a)  d = Cast<to=1>(b)
        {tanh_gelu("c", "e", cubic)}  f = Mul(e, d)  y0 = Cast<to=T>(f) """


def layer_norm(root):
    return f"""a = Cast<to=1>(x)  m = ReduceMean(a, last)  c = Sub(a, m)  p = Pow(c, two)
        v = ReduceMean(p, last)  {root}  n = Div(c, s)  g = Mul(n, wg)  y0 = Add(g, wb) """


def ints(**lists):
    return " ".join(f"{name} = Constant<value_ints = {v}>()" for name, v in lists.items()) + " "


def cut(x, y, start, end, step=1):
    bounds = ints(**{f"{y}0": [start], f"{y}1": [end], f"{y}2": [step]})
    return f"{bounds} {y} = Slice({x}, {y}0, {y}1, last, {y}2) "


def heads(width):
    """Three heads `h`, which are a view of the columns of a merged matmul."""
    return f"""{ints(shape=[-1, 3, width])} q = MatMul(x, w0)  y1 = MatMul(x, w1)
        h = Reshape(q, shape) """


def heads_inputs(width, turned):
    tables = f"float[n, 1, {turned}] cos, float[n, 1, {turned}] sin"
    return f"T[n, 8] x, T[8, {3 * width}] w0, T[8, 16] w1, float[{width}] wg, {tables}"


def halves_turned(x, y, width):
    return f"""{cut(x, "a", 0, width // 2)} {cut(x, "b", width // 2, width)} minus = Neg(b)
        c = Concat<axis = -1>(minus, a)  d = Mul({x}, cos)  e = Mul(c, sin)  {y} = Add(d, e) """


def attention(terms, weights="Cast<to=T>(p)"):
    return f"""k = Transpose<perm = [0, 1, 3, 2]>(z)  a = MatMul(x, k)  b = Cast<to=1>(a)
        s = Mul(b, half)  low = Constant<value_float = -3.4028235e38>()  {terms}
        p = Softmax(t)  u = {weights}  y0 = MatMul(u, z) """


WIDE = "f = Cast<to=1>(h) "
ROTARY = "Linear Reshape Rows"
ATTENTION = "T[2, 3, n, 8] x, T[2, 3, 5, 8] z, bool[2, 1, n, 5] m, float[3, 1, 5] wb"
GATE = "T[n, 40] x, T[40, 72] w0, T[40, 72] w1"
SQUARE = "T[n, 24] x, T[24, 24] w0, T[24, 24] w1, float[24] wg"
RESIDUAL = "r = MatMul(x, w0)" + rms_norm("r", "h") + "p = MatMul(h, w1)  y0 = Add(r, p) "
CASES = {
    "norm and rotary by head": Case(
        heads_inputs(16, 16),
        heads(16) + rms_norm("h", "g").replace("to=T", "to=1") + halves_turned("g", "y0", 16),
        f"{ROTARY} Mul",
        outputs=2,
    ),
    "rotary in part of an odd head": Case(
        heads_inputs(48, 24),
        heads(48)
        + WIDE
        + cut("f", "p", 0, 24)
        + cut("f", "rest", 24, 48)
        + halves_turned("p", "t", 24)
        + "y0 = Concat<axis = 2>(t, rest)",
        f"{ROTARY} Gather Rows Gather Mul",
        outputs=2,
    ),
    "rotary in pairs": Case(
        heads_inputs(8, 4),
        heads(8)
        + WIDE
        + cut("f", "a", 0, 8, 2)
        + cut("f", "b", 1, 8, 2)
        + """c = Mul(a, cos)  d = Mul(b, sin)  e = Sub(c, d)  g = Mul(a, sin)  i = Mul(cos, b)
        j = Add(g, i)  k = Unsqueeze(e, last)  l = Unsqueeze(j, last)  m = Concat<axis = -1>(k, l)
        o = Reshape(m, shape)  y0 = Cast<to=T>(o)""",
        f"{ROTARY} Gather Gather Mul",
        outputs=2,
    ),
    "halves that are not turned linearly": Case(
        heads_inputs(8, 8),
        heads(8) + WIDE + halves_turned("f", "y0", 8).replace("Neg", "Abs"),
        "Linear Reshape Rows Slice Slice Abs Concat Rows",
        outputs=2,
    ),
    "gate from one matmul": Case(
        "T[n, 40] x, T[40, 144] w0",
        """m = MatMul(x, w0)  a, b = Split<axis = -1, num_outputs = 2>(m)  c = Cast<to=1>(a)
        d = Cast<to=1>(b)  e = Gelu(c)  f = Mul(e, d)  y0 = Cast<to=T>(f)""",
        "Linear",
    ),
    "gate from slices": Case(
        "T[n, 40] x, T[40, 32] w0, T[32] wb",
        f"""p = MatMul(x, w0)  m = Add(p, wb)  {cut("m", "b", 16, 32)} {cut("m", "a", 0, 16)}
        e = Relu(a)  y0 = Mul(e, b)""",
        "Linear",
    ),
    # Some queries have no key, and then take the mean of the values.
    "attention with a mask": Case(
        ATTENTION,
        attention("o = Where(m, zero, low)  t = Add(s, o)"),
        cpu="Transpose Where Less Mul Where Attention",
    ),
    "attention with a bias": Case(
        ATTENTION,
        attention("o = Add(wb, s)  t = Where(m, low, o)"),
        cpu="Transpose Where Less Mul Where Attention",
    ),
    "attention with changed weights": Case(
        ATTENTION,
        attention("t = Add(s, wb)", "Mul(v, v)").replace("u =", "v = Cast<to=T>(p)  u ="),
        cpu="Transpose MatMul Mul Add Softmax Mul MatMul",
    ),
    "rms norm": Case("T[2, n, 123] x, float[123] wg", rms_norm("x", "y0"), "Rows"),
    "add and layer norm": Case(
        "T[n, 64] x, T[n, 64] z, T[64] wg, T[64] wb",
        "y0 = Add(x, z)  y1 = LayerNormalization(y0, wg, wb)",
        "Rows",
        outputs=2,
    ),
    "spelled-out layer norm": Case(
        "T[n, 20] x, float[20] wg, float[20] wb",
        layer_norm("e = Add(v, epsilon)  s = Sqrt(e)"),
        "Rows",
        "LayerNormalization",
    ),
    "epsilon outside the root": Case(
        "T[n, 20] x, float[20] wg, float[20] wb",
        layer_norm("e = Sqrt(v)  s = Add(e, epsilon)"),
        "Rows",
        "ReduceMean Sub Pow ReduceMean Sqrt Add Div Mul Add",
    ),
    "a statistic is an output": Case(
        "T[n, 9] x",
        "a = Abs(x)  y0 = ReduceSum(a, last)  b = Div(x, y0)  y1 = Softmax(b)",
        "Rows",
        outputs=2,
    ),
    "a mean of columns": Case(
        "T[n, 8] x",
        "a = Tanh(x)  b = Neg(a)  m = ReduceMean(b, first)  c = Sub(b, m)  y0 = Sigmoid(c)",
        "Rows ReduceMean Rows",
    ),
    "a path leaves and returns": Case(
        "T[n, 24] x, T[24, 24] w0, T[24] wb",
        "a = Abs(x)  b = Sqrt(a)  p = Gemm(b, w0, wb)  c = Mul(p, b)  y0 = Sub(c, a)",
        "Rows Linear Rows",
    ),
    "wide, masked and clipped": Case(
        "T[n, 1100] x, bool[n, 1] keep, int64[n, 1] count",
        """a = Cast<to=1>(x)  c = Clip(a, zero, half)  e = Erf(c)  g = Greater(a, one)
        k = Or(g, keep)  y0 = Where(k, e, two)  y1 = Not(k)  y2 = Cast<to=T>(count)""",
        "Rows Cast",
        outputs=3,
    ),
    "lookups": Case(
        "int64[n] ids, int32[n] types, T[7, 20] w0, T[7, 20] w1, T[20] wg",
        "a = Gather(w0, ids)  b = Gather(w1, types)  c = Add(a, b)  y0 = RMSNormalization(c, wg)",
        "Rows",
    ),
    "merged matmuls": Case(
        "T[2, n, 20] x, T[20, 16] w0, T[20, 32] w1, T[20, 5] w2, T[16] wb",
        """a = MatMul(x, w0)  y0 = Add(wb, a)  b = MatMul(x, w1)  y1 = Softmax(b)
        y2 = MatMul(x, w2)""",
        "Linear Linear Softmax",
        "Linear Linear Softmax",
        outputs=3,
    ),
    "a scaled Gemm": Case(
        "T[n, 8] x, T[8, 8] w0, T[8] wb", "y0 = Gemm<alpha=0.5>(x, w0, wb)", "Gemm", "Gemm"
    ),
    "gate": Case(GATE, gate(), "Linear", "Linear Linear"),
    "nearly a GELU": Case(
        GATE, gate("epsilon"), "Linear", "Linear Linear Mul Pow Mul Add Mul Tanh Add Mul"
    ),
    "a gate's half is an output": Case(GATE, gate() + "y1 = Identity(b)", "Linear Rows", outputs=2),
    "bias and erf GELU": Case(
        "T[n, 24] x, T[136, 24] w0, T[136] wb",
        """p = Gemm<transB=1>(x, w0, wb)  a = Cast<to=1>(p)  b = Div(a, root)  c = Erf(b)
        d = Add(c, one)  e = Mul(a, d)  f = Mul(e, half)  y0 = Cast<to=T>(f)""",
        "Linear",
        "Linear",
    ),
    "a residual block of convolutions": Case(
        "T[n, 8, 3, 2] x, T[16, 8, 1, 1] w0, T[16, 4, 3, 3] w1, T[16] wb, T[16, 1, 1] wg",
        """a = Conv(x, w0, wb)  r = Relu(a)  b = Conv<pads = [1, 1, 1, 1], group = 4>(r, w1, wb)
        c = Mul(b, wg)  d = Add(c, r)  e = Relu(d)
        p = MaxPool<kernel_shape = [2, 2], pads = [1, 1, 1, 1]>(e)  y0 = Tanh(p)""",
        "Transpose Linear Transpose Conv Transpose Rows Transpose MaxPool Transpose Tanh Transpose",
    ),
    "one-pixel kernels that are no matmul": Case(
        "T[n, 4, 3, 3] x, T[4, 4, 1, 1] w0, T[4, 2, 1, 1] w1, T[3] z",
        """y0 = Conv<strides = [1, 2]>(x, w0)  y1 = Conv<pads = [0, 0, 1, 0]>(x, w0)
        a = Conv<group = 2>(x, w1)  y2 = Add(a, z)""",
        "Conv Conv Conv Add" + " Transpose" * 6,
        outputs=3,
    ),
    "a bias, a residual and a norm": Case(
        "T[n, 264] x, T[264, 264] w0, T[264, 264] w1, T[264] wb, T[264] wg",
        """r = MatMul(x, w0)  a = Relu(r)  p = Gemm(a, w1, wb)  s = Add(p, a)
        y0 = LayerNormalization(s, wg)""",
        "Linear Linear Rows",
    ),
    "a biased matmul is doubled": Case(
        "T[n, 8] x, T[8, 8] w0, T[8] wb, T[8] wg",
        "p = Gemm(x, w0, wb)  s = Add(p, p)  y0 = LayerNormalization(s, wg)",
        "Linear Rows",
    ),
    "weighted sums": Case(
        "float[n, 5, 8] x, float[n, 5, 1] m, float[n, 1, 8] z",
        f"""{ints(second=[1])} a = Mul(m, x)  y0 = ReduceSum<keepdims = 0>(a, second)
        b = Mul(x, z)  y1 = ReduceSum(b, second)""",
        "Transpose MatMul Reshape Mul ReduceSum",
        outputs=2,
    ),
    "residual": Case(SQUARE, RESIDUAL, "Linear Rows Linear"),
    "the residual is an input": Case(
        SQUARE, rms_norm("x", "h") + "p = MatMul(h, w1)  y0 = Add(p, x)", "Rows Linear"
    ),
    "the residual is an output": Case(
        SQUARE, RESIDUAL + "y1 = Identity(r)", "Linear Rows Linear", outputs=2
    ),
    "the residual is read later": Case(
        SQUARE, RESIDUAL + "s = Sub(y0, r)  y1 = Abs(s)", "Linear Rows Linear Rows", outputs=2
    ),
    "the residual has a view": Case(
        SQUARE,
        "r = MatMul(x, w0)  y0 = Transpose(r)" + rms_norm("r", "h") + "p = MatMul(h, w1)"
        "y1 = Add(r, p)",
        "Linear Transpose Rows Linear",
        outputs=2,
    ),
    "rounding": Case("T[n, 40] x", "a = Mul(x, two)  b = Round(a)  y0 = Mul(b, half)", "Rows"),
    "the residual is the operand": Case(
        SQUARE, "r = MatMul(x, w0)  p = MatMul(r, w1)  y0 = Add(r, p)", "Linear Linear"
    ),
}


def random_case(seed):
    """A tangle of row-wise nodes, matmuls and views, to find what the cases above do not."""
    choose, values, body = Random(seed).choice, ["x"], ""
    for index in range(14):
        a, b, t, v = choose(values[-3:]), choose(values), f"t{index}", f"v{index}"
        weight = choose(["w0", "w1"])
        body += choose(
            [
                f"{v} = {choose(['Tanh', 'Relu', 'Gelu', 'Softmax', 'Identity'])}({a})\n",
                f"{v} = {choose(['Add', 'Sub', 'Max'])}({a}, {b})\n",
                f"{v} = MatMul({b}, {weight})\n",
                f"{t} = MatMul({a}, {weight})  {v} = Add({t}, {choose([b, 'wb'])})\n",
                f"{t} = ReduceMean({a}, {choose(['last', 'last', 'first'])})\n"
                f"{v} = Sub({b}, {t})\n",
                f"{t} = Transpose({b})  {v} = Transpose({t})\n",
            ]
        )
        values.append(v)
    body += f"y0 = Add(v13, v12)  y1 = Identity({choose(values)})  y2 = Add(v11, {choose(values)})"
    return Case("T[n, 8] x, T[8, 8] w0, T[8, 8] w1, T[8] wb", body, outputs=3)


CASES |= {f"random {seed}": random_case(seed) for seed in range(10, 18)}


def drawn(tensor, rows, random):
    shape = shape_at(tensor.shape, {"n": rows})
    if not is_float(tensor.dtype):
        return (
            random.integers(-7, 7, shape)
            .clip(0 if tensor.dtype == bool else -7)
            .astype(tensor.dtype)
        )
    scale = shape[0] ** -0.5 if tensor.name[0] == "w" and len(shape) == 2 else 1
    return (scale * random.standard_normal(shape)).astype(tensor.dtype)


def graph_from_case(case, kind):
    outputs = ", ".join(f"float y{index}" for index in range(case.outputs))
    text = f"""<ir_version: 10, opset_import: ["" : 23]>
        model ({case.inputs}) => ({outputs}) <{NUMBERS}> {{ {case.body} }}"""
    text = text.replace("T[", f"{kind}[").replace("to=T", f"to={TYPES[kind]}")
    graph, random = (
        graph_from_model(onnx.parser.parse_model(text), Path()),
        np.random.default_rng(0),
    )
    for tensor in list(graph.inputs):
        tensor.shape = [parse_dim(dim) for dim in tensor.shape]
        if tensor.name[0] == "w":
            graph.inputs.remove(tensor)
            tensor.to_constant(drawn(tensor, 0, random))
    for node in [node for node in graph.nodes if node.op == "Constant"]:
        graph.nodes.remove(node)
        ((kind, value),) = node.attrs.items()
        node.outputs[0].to_constant(np.array(value, np.int64 if "int" in kind else np.float32))
    for tensor in graph.outputs:
        tensor.dtype = tensor.shape = None
    annotate_shapes(graph)
    return graph
