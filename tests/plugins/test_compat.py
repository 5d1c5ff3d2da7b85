import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Triton does not mark its internals with an underscore.
TRITON_INTERNALS = re.compile(r"triton\.(knobs|runtime|compiler|backends)\b")
# Private attributes that are reached through an object, whose library the source does not show.
PRIVATE_ATTRIBUTES = {"_c", "_linear_pointwise", "_reorder_linear_weight"}


def private_uses(source):
    """The private names of torch and Triton in `source`, with import aliases resolved."""
    nodes = list(ast.walk(ast.parse(source)))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import):
            imported |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    names = set(imported.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            names.add(f"{imported.get(first, first)}.{rest}")
    return {
        name
        for name in names
        if re.match(r"(torch|triton)(?!\.ops\.tensorrt_llm)(\.\w+)*\._[^_]", name)
        or TRITON_INTERNALS.match(name)
        or name.rpartition(".")[2] in PRIVATE_ATTRIBUTES
    }


@pytest.mark.parametrize(
    ("source", "private"),
    [
        ("import torch\ntorch._C.parse_schema", True),
        ("import torch.cuda as gpu\ngpu._sleep(1)", True),
        ("from torch._dynamo import reset", True),
        ("from torch.onnx import symbolic_helper\nsymbolic_helper._is_none(x)", True),
        ("from triton import knobs", True),
        ("module._c.dump()", True),
        ("import torch\ntorch.__version__, torch.ops.tensorrt_llm._dense_to_jagged", False),
    ],
)
def test_the_search_tells_private_names_from_public_ones(source, private):
    assert bool(private_uses(source)) == private


@pytest.mark.parametrize("folder", ["plugins", "engine_builder", "server"])
def test_only_compat_uses_private_parts_of_torch_and_triton(folder):
    paths = set((ROOT / folder).rglob("*.py")) - {ROOT / "plugins" / "compat.py"}
    assert paths
    uses = {str(path.relative_to(ROOT)): private_uses(path.read_text()) for path in paths}
    assert {path: names for path, names in uses.items() if names} == {}
