"""Each row of sequence b times dense[b], plus bias[b], rounded once."""

from collections.abc import Collection, Iterator
from itertools import pairwise
from typing import Any

import torch

from ..adapters.torch_op import define_kernel_op
from ..checks import FLOATS, check_dtype, check_offsets, check_rank
from ..op import Op, Spec, Tensors
from .sequences import check_rows, rows_by_length, surely, table_spec

# The CPU path gathers this many values at a time.
_CPU_BLOCK = 2**22
# In a long sequence, one program sums the gradients of this many rows.
_CHUNK = 4096
# Offsets within a block of rows are 32-bit.
MAX_WIDTH = 2**22


def _check(
    max_seq_len: int,
    seq_offsets: torch.Tensor,
    jagged: torch.Tensor,
    dense: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    check_offsets("seq_offsets", seq_offsets)
    check_rank("jagged", jagged, ["rows", "K"])
    check_dtype("jagged", jagged, FLOATS)
    check_rows("jagged", jagged.shape[0])
    check_rank("dense", dense, ["sequences", "K", "N"])
    check_dtype("dense", dense, [jagged.dtype])
    sequences, (_, k, n) = seq_offsets.shape[0] - 1, dense.shape
    if surely(dense.shape[0] != sequences) or surely(k != jagged.shape[1]):
        raise ValueError(
            f"dense has shape {list(dense.shape)} but must be [{sequences}, {jagged.shape[1]}, N]: "
            "a matrix for each sequence of seq_offsets, with a row for each column of jagged"
        )
    if surely(k > MAX_WIDTH) or surely(n > MAX_WIDTH):
        raise ValueError(f"dense has shape {list(dense.shape)} but K and N end at {MAX_WIDTH}")
    if bias is not None:
        check_rank("bias", bias, ["sequences", "N"])
        check_dtype("bias", bias, [jagged.dtype])
        if surely(bias.shape[0] != sequences) or surely(bias.shape[1] != n):
            raise ValueError(f"bias has shape {list(bias.shape)} but must be [{sequences}, {n}]")


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _groups(offsets: torch.Tensor, k: int, n: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    return rows_by_length(offsets, lambda length: _CPU_BLOCK // (1 + length * (k + n) + k * n))


def _reference(
    max_seq_len: int,
    seq_offsets: torch.Tensor,
    jagged: torch.Tensor,
    dense: torch.Tensor,
    bias: torch.Tensor | None,
) -> list[torch.Tensor]:
    out = jagged.new_zeros(jagged.shape[0], dense.shape[2])
    for b, (start, end) in enumerate(pairwise(seq_offsets.tolist())):
        result = _wide(jagged[start:end]) @ _wide(dense[b])
        out[start:end] = result if bias is None else result + bias[b]
    return [out]


def _cpu(
    max_seq_len: int,
    seq_offsets: torch.Tensor,
    jagged: torch.Tensor,
    dense: torch.Tensor,
    bias: torch.Tensor | None,
) -> list[torch.Tensor]:
    out = jagged.new_zeros(jagged.shape[0], dense.shape[2])
    for sequences, rows in _groups(seq_offsets, *dense.shape[1:]):
        result = _wide(jagged[rows]) @ _wide(dense[sequences])
        out[rows] = (result if bias is None else result.add_(bias[sequences, None])).to(out.dtype)
    return [out]


def _launch(
    outputs: Tensors,
    scratch: Tensors,
    max_seq_len: int,
    seq_offsets: torch.Tensor,
    jagged: torch.Tensor,
    dense: torch.Tensor,
    bias: torch.Tensor | None,
) -> None:
    from .bmm_kernel import launch_bmm

    if dense.shape[0] == 0 or outputs[0].numel() == 0:
        outputs[0].zero_()
    else:
        launch_bmm(outputs[0], scratch[0], seq_offsets, jagged, dense, bias)


def _grad_outputs(offsets: Any, jagged: Any, grad: Any, with_bias: bool) -> list[Spec]:
    sequences, k, n = offsets.shape[0] - 1, jagged.shape[1], grad.shape[1]
    return [
        Spec((sequences, k, n), grad.dtype),
        Spec((sequences, n if with_bias else 0), grad.dtype),
    ]


def _grad_scratch(offsets: Any, jagged: Any, grad: Any, with_bias: bool) -> list[Spec]:
    (rows, k), n = jagged.shape, grad.shape[1]
    return [Spec((rows // _CHUNK, k + 1, n), torch.float32), Spec((1,), torch.int32)]


def _grad_reference(
    offsets: torch.Tensor, jagged: torch.Tensor, grad: torch.Tensor, with_bias: bool
) -> list[torch.Tensor]:
    specs = _grad_outputs(offsets, jagged, grad, with_bias)
    dense_grad, bias_grad = (grad.new_zeros(tuple(spec.shape)) for spec in specs)
    for sequences, rows in _groups(offsets, *dense_grad.shape[1:]):
        grads = _wide(grad[rows])
        dense_grad[sequences] = (_wide(jagged[rows]).mT @ grads).to(grad.dtype)
        if with_bias:
            bias_grad[sequences] = grads.sum(1).to(grad.dtype)
    return [dense_grad, bias_grad]


def _grad_launch(
    outputs: Tensors,
    scratch: Tensors,
    offsets: torch.Tensor,
    jagged: torch.Tensor,
    grad: torch.Tensor,
    with_bias: bool,
) -> None:
    from .bmm_grad_kernel import launch_bmm_grad

    if grad.shape[0] == 0:
        for output in outputs:
            output.zero_()
    elif any(output.numel() for output in outputs):
        launch_bmm_grad(
            outputs[0], outputs[1], scratch[0], scratch[1], offsets, jagged, grad, _CHUNK
        )


BMM_GRAD = Op(
    name="jagged_dense_bmm_grad",
    signature="(Tensor seq_offsets, Tensor jagged, Tensor grad, bool with_bias) "
    "-> (Tensor, Tensor)",
    check=lambda *arguments: None,  # Only `_backward` calls it.
    outputs=_grad_outputs,
    reference=_grad_reference,
    launch=_grad_launch,
    scratch=_grad_scratch,
)
_dense_and_bias_grads = define_kernel_op(BMM_GRAD)


def _backward(
    grads: Tensors,
    wanted: Collection[str],
    max_seq_len: int,
    seq_offsets: torch.Tensor,
    jagged: torch.Tensor,
    dense: torch.Tensor,
    bias: Spec | None,
) -> dict[str, torch.Tensor]:
    found = {}
    if "jagged" in wanted:
        bmm: Any = torch.ops.tensorrt_llm._jagged_dense_bmm_broadcast_add
        found["jagged"] = bmm(0, seq_offsets, grads[0], dense.mT, None)
    if "dense" in wanted or "bias" in wanted:
        columns = jagged if "dense" in wanted else jagged[:, :0]
        found["dense"], found["bias"] = _dense_and_bias_grads(
            seq_offsets, columns, grads[0], "bias" in wanted
        )
    return found


JAGGED_DENSE_BMM_BROADCAST_ADD = Op(
    name="jagged_dense_bmm_broadcast_add",
    signature="(int max_seq_len, Tensor seq_offsets, Tensor jagged, Tensor dense, "
    "Tensor? bias=None) -> Tensor",
    check=_check,
    outputs=lambda _, offsets, jagged, dense, bias: [
        Spec((jagged.shape[0], dense.shape[2]), jagged.dtype)
    ],
    reference=_reference,
    launch=_launch,
    cpu=_cpu,
    scratch=lambda _, offsets, jagged, *rest: [table_spec(jagged.shape[0], offsets)],
    offsets={"seq_offsets": "jagged"},
    unused=("max_seq_len",),
    backward=_backward,
    saved=("seq_offsets", "jagged", "dense"),
)
