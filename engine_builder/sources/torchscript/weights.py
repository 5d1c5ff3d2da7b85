"""Takes a large module's weights past PyTorch's exporter, which holds up to three copies of each.

Asked for no weights, it makes each an input, named as in the module's state.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch

from ...errors import BuildError
from ...graph.control_flow import inner_nodes
from ...graph.conversions import array_from_tensor
from ...graph.files import append_weight, external_tensor

_DATA = "weights.data"
# The exporter copies a standard operator's weights twice to infer its shapes, and no other's.
_HIDDEN = "serrate_table"


@contextmanager
def tables_hidden(opset: int) -> Iterator[None]:
    """For the block, a lookup reads its table through a node that the exporter does not know."""
    exporter: Any = torch.onnx
    exporter.register_custom_op_symbolic("aten::embedding", _embedding, opset)
    try:
        yield
    finally:
        exporter.unregister_custom_op_symbolic("aten::embedding", opset)


def _embedding(graph: Any, table: Any, ids: Any, *for_training: Any) -> Any:
    hidden = graph.op(f"{_HIDDEN}::Identity", table)
    hidden.setType(table.type())
    return graph.op("Gather", hidden, ids)


def _reveal_tables(graph: onnx.GraphProto) -> None:
    nodes, tables = [*graph.node, *(n for node in graph.node for n in inner_nodes(node))], {}
    for node in nodes:
        if node.domain == _HIDDEN:
            node.domain, tables[node.output[0]] = "", node.input[0]
    for node in nodes:
        node.input[:] = [tables.get(name, name) for name in node.input]


def attach_weights(path: Path, module: Any, arguments: Container[str]) -> None:
    """Each input of the exported file that is no argument becomes a weight, in a file beside it."""
    model, state = onnx.load(path, load_external_data=False), module.state_dict()
    _reveal_tables(model.graph)
    with open(path.with_name(_DATA), "wb") as file:
        for index, value in reversed(list(enumerate(model.graph.input))):
            if value.name in arguments:
                continue
            # A weight that is named like an argument or an output gets a number after its name.
            name = value.name if value.name in state else value.name.rpartition(".")[0]
            if name not in state:
                raise BuildError(f"the export reads {value.name!r}, which the module does not hold")
            values = array_from_tensor(state[name])
            place = append_weight(file, _DATA, values)
            model.graph.initializer.append(external_tensor(value.name, values, place))
            del model.graph.input[index]
    path.write_bytes(model.SerializeToString())
