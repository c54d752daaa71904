"""What stands between one command and the next: a rest, called settling, and then recovery."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from math import inf

import trio

from trio_commands._common.events import new_id
from trio_commands._processor.rules.options import NO_OPTIONS
from trio_commands._processor.rules.queue import Queue


class Recovery:
    """One run of `recover`. It holds a turn as a job does, so that commands can nest in it."""

    options = NO_OPTIONS.replaced(is_exclusive=True)

    def __init__(self, queue: Queue, deadline: float) -> None:
        self.id = new_id()
        self.queue = queue  # The jobs that wait for this recovery.
        self.timer = trio.CancelScope(deadline=deadline)
        self.is_abandoned = False
        self.held_for = 0.0  # Seconds for which urgent commands have held up this recovery.
        self._held_at: float | None = None
        self._deadline = deadline

    def hold_timer(self, is_held: bool, now: float) -> None:
        """Stop or restart the clock of `recover_timeout`."""
        if is_held and self._held_at is None:
            self._held_at, self.timer.deadline = now, inf
        elif not is_held and self._held_at is not None:
            self.held_for += now - self._held_at
            self._held_at, self.timer.deadline = None, self._deadline + self.held_for

    def abandon(self) -> None:
        self.is_abandoned = True
        self.timer.cancel()


running_recovery: ContextVar[Recovery | None] = ContextVar("running_recovery", default=None)


class Gate:
    """All levels share one gate, since a device needs rest and recovery at any depth of nesting."""

    def __init__(self, recover: Callable[[], object] | None, recover_timeout: float) -> None:
        self.recover = recover
        self.recover_timeout = recover_timeout
        self.needs_recovery = False
        self.recoveries = 0
        self.recovery: Recovery | None = None  # The recovery that is running.
        # Nothing starts before this time. Reset to None once the scheduler has seen the time pass.
        self.settled_at: float | None = None
        self._rested_at = -inf  # The end of `delay_before_next`, which `hold_until` cannot shorten.

    def is_settling(self, now: float) -> bool:
        return self.settled_at is not None and now < self.settled_at

    def settle_until(self, time: float) -> None:
        self._rested_at = max(self._rested_at, time)
        self.settled_at = time if self.settled_at is None else max(self.settled_at, time)

    def hold_until(self, time: float) -> None:
        """Start nothing before `time`. This replaces an earlier hold, but shortens no rest."""
        self.settled_at = max(self._rested_at, time)

    def end_settling(self) -> None:
        self.settled_at, self._rested_at = None, -inf

    def require_recovery(self) -> None:
        self.needs_recovery = self.recover is not None

    def begin_recovery(self, queue: Queue, now: float) -> Recovery:
        # Cleared at the start, so that a `require_recovery` during this recovery still counts.
        self.needs_recovery = False
        self.recoveries += 1
        self.recovery = Recovery(queue, now + self.recover_timeout)
        return self.recovery
