"""`--max-seq-len` limits each sequence of a jagged model only where the model itself ends."""

import numpy as np
import pytest
import torch
from support.models.jagged import TABLE, export, ops

from serrate.engine_builder import InputError, build_engine, load_engine

IDS = np.arange(20)


def last_item(ids, lengths):
    padded = ops.jagged_to_padded_dense(TABLE[ids], ops.lengths_to_offsets(lengths), 6)
    last = (lengths - 1).clamp(min=0)[:, None, None].expand(-1, 1, TABLE.shape[1])
    return padded.gather(1, last)[:, 0]


def total(ids, lengths):
    return ops.jagged_embedding_bag(TABLE, ids, ops.lengths_to_offsets(lengths))


def engine_of(function, folder, max_seq_len):
    inputs = {"ids": IDS[:5], "lengths": np.array([2, 3])}
    source = export(folder, function, inputs, ["rows", "users"])
    return load_engine(build_engine(source, max_seq_len=max_seq_len, max_batch_size=4))


@pytest.mark.parametrize("asked", [6, 4])
def test_the_limit_is_the_models_own(tmp_path, asked):
    engine = engine_of(last_item, tmp_path, asked)
    notes = engine.config.notes
    assert "jagged: lengths holds the lengths of ids, with at most 6 rows in a sequence" in notes
    assert not any(note.startswith("limits:") for note in notes)
    assert {"rows": 4 * asked} in [{"rows": sizes["rows"]} for sizes in engine.config.check.largest]
    found = engine.run({"ids": IDS[:13], "lengths": np.array([6, 1, 6])})["y"]
    np.testing.assert_array_equal(found, TABLE[[5, 6, 12]])
    with pytest.raises(InputError, match=r"sequence 1 of 'lengths' has 7 rows but .* at most 6"):
        engine.run({"ids": IDS[:8], "lengths": np.array([1, 7])})


def test_in_another_model_one_sequence_may_have_all_the_rows(tmp_path):
    found = engine_of(total, tmp_path, 5).run({"ids": IDS, "lengths": np.array([20])})["y"]
    torch.testing.assert_close(torch.as_tensor(found)[0], TABLE.sum(0))
