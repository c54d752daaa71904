"""Pausing, skipping and locating a run that is in progress."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

import trio

from trio_commands._common.trio_thread import TrioThread, current_trio_thread
from trio_commands._common.workarounds.wakeup import Broadcast
from trio_commands.chains._context import NO_RESULT
from trio_commands.chains._watchdog import StepWatchdog, Watched


class Steerable(Watched, Protocol):
    """The part of a `Cursor` that steering uses. Importing `Cursor` would make a circle."""

    is_between_steps: bool
    skip_cancel_scope: trio.CancelScope | None

    @property
    def parent(self) -> Steerable | None: ...
    def check_after_step(self) -> None: ...


class Steering:
    """Whether a run is paused, and the cursors that a pause or a skip applies to.

    If a step calls another executor's `run`, that run shares this object. An `executor.run()`
    outside a `ChainRun` has no steering, and so pays nothing for it.

    `innermost`, `pause`, `resume` and `skip` work from any thread, even before the run starts.
    """

    def __init__(self) -> None:
        self.is_paused = False
        self.changed = Broadcast()  # Woken when a pause may have taken hold.
        # How many children each has. Wiretaps and background steps are left out.
        self.cursors: dict[Steerable, int] = {}
        self.running: set[Steerable] = set()  # The innermost cursors that are in a step.
        self.watchdog: StepWatchdog | None = None  # Only for a `ChainCommand`.
        self._trio_thread: TrioThread | None = None  # Known once the run has started.
        self._resumed = Broadcast()

    def innermost(self) -> list[Steerable]:
        """The innermost cursor of each branch."""
        return [cursor for cursor, children in self.cursors.copy().items() if not children]

    @property
    def holds_a_branch(self) -> bool:
        return self.is_paused and any(cursor.is_between_steps for cursor in self.cursors)

    def pause(self) -> None:
        self.is_paused = True
        self.check_after_steps()
        self._call(self.changed.wake)

    def check_after_steps(self) -> None:
        for cursor in list(self.cursors):
            cursor.check_after_step()

    def resume(self) -> None:
        self.is_paused = False
        self._call(self._resumed.wake)

    def skip(self) -> None:
        for cancel_scope in [cursor.skip_cancel_scope for cursor in self.innermost()]:
            if cancel_scope is not None:
                self._call(cancel_scope.cancel)

    def _call(self, fn: Callable[[], object]) -> None:
        if self._trio_thread is not None:  # Otherwise nothing waits to be told.
            self._trio_thread.call(fn)

    def enter(self, cursor: Steerable) -> None:
        self._trio_thread = self._trio_thread or current_trio_thread()
        self.cursors[cursor] = 0
        self._count(cursor, 0)
        self._count(cursor.parent, +1)
        if self.watchdog is not None:
            self.watchdog.enter(cursor, cursor.parent)

    def leave(self, cursor: Steerable) -> None:
        del self.cursors[cursor]
        self.running.discard(cursor)
        self._count(cursor.parent, -1)
        if self.watchdog is not None:
            self.watchdog.leave(cursor, cursor.parent)
        if self.is_paused:
            self.changed.wake()

    def _count(self, cursor: Steerable | None, more_children: int) -> None:
        if cursor is not None and cursor in self.cursors:
            self.cursors[cursor] += more_children
            is_running = not (self.cursors[cursor] or cursor.is_between_steps)
            (self.running.add if is_running else self.running.discard)(cursor)

    @contextmanager
    def between_steps(self, cursor: Steerable) -> Iterator[None]:
        """In this block the cursor runs no step, so `wait_paused` need not wait for it."""
        cursor.is_between_steps = True
        self._count(cursor, 0)
        self.changed.wake()
        try:
            yield
        finally:
            cursor.is_between_steps = False
            self._count(cursor, 0)

    async def wait_resumed(self) -> None:
        while self.is_paused:
            await self._resumed.wait()


async def skippable(cursor: Steerable, step: Awaitable[object]) -> object:
    """Await a step so that `skip` can cancel it. Returns its result, or `NO_RESULT`."""
    try:
        with trio.CancelScope() as cursor.skip_cancel_scope:
            result = await step
            if not cursor.skip_cancel_scope.cancel_called:
                return result
        return NO_RESULT
    finally:
        cursor.skip_cancel_scope = None
