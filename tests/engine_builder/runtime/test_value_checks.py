"""A GPU screens many ids itself. It must doubt whatever the host's check would refuse."""

import numpy as np
import pytest
import torch

from serrate.engine_builder import InputError
from serrate.engine_builder.batching.validate import ValueCheck
from serrate.engine_builder.format.config import ValueRule
from serrate.engine_builder.runtime import value_checks
from serrate.engine_builder.runtime.value_checks import ValueChecks, may_miss_tables

LENGTHS = torch.tensor([2, 1, 0, 0, 1, 3])
OFFSETS = torch.tensor([0, 2, 3, 3, 3, 4, 7], dtype=torch.int32)


@pytest.mark.parametrize("divider", [LENGTHS, OFFSETS], ids=["lengths", "offsets"])
@pytest.mark.parametrize("rows", [[5, 2, 9], [9, 2, 5], [4, 4, 4]], ids=str)
def test_each_id_is_held_to_its_own_features_table(rows, divider):
    last = torch.tensor(np.repeat(rows, [3, 0, 4])) - 1
    assert not may_miss_tables(rows, last, divider)
    for place, step in enumerate(torch.eye(len(last), dtype=torch.int64)):
        assert may_miss_tables(rows, last + step, divider)
        assert may_miss_tables(rows, last - step * (last[place] + 1), divider)


@pytest.mark.gpu
def test_doubted_ids_get_the_hosts_verdict():
    def judge(ids, negative):
        rule = ValueRule(tensor="ids", kind="index", sizes=["10"], negative=negative)
        checks = ValueChecks([ValueCheck(rule, [])], {}, {})
        checks.start({"ids": ids}, lasting=True)
        copied = sum(array.size for array in checks.on_host().values())
        checks.finish()
        return copied

    ids = torch.full((value_checks._MANY_IDS,), 9, device="cuda")
    assert judge(ids, negative=False) == 1
    ids[7] = -1
    assert judge(ids, negative=True) == 1
    with pytest.raises(InputError, match=r"found -1 at \[7\] in 'ids'"):
        judge(ids, negative=False)
