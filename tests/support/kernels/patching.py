"""Functions for `op_worker.Worker.call` that reach what a plain launch at a small size cannot."""

from contextlib import ExitStack
from unittest.mock import patch


def with_constants(constants, function, *arguments):
    """Call `function` while constants under `serrate.plugins` have other values."""
    with ExitStack() as stack:
        for name, value in constants.items():
            stack.enter_context(patch(f"serrate.plugins.{name}", value))
        return function(*arguments)
