"""Each text model beside its strongest peer, for the README's table and chart."""

from collections.abc import Iterator
from typing import NamedTuple

from ..harness.job import Row
from ..harness.results import Results
from .cells import Lines, Parts, error_of, fastest, field, number, quotient, workloads_in

TORCH_ENGINE = "serrate torch bf16"
_PEERS = {
    "packed baseline": "Packed baseline",
    "torch.compile": "`torch.compile`",
    "stock tensorrt": "TensorRT-RTX",
}
# Each model's name in the docs, and the parts that hold its results.
_MODELS = {
    "t5-base": ("Flan-T5-base", ("tensorrt",)),
    "bert-base": ("BERT-base", ("bert",)),
    "modernbert-base": ("ModernBERT-base", ("embedders",)),
    "qwen3-0.6b": ("Qwen3-0.6B", ("embedders",)),
    "deberta-base": ("DeBERTa-v3-base", ("embedders",)),
}
HEADLINE = ("t5-base", "bert-base", "modernbert-base", "qwen3-0.6b")


class Contest(NamedTuple):
    model: str
    workload: str
    ours: Row
    peer: Row

    @property
    def peer_name(self) -> str:
        return _PEERS[self.peer["contender"]]

    @property
    def speed_up(self) -> str:
        return quotient(self.peer["median_us"], self.ours["median_us"])


def contests(parts: Parts, model: str) -> Iterator[Contest]:
    name, held_in = _MODELS[model]
    rows = [row for part in held_in if part in parts for row in parts[part].where(model=model)]
    results = Results({}, rows)
    for workload in workloads_in(results.where(contender=TORCH_ENGINE)):
        ours = fastest(results, workload, TORCH_ENGINE)
        peers = [row for peer in _PEERS if (row := fastest(results, workload, peer))]
        if ours and peers:
            yield Contest(name, workload, ours, min(peers, key=lambda row: row["median_us"]))


def _headline(parts: Parts) -> Lines:
    yield ["Size", "Strongest peer", "1 x 128", "32 x 512", "64 x 512 skewed", "Long"]
    for model in HEADLINE:
        if found := list(contests(parts, model)):
            peers = " or ".join(dict.fromkeys(contest.peer_name for contest in found))
            cells = [contest.speed_up for contest in found]
            yield [found[0].model, peers, *cells, *[number(None)] * (4 - len(cells))]


def _embedders(parts: Parts) -> Lines:
    yield [
        *("Size", "Batch x length", "Peer", "Its time", "Serrate", "Speed-up"),
        *("Error", "Peer's error"),
    ]
    for model in list(_MODELS)[1:]:
        for contest in contests(parts, model):
            rows = contest.peer, contest.ours
            yield [
                *(contest.model, contest.workload, contest.peer_name),
                *(field(row, "median_us") for row in rows),
                contest.speed_up,
                *map(error_of, reversed(rows)),
            ]


CONTEST_TABLES = {"headline": _headline, "embedders": _embedders}
