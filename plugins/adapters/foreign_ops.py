"""Other libraries' ops, exported as ours. Their eager and compiled calls stay their own.

Both exporters are told by the op's name, so its library may be imported before or after this one.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from ..compat import recording_mode, schema_of, script_is_none, script_list_items
from ..op import Op
from .onnx_node import emit, script_node, script_scalar
from .traced_scalars import is_symbolic

_INT64 = 7


class Exporter(Protocol):
    """What a translation may write, with either exporter."""

    def call(self, op: Op, *arguments: Any) -> Any: ...
    def combine(self, operator: str, left: Any, right: Any) -> Any:
        """`operator` is "Add" or "Mul"."""

    def rows(self, tensor: Any) -> Any: ...
    def total(self, offsets: Any, given: Any) -> Any:
        """The last offset as a size, which the caller may have `given`."""

    def unchanged(self, name: str) -> Any:
        """An argument, to be returned as it is."""

    def constant(self, name: str) -> Any:
        """The number that this argument holds in every run, or None if it may vary."""


# translate(exporter, **arguments) gives the op's result. It raises `ValueError` for what we lack.
Translation = Callable[..., Any]


def register_foreign_op(name: str, translate: Translation) -> None:
    torch.library.register_torch_dispatch(
        name, recording_mode(), partial(_dispatch, name, translate)
    )
    if register := getattr(torch.onnx, "register_custom_op_symbolic", None):

        def symbolic(graph: Any, *values: Any) -> Any:
            exporter = _Script(name, graph, values)
            return _translated(name, translate, exporter, exporter.arguments)

        register(name, symbolic, 1)


def _translated(name: str, translate: Translation, exporter: Exporter, arguments: Any) -> Any:
    try:
        return translate(exporter, **arguments)
    except ValueError as error:
        raise ValueError(f"{name} cannot be exported: {error}") from None


def _dispatch(
    name: str, translate: Translation, mode: Any, op: Any, types: Any, args: Any, kwargs: Any
) -> Any:
    """The default exporter's last trace meets each op in this mode, and so does torch.compile."""
    if not torch.onnx.is_in_onnx_export():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    defaults = {argument.name: argument.default_value for argument in schema_of(name).arguments}
    arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    with mode:
        return _translated(name, translate, _Default(arguments), arguments)


class _Default:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments

    def call(self, op: Op, *arguments: Any) -> Any:
        return emit(op, op.with_defaults(arguments))[0]

    def combine(self, operator: str, left: Any, right: Any) -> Any:
        return getattr(torch, operator.lower())(left, right)

    def rows(self, tensor: Any) -> Any:
        return tensor.shape[0]

    def total(self, offsets: Any, given: Any) -> Any:
        if given is None:
            raise ValueError("total_L is None; pass the number of rows, such as values.shape[0]")
        return given

    def unchanged(self, name: str) -> Any:
        return self._arguments[name]

    def constant(self, name: str) -> Any:
        return None if is_symbolic(value := self._arguments[name]) else value


class _Script:
    """The `dynamo=False` exporter. An argument is a value of its graph, or a list of them."""

    def __init__(self, name: str, graph: Any, values: Sequence[Any]) -> None:
        self._graph, self._values, self.arguments = graph, values, {}
        declared = schema_of(name).arguments
        self._positions = {argument.name: index for index, argument in enumerate(declared)}
        for argument, value in zip(declared, values, strict=True):
            self.arguments[argument.name] = self._read(argument, value)

    def _read(self, argument: Any, value: Any) -> Any:
        if script_is_none(value):
            return None
        if argument.type.kind() != "ListType":
            return value
        is_fixed = value.node().kind() == "onnx::Constant"
        return value.node().t("value").tolist() if is_fixed else script_list_items(value)

    def call(self, op: Op, *arguments: Any) -> Any:
        given = [
            self._size(value) if parameter.kind == "size" else value
            for parameter, value in zip(op.parameters, op.with_defaults(arguments), strict=True)
        ]
        return script_node(self._graph, op, given)

    def combine(self, operator: str, left: Any, right: Any) -> Any:
        return self._graph.op(operator, left, right)

    def rows(self, tensor: Any) -> Any:
        return self._graph.op("Gather", self._graph.op("Shape", tensor), self._size(0))

    def total(self, offsets: Any, given: Any) -> Any:
        # A trace freezes the size that it was given, so a constant cannot be trusted.
        if given is None or given.node().kind() == "onnx::Constant":
            return self._graph.op("Gather", offsets, self._size(-1))
        return given

    def unchanged(self, name: str) -> Any:
        return self._values[self._positions[name]]

    def constant(self, name: str) -> Any:
        return script_scalar(self._graph, self._positions[name])

    def _size(self, value: Any) -> Any:
        if isinstance(value, int):
            return self._graph.op("Constant", value_t=torch.tensor(value))
        return self._graph.op("Cast", value, to_i=_INT64)
