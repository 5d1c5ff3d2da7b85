"""The settings that hold for a whole process: what it logs, and how many threads compute."""

import logging
import math
import os
from pathlib import Path

from .settings import Settings

ACCESS_LOGGER = "serrate.access"
# Inside a container, this is the container's own limit under cgroup v2.
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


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


def _cores_in_quota() -> int | None:
    try:
        quota, period = _CPU_QUOTA.read_text().split()
    except OSError:
        return None
    return None if quota == "max" else math.ceil(int(quota) / int(period))
