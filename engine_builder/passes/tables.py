"""Stores the rows of embedding-bag tables in int8 or int4, each with a scale and a bias."""

import numpy as np

from ...plugins.jagged.quantized_rows import quantize_table, trailer_bytes
from ...plugins.jagged.table_batched_embedding_bag import TABLE_BATCHED_EMBEDDING_BAG
from ..errors import BuildError
from ..format.dtypes import is_float
from ..graph.conversions import array_from_tensor, onnx_from_numpy, view_of
from ..graph.edit import Editor, tidy
from ..graph.ir import Graph, Node, Tensor
from ..graph.plugin_nodes import bag_tables, named_arguments
from ..graph.walk import Declined, describe, is_constant, readers, unique


def quantize_tables(graph: Graph, kind: str) -> list[str]:
    """`kind` is "int8" or "int4". Returns notes for the report."""
    editor, bits = Editor(graph), int(kind.removeprefix("int"))
    bags = [node for node in graph.nodes if bag_tables(node)]
    tables = unique(table for node in bags for table in bag_tables(node))
    packed, notes, before = {}, [], 0
    for table in tables:
        try:
            packed[table.name] = editor.constant(_packed(table, bits))
            before += table.values.nbytes
        except Declined as reason:
            notes.append(f"tables: {table.name!r} is left as it is, because {reason}")
    if not packed:
        why = notes[0].removeprefix("tables: ") if notes else "the model has no embedding bag"
        raise BuildError(f"--table-quantization has no table to store ({why}); leave it out")
    for node in bags:
        _read_packed(node, packed, bits, editor)
    tidy(graph)
    after = sum(table.values.nbytes for table in packed.values())
    sizes = f"{before / 1e6:,.1f} MB to {after / 1e6:,.1f} MB"
    return [f"tables: {len(packed)} of {len(tables)} in {kind}, from {sizes}", *notes]


def _packed(table: Tensor, bits: int) -> np.ndarray:
    if not is_constant(table) or not is_float(table.dtype):
        raise Declined("it is no constant of floats")
    for node in readers(table):
        if not bag_tables(node) or node.attrs.get("mode") == "max":
            raise Declined(f"{describe(node)} reads it other than by a sum or a mean of rows")
        has_bytes = any(is_constant(t) and not is_float(t.dtype) for t in bag_tables(node))
        if has_bytes and named_arguments(node)["bits"] != bits:
            raise Declined(f"{describe(node)} already reads rows of another width")
    width = table.shape[1]
    if width * bits // 8 + trailer_bytes(bits) >= width * table.dtype.itemsize:
        raise Declined(f"rows of width {width} would get no smaller")
    try:
        return array_from_tensor(quantize_table(view_of(table.values), bits))
    except ValueError as error:
        raise Declined(str(error).partition(";")[0].replace("table has", "it has")) from None


def _read_packed(bag: Node, packed: dict[str, Tensor], bits: int, editor: Editor) -> None:
    """A single bag becomes a batch of one table, as only that op reads such rows."""
    tables = bag_tables(bag)
    if (first := next((table for table in tables if table.name in packed), None)) is None:
        return
    for index, table in enumerate(tables):
        bag.inputs[index] = packed.get(table.name, table)
    bag.op = TABLE_BATCHED_EMBEDDING_BAG.name
    bag.attrs |= {"tables_count": len(tables), "bits": bits}
    if "dtype" not in bag.attrs:
        # The rows no longer say what type the result had.
        result, bag.outputs[0] = bag.outputs[0], editor.variable(first.dtype, None)
        editor.node("Cast", bag.outputs, [result], to=onnx_from_numpy(first.dtype))
