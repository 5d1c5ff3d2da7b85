"""The jagged bmm against its floor and `torch._grouped_mm`, and `hstu_mha`. All in bf16."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from itertools import pairwise

import torch
from torch.nn.functional import silu

from ..harness.job import Bench, Row
from ..harness.measure import agreement, graphed, relative_error
from .calls import Call, Contender, plugin_ops, time_call_and_replay
from .jagged import drawn_offsets, spread

BMM = "jagged_dense_bmm_broadcast_add"
HEADS, HEAD_SIZE, TARGETS = 4, 128, 32


@dataclass(frozen=True)
class Matmuls:
    """`batch` sequences of up to `longest` rows, each times a `[k, n]` matrix of its own."""

    batch: int
    longest: int
    k: int
    n: int
    skewed: bool = False

    @property
    def name(self) -> str:
        return f"{self.batch} x {spread(self.skewed)} {self.longest}, K {self.k}, N {self.n}"

    def operands(self, device: str) -> list[torch.Tensor]:
        """The offsets, the rows, the matrices, the biases and a gradient of the result."""
        offsets = drawn_offsets(self.batch, self.longest, self.skewed, 0, device)
        rows, batch, k, n = int(offsets[-1]), self.batch, self.k, self.n
        jagged, dense, bias, grad = (
            torch.randn(shape, dtype=torch.bfloat16, device=device)
            for shape in ((rows, k), (batch, k, n), (batch, n), (rows, n))
        )
        return [offsets, jagged, dense * k**-0.5, bias, grad]


@dataclass(frozen=True)
class Histories:
    """`batch` sequences of up to `longest` rows, the last of which are candidates."""

    batch: int
    longest: int
    skewed: bool = False

    @property
    def name(self) -> str:
        return f"{self.batch} x {spread(self.skewed)} {self.longest}"


def _plain_bmm(
    offsets: torch.Tensor, jagged: torch.Tensor, dense: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    sequences = zip(jagged.split(offsets.diff().tolist()), dense, bias, strict=True)
    return torch.cat([torch.addmm(added, rows, matrix) for rows, matrix, added in sequences])


def _bmm_agreement(result: torch.Tensor, offsets: torch.Tensor, *floats: torch.Tensor) -> Row:
    exact = _plain_bmm(offsets, *(tensor.float() for tensor in floats))
    return agreement(result, exact, relative_error(_plain_bmm(offsets, *floats), exact))


def bmm(bench: Bench, work: Matmuls) -> None:
    offsets, jagged, dense, bias, grad = work.operands(bench.device)
    op, ends = getattr(plugin_ops(), BMM), offsets[1:].int()
    calls: dict[str, tuple[Call, torch.Tensor]] = {
        "serrate": (lambda: op(work.longest, offsets, jagged, dense, bias), bias)
    }
    try:
        torch._grouped_mm(jagged, dense, ends)
        calls["_grouped_mm"] = (lambda: torch._grouped_mm(jagged, dense, ends), 0 * bias)
    except RuntimeError as error:
        bench.record(workload=work.name, refused=str(error).splitlines()[0])
    size = {
        "flops": 2 * jagged.numel() * work.n,
        "bytes": sum(tensor.nbytes for tensor in (jagged, dense, bias, grad)),
    }
    contenders: list[Contender] = []
    for name, (call, added) in calls.items():
        replay = graphed(call, bench.device)
        checked = _bmm_agreement(replay(), offsets, jagged, dense, added)
        contenders.append(
            ({"workload": work.name, "contender": name} | size | checked, call, replay)
        )
    time_call_and_replay(bench, contenders)


def _plain_gradients(
    offsets: torch.Tensor, grad: torch.Tensor, *floats: torch.Tensor
) -> Sequence[torch.Tensor]:
    leaves = [tensor.detach().to(grad.dtype).requires_grad_() for tensor in floats]
    return torch.autograd.grad(_plain_bmm(offsets, *leaves), leaves, grad)


def bmm_backward(bench: Bench, work: Matmuls) -> None:
    offsets, *floats, grad = work.operands(bench.device)
    # What autograd calls. Through autograd, a graph would have to hold the forward pass too.
    backward, wanted = (
        import_module("serrate.plugins").OPS[BMM].backward,
        ("jagged", "dense", "bias"),
    )
    found: dict[str, torch.Tensor] = {}

    def call() -> torch.Tensor:
        found.update(backward([grad], wanted, 0, offsets, *floats))
        return found["dense"]

    replay = graphed(call, bench.device)
    replay()
    own, exact = (_plain_gradients(offsets, g, *floats) for g in (grad, grad.float()))
    checks = [
        agreement(found[name], right, relative_error(theirs, right))
        for name, theirs, right in zip(wanted, own, exact, strict=True)
    ]
    jagged, dense, bias = floats
    row = {
        "workload": work.name,
        "contender": "serrate backward",
        "flops": 4 * jagged.numel() * work.n,
        "bytes": grad.nbytes + 2 * jagged.nbytes + 2 * dense.nbytes + bias.nbytes,
        **max(checks, key=lambda check: (not check["agrees"], check["error"])),
    }
    time_call_and_replay(bench, [(row, call, replay)])


def hstu_call(work: Histories, device: str) -> tuple[Call, torch.Tensor, torch.Tensor]:
    """The call, its q, k and v, and its offsets."""
    offsets = drawn_offsets(work.batch, work.longest, work.skewed, 0, device)
    qkv = torch.randn(3, int(offsets[-1]), HEADS, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    op, (q, k, v), targets = plugin_ops().hstu_mha, qkv, offsets.diff().clamp(max=TARGETS)
    return lambda: op(work.longest, HEAD_SIZE**-0.5, q, k, v, offsets, targets), qkv, offsets


def hstu_flops(offsets: torch.Tensor) -> int:
    """Two matmuls, each over half of a sequence's pairs."""
    return 2 * HEADS * HEAD_SIZE * int((offsets.diff() ** 2).sum())


def _plain_hstu(qkv: torch.Tensor, offsets: torch.Tensor, max_seq_len: int) -> torch.Tensor:
    results = []
    for start, end in pairwise(offsets.tolist()):
        q, k, v = qkv[:, start:end].transpose(1, 2)
        keys = torch.arange(end - start, device=qkv.device)
        allowed = (keys == keys[:, None]) | ((keys < keys[:, None]) & (keys < len(keys) - TARGETS))
        results.append((silu(q @ k.mT * HEAD_SIZE**-0.5) * allowed) @ v / max_seq_len)
    return torch.cat(results, 1).transpose(0, 1)


def hstu(bench: Bench, workloads: Sequence[Histories]) -> None:
    contenders: list[Contender] = []
    for work in workloads:
        call, qkv, offsets = hstu_call(work, bench.device)
        own, exact = (_plain_hstu(x, offsets, work.longest) for x in (qkv, qkv.float()))
        replay = graphed(call, bench.device)
        row = {"workload": work.name, "contender": "hstu_mha", "flops": hstu_flops(offsets)}
        row |= agreement(replay(), exact, relative_error(own, exact))
        contenders.append((row, call, replay))
    time_call_and_replay(bench, contenders)
