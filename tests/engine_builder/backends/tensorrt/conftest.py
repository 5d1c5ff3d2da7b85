import os

import pytest
from support.plans import plugin_parser


@pytest.fixture(scope="module", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps the tests out of the user's cache."""
    folder = tmp_path_factory.getbasetemp() / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "SERRATE_CACHE_DIR", str(folder))
        yield folder


@pytest.fixture(scope="session")
def parser(tmp_path_factory):
    with plugin_parser(tmp_path_factory.mktemp("links")) as worker:
        yield worker
