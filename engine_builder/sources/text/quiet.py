"""The libraries' warnings and graph dumps are for their developers. `--verbose` shows them."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

from transformers.utils import logging as theirs

_LIBRARIES = ("torch", "onnxscript", "onnx_ir", "transformers", "sentence_transformers")

logger = logging.getLogger("serrate")


@contextmanager
def libraries_quiet() -> Iterator[None]:
    with ExitStack() as stack:
        if not logger.isEnabledFor(logging.DEBUG):
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            # torch gives many of its loggers a level of their own.
            known = list(logging.root.manager.loggerDict)
            inner = [name for name in known if name.partition(".")[0] in _LIBRARIES]
            for each in map(logging.getLogger, {*_LIBRARIES, *inner}):
                if each.level or each.name in _LIBRARIES:
                    stack.callback(each.setLevel, each.level)
                    each.setLevel(logging.CRITICAL)
            if theirs.is_progress_bar_enabled():
                theirs.disable_progress_bar()
                stack.callback(theirs.enable_progress_bar)
        yield


@contextmanager
def prints_dropped() -> Iterator[None]:
    """When an export fails, PyTorch prints the graph that it had so far."""
    with ExitStack() as stack:
        if not logger.isEnabledFor(logging.DEBUG):
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(io.StringIO()))
        yield
