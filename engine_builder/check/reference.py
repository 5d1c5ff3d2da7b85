"""Runs the source model, with no rewrite, in fp32 on ONNX Runtime."""

from collections.abc import Sequence

import numpy as np

from ..backends import onnxruntime
from ..backends.program import Program
from ..batching.draw import Inputs
from ..errors import InvalidInputs, SerrateError, first_line
from ..exact_arithmetic import exact_arithmetic
from ..format.dtypes import FP32, NARROW
from ..graph.conversions import array_from_tensor, tensor_from_array
from ..graph.edit import Editor, copy_graph, tidy, widen
from ..graph.kept_types import types_kept
from ..graph.walk import Graph, names, variables
from ..passes.precision import scalable_matmuls


class Reference:
    def __init__(self, source: Graph, measure_peaks: bool) -> None:
        """`source` has its types and shapes."""
        graph = copy_graph(source)
        with types_kept(graph):
            widen(graph)
        self._outputs = names(graph.outputs)
        # The largest magnitude into or out of each matmul, over all runs.
        self.peaks: dict[str, float] = {}
        self._peak_owners = _add_peak_outputs(graph) if measure_peaks else []
        self._program: Program = onnxruntime.program_from_graph(graph, reference=True)

    def __call__(self, inputs: Inputs) -> dict[str, np.ndarray]:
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
                raise InvalidInputs(f"its output {name!r} holds NaN")
        for owner, peak in zip(self._peak_owners, results[len(self._outputs) :], strict=True):
            if np.isfinite(peak):
                self.peaks[owner] = max(self.peaks.get(owner, 0.0), float(peak))
        return outputs


def _add_peak_outputs(graph: Graph) -> Sequence[str]:
    editor, owners = Editor(graph), []
    for node in scalable_matmuls(graph):
        for tensor in variables([node.inputs[0], node.outputs[0]]):
            magnitude = editor.add("Abs", [tensor], FP32, tensor.shape)
            graph.outputs.append(editor.add("ReduceMax", [magnitude], FP32, [], keepdims=0))
            owners.append(node.name)
    tidy(graph)
    return owners
