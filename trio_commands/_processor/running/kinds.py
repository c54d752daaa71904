"""The kinds of command besides a plain subclass: those ended by a callback, and functions."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from trio.lowlevel import disable_ki_protection

from trio_commands._common.callables import check_callable, is_awaitable, name_of
from trio_commands._common.calling import call_user
from trio_commands._common.errors import is_cancellation
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.rules.state import CANCELLED, FINISHED, RUNNING, WATCHDOG, State
from trio_commands._processor.running.command import Command

T = TypeVar("T")
NO_RESULT: Any = object()  # Returned by a body whose return does not decide its command's ending.


class CallbackCommand(Command[T]):
    """A command whose `on_execute`, plain or async, only starts the work. `finish` ends it.

    Use this for a vendor's library that calls back when it is done, perhaps on another thread::

        class Move(CallbackCommand[int]):
            def on_execute(self):
                stage.move(to=10, done=self.finish)

            def on_cancel(self):
                stage.stop()
    """

    def on_execute(self) -> Any:
        """Start the work, and arrange for `finish` or `abort` to be called."""
        raise NotImplementedError

    def on_cancel(self) -> Awaitable[None] | None:
        """Override this, plain or async, to stop the foreign operation after a cancel or timeout.

        The hook is shielded, and has a fresh watchdog. Commands that the hook runs pass a halt. If
        the hook raises or runs out of time, the error is logged.
        """

    def finish(self, value: T | None = None) -> None:
        """End the command as `FINISHED`, unless its ending is decided. Works from any thread.

        Args:
            value: The command's result.
        """
        if (job := self._job).state is RUNNING:
            job.call_soon(job.signal, FINISHED, value)

    async def _perform(self) -> Any:
        job = self._job
        job.wakeup = Wakeup()
        try:
            await call_user(self.on_execute)
            while job.verdict is None:
                await job.wakeup.wait()
        except BaseException as error:
            # A cancellation after `finish` is dropped, to keep the value. Trio raises it again.
            if not (job.verdict is FINISHED and is_cancellation(error)):
                raise
        return NO_RESULT

    def _hook_after(self, verdict: State | None) -> Callable[[], object] | None:
        if verdict is CANCELLED or verdict is WATCHDOG:
            return self.on_cancel
        return super()._hook_after(verdict)


class LambdaCommand(CallbackCommand[T]):
    """A `CallbackCommand` made from a function.

    Args:
        fn: Called with the command, to start the work. It may be async.
    """

    def __init__(self, fn: Callable[[LambdaCommand[T]], object]) -> None:
        check_callable("LambdaCommand's argument", fn)
        self._fn = fn

    def on_execute(self) -> Any:
        """Call `fn(self)`."""
        return self._fn(self)

    def _default_name(self) -> str:
        return name_of(self._fn)


class FunctionCommand(Command[T]):
    """An async function and its arguments. Made by the processor, never by users."""

    __slots__ = ("_args", "_fn")
    __setattr__ = object.__setattr__  # It has no options as attributes, so spare the check.
    _fn: Callable[..., Awaitable[T]]
    _args: tuple[object, ...]

    def _default_name(self) -> str:
        return name_of(self._fn)

    @disable_ki_protection
    async def _perform(self) -> T:
        work = self._fn(*self._args)
        if not is_awaitable(work):
            raise TypeError(not_async(self._fn))
        return await work


def not_async(fn: object) -> str:
    return (
        f"{name_of(fn)} is a plain function, and a command needs an async one. Define it with "
        f"`async def`; or, if it blocks, pass `trio.to_thread.run_sync, {name_of(fn)}`"
    )
