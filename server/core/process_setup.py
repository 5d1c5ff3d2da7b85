"""The settings that hold for a whole process: what it logs, and how it uses the cores."""

import logging
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from .settings import Settings

ACCESS_LOGGER = "serrate.access"
# Inside a container, this is the container's own limit under cgroup v2.
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
# The engines' process could not keep more front ends than this busy.
_MOST_DEFAULT_WORKERS = 14
# On a GPU, these cores are left for the engines' process.
_ENGINE_CORES = 2
# On the CPU, an engine needs about this many cores to keep one front end busy.
_CORES_A_FRONT_END = 16


def set_up_logging(settings: Settings) -> None:
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Below warnings the libraries stay quiet, as their messages could hold a request's text.
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s", level=max(level, logging.WARNING)
    )
    logging.getLogger("serrate").setLevel(level)
    logging.getLogger(ACCESS_LOGGER).setLevel(logging.INFO)


def limit_threads(asked: int | None) -> int:
    """Call this before any engine loads. ONNX Runtime's sessions take PyTorch's count."""
    import torch

    threads = asked or torch.get_num_threads()
    if asked is None and "OMP_NUM_THREADS" not in os.environ:
        threads = min(threads, _cores_in_quota() or threads)
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    if asked is not None:
        # The tokenizers library reads this when it first encodes.
        os.environ["RAYON_NUM_THREADS"] = str(asked)
    return threads


def default_workers(on_gpu: bool) -> int:
    if sys.platform != "linux":
        return 1
    cores = len(os.sched_getaffinity(0))
    cores = min(cores, _cores_in_quota() or cores)
    wanted = cores - _ENGINE_CORES if on_gpu else cores // _CORES_A_FRONT_END
    return max(1, min(wanted, _MOST_DEFAULT_WORKERS))


def wants_gpu(folders: Iterable[Path], settings: Settings) -> bool:
    """Judged without PyTorch, which takes seconds to import."""
    from ...engine_builder.format.folder import read_config

    backends = (read_config(folder).backend for folder in folders)
    return settings.device != "cpu" and any(backend != "onnxruntime" for backend in backends)


def _cores_in_quota() -> int | None:
    try:
        quota, period = _CPU_QUOTA.read_text().split()
    except OSError:
        return None
    return None if quota == "max" else math.ceil(int(quota) / int(period))
