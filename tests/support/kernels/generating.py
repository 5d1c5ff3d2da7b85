"""For `op_worker.Worker.call`: generates with the fusions, launchers and buckets of Hopper."""

from unittest.mock import patch

import numpy as np
import torch
from support.generation import pad_steps

from serrate.engine_builder import load_engine
from serrate.engine_builder.backends.plugin_step import plugin_step
from serrate.engine_builder.backends.pytorch import backend
from serrate.plugins.op import Op, allocate


def _launch(op, arguments, into, prepared, device):
    outputs = into or [each.fill_(torch.nan) for each in op.empty_outputs(arguments, device)]
    op.launch(outputs, allocate(op.scratch(*arguments), device), *arguments, **prepared)
    return outputs


def _gpu_step(node, device, *arguments, **options):
    return plugin_step(node, torch.device("cuda"), *arguments, **options)


def generate_as_on_hopper(folder, prompts, params):
    with (
        patch.object(backend, "target_of", lambda device: "hopper"),
        patch.object(backend, "plugin_step", _gpu_step),
        patch.object(Op, "run", _launch),
        patch("torch.cuda.is_current_stream_capturing", lambda: True),
        np.errstate(all="ignore"),
        load_engine(folder, "cpu") as engine,
    ):
        assert not engine.slow_steps()
        pad_steps(engine)
        return engine.generate(prompts, params)
