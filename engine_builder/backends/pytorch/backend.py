"""The torch backend. It turns each node into a step as an engine loads, and stores nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...analysis.host_tensors import host_tensors
from ...analysis.value_rules import is_unwatched_lookup
from ...errors import BackendError
from ...format.config import Ranges
from ...graph.control_flow import gives_containers
from ...graph.conversions import TORCH_FROM_NUMPY, view_of
from ...graph.edit import Editor, copy_graph
from ...graph.ir import Graph, Node, Tensor
from ...graph.plugin_nodes import op_of, size_positions
from ...graph.walk import ancestors, describe, is_constant, names, present, variables
from ..base import Backend
from ..onnxruntime import CPU, session_step
from ..plugin_step import plugin_step
from ..program import Program, Step
from ..segments import describe_segments
from .fusion.attention import attention_run
from .fusion.fuse import fuse_graph
from .fusion.nodes import Attention, Linear, Plan, Target, plan_of, target_of
from .fusion.row_kernels import may_be_column_major, with_column_major
from .linear.steps import LinearSteps
from .operators import arithmetic, matmul_conv, movement, resize  # noqa: F401 (they fill the table)
from .operators.table import OPERATORS, function_from_node, given_inputs
from .weights import Weights

_CONTAINERS = (
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SplitToSequence",
    "Optional",
)


def program_from_graph(
    graph: Graph, device: torch.device, fuse: bool = True, whole: bool = True
) -> Program:
    """`graph` must have its types and shapes, and is left as it is.

    Without `fuse`, each node runs alone at its own precision. Without `whole`, other steps may
    come before these in one CUDA graph.
    """
    device = torch.device(device)
    return program_for_target(graph, device, target_of(device) if fuse else None, whole)


def program_for_target(
    graph: Graph, device: torch.device, target: Target | None, whole: bool = True
) -> Program:
    """A GPU's target also runs on the CPU, under Triton's interpreter."""
    graph = copy_graph(graph)
    host = host_tensors(graph)
    if target is not None:
        fuse_graph(graph, host, target)
    return _Lowering(graph, host, device, target, whole).program()


class _Lowering:
    def __init__(
        self, graph: Graph, host: set[str], device: torch.device, target: Target | None, whole: bool
    ) -> None:
        self._graph, self._host, self._device, self._whole = graph, host, device, whole
        self._linears = LinearSteps(device, target)
        self._target = target
        self._foreign = _foreign_values(graph)
        self._weights = Weights(device)
        self._fresh = Editor(graph).fresh
        self._steps: list[Step] = []
        self._uploaded: dict[str, str] = {}

    def program(self) -> Program:
        for node in self._graph.nodes:
            if self._foreign.isdisjoint(names(node.outputs)):
                self._steps.append(self._step(node))
        outputs = [self._output(tensor) for tensor in self._graph.outputs]
        return Program(self._steps, names(self._graph.inputs), outputs)

    def _step(self, node: Node) -> Step:
        if op_of(node) is not None:
            return self._plugin_step(node)
        if (plan := plan_of(node)) is not None:
            return self._fused_step(node, plan)
        on_host = self._host.issuperset(names(present(node.outputs)))
        function = function_from_node(node, self._graph.opset, CPU if on_host else self._device)
        if function is None or not self._foreign.isdisjoint(names(node.inputs)):
            return self._fallback_step(node, on_host)
        return self._table_step(node, function, on_host)

    def _table_step(self, node: Node, function: Callable[..., Any], on_host: bool) -> Step:
        entry = OPERATORS[node.op]
        reason, inputs = entry.uncapturable, given_inputs(node)
        if is_unwatched_lookup(node):
            function = movement.with_indices_checked(node, function)
            reason = None if on_host else "checks its indices on the host"
        fixed: list[Any] = [None] * len(inputs)
        slots, read = [], []
        for index, tensor in enumerate(inputs):
            as_number = index in entry.numbers
            if is_constant(tensor) and (as_number or on_host):
                values = view_of(tensor.values)
                fixed[index] = values.tolist() if as_number else values
            elif is_constant(tensor):
                fixed[index] = self._weights(tensor)
            elif tensor.name:
                slots.append((index, as_number))
                read.append(tensor.name if as_number or on_host else self._on_device(tensor))
                if as_number and tensor.name not in self._host:
                    reason = "reads a computed value on the host"
        kept = [index for index, tensor in enumerate(node.outputs) if tensor.name]
        # Range reads only numbers, which carry no type.
        dtype = TORCH_FROM_NUMPY.get(inputs[0].dtype) if node.op == "Range" else None

        def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
            arguments = fixed.copy()
            for (index, as_number), tensor in zip(slots, tensors, strict=True):
                arguments[index] = tensor.tolist() if as_number else tensor
            result = function(*arguments)
            if entry.several_outputs:
                return [result[index] for index in kept]
            return [result if dtype is None else result.to(dtype)]

        return Step(describe(node), read, names(present(node.outputs)), run, reason)

    def _fused_step(self, node: Node, plan: Plan) -> Step:
        if isinstance(plan, Linear):
            run, choices = self._linears.lower(plan)
        elif isinstance(plan, Attention):
            run, choices = attention_run(plan), []
        else:
            # Triton is needed on a GPU only.
            from .fusion.row_kernels import rows_run

            run, choices = rows_run(plan, self._weights, self._target == "hopper"), []
            if turned := [i for i, (t, _) in enumerate(plan.operands) if may_be_column_major(t)]:
                run = with_column_major(node, run, rows_run(plan, self._weights, False, turned))
        read = [self._on_device(tensor) for tensor in variables(node.inputs)]
        slow = isinstance(plan, Linear) and plan.slow_to_launch
        return Step(
            describe(node), read, names(node.outputs), run, slow_to_launch=slow, choices=choices
        )

    def _plugin_step(self, node: Node) -> Step:
        sizes = size_positions(node)
        on_host = self._host.issuperset(names(variables(node.inputs[index] for index in sizes)))
        step = plugin_step(
            node, self._device, on_host, self._weights.contiguous, whole_graph=self._whole
        )
        read = [
            tensor.name if index in sizes else self._on_device(tensor)
            for index, tensor in enumerate(node.inputs)
            if tensor.name and not is_constant(tensor)
        ]
        return replace(step, inputs=read)

    def _fallback_step(self, node: Node, on_host: bool) -> Step:
        feeding = ancestors(node.inputs, lambda tensor: tensor.name not in self._foreign)
        device = CPU if on_host else self._device
        step = session_step([*feeding, node], present(node.outputs), self._graph, device)
        return replace(step, uncapturable=None) if on_host and not feeding else step

    def _on_device(self, tensor: Tensor) -> str:
        """The name of the tensor, or of its copy on the device if it lives on the host."""
        if tensor.name not in self._host or self._device.type == "cpu":
            return tensor.name
        if tensor.name not in self._uploaded:
            name = self._uploaded[tensor.name] = self._fresh("uploaded")
            device = self._device
            label = f"upload of {tensor.name!r}"
            self._steps.append(Step(label, [tensor.name], [name], lambda x: [_filled(x, device)]))
        return self._uploaded[tensor.name]

    def _output(self, tensor: Tensor) -> str:
        name, label = self._fresh("output"), f"output {tensor.name!r}"
        if is_constant(tensor):
            values = self._weights.contiguous(tensor)
            step = Step(label, [], [name], lambda: [values])
        else:
            step = Step(label, [self._on_device(tensor)], [name], lambda x: [x.contiguous()])
        self._steps.append(step)
        return name


def _foreign_values(graph: Graph) -> set[str]:
    """What no tensor can hold, such as text or a sequence, and whatever is made along with it.

    These stay inside ONNX Runtime: the step of each node that reads one also computes it.
    """
    foreign: set[str] = set()
    for node in graph.nodes:
        made = present(node.outputs)
        held = all(tensor.dtype is None or tensor.dtype in TORCH_FROM_NUMPY for tensor in made)
        if node.op in _CONTAINERS or gives_containers(node) or not held:
            foreign.update(names(made))
    for name in foreign.intersection(names(graph.outputs)):
        raise BackendError(
            f"the output {name!r} is not a tensor of numbers that the torch backend can hold; "
            "cast it in the model"
        )
    return foreign


def _filled(small: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy made of fills: one from host memory would synchronise, and could not be captured."""
    copy = torch.empty(small.shape, dtype=small.dtype, device=device)
    for element, value in zip(copy.view(-1), small.reshape(-1).tolist(), strict=True):
        element.fill_(value)
    return copy


class TorchBackend(Backend):
    name, devices = "torch", ("cpu", "cuda")
    generates_kernels = True

    def load(self, graph: Graph, ranges: Ranges, folder: Path, device: torch.device) -> Program:
        return program_from_graph(graph, device)

    def describe(self, graph: Graph, folder: Path) -> list[str]:
        def kind_of(node: Node) -> str:
            if op_of(node):
                return "plugin"
            known = function_from_node(node, graph.opset, CPU) is not None
            return "torch" if known else "onnxruntime, as a fallback on the CPU"

        return describe_segments(graph, kind_of)


TORCH = TorchBackend()
