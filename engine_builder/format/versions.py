"""The versions of the packages that shape an engine."""

from functools import cache
from importlib.metadata import PackageNotFoundError, version

_PACKAGES = ("serrate", "torch", "triton", "onnx", "onnxruntime", "tensorrt", "tensorrt-rtx")


@cache
def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def installed_versions() -> dict[str, str]:
    return {package: found for package in _PACKAGES if (found := _version(package))}
