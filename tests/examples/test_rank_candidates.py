import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "rank_candidates.py"


def test_the_example_ranks_as_plain_python_does():
    example = runpy.run_path(str(EXAMPLE))
    torch.manual_seed(1)
    model, users = example["Ranker"](), torch.randn(4, example["WIDTH"])
    ids = torch.randint(-1, 9, (4, 12))
    ids[0, 2:] = -1
    for user, row, top in zip(users, ids.tolist(), model(users, ids).tolist(), strict=True):
        votes = Counter(item for item in row if item >= 0)
        scores = {item: (model.items.weight[item] @ user).item() + n for item, n in votes.items()}
        assert top == [*sorted(scores, key=scores.get, reverse=True), *[-1] * 5][:5]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:# The axis name")
def test_the_example_builds_and_runs_its_engine(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[1].endswith("-1, -1]")
