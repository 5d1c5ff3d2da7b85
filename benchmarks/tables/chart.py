"""The README's chart: four text models, each beside its strongest peer."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .cells import Parts
from .contests import HEADLINE, Contest, contests

_WORKLOADS = 4


def draw_chart(parts: Parts, path: Path) -> None:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    grid = figure.subplots(len(HEADLINE), _WORKLOADS, squeeze=False)
    for model, panels in zip(HEADLINE, grid, strict=True):
        for axes in panels:
            axes.set_axis_off()
        for axes, contest in zip(panels, contests(parts, model), strict=False):
            _draw_contest(axes, contest)
    gpu = parts["encoder"].machine["gpu"]
    figure.suptitle(f"Milliseconds on {gpu}, by model size and batch x length")
    # The same results give the same file, and text stays text.
    with matplotlib.rc_context({"svg.hashsalt": "serrate", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_contest(axes: Axes, contest: Contest) -> None:
    names = ("Serrate", contest.peer_name.strip("`"))
    times = [row["median_us"] / 1e3 for row in (contest.ours, contest.peer)]
    bars = axes.barh(names, times, color=("#0550ae", "#8c959f"))
    labels = [f"{time:.3g}  {name}" for time, name in zip(times, names, strict=True)]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    axes.set_title(f"{contest.model}, {contest.workload}", loc="left", fontsize=10)
    axes.set_xlim(0, 2.2 * max(times))
