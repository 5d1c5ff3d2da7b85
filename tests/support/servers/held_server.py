"""`serve-engine` with runs that a test can hold up or break. The first argument is a folder.

Each run adds the top of its first input's first column to the file `runs`. It then waits
while `hold` exists. If `fault` exists, it fails as after an illegal access: on a GPU, a real one.
If `allocate` exists, a run of `dense` first allocates as many floats as its largest value says.

With `hold`, a model that generates stands still after its first step. `fault` fails its next.
"""

import sys
import time
from pathlib import Path

import torch

from serrate.engine_builder import Engine
from serrate.engine_builder.runtime.generation.scheduler import Scheduler
from serrate.server.cli import main
from serrate.server.core import engine_host

folder, real_run, real_step = Path(sys.argv.pop(1)), Engine.run, Scheduler.step


def break_if_asked(device):
    if (folder / "fault").exists():
        if device.type != "cuda":
            engine_host.sticky_cuda_error = lambda device: "device-side assert triggered"
            raise RuntimeError("CUDA error: device-side assert triggered")
        torch.zeros(1, device=device)[torch.tensor([9], device=device)]


def run(engine, inputs, **options):
    with open(folder / "runs", "a") as file:
        print(*next(iter(inputs.values()))[:8, 0].tolist(), file=file)
    while (folder / "hold").exists():
        time.sleep(0.005)
    break_if_asked(engine.device)
    if (folder / "allocate").exists() and engine.path.stem == "dense":
        torch.empty(int(inputs["x"].max()))
    return real_run(engine, inputs, **options)


def step(scheduler):
    break_if_asked(scheduler._model.device)
    if (folder / "hold").exists() and scheduler.running:
        time.sleep(0.005)
    else:
        real_step(scheduler)


Engine.run, Scheduler.step = run, step
sys.exit(main())
