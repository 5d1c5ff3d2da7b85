"""The example's HSTU ranker: its engine, against the same model on padded tensors."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from serrate import engine_builder  # pyright: ignore[reportMissingImports]

from ..harness.job import Bench, Row
from ..harness.measure import agreement, graphed, relative_error, timed
from ..ops.jagged import drawn_offsets

Batch = Mapping[str, torch.Tensor]
# Rows of 16 bytes let cuBLAS use its fastest kernels on the padded scores.
_ALIGNMENT = 8
_USERS_AT_ONCE = 8


def _example() -> Any:
    if (folder := str(Path(__file__).parents[2] / "examples")) not in sys.path:
        sys.path.append(folder)
    return import_module("hstu_ranker")


@dataclass(frozen=True)
class Ranking:
    """`users` skewed histories of up to `longest` items, each with `candidates` to score."""

    users: int
    longest: int
    candidates: int
    # Where the model differs from the example's.
    sizes: Mapping[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.users} x skewed {self.longest} + {self.candidates}"

    def model(self) -> Any:
        torch.manual_seed(0)
        return _example().Ranker(_example().Sizes(**self.sizes)).eval().requires_grad_(False)

    def batch(self, device: str) -> Batch:
        histories = drawn_offsets(self.users, self.longest, True, 0, "cpu").diff().tolist()
        sizes = _example().Sizes(**self.sizes)
        batch = _example().made_up_batch(sizes, histories, [self.candidates] * self.users)
        return {name: tensor.to(device) for name, tensor in batch.items()}


def padded_inputs(batch: Batch) -> list[torch.Tensor]:
    """Every user has as many candidates, so only the histories are padded."""
    context, lengths = batch["context_ids"], batch["history_lengths"]
    candidates = batch["candidate_ids"].reshape(len(lengths), -1)
    longest = int(lengths.max())
    longest += -(context.shape[1] + longest + candidates.shape[1]) % _ALIGNMENT
    history = context.new_zeros(len(lengths), longest)
    history[torch.arange(longest, device=lengths.device) < lengths[:, None]] = batch["history_ids"]
    return [context, history, lengths, candidates]


def padded_scores(
    model: Any,
    context: torch.Tensor,
    history: torch.Tensor,
    lengths: torch.Tensor,
    candidates: torch.Tensor,
) -> torch.Tensor:
    """The ranker in plain PyTorch, with none of Serrate's ops."""
    items = model.item_table(torch.cat([history, candidates], 1))
    x = torch.cat([model.context_table(context), items], 1)
    keys = torch.arange(x.shape[1], device=x.device)
    queries, known = keys[:, None], keys < model.context + lengths[:, None, None, None]
    allowed = (queries == keys) | (known & ((keys < queries) | (queries < model.context)))
    for layer in model.layers:
        u, *heads = layer.uvqk(layer.input_norm(x)).chunk(4, 2)
        v, q, k = (part.unflatten(2, (layer.heads, -1)).transpose(1, 2) for part in heads)
        weights = functional.silu(q @ k.mT * layer.alpha) / layer.max_seq_len
        u, a = functional.silu(u), (weights.where(allowed, 0) @ v).transpose(1, 2).flatten(2)
        x = x + layer.output(torch.cat([u, a, u * layer.attention_norm(a)], 2))
    matrix, bias = model.head(model.norm(x[:, : model.context]))
    hidden = torch.baddbmm(bias[:, None], model.norm(x[:, -candidates.shape[1] :]), matrix)
    return model.score(functional.silu(hidden)).flatten()


def ranker_reference(bench: Bench, work: Ranking) -> None:
    """The padded model's scores in fp32, and its own error in bf16."""
    model, inputs = work.model().to(bench.device), padded_inputs(work.batch(bench.device))
    groups = list(zip(*(tensor.split(_USERS_AT_ONCE) for tensor in inputs), strict=True))
    exact, own = (
        torch.cat([padded_scores(model.to(dtype), *group) for group in groups])
        for dtype in (torch.float32, torch.bfloat16)
    )
    torch.save((exact.cpu(), relative_error(own, exact)), bench.folder / "ranker.pt")


def checked_scores(bench: Bench, work: Ranking, scores: torch.Tensor) -> Row:
    bench.need("ranker reference")
    return {"workload": work.name} | agreement(scores, *torch.load(bench.folder / "ranker.pt"))


def ranker_compiled(bench: Bench, work: Ranking) -> None:
    options: dict[str, Any] = {"compile_threads": 1}
    scores = torch.compile(padded_scores, dynamic=False, options=options)
    model = work.model().to(bench.device, torch.bfloat16)
    with torch.no_grad():
        call = partial(scores, model, *padded_inputs(work.batch(bench.device)))
        replay = graphed(call, bench.device)
        row = checked_scores(bench, work, replay())
        with bench.alone():
            bench.record(**row, contender="torch.compile", **timed(replay, bench.device))


def ranker_source(folder: Path, work: Ranking) -> tuple[Path, dict[str, Any]]:
    """Its ONNX file, and the options of its build."""
    model, batch = work.model(), work.batch("cpu")
    # A script is not run as it is exported. PyTorch 2.16 has no TorchScript.
    model = torch.jit.script(model) if hasattr(torch.jit, "script") else model
    few = _example().made_up_batch(_example().Sizes(**work.sizes), [5, 9], [3, 2])
    tokens = 1 << max(map(len, batch.values())).bit_length()
    limits = {"max_batch_size": work.users, "max_num_tokens": tokens}
    path = _example().export(model, few, folder / "ranker.onnx")
    return path, {"backend": "torch", "precision": "bf16", **limits}


def ranker_build(bench: Bench, work: Ranking) -> None:
    path, options = ranker_source(bench.folder, work)
    engine_builder.build_engine(path, **options)


def ranker_engine(bench: Bench, work: Ranking) -> None:
    bench.need("ranker build")
    batch = work.batch(bench.device)
    engine = engine_builder.load_engine(bench.folder / "ranker.engine", bench.device)
    call = partial(engine.run, batch)
    # A bucket gets its CUDA graph when it recurs.
    scores = [call()["scores"] for _ in range(3)][-1]
    filled = len(batch["history_ids"]) / (work.users * work.longest)
    row = checked_scores(bench, work, scores) | {
        "filled": round(filled, 3),
        "graphs": engine.graph_count,
    }
    with bench.alone():
        bench.record(**row, contender="serrate torch bf16", **timed(call, bench.device))
