"""The keys and values of running requests, in pages.

A request gets all the pages that it can need when it is admitted, so it never waits for one, or
fails for another's length. Each of its sequences has a lane: a row of the tables, with the slot of
each position. The tables go by token, so a beam takes over its parent's keys by copying that row,
and no key moves. A slot is written before it is read, so pages are never cleared.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from ....plugins.launcher import cdiv
from ...backends.machine import free_bytes
from ...errors import EngineError
from ...format.generation import GenerationConfig
from ...graph.conversions import TORCH_FROM_NUMPY
from ...graph.ir import Tensor
from ..transfers import array_to_device
from .request import Request

PAGE_SIZE = 16
_PAGE_SLOTS = np.arange(PAGE_SIZE)
# The default size: this share of a GPU's free memory, which leaves room to load the next version
# beside it, or this many bytes of the host's, which are touched only as they are used.
_GPU_SHARE, _HOST_BYTES = 0.4, 2**32


def pages_for(slots: int) -> int:
    return cdiv(slots, PAGE_SIZE)


class KVCache:
    def __init__(
        self,
        layers: Sequence[Tensor],
        config: GenerationConfig,
        device: torch.device,
        size: int | None,
    ) -> None:
        """`layers` are the graph's caches. `size` is in bytes."""
        page_bytes = PAGE_SIZE * sum(math.prod(t.shape[1:]) * t.dtype.itemsize for t in layers)
        if size is None:
            size = int(_GPU_SHARE * free_bytes(device)) if device.type == "cuda" else _HOST_BYTES
        source_len = config.max_input_len if config.has_encoder else 0
        most = config.max_batch_size * pages_for(source_len + config.max_seq_len)
        self.page_count, self._device = min(size // page_bytes, most), device
        if self.page_count < 1:
            raise EngineError(
                f"the KV cache has {size} bytes but one page takes {page_bytes}; raise "
                "--kv-cache-size"
            )
        self.layers = {
            t.name: torch.empty(
                (self.page_count * PAGE_SIZE, *t.shape[1:]),
                dtype=TORCH_FROM_NUMPY[t.dtype],
                device=device,
            )
            for t in layers
        }
        # Rows that only fill a bucket take the last lane, whose slots are nowhere.
        self.spare_lane = config.max_batch_size
        # The two tables share their memory, so that one copy writes to both.
        lanes, width = self.spare_lane + 1, config.max_seq_len + source_len
        self._entries = torch.full((lanes * width,), -1, dtype=torch.int32, device=device)
        split = lanes * config.max_seq_len
        self.table = self._entries[:split].view(lanes, config.max_seq_len)
        self.source_table = self._entries[split:].view(lanes, source_len)
        # Both are taken from the end.
        self._free_pages = list(reversed(range(self.page_count)))
        self._free_lanes = list(reversed(range(self.spare_lane)))

    @property
    def pages_in_use(self) -> int:
        return self.page_count - len(self._free_pages)

    def reserve(self, request: Request) -> bool:
        """Gives the request its lanes and pages, if there is room."""
        lanes, pages = request.search.params.width, pages_for(request.slots)
        if lanes > len(self._free_lanes) or pages > len(self._free_pages):
            return False
        request.lanes, request.pages = (
            self._free_lanes[-lanes:],
            self._free_pages[: -pages - 1 : -1],
        )
        del self._free_lanes[-lanes:], self._free_pages[-pages:]
        return True

    def release(self, request: Request) -> None:
        self._free_lanes += request.lanes
        self._free_pages += reversed(request.pages)
        request.lanes, request.pages = [], []

    def write_tables(self, requests: Sequence[Request]) -> None:
        """For requests that have just been given their pages. The source is in the first lane."""
        width, source_width = self.table.shape[1], self.source_table.shape[1]
        places, values = [], []
        for request in requests:
            slots = (np.array(request.pages)[:, None] * PAGE_SIZE + _PAGE_SLOTS).ravel()
            source, prompt, own = len(request.source), request.growth.start, len(request.growth)
            start = self.table.numel() + request.lanes[0] * source_width
            places.append(np.arange(start, start + source))
            values.append(slots[:source])
            shared, rest = slots[source : source + prompt], slots[source + prompt :]
            for index, lane in enumerate(request.lanes):
                places.append(np.arange(lane * width, lane * width + prompt + own))
                values += shared, rest[index * own : (index + 1) * own]
        places, values = array_to_device(np.concatenate(places + values), self._device).chunk(2)
        self._entries.index_copy_(0, places, values.int())

    def follow_parents(
        self, lanes: torch.Tensor, parents: torch.Tensor, lengths: torch.Tensor
    ) -> None:
        """Each lane takes its parent's slots so far, and keeps its own for what is to come."""
        rows = self.table.index_select(0, lanes)
        is_past = torch.arange(rows.shape[1], device=self._device) < lengths[:, None]
        self.table.index_copy_(0, lanes, torch.where(is_past, rows.index_select(0, parents), rows))
