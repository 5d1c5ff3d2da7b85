"""Embedding tables in FBGEMM's fused row layout: a row's codes, then its scale and its bias.

A value is code * scale + bias. With 8 bits the scale and the bias are fp32. With 4 they are fp16,
and the low half of a byte is the earlier column.
"""

import torch

from ..checks import FLOATS, check_dtype, check_rank
from ..op import Dim

# Both hold the same bytes. A TensorRT plugin takes uint8 only widened to int32.
BYTES = (torch.int8, torch.uint8)
SCALE_TYPES = {8: torch.float32, 4: torch.float16}
# `quantize_table` converts about this many values at a time.
_CHUNK_VALUES = 2**22


def check_bits(bits: int) -> None:
    if bits not in SCALE_TYPES:
        raise ValueError(f"bits is {bits} but must be 8 or 4")


def trailer_bytes(bits: int) -> int:
    """The size of a row's scale and bias."""
    return 2 * SCALE_TYPES[bits].itemsize


def quantized_width(row_bytes: Dim, bits: int) -> Dim:
    return (row_bytes - trailer_bytes(bits)) * (8 // bits)


def quantize_table(table: torch.Tensor, bits: int = 8) -> torch.Tensor:
    """A float table `[entries, width]` as int8 `[entries, bytes of a row]`, on the same device.

    It works in chunks, so it needs little memory beyond its result.
    """
    check_rank("table", table, ["entries", "width"])
    check_dtype("table", table, FLOATS)
    check_bits(bits)
    entries, width = table.shape
    if width == 0 or width * bits % 8:
        raise ValueError(
            f"table has width {width} but {bits}-bit rows must fill one or more whole bytes; pad "
            "it, or leave this table unquantized"
        )
    name = "embedding_bag_byte_prepack" if bits == 8 else "embedding_bag_4bit_prepack"
    pack, step = getattr(torch.ops.quantized, name), max(1, _CHUNK_VALUES // width)
    packed = table.new_empty((entries, width * bits // 8 + trailer_bytes(bits)), dtype=torch.int8)
    for first in range(0, entries, step):
        rows = table[first : first + step].detach().to("cpu", torch.float32).contiguous()
        chunk = pack(rows)
        fits = rows.isfinite().all(1) & _trailers(chunk, bits).isfinite().all(1)
        if len(wrong := (~fits).nonzero()):
            at = int(wrong[0])
            raise ValueError(
                f"table has values from {rows[at].min():g} to {rows[at].max():g} in row "
                f"{first + at} but the scale and bias of {bits}-bit rows must be finite in "
                f"{SCALE_TYPES[bits]}; mend the row, or leave this table unquantized"
            )
        packed[first : first + step] = chunk.view(torch.int8)
    return packed


def dequantize_rows(rows: torch.Tensor, bits: int) -> torch.Tensor:
    """The fp32 values of some rows of a quantized table."""
    codes = rows[:, : -trailer_bytes(bits)].view(torch.uint8)
    if bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], 2).flatten(1)
    scale, bias = _trailers(rows, bits).float().split(1, 1)
    return torch.addcmul(bias, codes.float(), scale)


def _trailers(rows: torch.Tensor, bits: int) -> torch.Tensor:
    trailers = rows[:, -trailer_bytes(bits) :].clone(memory_format=torch.contiguous_format)
    return trailers.view(SCALE_TYPES[bits])
