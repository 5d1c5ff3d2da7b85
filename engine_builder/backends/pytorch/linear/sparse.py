"""Runs each Linear with a 2:4 weight sparse at the sizes where that was timed to be faster."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from ....graph.packed_weights import sparse_layer
from ....report import listed
from ..fusion.linears import is_sparse
from ..fusion.nodes import Linear, Product

if TYPE_CHECKING:
    from .sparse_timing import Span

# What was chosen -> the layers, while a build listens.
_choices: ContextVar[dict[str, list[str]] | None] = ContextVar("sparse_choices", default=None)


@contextmanager
def choices_noted(notes: list[str]) -> Iterator[None]:
    """Adds to `notes` what is chosen for the layers that are lowered in this block."""
    choices: dict[str, list[str]] = defaultdict(list)
    token = _choices.set(choices)
    try:
        yield
    finally:
        _choices.reset(token)
    notes += [f"sparsity: {listed(layers)}: {choice}" for choice, layers in choices.items()]


def _can_time(weight: torch.Tensor) -> bool:
    return weight.is_cuda


class SparseLinears:
    """Layers of one shape and form are timed once."""

    def __init__(self) -> None:
        self._spans: dict[Any, list[Span]] = {}
        self._weights: dict[int, Any] = {}

    def product(
        self, plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None, dense: Product
    ) -> Product:
        layers = [name for part in plan.parts if (name := sparse_layer(part.weight))]
        if not layers:
            return dense
        product = dense
        if not _can_time(weight):
            choice = "dense, as the CPU has no sparse product"
        elif plan.epilogue:
            choice = "dense, fused with the activation"
        elif not is_sparse(plan):
            choice = "dense, merged with a layer that is not 2:4"
        else:
            product, choice = self._timed(plan, weight, bias, dense)
        if (choices := _choices.get()) is not None:
            choices[choice] += layers
        return product

    def _timed(
        self, plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None, dense: Product
    ) -> tuple[Product, str]:
        # Triton is needed on a GPU only.
        from .sparse_matmuls import SparseWeight
        from .sparse_timing import product_of, timed_spans

        key = (weight.shape, weight.dtype, bias is None, plan.combine, plan.column_major)
        if key not in self._spans:
            self._spans[key] = list(timed_spans(plan, SparseWeight(weight, bias), dense))
        spans = self._spans[key]
        sparse = self._weights.setdefault(id(weight), SparseWeight(weight, bias))
        try:
            ways = [
                product_of(plan, sparse, s.last, s.algorithm) if s.wins else dense for s in spans
            ]
        except torch.OutOfMemoryError:
            return dense, "dense, as the GPU has no room for a second form of the weight"
        plan.slow_to_launch = any(span.wins and span.uses_library for span in spans)
        plan.column_major &= plan.slow_to_launch
        if not any(span.wins for span in spans):
            return dense, "dense, which was not slower at any size"
        return by_rows(spans, ways, dense), "sparse at " + ", ".join(_described(spans))


def by_rows(spans: Sequence["Span"], ways: Sequence[Product], dense: Product) -> Product:
    """Rows past the last span go as it does, if it is cuSPARSELt's."""
    ends, thread = [span.last for span in spans], threading.local()

    def product(x: torch.Tensor, *residual: torch.Tensor) -> torch.Tensor:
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
                return ways[index](x, *residual)
            # It may refuse a size that was not timed, and does so before it writes anything.
            with suppress(RuntimeError):
                return ways[index](x, *residual)
        return dense(x, *residual)

    return product


def _described(spans: Sequence["Span"]) -> Iterator[str]:
    for span in spans:
        if span.wins:
            graphs = "" if (False, True) in span.wins else ", in a CUDA graph"
            yield f"{span.first}-{span.last} rows ({span.speed:.2f}x{graphs})"
