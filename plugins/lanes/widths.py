"""The ops that change the width of elements: `bitcast`, `pack` and `unpack`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..checks import check_dtype
from ..op import Op, Spec, Tensors
from .common import check_lanes, check_same_shape

Types = Mapping[torch.dtype, Sequence[torch.dtype]]

_FORMATS = ("interleaved", "compressed")
# The first is the default.
_HALVED: Types = {
    torch.float32: (torch.bfloat16, torch.float16),
    torch.int64: (torch.int32,),
    torch.int32: (torch.int16,),
    torch.int16: (torch.int8,),
}
_DOUBLED: Types = {half: (whole,) for whole, halves in _HALVED.items() for half in halves}


def _check_bitcast(x: torch.Tensor, dtype: torch.dtype) -> None:
    check_lanes("x", x)
    if dtype == torch.bool:
        raise ValueError("dtype is torch.bool, which holds only 0 and 1; use torch.uint8")
    if dtype.itemsize > x.itemsize and x.shape[-1] % (ratio := dtype.itemsize // x.itemsize):
        raise ValueError(
            f"x has {x.shape[-1]} lanes of {x.dtype}, but one {dtype} takes {ratio}; pad its last "
            f"axis to a multiple of {ratio}"
        )


def _bitcast_outputs(x: Any, dtype: torch.dtype) -> list[Spec]:
    return [Spec((*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // dtype.itemsize), dtype)]


def _copy_bits(outputs: Tensors, scratch: Tensors, x: torch.Tensor, dtype: torch.dtype) -> Tensors:
    if x.numel():
        outputs[0].view(-1).view(x.dtype).view(x.shape).copy_(x)
    return outputs


def _bitcast(x: torch.Tensor, dtype: torch.dtype) -> Tensors:
    return _copy_bits([x.new_empty(_bitcast_outputs(x, dtype)[0].shape, dtype=dtype)], (), x, dtype)


def _check_packing(name: str, x: torch.Tensor, format: str, preferred: Any, types: Types) -> None:
    check_lanes(name, x)
    check_dtype(name, x, list(types))
    if format not in _FORMATS:
        raise ValueError(f"format is {format!r} but must be {' or '.join(map(repr, _FORMATS))}")
    if preferred is not None and preferred not in types[x.dtype]:
        raise ValueError(
            f"preferred_element_type is {preferred} but for {x.dtype} must be "
            f"{' or '.join(map(str, types[x.dtype]))}"
        )


def _check_pack(a: torch.Tensor, b: torch.Tensor, format: str, preferred: Any) -> None:
    _check_packing("a", a, format, preferred, _HALVED)
    check_dtype("b", b, [a.dtype])
    check_same_shape("b", b, "a", a)


def _check_unpack(ab: torch.Tensor, format: str, preferred: Any) -> None:
    _check_packing("ab", ab, format, preferred, _DOUBLED)
    if format == "compressed" and (ab.dim() < 2 or ab.shape[-1] != 2):
        raise ValueError(f"ab has shape {list(ab.shape)} but when compressed must be [..., N, 2]")
    if ab.shape[-1] % 2:
        raise ValueError(f"ab has {ab.shape[-1]} lanes but must have an even number")


def _result_type(x: Any, preferred: torch.dtype | None, types: Types) -> torch.dtype:
    return preferred or types.get(x.dtype, [x.dtype])[0]


def _pack_outputs(a: Any, b: Any, format: str, preferred: Any) -> list[Spec]:
    shape = (*a.shape, 2) if format == "compressed" else (*a.shape[:-1], 2 * a.shape[-1])
    return [Spec(shape, _result_type(a, preferred, _HALVED))]


def _unpack_outputs(ab: Any, format: str, preferred: Any) -> list[Spec]:
    shape = ab.shape[:-1] if format == "compressed" else (*ab.shape[:-1], ab.shape[-1] // 2)
    return [Spec(shape, _result_type(ab, preferred, _DOUBLED))] * 2


def _packed(a: torch.Tensor, b: torch.Tensor, format: str, preferred: Any) -> Tensors:
    (spec,) = _pack_outputs(a, b, format, preferred)
    joined = torch.cat([a, b], -1) if format == "compressed" else torch.stack([a, b], -1)
    return [joined.to(spec.dtype).reshape(spec.shape)]


def _halves(ab: torch.Tensor, format: str) -> Tensors:
    if format == "compressed":
        return ab.flatten(-2).tensor_split(2, -1)
    return ab[..., 0::2], ab[..., 1::2]


def _unpacked(ab: torch.Tensor, format: str, preferred: Any) -> Tensors:
    return [half.to(_result_type(ab, preferred, _DOUBLED)) for half in _halves(ab, format)]


def _launch_pack(outputs: Tensors, scratch: Tensors, a: Any, b: Any, format: str, _: Any) -> None:
    from .widths_kernel import launch_interleave

    if format == "interleaved":
        launch_interleave(outputs[0], a.contiguous(), b.contiguous(), packs=True)
        return
    for half, x in zip(_halves(outputs[0], format), (a, b), strict=True):
        half.copy_(x)


def _launch_unpack(outputs: Tensors, scratch: Tensors, ab: Any, format: str, _: Any) -> None:
    from .widths_kernel import launch_interleave

    if format == "interleaved":
        launch_interleave(ab.contiguous(), outputs[0], outputs[1], packs=False)
        return
    for half, out in zip(_halves(ab, format), outputs, strict=True):
        out.copy_(half)


BITCAST = Op(
    name="bitcast",
    signature="(Tensor x, ScalarType dtype) -> Tensor",
    check=_check_bitcast,
    outputs=_bitcast_outputs,
    reference=_bitcast,
    launch=_copy_bits,  # pyright: ignore
    keeps_types=True,
)
PACK = Op(
    name="pack",
    signature="(Tensor a, Tensor b, str format, ScalarType? preferred_element_type=None) -> Tensor",
    check=_check_pack,
    outputs=_pack_outputs,
    reference=_packed,
    launch=_launch_pack,
    keeps_types=True,
)
UNPACK = Op(
    name="unpack",
    signature="(Tensor ab, str format, ScalarType? preferred_element_type=None) "
    "-> (Tensor, Tensor)",
    check=_check_unpack,
    outputs=_unpack_outputs,
    reference=_unpacked,
    launch=_launch_unpack,
    keeps_types=True,
)
