"""A released import path. The code is in `sources/torchscript/`."""

from .sources.torchscript.export import source_from_module
from .sources.torchscript.module import SavedModule, is_torch_file

__all__ = ["SavedModule", "is_torch_file", "source_from_module"]
