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
from support.models.traits import LONGEST, Chain, Encoder, Recommender, exported

from serrate.engine_builder import build_engine, load_engine
from serrate.engine_builder.analysis.merging.proof import prove_merging
from serrate.engine_builder.batching.merge import Merger
from serrate.engine_builder.format.folder import GRAPH
from serrate.engine_builder.graph.files import read_graph

EXAMPLES = int(os.environ.get("SERRATE_TRAIT_EXAMPLES", 8))
SEED = int(os.environ.get("SERRATE_TRAIT_SEED", 0))
# Long sums in fp32, added in another order.
FP32_ERROR = 2e-4


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-3)


def assert_right(family, traits, folder, backend="onnxruntime", random=None):
    """Returns the engine's config."""
    random = random or np.random.default_rng(0)
    model, options, source = exported(family, traits, folder)
    with load_engine(build_engine(model, backend=backend, **options), "cpu") as engine:
        config = engine.config
        # What the proof alone allows, so that the check's trial cannot cover for it.
        proof = prove_merging(read_graph(engine.path / GRAPH), config)
        longest, short = (
            int(random.integers(LONGEST // 2, LONGEST + 1)),
            int(random.integers(1, 40)),
        )
        sizes = [(2, longest), (1, 21), (9, short), (1, int(random.integers(301, longest)))]
        requests = [family.request(random, *each) for each in sizes]
        for request in requests:
            assert error(engine.run(request)["y"], source(request)) <= FP32_ERROR
        if family is Encoder and proof.merging != "any_length":
            requests = [family.request(random, count, 320) for count in (2, 1, 9, 1)]
        if proof.merging != "never":
            merger = Merger(config, pad=proof.merging == "any_length")
            together = engine.run(merger.merge(requests))
            shares = merger.split(together, [*map(engine.validate, requests)])
            for share, request in zip(shares, requests, strict=True):
                assert error(share["y"], source(request)) <= FP32_ERROR
    assert config.check.batchable == (proof.merging != "never")
    assert config.check.batchable or any(n.startswith("merging: off") for n in config.notes)
    return config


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
