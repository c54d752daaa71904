"""The watchdog of a `ChainCommand`, which guards each step and not the whole chain.

A timer for each step would make a plain step ten times as slow. So a step only notes when it began,
and each branch has one timer, which may ring early:

    steps   |-- a --|-- b --|------- c hangs -------
    timer   set                 rings, and is       rings: c has had its whole time
                                set again for c

A branch is *excused* while it runs no step of its own: while a block inside it runs, while a pause
or a backoff holds it, and while `with_timeout` has taken over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Protocol

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.alarm import Alarm
from trio_commands._common.timers import Timers


class Watched(Protocol):
    """The part of a `Cursor` that the watchdog uses. Importing `Cursor` would make a circle."""

    since: float  # When its current step began, or its wait for a predicate or a loop's value.
    excuses: int

    @property
    def path(self) -> str: ...


class _Outside:
    """Stands for the run while it has no cursor. The outermost cursor excuses it."""

    def __init__(self, since: float) -> None:
        self.since, self.excuses, self.path = since, 0, "the wait for its last wiretaps"


class StepWatchdog:
    def __init__(self, seconds: float, on_expiry: Callable[[str], None]) -> None:
        self.seconds = seconds
        self.now = trio.lowlevel.current_clock().current_time
        self.on_expiry = on_expiry  # It is given the path of the step that hung.
        self._outside = _Outside(self.now())
        self._branches: set[Watched] = {self._outside}
        self._timers = Timers[Watched]()
        self._alarm = Alarm(shield=True)  # A step may hang on after its command is cancelled.
        self._is_stopped = False

    @property
    def deadline(self) -> float:
        starts = (branch.since for branch in list(self._branches) if not branch.excuses)
        return min(starts, default=inf) + self.seconds

    def enter(self, branch: Watched, parent: Watched | None) -> None:
        self._excuse(parent or self._outside)
        self._branches.add(branch)
        self._watch_afresh(branch)

    def leave(self, branch: Watched, parent: Watched | None) -> None:
        self._branches.remove(branch)
        self._timers.cancel(branch)
        self._end_excuse(parent or self._outside)

    @contextmanager
    def excusing(self, branch: Watched | None) -> Iterator[None]:
        """This block does not count, and the branch's time starts afresh after it."""
        self._excuse(branch := branch or self._outside)
        try:
            yield
        finally:
            self._end_excuse(branch)

    def _excuse(self, branch: Watched) -> None:
        self.lap(branch)
        branch.excuses += 1

    def _end_excuse(self, branch: Watched) -> None:
        branch.excuses -= 1
        self._watch_afresh(branch)

    def lap(self, branch: Watched) -> None:
        """One wait has ended, and the next begins. As with a command, the watchdog wins a tie."""
        began, branch.since = branch.since, self.now()
        if branch.since >= began + self.seconds and not branch.excuses:
            self.on_expiry(branch.path)

    def reset(self, seconds: float | None, caller: Watched | None) -> None:
        """A step's heartbeat is for its own branch. Any other, or a new interval, is for all."""
        is_from_step = seconds is None and caller is not None and caller in self._branches
        branches = [caller] if caller and is_from_step else list(self._branches)
        for branch in branches:
            self.lap(branch)
        self.seconds = self.seconds if seconds is None else seconds
        for branch in branches:
            self._watch_afresh(branch)

    @enable_ki_protection
    async def keep_watch(self) -> None:
        while not self._is_stopped:
            self._alarm.ring_by(self._timers.earliest)
            await self._alarm.wait()
            for branch in self._timers.pop_due(now := self.now()):
                if now < (due := branch.since + self.seconds):
                    self._timers.set(branch, due)
                elif not branch.excuses:  # Otherwise `_end_excuse` sets its timer again.
                    self.on_expiry(branch.path)

    def stop(self) -> None:
        self._is_stopped = True
        self._timers.cancel(self._outside)
        self._alarm.ring_by(-inf)

    def _watch_afresh(self, branch: Watched) -> None:
        branch.since = self.now()
        if not branch.excuses:
            self._timers.set(branch, due := branch.since + self.seconds)
            self._alarm.ring_by(due)
