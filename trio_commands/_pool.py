"""Reusing command objects that are costly to make."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.callables import check_plain
from trio_commands._common.quantities import check_count
from trio_commands._common.trio_thread import TrioThread, current_trio_thread
from trio_commands._processor.rules.job import NEW
from trio_commands._processor.rules.state import FINISHED
from trio_commands._processor.running.command import Command
from trio_commands._processor.running.kinds import CallbackCommand

C = TypeVar("C", bound=Command[Any])


class CommandPool(Generic[C]):
    """Reuses command objects that are costly to make, and bounds how many exist.

    Most programs need none: a command is cheap. A pool works on one Trio thread at a time::

        pool = CommandPool(ReadBlock, size=4)
        async with pool.lease() as command:
            data = await processor.run(command)

    Args:
        factory: Returns a new `Command`. Called when the pool has no spare command to lend.
        size: The most commands that are in use at once.

    Raises:
        TypeError: `factory` is not a plain function.
        ValueError: `size` is below 1.
    """

    def __init__(self, factory: Callable[[], C], size: int) -> None:
        check_plain("factory", factory)
        self._factory = factory
        self._vacancies = trio.Semaphore(check_count("size", size))
        self._spare: list[C] = []
        self._lent: dict[int, C] = {}  # By id, since a dataclass may be unhashable.
        self._trio_thread: TrioThread | None = None

    @enable_ki_protection
    async def acquire(self) -> C:
        """Borrow a command. While all the commands are in use, callers wait in order.

        The command is `PENDING`, has no listeners or outcome, and its plain `on_reset` has run.

        Raises:
            TypeError: The factory did not return a new `Command`.
        """
        self._require_trio_thread("pool.acquire")
        await self._vacancies.acquire()
        return self._lend()

    @enable_ki_protection
    def acquire_nowait(self) -> C:
        """Like `acquire`, but never waits.

        Raises:
            trio.WouldBlock: All the commands are in use.
            TypeError: The factory did not return a new `Command`.
        """
        self._require_trio_thread("pool.acquire_nowait")
        self._vacancies.acquire_nowait()
        return self._lend()

    @enable_ki_protection
    def release(self, command: C) -> None:
        """Give a command back. If it is still queued or running, the pool waits for its end.

        The pool replaces a command that was cancelled or timed out while it ran, since a late
        callback may still hold that command. The same goes for a `CallbackCommand` that was aborted
        while it ran.

        Args:
            command: What `acquire` returned.

        Raises:
            RuntimeError: The command is not on loan from this pool.
        """
        self._require_trio_thread("pool.release")
        if self._lent.pop(id(command), None) is None:
            raise RuntimeError(
                f"{command!r} is not on loan from this pool: release a command once, "
                "to the pool that it came from"
            )
        if command._job.phase is NEW or command.state.is_terminal:
            self._take_back(command)
        else:
            command._job.when_ended(lambda: self._take_back(command))

    def lease(self) -> AbstractAsyncContextManager[C, None]:
        """`acquire` a command for an `async with` block, and `release` it at the end."""
        return _Lease(self)

    def _require_trio_thread(self, method: str) -> None:
        if self._trio_thread is not None and (self._lent or not trio.lowlevel.in_trio_run()):
            self._trio_thread.require(method)
        elif trio.lowlevel.in_trio_run():
            self._trio_thread = current_trio_thread()

    def _lend(self) -> C:
        try:
            command = self._spare.pop() if self._spare else self._make()
            command._renew()
            command.on_reset()
        except BaseException:
            self._vacancies.release()
            raise
        self._lent[id(command)] = command
        return command

    def _make(self) -> C:
        command = self._factory()
        if not isinstance(command, Command) or id(command) in self._lent:
            raise TypeError(f"factory must return a new Command each time, not {command!r}")
        check_plain("on_reset", command.on_reset)
        return command

    def _take_back(self, command: C) -> None:
        # A late callback may still hold a command that was cut off, and would end its next use.
        if not (command.started and _was_cut_off(command)):
            self._spare.append(command)
        self._vacancies.release()


def _was_cut_off(command: Command[Any]) -> bool:
    if isinstance(command, CallbackCommand):
        return command.state is not FINISHED
    return command.cancel_requested


class _Lease(Generic[C]):
    def __init__(self, pool: CommandPool[C]) -> None:
        self._pool = pool

    @enable_ki_protection
    async def __aenter__(self) -> C:
        self._command = await self._pool.acquire()
        return self._command

    # Not `async def`: if Ctrl-C landed between the call of this method and the await of its result,
    # the command would never be released.
    @enable_ki_protection
    def __aexit__(self, *_: object) -> Coroutine[Any, Any, None]:
        self._pool.release(self._command)
        return _nothing()


async def _nothing() -> None:
    pass
