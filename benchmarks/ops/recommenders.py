"""Table-batched bags, HSTU's relative bias and new rows, and the ops around them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch.nn.functional import embedding_bag

from ..harness.job import Bench, Job, Row
from ..harness.measure import agreement, graphed, relative_error
from .calls import Call, Contender, copy_call, plugin_ops, time_call_and_replay
from .jagged import drawn_offsets
from .jagged_matmuls import HEAD_SIZE, HEADS, TARGETS, Histories
from .meta_hstu import meta_hstu

ROW_TYPES = ("fp16", "int8", "int4")
ROW_OPS = (
    "add_timestamp_positional_embeddings",
    "jagged_broadcast",
    "jagged_sum",
    "jagged_softmax",
)
_WIDTHS = (32, 64, 128, 256)


@dataclass(frozen=True)
class Features:
    """`users` bags in each table, of 1 to `longest` uniformly drawn ids."""

    users: int
    longest: int
    tables: int = 26
    entries: int = 200_000

    @property
    def name(self) -> str:
        return f"{self.tables} tables, {self.users} users, uniform {self.longest}"


def _contender(bench: Bench, row: Row, call: Call, exact: torch.Tensor, own: float) -> Contender:
    replay = graphed(call, bench.device)
    return row | agreement(replay(), exact, own), call, replay


def _copy(bench: Bench, row: Row) -> Contender:
    call = copy_call(row["bytes"], bench.device)
    return row | {"contender": "copy"}, call, graphed(call, bench.device)


def table_batched(bench: Bench, work: Features, rows: str) -> None:
    torch.manual_seed(0)
    device, bits = bench.device, 4 if rows == "int4" else 8
    offsets = drawn_offsets(work.tables * work.users, work.longest, False, 0, device)
    ids = torch.randint(work.entries, (int(offsets[-1]),), device=device)
    parts = ids.split(offsets[:: work.users].diff().tolist())
    starts = [own - own[0] for own in offsets[:-1].split(work.users)]
    tables, layout = [], import_module("serrate.plugins.jagged.quantized_rows")
    for feature in range(work.tables):
        # Values do not change the time, and quantizing whole tables would take most of the job's.
        some = torch.randn(1009, _WIDTHS[feature % len(_WIDTHS)], device=device)
        some = some.half() if rows == "fp16" else layout.quantize_table(some, bits)
        tables.append(some[torch.randint(len(some), (work.entries,), device=device)])

    def pytorch(values: list[torch.Tensor]) -> torch.Tensor:
        bags = zip(parts, values, starts, strict=True)
        return torch.cat([embedding_bag(*bag, mode="sum") for bag in bags], 1)

    exact = pytorch(
        [t.float() if rows == "fp16" else layout.dequantize_rows(t, bits) for t in tables]
    )
    own = relative_error(pytorch(tables) if rows == "fp16" else exact.half(), exact)
    read = sum(len(part) * table[0].nbytes for part, table in zip(parts, tables, strict=True))
    moved = read + ids.nbytes + offsets.nbytes + 2 * exact.numel()
    op, row = plugin_ops().table_batched_embedding_bag, {"workload": work.name, "bytes": moved}
    ours = partial(op, tables, ids, offsets, bits=bits, dtype=torch.float16)
    calls = {rows: ours} | ({"embedding_bag": partial(pytorch, tables)} if rows == "fp16" else {})
    contenders = [
        _contender(bench, row | {"contender": name}, call, exact, own)
        for name, call in calls.items()
    ]
    time_call_and_replay(bench, [*contenders, _copy(bench, row)])


def _against_references(
    bench: Bench, workload: str, calls: Mapping[str, tuple[str, list]]
) -> list[Contender]:
    """Each call is an op's name and arguments, and is checked against the op's PyTorch form."""
    contenders, declared = [], import_module("serrate.plugins").OPS
    for contender, (name, given) in calls.items():
        arguments = declared[name].with_defaults(given)
        wide = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments]
        (exact,) = declared[name].reference(*wide)
        own = relative_error(exact.bfloat16(), exact)
        moved = sum(x.nbytes for x in given if torch.is_tensor(x)) + 2 * exact.numel()
        row = {"workload": workload, "contender": contender, "bytes": moved}
        call = partial(getattr(plugin_ops(), name), *given)
        contenders.append(_contender(bench, row, call, exact, own))
    return contenders


def _normal(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


def _timestamps(rows: int, device: str) -> torch.Tensor:
    """Seconds since 1970, an hour apart on average."""
    return 1_700_000_000 + torch.randint(7200, (rows,), device=device).cumsum(0)


def hstu_arguments(work: Histories, device: str) -> list:
    torch.manual_seed(0)
    offsets = drawn_offsets(work.batch, work.longest, work.skewed, 0, device)
    rows, targets = int(offsets[-1]), offsets.diff().clamp(max=TARGETS)
    qkv = _normal(device, 3, rows, HEADS, HEAD_SIZE)
    return [work.longest, HEAD_SIZE**-0.5, *qkv, offsets, targets]


def relative_bias(bench: Bench, work: Histories) -> None:
    device, plain = bench.device, hstu_arguments(work, bench.device)
    times = _timestamps(len(plain[2]) + 1, device)
    bias = [_normal(device, 2 * work.longest - 1), _normal(device, 129), times[:-1], times[1:]]
    calls = {"no bias": ("hstu_mha", plain), "bias": ("hstu_mha", [*plain, 0, 0, None, 0, *bias])}
    time_call_and_replay(bench, _against_references(bench, work.name, calls))


def new_rows(bench: Bench, users: int, length: int, candidates: int) -> None:
    torch.manual_seed(0)
    q, k, v = _normal(bench.device, 3, users * length, HEADS, HEAD_SIZE)
    offsets = torch.arange(users + 1, device=bench.device) * length
    rest = [k, v, offsets, torch.full((users,), candidates, device=bench.device)]
    newest = q.unflatten(0, (users, length))[:, -candidates:].flatten(0, 1)
    calls = {
        name: (name, [length, HEAD_SIZE**-0.5, queries, *rest])
        for name, queries in (("hstu_mha", q), ("delta_hstu_mha", newest))
    }
    workload = f"{users} x {length}, {candidates} candidates"
    time_call_and_replay(bench, _against_references(bench, workload, calls))


def row_ops(bench: Bench, work: Histories, width: int) -> None:
    torch.manual_seed(0)
    device = bench.device
    offsets = drawn_offsets(work.batch, work.longest, work.skewed, 0, device)
    rows = int(offsets[-1])
    x, tables = _normal(device, rows, width), _normal(device, 2, work.longest, width)
    arguments = (
        [x, offsets, _timestamps(rows, device), *tables],
        [_normal(device, work.batch, width), offsets, rows],
        [x, offsets],
        [_normal(device, rows, 1), offsets],
    )
    calls = {name: (name, given) for name, given in zip(ROW_OPS, arguments, strict=True)}
    contenders = _against_references(bench, f"{work.name}, width {width}", calls)
    sizes = sorted({row["bytes"] for row, *_ in contenders})
    copies = [_copy(bench, {"workload": contenders[0][0]["workload"], "bytes": n}) for n in sizes]
    time_call_and_replay(bench, [*contenders, *copies])


def recommender_jobs(tiny: bool) -> list[Job]:
    features = [Features(3, 4, 5, 50)] if tiny else [Features(4096, 40), Features(4096, 1)]
    histories = Histories(3, 50) if tiny else Histories(64, 2048)
    sizes = [(2, 40, 8)] if tiny else [(1, 4096, 256), (32, 4096, 256)]
    return [
        *(
            Job(f"table-batched {rows} {work.name}", table_batched, (work, rows))
            for work in features
            for rows in ROW_TYPES
        ),
        Job("hstu_mha with a bias", relative_bias, (histories,)),
        Job("Meta's hstu_mha", meta_hstu, (hstu_arguments, histories, False)),
        Job("Meta's hstu_mha with TMA", meta_hstu, (hstu_arguments, histories, True)),
        *(Job(f"delta_hstu_mha {size}", new_rows, size) for size in sizes),
        Job("row ops", row_ops, (histories, 8) if tiny else (Histories(1024, 512), 256)),
    ]
