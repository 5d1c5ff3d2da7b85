"""Real TensorRT builds plans that hold our plugins. TensorRT-RTX 1.7 needs no GPU for that."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import plans
from support.graphs.small import write_model
from support.models.modern import modern_folder, modern_model
from support.models.text import tiny_onnx
from support.op_cases.registry import CASES, MODELLED
from support.tensorrt import needs_any, op_onnx, steps_of

from serrate.engine_builder import build_engine
from serrate.plugins import OPS

sys.path.append(str(Path(__file__).parents[4] / "examples"))

import hstu_ranker

pytestmark = needs_any
SMALL = {"max_batch_size": 4, "max_seq_len": 64}


def assert_holds(folder, calls, names):
    """TensorRT called each plugin's rules, and wrote its fields into the plan."""
    assert calls.keys() == {(name, method) for name in names for method in plans.BUILD_CALLS}
    plan = (folder / "model.plan").read_bytes()
    assert all(name.encode() in plan for name in names) and b"input_types" in plan


def test_every_op_is_in_a_model():
    assert {op for name in MODELLED for op in (name, *CASES[name].also_calls)} == set(OPS)


@pytest.mark.parametrize("name", MODELLED)
def test_a_model_that_calls_an_op_is_one_plan(parser, name, tmp_path):
    samples = {key: tensor.numpy() for key, tensor in CASES[name].inputs(9).items()}
    report, calls = parser.call(plans.build_plan, op_onnx(name), tmp_path, {"samples": samples})
    assert_holds(tmp_path, calls, {name, *CASES[name].also_calls})
    assert "after register_plugins()" in report


@pytest.mark.parametrize(
    ("kind", "precision"), [("flan", "bf16"), ("mpnet", "fp16"), ("bert", "fp32")]
)
def test_an_encoder_is_one_plan_with_its_attention_fused(parser, kind, precision, tmp_path):
    options = SMALL | {"precision": precision}
    report, calls = parser.call(plans.build_plan, tiny_onnx(kind), tmp_path, options)
    assert_holds(tmp_path, calls, {"jagged_attention"})
    assert f"model.plan, {precision}, built by TensorRT" in report
    assert "'attention_mask' must hold only 0 and 1" in report
    assert re.findall("profile .*", report) == ["profile 0: batch 1 to 4; length 1 to 64"]


def test_the_report_says_what_only_the_plan_leaves_unfused(parser, tmp_path):
    folder = modern_folder(modern_model("modernbert"), tmp_path / "model")
    report, _ = parser.call(plans.build_plan, folder, tmp_path, SMALL | {"pooling": "cls"})
    (declined,) = re.findall(".*declined.*", report)
    assert declined.startswith("plan: attention: declined 1 of 2")
    assert "--padding-side right" in declined


def test_the_ranker_is_one_plan(parser, tmp_path):
    sizes = hstu_ranker.Sizes(layers=1, width=32, heads=2, head_size=16, items=50, hidden=8)
    batch = hstu_ranker.made_up_batch(sizes, [5, 9], [2, 3])
    model = hstu_ranker.export(hstu_ranker.Ranker(sizes).eval(), batch, tmp_path / "ranker.onnx")
    _, calls = parser.call(plans.build_plan, model, tmp_path, {"samples": batch})
    names = {name for name, _ in calls}
    assert names >= {"hstu_mha", "concat_2D_jagged", "split_2D_jagged"}
    assert_holds(tmp_path, calls, names)


def test_a_packed_core_is_one_plan_as_for_full_tensorrt(parser, tmp_path):
    options = {"backend": "torch", "precision": "bf16", "no_check": True}
    path = build_engine(tiny_onnx("flan"), tmp_path / "e", **options)
    assert parser.call(plans.compile_inside, path)[0].endswith("1 plan, with 2 plugin calls inside")
    (step,) = steps_of(path)
    assert (step["kind"], step["plugins"]) == ("plan", ["jagged_attention"])


def test_tensorrt_takes_an_outputs_type_and_shape_from_the_ops_rule(parser, tmp_path):
    text = """g (float16[4, 32] table, float[n, 9] x) => (float16[] y) {
        zero = Constant<value = int64 {0}>()  one = Constant<value = int64 {1}>()
        shape = Shape(x)  queries = Gather(shape, zero)  keys = Gather(shape, one)
        y = tensorrt_llm.relative_position_bias(table, queries, keys, zero)
    }"""
    found = parser.call(plans.parsed_network, write_model(tmp_path, text), tmp_path)
    assert found == [("HALF", (4, -1, 9))]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_build_makes_the_parsers_link_itself(parser, tmp_path):
    path = tmp_path / "flan.plan"
    engine = build_engine(tiny_onnx("flan"), tmp_path / "e", plan=path, precision="fp16", **SMALL)
    assert b"jagged_attention" in path.read_bytes()
    assert "plan: not checked, because there is no GPU" in (engine / "config.json").read_text()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["e", "flan.plan"]
