"""Runs each FP8 Linear with the matmul that was timed to be the fastest, for few rows and many."""

import logging
from collections.abc import Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ....errors import first_line
from ....graph.quantized_weights import FP8, fp8_rows, rounded_rows
from ...program import Choice
from ..fusion.nodes import Linear, Target
from .method import Candidate, LinearMethod, Matmul

# This imports Triton, which is needed on a GPU only.
if TYPE_CHECKING:
    from .fp8_matmuls import Fp8Matmul, Fp8Weight

# The rows that are timed, and where the choice passes from the first's to the second's.
_FEW, _MANY, _MOST_AS_FEW = 128, 16384, 1024
# Past a tile's edge, and no multiple of anything.
_TRIAL_ROWS = 131
# A smaller layer takes about as long to launch as to run, even on many rows.
_SMALL_WEIGHTS = 2**24

logger = logging.getLogger("serrate")


class _Winners(NamedTuple):
    few: str
    many: str
    text: str


def _choice(plan: Linear, text: str) -> Choice | None:
    layers = [part.fp8.layer for part in plan.parts if part.fp8]
    return Choice("quantization", layers, text) if layers else None


class SimulatedFp8Method(LinearMethod[bool]):
    """For the CPU: the dense matmul on rounded rows. The weight holds its rounded values."""

    def pack(self, plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> bool | None:
        return True if plan.parts[0].fp8 else None

    def candidates(self, plan: Linear, packed: bool, rival: Matmul) -> list[Candidate]:
        scale = plan.parts[0].fp8 and plan.parts[0].fp8.input_scale
        return [lambda x: rival(rounded_rows(x, "fp8", scale))]

    def describe(self, plan: Linear, packed: bool | None, used: bool) -> Choice | None:
        return _choice(plan, "FP8 is simulated, as the CPU has no such matmul")


class Fp8Method(LinearMethod["Fp8Weight"]):
    """For a Linear that takes codes and scales. Layers of one shape and form are timed once."""

    def __init__(self, target: Target | None) -> None:
        self._target: Target | None = target
        self._winners: dict[Hashable, _Winners] = {}
        self._texts: dict[Linear, str] = {}

    def pack(self, plan: Linear, weight: torch.Tensor, bias: torch.Tensor | None) -> "Fp8Weight":
        from .fp8_matmuls import Fp8Weight

        # The values are FP8's already, so this rounds nothing.
        return Fp8Weight(*fp8_rows(weight), bias, weight.dtype)

    def candidates(self, plan: Linear, packed: "Fp8Weight", rival: Matmul) -> list[Candidate]:
        from .fp8_matmuls import WIDENED, matmul_makers

        formula = plan.cast.formula if plan.cast else plan.epilogue
        form = formula and (*formula.lines, formula.results[0][1].dtype)
        key = (packed.codes.shape, packed.dtype, packed.bias is None, form)
        if key not in self._winners:
            self._winners[key] = _winners(plan, packed, self._target)
        winners, makers = self._winners[key], matmul_makers(self._target)
        few, many, last = (makers[name](plan, packed) for name in (*winners[:2], WIDENED))
        self._texts[plan] = winners.text
        plan.slow_to_launch = packed.codes.numel() < _SMALL_WEIGHTS

        def fastest(x: torch.Tensor, scales: torch.Tensor) -> Any:
            # The library may refuse a size that was not tried.
            with suppress(RuntimeError):
                return (few if len(x) <= _MOST_AS_FEW else many)(x, scales) if len(x) else None

        return [fastest, last]

    def describe(self, plan: Linear, packed: "Fp8Weight | None", used: bool) -> Choice | None:
        return _choice(plan, self._texts[plan])


def _winners(plan: Linear, weight: "Fp8Weight", target: Target | None) -> _Winners:
    from .fp8_matmuls import WIDENED, drawn_rows, most_timed_rows, warm_us

    (width, depth), device = weight.codes.shape, weight.codes.device
    right = right_matmuls(plan, weight, target)
    if not right or device.type != "cuda":
        name = next(iter(right), WIDENED)
        return _Winners(name, name, f"FP8 by {name}")
    best, texts = [], []
    for rows in (_FEW, most_timed_rows(_MANY, depth, width)):
        operands = fp8_rows(drawn_rows(rows, depth, device))
        times = sorted((warm_us(matmul, *operands), name) for name, matmul in right.items())
        best.append(times[0][1])
        texts.append(f"{rows:,} rows by " + ", not ".join(f"{n} ({us:,.0f} us)" for us, n in times))
    return _Winners(best[0], best[1], "FP8 at " + "; at ".join(texts))


def right_matmuls(
    plan: Linear, weight: "Fp8Weight", target: Target | None
) -> dict[str, "Fp8Matmul"]:
    """Those that run here, and give the answer of the one in fp32."""
    from .fp8_matmuls import WIDENED, drawn_rows, matmul_makers

    makers, device, right, faults = matmul_makers(target), weight.codes.device, {}, []
    # Rows of many sizes, so that some tiles of one row differ in their scales.
    sizes = torch.logspace(0.6, -1.5, _TRIAL_ROWS, device=device)[:, None]
    operands = fp8_rows(drawn_rows(_TRIAL_ROWS, weight.codes.shape[1], device) * sizes)
    wanted = makers.pop(WIDENED)(plan, weight)(*operands)
    for name, make in makers.items():
        try:
            if _agree(plan, (matmul := make(plan, weight))(*operands), wanted):
                right[name] = matmul
            else:
                logger.warning("FP8 by %s gives a wrong result here, so it is not used", name)
        # Triton's errors share no class.
        except Exception as error:
            faults.append(f"FP8 by {name} fails: {first_line(error)}")
    for fault in faults:
        logger.log(logging.DEBUG if right else logging.WARNING, "%s", fault)
    return right


def _agree(plan: Linear, found: Any, wanted: Any) -> bool:
    """Row by row. The tensor cores add in about 14 bits, and a cast may round either way."""
    share, floor = 0.05, 0.0
    if plan.cast:
        share, floor = 0.15, wanted[1][:, 0] * 2**-9 * wanted[0].shape[1] ** 0.5
        found, wanted = (codes.view(FP8).float() * scales for codes, scales in (found, wanted))
    errors, sizes = (x.norm(dim=1) for x in (found.float() - wanted.float(), wanted.float()))
    return bool(((errors <= share * sizes + floor) | ~sizes.isfinite()).all())
