"""A released import path, for the classes of `engine.config`. The code is in `format/`."""

from .format.config import *  # noqa: F403
