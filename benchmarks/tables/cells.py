"""Looks up results and formats them as the cells of a table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..harness.job import Row
from ..harness.results import Results, is_wrong
from ..models.encoders import SIZES, Workload

Parts = Mapping[str, Results]
Lines = Iterator[Sequence[str]]

_NONE = "n/a"


def number(value: float | None, unit: float = 1, digits: int = 0) -> str:
    return _NONE if value is None else f"{value / unit:,.{digits}f}"


def quotient(top: float | None, bottom: float | None, digits: int = 2) -> str:
    return number(None if top is None or not bottom else top / bottom, digits=digits)


def field(row: Row | None, key: str, unit: float = 1, digits: int = 0) -> str:
    return number(row.get(key) if row else None, unit, digits)


def error_of(row: Row | None) -> str:
    return f"{row['error']:.1e}" if row and "error" in row else _NONE


def workloads_in(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row["workload"] for row in rows if "workload" in row))


def best_us(row: Row | None) -> float | None:
    """A peer's time is the better of its graph and its plain call."""
    return None if row is None else min(row["median_us"], row["called_us"])


def fastest(results: Results, workload: str, contender: str, **fields: object) -> Row | None:
    """A contender's best row with a right answer: stock TensorRT has one for each profile."""
    rows = results.where(workload=workload, contender=contender, **{"stage": None} | fields)
    return min((r for r in rows if not is_wrong(r)), key=lambda r: r["median_us"], default=None)


def median_us(results: Results, workload: str, contender: str, **fields: str) -> float | None:
    row = fastest(results, workload, contender, **fields)
    return None if row is None else row["median_us"]


def floor_us(results: Results, model: str, workload: Workload) -> float | None:
    rates = {row["ceiling"]: row["per_second"] for row in results.rows if "ceiling" in row}
    if not {"matrix", "copy"} <= rates.keys():
        return None
    size = SIZES[model]
    computing, moving = workload.flops(size), workload.least_bytes(size)
    return 1e6 * max(computing / rates["matrix"], moving / rates["copy"])
