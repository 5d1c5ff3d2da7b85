"""Optimisation profiles, from the tensors' shape expressions at the engine's limits."""

import itertools
from collections.abc import Sequence

from ...format.config import Range, Ranges
from ...format.dims import Dim, is_known, shape_at, size_of, symbols_in
from ...format.markers import TOKENS

# Full TensorRT picks kernels for a profile's usual shape alone, and those for thousands of rows
# leave most of a GPU idle on one short request. These are that request's usual and largest sizes.
_SHORT = Range(1, 128, 512)
# TensorRT-RTX has better kernels for a fixed shape (H200: a fifth less time). This is the smallest
# bucket, which every short request is rounded up to.
_FIXED = Range(128, 128, 128)
_ENDS = ("min", "opt", "max")


def profiles_from_ranges(ranges: Ranges, compiles_per_shape: bool) -> list[Ranges]:
    """Narrowest first: a run takes the first that fits. The last covers every size."""
    tokens = ranges.get(TOKENS.name)
    if tokens is None or tokens.opt <= _SHORT.max:
        return [ranges]
    return [{**ranges, TOKENS.name: _FIXED if compiles_per_shape else _SHORT}, ranges]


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
