"""Chooses the sizes at which an engine is exercised."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...plugins.launcher import cdiv
from ..format.config import EngineConfig
from ..format.dims import size_of
from ..format.layout import BatchLayout
from ..runtime.runners.packed import NOT_WORTH_TRIMMING

_CPU_SEQUENCE_ROWS = 1024


def small_sizes(config: EngineConfig, max_distance: int) -> list[dict[str, int]]:
    """The smallest; padded; padded enough to be trimmed; past `max_distance` and a bucket."""
    long = max(NOT_WORTH_TRIMMING + 1, min(max_distance + 3, 2049))
    wanted = [(1, 1), (3, 13), (5, 67), (1, long)]
    return _distinct([_sizes(config, batch, length) for batch, length in wanted])


def spare_sizes(config: EngineConfig) -> list[dict[str, int]]:
    """For a source that refuses short or odd lengths, as one with a window or frames does."""
    return _distinct([_sizes(config, 3, length) for length in (64, 240, 512, 1600, 4096)])


def largest_sizes(config: EngineConfig, on_gpu: bool) -> list[dict[str, int]]:
    """Each dimension at its limit: on a GPU with the others as large as the engine allows."""
    layout, dims, found = BatchLayout.of(config), config.limits.dims, []
    counting = layout.entries(1)
    # The other dimensions are as in a case that the source took: 13 long, if it can be.
    taken = config.check.sizes
    small = next((s for s in taken if s == _sizes(config, 3, 13)), taken[0])
    small = small | {dim: max(dims[dim].min, least) for dim, least in counting.items()}
    for name, span in dims.items():
        sizes = _sizes(config, 2**31, 2**31) if on_gpu else small
        if layout.rows and name in counting and not on_gpu:
            # Jagged inputs must agree on the number of sequences.
            sizes = _sizes(config, layout.sequences_in(name, span.max), 1)
        elif name in layout.rows and not on_gpu:
            # Attention over one sequence of all the rows would take a CPU hours.
            most = layout.sequence_range()[1]
            sizes = _sizes(config, min(cdiv(span.max, _CPU_SEQUENCE_ROWS), most), 1)
        sizes = _within_budget(config, sizes | {name: span.max}, name)
        if not layout.rows:
            # The source may need some least length, and then fewer sequences fit.
            for dim in sizes.keys() - counting.keys():
                sizes[dim] = max(sizes[dim], min(s[dim] for s in taken))
        found.append(_within_budget(config, sizes, None))
    return _distinct(found)


def long_sizes(
    config: EngineConfig, along: Sequence[str], length: int, checked: Sequence[Mapping[str, int]]
) -> dict[str, int]:
    """One sequence with `length` along these dimensions, and the others as in a checked case."""
    dims, counting = config.limits.dims, BatchLayout.of(config).entries(1)
    sizes = dict(checked[-1]) | {dim: max(dims[dim].min, n) for dim, n in counting.items()}
    for dim in along:
        peers = [other for other in along if all(s[other] == s[dim] for s in checked)]
        sizes[dim] = max(dims[dim].min, min(length, *(dims[peer].max for peer in peers)))
    return _within_budget(config, sizes, None)


def smallest_sizes(config: EngineConfig) -> dict[str, int]:
    return _sizes(config, 1, 1)


def usual_sizes(config: EngineConfig) -> dict[str, int]:
    return _within_budget(config, {name: s.opt for name, s in config.limits.dims.items()}, None)


def tied_sizes(config: EngineConfig, sizes: Mapping[str, int]) -> dict[str, int]:
    """`sizes`, with the dimensions that were equal in every case of the check equal again.

    A file that leaves its dimensions unnamed does not say which of them must agree.
    """
    dims, tied = config.limits.dims, {}
    for name in sizes:
        peers = [other for other in sizes if all(s[other] == s[name] for s in config.check.sizes)]
        tied[name] = min(max(sizes[other] for other in peers), *(dims[p].max for p in peers))
    return _within_budget(config, tied, None)


def _sizes(config: EngineConfig, batch: int, length: int) -> dict[str, int]:
    dims, layout = config.limits.dims, BatchLayout.of(config)
    wanted: dict[Any, int] = {name: span.opt for name, span in dims.items()}
    wanted |= layout.entries(batch)
    wanted |= {pair[1]: length for pair in config.limits.token_dims}
    # Each jagged input gets its own number of rows, so that a mix-up shows.
    for rank, dim in enumerate(sorted(layout.rows)):
        wanted[dim] = batch * length * layout.features(dim) + rank
    sizes = {name: max(span.min, min(wanted[name], span.max)) for name, span in dims.items()}
    return _within_budget(config, sizes, None)


def _within_budget(
    config: EngineConfig, sizes: dict[str, int], fixed: str | None
) -> dict[str, int]:
    limits = config.limits
    for pair in limits.token_dims:
        for dim, other in (pair, pair[::-1]):
            if isinstance(dim, str) and dim != fixed and limits.max_num_tokens:
                most = limits.max_num_tokens // size_of(other, sizes)
                sizes[dim] = max(limits.dims[dim].min, min(sizes[dim], most))
    layout = BatchLayout.of(config)
    for dim in layout.keyed.keys() & layout.sequences.keys():
        sizes[dim] = layout.entries(layout.sequences_in(dim, sizes[dim]))[dim]
    for dim, rule in layout.rows.items():
        if rule.longest is None:
            continue
        if dim == fixed:
            for other, needed in layout.entries(cdiv(sizes[dim], rule.longest)).items():
                sizes[other] = min(max(sizes[other], needed), limits.dims[other].max)
        entries = size_of(layout.first_axes[rule.tensor], sizes)
        sizes[dim] = min(sizes[dim], (entries - (rule.kind == "offsets")) * rule.longest)
    return sizes


def _distinct(sizes: list[dict[str, int]]) -> list[dict[str, int]]:
    return [entry for index, entry in enumerate(sizes) if entry not in sizes[:index]]
