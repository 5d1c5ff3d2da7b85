"""`dense_to_jagged(dense, offsets, offsets[-1])` gets a size that follows from shapes.

Where another op divides rows by the same offsets, a run is refused unless they end at its last row.
"""

from ..analysis.jagged import divider_rule
from ..graph.ir import Node
from ..graph.plugin_nodes import named_arguments, op_of, set_argument
from ..graph.walk import origin, producer, scalar_of
from ..graph.writer import Writer


def settle_total_len(node: Node, write: Writer) -> None:
    """Call it before the node is annotated."""
    if node.op != "dense_to_jagged" or op_of(node) is None:
        return
    editor, (_, offsets, total) = write.editor, named_arguments(node).values()
    last = producer(origin(total), "Gather")
    if last is None or last.inputs[0] is not offsets or scalar_of(last.inputs[1]) != -1:
        return
    for reader in list(offsets.outputs):
        if (op := op_of(reader)) is None:
            continue
        given = named_arguments(reader)
        for name, values in op.offsets.items():
            rows = (given[values].shape or [None])[0] if given[name] is offsets else None
            if rows and divider_rule(editor.graph, offsets, rows) and editor.can_compute([rows]):
                set_argument(node, "total_len", write.size(rows))
                return
