"""Runs a formula as one generated kernel, which reads and writes each value once."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .....plugins.compat import FP_FUSION
from .....plugins.launcher import cdiv
from ....format.dtypes import BOOL, FLOATS
from ....graph.conversions import TORCH_FROM_NUMPY
from ....graph.ir import Node, Tensor
from ....graph.quantized_weights import FP8_BITS
from ....graph.walk import is_constant, producer
from ...program import Run
from ..weights import Weights
from .codegen import can_overlap, kernel_from_lines, on_device
from .formulas import Formula
from .nodes import Linear, plan_of

_TILE = 2048
_TURNED_SIDE = 64
# Starting early saves a norm of 128 rows 0.6 us on an H200, and costs one of 16384 rows 5.
_MOST_TILES_TO_OVERLAP = 512
_LOADS = {
    "full": "tl.load(p{0} + row * stride{0} + columns, inside, 0)",
    "heads": "tl.load(p{0} + row // HEADS * stride{0} + row % HEADS * step{0} + columns, "
    "inside, 0)",
    "shared": "tl.load(p{0} + row // HEADS * stride{0} + columns, inside, 0)",
    "row": "tl.load(p{0} + row * stride{0}, row < rows, 0)",
    "index": "tl.load(p{0} + row * stride{0}, row < rows, 0)",
    "column": "tl.load(p{0} + columns, columns < WIDTH, 0)",
    # Column-major, with room for rows up to a multiple of 16, so that whole vectors can be read.
    "turned": "tl.load(p{0} + row + columns.to(tl.int64) * stride{0}, "
    "(row < tl.cdiv(rows, 16) * 16) & (columns < WIDTH), 0)",
}


def _kernel(formula: Formula, block_rows: int, block_columns: int, turned: Sequence[int]) -> Any:
    tiles = math.ceil(formula.width / block_columns)
    body = [
        "if OVERLAP:",
        "    gdc_launch_dependents()",
        "    gdc_wait()",
        "tile = tl.program_id(0)",
        f"first_row = (tile // {tiles}).to(tl.int64) * {block_rows}",
        f"row = first_row + tl.arange(0, {block_rows})[:, None]",
        f"columns = tile % {tiles} * {block_columns} + tl.arange(0, {block_columns})[None, :]",
        "inside = (row < rows) & (columns < WIDTH)",
    ]
    parameters = []
    for index, (tensor, kind) in enumerate(formula.operands):
        parameters += [f"p{index}", f"stride{index}"]
        if kind == "table":
            body.append(f"x{index} = p{index}")
            continue
        typed = ".to(tl.float32)" if tensor.dtype in FLOATS else " != 0" * (tensor.dtype == BOOL)
        by_head = kind == "full" and formula.heads > 1 and index not in turned
        parameters += [f"step{index}"] * by_head
        load = _LOADS["turned" if index in turned else "heads" if by_head else kind]
        body.append(f"x{index} = {load.format(index)}{typed}")
    body += formula.lines
    for index, (variable, tensor) in enumerate(formula.results):
        parameters.append(f"out{index}")
        if tensor.shape[-1] == 1:
            body.append(f"tl.store(out{index} + row, {variable}, row < rows)")
        elif tensor.dtype == FP8_BITS and any(kind == "column" for _, kind in formula.operands):
            # A norm's fp32 weights give each thread 4 columns. 16 would go through shared memory.
            place = "tl.max_contiguous(row * WIDTH + columns, [1, 4])"
            body.append(f"tl.store(out{index} + {place}, {variable}, inside)")
        else:
            body.append(f"tl.store(out{index} + row * WIDTH + columns, {variable}, inside)")
    parameters += [*formula.scalar_names, "rows", "OVERLAP: tl.constexpr"]
    sizes = {"WIDTH": formula.width} | ({"HEADS": formula.heads} if formula.heads > 1 else {})
    return kernel_from_lines("rows_kernel", parameters, sizes, body)


def rows_run(
    formula: Formula, weights: Weights, on_hopper: bool, turned: Sequence[int] = ()
) -> Run:
    """A function of the formula's operands that are not constants. `turned` are column-major."""
    width, heads = formula.width, formula.heads
    block_columns = 1 << ((width if formula.across_row else min(width, _TILE)) - 1).bit_length()
    block_rows = max(1, _TILE // block_columns)
    if turned:
        block_rows = block_columns = _TURNED_SIDE
    tiles, warps = math.ceil(width / block_columns), min(max(block_columns // 512, 4), 16)
    kernel = _kernel(formula, block_rows, block_columns, turned)
    fixed = [weights.contiguous(t) if is_constant(t) else None for t, _ in formula.operands]
    kinds = [kind for _, kind in formula.operands]
    first = next(index for index, kind in enumerate(kinds) if kind in ("full", "row", "index"))
    results = [(t.shape[-1], TORCH_FROM_NUMPY[t.dtype]) for _, t in formula.results]
    scalars, may_overlap = formula.scalars, on_hopper and can_overlap()
    # The first run launches both forms, so that no later length waits for a compilation.
    uncompiled = {False, may_overlap}

    def run(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        given = iter(tensors)
        operands = [next(given) if tensor is None else tensor for tensor in fixed]
        lead = operands[first].shape if kinds[first] == "index" else operands[first].shape[:-1]
        rows, device = math.prod(lead), operands[first].device
        outputs = [torch.empty((*lead, size), dtype=t, device=device) for size, t in results]
        if not rows:
            return outputs
        arguments: list[Any] = []
        for index, (tensor, kind) in enumerate(zip(operands, kinds, strict=True)):
            if index in turned:
                arguments += (tensor, tensor.stride(-1))
                continue
            if kind == "full" and heads > 1:
                tensor = _as_rows(tensor, rows // heads, heads, width)
                arguments += (tensor, tensor.stride(0), tensor.stride(1))
                continue
            if kind in ("column", "shared"):
                tensor = _as_rows(tensor, 1 if kind == "column" else rows // heads, width)
            elif kind != "table":
                tensor = _as_rows(tensor, rows, width if kind == "full" else 1)
            arguments += (tensor, tensor.stride(0))
        arguments += (*outputs, *scalars, rows)
        count = cdiv(rows, block_rows) * tiles
        with on_device(device):
            for overlap in uncompiled | {may_overlap and count <= _MOST_TILES_TO_OVERLAP}:
                kernel[(count,)](
                    *arguments, overlap, num_warps=warps, launch_pdl=overlap, **FP_FUSION
                )
        uncompiled.clear()
        return outputs

    return run


def _as_rows(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """With adjacent columns, and rows at any stride. A wrong size raises here, not on the GPU."""
    if tensor.shape != shape:
        tensor = tensor.reshape(shape)
    return tensor if shape[-1] == 1 or tensor.stride(-1) == 1 else tensor.contiguous()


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
