"""The context managers that a `ProcessorThread` holds open for other threads."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import Any, Generic, TypeVar

import outcome
import trio

from trio_commands._common.errors import is_cancellation, leaves
from trio_commands._common.events import opened_devices
from trio_commands._common.signals import guard
from trio_commands._common.trio_thread import TrioThread
from trio_commands._processor.rules.job import logger
from trio_commands._threads.calls import Call, Latch, deliver_due_cancellation

T = TypeVar("T")
LEFT_BY_AN_ERROR = "an error has ended the block of the ProcessorThread"
LEFT_ON_THE_LOOP = (
    "this block was left on its own ProcessorThread, as by a finalizer, and cannot wait there for "
    "the close: leave it on another thread"
)
LEFT_AT_EXIT = "the program is exiting"


class Entered:
    """An exit stack whose managers can be shown an error that arose on another thread."""

    def __init__(self) -> None:
        self.error: BaseException | None = None  # For all the managers.
        self._exit_error: BaseException | None = None  # For those that opened no device.
        self._stack = AsyncExitStack()
        self._in_progress = trio.CancelScope()  # Of the one that is being entered or left.
        self._is_leaving_a_device = False

    async def enter(self, manager: AbstractAsyncContextManager[Any], call: Call) -> None:
        """The call's cancel scope is around the manager, so must stay open for as long."""
        self._in_progress, devices = call.scope, set[str]()
        opened_devices.set(devices)
        try:
            if self.error is not None:
                return
            async with AsyncExitStack() as attempt:
                attempt.push(self._swallow_stand_in)
                attempt.enter_context(call.scope)
                value = await attempt.enter_async_context(manager)
                if not call.scope.cancel_called:
                    attempt.push(partial(self._begin_to_leave, call.scope, bool(devices)))
                    self._stack.push_async_exit(attempt.pop_all())
                    call.finish(outcome.Value(value))
        except Exception as error:
            call.finish(outcome.Error(error))
        finally:
            self._in_progress = trio.CancelScope()
            call.refuse()

    def fail(self, cause: BaseException) -> None:
        """Leave the managers with an error, and cancel the one that is being entered or left.

        The error only stands for `cause`, which its own thread is raising meanwhile.
        """
        if self.error is None:
            is_ctrl_c = isinstance(cause, KeyboardInterrupt)
            self.error = KeyboardInterrupt() if is_ctrl_c else RuntimeError(LEFT_BY_AN_ERROR)
            self.error.__cause__ = cause
            self._in_progress.cancel()

    def note_exit(self) -> None:
        """A device may finish its queue, but a chain could keep the interpreter for ever."""
        self._exit_error = RuntimeError(LEFT_AT_EXIT)
        if not self._is_leaving_a_device:
            self._in_progress.cancel()

    def _begin_to_leave(
        self, scope: trio.CancelScope, has_device: bool, kind: object, *_: object
    ) -> None:
        self._in_progress, self._is_leaving_a_device = scope, has_device
        error = self.error or (None if has_device else self._exit_error)
        if kind is None and error is not None:
            raise error

    def _swallow_stand_in(self, _: object, error: BaseException | None, __: object) -> bool:
        stand_ins = self.error, self._exit_error
        return error is not None and all(leaf in stand_ins for leaf in leaves(error))

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *details: Any) -> bool:
        return bool(await self._stack.__aexit__(*details))


class HostedBlock(Call):
    """One `thread.open`, which has a task of its own. As a `Call`, it stands for the leaving."""

    def __init__(self, trio_thread: TrioThread, manager: AbstractAsyncContextManager[Any]) -> None:
        super().__init__(trio_thread, lambda _: self._ask_to_leave())
        self.entered = Entered()
        self._owners_error: BaseException | None = None
        self.has_ended = trio.Event()
        self._manager = manager
        self._should_leave = trio.Event()
        self._is_awaited = False

    async def hold(self, entry: Call) -> None:
        try:
            async with self.entered:
                await self.entered.enter(self._manager, entry)
                if isinstance(entry.result, outcome.Value):
                    await self._should_leave.wait()
        except BaseException as error:
            if is_cancellation(error):
                raise
            if not self._is_awaited:
                logger.error("what a ProcessorThread had opened has failed", exc_info=error)
            self.finish(outcome.Error(error))
        finally:
            self.finish(outcome.Value(None))
            self.has_ended.set()

    def expect_to_leave(self, error: BaseException | None) -> None:
        self._owners_error = error
        if self._trio_thread.is_here and not self._trio_thread.is_in_parent_process:
            self.leave()
            raise RuntimeError(LEFT_ON_THE_LOOP)

    def leave(self) -> None:
        self._should_leave.set()

    def cancel(self, cause: BaseException) -> None:
        self.entered.fail(cause)
        self.leave()

    def _ask_to_leave(self) -> None:
        """On the owner's thread. A forked child has nothing to close, and nobody to wait for."""
        if self._trio_thread.is_in_parent_process:
            self.finish(outcome.Value(None))
        else:
            self._trio_thread.call(self._leave_for_owner)

    def _leave_for_owner(self) -> None:
        self._is_awaited = True
        if self._owners_error is not None:
            self.entered.fail(self._owners_error)
        self.leave()


class ThreadBlock(Generic[T]):
    """A context manager for both `with` and `async with`. Get one from `ProcessorThread.open`."""

    def __init__(self, entry: Call, block: HostedBlock, thread_has_ended: Latch) -> None:
        self._entry: Call | None = entry
        self._block = block
        self._thread_has_ended = thread_has_ended

    def __enter__(self) -> T:
        return self._take_entry().wait(self._thread_has_ended)  # type: ignore[no-any-return]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._block.expect_to_leave(error)
        self._block.wait(self._thread_has_ended)

    async def __aenter__(self) -> T:
        await deliver_due_cancellation()
        return await self._take_entry().wait_in_asyncio()  # type: ignore[no-any-return]

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._block.expect_to_leave(error)
        await self._block.wait_in_asyncio()

    def _take_entry(self) -> Call:
        entry, self._entry = self._entry, None
        if entry is None:
            raise RuntimeError("this block is used once: call thread.open(...) again")
        guard.update_handlers()  # A signal may have come free since the thread was made.
        return entry
