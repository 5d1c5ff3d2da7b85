"""offsets[0] = 0 and offsets[b + 1] = offsets[b] + lengths[b], in the type of `lengths`."""

import torch

from ..checks import INDICES, check_dtype, check_rank
from ..op import Op, Spec, Tensors

# One program adds up this many lengths.
_BLOCK = 2048


def _check(lengths: torch.Tensor) -> None:
    check_rank("lengths", lengths, ["sequences"])
    check_dtype("lengths", lengths, INDICES)


def _check_values(lengths: torch.Tensor) -> None:
    lengths = lengths.cpu()
    if len(negative := (lengths < 0).nonzero()):
        at = int(negative[0])
        raise ValueError(f"lengths has {int(lengths[at])} at index {at} but none may be below 0")
    # The first total that does not fit wraps to a negative one.
    if (lengths.cumsum(0).to(lengths.dtype) < 0).any():
        raise ValueError(
            f"lengths add up to {sum(lengths.tolist())} but {lengths.dtype} ends at "
            f"{torch.iinfo(lengths.dtype).max}; use torch.int64 or a smaller batch"
        )


def _reference(lengths: torch.Tensor) -> list[torch.Tensor]:
    return [torch.cat([lengths.new_zeros(1), lengths.cumsum(0, dtype=lengths.dtype)])]


def _launch(outputs: Tensors, scratch: Tensors, lengths: torch.Tensor) -> None:
    from .offsets_kernel import launch_prefix_sum

    launch_prefix_sum(outputs[0], lengths, scratch[0], _BLOCK)


LENGTHS_TO_OFFSETS = Op(
    name="lengths_to_offsets",
    signature="(Tensor lengths) -> Tensor",
    check=_check,
    outputs=lambda lengths: [Spec((lengths.shape[0] + 1,), lengths.dtype)],
    reference=_reference,
    launch=_launch,
    scratch=lambda lengths: [Spec((lengths.shape[0] // _BLOCK + 1,), lengths.dtype)],
    counts=("lengths",),
    check_values=_check_values,
)
