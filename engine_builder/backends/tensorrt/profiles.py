"""Optimisation profiles, from the tensors' shape expressions at the engine's limits."""

import itertools
from collections.abc import Iterator, Sequence

from ....plugins.launcher import cdiv
from ...format.config import Limits, Range, Ranges
from ...format.dims import Dim, is_known, shape_at, size_of, symbols_in
from ...format.markers import TOKENS

# Full TensorRT picks kernels for a profile's usual shape alone, and those for thousands of rows
# leave most of a GPU idle on one short request. These are that request's usual and largest sizes.
_SHORT = Range(1, 128, 512)
# TensorRT-RTX has better kernels for a fixed shape (H200: a fifth less time). This is the smallest
# bucket, which every short request is rounded up to.
_FIXED = Range(128, 128, 128)
_ENDS = ("min", "opt", "max")


def profiles_from_ranges(
    ranges: Ranges, compiles_per_shape: bool, limits: Limits | None = None
) -> list[Ranges]:
    """Together they cover every size within the token budget. `Plan.profile_for` picks one."""
    tokens = ranges.get(TOKENS.name)
    if tokens is not None and tokens.opt > _SHORT.max:
        if compiles_per_shape:
            # A context for a later profile also holds the first one's GPU memory, and most CUDA
            # graphs take the general one.
            return [ranges, {**ranges, TOKENS.name: _FIXED}]
        return [{**ranges, TOKENS.name: _SHORT}, ranges]
    return [ranges] if tokens is not None or limits is None else _by_batch(ranges, limits)


def _by_batch(ranges: Ranges, limits: Limits) -> list[Ranges]:
    """Padded inputs trade length for batch size. The profile of the usual shape comes first."""
    pairs = [(b, n) for b, n in limits.token_dims if b != n and b in ranges and n in ranges]
    if not pairs or limits.max_num_tokens is None:
        return [ranges]
    batch, budget = str(pairs[0][0]), limits.max_num_tokens
    lengths = {str(length): ranges[str(length)] for rows, length in pairs if rows == batch}
    longest, sizes = max(span.max for span in lengths.values()), ranges[batch]
    profiles = []
    for fewest, most in _batch_steps(sizes, budget // longest):
        usual = sizes.opt if fewest <= sizes.opt <= most else most
        profile = {**ranges, batch: Range(sizes.min, usual, most)}
        for name, span in lengths.items():
            opt, end = (_capped(span, budget // rows) for rows in (usual, fewest))
            profile[name] = Range(span.min, min(span.opt, opt), end)
        profiles.append(profile)
    return sorted(profiles, key=lambda profile: profile[batch].opt != sizes.opt)


def _batch_steps(batch: Range, whole_rows: int) -> Iterator[tuple[int, int]]:
    """The first and last batch size of each profile. `whole_rows` fit at the longest length.

    A profile is a box, so it must take its first batch's longest rows in its last batch too.
    Doubling keeps that corner to twice the budget. Exact corners would need a profile for each
    batch size, and each adds as much to the build and the plan as the first.
    """
    fewest, most = batch.min, max(whole_rows, batch.min)
    while fewest <= batch.max:
        yield fewest, min(most, batch.max)
        fewest, most = most + 1, 2 * most


def _capped(span: Range, size: int) -> int:
    """A multiple of the least size, as a model that cuts its rows into windows needs."""
    return min(span.max, max(cdiv(size, span.min), 1) * span.min)


def corner_shapes(shape: Sequence[Dim], ranges: Ranges) -> list[tuple[int, ...]]:
    """The smallest, usual and largest shape."""
    corners = [{name: getattr(span, end) for name, span in ranges.items()} for end in _ENDS]
    return [tuple(max(size, 0) for size in shape_at(shape, sizes)) for sizes in corners]


def fits_profile(shape: Sequence[Dim] | None, ranges: Ranges) -> bool:
    """Whether the shape follows from the inputs' and lies between its `corner_shapes`."""
    if shape is None or not is_known(shape, ranges):
        return False
    for dim in shape:
        if isinstance(dim, int) or dim.is_Symbol:
            continue
        used = sorted(symbols_in([dim]))
        points = itertools.product(*([getattr(ranges[n], end) for end in _ENDS] for n in used))
        sizes = [size_of(dim, dict(zip(used, point, strict=True))) for point in points]
        if sizes[0] != min(sizes) or sizes[-1] != max(sizes):
            return False
    return True
