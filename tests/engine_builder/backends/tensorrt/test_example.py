import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.tensorrt import needs_any, needs_rtx

from serrate.engine_builder.backends.tensorrt.library import library, shared_logger

EXAMPLE = Path(__file__).parents[4] / "examples" / "tensorrt_plugins.py"


@needs_rtx
def test_the_examples_model_reaches_the_creator_with_its_shape_inputs():
    """That is as far as TensorRT-RTX goes with a plugin layer."""
    if library().__version__.startswith("1.4."):
        pytest.skip("the parser of TensorRT-RTX 1.4 never looks for a plugin")
    plan_from_model = runpy.run_path(str(EXAMPLE))["plan_from_model"]
    scores, table = np.zeros((4, 5, 7), np.float32), np.zeros((4, 32), np.float32)
    with pytest.raises(NotImplementedError, match="float32:2,size,size'"):
        plan_from_model(scores, table, shared_logger(library()))


@needs_any
@pytest.mark.gpu
def test_the_example_gives_the_same_bias_as_the_cpu():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("largest difference from the CPU: 0.0\n")
