"""Work that another thread runs on a Trio loop, outside any queue, and waits for."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import outcome
import trio

from trio_commands._common.errors import Halted, is_cancellation
from trio_commands._common.signals import guard
from trio_commands._common.trio_thread import TrioThread
from trio_commands._processor.rules.job import logger
from trio_commands._processor.running.futures import SLICE

SHUT_DOWN = "cannot schedule new futures after shutdown"
CUT_SHORT = "this call was cancelled, because its ProcessorThread shut down"
_cancellation_is_due: WeakSet[Any] = WeakSet()  # Tasks of asyncio.


class Latch:
    """Like a `threading.Event` for one waiter, but Ctrl-C cannot leave it half changed."""

    def __init__(self) -> None:
        self.is_set = False
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        self.is_set = True
        self._lock.release()

    def wait_briefly(self) -> None:
        if not self.is_set:
            self._lock.acquire(timeout=SLICE)


class Call:
    """One `call`, `acall`, `enter` or `open`, from the caller's thread to the Trio thread and back.

    `send` hands it to the Trio thread, which must see that `finish` or `refuse` is called. The
    first of those counts.
    """

    def __init__(self, trio_thread: TrioThread, send: Callable[[Call], None]) -> None:
        self.scope = trio.CancelScope()
        self.result: outcome.Outcome[Any] | None = None
        self.has_arrived = False
        self._was_refused = False
        self._trio_thread = trio_thread
        self._send = send
        self._on_finish: Callable[[], object] = lambda: None

    # On the Trio thread

    async def run(self, work: Callable[[], Awaitable[object]]) -> None:
        """Whatever the work raises is the caller's, even `SystemExit`."""
        try:
            with self.scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                self.finish(outcome.Value(await work()))
        except BaseException as error:
            if is_cancellation(error):
                raise
            self.finish(outcome.Error(error))
        finally:
            self.refuse(CUT_SHORT)

    def finish(self, result: outcome.Outcome[Any]) -> None:
        if self.result is None:
            self.result = result
            self._on_finish()

    def refuse(self, why: str = SHUT_DOWN) -> None:
        """After a signal the error is `Halted`, which ends the caller's thread in silence."""
        if self.result is None:
            self._was_refused = True
            self.finish(outcome.Error(RuntimeError(why) if guard.signal is None else Halted(why)))

    def cancel(self, cause: BaseException) -> None:
        if not self.has_arrived:  # Ctrl-C came before it was sent.
            self.refuse()
        elif self.result is None:
            self.scope.cancel()

    # On the caller's thread

    def wait(self, thread_has_ended: Latch) -> Any:
        """Block for the result. Ctrl-C cancels the work, and waits for it to unwind."""
        finished = Latch()
        self._on_finish = finished.set
        try:
            self._send(self)
            while self.result is None:
                finished.wait_briefly()
        except BaseException as interruption:
            self._trio_thread.call(self.cancel, interruption)
            while self.result is None and not thread_has_ended.is_set:
                finished.wait_briefly()
            self._log_dropped_error()
            raise
        return self.unwrap()

    async def wait_in_asyncio(self) -> Any:
        """The same for an asyncio task. As in Trio, a cancellation never takes a value away."""
        import asyncio

        def call_on_loop(fn: Callable[[], object]) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(fn)

        loop, finished = asyncio.get_running_loop(), asyncio.Event()
        task: Any = asyncio.current_task()
        earlier_cancellations = task.cancelling() - (task in _cancellation_is_due)
        self._on_finish = partial(call_on_loop, finished.set)
        try:
            self._send(self)
            if self.result is None:
                await finished.wait()
        except asyncio.CancelledError as cancellation:
            # Ctrl-C may have cancelled the task while it ran, so that this one was counted already.
            earlier_cancellations = min(earlier_cancellations, task.cancelling() - 1)
            self._trio_thread.call(self.cancel, cancellation)
            while self.result is None:
                with suppress(asyncio.CancelledError):
                    await finished.wait()
            if not isinstance(self.result, outcome.Value):
                self._log_dropped_error()
                raise
            _cancellation_is_due.add(task)
            loop.call_soon(_cancel_again, task, earlier_cancellations)
        return self.unwrap()

    def unwrap(self) -> Any:
        assert self.result is not None
        return self.result.unwrap()

    def _log_dropped_error(self) -> None:
        if isinstance(self.result, outcome.Error) and not self._was_refused:
            logger.error("a call failed as its caller gave up", exc_info=self.result.error)


async def deliver_due_cancellation() -> None:
    """Await this before sending new work, or a loop of calls that all succeed would never stop."""
    import asyncio

    if _cancellation_is_due and asyncio.current_task() in _cancellation_is_due:
        await asyncio.sleep(0)


def _cancel_again(task: Any, earlier_cancellations: int) -> None:
    """A timeout whose block has ended by now has taken its own cancellation back."""
    _cancellation_is_due.discard(task)
    if task.cancelling() > earlier_cancellations and not task.done():
        task.uncancel()
        task.cancel()
