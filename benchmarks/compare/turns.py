"""Times the sides in turns, and reduces the turns to a ratio and its spread."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from statistics import fmean, median, stdev

from ..harness.job import Row

# Side -> process -> the seconds of each of its turns.
Times = Mapping[str, Sequence[Sequence[float]]]


def take_turns(turns: Mapping[str, Sequence[Callable[[], float]]], seconds: float) -> Times:
    """Processes of the same index run back to back, in an order that alternates.

    It stops before it would pass `seconds`, but not before every process has run in both orders.
    """
    times = {side: [[] for _ in takes] for side, takes in turns.items()}
    processes, start = len(next(iter(times.values()))), time.monotonic()
    for done in count():
        if done >= 2 * processes and (time.monotonic() - start) * (done + 1) / done > seconds:
            break
        lap, index = divmod(done, processes)
        for side in list(turns)[:: -1 if (lap + index) % 2 else 1]:
            times[side][index].append(turns[side][index]())
    return times


def compare(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> Row:
    """Dividing turn by turn cancels any drift of the machine that is slower than a turn.

    A process keeps its own speed for life, so the margin counts pairs of processes, not turns.
    """
    pairs = zip(ours, theirs, strict=True)
    ratios = [median(x / y for x, y in zip(a, b, strict=True)) for a, b in pairs]
    return {
        "seconds": median(map(median, ours)),
        "their_seconds": median(map(median, theirs)),
        "ratio": fmean(ratios),
        "margin": 2 * stdev(ratios) / len(ratios) ** 0.5,
        "process_ratios": ratios,
        "turns": sum(map(len, ours)),
    }


def heading(against: str) -> str:
    return (
        f"This checkout against {against!r}. A ratio above 1 means that it is slower.\n"
        f"{'':26}{'this, us':>10}{'other, us':>11}{'ratio':>7}{'+-':>7}{'by process':>16}"
        f"{'turns':>7}  answers"
    )


def line(row: Row) -> str:
    spread = f"{min(row['process_ratios']):.3f} to {max(row['process_ratios']):.3f}"
    answers = f"within {row['difference']:.1e}" if row["difference"] else "equal"
    return (
        f"{row['workload']:26}{row['seconds'] * 1e6:10,.1f}{row['their_seconds'] * 1e6:11,.1f}"
        f"{row['ratio']:7.3f}{row['margin']:7.3f}{spread:>16}{row['turns']:7}"
        f"  {answers if row['agrees'] else 'WRONG'}"
    )
