"""Pausing, skipping and locating a run that is in progress."""

from __future__ import annotations

from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Protocol

import trio

from trio_commands._common.trio_thread import TrioThread
from trio_commands._common.workarounds.wakeup import Broadcast
from trio_commands.chains._context import NO_RESULT


class Steerable(Protocol):
    """The part of a `Cursor` that steering uses. Importing `Cursor` would make a circle."""

    is_between_steps: bool
    skip_cancel_scope: trio.CancelScope | None

    @property
    def parent(self) -> Steerable | None: ...
    def check_after_step(self) -> None: ...


class Steering:
    """Whether a `ChainRun` is paused, and the cursors that a pause or a skip applies to.

    If a step calls another executor's `run`, that run shares this object. An `executor.run()`
    outside a `ChainRun` has no steering, and so pays nothing for it.

    `innermost`, `pause`, `resume` and `skip` work from any thread.
    """

    def __init__(self, trio_thread: TrioThread) -> None:
        self.is_paused = False
        self.changed = Broadcast()  # Woken when a pause may have taken hold.
        self.cursors: dict[Steerable, None] = {}  # Not those of wiretaps and background steps.
        self._trio_thread = trio_thread
        self._resumed = Broadcast()

    def innermost(self) -> list[Steerable]:
        """The innermost cursor of each branch."""
        cursors = list(self.cursors)
        parents = {cursor.parent for cursor in cursors}
        return [cursor for cursor in cursors if cursor not in parents]

    def pause(self) -> None:
        self.is_paused = True
        for cursor in list(self.cursors):
            cursor.check_after_step()
        self._trio_thread.call(self.changed.wake)

    def resume(self) -> None:
        self.is_paused = False
        self._trio_thread.call(self._resumed.wake)

    def skip(self) -> None:
        for cancel_scope in [cursor.skip_cancel_scope for cursor in self.innermost()]:
            if cancel_scope is not None:
                self._trio_thread.call(cancel_scope.cancel)

    def leave(self, cursor: Steerable) -> None:
        del self.cursors[cursor]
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
