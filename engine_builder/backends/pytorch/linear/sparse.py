"""Runs each Linear with a 2:4 weight sparse at the sizes where that was timed to be faster."""

import threading
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import torch

from ....graph.packed_weights import sparse_layer
from ...program import Choice
from ..fusion.linears import is_sparse
from ..fusion.nodes import Linear
from .method import Candidate, LinearMethod, Matmul

# These import Triton, which is needed on a GPU only.
if TYPE_CHECKING:
    from .sparse_matmuls import Span, SparseWeight


def _can_time(weight: torch.Tensor) -> bool:
    return weight.is_cuda


class SparseMethod(LinearMethod["SparseWeight"]):
    """Layers of one shape and form are timed once."""

    def __init__(self) -> None:
        self._spans: dict[Hashable, list[Span]] = {}
        self._timed: dict[Linear, list[Span]] = {}
        self._on_gpu = False

    def pack(
        self, plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> "SparseWeight | None":
        self._on_gpu = _can_time(weight)
        if not self._on_gpu or plan.epilogue or not is_sparse(plan):
            return None
        from .sparse_matmuls import SparseWeight

        return SparseWeight(weight, bias)

    def candidates(self, plan: Linear, packed: "SparseWeight", rival: Matmul) -> list[Candidate]:
        from .sparse_matmuls import SparseWeight, sparse_matmul, timed_spans

        weight, bias = packed.dense, packed.bias
        key = (weight.shape, weight.dtype, bias is None, plan.combine, plan.column_major)
        if key not in self._spans:
            # On a copy, so that the layer keeps only the forms of its weight that win.
            self._spans[key] = list(timed_spans(plan, SparseWeight(weight, bias), rival))
        spans = self._timed[plan] = self._spans[key]
        try:
            matmuls = [
                sparse_matmul(plan, packed, s.last, s.algorithm) if s.wins else rival for s in spans
            ]
        except torch.OutOfMemoryError:
            return []
        plan.slow_to_launch = any(span.wins and span.uses_library for span in spans)
        plan.column_major &= plan.slow_to_launch
        return [by_rows(spans, matmuls)] if any(span.wins for span in spans) else []

    def describe(self, plan: Linear, packed: "SparseWeight | None", used: bool) -> Choice | None:
        layers = [name for part in plan.parts if (name := sparse_layer(part.weight))]
        if not layers:
            return None
        if not self._on_gpu:
            text = "dense, as the CPU has no sparse matmul"
        elif plan.epilogue:
            text = "dense, fused with the activation"
        elif packed is None:
            text = "dense, merged with a layer that is not 2:4"
        elif not (won := ", ".join(_described(self._timed[plan]))):
            text = "dense, which was not slower at any size"
        elif used:
            text = f"sparse at {won}"
        else:
            text = "dense, as the GPU has no room for a second form of the weight"
        return Choice("sparsity", layers, text)


def by_rows(spans: Sequence["Span"], matmuls: Sequence[Matmul]) -> Candidate:
    """Rows past the last span go as it does, if it is cuSPARSELt's."""
    ends, thread = [span.last for span in spans], threading.local()

    def matmul(x: torch.Tensor, *residual: torch.Tensor) -> torch.Tensor | None:
        rows = len(x)
        index = min(bisect_left(ends, rows), len(ends) - 1)
        span, captured = spans[index], x.is_cuda and torch.cuda.is_current_stream_capturing()
        fits = rows > 0 and (rows <= span.last or span.uses_library)
        # PyTorch starts cuSPARSELt once in each thread, which must not happen inside a capture.
        starts = fits and x.is_cuda and span.wins and span.uses_library and not vars(thread)
        if starts:
            thread.started = True
        if starts or (fits and (captured, rows % 16 == 0) in span.wins):
            if not span.uses_library:
                return matmuls[index](x, *residual)
            # It may refuse a size that was not timed, and does so before it writes anything.
            with suppress(RuntimeError):
                return matmuls[index](x, *residual)
        return None

    return matmul


def _described(spans: Sequence["Span"]) -> Iterator[str]:
    for span in spans:
        if span.wins:
            graphs = "" if (False, True) in span.wins else ", in a CUDA graph"
            yield f"{span.first}-{span.last} rows ({span.speed:.2f}x{graphs})"
