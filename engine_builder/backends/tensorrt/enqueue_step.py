"""A plugin between plans: the runtime does what TensorRT would, and calls its `enqueue`."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from ....plugins.adapters.tensorrt import register_plugins, take_plugin_error
from ....plugins.adapters.tensorrt_values import Fields, TensorRT, trt_type
from ....plugins.op import Spec, allocate
from ...format.dims import Dim, size_of, symbols_in
from ...graph.conversions import TORCH_FROM_NUMPY
from ...graph.ir import Node, Tensor
from ...graph.walk import describe, is_constant, names
from ..program import Step
from ..pytorch.weights import Weights
from .layers import plugin_fields, plugin_inputs


def enqueue_step(
    trt: TensorRT,
    node: Node,
    sizes: Sequence[Dim],
    input_axes: Mapping[Any, tuple[Tensor, int]],
    device: torch.device,
    weights: Weights,
) -> Step:
    """`sizes` are the plugin's shape inputs. `input_axes` says where to read each dimension."""
    fields = Fields(trt, plugin_fields(node))
    creator = register_plugins(trt)[node.op]
    plugin = creator.create_plugin(node.name, fields.collection, trt.TensorRTPhase.RUNTIME)
    operands = plugin_inputs(node)[0]
    fixed = [weights.contiguous(t) if is_constant(t) else None for t in operands]
    read = [tensor for tensor in operands if not is_constant(tensor)]
    types = [TORCH_FROM_NUMPY[tensor.dtype] for tensor in operands]
    axes = {name: input_axes[name] for name in sorted(symbols_in(sizes))}

    @lru_cache(maxsize=1)
    def describe_call(shapes: tuple, dims: tuple[int, ...]) -> tuple[list[Spec], list, list, int]:
        values = [size_of(size, dict(zip(axes, dims, strict=True))) for size in sizes]
        inputs = [Spec(*pair) for pair in zip(shapes, types, strict=True)]
        # A negative size would otherwise be reported by the allocator.
        meta = allocate(inputs, torch.device("meta"))
        plugin.call.op.validate(plugin.call.arguments(meta, values))
        outputs = plugin.call.outputs(shapes, values)
        needed = plugin.call.scratch_bytes(shapes, [spec.shape for spec in outputs])
        return outputs, tensor_descs(trt, inputs), tensor_descs(trt, outputs), needed

    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        given = iter(tensors)
        inputs = [next(given).to(device).contiguous() if t is None else t for t in fixed]
        dims = tuple(next(given).shape[axis] for _, axis in axes.values())
        specs, input_desc, output_desc, needed = describe_call(tuple(t.shape for t in inputs), dims)
        outputs = allocate(specs, device)
        workspace = torch.empty(needed, dtype=torch.uint8, device=device)
        try:
            plugin.enqueue(
                input_desc,
                output_desc,
                [tensor.data_ptr() for tensor in inputs],
                [tensor.data_ptr() for tensor in outputs],
                workspace.data_ptr(),
                torch.cuda.current_stream().cuda_stream,
            )
        finally:
            take_plugin_error()
        return outputs[: len(node.outputs)]

    sized_by = [tensor for tensor, _ in axes.values()]
    return Step(describe(node), names([*read, *sized_by]), names(node.outputs), run)


def tensor_descs(trt: TensorRT, specs: Sequence[Any]) -> list[Any]:
    descs = [trt.PluginTensorDesc() for _ in specs]
    for desc, spec in zip(descs, specs, strict=True):
        desc.dims, desc.type = trt.Dims(list(spec.shape)), trt_type(trt, spec.dtype)
    return descs
