"""Pausing, skipping and locating a run that is in progress."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Protocol

import trio

from trio_commands._common.trio_thread import TrioThread
from trio_commands._common.wakeup import Broadcast
from trio_commands.chains._context import NO_RESULT


class Steerable(Protocol):
    """The part of a `Cursor` that steering uses. That class imports this module."""

    is_held: bool
    skip_cancel_scope: trio.CancelScope | None

    @property
    def parent(self) -> Steerable | None: ...
    def check_after_step(self) -> None: ...


class Steering:
    """The pause of a `ChainRun`, and the cursors that it applies to.

    Runs that its steps call share it. A plain `executor.run()` has none, and pays nothing for it.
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

    async def hold(self, cursor: Steerable) -> None:
        cursor.is_held = True
        self.changed.wake()
        try:
            while self.is_paused:
                await self._resumed.wait()
        finally:
            cursor.is_held = False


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
