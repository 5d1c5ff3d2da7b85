"""Embedding tables that do not fit a GPU stay in pinned host memory, which its kernels read.

Pinned memory has the same address on the host and on every GPU. So such a table is a CUDA tensor
like any other, and no op, launcher or CUDA graph needs to know where its rows lie.
"""

import weakref
from typing import Any

import psutil
import torch

from ...plugins.adapters.tensorrt_call import tensor_at
from ...plugins.op import Spec
from ..errors import BackendError
from ..graph.conversions import TORCH_FROM_NUMPY, view_of
from ..graph.edit import redirect
from ..graph.ir import Graph, Node, Tensor, gs
from ..graph.plugin_nodes import bag_tables
from ..graph.walk import SHAPE_READERS, constants_in, names, origin, readers
from .machine import free_bytes

NOTE = "host memory:"
# The rest of a GPU's free memory is left for the runs.
_WEIGHTS_SHARE = 0.8
# Moving a smaller table gains nothing.
_LEAST_BYTES = 2**20

# Tables by name. It holds them weakly, so that their memory goes with the steps that read it.
Pinned = weakref.WeakValueDictionary[str, torch.Tensor]


class HostTable(gs.Constant):
    """A table that stays on the host. Its copies, in every part of a graph, are pinned once."""

    def __init__(self, name: str, values: Any, pinned: Pinned) -> None:
        super().__init__(name, values)
        self._pinned = pinned

    def copy(self) -> "HostTable":
        return HostTable(self.name, self.values, self._pinned)

    def seen_from(self, device: torch.device) -> torch.Tensor:
        if (table := self._pinned.get(self.name)) is None:
            table = self._pinned[self.name] = pinned_copy(view_of(self.values), device)
        return table


def tables_that_do_not_fit(graph: Graph, free: int) -> list[Tensor]:
    """The fewest tables without which the weights fit in `free` bytes. Empty if they never do."""
    weights = constants_in(graph)
    left, moved = sum(weight.values.nbytes for weight in weights), []
    for weight in sorted(weights, key=lambda weight: -weight.values.nbytes):
        if left <= _WEIGHTS_SHARE * free or weight.values.nbytes < _LEAST_BYTES:
            break
        if weight.dtype in TORCH_FROM_NUMPY and _is_table(weight, graph):
            moved.append(weight)
            left -= weight.values.nbytes
    return moved if left <= free else []


def _is_table(weight: Tensor, graph: Graph) -> bool:
    """A run reads only some rows of a table. Any other weight would cross the bus whole."""

    def picks_rows(node: Node) -> bool:
        if node.op == "Gather" and not node.domain:
            is_data = origin(node.inputs[0], ["Identity"]) is weight
            return is_data and weight.values.ndim > 1 and not node.attrs.get("axis", 0)
        return node.op in SHAPE_READERS or weight.name in names(bag_tables(node))

    return weight.name not in names(graph.outputs) and all(map(picks_rows, readers(weight)))


def keep_tables_on_host(graph: Graph, device: torch.device) -> Pinned:
    """Marks those that do not fit. The result gains each as a backend loads it."""
    pinned = Pinned()
    if device.type == "cuda":
        for table in tables_that_do_not_fit(graph, free_bytes(device)):
            redirect(table, HostTable(table.name, table.values, pinned))
    return pinned


def pinned_notes(pinned: Pinned) -> list[str]:
    """It names none, as a narrowed or quantized table has lost the name that the model gave it."""
    if not (sizes := [table.nbytes for table in pinned.values()]):
        return []
    which = f"{len(sizes)} largest tables" if len(sizes) > 1 else "largest table"
    return [
        f"{NOTE} the GPU has no room for the {which} ({sum(sizes) / 1e6:,.1f} MB), so it reads "
        "those rows from pinned host memory, which is slower"
    ]


def pinned_copy(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """PyTorch's own pinned allocator would round the size up to a power of two, and keep it."""
    from cuda.bindings import runtime  # pyright: ignore[reportAttributeAccessIssue]

    size, spec = values.nbytes, Spec(values.shape, values.dtype)
    refusal = f"a table of {len(values):,} rows ({size:,} bytes) fits neither the GPU nor"
    remedy = "free some memory, or build with --table-quantization or a narrower --precision"
    # Pinned pages cannot be swapped out, so Linux would kill a process to find them.
    if size > (available := psutil.virtual_memory().available):
        raise BackendError(f"{refusal} the host's {available:,} free bytes; {remedy}")
    flags = runtime.cudaHostAllocPortable | runtime.cudaHostAllocMapped
    with torch.cuda.device(device):
        status, address = runtime.cudaHostAlloc(size, flags)
    if status != runtime.cudaError_t.cudaSuccess:
        raise BackendError(f"{refusal} pinned memory ({status.name}); {remedy}")

    def free() -> None:
        # It waits for the kernels in flight.
        with torch.cuda.device(device):
            runtime.cudaFreeHost(address)

    table = tensor_at(address, spec, device)
    # The storage lives as long as any view of the table.
    weakref.finalize(table.untyped_storage(), free).atexit = False
    tensor_at(address, spec, torch.device("cpu")).copy_(values)
    return table
