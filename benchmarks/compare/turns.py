"""Times the sides in turns, and reduces the turns to a ratio and its spread."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from statistics import median

from ..harness.job import Row

# Side -> process -> the seconds of each of its turns.
Times = Mapping[str, Sequence[Sequence[float]]]


def take_turns(
    turns: Mapping[str, Sequence[Callable[[], float]]], seconds: float, rounds: int | None = None
) -> Times:
    """Processes of the same index run back to back, in an order that alternates.

    It stops after `rounds` turns of every process, or before it would pass `seconds`. Each order
    runs at least once, if `rounds` allows.
    """
    times = {side: [[] for _ in takes] for side, takes in turns.items()}
    processes, start = len(next(iter(times.values()))), time.monotonic()
    for done in count() if rounds is None else range(rounds * processes):
        if done >= 2 and (time.monotonic() - start) * (done + 1) / done > seconds:
            break
        lap, index = divmod(done, processes)
        for side in list(turns)[:: -1 if (lap + index) % 2 else 1]:
            times[side][index].append(turns[side][index]())
    return times


def compare(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> Row:
    """Dividing turn by turn cancels any drift of the machine that is slower than a turn."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if a]
    ratios = [median(x / y for x, y in zip(a, b, strict=True)) for a, b in pairs]
    return {
        "seconds": median(median(a) for a, _ in pairs),
        "their_seconds": median(median(b) for _, b in pairs),
        "ratio": median(ratios),
        "process_ratios": ratios,
        "turns": sum(len(a) for a, _ in pairs),
    }


def _duration(seconds: float) -> str:
    return f"{seconds:.3f} s" if seconds >= 0.1 else f"{seconds * 1e6:,.1f} us"


def heading(against: str) -> str:
    return (
        f"This checkout against {against}. A ratio above 1 means that this checkout is slower.\n"
        f"{'':28}{'checkout':>14}{'other':>14}{'ratio':>7}{'by process':>16}{'turns':>7}  answers"
    )


def line(row: Row) -> str:
    spread = f"{min(row['process_ratios']):.3f} to {max(row['process_ratios']):.3f}"
    answers = ""
    if "agrees" in row:
        answers = f"within {row['difference']:.1e}" if row["difference"] else "equal"
        answers = answers if row["agrees"] else "WRONG"
    return (
        f"{row['workload']:28}{_duration(row['seconds']):>14}{_duration(row['their_seconds']):>14}"
        f"{row['ratio']:7.3f}{spread:>16}{row['turns']:7}  {answers}"
    )
