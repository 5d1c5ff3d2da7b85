import re
import subprocess
import sys
from pathlib import Path

import pytest

# What torch 2.16 dropped, and a platform for which Triton has no build.
WITHOUT_TORCHSCRIPT_OR_TRITON = """
import sys
sys.modules["triton"] = None
import torch, torch.onnx
for module, names in [
    (torch.jit, ["script", "trace", "save", "load"]), (torch.onnx, ["register_custom_op_symbolic"])
]:
    for name in names:
        vars(module).pop(name, None)

import serrate.plugins
ones = torch.ones(2, 1, 4)
out = torch.ops.tensorrt_llm.jagged_attention(ones, ones, ones, torch.tensor([0, 2]))
assert torch.equal(out, ones)

# TensorRT-LLM, imported later, defines the default overload of this name.
theirs = torch.library.Library("tensorrt_llm", "FRAGMENT")
theirs.define("relative_attention_bias(Tensor a, Tensor b, int c, int d) -> ()")
"""


def test_works_without_torchscript_and_triton_and_leaves_room_for_tensorrt_llm():
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_TORCHSCRIPT_OR_TRITON], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["broadcast.md", "lanes.md", "sparsity.md"])
def test_the_example_on_a_familys_page_meets_its_own_assertion(name):
    page = (Path(__file__).parents[2] / "docs" / name).read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "assert " in code
    exec(code, {})


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "ops.md").read_text()
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    assert names["out"].isfinite().all()
