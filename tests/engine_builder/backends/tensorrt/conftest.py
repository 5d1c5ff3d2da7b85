import os

import pytest


@pytest.fixture(scope="module", autouse=True)
def cache_folder(tmp_path_factory):
    """Keeps the tests out of the user's cache."""
    folder = tmp_path_factory.getbasetemp() / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "SERRATE_CACHE_DIR", str(folder))
        yield folder
