"""The reference for every encoder's output: Hugging Face's model in fp32, on unmasked tokens."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ..harness.job import Bench, Row
from ..harness.measure import agreement, relative_error
from .encoders import SIZES, Workload, seeded_model, with_weights_in

# Hugging Face stores every score, so the reference takes a few sequences at a time.
_CHUNK_TOKENS = 4096


def model_for(bench: Bench, name: str, dtype: torch.dtype) -> torch.nn.Module:
    return seeded_model(name, dtype, bench.device, draw_on=bench.device)


def _path(bench: Bench, name: str, workload: Workload) -> Path:
    return bench.folder / f"{name} {workload.name}.pt"


def unmasked_output(model: torch.nn.Module, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    ids, mask = inputs.values()
    step = max(1, _CHUNK_TOKENS // ids.shape[1])
    chunks = zip(ids.split(step), mask.split(step), strict=True)
    return torch.cat([_unmasked(model(*chunk), chunk[1]) for chunk in chunks])


def _unmasked(output: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """A pooled output has no padding."""
    return output if output.dim() == 2 else output[mask.bool().to(output.device)]


def reference(bench: Bench, name: str, workloads: Sequence[Workload]) -> None:
    inputs = [workload.inputs(SIZES[name], bench.device) for workload in workloads]
    model = model_for(bench, name, torch.float32)
    exact = [unmasked_output(model, given) for given in inputs]
    with_weights_in(model, torch.bfloat16)
    for workload, given, wanted in zip(workloads, inputs, exact, strict=True):
        own_error = relative_error(unmasked_output(model, given), wanted)
        torch.save((wanted.cpu(), own_error), _path(bench, name, workload))


def checked(bench: Bench, name: str, workload: Workload, output: torch.Tensor) -> Row:
    """The start of a row for `output`, which holds the workload's sequences or the first few."""
    bench.need(f"{name} reference")
    wanted, own_error = torch.load(_path(bench, name, workload), mmap=True)
    mask = workload.inputs(SIZES[name])["attention_mask"][: len(output)]
    result = _unmasked(output, mask)
    row = {"model": name, "workload": workload.name}
    return row | agreement(result, wanted[: len(result)], own_error)
