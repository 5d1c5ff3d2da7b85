"""Plans built by the real TensorRT-RTX, which needs no GPU for that."""

import json
import logging
import re
import shutil

import numpy as np
import pytest
import torch
from support.graphs.small import write_model
from support.models.text import pretrained_onnx, tiny_onnx
from support.op_cases.registry import CASES, MODELLED
from support.tensorrt import needs_rtx, notes_of, op_onnx, steps_of

from serrate.engine_builder import BuildError, EngineError, build_engine, load_engine
from serrate.engine_builder.backends import tensorrt
from serrate.engine_builder.backends.registry import BACKENDS
from serrate.engine_builder.backends.tensorrt.builder import Settings, _config
from serrate.engine_builder.backends.tensorrt.cache_file import CacheFile
from serrate.engine_builder.backends.tensorrt.library import create, library
from serrate.engine_builder.backends.tensorrt.profiles import corner_shapes, profiles_from_ranges
from serrate.engine_builder.errors import BackendError
from serrate.engine_builder.format.config import Limits, Range
from serrate.engine_builder.format.dims import parse_dim
from serrate.engine_builder.format.folder import GRAPH, read_config
from serrate.engine_builder.graph.files import read_graph
from serrate.engine_builder.report import report_from_config
from serrate.engine_builder.runtime.parts import main_part

pytestmark = needs_rtx
PRETRAINED = [
    ("google-t5/t5-small", 6),
    ("google/flan-t5-small", 8),
    ("sentence-transformers/all-mpnet-base-v2", 12),
]
ROWS_OF_SEVEN = """g (float[n] x) => (float[] y) {
    s = Constant<value_ints = [-1, 7]>()  r = Reshape(x, s)  y = Tanh(r)
}"""
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


def build(model, output=None, **options):
    return build_engine(model, output, **{"backend": "tensorrt", "no_check": True, **options})


def kinds_of(path):
    return [step["kind"] for step in steps_of(path)]


def assert_plans_around_attention(path, layers):
    assert [kind for kind in kinds_of(path) if kind != "torch"] == [
        *["plan", "plugin"] * layers,
        "plan",
    ]
    assert "torch backend" not in notes_of(path)
    plans = {file.name: file.stat().st_size for file in path.glob("*.plan")}
    assert plans == {step["file"]: step["size"] for step in steps_of(path) if step["file"]}
    assert not [file for file in path.iterdir() if file.is_dir() or file.suffix == ".partial"]


@pytest.fixture(scope="module")
def flan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flan")
    return build(tiny_onnx("flan"), folder / "e", precision="bf16", no_check=False)


@pytest.mark.parametrize(("kind", "precision"), [("mpnet", "fp16"), ("bert", "fp32")])
def test_an_encoder_becomes_plans_around_its_attention(kind, precision, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "serrate"):
        path = build(tiny_onnx(kind), tmp_path / "e", precision=precision, workspace_bytes=2**30)
    assert_plans_around_attention(path, 2)
    assert all(f"built plan {number} of 3" in caplog.text for number in (1, 2, 3))


@pytest.mark.hub
@pytest.mark.parametrize(("name", "layers"), PRETRAINED)
def test_a_pretrained_encoder_becomes_plans(name, layers, tmp_path):
    path = build(pretrained_onnx(name), tmp_path / "e", precision="bf16")
    assert_plans_around_attention(path, layers)
    shutil.rmtree(path)


@pytest.mark.parametrize("name", MODELLED)
def test_a_model_that_calls_an_op_becomes_plans_and_a_plugin(name, tmp_path):
    samples = {key: tensor.numpy() for key, tensor in CASES[name].inputs(9).items()}
    path = build(op_onnx(name), tmp_path / "e", samples=samples)
    assert kinds_of(path).count("plugin") == sum(read_config(path).plugins.values()) > 0
    assert "plan" in kinds_of(path)


