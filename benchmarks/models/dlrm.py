"""A DLRM on a KeyedJaggedTensor's flat tensors: its engine, against the model under torch.compile.

It is in plain PyTorch, so that a machine needs neither torchrec nor FBGEMM. Like torchrec's, it
splits the values by feature and pools each with an `nn.EmbeddingBag`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import nn

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Row
from ..harness.measure import agreement, graphed, relative_error, timed

Tensors = Sequence[torch.Tensor]
_DENSE = 13
ENGINE, COMPILED = "serrate torch bf16", "torch.compile"
COMPILED_APART = "torch.compile, split beforehand, CUDA graph"


@dataclass(frozen=True)
class Clicks:
    """Each of `users` has up to `longest` ids in each of `features` tables of `rows` rows."""

    users: int
    features: int
    rows: int
    width: int
    longest: int

    @property
    def name(self) -> str:
        return f"{self.users} users x {self.features} features"

    def model(self) -> "DLRM":
        torch.manual_seed(0)
        return DLRM(self).eval().requires_grad_(False)

    def batch(self, device: str, users: int | None = None) -> dict[str, torch.Tensor]:
        users, seeded = users or self.users, torch.Generator().manual_seed(0)
        lengths = torch.randint(self.longest + 1, (self.features * users,), generator=seeded)
        values = torch.randint(self.rows, (int(lengths.sum()),), generator=seeded)
        dense = torch.randn(users, _DENSE, generator=seeded)
        batch = {"dense": dense, "values": values, "lengths": lengths}
        return {name: tensor.to(device) for name, tensor in batch.items()}


def _layers(*widths: int) -> list[nn.Module]:
    return [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]


class DLRM(nn.Module):
    pairs: torch.Tensor

    def __init__(self, work: Clicks) -> None:
        super().__init__()
        tables = (torch.randn(work.rows, work.width) / work.width for _ in range(work.features))
        bag = partial(nn.EmbeddingBag.from_pretrained, mode="sum", include_last_offset=True)
        self.bags = nn.ModuleList(map(bag, tables))
        self.register_buffer("pairs", torch.triu_indices(work.features + 1, work.features + 1, 1))
        self.bottom = nn.Sequential(*_layers(_DENSE, 512, 256, work.width))
        joined = work.width + self.pairs.shape[1]
        self.top = nn.Sequential(*_layers(joined, 1024, 1024, 512, 256), nn.Linear(256, 1))

    def by_feature(self, values: torch.Tensor, lengths: torch.Tensor) -> tuple[Tensors, Tensors]:
        lengths = lengths.view(len(self.bags), -1)
        offsets = torch.cat([lengths.new_zeros(len(self.bags), 1), lengths.cumsum(1)], 1)
        return values.split(lengths.sum(1).tolist()), offsets.unbind()

    def logits(self, dense: torch.Tensor, ids: Tensors, offsets: Tensors) -> torch.Tensor:
        dense = self.bottom(dense)
        pooled = [bag(ids[n], offsets[n]) for n, bag in enumerate(self.bags)]
        sparse = torch.cat(pooled, 1).view(-1, len(pooled), dense.shape[1])
        vectors = torch.cat([dense[:, None], sparse], 1)
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], 1))

    def forward(
        self, dense: torch.Tensor, values: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        return self.logits(dense, *self.by_feature(values, lengths))


def dlrm_reference(bench: Bench, work: Clicks) -> None:
    """The logits in fp32, and the model's own error in bf16."""
    model, (dense, *sparse) = work.model().to(bench.device), work.batch(bench.device).values()
    exact = model(dense, *sparse)
    own = model.bfloat16()(dense.bfloat16(), *sparse)
    torch.save((exact.cpu(), relative_error(own, exact)), bench.folder / "dlrm.pt")


def _checked(bench: Bench, work: Clicks, logits: torch.Tensor) -> Row:
    bench.need("dlrm reference")
    return {"workload": work.name} | agreement(logits, *torch.load(bench.folder / "dlrm.pt"))


def dlrm_compiled(bench: Bench, work: Clicks) -> None:
    """The split waits for the host, so the second contender is given it done, and a CUDA graph."""
    model = work.model().to(bench.device, torch.bfloat16)
    dense, *sparse = work.batch(bench.device).values()
    dense = dense.bfloat16()
    logits = torch.compile(model.logits, dynamic=False, options={"compile_threads": 1})
    with torch.no_grad():
        calls = {
            COMPILED: lambda: logits(dense, *model.by_feature(*sparse)),
            COMPILED_APART: graphed(
                partial(logits, dense, *model.by_feature(*sparse)), bench.device
            ),
        }
        for contender, call in calls.items():
            row = _checked(bench, work, call())
            with bench.alone():
                bench.record(**row, contender=contender, **timed(call, bench.device))


def dlrm_build(bench: Bench, work: Clicks) -> None:
    example, path = tuple(work.batch("cpu", users=5).values()), bench.folder / "dlrm.onnx"
    axes = [{0: "users"}, {0: "ids"}, {0: "bags"}]
    torch.onnx.export(
        work.model(), example, path, dynamic_shapes=axes, output_names=["logits"], verbose=False
    )
    ids = work.users * work.features * work.longest
    limits = {"max_batch_size": work.users, "max_num_tokens": ids}
    engine_builder.build_engine(path, backend="torch", precision="bf16", **limits)


def dlrm_engine(bench: Bench, work: Clicks) -> None:
    bench.need("dlrm build")
    engine = engine_builder.load_engine(bench.folder / "dlrm.engine", bench.device)
    call = partial(engine.run, work.batch(bench.device))
    # A bucket gets its CUDA graph when it recurs.
    logits = [call()["logits"] for _ in range(3)][-1]
    row = _checked(bench, work, logits) | {"graphs": engine.graph_count}
    with bench.alone():
        bench.record(**row, contender=ENGINE, **timed(call, bench.device))
