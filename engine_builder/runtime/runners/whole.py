"""Runs a graph as one program, with a CUDA graph for each shape, or bucket of rows, that recurs."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping, Sequence

import torch

from ...backends.program import Program
from ...errors import InputError, first_line
from ...format.config import EngineConfig
from ...format.dims import is_known, shape_at
from ...graph.walk import Graph, names, present
from ..cuda_graphs.capture import Captured, GraphPool
from ..cuda_graphs.row_buckets import RowPadding, disagreement
from ..value_checks import ValueChecks

MOST_GRAPHS, MOST_ROW_GRAPHS = 16, 64
# Sightings that earn a shape a graph: while there is room, and in place of another.
_TO_CAPTURE, _TO_EVICT = 2, 64
_REMEMBERED = 4096
# A graph holds its memory for good, so each element of a tensor needs this many bytes of GPU.
_BYTES_AN_ELEMENT = 192

Tensors = Sequence[torch.Tensor]


class WholeRunner:
    def __init__(
        self, graph: Graph, program: Program, config: EngineConfig, device: torch.device
    ) -> None:
        self.programs = [program]
        self._program, self._outputs, self._config = program, names(graph.outputs), config
        use_graphs = device.type == "cuda" and program.uncapturable is None
        self._pool = GraphPool(device) if use_graphs else None
        memory = torch.cuda.get_device_properties(device).total_memory if use_graphs else 0
        self._largest = memory // _BYTES_AN_ELEMENT
        self._graphs: OrderedDict[tuple, Captured] = OrderedDict()
        self._seen: Counter[tuple] = Counter()
        self._rows = RowPadding(graph, config) if config.rows_are_independent else None
        self._coarse = program.graphs_are_costly
        self._most = MOST_ROW_GRAPHS if self._rows and not self._coarse else MOST_GRAPHS
        dims = config.limits.dims
        made = (tensor for node in graph.nodes for tensor in present(node.outputs))
        self._shapes = {tuple(tensor.shape) for tensor in made if is_known(tensor.shape, dims)}

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def __call__(
        self, inputs: dict[str, torch.Tensor], sizes: Mapping[str, int], checks: ValueChecks
    ) -> dict[str, torch.Tensor]:
        tensors = [inputs[name] for name in self._program.inputs]
        try:
            outputs = self._run(tensors, sizes, checks)
        except ValueError as error:
            if (reason := disagreement(self._config, sizes)) is None:
                raise
            raise InputError(f"{reason}, and the model refuses: {first_line(error)}") from error
        return inputs | dict(zip(self._outputs, outputs, strict=True))

    def _run(self, tensors: Tensors, sizes: Mapping[str, int], checks: ValueChecks) -> Tensors:
        rows, outputs = self._rows, None
        if rows and self._pool:
            outputs = self._run_padded(rows, tensors, sizes, checks)
        if rows and outputs is None and 0 in sizes.values():
            # ONNX's reshapes and TensorRT's profiles cannot take an input with no rows.
            grown = {name: max(size, 1) for name, size in sizes.items()}
            outputs = rows.cut(self._program(*rows.padded(tensors, grown)), sizes)
        return self._run_exact(tensors, sizes) if outputs is None else outputs

    def _run_exact(self, tensors: Tensors, sizes: Mapping[str, int]) -> Tensors:
        captured = None
        if self._rows is None:
            captured = self._graph_for(sizes, lambda: [tensor.clone() for tensor in tensors])
        if captured is None:
            return self._program(*tensors)
        for fixed, tensor in zip(captured.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        return [output.clone() for output in captured.replay()]

    def _run_padded(
        self,
        rows: RowPadding,
        tensors: Tensors,
        sizes: Mapping[str, int],
        checks: ValueChecks,
    ) -> Tensors | None:
        """None if the run must be at its exact sizes after all."""
        if (bucket := rows.bucket(sizes, self._coarse)) is None:
            return None
        bucket = self._stand_in(rows, bucket) or bucket
        if captured := self._graph_for(bucket, lambda: rows.padded(tensors, bucket)):
            rows.fill(captured.inputs, tensors)
            outputs = captured.replay()
        elif self._coarse:
            # TensorRT-RTX compiles for each new shape.
            outputs = self._program(*rows.padded(tensors, bucket))
        else:
            return None
        checks.catch_up()
        return rows.results(outputs, sizes, bucket)

    def _stand_in(self, rows: RowPadding, bucket: Mapping[str, int]) -> Mapping[str, int] | None:
        """A slightly larger bucket that has a graph, until this one proves to be common.

        Traffic meets several times as many buckets as there are graphs.
        """
        key = tuple(bucket.values())
        if key in self._graphs or self._seen[key] >= _TO_EVICT:
            return None
        found = rows.stand_in(bucket, (dict(zip(bucket, k, strict=True)) for k in self._graphs))
        if found is not None:
            self._seen[key] += 1
        return found

    def _graph_for(
        self, sizes: Mapping[str, int], inputs: Callable[[], Tensors]
    ) -> Captured | None:
        if self._pool is None:
            return None
        key = tuple(sizes.values())
        if key in self._graphs:
            self._graphs.move_to_end(key)
            return self._graphs[key]
        if len(self._seen) >= _REMEMBERED:
            self._seen.clear()
        self._seen[key] += 1
        if self._seen[key] < (_TO_CAPTURE if len(self._graphs) < self._most else _TO_EVICT):
            return None
        if any(math.prod(shape_at(shape, sizes)) > self._largest for shape in self._shapes):
            self._seen[key] = -_REMEMBERED
            return None
        self._graphs[key] = self._pool.capture(self._program, inputs())
        if len(self._graphs) > self._most:
            self._graphs.popitem(last=False)
            self._seen.clear()
        return self._graphs[key]
