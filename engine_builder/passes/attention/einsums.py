"""Writes the two Einsums of an attention layer as the matmuls that the fusion looks for.

Einsum("bthd,bshd->bhts")  ->  MatMul(Transpose(q), Transpose(k))
"""

import re

from ...graph.edit import Editor, redirect, tidy
from ...graph.ir import Graph, Node, Tensor

_EQUATION = re.compile(r"([a-zA-Z]{4}),([a-zA-Z]{4})->([a-zA-Z]{4})")


def einsums_to_matmuls(graph: Graph) -> None:
    editor = Editor(graph)
    for node in [node for node in graph.nodes if node.op == "Einsum" and not node.domain]:
        found = _EQUATION.fullmatch(node.attrs["equation"].replace(" ", ""))
        shapes = [tensor.shape for tensor in (*node.inputs, *node.outputs)]
        # Scores and weights are square.
        if found and all(shapes) and any(shape[2] == shape[3] for shape in shapes):
            _replace(node, found.groups(), editor)
    tidy(graph)


def _replace(node: Node, terms: tuple[str, ...], editor: Editor) -> None:
    """The scores, or the weights, keep their order of axes, so that no transpose hides them."""
    (*letters, result), dtype = terms, node.outputs[0].dtype
    pairs = list(zip(letters, node.inputs, strict=True))
    shared, summed = set(letters[0]) & set(letters[1]), set("".join(letters)) - set(result)
    # Each operand has an axis of its own and three shared ones, of which one is summed.
    if [*map(len, (*map(set, terms), shared, summed))] != [4, 4, 4, 3, 1] or summed - shared:
        return
    (inner,) = summed
    # An Einsum may broadcast that one.
    if len({tensor.shape[term.index(inner)] for term, tensor in pairs}) > 1:
        return
    square = result if not shared & set(result[2:]) else max(letters, key=lambda t: t[3] == inner)
    pairs.sort(key=lambda pair: square[2] not in pair[0])
    lead = "".join(letter for letter in square if letter in shared - summed)
    (row,), (column,) = (set(term) - shared for term, _ in pairs)

    def ordered(term: str, tensor: Tensor, wanted: str) -> Tensor:
        order = [term.index(letter) for letter in wanted]
        return tensor if term == wanted else editor.transpose(tensor, order)

    left, right = ordered(*pairs[0], lead + row + inner), ordered(*pairs[1], lead + inner + column)
    made = lead + row + column
    shape = [node.outputs[0].shape[result.index(letter)] for letter in made]
    product = editor.add("MatMul", [left, right], dtype, shape)
    redirect(node.outputs[0], ordered(made, product, result))
