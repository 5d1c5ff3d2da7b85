from functools import cache

import pytest
from support.generation import built

from serrate.engine_builder import load_engine


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The engine of a tiny model, built once for each set of options."""

    @cache
    def build(kind, **options):
        return built(kind, tmp_path_factory.mktemp("generation"), **options)

    return build


@pytest.fixture(params=["flan", "qwen3"])
def kind(request):
    """One model with an encoder and one without."""
    return request.param


@pytest.fixture
def engine(folder_of, kind):
    with load_engine(folder_of(kind), "cpu") as engine:
        yield engine
        engine.generator.close()
        assert engine.generator.usage()[:3] == (0, 0, 0)
