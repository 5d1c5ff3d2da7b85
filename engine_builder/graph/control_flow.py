"""Control flow as closed nodes, so that no pass needs to know of subgraphs.

A closed node is in `CONTROL_DOMAIN`. Its inputs are the operator's own, then every outer value and
weight that its bodies read. The attribute `node` holds the original as bytes, and there the bodies
call those values `outer_0`, `outer_1` and so on. This is part of the engine format.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ...plugins.op import NAMESPACE
from ..errors import BuildError
from ..format.dtypes import FP32, INT64
from .ir import Node
from .walk import describe, present

CONTROL_DOMAIN = "serrate.control"
_OPERATORS = ("If", "Loop", "Scan", "SequenceMap")
_NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
_PLAIN_CONSTANTS = {"value_float": FP32, "value_floats": FP32}
_PLAIN_CONSTANTS |= {"value_int": INT64, "value_ints": INT64}


def is_control(node: Node) -> bool:
    return node.domain == CONTROL_DOMAIN


def attributes_of(proto: NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in proto.attribute}


def bodies_of(proto: NodeProto) -> dict[str, GraphProto]:
    return {item.name: item.g for item in proto.attribute if item.type == AttributeProto.GRAPH}


def inner_nodes(proto: NodeProto) -> Iterator[NodeProto]:
    for body in bodies_of(proto).values():
        for inner in body.node:
            yield inner
            yield from inner_nodes(inner)


def standard_nodes(model: onnx.ModelProto) -> list[NodeProto]:
    """Those of ONNX's own domain, in bodies too."""
    return [n for top in model.graph.node for n in (top, *inner_nodes(top)) if not n.domain]


def stored_node(node: Node) -> NodeProto:
    proto = NodeProto.FromString(node.attrs["node"].values.tobytes())
    held = [item.t for inner in (proto, *inner_nodes(proto)) for item in inner.attribute]
    held += [tensor for body in all_bodies(proto) for tensor in body.initializer]
    if any(tensor.data_location == TensorProto.EXTERNAL for tensor in held):
        raise BuildError(
            f"{describe(node)} has an attribute that is stored in another file; save the model "
            "with only its weights outside"
        )
    return proto


def holds_plugins(node: Node) -> bool:
    return is_control(node) and any(n.domain == NAMESPACE for n in inner_nodes(stored_node(node)))


def operators_in(node: Node) -> set[str]:
    """Its own, and those of its bodies."""
    inner = inner_nodes(stored_node(node)) if is_control(node) else ()
    return {node.op, *(proto.op_type for proto in inner)}


def gives_containers(node: Node) -> bool:
    """Whether it is control flow with a sequence or an optional among its results."""
    if not is_control(node):
        return False
    proto = stored_node(node)
    values = [v for body in bodies_of(proto).values() for v in body.output]
    kinds = {value.type.WhichOneof("value") for value in values}
    # PyTorch's default exporter declares no type for the list that a loop appends to.
    lists = {n.output[0] for n in inner_nodes(proto) if n.op_type == "SequenceInsert"}
    appends = any(value.name in lists for value in values)
    return node.op == "SequenceMap" or appends or bool(kinds - {None, "tensor_type"})


def close_control_flow(graph: GraphProto) -> None:
    for node in graph.node:
        if not bodies_of(node):
            continue
        if node.domain not in ("", "ai.onnx") or node.op_type not in _OPERATORS:
            raise BuildError(
                f"{node.op_type} {node.name!r} holds a subgraph, which only "
                f"{', '.join(_OPERATORS)} may; export one forward pass of the model"
            )
        _close(node, graph)


def _close(node: NodeProto, graph: GraphProto) -> None:
    captured: dict[str, str] = {}
    stem = next(filter(None, node.output))

    def capture(name: str) -> str:
        return captured.setdefault(name, f"outer_{len(captured)}")

    def lift(weight: TensorProto) -> str:
        graph.initializer.append(weight)
        name = graph.initializer[-1].name = f"{stem}/weight_{len(graph.initializer)}"
        return capture(name)

    for key, body in bodies_of(node).items():
        _rename(body, f"{key}/", capture, lift)
    stored = numpy_helper.from_array(np.frombuffer(node.SerializeToString(), np.uint8))
    del node.attribute[:]
    node.attribute.append(helper.make_attribute("node", stored))
    node.input.extend(captured)
    node.domain = CONTROL_DOMAIN


