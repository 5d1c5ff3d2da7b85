"""A plugin node as a step that calls the op's launcher, or its CPU path."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ...plugins import OPS
from ...plugins.adapters.onnx_node import arguments_from_node, input_parameters
from ..format.markers import IN_PLACE
from ..graph.conversions import tensor_from_array
from ..graph.ir import Node, Tensor
from ..graph.plugin_nodes import named_arguments, size_positions
from ..graph.walk import describe, is_constant, names, origin, variables
from .program import Step


def plugin_step(
    node: Node,
    device: torch.device,
    sizes_on_host: bool = True,
    constant: Callable[[Tensor], torch.Tensor] | None = None,
    reference: bool = False,
    whole_graph: bool = False,
) -> Step:
    """`constant` gives a weight on the device, for a caller that shares them between steps.

    `whole_graph` says that the node's graph is all that a CUDA graph of this step would hold.
    """
    op, sizes = OPS[node.op], size_positions(node)
    op = replace(op, cpu=None) if reference else op
    fixed: list[Any] = [None] * len(node.inputs)
    for index, tensor in enumerate(node.inputs):
        if is_constant(tensor) and index in sizes:
            fixed[index] = int(tensor.values.item())
        elif is_constant(tensor):
            fixed[index] = (
                constant(tensor) if constant else tensor_from_array(tensor.values).to(device)
            )
    slots = [i for i, tensor in enumerate(node.inputs) if tensor.name and not is_constant(tensor)]
    prepared, given, on_gpu = {}, named_arguments(node), device.type == "cuda"
    if op.prepare and on_gpu and all(is_constant(given[name]) for name in op.prepared_from):
        prepared = op.prepare(*arguments_from_node(op, _or_unread(fixed, node), node.attrs))
    # Whatever fills the inputs of a CUDA graph has finished before the graph starts.
    early = [given[name] for name in op.reads_early if given[name] is not None]
    may_settle = on_gpu and whole_graph and bool(early) and not any(t.inputs for t in early)
    attributes, parameters = dict(node.attrs), input_parameters(op, node.attrs)
    sources = [(parameters[index].name, origin(node.inputs[index]).name) for index in slots]
    # Steps of decoding repeat their shapes, and on a CPU validating each took a twentieth of them.
    validated: tuple[Any, torch.device | None] = None, None

    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        nonlocal validated
        inputs = fixed.copy()
        for index, tensor in zip(slots, tensors, strict=True):
            inputs[index] = int(tensor) if index in sizes else tensor
        settled = may_settle and torch.cuda.is_current_stream_capturing()
        keywords = prepared | {"settled": True} if settled else prepared
        into = inputs[:1] if IN_PLACE in attributes else None
        key = [(t.shape, t.dtype, t.device) for t in tensors], [inputs[index] for index in sizes]
        try:
            arguments = arguments_from_node(op, inputs, attributes)
            if (last := validated)[0] != key:
                last = validated = key, op.validate(arguments)
            return op.run(arguments, into, keywords, last[1])
        except ValueError as error:
            named = [f"; {key} is {name!r}" for key, name in sources if key in str(error).split()]
            raise ValueError(str(error) + "".join(named)) from None

    reason = None if sizes_on_host else "has an output size that depends on values"
    return Step(describe(node), names(variables(node.inputs)), names(node.outputs), run, reason)


def _or_unread(fixed: Sequence[Any], node: Node) -> list[Any]:
    """`prepare` reads only constants, so the graph's own tensors can stand in for the rest."""
    pairs = zip(fixed, node.inputs, strict=True)
    return [tensor if value is None and tensor.name else value for value, tensor in pairs]
