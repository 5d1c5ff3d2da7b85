"""Gradients, dense sides and split's host read under TorchScript, torch.compile and export."""

import pytest
import torch
from support.kernels import op_worker
from support.op_cases.jagged import JAGGED_CASES
from support.op_cases.registry import CASES, Draw
from support.oracles import jagged as plain
from torch import nn

from serrate.engine_builder import build_engine, load_engine
from serrate.plugins import OPS

HAS_TORCHSCRIPT = hasattr(torch.jit, "script")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
older = [pytest.param(how, marks=needs_torchscript) for how in ("traced", "scripted")]
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore:# The axis name",
)


class WithContext(nn.Module):
    """Puts a dense prefix before each sequence, mixes rows, and takes the prefix off again."""

    def forward(self, values, offsets, context):
        length = context.size(0)
        dense = context.repeat(offsets.size(0) - 1, 1)
        joined = torch.ops.tensorrt_llm.concat_2D_jagged(
            values, dense, values.size(0), length, offsets, None, 1
        )
        left, right = torch.ops.tensorrt_llm.split_2D_jagged(
            joined.size(0), joined.cumsum(0), max_len_right=length, offsets_left=offsets
        )
        return torch.cat([left, right])


def plainly_with_context(values, offsets, context):
    steps = torch.arange(len(offsets)) * len(context)
    joined = plain.concat(values, context.repeat(len(offsets) - 1, 1), offsets, steps, 1)
    return torch.cat(plain.split(joined.cumsum(0), offsets.cpu(), steps, 0, len(values)))


def context_inputs(rows, sequences, length, device="cpu"):
    draw = Draw(device)
    values, context = draw.floats(rows, 5), draw.floats(length, 5)
    return {"values": values, "offsets": draw.offsets(sequences, rows), "context": context}


def export(model, inputs, path, how, axes):
    if how == "default":
        options = {"dynamo": True, "dynamic_shapes": axes}
    else:
        options = {"dynamo": False, "dynamic_axes": axes}
    model = torch.jit.script(model) if how == "scripted" else model.eval()
    names = {"input_names": list(inputs), "output_names": ["output"]}
    torch.onnx.export(model, tuple(inputs.values()), str(path), verbose=False, **names, **options)


@pytest.mark.parametrize("name", [name for name in JAGGED_CASES if OPS[name].backward])
def test_opcheck_with_gradients(name, device):
    arguments = [
        x.requires_grad_() if isinstance(x, torch.Tensor) and x.is_floating_point() else x
        for x in CASES[name].arguments(9, device)
    ]
    kernel = getattr(torch.ops.tensorrt_llm, f"_{name}").default
    assert set(torch.library.opcheck(kernel, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("how", [older[1], "compiled"])
def test_gradients_survive(how, device):
    if how == "scripted":
        model = torch.jit.script(WithContext())
    else:
        backend = "inductor" if device == "cuda" else "aot_eager"
        model = torch.compile(WithContext(), fullgraph=True, dynamic=True, backend=backend)
    for sizes in ((9, 3, 2), (14, 6, 4), (30, 2, 3)):
        inputs = context_inputs(*sizes, device)
        floats = [inputs[name].requires_grad_() for name in ("values", "context")]
        upstream = torch.randint(5, (sizes[0] + sizes[1] * sizes[2], 5), device=device).float()
        ours, theirs = (
            torch.autograd.grad(function(**inputs), floats, upstream)
            for function in (model, plainly_with_context)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_the_embedding_bag_refuses_a_gradient():
    table, *rest = CASES["jagged_embedding_bag"].arguments(9)
    out = torch.ops.tensorrt_llm.jagged_embedding_bag(table.requires_grad_(), *rest)
    with pytest.raises(NotImplementedError, match="jagged_embedding_bag has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize("how", ["default", *older])
def test_a_dense_side_keeps_its_length_dynamic(how, tmp_path):
    axes = {"values": {0: "rows"}, "offsets": {0: "boundaries"}, "context": {0: "length"}}
    export(WithContext(), context_inputs(9, 3, 2), tmp_path / "model.onnx", how, axes)
    largest = {"values": [20, 5], "offsets": [8], "context": [6, 5]}
    path = build_engine(tmp_path / "model.onnx", backend="onnxruntime", max_shapes=largest)
    with load_engine(path) as engine:
        inputs = context_inputs(20, 6, 4)
        torch.testing.assert_close(engine.run(inputs)["output"], plainly_with_context(**inputs))


class SplitWithoutTotal(nn.Module):
    def forward(self, values, lefts, rights):
        left, right = torch.ops.tensorrt_llm.split_2D_jagged(9, values, None, None, lefts, rights)
        return torch.cat([left, 2 * right])


def split_inputs(left, right):
    lefts, rights = plain.offsets_of(left), plain.offsets_of(right)
    return {"values": Draw().floats(sum(left + right), 4), "lefts": lefts, "rights": rights}


@pytest.mark.parametrize("how", ["default", *older])
def test_an_export_of_split_asks_for_the_size_of_the_left_side(how, tmp_path):
    with pytest.raises(Exception, match="pass its number of rows as total_len_left"):
        export(SplitWithoutTotal(), split_inputs([2, 3], [1, 0]), tmp_path / "m.onnx", how, None)


def test_split_compiles_without_that_size():
    compiled = torch.compile(SplitWithoutTotal(), fullgraph=True, backend="aot_eager")
    for inputs in (split_inputs([2, 3], [1, 0]), split_inputs([1, 0], [1, 4])):
        assert torch.equal(compiled(**inputs), SplitWithoutTotal()(**inputs))


@pytest.mark.parametrize("capability", [80, 120])
def test_kernels_compile_for_other_gpus(compiler, capability):
    for name in ("concat_2D_jagged", "jagged_embedding_bag"):
        arguments = CASES[name].arguments(9, dtype=torch.bfloat16)
        assert compiler.call(op_worker.compile_kernels, name, arguments, capability)
