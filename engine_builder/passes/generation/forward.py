"""Reads a graph as the forward pass of one sequence with no padding, which generation must match.

The batch becomes 1, masks become ones, and position ids count from 0.
"""

from typing import NamedTuple

from ...errors import BuildError
from ...format.dims import symbol
from ...format.dtypes import INT64
from ...format.markers import DECODER_IDS, IDS, INPUT_LEN, LOGITS, SEQ_LEN
from ...graph.edit import Editor, redirect, tidy
from ...graph.ir import Graph, Tensor
from ...graph.walk import names
from ...report import listed

_REMEDY = (
    f"export the forward pass with no past, from {IDS} (and {DECODER_IDS} if it has an encoder) "
    f"to {LOGITS}"
)


class Forward(NamedTuple):
    """The token ids, each `[1, length]`."""

    source: Tensor | None
    target: Tensor


def read_forward(graph: Graph) -> Forward:
    """Leaves the graph with these inputs alone, and with the logits as its one output."""
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    if (first := inputs.get(IDS)) is None:
        raise BuildError(f"the model's inputs are {listed([*inputs])}, with no {IDS!r}; {_REMEDY}")
    forward = Forward(first, inputs[DECODER_IDS]) if DECODER_IDS in inputs else Forward(None, first)
    for ids, length in zip(forward, (INPUT_LEN, SEQ_LEN), strict=True):
        if ids is None:
            continue
        if ids.dtype.kind != "i" or len(ids.shape) != 2 or isinstance(ids.shape[1], int):
            raise BuildError(
                f"input {ids.name!r} is {ids.dtype} {ids.shape} but must be token ids of "
                "[batch, length], with a dynamic length; export the model with dynamic shapes"
            )
        if isinstance(ids.shape[0], int) and ids.shape[0] != 1:
            raise BuildError(
                f"input {ids.name!r} has a fixed batch of {ids.shape[0]}; export the model with a "
                "dynamic batch, or one of 1"
            )
        ids.shape = [1, symbol(length)]
    graph.inputs, graph.outputs = [ids for ids in forward if ids is not None], [_logits(graph)]
    editor = Editor(graph)
    for ids in (ids for ids in graph.inputs if ids.dtype != INT64):
        own, readers, ids.dtype = ids.dtype, list(ids.outputs), INT64
        redirect(ids, editor.cast(ids, own), readers)
    for name in sorted(inputs.keys() - set(names(graph.inputs))):
        ids = forward.target if name.startswith("decoder_") else first
        redirect(inputs[name], _implied(editor, inputs[name], ids))
    tidy(graph)
    return forward


def _logits(graph: Graph) -> Tensor:
    named = [t for t in graph.outputs if t.name == LOGITS or len(graph.outputs) == 1]
    if not named:
        raise BuildError(
            f"the model's outputs are {listed(names(graph.outputs))}, with no {LOGITS!r}; {_REMEDY}"
        )
    return named[0]


def _implied(editor: Editor, tensor: Tensor, ids: Tensor) -> Tensor:
    """The value that an input other than token ids has for one whole sequence."""
    if tensor.name.endswith("attention_mask") and len(tensor.shape) == 2:
        values = editor.constant(1, tensor.dtype)
    elif tensor.name.endswith("position_ids") and len(tensor.shape) == 2:
        bounds = [editor.size(dim) for dim in (0, ids.shape[1], 1)]
        values = editor.cast(editor.add("Range", bounds, INT64, ids.shape[1:]), tensor.dtype)
    else:
        raise BuildError(f"generation has no value for input {tensor.name!r}; {_REMEDY}")
    return editor.add("Expand", [values, editor.sizes(ids.shape)], tensor.dtype, ids.shape)
