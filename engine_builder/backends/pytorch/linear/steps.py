"""Turns each Linear node into a function, from the candidates of all the methods."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from ....graph.conversions import view_of
from ...program import Choice, Run
from ..fusion.nodes import INTERLEAVE, Linear, Projection, Target
from .dense import DenseMethod
from .fp8 import Fp8Method, SimulatedFp8Method
from .method import Candidate, LinearMethod, Matmul, first_that_takes
from .sparse import SparseMethod


class LinearSteps:
    """Lays out each set of weights once, however many layers share it."""

    def __init__(self, device: torch.device, target: Target | None) -> None:
        self._device = device
        # A later method's candidates are tried first.
        self._wide = [DenseMethod(target), SparseMethod(), SimulatedFp8Method()]
        self._fp8 = [Fp8Method(target)]
        self._packed: dict[Hashable, list[Any]] = {}

    def lower(self, plan: Linear) -> tuple[Run, list[Choice]]:
        candidates: list[Candidate] = []
        choices = []
        for method, packed in zip(self._methods(plan), self._pack(plan), strict=True):
            rival = first_that_takes(candidates)
            found = [] if packed is None else method.candidates(plan, packed, rival)
            candidates = [*found, *candidates]
            choices.append(method.describe(plan, packed, bool(found)))
        return _on_any_rank(plan, first_that_takes(candidates)), [*filter(None, choices)]

    def _methods(self, plan: Linear) -> Sequence[LinearMethod[Any]]:
        return self._fp8 if plan.takes_fp8 else self._wide

    def _pack(self, plan: Linear) -> list[Any]:
        parts, group = plan.parts, INTERLEAVE if plan.epilogue else None
        key = (group, *((p.weight.name, p.transposed, p.bias and p.bias.name) for p in parts))
        if key not in self._packed:
            weight, bias = self._stacked(parts, group)
            self._packed[key] = [method.pack(plan, weight, bias) for method in self._methods(plan)]
        return self._packed[key]

    def _stacked(
        self, parts: Sequence[Projection], group: int | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """[outputs, inputs] and [outputs]. With `group`, the parts take turns in so many rows."""
        matrices, biases = [], []
        for part in parts:
            matrix = view_of(part.weight.values).to(self._device)
            matrices.append(matrix if part.transposed else matrix.T)
            bias = view_of(part.bias.values) if part.bias else matrix.new_zeros(part.width)
            biases.append(bias.to(self._device).reshape(-1))
        has_bias = any(part.bias is not None for part in parts)
        return _stack(matrices, group), _stack(biases, group) if has_bias else None


def _stack(tensors: Sequence[torch.Tensor], group: int | None) -> torch.Tensor:
    if len(tensors) == 1:
        return tensors[0].contiguous()
    if group is None:
        return torch.cat(list(tensors)).contiguous()
    return torch.stack([t.unflatten(0, (-1, group)) for t in tensors], 1).flatten(0, 2).contiguous()


def _on_any_rank(plan: Linear, matmul: Matmul) -> Run:
    widths = [plan.epilogue.width] if plan.epilogue else [part.width for part in plan.parts]
    sizes = (plan.parts[0].depth, sum(widths))
    taken = (sizes[0], 1) if plan.takes_fp8 else sizes

    def run(*operands: torch.Tensor) -> Sequence[torch.Tensor]:
        lead = operands[0].shape[:-1]
        shapes = [(math.prod(lead), size) for size in taken]
        # A wrong size raises here, and never reaches a kernel.
        pairs = zip(operands, shapes, strict=False)
        result = matmul(*(x if x.shape == shape else x.reshape(shape) for x, shape in pairs))
        if plan.cast:
            return [each.view(*lead, each.shape[1]) for each in result]
        result = result if len(lead) == 1 else result.view(*lead, sizes[1])
        return result.split_with_sizes(widths, -1) if len(widths) > 1 else [result]

    return run
