"""Every use of a private part of torch or Triton, so that an upgrade has one file to mend.

What an installation may lack (Triton, TorchScript, cuSPARSELt, oneDNN) is looked up only when it
is called. The rest are aliases, which add nothing to a call's time.
"""
# pyright: reportPrivateImportUsage=false, reportAttributeAccessIssue=false

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, update_wrapper
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

parse_schema = torch._C.parse_schema
any_requires_grad = torch._C._any_requires_grad
below_autograd = torch._C._AutoDispatchBelowAutograd
is_autocast_enabled = torch._C._is_any_autocast_enabled
disable_autocast = torch._C._DisableAutocast
storage_at = torch._C._construct_storage_from_data_pointer
# This asserts a condition on a size that depends on data, so that torch.compile may rely on it.
check_size = torch._check
# A torch without TorchScript never traces, and `bool()` is False.
is_tracing = getattr(torch._C, "_is_tracing", bool)


def wrap_op_call(op: Any, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Send Python's calls of one of our ops, or of an overload of it, through `wrap(call)`."""
    call = op._op
    op._op = update_wrapper(wrap(call), call)
    # TorchScript knows an op by the identity of this function.
    builtins = getattr(torch.jit, "_builtins", None)
    if builtins is not None and (name := builtins._find_builtin(call)):
        builtins._register_builtin(op._op, name)


def schema_of(name: str) -> Any:
    """Of the default overload of "namespace::op"."""
    return torch._C._get_schema(name, "")


def recording_mode() -> type:
    """The dispatch mode that records the graph of an export, or of torch.compile."""
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

    return ProxyTorchDispatchMode


def gpu_sleep(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def fp8_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    scales: tuple[torch.Tensor, torch.Tensor],
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`weight` is column-major. The scales are [rows, 1] and [1, columns]."""
    return torch._scaled_mm(x, weight, *scales, bias, out_dtype=dtype, use_fast_accum=True)  # pyright: ignore


def cusparselt_compress(weight: Tensor) -> Tensor:
    return torch._cslt_compress(weight)


def cusparselt_search(compressed: Tensor, dense: Tensor, bias: Tensor | None) -> int:
    """The number of the fastest algorithm for `cusparselt_matmul` on these operands."""
    return torch._C._cusparselt.mm_search(compressed, dense, bias, None, None, False)[0]


def cusparselt_matmul(compressed: Tensor, dense: Tensor, bias: Any, algorithm: int) -> Tensor:
    return torch._cslt_sparse_mm(compressed, dense, bias, None, None, False, algorithm)


_onednn: Any = torch.ops.mkldnn


def onednn_has_bf16() -> bool:
    return _onednn._is_mkldnn_bf16_supported()


def onednn_pack(weight: Tensor, typical_rows: int) -> Tensor:
    return _onednn._reorder_linear_weight(weight, typical_rows)


def onednn_linear(x: Tensor, packed: Tensor, bias: Any, activation: str, variant: str) -> Tensor:
    return _onednn._linear_pointwise(x, packed, bias, activation, [], variant)


def onednn_linear_binary(x: Tensor, other: Tensor, packed: Tensor, bias: Any, op: str) -> Tensor:
    """The linear layer's result, combined with `other` by "add" or "mul"."""
    return _onednn._linear_pointwise.binary(x, other, packed, bias, op)


def script_has_forward(module: Any) -> bool:
    return module._c._has_method("forward")


def script_inline_calls(graph: Any) -> None:
    torch._C._jit_pass_inline(graph)


def script_type(name: str) -> Any:
    """A class of TorchScript's types: "Tensor", "Optional" or "Tuple"."""
    return getattr(torch._C, f"{name}Type")


def script_is_none(value: Any) -> bool:
    return torch.onnx.symbolic_helper._is_none(value)


def script_list_items(value: Any) -> list[Any]:
    return torch.onnx.symbolic_helper._unpack_list(value)


def script_constant(value: Any, kind: str, name: str) -> Any:
    """`kind` is "i" or "s", the first letter of the constant's Python type."""
    return torch.onnx.symbolic_helper._get_const(value, kind, name)


def script_attributes(node: Any) -> dict[str, Any]:
    return {name: getattr(node, node.kindOf(name))(name) for name in node.attributeNames()}


def script_weights() -> dict[str, Tensor]:
    """The parameters and buffers of the model that the `dynamo=False` exporter is converting."""
    # It gives a symbolic an empty `params_dict`, and keeps the full one in this caller.
    for frame, _ in walk_stack(None):
        if frame.f_code.co_name == "_optimize_graph":
            return frame.f_locals.get("params_dict", {})
    return {}


def traced_graph() -> Any:
    return torch._C._get_tracing_state().graph()


def traced_value(tensor: Tensor) -> Any:
    """The tensor's value in the graph that is being traced."""
    return torch._C._get_value_trace(tensor)


@contextmanager
def script_export_log(enabled: bool) -> Iterator[None]:
    """Whether the `dynamo=False` exporter prints its whole graph when it fails."""
    # It turns its own switch on whatever it is asked, and prints from C++.
    log = torch._C._jit_onnx_log
    torch._C._jit_onnx_log = log if enabled else lambda *parts: None
    try:
        yield
    finally:
        torch._C._jit_onnx_log = log


# `launch_kernel` copies how these releases specialise a kernel. Add one once the tests pass on it.
TESTED_TRITON = ("3.6", "3.7")
# Give this to every launch: `kernel[grid](..., **FP_FUSION)`. It lets Triton fuse a multiplication
# and an addition, which was the default before Triton 3.10.
FP_FUSION: dict[str, Any] = {"enable_fp_fusion": True}

_compiled: dict[Hashable, Any] = {}


def triton_interprets() -> bool:
    """Whether Triton runs kernels in its interpreter, on the CPU."""
    import triton

    return triton.knobs.runtime.interpret


def triton_architecture() -> int:
    """The current GPU's compute capability, such as 90. The interpreter counts as Hopper."""
    import triton

    return 90 if triton_interprets() else triton.runtime.driver.active.get_current_target().arch


class _NeverRaised(Exception):
    pass


def out_of_resources() -> type[Exception]:
    """For an `except` clause: Triton's `OutOfResources`, which is no `RuntimeError`."""
    return getattr(sys.modules.get("triton"), "OutOfResources", _NeverRaised)


def kernel_too_large(error: Any) -> RuntimeError:
    """Triton's own message advises a change to the kernel, which a user cannot make."""
    return RuntimeError(
        f"a kernel needs {error.required} of {error.name} but this GPU has {error.limit}; use "
        "fp16 or bf16, --no-fusion for attention, or another GPU"
    )


@cache
def _triton_is_tested() -> bool:
    import triton

    return ".".join(triton.__version__.split(".")[:2]) in TESTED_TRITON


def launch_kernel(
    kernel: Any,
    grid: tuple[int, int, int],
    tensors: Sequence[Tensor | None],
    numbers: Sequence[float],
    constants: Sequence[Hashable],
    **options: Hashable,
) -> None:
    """`kernel[grid](*tensors, *numbers, *constants, **options)`, with less work on the host.

    A kernel that takes 100 us on the GPU is only that fast if the host can launch it in less. So
    this keeps each compiled kernel and calls it directly, except on an untested Triton release.
    The first tensor must be on the current device, and each number always of one Python type.
    """
    pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    # The key holds everything that Triton specialises a kernel on.
    key = (
        kernel.fn,
        tensors[0] is not None and tensors[0].get_device(),
        *[None if tensor is None else tensor.dtype for tensor in tensors],
        *[not pointer or pointer % 16 == 0 for pointer in pointers],
        *[number == 1 or (number % 16 == 0, -(2**31) <= number < 2**31) for number in numbers],
        *constants,
        *options.items(),
    )
    compiled = _compiled.get(key)
    if compiled is not None:
        compiled[grid](*pointers, *numbers, *constants)
        return
    # The interpreter returns None, and so comes here every time.
    compiled = kernel[grid](*tensors, *numbers, *constants, **FP_FUSION | options)
    if _triton_is_tested():
        _compiled[key] = compiled
