"""Bounds the memory that large requests hold together, from upload until their reply is read."""

from .errors import OverloadedError, TooLargeError

# Up to this size a request is not counted, so large ones cannot crowd out small ones.
FREE_BYTES = 64 * 1024
# One reply, and all requests together, may take these multiples of the largest body's size.
_REPLY_BODIES, _TOTAL_BODIES = 4, 16
_MIN_TOTAL_BYTES = 256 * 2**20
_RAISE_LIMIT = "start the server with a larger --max-body-size"


class MemoryBudget:
    """Only the event loop's thread may use it."""

    def __init__(self, max_body_size: int, held: memoryview | None = None, own: int = 0) -> None:
        """`held` has a count for each of the server's front ends, and this one writes `own`."""
        self.total = max(_TOTAL_BODIES * max_body_size, _MIN_TOTAL_BYTES)
        self.largest_reply = self.total * _REPLY_BODIES // _TOTAL_BODIES
        self._held, self._own = held or [0], own

    @property
    def taken(self) -> int:
        return sum(self._held)

    def take(self, size: int) -> None:
        """A negative size gives memory back."""
        # Adding before looking keeps two front ends from both taking the last of it.
        self._held[self._own] += size
        if size > 0 and self.taken > self.total:
            self._held[self._own] -= size
            raise OverloadedError(
                f"the requests under way hold {self.taken} bytes, and this one would take them "
                f"past the limit of {self.total}; try again later"
            )


class Reservation:
    """One request's part of the budget, which `close` gives back. `size` is what it holds now."""

    __slots__ = ("_budget", "_counted", "size")

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget, self._counted, self.size = budget, 0, 0

    def resize(self, size: int) -> None:
        budget, counted = self._budget, size if size > FREE_BYTES else 0
        if counted > budget.total:
            raise TooLargeError(
                f"the request would take {size} bytes of memory but the limit is {budget.total}; "
                f"send less in one request, or {_RAISE_LIMIT}"
            )
        if counted != self._counted:
            budget.take(counted - self._counted)
        self._counted, self.size = counted, size

    def has_room(self, size: int) -> bool:
        """Whether it could have that size now."""
        return self._budget.taken - self._counted + size <= self._budget.total

    def add(self, size: int) -> None:
        """A negative size gives memory back."""
        self.resize(self.size + size)

    def check_reply(self, size: int) -> None:
        """Refuses a reply that has at least this size, if that is too much."""
        if size > self._budget.largest_reply:
            raise TooLargeError(
                f"the reply would have at least {size} bytes but the limit is "
                f"{self._budget.largest_reply}; send fewer sequences in one request, ask for "
                f"fewer or binary outputs, or {_RAISE_LIMIT}"
            )

    def hand_over(self, size: int) -> "Reservation":
        """Gives back all but `size` bytes, which go to a reservation that outlives this one."""
        self.close()
        kept = Reservation(self._budget)
        kept.resize(size)
        return kept

    def close(self) -> None:
        self.resize(0)
