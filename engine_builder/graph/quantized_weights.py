"""FP8 and INT8 layers: how they round, and how an engine's graph holds one.

    QuantizedWeight(codes, scales) -> weight    as written
    a `QuantizedConstant`                       as read

So every analysis sees an ordinary matmul. A backend that meets such a weight also rounds the
matmul's input, each row by itself.

An FP8 scale is a power of two. It then only moves the exponent, so any scale that keeps a row in
range rounds it alike, and bf16 holds the rounded values exactly.
"""

from typing import Any, NamedTuple

import numpy as np
import torch

from ..format.dtypes import FP32
from ..format.markers import RUNTIME_DOMAIN
from .conversions import TORCH_FROM_NUMPY, array_from_tensor, view_of
from .edit import Editor, redirect
from .ir import Graph, Node, Tensor, gs

FP8 = torch.float8_e4m3fn
# A graph has no FP8 type, so it holds such codes as their bits.
FP8_BITS = np.dtype(np.uint8)
LARGEST_FP8 = 448.0
# INT8 inputs are the codes 0 to 255. This one stands for 0, unless a layer has another.
MIDDLE = 128
# That of a row of zeros.
LEAST_SCALE = 2.0**-100
# What the sizes of a weight must be multiples of, for the FP8 matmuls.
SIZE_MULTIPLE = 16
_NODE = "QuantizedWeight"
# Elements at a time, so that the temporaries stay small.
_CHUNK = 2**22


