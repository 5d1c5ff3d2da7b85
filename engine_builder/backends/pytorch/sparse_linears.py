"""Runs each Linear with a 2:4 weight sparse at the sizes where that was timed to be faster."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import torch

from ...graph.packed_weights import sparse_layer
from ...graph.walk import Graph, Node, Tensor, producer
from ...passes.sparsity import listed
from ..program import Run
from .formulas import Formula
from .fused_nodes import Linear, Product, last_reader, plan_of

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


def _is_sparse(plan: Any) -> bool:
    return isinstance(plan, Linear) and all(sparse_layer(part.weight) for part in plan.parts)


def _can_time(weight: torch.Tensor) -> bool:
    return weight.is_cuda


def allow_column_major(graph: Graph) -> None:
    """Spares a sparse product its transposition where one elementwise row kernel reads it all."""
    taken: set[int] = set()
    for node in graph.nodes:
        plan = plan_of(node)
        if not isinstance(plan, Linear) or not _is_sparse(plan) or plan.combine or plan.epilogue:
            continue
        reader, *others = (last_reader(graph, tensor) for tensor in node.outputs)
        formula = plan_of(reader)
        if not isinstance(formula, Formula) or formula.across_row or id(reader) in taken:
            continue
        kinds = {kind for tensor, kind in formula.operands if producer(tensor) is node}
        if kinds == {"full"} and all(other is reader for other in others):
            plan.column_major = True
            taken.add(id(reader))


def may_be_column_major(tensor: Tensor) -> bool:
    plan = plan_of(producer(tensor))
    return isinstance(plan, Linear) and plan.column_major


def with_column_major(node: Node, usual: Run, turned: Run) -> Run:
    """Chooses between a row kernel and its twin for a Linear's column-major results."""
    places = [index for index, tensor in enumerate(node.inputs) if may_be_column_major(tensor)]
    twin: Run | None = None

    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        nonlocal twin
        result = tensors[places[0]]
        if twin is None and result.numel():
            # Compiled now, as its first use may be inside a capture. The build's check runs too
            # few rows to reach it, so it is checked here.
            trial = [_column_major(x) if i in places else x for i, x in enumerate(tensors)]
            pairs = zip(turned(*trial), usual(*trial), strict=True)
            twin = turned if all(a.allclose(b, 1e-2, 1e-3, True) for a, b in pairs) else usual
        return (usual if twin is None or result.stride(-1) == 1 else twin)(*tensors)

    return run


def _column_major(like: torch.Tensor) -> torch.Tensor:
    rows, generator = like.numel() // like.shape[-1], torch.Generator(like.device)
    memory = like.new_empty(like.shape[-1], rows + -rows % 16).normal_(generator=generator)
    return memory.T[:rows].view(like.shape)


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
        elif not _is_sparse(plan):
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
        from .sparse_timing import product_of, timed_spans
        from .sparse_ways import SparseWeight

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
