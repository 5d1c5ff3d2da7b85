"""Takes a large module's weights past PyTorch's exporter, which holds up to three copies of each.

Asked for no weights, it makes each an input, named as in the module's state.
"""

from collections.abc import Container
from pathlib import Path
from typing import Any

import onnx

from ...errors import BuildError
from ...graph.conversions import array_from_tensor
from ...graph.files import append_weight, external_tensor

_DATA = "weights.data"


def attach_weights(path: Path, module: Any, arguments: Container[str]) -> None:
    """Each input of the exported file that is no argument becomes a weight, in a file beside it."""
    model, state = onnx.load(path, load_external_data=False), module.state_dict()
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