class Codes(NamedTuple):
    """An [outputs, inputs] weight in a byte for each value, and an fp32 scale for each output."""

    # int8, or FP8_BITS.
    values: np.ndarray
    scales: np.ndarray

    @property
    def kind(self) -> str:
        return "int8" if self.values.dtype == np.int8 else "fp8"

    def decoded(self, dtype: np.dtype = FP32) -> np.ndarray:
        codes, scales = view_of(self.values), view_of(self.scales)[:, None]
        codes = codes.view(FP8) if self.kind == "fp8" else codes
        dense = torch.empty(codes.shape, dtype=TORCH_FROM_NUMPY[dtype])
        step = max(_CHUNK // codes.shape[1], 1)
        for part, scale, out in zip(*(t.split(step) for t in (codes, scales, dense)), strict=True):
            out.copy_(part.float().mul_(scale))
        return array_from_tensor(dense)


class Quantization(NamedTuple):
    codes: Codes
    # The scale of the matmul's input. None if each row gets its own.
    input_scale: float | None
    # The layer's name in the report.
    layer: str
    zero_point: int = MIDDLE


class QuantizedConstant(gs.Constant):
    """Its values are those that the codes stand for."""

    def __init__(self, name: str, values: Any, quantization: Quantization) -> None:
        super().__init__(name, values)
        self.quantization = quantization

    def copy(self) -> "QuantizedConstant":
        return QuantizedConstant(self.name, self.values, self.quantization)


def quantization_of(tensor: Tensor) -> Quantization | None:
    return tensor.quantization if isinstance(tensor, QuantizedConstant) else None


def quantized_matmuls(graph: Graph, kind: str) -> list[tuple[Node, Quantization]]:
    found = ((node, quantization_of(t)) for node in graph.nodes for t in node.inputs[1:2])
    return [(node, each) for node, each in found if each and each.codes.kind == kind]


def weight_halves(editor: Editor, weight: Tensor, axis: int) -> list[Tensor]:
    """Two constants, cut along the axis of the outputs. They are quantized if the whole is."""
    halves = [editor.constant(values) for values in np.split(weight.values, 2, axis)]
    if (whole := quantization_of(weight)) is None:
        return halves
    parts = map(Codes, *(np.split(array, 2) for array in whole.codes))
    made: list[Any] = [
        QuantizedConstant(half.name, half.values, whole._replace(codes=codes))
        for half, codes in zip(halves, parts, strict=True)
    ]
    return made


def fp8_scales(peaks: torch.Tensor) -> torch.Tensor:
    """The least powers of two at which these magnitudes fit."""
    least = (peaks.float() / LARGEST_FP8).clamp(min=LEAST_SCALE)
    # Any bit of the fraction carries into the exponent.
    raised = ((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return torch.where(least.isfinite(), raised, least)


def fp8_rows(x: torch.Tensor, scale: float | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """A matrix in FP8, and its [rows, 1] scales. Past a fixed scale's range, values saturate."""
    if scale is None:
        scales = fp8_scales(x.abs().amax(1, keepdim=True))
    else:
        scales = x.new_full((len(x), 1), scale, dtype=torch.float32)
    return (x / scales).clamp_(-LARGEST_FP8, LARGEST_FP8).to(FP8), scales


def int8_scales(x: torch.Tensor, zero_point: int) -> torch.Tensor:
    above = x.amax(1, keepdim=True) / (255 - zero_point)
    below = x.amin(1, keepdim=True) / -min(zero_point, 127)
    return torch.maximum(above, below).clamp(min=LEAST_SCALE)


def rounded_rows(
    x: torch.Tensor, kind: str, scale: float | None = None, zero_point: int = MIDDLE
) -> torch.Tensor:
    """The values that a layer multiplies in the place of its input."""
    if kind == "fp8":
        codes, scales = fp8_rows(x, scale)
    else:
        scales = int8_scales(x, zero_point)
        codes = (x / scales).round()
    return (codes.float() * scales).to(x.dtype)


def _int8_weight(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Without VNNI, an x86 CPU adds each two neighbouring products in 16 bits, and saturates.

    That tripled a layer's error. No sum can overflow if two weights together stay within 128.
    """
    pairs = weight.float().unflatten(1, (-1, 2))
    peaks = torch.maximum(pairs.sum(2).abs(), pairs.abs().amax(2)).amax(1, keepdim=True)
    scales = (peaks / 127).clamp(min=LEAST_SCALE)
    return (weight / scales).round().to(torch.int8), scales


def encoded(matrix: np.ndarray, kind: str, device: torch.device) -> Codes:
    """`matrix` is [outputs, inputs]. The work is done on `device`."""
    whole, encode = view_of(matrix).to(device), fp8_rows if kind == "fp8" else _int8_weight
    parts = [encode(part.contiguous()) for part in whole.split(max(_CHUNK // whole.shape[1], 1))]
    values = torch.cat(
        [codes.view(torch.uint8 if kind == "fp8" else torch.int8) for codes, _ in parts]
    )
    scales = torch.cat([scales for _, scales in parts])[:, 0]
    return Codes(array_from_tensor(values), array_from_tensor(scales))


def depth_axis(matmul: Node) -> int:
    """The axis of its weight that a MatMul or Gemm sums over."""
    return int(bool(matmul.attrs.get("transB")))


class WeightStore:
    """Writes each weight's codes once, however many layers share them."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._codes: dict[int, list[Tensor]] = {}
        self._stand_ins: dict[tuple, Tensor] = {}

    def stand_in(self, matmul: Node, quantization: Quantization) -> Tensor:
        """What takes the place of the matmul's weight."""
        (codes, scale, layer, zero), weight, editor = quantization, matmul.inputs[1], self._editor
        if id(codes) not in self._codes:
            self._codes[id(codes)] = [editor.constant(part) for part in codes]
        if (key := (id(codes), weight.dtype, scale, zero)) not in self._stand_ins:
            self._stand_ins[key] = editor.variable(weight.dtype, weight.shape)
            attributes = {"depth_axis": depth_axis(matmul), "layer": layer, "zero_point": zero}
            attributes |= {} if scale is None else {"input_scale": scale}
            made = [self._stand_ins[key]]
            editor.node(_NODE, self._codes[id(codes)], made, RUNTIME_DOMAIN, **attributes)
        return self._stand_ins[key]


def decode_weights(graph: Graph) -> None:
    dense: dict[tuple, np.ndarray] = {}
    for node in graph.nodes:
        if (node.domain, node.op) != (RUNTIME_DOMAIN, _NODE):
            continue
        codes, weight = Codes(*(tensor.values for tensor in node.inputs)), node.outputs[0]
        node.outputs.clear()
        if (key := (node.inputs[0].name, weight.dtype)) not in dense:
            dense[key] = codes.decoded(weight.dtype)
        values = dense[key] if node.attrs["depth_axis"] else dense[key].T
        scale, layer, zero = map(node.attrs.get, ("input_scale", "layer", "zero_point"))
        quantization = Quantization(codes, scale, str(layer), zero or MIDDLE)
        redirect(weight, QuantizedConstant(weight.name, values, quantization))
    graph.nodes = [node for node in graph.nodes if node.outputs]
