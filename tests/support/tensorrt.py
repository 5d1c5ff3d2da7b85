"""Drives a plugin as TensorRT would, and marks what needs one TensorRT or the other."""

import inspect
import json
import zlib
from importlib.util import find_spec

import pytest
import torch
from support.models.text import cached_onnx
from support.op_cases.registry import CASES

from serrate.plugins import OPS
from serrate.plugins.adapters.tensorrt import Operand
from serrate.plugins.adapters.tensorrt_call import carried

GUARD = 1024

needs_any = pytest.mark.skipif(
    not (find_spec("tensorrt") or find_spec("tensorrt_rtx")),
    reason="needs TensorRT or TensorRT-RTX",
)
needs_rtx = pytest.mark.skipif(
    not find_spec("tensorrt_rtx") or bool(find_spec("tensorrt")),
    reason="needs TensorRT-RTX, and full TensorRT not to be installed",
)
needs_full = pytest.mark.skipif(
    not find_spec("tensorrt"), reason="needs full TensorRT 10 or 11, which is not installed"
)


def op_onnx(name):
    """A model that calls the op. The older exporter is quicker, where it can be used."""
    dynamo = OPS[name].mutates is not None or not hasattr(torch.jit, "script")
    recipe = OPS[name].signature + inspect.getsource(CASES[name].module)
    key = f"tensorrt-{name}-{zlib.crc32(recipe.encode()):x}"
    return cached_onnx(key, lambda path: CASES[name].export(path, dynamo))


def steps_of(engine_path):
    return json.loads((engine_path / "plans.json").read_text())


def notes_of(engine_path):
    return "\n".join(json.loads((engine_path / "config.json").read_text())["notes"])


def split_arguments(op, arguments, constant=()):
    """What `create_plugin` takes, then the plugin's inputs and the values of its shape inputs."""
    described, tensors, sizes = [], [], []
    for parameter, value in zip(op.parameters, arguments, strict=True):
        if value is None or not parameter.is_input:
            described.append(value)
        elif parameter.kind == "size":
            described.append(...)
            sizes.append(value)
        else:
            group = value if parameter.kind == "tensors" else [value]
            operands = [Operand(t.dtype, t.dim(), parameter.name in constant) for t in group]
            described.append(operands if parameter.kind == "tensors" else operands[0])
            tensors += group
    return described, tensors, sizes


class Memory:
    """A call's inputs, outputs and workspace as TensorRT lays them out, with guards around each."""

    def __init__(self, call, tensors, sizes):
        self.call, self._blocks, self._device = call, [], tensors[0].device
        self.inputs = [self._guarded(t.shape, carried(t.dtype)).copy_(t) for t in tensors]
        shapes = [tensor.shape for tensor in tensors]
        specs = call.outputs(shapes, sizes)
        self.outputs = [self._guarded(spec.shape, carried(spec.dtype)) for spec in specs]
        needed = call.workspace_bytes(shapes, [spec.shape for spec in specs])
        self.workspace = self._guarded([needed], torch.uint8)

    def _guarded(self, shape, dtype):
        size = torch.Size(shape).numel() * dtype.itemsize
        block = torch.full((size + 2 * GUARD,), 0xFF, dtype=torch.uint8, device=self._device)
        self._blocks.append(block)
        return block[GUARD : GUARD + size].view(dtype).view(tuple(shape))

    def guards_are_intact(self):
        return all((torch.cat([b[:GUARD], b[-GUARD:]]) == 0xFF).all() for b in self._blocks)

    def results(self):
        pairs = zip(self.outputs[: self.call.op.output_count], self.call.output_types, strict=False)
        return [output.to(dtype) for output, dtype in pairs]


def _mapped(arguments, change):
    def one(value):
        if isinstance(value, list | tuple):
            return [one(item) for item in value]
        return change(value) if isinstance(value, torch.Tensor) else value

    return one(arguments)


def assert_matches_reference(op, arguments, results):
    """Within three times the error of the reference itself at the arguments' type."""
    arguments = _mapped(arguments, torch.Tensor.cpu)
    wide = _mapped(arguments, lambda t: t.double() if t.is_floating_point() else t)
    wide = arguments if op.keeps_types else wide
    for found, own, exact in zip(
        results, op.reference(*arguments), op.reference(*wide), strict=True
    ):
        assert (found.shape, found.dtype) == (own.shape, own.dtype)
        if not own.is_floating_point():
            assert torch.equal(found.cpu(), own)
            continue
        floor = 4 * torch.finfo(own.dtype).eps * exact.norm()
        assert (found.cpu().double() - exact).norm() <= 3 * (own.double() - exact).norm() + floor
