"""An op declaration as a TensorRT `IPluginV3` and its creator.

Each TensorRT module has base classes of its own, so the methods live in plain classes that
`plugin_class` and `creator_class` join to them.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

import torch

from ..op import NAMESPACE, Op, Spec
from .tensorrt_call import Launch, PluginCall, carried, field_kinds, tensor_at
from .tensorrt_flavours import why_no_plugins
from .tensorrt_values import Dimensions, Fields, TensorRT, read_fields, torch_types, trt_type

VERSION = "1"

_failures = threading.local()


def take_plugin_error() -> BaseException | None:
    """The last exception that a plugin raised on this thread, once.

    TensorRT turns an exception into a return value, so ask after a call of its has failed.
    """
    return _failures.__dict__.pop("error", None)


def _keeps_error(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def guarded(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        # The bindings swallow KeyboardInterrupt too.
        except BaseException as error:
            _failures.error = error
            raise

    return guarded


@dataclass
class _Preparation:
    """What `Op.prepare` made of one engine's constants. The engine's contexts share it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    values: dict[str, Any] = field(default_factory=dict)
    ready: Any = None


class Plugin:
    trt: TensorRT

    def __init__(self, call: PluginCall, fields: Fields, preparation: _Preparation | None) -> None:
        for base in _plugin_bases(self.trt):
            base.__init__(self)
        self.call, self._fields, self._preparation = call, fields, preparation
        self._prepared: dict[str, Any] | None = None
        self.plugin_name, self.plugin_version = call.op.name, VERSION
        self.plugin_namespace = NAMESPACE
        self.num_outputs = call.op.output_count + call.size_count
        self.timing_cache_id = self.metadata_string = fields.text

    def get_capability_interface(self, type: Any) -> "Plugin":
        return self

    def clone(self) -> "Plugin":
        # Python never frees a clone that TensorRT has held, so clones share all that they can.
        return type(self)(self.call, self._fields, self._preparation)

    def attach_to_context(self, resource_context: Any) -> "Plugin":
        return self.clone()

    def destroy(self) -> None:
        """TensorRT is deleting the C++ half. The Python half stays, so empty it."""
        self._preparation = self._prepared = None
        # If Python did free it, the bindings would delete the C++ half a second time.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def get_fields_to_serialize(self) -> Any:
        return self._fields.collection

    def _wire_types(self) -> list[Any]:
        """Of the inputs, then of the outputs."""
        types = (*(operand.dtype for operand in self.call.operands), *self.call.output_types)
        return [trt_type(self.trt, carried(dtype)) for dtype in types]

    @_keeps_error
    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        types, count = self._wire_types(), len(self.call.operands)
        if list(input_types) != types[:count]:
            raise TypeError(
                f"the {self.call.op.name} plugin was given inputs of {_names(input_types)} but its "
                f"fields describe {_names(types[:count])}; the network must be strongly typed, "
                "and bool and uint8 must be cast to int32"
            )
        return types[count:]

    @_keeps_error
    def get_output_shapes(
        self, inputs: Sequence[Any], shape_inputs: Sequence[Any], expr_builder: Any
    ) -> list[Any]:
        if len(shape_inputs) != self.call.size_count:
            raise ValueError(
                f"the {self.call.op.name} plugin was given {len(shape_inputs)} shape inputs but "
                f"its fields describe {self.call.size_count}"
            )
        dims = Dimensions(self.trt, expr_builder)
        shapes = [[dims.wrap(shape[axis]) for axis in range(len(shape))] for shape in inputs]
        results = []
        for spec in self.call.outputs(shapes, [dims.wrap(value[0]) for value in shape_inputs]):
            results.append(self.trt.DimsExprs(len(spec.shape)))
            for axis, dim in enumerate(spec.shape):
                results[-1][axis] = dims.unwrap(dim)
        return results

    @_keeps_error
    def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
        desc = in_out[pos].desc
        return desc.format == self.trt.TensorFormat.LINEAR and desc.type == self._wire_types()[pos]

    @_keeps_error
    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        return self.call.workspace_bytes(
            [tuple(item.max) for item in inputs], [tuple(item.max) for item in outputs]
        )

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        # An exception here ends the build. One in `get_workspace_size` becomes a size of 0.
        self.get_workspace_size(inputs, outputs)

    # The bindings require these two. A plugin has one tactic, and `enqueue` is given the shapes.
    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        pass

    def set_tactic(self, tactic: int) -> None:
        pass

    @_keeps_error
    def enqueue(
        self,
        input_desc: Sequence[Any],
        output_desc: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        device, types = torch.device("cuda", torch.cuda.current_device()), torch_types(self.trt)

        def views(descs: Sequence[Any], addresses: Sequence[int]) -> list[torch.Tensor]:
            pairs = zip(descs, addresses, strict=True)
            return [tensor_at(at, Spec(tuple(d.dims), types[d.type]), device) for d, at in pairs]

        with _entered(stream), torch.no_grad():
            launch = Launch(
                self.call, views(input_desc, inputs), views(output_desc, outputs), workspace
            )
            launch.run(self._prepare(launch))

    def _prepare(self, launch: Launch) -> dict[str, Any]:
        shared, prepare = self._preparation, self.call.op.prepare
        capturing = torch.cuda.is_current_stream_capturing
        # A capture only records, so what it prepared would not exist until a replay.
        if self._prepared is None and shared and prepare and not capturing():
            with shared.lock:
                if shared.ready is None:
                    shared.values = prepare(*launch.arguments)
                    shared.ready = torch.cuda.current_stream().record_event()
            torch.cuda.current_stream().wait_event(shared.ready)
            self._prepared = shared.values
        return self._prepared or {}


class Creator:
    trt: TensorRT

    def __init__(self, op: Op) -> None:
        self.trt.IPluginCreatorV3One.__init__(self)
        self._op, self._kinds = op, field_kinds(op)
        self._fields = Fields(self.trt, {name: kind() for name, kind in self._kinds.items()})
        self.name, self.plugin_version, self.plugin_namespace = op.name, VERSION, NAMESPACE
        self.field_names = self._fields.collection

    @_keeps_error
    def create_plugin(self, name: str, field_collection: Any, phase: Any) -> Plugin:
        fields = read_fields(self._op.name, self._kinds, field_collection or ())
        call, building = PluginCall(self._op, fields), phase != self.trt.TensorRTPhase.RUNTIME
        if building and (reason := why_no_plugins(self.trt)):
            # Given a plugin that it cannot add, TensorRT-RTX's parser aborts the process.
            raise NotImplementedError(
                f"cannot add {name!r}, a call of {self._op.name} with {fields}: {reason}"
            )
        # The builder times plugins on arbitrary values, so it must prepare nothing.
        preparation = _Preparation() if call.can_prepare and not building else None
        return plugin_class(self.trt)(call, Fields(self.trt, fields), preparation)


def _plugin_bases(trt: TensorRT) -> tuple[type, ...]:
    return (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)


@cache
def plugin_class(trt: TensorRT) -> type[Plugin]:
    return type("SerratePlugin", (Plugin, *_plugin_bases(trt)), {"trt": trt})  # pyright: ignore


@cache
def creator_class(trt: TensorRT) -> type[Creator]:
    return type("SerrateCreator", (Creator, trt.IPluginCreatorV3One), {"trt": trt})  # pyright: ignore


def _entered(stream: int) -> AbstractContextManager:
    if stream == torch.cuda.current_stream().cuda_stream:
        return nullcontext()
    # Both 0 and 1 name the legacy default stream, which PyTorch cannot wrap as an external one.
    return torch.cuda.stream(
        torch.cuda.default_stream() if stream in (0, 1) else torch.cuda.ExternalStream(stream)
    )


def _names(types: Sequence[Any]) -> str:
    return ", ".join(dtype.name for dtype in types)
