"""Bounds the memory that large requests hold together, from upload to reply."""

from .errors import OverloadedError, TooLargeError

# Up to this size a request is not counted, so large ones cannot crowd out small ones.
_FREE_BYTES = 64 * 1024
# One reply, and all requests together, may take these multiples of the largest body's size.
_REPLY_BODIES, _TOTAL_BODIES = 4, 16
_MIN_TOTAL_BYTES = 256 * 2**20


class MemoryBudget:
    """Only the event loop's thread may use it."""

    def __init__(self, max_body_size: int) -> None:
        self.total = max(_TOTAL_BODIES * max_body_size, _MIN_TOTAL_BYTES)
        self.largest_reply = self.total * _REPLY_BODIES // _TOTAL_BODIES
        self.taken = 0


class Reservation:
    """One request's part of the budget, which `close` gives back."""

    __slots__ = ("_budget", "_size")

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._size = budget, 0

    def grow_to(self, size: int) -> None:
        if size <= _FREE_BYTES or size <= self._size:
            return
        budget = self._budget
        if budget.taken + size - self._size > budget.total:
            raise OverloadedError(
                f"the requests under way hold {budget.taken} bytes, and this one would take them "
                f"past the limit of {budget.total}; try again later"
            )
        budget.taken += size - self._size
        self._size = size

    def add_reply(self, size: int) -> None:
        """Reserve room for the outputs of several runs, which no limit of the engine bounds."""
        if size > self._budget.largest_reply:
            raise TooLargeError(
                f"the request needs several runs, whose outputs would have {size} bytes, but the "
                f"limit is {self._budget.largest_reply}; send fewer sequences in one request, or "
                "start the server with a larger --max-body-size"
            )
        self.grow_to(self._size + size)

    def close(self) -> None:
        self._budget.taken -= self._size
