"""Joins the encoder and the decoder that Optimum exports into one forward pass."""

from pathlib import Path

from ...errors import BuildError
from ...format.markers import DECODER_IDS, IDS, MASK
from ...graph.edit import redirect, tidy
from ...graph.ir import Graph
from ...graph.walk import names
from ...report import listed
from ..text.vetting import has_weights

ENCODER_FILE, DECODER_FILES = "encoder_model.onnx", ("decoder_model.onnx", "model.onnx")
_STATES = "encoder_hidden_states"


def exported_files(name: str) -> list[Path]:
    """The encoder's file, if any, and the decoder's. Empty for a hub name or PyTorch's weights."""
    if has_weights(name):
        return []
    for place in (Path(name), Path(name, "onnx")):
        if decoder := next((place / n for n in DECODER_FILES if (place / n).is_file()), None):
            return [path for path in (place / ENCODER_FILE, decoder) if path.is_file()]
        if found := sorted(path.name for path in place.glob("*.onnx")):
            raise BuildError(
                f"{str(place)!r} holds {listed(found)} but no {' or '.join(DECODER_FILES)}; "
                "export the model with a task that does not end in -with-past"
            )
    return []


def join(encoder: Graph, decoder: Graph) -> Graph:
    """Both graphs are used up."""
    states = next((tensor for tensor in decoder.inputs if tensor.name == _STATES), None)
    if states is None or encoder.opset != decoder.opset:
        raise BuildError(
            f"the decoder has opset {decoder.opset} and the inputs {listed(names(decoder.inputs))} "
            f"but needs {_STATES!r} and the encoder's opset, {encoder.opset}; export both again"
        )
    inputs = set(names(encoder.inputs))
    for item in (*encoder.nodes, *encoder.tensors().values()):
        item.name = item.name if item.name in inputs else f"encoder/{item.name}"
    for tensor in decoder.inputs:
        tensor.name = {IDS: DECODER_IDS, MASK: f"decoder_{MASK}"}.get(tensor.name, tensor.name)
    redirect(states, encoder.outputs[0])
    decoder.inputs = [*encoder.inputs, *(t for t in decoder.inputs if t is not states)]
    decoder.nodes = [*encoder.nodes, *decoder.nodes]
    tidy(decoder)
    return decoder
