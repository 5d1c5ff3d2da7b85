"""Runs any set of standard nodes with ONNX Runtime, on the CPU and widened to fp32."""

import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnxruntime
import psutil
import torch

from ..errors import first_line
from ..format.dims import shape_at
from ..format.dtypes import FP32, NARROW
from .control_flow import is_control
from .conversions import contiguous
from .edit import graph_from_nodes, widen
from .files import model_from_graph
from .ir import Graph, Node, Tensor
from .onnxruntime_guards import divided_by_zero, fitted_to_runtime, guard_divisions
from .walk import ancestors, contents, describe, free_inputs, is_constant, names
from .watch import Overrun, call_watched, is_watched

_ort: Any = onnxruntime
_LARGE_TABLE = 2**24
_SOURCE_PLACE = re.compile(r"/\S+\.(?:h|cc):\d+ [^(]*\([^()]*\)(?: const)?(?: \[with [^]]*\])? ")


class EvaluationError(Exception):
    """ONNX Runtime refused the nodes or their inputs."""


def _failure(error: Exception) -> EvaluationError:
    """Without the C++ file and signature, which can be longer than all that is quoted."""
    if node := divided_by_zero(str(error)):
        return EvaluationError(f"INVALID_ARGUMENT: {node} divides an integer by zero")
    return EvaluationError(first_line(Exception(_SOURCE_PLACE.sub("", str(error)))))


@cache
def _share_one_arena() -> None:
    # With an arena each, the segments of an engine would each keep their peak.
    kind, memory = _ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, _ort.OrtMemType.DEFAULT
    _ort.create_and_register_allocator(
        _ort.OrtMemoryInfo("Cpu", kind, 0, memory), _ort.OrtArenaCfg({"arena_extend_strategy": 1})
    )


@cache
def _pool_size(threads: int) -> int:
    """With 0, ONNX Runtime pins a thread to each of the machine's cores, whatever the limits.

    Where all are ours anyway, that answered a short text 9% sooner on two cores.
    """
    has_machine = sys.platform != "linux" or len(os.sched_getaffinity(0)) == os.cpu_count()
    return 0 if has_machine and threads == psutil.cpu_count(logical=False) else threads


def _tables_as_inputs(graph: Graph) -> dict[str, np.ndarray]:
    """ONNX Runtime copies a weight, which does not help a lookup. It reads an input in place."""
    tables = {}
    for node in graph.nodes:
        for tensor in filter(is_constant, node.inputs):
            if tensor.values.nbytes >= _LARGE_TABLE and all(
                reader.op == "Gather" or is_control(reader) for reader in tensor.outputs
            ):
                tables[tensor.name] = contiguous(tensor.values)
                graph.inputs.append(tensor.to_variable(tensor.dtype, list(tensor.shape)))  # pyright: ignore
    return tables


class Session:
    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Tensor],
        like: Graph,
        optimise: bool = False,
        shaped: bool = False,
        spin: bool = False,
    ) -> None:
        """With `spin`, threads stay awake between the nodes of a run, and sleep at its end."""
        self.inputs = free_inputs(nodes, outputs)
        graph = graph_from_nodes(nodes, self.inputs, outputs, like)
        widen(graph)
        self._tables = {} if optimise else _tables_as_inputs(graph)
        self._weights: dict[str, Any] = {}
        self._label = next(map(describe, filter(is_control, nodes)), None) or contents(nodes)

        def store(tensor: Tensor) -> dict[str, str]:
            values = contiguous(tensor.values)
            self._weights[tensor.name] = _ort.OrtValue.ortvalue_from_numpy(values)
            return {"location": "memory", "length": str(values.nbytes)}

        options = _ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = _pool_size(torch.get_num_threads())
        # Idle pools that spin made an engine of 12 segments 1.3 to 3 times slower on two cores.
        options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
        if spin:
            options.add_session_config_entry("session.force_spinning_stop", "1")
            # A new pool would otherwise spin for 40 ms.
            options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
        if optimise:
            _share_one_arena()
            options.add_session_config_entry("session.use_env_allocators", "1")
            options.enable_mem_pattern = False
        else:
            options.graph_optimization_level = _ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.enable_cpu_mem_arena = False
        try:
            # Its Scan must be able to infer the ranks of its body.
            shaped = shaped or optimise or any(map(is_control, nodes))
            proto = model_from_graph(graph, store, input_shapes=shaped, opened=True)
            guard_divisions(proto, graph)
            model = fitted_to_runtime(proto).SerializeToString()
            if self._weights:
                options.add_external_initializers(list(self._weights), [*self._weights.values()])
            create = partial(_ort.InferenceSession, model, options, ["CPUExecutionProvider"])
            self._session = call_watched(create, lambda: None, self._label)
        except Overrun:
            raise
        except Exception as error:
            raise _failure(error) from None
        self._names = names(self.inputs)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        feeds = {
            name: array.astype(FP32) if array.dtype in NARROW else array
            for name, array in zip(self._names, arrays, strict=True)
        } | self._tables
        try:
            return self._run_watched(feeds) if is_watched() else self._session.run(None, feeds)
        except Overrun:
            raise
        except Exception as error:
            raise _failure(error) from None

    def inferred(self) -> list[tuple[str, list[int | str | None]]]:
        """Each output's type, as in "tensor(float)", and shape, which is empty if unknown."""
        return [(output.type, output.shape) for output in self._session.get_outputs()]

    def _run_watched(self, feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        options = _ort.RunOptions()
        options.log_severity_level = 4
        stop = partial(setattr, options, "terminate", True)
        # Through `self`, which keeps the weights alive under a run that is left behind.
        return call_watched(lambda: self._session.run(None, feeds, options), stop, self._label)


class Probe:
    """Evaluates some tensors of a graph from chosen values of others."""

    def __init__(self, graph: Graph, outputs: Sequence[Tensor], given: Iterable[Tensor]) -> None:
        cut = set(names(given))
        self.nodes = ancestors(outputs, lambda tensor: tensor.name in cut)
        part = graph_from_nodes(self.nodes, [], outputs, graph)
        for tensor in (tensor for node in part.nodes for tensor in node.inputs):
            # A constant may be given other values too.
            if tensor.name in cut and is_constant(tensor):
                tensor.to_variable(tensor.dtype, tensor.shape)  # pyright: ignore
        self._session = Session(part.nodes, part.outputs, graph)

    def __call__(
        self, sizes: Mapping[str, int], values: Mapping[str, np.ndarray]
    ) -> list[np.ndarray]:
        """An input with no value is zeros, which suits one that is read for its shape."""
        arrays = [
            values[t.name] if t.name in values else np.zeros(shape_at(t.shape, sizes), t.dtype)
            for t in self._session.inputs
        ]
        return self._session(*arrays)
