"""Runs a graph as one program, with a CUDA graph for each shape, or bucket of rows, that recurs."""

import torch

from ...backends.program import Program, Tensors
from ...errors import EngineError, InputError, first_line
from ...format.config import EngineConfig
from ...format.dims import Sizes, parse_dim, size_of
from ...format.layout import BatchLayout
from ...graph.ir import Graph
from ...graph.walk import names
from ..cuda_graphs.buckets import ExactShapes, RowBuckets
from ..cuda_graphs.cache import GraphCache
from ..parts import MAIN
from ..value_checks import ValueChecks
from .base import Runner, Values, can_capture


class WholeRunner(Runner):
    def __init__(
        self, graph: Graph, program: Program, config: EngineConfig, device: torch.device
    ) -> None:
        self.programs, self._program = {MAIN: program}, program
        self._outputs, self._layout = names(graph.outputs), BatchLayout.of(config)
        self._rows = RowPadding(graph, config) if config.rows_are_independent else None
        self._coarse = program.graphs_are_costly
        # A wrong number of features looks like another number of users, wherever it then fails.
        self._refusals = (ValueError, *((RuntimeError, EngineError) if self._layout.keyed else ()))
        self._graphs = None
        if can_capture(program, device):
            given = graph, self._layout, torch.cuda.get_device_properties(device).total_memory
            rows = self._rows
            self._rule = (
                RowBuckets(*given, self._coarse, rows.padded) if rows else ExactShapes(*given)
            )
            self._graphs = GraphCache(program, self._rule, device)
            self.graph_caches = (self._graphs,)

    def __call__(self, inputs: Values, sizes: Sizes, checks: ValueChecks) -> Values:
        tensors = [inputs[name] for name in self._program.inputs]
        try:
            if self._rows is None:
                outputs = self._run_exact(tensors, sizes)
            else:
                outputs = self._run_jagged(self._rows, tensors, sizes, checks)
        except self._refusals as error:
            if (reason := self._layout.disagreement(sizes)) is None:
                raise
            raise InputError(f"{reason}, and the model refuses: {first_line(error)}") from error
        return inputs | dict(zip(self._outputs, outputs, strict=True))

    def _run_exact(self, tensors: Tensors, sizes: Sizes) -> Tensors:
        if self._graphs is None or (captured := self._graphs.find(sizes, tensors)) is None:
            return self._program(*tensors)
        for fixed, tensor in zip(captured.inputs, tensors, strict=True):
            fixed.copy_(tensor)
        return [output.clone() for output in captured.replay()]

    def _run_jagged(
        self, rows: "RowPadding", tensors: Tensors, sizes: Sizes, checks: ValueChecks
    ) -> Tensors:
        if padded := self._run_padded(rows, tensors, sizes):
            checks.catch_up()
            if (outputs := rows.results(padded[0], sizes, padded[1])) is not None:
                return outputs
        if 0 in sizes.values():
            # ONNX's reshapes and TensorRT's profiles cannot take an input with no rows.
            grown = {name: max(size, 1) for name, size in sizes.items()}
            for dim in self._layout.sequences if self._layout.starts else ():
                grown[dim] += self._layout.features(dim)
            return rows.cut(self._program(*rows.padded(tensors, grown)), sizes)
        return self._program(*tensors)

    def _run_padded(
        self, rows: "RowPadding", tensors: Tensors, sizes: Sizes
    ) -> tuple[Tensors, Sizes] | None:
        """The outputs and their bucket. None if padding gains nothing."""
        if self._graphs is None:
            return None
        if captured := self._graphs.find(sizes, tensors):
            rows.fill(captured.inputs, tensors)
            return captured.replay(), captured.bucket
        # TensorRT-RTX compiles for each new shape.
        if self._coarse and (bucket := self._rule.bucket(sizes)):
            return self._program(*rows.padded(tensors, bucket)), bucket
        return None


class RowPadding:
    """Adds spare rows and empty sequences to jagged inputs, and takes them off the outputs.

    It is for a graph in which the first rows of every tensor do not depend on those after them.
    """

    def __init__(self, graph: Graph, config: EngineConfig) -> None:
        layout = BatchLayout.of(config)
        self._rows = layout.rows
        self._inputs = [
            (str(layout.first_axes.get(name)), name in layout.offsets) for name in layout.shapes
        ]
        self._features = {dim: layout.features(dim) for dim in layout.keyed}
        # The positions of each input of starts, and of one with its rows.
        place = list(layout.shapes).index
        self._starts = [(place(n), place(layout.values_of(r))) for n, r in layout.starts.items()]
        self._output_rows = [tensor.shape[0] if tensor.shape else None for tensor in graph.outputs]
        outputs, self._public = names(graph.outputs), len(config.outputs)
        self._computed = [
            (outputs.index(rule.tensor), parse_dim(rule.sizes[0]))
            for rule in config.value_rules
            if rule.kind == "offsets" and rule.reader
        ]

    def padded(self, tensors: Tensors, sizes: Sizes) -> list[torch.Tensor]:
        fixed = [
            tensor.new_zeros((sizes[dim], *tensor.shape[1:]) if dim in sizes else tensor.shape)
            for (dim, _), tensor in zip(self._inputs, tensors, strict=True)
        ]
        self.fill(fixed, tensors)
        return fixed

    def fill(self, fixed: Tensors, tensors: Tensors) -> None:
        """Spare rows keep what they held, which no result reads."""
        for (dim, is_offsets), target, tensor in zip(self._inputs, fixed, tensors, strict=True):
            if target.shape == tensor.shape:
                target.copy_(tensor)
                continue
            if dim in self._features and dim not in self._rows:
                _fill_by_feature(target, tensor, self._features[dim], is_offsets)
                continue
            target[: len(tensor)] = tensor
            if dim not in self._rows:
                target[len(tensor) :] = tensor[-1:] if is_offsets else 0
        for starts, values in self._starts:
            fixed[starts][len(tensors[starts]) :] = len(tensors[values])

    def cut(self, outputs: Tensors, sizes: Sizes) -> list[torch.Tensor]:
        pairs = zip(outputs, self._output_rows, strict=True)
        return [out if rows is None else out[: size_of(rows, sizes)] for out, rows in pairs]

    def results(self, outputs: Tensors, sizes: Sizes, bucket: Sizes) -> list[torch.Tensor] | None:
        """Copies of the outputs of a padded run on a GPU, or None if the padding spoiled them.

        The outputs that only the value checks read come back on the host.
        """
        watched = [out.to("cpu", non_blocking=True) for out in outputs[self._public :]]
        outputs = [*outputs[: self._public], *watched]
        results = self.cut(outputs, sizes)
        results[: self._public] = [out.clone() for out in results[: self._public]]
        if watched:
            torch.cuda.current_stream().synchronize()
        # A model may count rows for an empty sequence, even a negative number of them.
        for index, rows in self._computed:
            added = outputs[index].numpy()[len(results[index]) - 1 :]
            if (added[1:] < added[:-1]).any() or added[-1] > size_of(rows, bucket):
                return None
            if added[0] != added[-1] and added[0] != size_of(rows, sizes):
                return None
        return results


def _fill_by_feature(
    target: torch.Tensor, tensor: torch.Tensor, features: int, is_offsets: bool
) -> None:
    """Each feature's bags are followed by empty ones."""
    count, room = len(tensor) // features, len(target) // features
    bags = target[: features * room].unflatten(0, (features, room))
    bags[:, :count] = tensor[: features * count].unflatten(0, (features, count))
    bags[:, count:] = tensor[count::count, None] if is_offsets else 0
    if is_offsets:
        target[-1:] = tensor[-1:]
