"""What a kind of linear layer provides: dense, 2:4 or FP8."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch

from ...program import Choice
from ..fusion.nodes import Linear

# A Linear on matrices: its input, and its second one if it has one, to its result.
Matmul = Callable[..., torch.Tensor]
# A matmul that returns None for the operands that it leaves to the next candidate.
Candidate = Callable[..., torch.Tensor | None]

Packed = TypeVar("Packed")


class LinearMethod(ABC, Generic[Packed]):
    """One instance serves all the layers of a program."""

    @abstractmethod
    def pack(self, plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> Packed | None:
        """The [outputs, inputs] weight in this method's form. None if the method does not apply."""

    @abstractmethod
    def candidates(self, plan: Linear, packed: Packed, rival: Matmul) -> list[Candidate]:
        """Its matmuls, best first. `rival` runs the layer without them."""

    def describe(self, plan: Linear, packed: Packed | None, used: bool) -> Choice | None:
        """What the report says. `used` is whether the method had a candidate."""
        return None


def first_that_takes(candidates: Sequence[Candidate]) -> Matmul:
    def matmul(*operands: torch.Tensor) -> torch.Tensor:
        for candidate in candidates:
            if (result := candidate(*operands)) is not None:
                return result
        raise RuntimeError("no matmul takes these operands")

    return matmul
