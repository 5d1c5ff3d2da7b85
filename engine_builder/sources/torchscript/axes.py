"""Finds which axes of a module's samples are dynamic, by running it at other sizes.

Axes that have the same size in the samples, and can change together, are one dimension.
"""

from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase

import numpy as np

from ...batching.draw import Inputs
from ...errors import InvalidInputs
from ...options import BuildOptions, parse_shapes
from .module import SavedModule

# An input's name and one of its axes.
Axis = tuple[str, int]


def dynamic_axes(module: SavedModule, options: BuildOptions) -> dict[str, dict[int, str]]:
    """The name of each dynamic axis, by input. Adds the inputs that ran to `module.resized`."""
    samples, groups = module.samples, defaultdict(list)
    by_size = defaultdict(list)
    for name, values in samples.items():
        for axis, size in enumerate(values.shape):
            by_size[size].append((name, axis))
            groups[axis, size].append((name, axis))
    dividers = _dividers(samples)
    rows = {total for _, total in dividers.values()}
    asked = _asked_axes(samples, options)
    found: list[list[Axis]] = []

    def runs(members: list[Axis]) -> bool:
        resized = _grown(samples, members, dividers)
        try:
            module(resized)
        except InvalidInputs:
            return False
        module.resized.append(resized)
        return True

    for (axis, size), members in sorted(groups.items()):
        members = [m for m in members if not any(m in group for group in found)]
        # What follows the rows of a jagged input is a width, even if no weight fixes it.
        usual = axis == 0 or (axis == 1 and any(len(samples[n]) not in rows for n, _ in members))
        if not members or not (usual or asked.intersection(members)):
            continue
        rest = [m for m in by_size[size] if not any(m in group for group in found)]
        if axis == 0 and (sequences := _sequence_axes(samples, dividers, members)):
            if runs([member for group in sequences for member in group]):
                found += sequences
        elif runs(members) or (rest != members and runs(members := rest)):
            found.append(members)
        elif pinned := [member for member in groups[axis, size] if member in asked]:
            found.append(pinned)
    axes: dict[str, dict[int, str]] = defaultdict(dict)
    for group in found:
        for name, axis in group:
            axes[name][axis] = "_".join(map(str, group[0]))
    return dict(axes)


def _dividers(samples: Inputs) -> dict[str, tuple[bool, int]]:
    """Inputs that look like offsets (True) or lengths, each with the rows that it divides."""
    found = {}
    for name, values in samples.items():
        if values.ndim != 1 or values.dtype.kind != "i" or not values.size or values.min() < 0:
            continue
        is_offsets = bool(values.size > 1 and values[0] == 0 and (np.diff(values) >= 0).all())
        total = int(values[-1] if is_offsets else values.sum())
        others = (other for key, other in samples.items() if key != name and other.ndim)
        if total != len(values) and any(len(other) == total for other in others):
            found[name] = is_offsets, total
    return found


def _sequence_axes(
    samples: Inputs, dividers: dict[str, tuple[bool, int]], members: list[Axis]
) -> list[list[Axis]]:
    """If `members` count sequences: the first axes that do, and those of offsets, one longer."""
    size = len(samples[members[0][0]])
    for name, (is_offsets, _) in dividers.items():
        count = len(samples[name]) - is_offsets
        if is_offsets and size in (count, count + 1):
            firsts = [(key, len(values)) for key, values in samples.items() if values.ndim]
            groups = ([(key, 0) for key, n in firsts if n == want] for want in (count, count + 1))
            return [group for group in groups if group]
    return []


def _grown(
    samples: Inputs, members: Collection[Axis], dividers: dict[str, tuple[bool, int]]
) -> Inputs:
    """Each axis gets one more entry. A new row joins the last sequence; a new sequence is empty."""
    grown = {name: values.copy() for name, values in samples.items()}
    longer = {len(samples[name]) for name, axis in members if axis == 0}
    for name, (_, total) in dividers.items():
        grown[name][-1] += total in longer
    emptied = any(name in dividers for name, _ in members)
    for name, axis in members:
        values = grown[name]
        if not values.size:
            continue
        extra = values.take([-1], axis)
        # A whole number for each sequence is its length, or a count of some of its rows.
        is_offsets = name in dividers and dividers[name][0]
        if emptied and values.ndim == 1 and values.dtype.kind == "i" and not is_offsets:
            extra = np.zeros_like(extra)
        grown[name] = np.concatenate([values, extra], axis)
    return grown


def _asked_axes(samples: Inputs, options: BuildOptions) -> set[Axis]:
    """Axes to which a flag gives another size than the sample has."""
    return {
        (name, axis)
        for shapes in (options.min_shapes, options.opt_shapes, options.max_shapes)
        for pattern, shape in parse_shapes(shapes).items()
        for name, values in samples.items()
        if fnmatchcase(name, pattern)
        for axis, (size, own) in enumerate(zip(shape, values.shape, strict=False))
        if size != own
    }
