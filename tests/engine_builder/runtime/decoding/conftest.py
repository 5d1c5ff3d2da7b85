import pytest
from support.decoding import TinyModel


@pytest.fixture(scope="session")
def tiny():
    return {kind: TinyModel(kind) for kind in ("gpt2", "bart")}
