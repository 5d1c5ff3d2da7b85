"""Meta's Triton HSTU attention as a peer, from the checkout that `CHECKOUT` names."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch

from ..harness.job import Bench
from ..harness.measure import agreement, graphed, relative_error
from .calls import time_call_and_replay
from .jagged_matmuls import Histories

CHECKOUT = "SERRATE_GENERATIVE_RECOMMENDERS"
META = "Meta's Triton"
_MOST_COMPILERS = 8

# Gives the arguments of `hstu_mha`, up to `num_targets`, on a device.
Arguments = Callable[[Histories, str], list[Any]]


def _module() -> Any:
    sys.path.append(os.environ[CHECKOUT])
    return import_module("generative_recommenders.ops.triton.triton_hstu_attention")


def _call(given: list[Any], tma: bool) -> Callable[[], torch.Tensor]:
    """Meta's model takes the longest sequences first. That sort is left out of the time."""
    order = given[5].diff().argsort(descending=True)
    return partial(_module().triton_hstu_attention_fwd, *given, 0, 0, order, tma, 0)


def _compile_share(draw: Arguments, work: Histories, tma: bool, shares: int, share: int) -> None:
    from triton import OutOfResources

    tuner, call = _module()._hstu_attn_fwd, _call(draw(work, "cuda"), tma)
    for config in tuner.configs[share::shares]:
        tuner.configs = [config]
        # The autotuner passes over these too.
        with suppress(OutOfResources):
            call()


def compile_configurations(draw: Arguments, work: Histories, tma: bool) -> None:
    """Fills Triton's cache, as the autotuner would compile them one by one. CUDA must be unused."""
    shares = min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)
    context = multiprocessing.get_context("fork")
    workers = [
        context.Process(target=_compile_share, args=(draw, work, tma, shares, share))
        for share in range(shares)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def meta_hstu(bench: Bench, draw: Arguments, work: Histories, tma: bool) -> None:
    if CHECKOUT not in os.environ:
        bench.record(skipped=f"{CHECKOUT} names no checkout of Meta's generative-recommenders")
        return
    if bench.device == "cpu":
        bench.record(skipped="Meta's kernel needs a GPU")
        return
    compile_configurations(draw, work, tma)
    if tma and torch.cuda.get_device_capability()[0] < 9:
        bench.record(skipped="this GPU has no TMA")
        return
    given, op = draw(work, bench.device), import_module("serrate.plugins").OPS["hstu_mha"]
    wide = [*given[:2], *(x.float() for x in given[2:5]), *given[5:]]
    (exact,) = op.reference(*op.with_defaults(wide))
    call = _call(given, tma)
    # The first call tunes, by timing.
    with bench.alone():
        call()
    replay, chosen = graphed(call, bench.device), str(_module()._hstu_attn_fwd.best_config)
    row = {"workload": work.name, "contender": META, "tma": tma, "chosen": chosen}
    row |= agreement(replay(), exact, relative_error(exact.bfloat16(), exact))
    time_call_and_replay(bench, [(row, call, replay)])
