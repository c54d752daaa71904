"""`asynccontextmanager`, with Ctrl-C kept out of `contextlib` too."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Generic, ParamSpec, TypeVar, cast

import trio
from trio.lowlevel import (
    ParkingLot,
    Task,
    add_parking_lot_breaker,
    current_task,
    enable_ki_protection,
    remove_parking_lot_breaker,
    spawn_system_task,
)

from trio_commands._common.nurseries import wait_for_children
from trio_commands._common.trio_thread import current_trio_thread

T = TypeVar("T")
P = ParamSpec("P")
PATIENCE_WITH_ORPHANS = 60.0  # Seconds.


def protected_block(
    fn: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T, Any]]:
    """If Ctrl-C landed in `contextlib`, the generator would never resume to close its nurseries."""
    make = asynccontextmanager(enable_ki_protection(fn))

    @functools.wraps(fn)
    def open_block(*args: P.args, **kwargs: P.kwargs) -> _Protected[T]:
        return _Protected(make(*args, **kwargs))

    return open_block


class _Protected(Generic[T]):
    """Keeps Ctrl-C out of a block's entry and exit, and closes a block that was abandoned.

    A task can end inside a block, as after a `yield` in a generator. Trio then cancels the block's
    nurseries, and reports the mistake. But our tasks are shielded, and if any of them outlives the
    run, Trio raises an internal error in place of the user's error.
    """

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager
        self._nurseries: list[trio.Nursery] = []
        self._has_left: trio.Event | None = None

    @enable_ki_protection
    async def __aenter__(self) -> T:
        current_trio_thread()  # Outside Trio, its error names the cure.
        self._task = task = current_task()
        outside = len(task.child_nurseries)
        value = await self._manager.__aenter__()
        self._nurseries = task.child_nurseries[outside:]
        add_parking_lot_breaker(task, cast(ParkingLot, self))  # Trio's one hook for a task's end.
        return value

    @enable_ki_protection
    async def __aexit__(self, *ending: Any) -> bool | None:
        if self._has_left is not None:
            with trio.CancelScope(shield=True):
                await self._has_left.wait()
            return False
        self._has_left = trio.Event()
        try:
            return await self._manager.__aexit__(*ending)
        finally:
            self._has_left.set()
            with suppress(RuntimeError):  # The task has ended.
                remove_parking_lot_breaker(self._task, cast(ParkingLot, self))

    def break_lot(self, _task: Task) -> None:
        """Trio calls this as the task ends. The cleanup is a system task, so the run waits."""
        with suppress(RuntimeError):  # The run is ending already.
            spawn_system_task(self._close_abandoned)

    async def _close_abandoned(self) -> None:
        with trio.CancelScope(shield=True):
            with suppress(BaseException):  # Each cancel scope complains that this is another task.
                await self.__aexit__(GeneratorExit, GeneratorExit(), None)
            await wait_for_children(self._nurseries, PATIENCE_WITH_ORPHANS)