def test_sizes_are_stored_as_expressions_in_the_input_dimensions(tmp_path):
    path = build(op_onnx("relative_position_bias"), tmp_path / "e")
    assert steps_of(path)[0]["sizes"] == ["queries", "keys", "keys - queries"]


@without_gpu
def test_without_a_gpu_the_check_waits_and_nothing_runs(flan):
    config = read_config(flan)
    assert_plans_around_attention(flan, 2)
    assert (config.tensorrt.flavour, config.tensorrt.gpu) == ("TensorRT-RTX", "no GPU")
    assert config.check.status == "pending"
    assert "check: skipped, because there is no GPU" in report_from_config(flan, config)
    with pytest.raises(BackendError, match="needs a CUDA GPU"):
        tensorrt.require_usable()


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("b = Det(a)  y = Neg(b)", "Det 'Det_1', because TensorRT has no such operator"),
        ("b = Cast<to = 11>(a)  c = Sin(b)  d = Cast<to = 1>(c)  y = Neg(d)", "in float64"),
        ("b = Cast<to = 5>(a)  c = Cast<to = 1>(b)  y = Neg(c)", "in int16"),
        (
            "b = NonZero(a)  c = Cast<to = 1>(b)  d = ReduceSum(c)  y = Neg(d)",
            "NonZero 'NonZero_1'.* a shape does not follow",
        ),
        (
            "b = Cast<to = 5>(a)  s = Shape(b)  c = ConstantOfShape(s)  y = Cast<to = 1>(c)",
            "built",
        ),
    ],
)
def test_what_tensorrt_lacks_leaves_the_plans_and_is_named(nodes, words, tmp_path):
    text = f"g (float[n, 3, 3] x) => (float[] y) {{ a = Tanh(x)  {nodes} }}"
    path = build(write_model(tmp_path, text))
    assert re.search(words, notes_of(path))
    assert len(list(path.glob("*.plan"))) == kinds_of(path).count("plan") > 0
    assert not list(path.glob("*.partial"))


def test_a_node_that_parses_but_does_not_build_leaves_the_plans(tmp_path):
    text = """g (float[n] x, int8 zero) => (float[n] y) {
        a = Sin(x)  step = Constant<value = float {0.01}>()
        q = QuantizeLinear(a, step, zero)  b = Cast<to = 1>(q)  y = Tanh(b)
    }"""
    path = build(write_model(tmp_path, text))
    assert re.search(r"runs QuantizeLinear '\w+', because .*zero_point", notes_of(path))
    assert kinds_of(path) == ["plan", "torch", "plan"]
    assert len(list(path.glob("*.plan"))) == 2 and not list(path.glob("*.partial"))


def test_a_usual_shape_that_the_model_refuses_is_an_error_with_the_flags(tmp_path):
    model = write_model(tmp_path, ROWS_OF_SEVEN)
    with pytest.raises(BuildError, match=r"violate shape constraints.*--opt-shapes"):
        build(model)
    assert kinds_of(build(model, min_shapes="x:7", opt_shapes="x:14", max_shapes="x:70")) == [
        "plan"
    ]


def test_auto_warns_and_takes_the_next_backend_when_tensorrt_fails(tmp_path, caplog, monkeypatch):
    if not torch.cuda.is_available():
        # The order that `auto` chooses on a GPU.
        monkeypatch.setattr(
            "serrate.engine_builder.build.backends_to_try",
            lambda _: [BACKENDS["tensorrt"], BACKENDS["torch"]],
        )
    x = np.linspace(-1, 1, 14, dtype=np.float32)
    path = build_engine(write_model(tmp_path, ROWS_OF_SEVEN), samples={"x": x})
    assert any(r.levelname == "WARNING" and "TensorRT" in r.getMessage() for r in caplog.records)
    with load_engine(path) as engine:
        config = engine.config
        assert (config.backend, config.tensorrt, config.check.status) == ("torch", None, "passed")
        np.testing.assert_allclose(engine.run({"x": x})["y"], np.tanh(x).reshape(2, 7), atol=1e-6)
    assert not [file for file in path.iterdir() if "plan" in file.name or "partial" in file.name]


