"""A scalar that a model computes reaches the op at run time, or the export is refused."""

import onnx
import pytest
import torch
from support.op_cases.registry import CASES
from torch import Tensor, nn

from serrate.engine_builder import BuildError, build_engine, load_engine
from serrate.plugins import OPS

ops = torch.ops.tensorrt_llm
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
SCALARS = [
    (op.name, parameter.name)
    for op in OPS.values()
    for parameter in op.parameters
    if parameter.kind in ("int", "float", "bool") and parameter.name not in op.unused
]
SAMPLE = {"ids": torch.arange(9), "lengths": torch.tensor([2, 4, 3])}
OTHER = {"ids": torch.arange(23), "lengths": torch.tensor([20, 3])}
COMPUTED = {
    "data": ("max_seq_len", lambda model, x, lengths: lengths.max()),
    "size": ("max_attn_len", lambda model, x, lengths: x.size(0) // 4),
    # The older exporter cannot infer this size, and goes on with the traced one.
    "squeezed": ("max_seq_len", lambda model, x, lengths: x[:, None].squeeze().size(0)),
    "float": ("alpha", lambda model, x, lengths: x.size(0) ** -0.5),
}
FIXED = {
    "head size": ("alpha", lambda model, x, lengths: x.size(-1) ** -0.5),
    "unflattened": ("alpha", lambda model, x, lengths: 1 / x.unflatten(-1, (2, 2)).size(-1)),
    "heads": ("max_seq_len", lambda model, x, lengths: x.shape[1] * 3 // 2),
    "buffer": ("alpha", lambda model, x, lengths: 1 / model.limit),
    "table": ("max_seq_len", lambda model, x, lengths: model.items.weight.size(0)),
    "tensor": ("max_seq_len", lambda model, x, lengths: model.plain),
}


class Hstu(nn.Module):
    def __init__(self, name, compute):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.name, self.compute = nn.Embedding(100, 24), name, compute
        self.register_buffer("limit", torch.tensor(16))
        self.plain = torch.tensor(7)
        self.eval().requires_grad_(False)

    def forward(self, ids, lengths):
        # The older exporter loses the sizes of a chunk.
        x, offsets = self.items(ids).chunk(3, -1)[0], ops.lengths_to_offsets(lengths)
        x = x.view(x.size(0), 2, -1)
        x = 2 * ops.hstu_mha(3, 0.5, x, x, x, offsets)
        scalars = {"max_seq_len": 5, "alpha": 0.5, self.name: self.compute(self, x, lengths)}
        return ops.hstu_mha(q=x, k=x, v=x, seq_offsets=offsets, **scalars)


def export(model, path, dynamo):
    axes = {"ids": {0: "rows"}, "lengths": {0: "users"}}
    how = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "input_names": list(SAMPLE)}
    torch.onnx.export(model, tuple(SAMPLE.values()), str(path), dynamo=dynamo, **how)
    return path


@needs_torchscript
@pytest.mark.parametrize(("name", "argument"), SCALARS)
def test_a_trace_passes_every_scalar_at_run_time(name, argument):
    op = OPS[name]
    arguments, at = op.with_defaults(CASES[name].arguments(9)), op.positions[argument]

    def call(value):
        result = getattr(ops, name)(*arguments[:at], value, *arguments[at + 1 :])
        return arguments[op.positions[op.mutates]] + 0 if op.mutates else result

    traced = torch.jit.trace(call, torch.tensor(arguments[at]), check_trace=False)
    source = traced.graph.findNode(f"tensorrt_llm::{name}").inputsAt(at).node()
    assert list(source.inputs()) == list(traced.graph.inputs())
    torch.testing.assert_close(traced(torch.tensor(arguments[at])), call(arguments[at]))


@needs_torchscript
def test_a_named_overload_keeps_a_traced_size():
    def pad(values, offsets):
        return ops.jagged_to_padded_dense.default(values, offsets, offsets.diff().max())

    traced = torch.jit.trace(pad, (torch.ones(3), torch.tensor([0, 1, 3])))
    assert traced(torch.ones(4), torch.tensor([0, 3, 4])).tolist() == [[1, 1, 1], [1, 0, 0]]


@needs_torchscript
@pytest.mark.parametrize("kind", COMPUTED)
def test_a_saved_trace_follows_its_inputs_and_is_not_built(kind, tmp_path, capfd):
    model = Hstu(*COMPUTED[kind])
    torch.jit.save(torch.jit.trace(model, tuple(SAMPLE.values())), tmp_path / "m.pt")
    torch.testing.assert_close(torch.jit.load(tmp_path / "m.pt")(**OTHER), model(**OTHER))
    with pytest.raises(BuildError, match=f"hstu_mha: {model.name} .* pass a constant Python"):
        build_engine(tmp_path / "m.pt", samples=SAMPLE)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dynamo", [pytest.param(False, marks=needs_torchscript), True])
@pytest.mark.parametrize("kind", COMPUTED)
def test_an_export_refuses_a_computed_scalar(kind, dynamo, tmp_path):
    model = Hstu(*COMPUTED[kind])
    with pytest.raises(Exception, match=f"hstu_mha: {model.name} .* pass a constant Python"):
        export(model, tmp_path / "m.onnx", dynamo)


@needs_torchscript
@pytest.mark.parametrize("traced_first", [False, True])
@pytest.mark.parametrize("kind", FIXED)
def test_a_constant_that_the_tracer_sees_as_a_tensor_exports(kind, traced_first, tmp_path):
    model = Hstu(*FIXED[kind])
    source = torch.jit.trace(model, tuple(SAMPLE.values())) if traced_first else model
    node = onnx.load(export(source, tmp_path / "m.onnx", dynamo=False)).graph.node[-1]
    expected = float(model.compute(model, torch.empty(9, 2, 4), None))
    assert onnx.helper.get_node_attr_value(node, model.name) == expected


class Scripted(nn.Module):
    def forward(self, x: Tensor, offsets: Tensor, dense: Tensor, causal: bool = False) -> Tensor:
        longest = int((offsets[1:] - offsets[:-1]).max())
        x = torch.ops.tensorrt_llm.jagged_attention(
            x, x, x, offsets, None, x.size(1) ** -0.5, causal
        )
        return torch.ops.tensorrt_llm.jagged_dense_bmm_broadcast_add(
            longest, offsets, x[:, 0], dense
        )


@needs_torchscript
def test_a_scripted_module_may_compute_a_hint_or_a_constant_but_takes_no_flag(tmp_path):
    def batch(*offsets):
        x, dense = torch.randn(offsets[-1], 2, 4), torch.randn(len(offsets) - 1, 4, 5)
        return {"x": x, "offsets": torch.tensor(offsets), "dense": dense}

    torch.manual_seed(0)
    torch.jit.save(torch.jit.script(Scripted()), path := tmp_path / "m.pt")
    with load_engine(build_engine(path, samples=batch(0, 3, 5, 11))) as engine:
        other = batch(0, 20, 21)
        torch.testing.assert_close(engine.run(other)["output"].cpu(), Scripted()(**other))
    with pytest.raises(BuildError, match=r"jagged_attention: causal .* constant Python bool"):
        build_engine(path, samples=batch(0, 3, 5, 11) | {"causal": True})
