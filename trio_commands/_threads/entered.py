"""The context managers that a `ProcessorThread` holds open for other threads."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from typing import Any

import outcome
import trio

from trio_commands._common.errors import leaves
from trio_commands._threads.calls import Call

LEFT_BY_AN_ERROR = "an error has ended the block of the ProcessorThread"


class Entered:
    """An exit stack whose managers can be shown an error that arose on another thread."""

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._stack = AsyncExitStack()
        self._in_progress = trio.CancelScope()  # Of the one that is being entered or left.

    async def enter(self, manager: AbstractAsyncContextManager[Any], call: Call) -> None:
        """The call's cancel scope is around the manager, so must stay open for as long."""
        self._in_progress = call.scope
        try:
            if self.error is not None:
                return
            async with AsyncExitStack() as attempt:
                attempt.enter_context(call.scope)
                value = await attempt.enter_async_context(manager)
                if not call.scope.cancel_called:
                    attempt.push(partial(self._begin_to_leave, call.scope))
                    self._stack.push_async_exit(attempt.pop_all())
                    call.finish(outcome.Value(value))
        except Exception as error:
            call.finish(outcome.Error(error))
        finally:
            self._in_progress = trio.CancelScope()
            call.refuse()

    def fail(self, cause: BaseException) -> None:
        """Leave them with an error, and cancel the one that is being entered or left.

        The error only stands for `cause`, which its own thread is raising meanwhile.
        """
        if self.error is None:
            is_ctrl_c = isinstance(cause, KeyboardInterrupt)
            self.error = KeyboardInterrupt() if is_ctrl_c else RuntimeError(LEFT_BY_AN_ERROR)
            self.error.__cause__ = cause
            self._in_progress.cancel()

    def _begin_to_leave(self, scope: trio.CancelScope, kind: object, *_: object) -> None:
        self._in_progress = scope
        if kind is None and self.error is not None:
            raise self.error

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *details: Any) -> bool:
        """`error` ends here."""
        try:
            return bool(await self._stack.__aexit__(*details))
        except BaseException as ending:
            if any(leaf is not self.error for leaf in leaves(ending)):
                raise
            return True
