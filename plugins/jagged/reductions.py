"""`jagged_sum`, `jagged_broadcast` and `jagged_softmax`, each along the rows of every sequence.

The sum is an embedding bag whose ids are the row numbers. The broadcast is `dense_to_jagged` of a
view that repeats each row. Each is the other's gradient.
"""

import math
from typing import Any

import torch

from ..checks import FLOATS, check_dtype, check_offsets
from ..op import Op, Spec, Tensors
from .jagged_embedding_bag import CHUNK, bags_scratch
from .padding import DENSE_TO_JAGGED
from .sequences import check_length, row_places, starts_scratch

_kernels: Any = torch.ops.tensorrt_llm


def _check(values: torch.Tensor, offsets: torch.Tensor) -> None:
    if values.dim() == 0:
        raise ValueError("values has shape [] but must be [rows, ...]")
    check_dtype("values", values, FLOATS)
    check_offsets("offsets", offsets)


def _as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))


def _reduced(rows: torch.Tensor, offsets: torch.Tensor, how: str) -> torch.Tensor:
    if rows.numel() == 0:
        return rows.new_zeros((len(offsets) - 1, *rows.shape[1:]))
    return torch.segment_reduce(rows, how, lengths=offsets.diff())


def _used_rows(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return values[: int(offsets[-1])].to(torch.promote_types(values.dtype, torch.float32))


def _sum_reference(values: torch.Tensor, offsets: torch.Tensor) -> list[torch.Tensor]:
    return [_reduced(_used_rows(values, offsets), offsets, "sum").to(values.dtype)]


def _sum_scratch(values: Spec, offsets: Spec) -> list[Spec]:
    return bags_scratch(values.shape[0], math.prod(values.shape[1:]), offsets)


def _sum_launch(
    outputs: Tensors, scratch: Tensors, values: torch.Tensor, offsets: torch.Tensor
) -> None:
    from .bag_kernel import launch_bags

    out, table = _as_matrix(outputs[0]), _as_matrix(values)
    launch_bags(out, scratch[0], scratch[1], CHUNK, table, None, offsets, "sum", None)


JAGGED_SUM = Op(
    name="jagged_sum",
    signature="(Tensor values, Tensor offsets) -> Tensor",
    check=_check,
    outputs=lambda values, offsets: [Spec((offsets.shape[0] - 1, *values.shape[1:]), values.dtype)],
    reference=_sum_reference,
    launch=_sum_launch,
    scratch=_sum_scratch,
    offsets={"offsets": "values"},
    backward=lambda grads, wanted, values, offsets: {
        "values": _kernels._jagged_broadcast(grads[0], offsets, values.shape[0])
    },
    saved=("offsets",),
)


def _repeated(dense: torch.Tensor, total_len: int) -> torch.Tensor:
    return dense.unsqueeze(1).expand(dense.shape[0], total_len, *dense.shape[1:])


def _broadcast_check(dense: torch.Tensor, offsets: torch.Tensor, total_len: int) -> None:
    if dense.dim() == 0:
        raise ValueError("dense has shape [] but must be [sequences, ...]")
    check_length("total_len", total_len)
    DENSE_TO_JAGGED.check(dense.unsqueeze(1), offsets, total_len)


def _broadcast_launch(
    outputs: Tensors, scratch: Tensors, dense: torch.Tensor, offsets: torch.Tensor, total_len: int
) -> None:
    from .move_kernel import with_whole_rows

    # Any copy must be made before the rows are repeated.
    repeated = _repeated(with_whole_rows(dense), total_len)
    DENSE_TO_JAGGED.launch(outputs, scratch, repeated, offsets, total_len)


JAGGED_BROADCAST = Op(
    name="jagged_broadcast",
    signature="(Tensor dense, Tensor offsets, SymInt total_len) -> Tensor",
    check=_broadcast_check,
    outputs=lambda dense, _, total_len: [Spec((total_len, *dense.shape[1:]), dense.dtype)],
    reference=lambda dense, offsets, total_len: DENSE_TO_JAGGED.reference(
        _repeated(dense, total_len), offsets, total_len
    ),
    launch=_broadcast_launch,
    scratch=DENSE_TO_JAGGED.scratch,
    output_offsets={"offsets": 0},
    backward=lambda grads, wanted, dense, offsets, _: {
        "dense": _kernels._jagged_sum(grads[0], offsets)
    },
    saved=("offsets",),
)


def _softmax_reference(values: torch.Tensor, offsets: torch.Tensor) -> list[torch.Tensor]:
    rows, (sequence, _) = _used_rows(values, offsets), row_places(offsets)
    powers = (rows - _reduced(rows, offsets, "max")[sequence]).exp()
    out = values.new_zeros(values.shape)
    # A sum in fp32 that takes one row at a time would lose digits over a long sequence.
    out[: len(rows)] = powers / _reduced(powers.double(), offsets, "sum")[sequence]
    return [out]


def _softmax_launch(
    outputs: Tensors, scratch: Tensors, values: torch.Tensor, offsets: torch.Tensor
) -> None:
    from .softmax_kernel import launch_softmax

    if outputs[0].numel():
        launch_softmax(_as_matrix(outputs[0]), scratch[0], _as_matrix(values), offsets)


def _softmax_backward(
    grads: Tensors, wanted: Any, values: torch.Tensor, offsets: torch.Tensor
) -> dict[str, torch.Tensor]:
    weights = _kernels._jagged_softmax(values.float(), offsets)
    # The spare rows' gradients may hold NaN.
    weighted = (weights * grads[0]).where(weights != 0, 0)
    totals = _kernels._jagged_sum(weighted, offsets)
    spread = _kernels._jagged_broadcast(totals, offsets, values.shape[0])
    return {"values": (weighted - weights * spread).to(values.dtype)}


JAGGED_SOFTMAX = Op(
    name="jagged_softmax",
    signature="(Tensor values, Tensor offsets) -> Tensor",
    check=_check,
    outputs=lambda values, offsets: [Spec(values.shape, values.dtype)],
    reference=_softmax_reference,
    launch=_softmax_launch,
    scratch=lambda values, offsets: [starts_scratch(offsets.shape[0])],
    offsets={"offsets": "values"},
    backward=_softmax_backward,
    saved=("values", "offsets"),
)
