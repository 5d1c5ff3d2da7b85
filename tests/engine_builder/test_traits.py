"""Models composed of traits, alone and merged, against their sources far past the check's sizes.

SERRATE_TRAIT_EXAMPLES and SERRATE_TRAIT_SEED make a longer run, on other models.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from support.models.traits import Chain, Encoder, Recommender, assert_right

EXAMPLES = int(os.environ.get("SERRATE_TRAIT_EXAMPLES", 8))
SEED = int(os.environ.get("SERRATE_TRAIT_SEED", 0))


def choices(table):
    """Half are the plain one, so that the other traits' effects are not all declined."""
    return st.just(next(iter(table))) | st.sampled_from(list(table))


@pytest.mark.parametrize("family", [Encoder, Recommender, Chain])
@seed(SEED)
@settings(
    max_examples=EXAMPLES,
    database=None,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_a_composed_model_is_right_alone_and_merged(family, data):
    traits = data.draw(st.tuples(*map(choices, family.tables)))
    backend = data.draw(st.sampled_from(["onnxruntime", "torch"]))
    random = np.random.default_rng(data.draw(st.integers(0, 2**16)))
    with tempfile.TemporaryDirectory() as folder:
        assert_right(family, traits, Path(folder), backend, random)