def test_the_workspace_limit_reaches_the_builder():
    trt = library()
    builder = create(trt, "Builder")
    config = _config(builder, Settings(trt, None, workspace_bytes=2**24))
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 2**24


def cut_plan(path):
    (path / "segment-1.plan").write_bytes((path / "segment-1.plan").read_bytes()[:1000])


def edit_first_step(**changes):
    def edit(path):
        steps = steps_of(path)
        (path / "plans.json").write_text(json.dumps([steps[0] | changes, *steps[1:]]))

    return edit


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (cut_plan, "has 1000 bytes but must have"),
        (lambda path: (path / "segment-2.plan").unlink(), "does not hold the plan"),
        (lambda path: (path / "plans.json").write_text("[{"), "cannot read"),
        (edit_first_step(plugins=["warp_drive"]), "needs the plugin 'warp_drive'"),
        (edit_first_step(file="../e/segment-0.plan"), "does not hold the plan"),
        (edit_first_step(kind="torch", nodes=["gone"]), "the graph lacks"),
    ],
)
def test_damage_is_found_before_tensorrt_reads_anything(flan, damage, words, tmp_path):
    path = shutil.copytree(flan, tmp_path / "e")
    damage(path)
    graph, ranges = main_part(read_graph(path / GRAPH), read_config(path))
    with pytest.raises(EngineError, match=words):
        tensorrt.program_from_plans(graph, ranges, path, torch.device("cuda", 0))


def test_profiles_come_from_the_shape_expressions():
    ranges = {"_tokens": Range(1, 4096, 32768), "batch": Range(1, 8, 64)}
    shape = [parse_dim("2*_tokens + batch"), 768]
    short, whole = (corner_shapes(shape, p) for p in profiles_from_ranges(ranges, False))
    assert short == [(3, 768), (264, 768), (1088, 768)]
    assert whole == [(3, 768), (8200, 768), (65600, 768)]
    assert profiles_from_ranges(ranges, True) == [
        ranges,
        ranges | {"_tokens": Range(128, 128, 128)},
    ]


@pytest.mark.parametrize(
    ("batch", "length", "budget", "count"),
    [
        (Range(1, 8, 64), Range(1, 512, 4096), 16384, 5),
        (Range(3, 3, 50), Range(16, 64, 512), 1536, 6),
        (Range(1, 8, 8), Range(1, 512, 512), 4096, 1),
    ],
)
def test_padded_inputs_get_profiles_that_follow_the_token_budget(batch, length, budget, count):
    limits = Limits({"b": batch, "n": length}, budget, [("b", "n")])
    profiles = [(p["b"], p["n"]) for p in profiles_from_ranges(limits.dims, True, limits)]
    assert len(profiles) == count and profiles[0][0].opt == batch.opt
    for b, n in profiles:
        assert b.max * n.max <= 2 * budget and b.opt * n.opt <= budget + b.opt * (length.min - 1)
        assert b.min <= b.opt <= b.max and n.min <= n.opt <= n.max and n.max % length.min == 0
    for rows in range(batch.min, batch.max + 1):
        longest = min(length.max, budget // rows)
        assert any(b.min <= rows <= b.max and longest <= n.max for b, n in profiles)


def test_a_cache_that_is_damaged_or_cannot_be_written_is_empty(tmp_path, monkeypatch):
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(tmp_path))
    CacheFile("kernels", 1).write(b"compiled")
    file = CacheFile("kernels", 1)
    assert (file.read(), CacheFile("kernels", 2).read()) == (b"compiled", b"")
    file.path.write_bytes(file.path.read_bytes()[:-1])
    assert file.read() == b""
    monkeypatch.setenv("SERRATE_CACHE_DIR", str(file.path))
    CacheFile("kernels", 1).write(b"compiled")
    assert CacheFile("kernels", 1).read() == b""
