import pytest
from support.kernels import op_worker
from support.oracles.jagged import caller_on

_KERNELS = ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


def _caller(request):
    """call(name, *arguments) takes CPU tensors and gives a list of CPU tensors."""
    if request.param == "interpreter":
        worker = request.getfixturevalue("interpreter")
        return lambda name, *arguments: worker.call(op_worker.launch, name, arguments)
    return caller_on(request.param)


@pytest.fixture(params=["cpu", *_KERNELS])
def anywhere(request):
    """The CPU path, and the kernels in the interpreter and on a GPU."""
    return _caller(request)


@pytest.fixture(params=_KERNELS)
def kernels(request):
    return _caller(request)
