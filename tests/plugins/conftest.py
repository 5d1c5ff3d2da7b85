import pytest
import torch
from support.kernels import op_worker
from support.oracles.attention import moved

from serrate.plugins import OPS


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


class Runner:
    """Calls an op of one output on CPU tensors, at `place`, and returns a CPU tensor."""

    def __init__(self, request):
        self.place = request.param
        # The interpreter's bf16 matmul is wrong, and fp32 takes the same branches as bf16.
        self.half = torch.float16 if self.place == "interpreter" else torch.bfloat16
        if self.place == "interpreter":
            self.worker = request.getfixturevalue("interpreter")

    def __call__(self, name, *arguments, **keywords):
        op = OPS[name]
        arguments = op.with_defaults(arguments)
        for key, value in keywords.items():
            arguments[op.positions[key]] = value
        if self.place == "interpreter":
            return self.worker.call(op_worker.launch, name, arguments)[0]
        arguments = moved(arguments, self.place)
        result = getattr(torch.ops.tensorrt_llm, name)(*arguments)
        return (arguments[op.positions[op.mutates]] if op.mutates else result).cpu()

    def all(self, name, *arguments):
        """Every output, of an op of any number. No argument changes."""
        if self.place == "interpreter":
            return self.worker.call(op_worker.launch, name, arguments)
        arguments = [*moved(arguments, self.place)]
        if OPS[name].mutates:
            arguments[0] = arguments[0].clone()
        results = getattr(torch.ops.tensorrt_llm, name)(*arguments)
        results = arguments[0] if results is None else results
        return [x.cpu() for x in (results if isinstance(results, tuple) else [results])]


KERNELS = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *KERNELS])
def run(request):
    """The CPU path, and the kernel in the interpreter and on a GPU."""
    return Runner(request)


@pytest.fixture(params=KERNELS)
def run_kernel(request):
    return Runner(request)


@pytest.fixture
def call(run):
    return run.all
