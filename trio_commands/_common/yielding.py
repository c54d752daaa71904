"""Yielding to the scheduler often enough to be fair, and no more: a yield costs microseconds.

Code that needs to know whether an `await` really waited puts a mark of its own in
`Task.custom_sleep_data` first. Trio documents that rescheduling a task clears that attribute.
"""

from __future__ import annotations

from collections.abc import Callable

from trio.lowlevel import cancel_shielded_checkpoint

MOST_WITHOUT_YIELDING = 128
CATCH_UP_TICKS = 10


async def let_others_catch_up() -> None:
    """Yield several times, so that a cancellation or an error can pass from task to task."""
    for _ in range(CATCH_UP_TICKS):
        await cancel_shielded_checkpoint()


class Pace:
    """Says when work that never waits should let other tasks run."""

    __slots__ = ("_done", "_due", "_interval", "_now")

    def __init__(self, now: Callable[[], float], interval: float) -> None:
        self._now = now
        self._interval = interval
        self.restart()

    def restart(self) -> None:
        """Note that other tasks have just had their chance."""
        self._done = 0
        self._due = self._now() + self._interval

    def is_due(self, done: int) -> bool:
        """Count `done` more pieces of work."""
        self._done += done
        return self._done >= MOST_WITHOUT_YIELDING or self._now() >= self._due
