from contextlib import closing

import pytest

from serrate.server.core.errors import OverloadedError, TooLargeError
from serrate.server.core.memory import MemoryBudget, Reservation


def test_large_requests_share_one_budget():
    budget = MemoryBudget(2**26)
    with closing(Reservation(budget)) as first, closing(Reservation(budget)) as second:
        first.resize(2**30)
        second.resize(2**16)
        with pytest.raises(OverloadedError, match=str(2**30)):
            second.add(1)
        with pytest.raises(TooLargeError, match="fewer sequences"):
            second.check_reply(2**28 + 1)
    assert budget.taken == 0
