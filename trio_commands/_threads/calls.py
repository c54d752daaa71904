"""Work that another thread runs on a Trio loop, outside any queue, and waits for."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import outcome
import trio

from trio_commands._common.errors import is_cancellation
from trio_commands._common.trio_thread import TrioThread
from trio_commands._processor.rules.job import logger

SHUT_DOWN = "cannot schedule new futures after shutdown"
CUT_SHORT = "this call was cancelled, because its ProcessorThread shut down"


class Call:
    """One `call`, `acall` or `enter`, from the caller's thread to the Trio thread and back.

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

    async def run(self, work: Callable[[], Awaitable[object]]) -> None:
        """On the Trio thread. Whatever the work raises is the caller's, even `SystemExit`."""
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
        if self.result is None:
            self._was_refused = True
            self.finish(outcome.Error(RuntimeError(why)))

    def wait(self, has_ended: threading.Event) -> Any:
        """Block for the result. Ctrl-C cancels the work, and waits for it to unwind."""
        finished = threading.Lock()  # Which Ctrl-C cannot leave half changed, unlike an Event.
        finished.acquire()
        self._on_finish = finished.release
        try:
            self._send(self)
            finished.acquire()
        except BaseException:
            self._trio_thread.call(self._cancel)
            while self.result is None and not has_ended.is_set():
                finished.acquire(timeout=0.1)
            self._log_dropped_error()
            raise
        return self.unwrap()

    async def wait_in_asyncio(self) -> Any:
        """The same for an asyncio task, and its cancellation."""
        import asyncio

        def tell_loop() -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finished.set)

        loop, finished = asyncio.get_running_loop(), asyncio.Event()
        self._on_finish = tell_loop
        self._send(self)
        try:
            await finished.wait()
        except asyncio.CancelledError:
            self._trio_thread.call(self._cancel)
            while self.result is None:
                with suppress(asyncio.CancelledError):
                    await finished.wait()
            self._log_dropped_error()
            raise
        return self.unwrap()

    def _cancel(self) -> None:
        if not self.has_arrived:  # Ctrl-C came before it was sent.
            self.refuse()
        elif self.result is None:
            self.scope.cancel()

    def unwrap(self) -> Any:
        assert self.result is not None
        return self.result.unwrap()

    def _log_dropped_error(self) -> None:
        if isinstance(self.result, outcome.Error) and not self._was_refused:
            logger.error("a call failed as its caller gave up", exc_info=self.result.error)
