"""How a scan is cut into tiles, and the workspace through which they pass their totals."""

import math
from typing import Any

import torch

from ..op import Spec

# Each is: a tile's lanes; warps; the tiles that read each other's totals, at least one for each
# thread, or warps could disagree; and a cap on registers, so that programs share a multiprocessor.
# On an H200 at 2^26 lanes, 8 warps took 6% longer for sums, 10% for maxima and 18% for ranks.
SUMS = (4096, 4, 128, 96)
MAXIMA = (4096, 4, 128, 128)
RANKS = (4096, 4, 512, 168)


def scan_scratch(lanes: Any) -> Spec:
    """Two words for each tile, and for the start."""
    tile = min(SUMS[0], MAXIMA[0], RANKS[0])
    return Spec((2 * (math.prod(lanes.shape) // tile + 2),), torch.int64)
