"""The two ops that write out a whole relative position bias.

`relative_position_bias` is Hugging Face T5's `compute_bias`:
bias[h, i, j] = table[h, bucket(j - (i + query_offset))].
`relative_attention_bias` is TensorRT-LLM's op, and fills a square of side `max_seq_len + 1`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..checks import FLOATS, check_at_least, check_dtype
from ..op import Dim, Op, Spec, Tensors
from .t5_buckets import bias_from_table, check_rule, check_table


def _position_check(
    table: torch.Tensor,
    query_len: int,
    key_len: int,
    is_bidirectional: bool,
    max_distance: int,
    query_offset: int,
) -> None:
    check_table("table", table, is_bidirectional, max_distance)
    check_at_least("query_len", query_len, 0)
    check_at_least("key_len", key_len, 0)


def _position_outputs(table: Spec, query_len: Dim, key_len: Dim, *_: Any) -> list[Spec]:
    return [Spec((table.shape[0], query_len, key_len), table.dtype)]


def _position_launch(
    outputs: Tensors,
    scratch: Tensors,
    table: torch.Tensor,
    query_len: int,
    key_len: int,
    is_bidirectional: bool,
    max_distance: int,
    query_offset: int,
) -> None:
    from .bias_kernel import launch_bias

    launch_bias(outputs[0], table, is_bidirectional, max_distance, query_offset)


RELATIVE_POSITION_BIAS = Op(
    name="relative_position_bias",
    signature="(Tensor table, SymInt query_len, SymInt key_len, bool is_bidirectional=True, "
    "int max_distance=128, SymInt query_offset=0) -> Tensor",
    check=_position_check,
    outputs=_position_outputs,
    reference=lambda *arguments: [bias_from_table(*arguments)],
    launch=_position_launch,
)


def _check_buffer(name: str, tensor: torch.Tensor, shape: Sequence[int], size: int) -> None:
    # A transposed table has the right size too, so only a flat buffer may differ in shape.
    exact = tensor.dim() >= len(shape) and tuple(tensor.shape[-len(shape) :]) == tuple(shape)
    if tensor.numel() != size or not (tensor.dim() == 1 or exact):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but must be {list(shape)} or a flat [{size}]"
        )


def _square_check(
    out: torch.Tensor,
    table: torch.Tensor,
    num_head: int,
    max_seq_len: int,
    num_bucket: int,
    is_bidirectional: bool,
    max_distance: int,
) -> None:
    check_dtype("out", out, FLOATS)
    check_dtype("table", table, [out.dtype])
    check_at_least("max_seq_len", max_seq_len, 0)
    check_rule(num_bucket, is_bidirectional, max_distance)
    side = max_seq_len + 1
    _check_buffer("out", out, (num_head, side, side), num_head * side * side)
    _check_buffer("table", table, (num_head, num_bucket), num_head * num_bucket)


def _square_reference(
    out: torch.Tensor,
    table: torch.Tensor,
    num_head: int,
    max_seq_len: int,
    num_bucket: int,
    is_bidirectional: bool,
    max_distance: int,
) -> list[torch.Tensor]:
    side = max_seq_len + 1
    table = table.reshape(num_head, num_bucket)
    bias = bias_from_table(table, side, side, is_bidirectional, max_distance, mirrored=True)
    return [bias.reshape(out.shape)]


def _square_launch(
    outputs: Tensors,
    scratch: Tensors,
    out: torch.Tensor,
    table: torch.Tensor,
    num_head: int,
    max_seq_len: int,
    num_bucket: int,
    is_bidirectional: bool,
    max_distance: int,
) -> None:
    from .bias_kernel import launch_bias

    side = max_seq_len + 1
    bias, table = outputs[0].view(num_head, side, side), table.reshape(num_head, num_bucket)
    launch_bias(bias, table, is_bidirectional, max_distance, mirrored=True)


RELATIVE_ATTENTION_BIAS = Op(
    name="relative_attention_bias",
    signature="(Tensor out, Tensor table, int num_head, SymInt max_seq_len, int num_bucket, "
    "bool is_bidirectional, int max_distance) -> Tensor",
    check=_square_check,
    outputs=lambda out, *_: [Spec(out.shape, out.dtype)],
    reference=_square_reference,
    launch=_square_launch,
    mutates="out",
    # TensorRT-LLM aborts the process on import if the default overload is taken.
    overload="serrate",
)
