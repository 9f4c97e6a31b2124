"""How long a solve may go on: a count of work, and a clock only if the caller asks for one."""

import math
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import TypeVar

T = TypeVar("T")
_ITEMS_PER_CHECK = 256


class OutOfTime(Exception):
    """The time limit has passed."""


class Budget:
    """Work is counted in units of about one addition and comparison of a table entry.

    Steps that only improve a solution or a bound stop when it is `spent`. The clock stops any step.
    """

    def __init__(self, work: float = math.inf, seconds: float = math.inf) -> None:
        self.timed_out = False
        self.on_tick: Callable[[], None] = lambda: None
        self.work, self._max_work, self._allowance, self._seconds = 0.0, work, work, seconds
        self._deadline = monotonic() + seconds

    @property
    def seconds_left(self) -> float:
        """The time until the limit, or `inf`."""
        return self._deadline - monotonic()

    @property
    def spent(self) -> bool:
        """Whether the work is used up."""
        return self.work >= self._max_work

    @property
    def fraction(self) -> float:
        """The share of the work or of the time that is gone, whichever is larger."""
        clock = 1 - self.seconds_left / self._seconds if self._seconds < math.inf else 0.0
        return min(1.0, max(self.work / self._max_work, clock))

    def renew(self) -> None:
        """Allow as much work again as at the start."""
        self._max_work = self.work + self._allowance

    def spend(self, work: float) -> None:
        """Count `work`, and raise `OutOfTime` if the time limit has passed."""
        self.work += work
        self.on_tick()
        if self.seconds_left <= 0:
            self.timed_out = True
            raise OutOfTime

    def each(self, items: Iterable[T], work: float = 4_000) -> Iterator[T]:
        """Yield `items`, spending `work` on each; the default is a few calls of NumPy."""
        for index, item in enumerate(items, 1):
            if index % _ITEMS_PER_CHECK == 0:
                self.spend(work * _ITEMS_PER_CHECK)
            yield item
