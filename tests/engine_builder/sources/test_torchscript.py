import os
import weakref

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from serrate.engine_builder import BuildError, CheckError, build_engine, load_engine
from serrate.engine_builder.cli import main
from serrate.engine_builder.options import BuildOptions
from serrate.engine_builder.sources.torchscript import export
from serrate.engine_builder.sources.torchscript.export import dynamic_axes
from serrate.engine_builder.sources.torchscript.module import SavedModule

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]


class Biased(nn.Module):
    """Fills a bias in place, in a tensor of its own making."""

    def __init__(self):
        super().__init__()
        self.table, self.project = nn.Parameter(torch.randn(2, 8)), nn.Linear(6, 6)

    def forward(self, x: Tensor) -> Tensor:
        length = x.size(1)
        bias = torch.empty(2, length, length)
        torch.ops.tensorrt_llm.relative_attention_bias(bias, self.table, 2, length - 1, 8, True, 16)
        return bias.sum(0).softmax(-1) @ self.project(x)


class IntoArgument(nn.Module):
    def forward(self, out: Tensor, table: Tensor, unused: Tensor, gain: float = 2.0) -> Tensor:
        torch.ops.tensorrt_llm.relative_attention_bias(out, table, 2, 4, 8, False, 16)
        return out * gain


class IntoBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.zeros(2, 5, 5))

    def forward(self, table: Tensor) -> Tensor:
        torch.ops.tensorrt_llm.relative_attention_bias(self.bias, table, 2, 4, 8, False, 16)
        return self.bias + 1


class IntoSlice(nn.Module):
    def forward(self, x: Tensor, table: Tensor) -> Tensor:
        y = x * 2
        torch.ops.tensorrt_llm.relative_attention_bias(y[1], table, 2, 4, 8, True, 16)
        torch.ops.tensorrt_llm.broadcast_add_(y, x)
        return y


class Jagged(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(2, 8))

    def forward(self, q: Tensor, offsets: Tensor, user: Tensor, width: int) -> dict[str, Tensor]:
        rows = torch.ops.tensorrt_llm.jagged_attention(q, q, q, offsets, self.table).flatten(1)
        dense = torch.ops.tensorrt_llm.jagged_to_padded_dense(rows, offsets, width)
        return {"rows": rows, "pooled": dense.sum(1) + user}


class Looping(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        while bool(x.abs().max() < 50):
            x = torch.ops.tensorrt_llm.broadcast_add(x, x)
        return x, x.sum()


class Optionals(nn.Module):
    def forward(self, x: Tensor, gain: Tensor | None = None, shift: Tensor | None = None) -> Tensor:
        x = x if gain is None else x * gain
        return x if shift is None else x + shift


class ThroughView(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        y = x + 1
        y.view(-1).mul_(3)
        return y


class Weighted(nn.Module):
    """Its weights are tied, listed, equal to each other, and named like its input and output."""

    def __init__(self):
        super().__init__()
        self.x, self.output = nn.Parameter(torch.randn(6)), nn.Parameter(torch.randn(6))
        self.gains = nn.ParameterList([torch.ones(6), torch.ones(6), torch.randn(6)])
        self.layers = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6))
        self.layers[1].weight = self.layers[0].weight
        self.register_buffer("shift", torch.randn(6), persistent=False)
        self.items = nn.Embedding(6, 6)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.items(x.argmax(1))
        for gain in self.gains:
            x = x * gain + self.x
        return self.layers(x) * self.output + self.shift


def saved(module, folder):
    torch.jit.save(
        module if hasattr(module, "graph") else torch.jit.script(module), folder / "m.pt"
    )
    return folder / "m.pt"


