"""The chart of the Flan-T5-base-size encoder that the README shows."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ..harness.results import Results
from ..models.encoders import WORKLOADS
from .cells import Parts, floor_us, median_us
from .models import TORCH_ENGINE

# Label, part, contender and colour.
_BARS = (
    ("torch.compile + CUDA graph, bf16", "encoder", "torch.compile", "#8c959f"),
    ("TensorRT on the stock file, fp16", "tensorrt", "stock tensorrt", "#8c959f"),
    ("Serrate, TensorRT backend, fp16", "tensorrt", "serrate tensorrt fp16", "#54aeff"),
    ("Serrate, torch backend, bf16", "encoder", TORCH_ENGINE, "#0550ae"),
    ("Hardware floor", "encoder", None, "#d0d7de"),
)


def draw_chart(parts: Parts, path: Path) -> None:
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    panels = figure.subplots(1, len(WORKLOADS), sharey=True, squeeze=False)[0]
    machine = parts.get("tensorrt", Results({}, [])).machine
    rtx = any("rtx" in package for package in machine.get("versions", ()))
    for axes, workload in zip(panels, WORKLOADS, strict=True):
        for label, part, contender, colour in _BARS:
            results = parts.get(part, Results({}, []))
            time = (
                floor_us(results, "t5-base", workload)
                if contender is None
                else median_us(results, workload.name, contender)
            )
            name = label.replace("TensorRT", "TensorRT-RTX") if rtx else label
            bars = axes.barh(name, (time or 0) / 1e3, color=colour)
            text = "n/a" if time is None else f"{time / 1e3:.{2 if time < 1e4 else 1}f}"
            axes.bar_label(bars, [text], padding=3)
        axes.set_title(workload.name, loc="left", fontsize=11)
        axes.margins(x=0.25)
        axes.set_xticks([])
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    gpu = parts["encoder"].machine["gpu"]
    figure.suptitle(f"Encoder of Flan-T5-base size on {gpu}: milliseconds by batch x length")
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "serrate"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
