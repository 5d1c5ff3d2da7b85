"""Which TensorRT can put a plugin in a network, and what it needs for that."""

import ctypes
import os
import sys
from pathlib import Path

from .tensorrt_values import TensorRT

# The parser of TensorRT-RTX opens its library by this name, which the wheel does not ship.
_RTX_LIBRARY = "libtensorrt_rtx.so"
_RTX_PARSES_PLUGINS = (1, 7)


def release(trt: TensorRT) -> tuple[int, ...]:
    return tuple(map(int, trt.__version__.split(".")[:2]))


def is_rtx(trt: TensorRT) -> bool:
    return trt.__name__ == "tensorrt_rtx"


def has_plugin_layers(trt: TensorRT) -> bool:
    """Whether its network takes them directly. TensorRT-RTX takes them only from its parser."""
    return hasattr(getattr(trt, "INetworkDefinition", None), "add_plugin_v3")


def parses_plugins(trt: TensorRT) -> bool:
    """In a process that was started with `parser_environment`."""
    return has_plugin_layers(trt) or (is_rtx(trt) and release(trt) >= _RTX_PARSES_PLUGINS)


def why_no_plugins(trt: TensorRT) -> str | None:
    """None if a network of this process can hold a plugin."""
    if not parses_plugins(trt):
        return (
            f"{trt.__name__} {trt.__version__} cannot put a plugin in a network; use build-engine, "
            "full TensorRT, or TensorRT-RTX 1.7 or later"
        )
    try:
        if is_rtx(trt):
            ctypes.CDLL(_RTX_LIBRARY)
    except OSError:
        return (
            f"the parser of TensorRT-RTX needs {_RTX_LIBRARY}; use build-engine --plan, or make a "
            f"link of that name to {_rtx_library()} in a folder that is on LD_LIBRARY_PATH when "
            "the program starts"
        )
    return None


def parser_environment(trt: TensorRT, folder: Path) -> dict[str, str]:
    """The variables that a new process needs to parse plugins. It uses `folder` while it runs."""
    if not is_rtx(trt) or (library := _rtx_library()) is None:
        return {}
    (folder / _RTX_LIBRARY).symlink_to(library)
    path = (str(folder), os.environ.get("LD_LIBRARY_PATH"))
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, path))}


def _rtx_library() -> Path | None:
    """None without NVIDIA's wheel. Its other packages bring the name that the parser wants."""
    folders = getattr(sys.modules.get("tensorrt_rtx_libs"), "__path__", ())
    return next((path for at in folders for path in Path(at).glob(f"{_RTX_LIBRARY}.*")), None)
