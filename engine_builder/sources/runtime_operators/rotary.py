"""`RotaryEmbedding`, as ONNX and ONNX Runtime each define it.

(a, b) -> (a cos - b sin, a sin + b cos), for each pair of a head's first values
"""

from ...format.dims import is_static
from ...graph.ir import Node, Tensor
from ...graph.walk import Declined, is_constant
from ...graph.writer import Writer, operands
from .layers import Results


def standard_rotary(node: Node, write: Writer) -> Results:
    x, cos, sin, positions = operands(node, 4)
    if positions is None:
        waves = [write.along("Unsqueeze", table, [2]) for table in (cos, sin)]
    else:
        waves = waves_at(write, positions, cos, sin)
    return [_rotated_input(node, write, x, node.attrs.get("num_heads", 0), waves)]


def runtime_rotary(node: Node, write: Writer) -> Results:
    x, positions, cos, sin = operands(node, 4)
    options = node.attrs
    if options.get("is_packed_batching") or options.get("scale", 1) != 1:
        raise Declined
    if not is_static([x.shape[-1], cos.shape[-1]]):
        raise Declined
    if list(positions.shape) == [1]:
        # It is then the first position of every row.
        counted = write("Add", write.positions(x, len(x.shape) - 2), positions)
        positions = write.along("Unsqueeze", counted, [0])
    whole = x.shape[-1] // (2 * cos.shape[-1])
    heads = options.get("num_heads", 0) if options.get("rotary_embedding_dim") else whole
    return [_rotated_input(node, write, x, heads, waves_at(write, positions, cos, sin))]


def waves_at(write: Writer, positions: Tensor, *tables: Tensor) -> list[Tensor]:
    """The tables' rows at `[batch, length]` positions, with an axis for the heads."""
    if len(positions.shape) != 2 or any(len(table.shape) != 2 for table in tables):
        raise Declined
    for table in tables:
        # Every layer reads the same tables, which may take megabytes.
        if table.name not in write.tables:
            write.tables[table.name] = (
                write.editor.constant(table.values[:, None])
                if is_constant(table)
                else write.along("Unsqueeze", table, [1])
            )
    return [write("Gather", write.tables[table.name], positions) for table in tables]


def _rotated_input(node: Node, write: Writer, x: Tensor, heads: int, waves: list[Tensor]) -> Tensor:
    """`x` is `[batch, heads, length, size]` or `[batch, length, heads * size]`."""
    flat, width = len(x.shape) == 3, x.shape[-1]
    if (
        len(x.shape) not in (3, 4)
        or not is_static([width])
        or (flat and (not heads or width % heads))
    ):
        raise Declined
    size = width // heads if flat else width
    if (node.attrs.get("rotary_embedding_dim") or size) != 2 * waves[0].shape[-1]:
        raise Declined
    if flat:
        x = write("Reshape", x, write.int64([0, 0, heads, size]))
    else:
        x = write("Transpose", x, perm=[0, 2, 1, 3])
    x = rotated(write, x, waves, bool(node.attrs.get("interleaved")))
    if flat:
        return write("Reshape", x, write.int64([0, 0, width]))
    return write("Transpose", x, perm=[0, 2, 1, 3])


def rotated(write: Writer, x: Tensor, waves: list[Tensor], interleaved: bool) -> Tensor:
    """`x` is `[batch, length, heads, size]`."""
    (cos, sin), pairs, size = waves, waves[0].shape[-1], x.shape[-1]
    if not is_static([pairs, size]) or 2 * pairs > size:
        raise Declined

    def part(start: int, end: int, step: int = 1) -> Tensor:
        return write("Slice", x, *(write.int64([n]) for n in (start, end, 3, step)))

    if interleaved:
        a, b = part(0, 2 * pairs, 2), part(1, 2 * pairs, 2)
    else:
        a, b = part(0, pairs), part(pairs, 2 * pairs)
    parts = [
        write("Sub", write("Mul", a, cos), write("Mul", b, sin)),
        write("Add", write("Mul", a, sin), write("Mul", b, cos)),
    ]
    if interleaved:
        paired = write("Concat", *(write.along("Unsqueeze", p, [4]) for p in parts), axis=4)
        parts = [write("Reshape", paired, write.int64([0, 0, 0, 2 * pairs]))]
    parts += [part(2 * pairs, size)] if 2 * pairs < size else []
    return write("Concat", *parts, axis=3) if len(parts) > 1 else parts[0]