def opened_node(node: Node, widened: bool) -> NodeProto:
    """The original operator, reading and writing the node's present tensors."""
    proto = stored_node(node)
    given, own = [tensor.name for tensor in node.inputs], len(proto.input)
    proto.name, proto.input[:], proto.output[:] = node.name, given[:own], []
    proto.output.extend(tensor.name for tensor in node.outputs)
    outer = {f"outer_{index}": name for index, name in enumerate(given[own:])}
    for body in bodies_of(proto).values():
        _rename(body, f"{present(node.outputs)[0].name}/", outer.__getitem__, None)
    if widened:
        _widen(proto)
    return proto


def _rename(
    body: GraphProto,
    prefix: str,
    outer: Callable[[str], str],
    lift: Callable[[TensorProto], str] | None,
) -> None:
    """Put `prefix` before the body's own names. `lift` takes each weight out, and names it."""
    made = {name for node in body.node for name in node.output}
    scope = {name: prefix + name for name in (*made, *(value.name for value in body.input))}
    scope[""] = ""
    if lift is not None:
        scope |= {weight.name: lift(weight) for weight in body.initializer}
        del body.initializer[:]
        for index, node in reversed(list(enumerate(body.node))):
            if (weight := constant_of(node)) is not None:
                scope[node.output[0]] = lift(weight)
                made.remove(node.output[0])
                del body.node[index]

    def renamed(name: str) -> str:
        return scope[name] if name in scope else outer(name)

    for index, node in enumerate(body.node):
        node.name = f"{prefix}{node.name or f'{node.op_type}_{index}'}"
        node.input[:], node.output[:] = [*map(renamed, node.input)], [*map(renamed, node.output)]
        for key, nested in bodies_of(node).items():
            _rename(nested, f"{prefix}{index}/{key}/", renamed, lift)
    for value in body.input:
        value.name = renamed(value.name)
    for index, value in enumerate(body.output):
        name, value.name = value.name, renamed(value.name)
        if name not in made:
            # ONNX Runtime wants each result to come from a node of its own.
            copy = f"{prefix}result/{index}"
            body.node.append(helper.make_node("Identity", [value.name], [copy], copy))
            value.name = copy
        made.discard(name)
    # The outer graph's dimensions are renamed, so these names could come to mean other sizes.
    del body.value_info[:]
    for value in (*body.input, *body.output):
        for dim in _tensor_type(value.type).shape.dim:
            dim.ClearField("dim_param")


def constant_of(node: NodeProto) -> TensorProto | None:
    if node.op_type != "Constant" or node.domain or len(node.attribute) != 1:
        return None
    (item,) = node.attribute
    if item.name in _PLAIN_CONSTANTS:
        values = np.asarray(helper.get_attribute_value(item), _PLAIN_CONSTANTS[item.name])
        return numpy_helper.from_array(values)
    return item.t if item.name == "value" else None


def all_bodies(proto: NodeProto) -> list[GraphProto]:
    return [body for node in (proto, *inner_nodes(proto)) for body in bodies_of(node).values()]


def _tensor_type(kind: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    field = kind.WhichOneof("value")
    is_container = field in ("sequence_type", "optional_type")
    return _tensor_type(getattr(kind, str(field)).elem_type) if is_container else kind.tensor_type


def _widen(proto: NodeProto) -> None:
    for body in all_bodies(proto):
        for value in (*body.input, *body.output):
            if (kind := _tensor_type(value.type)).elem_type in _NARROW:
                kind.elem_type = TensorProto.FLOAT
    for node in inner_nodes(proto):
        for item in node.attribute:
            if item.t.data_type in _NARROW:
                item.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(item.t).astype(FP32)))
            elif item.name in ("to", "dtype") and not node.domain and item.i in _NARROW:
                item.i = TensorProto.FLOAT
