"""Holds the event loop back until a batch is on the GPU, so that the two then work together.

A launch gives up the GIL at each of its many small steps. A busy loop keeps it for milliseconds
each time, and the GPU idles meanwhile.
"""

import threading

# Merging and launching a full batch fits in this. One that takes longer is waiting for the GPU.
_SECONDS = 0.003


class HeadStart:
    """The loop starts a batch inside `with`, and the batch's thread calls `launched`."""

    def __init__(self) -> None:
        self._launched = threading.Event()

    def launched(self) -> None:
        self._launched.set()

    def __enter__(self) -> None:
        self._launched.clear()

    def __exit__(self, *exception: object) -> None:
        self._launched.wait(_SECONDS)
