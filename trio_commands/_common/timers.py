"""Many things that are each due at some time. The caller supplies the clock."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")
MOST_STALE = 16  # The heap may hold this many stale timers, plus one for each live timer.


class Timers(Generic[T]):
    """Each thing has at most one timer. `earliest` may be too early, but is never too late."""

    def __init__(self) -> None:
        self.earliest = inf
        self._heap: list[tuple[float, int, T]] = []
        self._live: dict[T, int] = {}  # The ticket of each thing's current timer.
        self._tickets = itertools.count()

    def __len__(self) -> int:
        return len(self._heap)

    def set(self, thing: T, time: float) -> None:
        self._live[thing] = ticket = next(self._tickets)
        heappush(self._heap, (time, ticket, thing))
        self._tidy()

    def cancel(self, thing: T) -> None:
        if self._live.pop(thing, None) is not None:
            self._tidy()

    def pop_due(self, now: float) -> Iterator[T]:
        while self.earliest <= now:
            _, ticket, thing = heappop(self._heap)
            is_live = self._live.get(thing) == ticket
            if is_live:
                del self._live[thing]
            self._tidy()
            if is_live:
                yield thing

    def _tidy(self) -> None:
        """A heap cannot remove from its middle, so stale timers are swept out now and then."""
        if len(self._heap) > 2 * len(self._live) + MOST_STALE:
            self._heap = [timer for timer in self._heap if self._live.get(timer[2]) == timer[1]]
            heapify(self._heap)
        self.earliest = self._heap[0][0] if self._heap else inf
