"""The lane ops' contracts as plain Python loops over one row of lists."""

import math


def load_expanded(ref, mask):
    remaining = iter(ref)
    return [[next(remaining) if true else 0 for true in mask]]


def store_compressed(ref, x, mask):
    kept = [value for value, true in zip(x, mask, strict=True) if true]
    return [kept + ref[len(kept) :]]


def addupdate_compressed(ref, x, mask):
    (terms,) = store_compressed([0] * len(ref), x, mask)
    return [[a + b for a, b in zip(ref, terms, strict=True)]]


def cumsum(x, mask):
    out, total = [], 0
    for value, true in zip(x, mask, strict=True):
        total += value if true else 0
        out.append(total)
    return [out]


def cummax(x, mask):
    out, best = [], None
    for value, true in zip(x, mask, strict=True):
        if true and (best is None or value > best or math.isnan(value)):
            best = value
        out.append(value if best is None else best)
    return [out]


def scan_count(x, mask):
    counts, last, seen = [], [False] * len(x), {}
    for lane, (value, true) in enumerate(zip(x, mask, strict=True)):
        lanes = seen.setdefault(value if value == value else (lane,), []) if true else []
        lanes.append(lane)
        counts.append(len(lanes))
    for lanes in seen.values():
        last[lanes[-1]] = True
    return [counts, last]


def sort_key_val(keys, values, mask, descending=False):
    def place(lane):
        if not mask[lane] or math.isnan(keys[lane]):
            return (1 if mask[lane] else 2, 0)
        return (0, -keys[lane] if descending else keys[lane])

    order = sorted(range(len(keys)), key=place)
    return [[row[lane] for lane in order] for row in (keys, values, mask)]


def all_reduce_population_count(x):
    return [[sum(x)] * len(x)]


def all_reduce_ffs(x):
    return [[[*x, True].index(True)] * len(x)]


def true_places(shape, indices, mask):
    """(lane, its index on each axis) for the lanes that a gather or a scatter counts."""
    for lane, place in enumerate(zip(*indices, strict=True)):
        if mask[lane] and all(0 <= i < size for i, size in zip(place, shape, strict=True)):
            yield lane, place
