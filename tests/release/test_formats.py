"""Engines that earlier releases wrote, of one tiny T5. Never build these again."""

from pathlib import Path

import numpy as np
import pytest
from support.graphs.small import unmasked_error

from serrate.engine_builder import InputError, load_engine

FORMATS = Path(__file__).parent / "formats"
RELEASED = [1]


@pytest.mark.parametrize("version", RELEASED)
def test_an_engine_of_each_format_gives_hugging_faces_answer(version):
    batch = dict(np.load(FORMATS / "answer.npz"))
    expected = batch.pop("expected")
    with load_engine(FORMATS / str(version)) as engine:
        assert engine.config.plugins == {"jagged_attention": 1} and engine.config.check.batchable
        assert unmasked_error(engine.run(batch)["last_hidden_state"], expected, batch) < 1e-5
        with pytest.raises(InputError, match="from 0 to 95"):
            engine.run(batch | {"input_ids": batch["input_ids"] + 96})
