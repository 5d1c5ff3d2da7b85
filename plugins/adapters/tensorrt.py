"""Puts every op in TensorRT's plugin registry. Importing this module does not import TensorRT."""

import importlib
import importlib.util
import sys
import threading
from collections.abc import Sequence
from typing import Any

from ..op import NAMESPACE, OPS
from .tensorrt_call import Operand, fields_from_arguments
from .tensorrt_flavours import has_plugin_layers, release
from .tensorrt_plugin import VERSION, creator_class, take_plugin_error
from .tensorrt_values import Fields, TensorRT

__all__ = ["Operand", "create_plugin", "register_plugins", "take_plugin_error"]

# The bindings before 10.16 predate NumPy 2, and read a text field as its first letter repeated.
OLDEST = {"tensorrt": (10, 16), "tensorrt_rtx": (1, 4), "tensorrt_lean": (10, 16)}

_lock = threading.Lock()
# The registry holds bare pointers, so the creators live as long as the process.
_creators: dict[TensorRT, dict[str, Any]] = {}


def import_tensorrt(names: Sequence[str] = tuple(OLDEST)) -> TensorRT:
    """The first of these modules that is imported already, or else the first that is installed."""
    # Any folder of that name on the path has a spec, but no origin.
    found = [name for name in names if name in sys.modules] or [
        name for name in names if getattr(importlib.util.find_spec(name), "origin", None)
    ]
    if not found:
        raise ModuleNotFoundError(
            "TensorRT is not installed; run `pip install '.[tensorrt]'` or "
            "`pip install '.[tensorrt-rtx]'` in a Serrate checkout"
        )
    return importlib.import_module(found[0])


def register_plugins(trt: TensorRT = None) -> dict[str, Any]:
    """Register a creator for every op, in the namespace `tensorrt_llm`. A second call is harmless.

    `trt` is the TensorRT module to use; by default, the one that the program has imported.
    Returns the creators by op name.
    """
    trt = trt or import_tensorrt()
    oldest = OLDEST.get(trt.__name__, (10, 16))
    if release(trt) < oldest:
        raise RuntimeError(
            f"{trt.__name__} is version {trt.__version__} but must be at least "
            f"{oldest[0]}.{oldest[1]}; upgrade it"
        )
    with _lock:
        creators, registry = _creators.setdefault(trt, {}), trt.get_plugin_registry()
        for name, op in OPS.items():
            if name in creators:
                continue
            creator = creator_class(trt)(op)
            if not registry.register_creator(creator, NAMESPACE):
                raise RuntimeError(
                    f"another library has registered the plugin {NAMESPACE}::{name}, version "
                    f"{VERSION}; deregister its creator, or use that library in another process"
                )
            creators[name] = creator
        return dict(creators)


def create_plugin(name: str, *arguments: Any, trt: TensorRT = None) -> Any:
    """A plugin for `network.add_plugin_v3`, or to `enqueue` yourself, from the op's arguments.

    Give an `Operand` for each tensor, and for a size an int, or `...` to make it a shape input.
    """
    trt = trt or import_tensorrt()
    creators = register_plugins(trt)
    if name not in creators:
        raise ValueError(f"there is no op {name!r}; the ops are {', '.join(sorted(creators))}")
    fields = Fields(trt, fields_from_arguments(OPS[name], arguments))
    building = has_plugin_layers(trt)
    phase = trt.TensorRTPhase.BUILD if building else trt.TensorRTPhase.RUNTIME
    return creators[name].create_plugin(name, fields.collection, phase)
