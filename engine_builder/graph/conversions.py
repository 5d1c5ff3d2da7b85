"""Element types across NumPy, ONNX and PyTorch."""

import warnings

import numpy as np
import onnx
import torch

from ..format.dtypes import BF16

_NAMES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint64 uint32 uint16 uint8 bool"
TORCH_FROM_NUMPY: dict[np.dtype, torch.dtype] = {
    np.dtype(name): getattr(torch, name) for name in _NAMES.split()
}
NUMPY_FROM_TORCH = {value: key for key, value in TORCH_FROM_NUMPY.items()}


def numpy_from_onnx(code: int) -> np.dtype:
    return onnx.helper.tensor_dtype_to_np_dtype(code)


def onnx_from_numpy(dtype: np.dtype) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def tensor_from_array(array: np.ndarray) -> torch.Tensor:
    """Shares memory where PyTorch can."""
    if not (array.flags.c_contiguous and array.flags.writeable and array.flags.aligned):
        array = array.copy()
    return tensor_on(array)


def tensor_on(array: np.ndarray) -> torch.Tensor:
    """`torch.from_numpy`, for every type that an engine holds."""
    if array.dtype == BF16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    # ONNX Runtime spells uint64 as `unsigned long long`, which PyTorch does not know.
    return torch.from_numpy(array.view(np.uint64) if array.dtype.char == "Q" else array)


def array_from_tensor(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor if tensor.is_cpu else tensor.cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(BF16)
    return tensor.numpy()


def view_of(array: np.ndarray) -> torch.Tensor:
    """A tensor on the array's own memory, even if that is transposed or read-only."""
    if not array.flags.aligned or any(stride < 0 for stride in array.strides):
        array = array.copy()
    with warnings.catch_warnings():
        # Its users only read it.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return tensor_on(array)


def contiguous(array: np.ndarray) -> np.ndarray:
    """`np.ascontiguousarray`, which is several times slower on a transposed weight."""
    if array.flags.c_contiguous or array.dtype not in TORCH_FROM_NUMPY:
        return np.asarray(array, order="C")
    return array_from_tensor(view_of(array).contiguous())


def converted(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """`astype` on all cores."""
    return array_from_tensor(tensor_from_array(contiguous(array)).to(TORCH_FROM_NUMPY[dtype]))
