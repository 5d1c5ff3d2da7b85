"""Runs the source model: in fp32 for the answers, and narrower for PyTorch's own error."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from ..backends import onnxruntime, pytorch
from ..backends.host_tables import keep_tables_on_host
from ..backends.program import Program
from ..batching.draw import Inputs
from ..errors import InvalidInputs, SerrateError, first_line
from ..exact_arithmetic import exact_arithmetic
from ..format.cases import Case, worst_errors
from ..format.config import OutputError
from ..format.dtypes import BF16, FP16, FP32, NARROW, PRECISIONS, is_float
from ..graph.control_flow import is_control, operators_in
from ..graph.conversions import TORCH_FROM_NUMPY, array_from_tensor, tensor_from_array
from ..graph.edit import Editor, copy_graph, retype, tidy, widen
from ..graph.garbage import collect_weights, weight_bytes
from ..graph.ir import Graph, Node
from ..graph.plugin_nodes import types_kept
from ..graph.walk import QUANTISERS, RANDOM, describe, is_training, names, variables
from ..passes.precision import scalable_matmuls

MULTIPLE = 3
# Two roundings of the result. For fp32, what long sums in another order can differ by: that is
# 1.6e-5 in all-mpnet-base-v2.
FLOORS = {FP32: 5e-5, FP16: 2e-3, BF16: 1.6e-2}
# Past this the outputs mean little, however badly PyTorch does.
CEILING = 0.25
# PyTorch's error is taken with the `torch` backend's operators, so a wrong one must not excuse
# itself. Only a model that quantises turns fp32's roundings into more than this.
FP32_CEILING = 1e-3
# In fp16, an error this large comes from overflow, not rounding.
_OVERFLOWED = 0.05
# An engine's own small errors tip some of a quantized model's roundings the other way, and those
# tip more. A few layers on, it is about as far from the reference as rounding moves that.
_DRIFTS = 2
# On drawn tokens FP8 leaves all-mpnet-base-v2 0.28 from its reference, though text moves by 0.07.
# Unrelated outputs are 1.4 apart.
QUANTIZED_CEILING = 0.75
# A coin may fall the same way twice.
_RERUNS = 4

logger = logging.getLogger("serrate")


class NotFinite(InvalidInputs):
    """The source gives no number for these inputs."""


class NotRepeatable(InvalidInputs):
    """The source gives another answer each time."""


class Reference:
    def __init__(self, source: Graph, measure_peaks: bool, repeatable: bool = False) -> None:
        """It runs `source`, which has its types and shapes, unchanged on ONNX Runtime.

        With `repeatable`, a model that has a random node must give the same answer again.
        """
        self.loop = next((describe(n) for n in source.nodes if "Loop" in operators_in(n)), None)
        self._random = next(filter(None, map(_randomness, source.nodes)), None)
        self._reruns = _RERUNS if repeatable and self._random else 0
        graph = copy_graph(source)
        with types_kept(graph):
            widen(graph)
        self._outputs = names(graph.outputs)
        # The largest magnitude into or out of each matmul, over all runs.
        self.peaks: dict[str, float] = {}
        self._peak_owners = _add_peak_outputs(graph) if measure_peaks else []
        self._program: Program = onnxruntime.program_from_graph(graph, reference=True)

    def __call__(self, inputs: Inputs) -> dict[str, np.ndarray]:
        first = Case(inputs, self._run(inputs), {})
        for _ in range(self._reruns):
            for name, gap in worst_errors([first], [self._run(inputs)]).items():
                if gap > FP32_CEILING / 2:
                    raise NotRepeatable(f"{self._random}, so output {name!r} differs on each run")
        return first.expected

    def _run(self, inputs: Inputs) -> dict[str, np.ndarray]:
        arrays = [inputs[name] for name in self._program.inputs]
        tensors = [tensor_from_array(a.astype(FP32) if a.dtype in NARROW else a) for a in arrays]
        try:
            with exact_arithmetic():
                results = [array_from_tensor(tensor) for tensor in self._program(*tensors)]
        except (SerrateError, ValueError) as error:
            raise InvalidInputs(first_line(error)) from None
        outputs = dict(zip(self._outputs, results, strict=False))
        for name, values in outputs.items():
            if values.dtype.kind == "f" and np.isnan(values).any():
                raise NotFinite(f"its output {name!r} holds NaN")
        for owner, peak in zip(self._peak_owners, results[len(self._outputs) :], strict=True):
            if np.isfinite(peak):
                self.peaks[owner] = max(self.peaks.get(owner, 0.0), float(peak))
        return outputs


def _randomness(node: Node) -> str | None:
    if node.op == "Dropout" and not is_training(node):
        return None
    drawing = sorted(op for op in operators_in(node) if op.startswith(RANDOM) or "Dropout" in op)
    if not drawing:
        return None
    return describe(node) + (f" holds a random {drawing[0]}" if is_control(node) else " is random")


def _add_peak_outputs(graph: Graph) -> Sequence[str]:
    editor, owners = Editor(graph), []
    for node in scalable_matmuls(graph):
        for tensor in variables([node.inputs[0], node.outputs[0]]):
            magnitude = editor.add("Abs", [tensor], FP32, tensor.shape)
            graph.outputs.append(editor.add("ReduceMax", [magnitude], FP32, [], keepdims=0))
            owners.append(node.name)
    tidy(graph)
    return owners


def quantises(graph: Graph) -> bool:
    return any(node.op.startswith((*QUANTISERS, "Round")) for node in graph.nodes)


def allowed_errors(
    source: Graph, cases: Sequence[Case], precision: str, device: torch.device
) -> dict[str, OutputError]:
    """How far an engine may be from the reference: a small multiple of PyTorch's own error."""
    dtype = PRECISIONS[precision]
    own = basis = _own_errors(source, cases, dtype, device)
    if dtype == FP16 and max(own.values()) > _OVERFLOWED:
        wider = _own_errors(source, cases, BF16, device)
        basis = {name: min(own[name], wider[name]) for name in own}
    # These held copies of the weights.
    if dtype != FP32:
        collect_weights(weight_bytes(source))
    exact = dtype == FP32 and not quantises(source)
    errors = {}
    for tensor in source.outputs:
        name = tensor.name
        floor, ceiling = FLOORS[dtype], FP32_CEILING if exact else CEILING
        if not is_float(cases[0].expected[name].dtype):
            # Rounding can flip a near tie, so a narrow engine may differ in a few whole numbers.
            floor, ceiling = 0.0 if dtype == FP32 else 0.02, CEILING
        elif tensor.dtype in FLOORS:
            floor = max(floor, FLOORS[tensor.dtype])
        allowed = min(MULTIPLE * basis[name], ceiling) if math.isfinite(basis[name]) else 0.0
        shown = own[name] if math.isfinite(own[name]) else None
        errors[name] = OutputError(None, shown, max(floor, allowed))
    return errors


