"""How far an engine may be from the reference: a small multiple of PyTorch's own error."""

import logging
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np
import torch

from ..backends import pytorch
from ..errors import SerrateError
from ..exact_arithmetic import exact_arithmetic
from ..format.cases import Case, error_of, output_scales
from ..format.config import OutputError
from ..format.dtypes import BF16, FLOATS, FP16, FP32, PRECISIONS, is_float
from ..graph.conversions import (
    TORCH_FROM_NUMPY,
    array_from_tensor,
    converted,
    numpy_from_onnx,
    onnx_from_numpy,
    tensor_from_array,
)
from ..graph.edit import copy_graph
from ..graph.kept_types import types_kept
from ..graph.walk import Graph, gs, is_constant, names, present, unique

MULTIPLE = 3
# Two roundings of the result. For fp32, what long sums in another order can differ by: that is
# 1.6e-5 in all-mpnet-base-v2.
FLOORS = {FP32: 5e-5, FP16: 2e-3, BF16: 1.6e-2}
# Past this the outputs mean little, however badly PyTorch does.
CEILING = 0.25
# PyTorch's error is taken with the `torch` backend's operators, so a wrong one must not excuse
# itself. Only a model that quantises turns fp32's roundings into more than this.
_FP32_CEILING = 1e-3
_QUANTISERS = ("QuantizeLinear", "DynamicQuantizeLinear", "Round")
# In fp16, an error this large comes from overflow, not rounding.
_OVERFLOWED = 0.05

logger = logging.getLogger("serrate")


def allowed_errors(
    source: Graph, cases: Sequence[Case], precision: str, device: torch.device
) -> dict[str, OutputError]:
    dtype = PRECISIONS[precision]
    own = basis = _own_errors(source, cases, dtype, device)
    if dtype == FP16 and max(own.values()) > _OVERFLOWED:
        wider = _own_errors(source, cases, BF16, device)
        basis = {name: min(own[name], wider[name]) for name in own}
    exact = dtype == FP32 and not any(node.op in _QUANTISERS for node in source.nodes)
    errors = {}
    for tensor in source.outputs:
        name = tensor.name
        floor, ceiling = FLOORS[dtype], _FP32_CEILING if exact else CEILING
        if not is_float(cases[0].expected[name].dtype):
            # Rounding can flip a near tie, so a narrow engine may differ in a few whole numbers.
            floor, ceiling = 0.0 if dtype == FP32 else 0.02, CEILING
        elif tensor.dtype in FLOORS:
            floor = max(floor, FLOORS[tensor.dtype])
        allowed = min(MULTIPLE * basis[name], ceiling) if math.isfinite(basis[name]) else 0.0
        shown = own[name] if math.isfinite(own[name]) else None
        errors[name] = OutputError(None, shown, max(floor, allowed))
    return errors


def _own_errors(
    source: Graph, cases: Sequence[Case], dtype: np.dtype, device: torch.device
) -> dict[str, float]:
    graph, scales = copy_graph(source), output_scales(cases)
    with types_kept(graph):
        _put_all_in(graph, dtype)
    worst = dict.fromkeys(scales, 0.0)
    try:
        with exact_arithmetic():
            program = pytorch.program_from_graph(graph, device, fuse=False)
            for case in cases:
                tensors = [
                    tensor_from_array(case.inputs[t.name]).to(device, TORCH_FROM_NUMPY[t.dtype])
                    for t in graph.inputs
                ]
                for name, found in zip(names(graph.outputs), program(*tensors), strict=True):
                    error = error_of(case, name, array_from_tensor(found), scales[name])
                    worst[name] = max(worst[name], error)
    except (SerrateError, RuntimeError, ValueError, IndexError) as error:
        # The engine is then held to the floor, which is the stricter test.
        logger.debug("PyTorch cannot run the source in %s: %s", dtype, error)
        return dict.fromkeys(scales, math.inf)
    return worst


def _put_all_in(graph: Graph, dtype: np.dtype) -> None:
    """Give every float that type, as `model.to(dtype)` would."""
    for node in graph.nodes:
        for key, value in node.attrs.items():
            if is_constant(value) and value.dtype in FLOATS:
                node.attrs[key] = gs.Constant(value.name, _saturated(value.values, dtype))
            elif key in ("to", "dtype") and not node.domain and numpy_from_onnx(value) in FLOATS:
                node.attrs[key] = onnx_from_numpy(dtype)
    used = present(tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs))
    for tensor in unique([*graph.inputs, *used]):
        if tensor.dtype is None or tensor.dtype not in FLOATS or tensor.dtype == dtype:
            continue
        if is_constant(tensor):
            tensor.values = _saturated(tensor.values, dtype)
        else:
            tensor.dtype = dtype


def _saturated(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A mask's lowest fp32 must become the lowest narrow number, not an infinity."""
    if values.size == 1 and np.isfinite(values).all():
        most = float(ml_dtypes.finfo(dtype).max)
        values = np.asarray(np.clip(values.astype(FP32), -most, most))
    return converted(values, dtype)
