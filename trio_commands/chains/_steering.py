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
        self.cursors: dict[Steerable, None] = {}  # Not those of wiretaps and background steps.
        self.watchdog: StepWatchdog | None = None  # Only for a `ChainCommand`.
        self._trio_thread: TrioThread | None = None  # Known once the run has started.
        self._resumed = Broadcast()

    def innermost(self) -> list[Steerable]:
        """The innermost cursor of each branch."""
        cursors = list(self.cursors)
        parents = {cursor.parent for cursor in cursors}
        return [cursor for cursor in cursors if cursor not in parents]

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
        self.cursors[cursor] = None
        if self.watchdog is not None:
            self.watchdog.enter(cursor, cursor.parent)

    def leave(self, cursor: Steerable) -> None:
        del self.cursors[cursor]
        if self.watchdog is not None:
            self.watchdog.leave(cursor, cursor.parent)
        if self.is_paused:
            self.changed.wake()

    @contextmanager
    def between_steps(self, cursor: Steerable) -> Iterator[None]:
        """In this block the cursor runs no step, so `wait_paused` need not wait for it."""
        cursor.is_between_steps = True
        self.changed.wake()
        try:
            yield
        finally:
            cursor.is_between_steps = False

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