def floats(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.mark.parametrize(("backend", "traced"), [("onnxruntime", False), ("torch", True)])
def test_the_command_builds_an_in_place_op_with_dynamic_sizes(tmp_path, capsys, backend, traced):
    module, sample = Biased(), floats(3, 5, 6)
    path = saved(torch.jit.trace(module, sample) if traced else module, tmp_path)
    before = path.read_bytes()
    np.savez(tmp_path / "inputs.npz", x=sample.numpy())
    assert main([str(path), "--samples", str(tmp_path / "inputs.npz"), "--backend", backend]) == 0
    report = capsys.readouterr().out
    assert "x float32 [x_0, x_1, 6]" in report
    assert "against the module itself" in report
    assert "passed at 3 sizes" in report
    engine, x = load_engine(tmp_path / "m.engine"), floats(2, 40, 6)
    assert engine.config.plugins == {"relative_attention_bias": 1}
    torch.testing.assert_close(engine.run({"x": x})["output"], module(x))
    assert path.read_bytes() == before


def test_a_write_to_an_argument_leaves_the_caller_s_tensor_alone(tmp_path):
    given = {"out": torch.zeros(2, 5, 5), "table": floats(2, 8), "unused": floats(7)}
    engine = load_engine(build_engine(saved(IntoArgument(), tmp_path), samples=given))
    given["table"] = given["table"] + 1
    found = engine.run(given)["output"]
    assert not given["out"].any()
    torch.testing.assert_close(found, IntoArgument()(**given))


def test_a_write_to_a_buffer(tmp_path):
    path = build_engine(saved(IntoBuffer(), tmp_path), samples={"table": floats(2, 8)})
    table = floats(2, 8) * 3
    torch.testing.assert_close(
        load_engine(path).run({"table": table})["output"], IntoBuffer()(table)
    )


def test_a_write_to_a_slice_and_then_to_the_whole(tmp_path):
    samples = {"x": floats(3, 2, 5, 5), "table": floats(2, 8)}
    engine = load_engine(build_engine(saved(IntoSlice(), tmp_path), samples=samples))
    other = samples | {"x": floats(6, 2, 5, 5)}
    torch.testing.assert_close(engine.run(other)["output"], IntoSlice()(**other))


def test_jagged_inputs_a_number_and_named_outputs(tmp_path):
    def batch(*offsets):
        q, user = floats(offsets[-1], 2, 4), floats(len(offsets) - 1, 8)
        return {"q": q, "offsets": torch.tensor(offsets), "user": user}

    module = Jagged()
    path = build_engine(saved(module, tmp_path), samples=batch(0, 3, 5, 11) | {"width": 6})
    engine, other = load_engine(path), batch(0, 9, 9, 10, 14, 20)
    assert engine.config.inputs[0].shape == ["q_0", 2, 4]
    torch.testing.assert_close(
        engine.run(other | {"width": torch.tensor(9)}), module(**other, width=9)
    )


def test_a_loop_that_calls_an_op(tmp_path):
    engine = load_engine(build_engine(saved(Looping(), tmp_path), samples={"x": floats(3, 4)}))
    x = floats(5, 4) / 100
    torch.testing.assert_close(tuple(engine.run({"x": x}).values()), Looping()(x))


def test_an_optional_argument_is_an_input_if_it_has_a_sample(tmp_path):
    samples = {"x": floats(3, 4), "shift": floats(3, 4) + 1}
    engine = load_engine(build_engine(saved(Optionals(), tmp_path), samples=samples))
    torch.testing.assert_close(engine.run(samples)["output"], Optionals()(**samples))


def test_a_bf16_module_takes_its_samples_as_fp32(tmp_path):
    module, x = nn.Linear(4, 8).bfloat16(), floats(5, 4).bfloat16()
    path = build_engine(saved(module, tmp_path), samples={"input": floats(3, 4).numpy()})
    torch.testing.assert_close(load_engine(path).run({"input": x})["output"], module(x))


@pytest.mark.parametrize("traced", [False, True])
def test_a_large_module_is_never_loaded_twice_at_once(tmp_path, monkeypatch, traced):
    model, x, loaded = Weighted(), floats(3, 6), []
    path = saved(torch.jit.trace(model, x) if traced else model, tmp_path)
    load = torch.jit.load

    def load_alone(*arguments, **options):
        assert all(earlier() is None for earlier in loaded)
        module = load(*arguments, **options)
        loaded.append(weakref.ref(module.output.untyped_storage()))
        return module

    monkeypatch.setattr(export, "_LARGE_BYTES", 1)
    monkeypatch.setattr(torch.jit, "load", load_alone)
    engine = load_engine(build_engine(path, samples={"x": x}))
    assert len(loaded) == 2 and any("against the module itself" in n for n in engine.config.notes)
    torch.testing.assert_close(engine.run({"x": floats(7, 6)})["output"], model(floats(7, 6)))


@pytest.mark.parametrize("large", [2**27, 0])
def test_an_export_that_loses_a_write_fails_the_check(tmp_path, monkeypatch, large):
    monkeypatch.setattr(export, "_LARGE_BYTES", large)
    with pytest.raises(CheckError, match="differs from the module's"):
        build_engine(saved(ThroughView(), tmp_path), samples={"x": floats(3, 4)})


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, r"give --samples .*x=\.\.\."),
        ({"y": floats(1, 2, 6)}, r"hold \['y'\] but .* takes \['x'\]"),
        ({"x": floats(1, 2, 7)}, "fails on the samples: .*shapes cannot be multiplied"),
    ],
)
def test_bad_samples(tmp_path, samples, message):
    with pytest.raises(BuildError, match=message):
        build_engine(saved(Biased(), tmp_path), samples=samples)