def with_drift(error: OutputError, drift: float, least: float = 0.0) -> OutputError:
    """The allowance for a model whose quantization moves this output by `drift`."""
    allowed = error.allowed + max(_DRIFTS * drift, least)
    return replace(error, allowed=min(allowed, QUANTIZED_CEILING))


def _own_errors(
    source: Graph, cases: Sequence[Case], dtype: np.dtype, device: torch.device
) -> dict[str, float]:
    graph, found = copy_graph(source), []
    with types_kept(graph):
        retype(graph, dtype)
    try:
        with exact_arithmetic():
            keep_tables_on_host(graph, device)
            program = pytorch.program_from_graph(graph, device, fuse=False)
            for case in cases:
                tensors = [
                    tensor_from_array(case.inputs[t.name]).to(device, TORCH_FROM_NUMPY[t.dtype])
                    for t in graph.inputs
                ]
                results = map(array_from_tensor, program(*tensors))
                found.append(dict(zip(names(graph.outputs), results, strict=True)))
    except (SerrateError, RuntimeError, ValueError, IndexError) as error:
        # The engine is then held to the floor, which is the stricter test.
        logger.debug("PyTorch cannot run the source in %s: %s", dtype, error)
        return dict.fromkeys(cases[0].expected, math.inf)
    return worst_errors(cases, found)
