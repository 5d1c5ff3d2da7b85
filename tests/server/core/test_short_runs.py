"""Cutting a request to keep runs short never refuses one that could run whole."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest
from support.models.jagged import two_sides_inputs

from serrate.engine_builder import load_engine
from serrate.engine_builder.batching.plan import Planner
from serrate.server.core.engines import Engines
from serrate.server.core.memory import MemoryBudget, Reservation
from serrate.server.core.settings import Settings


@pytest.mark.parametrize(
    ("independent", "lengths", "count"),
    [(True, [0, 30], 2), (False, [0, 30], 1), (False, [1, 30], 2)],
)
def test_a_part_has_no_rows_only_if_the_engine_takes_that(
    jagged_engine, independent, lengths, count
):
    with load_engine(jagged_engine) as engine:
        planner = Planner(replace(engine.config, rows_are_independent=independent))
    plan = planner.in_short_runs(planner.plan(two_sides_inputs(lengths, lengths)), lambda: 8)
    assert len(list(plan.pieces)) == count


@pytest.mark.parametrize(("copies", "runs"), [(3, 8), (2, 1)])
def test_a_request_runs_whole_if_there_is_no_memory_to_join_its_parts(dense_engine, copies, runs):
    x, budget = np.ones((8, 2048), np.float32), MemoryBudget(0)
    budget.total = copies * x.nbytes
    engines = Engines({"dense": dense_engine}, Settings("cpu", 2**20, 8, 60, None))
    service = engines._load("dense")
    service._run_tokens = lambda: 512
    result = asyncio.run(service.infer({"x": x}, Reservation(budget)))
    service.host.close_now()
    np.testing.assert_array_equal(result.outputs["y"], 2 * x)
    assert engines.statistics["dense"].for_triton()["execution_count"] == runs
