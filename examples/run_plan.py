"""Runs a plan that `build-engine --plan` wrote, with TensorRT, NumPy and raw CUDA memory.

    build-engine model.onnx --plan model.plan --no-fusion
    python examples/run_plan.py model.plan inputs.npz outputs.npz

It imports Serrate only with `--plugins`, which a plan with fused attention or other ops needs.
"""

import argparse
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

try:
    import tensorrt as trt
except ModuleNotFoundError:
    import tensorrt_rtx as trt

Arrays = Mapping[str, np.ndarray]
# TensorRT keeps the first logger that it is given.
LOGGER = trt.Logger(trt.Logger.ERROR)


def checked(result: tuple[Any, ...]) -> Any:
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"CUDA answered {result[0].name}")
    return result[-1]


@contextmanager
def new_stream() -> Iterator[int]:
    # The plugins launch through PyTorch, so share its context: the device's primary one.
    checked(driver.cuInit(0))
    device = checked(driver.cuDeviceGet(0))
    checked(driver.cuCtxSetCurrent(checked(driver.cuDevicePrimaryCtxRetain(device))))
    stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        yield int(stream)
    finally:
        checked(driver.cuStreamDestroy(stream))


@contextmanager
def on_device(array: np.ndarray, stream: int) -> Iterator[int]:
    """The address of a copy of `array` on the GPU, which is copied back on leaving."""
    address = checked(driver.cuMemAlloc(max(array.nbytes, 1)))
    try:
        checked(driver.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, stream))
        yield int(address)
        checked(driver.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, stream))
        checked(driver.cuStreamSynchronize(stream))
    finally:
        checked(driver.cuMemFree(address))


def profile_for(engine: Any, inputs: Arrays) -> int:
    """Each profile takes other batch sizes and lengths. The build's report lists them."""
    for profile in range(engine.num_optimization_profiles):
        ends = {name: engine.get_tensor_profile_shape(name, profile) for name in inputs}
        if all(
            least <= size <= most
            for name, (smallest, _, largest) in ends.items()
            for least, size, most in zip(smallest, inputs[name].shape, largest, strict=True)
        ):
            return profile
    raise ValueError(f"no profile takes { ({name: a.shape for name, a in inputs.items()}) }")


def run_plan(plan: bytes, given: Arrays, stream: int) -> dict[str, np.ndarray]:
    runtime = trt.Runtime(LOGGER)
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        raise RuntimeError("TensorRT could not load the plan; if it holds plugins, add --plugins")
    types = {name: trt.nptype(engine.get_tensor_dtype(name)) for name in engine}
    wanted = [name for name in engine if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
    inputs = {name: np.array(given[name], types[name], order="C") for name in wanted}
    # By default a context takes the memory of its largest profile's largest shapes.
    context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    context.set_optimization_profile_async(profile_for(engine, inputs), stream)
    for name, array in inputs.items():
        context.set_input_shape(name, array.shape)
    outputs = {
        name: np.zeros(tuple(context.get_tensor_shape(name)), types[name])
        for name in engine
        if name not in inputs
    }
    needed = max(context.update_device_memory_size_for_shapes(), 1)
    with ExitStack() as stack:
        memory = checked(driver.cuMemAlloc(needed))
        stack.callback(driver.cuMemFree, memory)
        context.set_device_memory(int(memory), needed)
        for name, array in (inputs | outputs).items():
            context.set_tensor_address(name, stack.enter_context(on_device(array, stream)))
        if not context.execute_async_v3(stream):
            raise RuntimeError("TensorRT could not run the plan")
    return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a TensorRT plan once.")
    parser.add_argument("plan", type=Path)
    parser.add_argument("inputs", help="an .npz file with an array for each input")
    parser.add_argument("outputs", help="the .npz file to write")
    parser.add_argument("--plugins", action="store_true", help="register Serrate's plugins first")
    options = parser.parse_args()
    if options.plugins:
        from serrate.plugins import register_plugins

        register_plugins(trt)
    with new_stream() as stream, np.load(options.inputs) as inputs:
        np.savez(options.outputs, **run_plan(options.plan.read_bytes(), inputs, stream))


if __name__ == "__main__":
    main()