def test_a_checkpoint_and_a_cut_file_are_refused(tmp_path):
    path = saved(Biased(), tmp_path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(BuildError, match="cut short"):
        build_engine(path)
    torch.save(Biased().state_dict(), path)
    with pytest.raises(BuildError, match="no TorchScript module"):
        build_engine(path)


def test_a_torch_without_torchscript_names_one_that_has_it(tmp_path, monkeypatch):
    path = saved(Biased(), tmp_path)
    monkeypatch.delattr(torch.jit, "script")
    with pytest.raises(BuildError, match=r"pip install torch==2\.13"):
        build_engine(path)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(4, 3)

    def forward(self, x: Tensor, ids: Tensor, repeats: int, mask: Tensor | None = None) -> Tensor:
        picked = self.project(x) * nn.functional.one_hot(ids, 3) * repeats
        return picked if mask is None else picked * mask


def test_samples_in_other_types_and_with_extra_keys_give_the_clean_engine(tmp_path, caplog):
    module, x, ids = Lookup(), floats(5, 4), torch.tensor([0, 2, 1, 1, 0])
    samples = {"x": x.double().numpy(), "ids": ids.int().numpy(), "repeats": 2.0, "labels": ids}
    engine = load_engine(build_engine(path := saved(module, tmp_path), samples=samples))
    assert [info.dtype for info in engine.config.inputs] == ["float32", "int64", "int64"]
    found = engine.run({"x": x, "ids": ids, "repeats": torch.tensor(3)})["output"]
    torch.testing.assert_close(found, module(x, ids, 3))
    assert "['labels'] are left out" in caplog.text
    with pytest.raises(BuildError, match="'repeats' is a int and its sample is float64"):
        build_engine(path, samples=samples | {"repeats": 2.5})
    for name in ("maks", "attention_mask"):
        with pytest.raises(BuildError, match="name each array after its argument"):
            build_engine(path, samples=samples | {name: x})


def test_an_op_that_aborts_at_another_size_does_not_end_the_build(tmp_path):
    def fixed_rows(x):
        return x.clone() if len(x) == 3 else os.abort()

    library = torch.library.Library("aborting", "FRAGMENT")
    library.define("fixed_rows(Tensor x) -> Tensor")
    library.impl("fixed_rows", fixed_rows, "CPU")
    torch.jit.save(torch.jit.script(Aborting()), path := tmp_path / "model.pt")
    options = BuildOptions(samples={"x": np.ones((3, 2), np.float32)})
    assert dynamic_axes(SavedModule(path, options), options) == {"x": {1: "x_1"}}


class Aborting(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.aborting.fixed_rows(x)
