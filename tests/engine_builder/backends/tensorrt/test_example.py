import subprocess
import sys
from pathlib import Path

import pytest
from support import plans
from support.tensorrt import needs_any

EXAMPLE = Path(__file__).parents[4] / "examples" / "tensorrt_plugins.py"


@needs_any
def test_the_examples_model_becomes_a_plan_with_its_plugin(parser):
    assert b"float32:2,size,size" in parser.call(plans.example_plan, EXAMPLE)


@needs_any
@pytest.mark.gpu
def test_the_example_gives_the_same_bias_as_the_cpu():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("largest difference from the CPU: 0.0\n")
