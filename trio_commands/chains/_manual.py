"""Steps that say for themselves when they are done, perhaps from a callback on another thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import outcome
from trio.lowlevel import enable_ki_protection

from trio_commands._common.callables import accepts, check_callable, name_of
from trio_commands._common.calling import call_user
from trio_commands._common.errors import reraise
from trio_commands._common.workarounds.interruptions import raise_if_interrupted
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands.chains._cursor import Cursor, enclosing_cursor
from trio_commands.chains._failures import log_dropped, logger
from trio_commands.chains._structure import Step, make_entry


class Chain:
    """How a manual step says that it is done. Get one from `manual`, as the second argument.

    Its methods work from any thread. They do nothing after the first `next` or `fail`, or once the
    step has ended, so a late callback is harmless.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._lock = threading.Lock()
        self._wakeup = Wakeup()
        self._is_open = True
        self._answer: outcome.Value[Any] | outcome.Error | None = None

    def next(self, value: object = None) -> None:
        """End the step, and go on to the next. In a failure handler, swallow the error.

        Args:
            value: The step's result, for `store_as`.
        """
        self._close(outcome.Value(value))

    def fail(self, error: Exception) -> None:
        """End the step with a failure.

        Args:
            error: What the step raises. If this is not an `Exception`, the step raises `TypeError`.
        """
        if not isinstance(error, Exception):
            error = TypeError(f"chain.fail() takes an exception object, not {error!r}")
        self._close(outcome.Error(error))

    def add(self, step: Step, *, store_as: str | None = None, name: str | None = None) -> None:
        """Append a step to the innermost running block, for this pass only.

        Args:
            step: A function of the context, plain or async, or a block.
            store_as: The variable that keeps what it returns.
            name: What error notes, `position` and traces call it. By default, its function's name.

        Raises:
            TypeError: It cannot be called with one argument.
        """
        cursor = self._cursor
        with self._lock:
            if self._is_open:
                added = cursor.added or []
                number = len(cursor.section.entries) + len(added) + 1
                added.append(make_entry(step, store_as, number, name))
                cursor.added = added

    @enable_ki_protection
    def _close(self, answer: outcome.Value[Any] | outcome.Error | None) -> None:
        with self._lock:
            if not self._is_open:
                return
            self._is_open, self._answer = False, answer
        self._cursor.run.trio_thread.call(self._wakeup.wake)


class Manual:
    def __init__(self, fn: Callable[[Any, Chain], object]) -> None:
        self.__name__ = name_of(fn)
        self.fn = fn

    @enable_ki_protection
    async def __call__(self, subject: object) -> object:
        chain = Chain(enclosing_cursor())
        try:
            await call_user(self.fn, subject, chain)
            while chain._answer is None:
                await chain._wakeup.wait()
        except Exception as error:
            chain._close(None)
            if chain._answer is None:
                raise
            raise_if_interrupted(error)
            logger.exception("step %r raised %r after it had answered", self.__name__, error)
        except BaseException:
            chain._close(None)
            if isinstance(chain._answer, outcome.Error):
                log_dropped(chain._answer.error)
            raise
        if isinstance(chain._answer, outcome.Error):
            reraise(chain._answer.error)
        chain._cursor.vouched_for = chain._answer.value
        return chain._answer.value


def manual(fn: Callable[[Any, Chain], object]) -> Callable[[Any], object]:
    """Make a step, or a failure handler, that says for itself when it is done. For callbacks.

    The step ends when `fn` has returned and `Chain.next` or `Chain.fail` was called. An error that
    `fn` raises before either call fails the step, and a later error is only logged::

        @manual
        def move(ctx, chain):
            stage.move_to(ctx["x"], on_done=chain.next, on_error=chain.fail)

    Args:
        fn: A function of `(ctx, chain)`, or for a handler of `(error, chain)`. Plain or async.

    Raises:
        TypeError: It cannot be called with two arguments.
    """
    check_callable("manual's argument", fn)
    if not accepts(fn, 2):
        raise TypeError(
            f"manual needs a function of (ctx, chain), and {name_of(fn)} is not one. "
            "A function of ctx alone is a step as it is"
        )
    return Manual(fn)
