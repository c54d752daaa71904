"""How other threads reach a Trio thread. Their calls wait in a queue, the *mail*."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from threading import get_ident
from typing import Any

import trio
from trio.lowlevel import RunVar, enable_ki_protection


class TrioThread:
    """The Trio run that an object lives in. Everything but `flush` works from any thread."""

    def __init__(self) -> None:
        self.now = trio.lowlevel.current_clock().current_time
        self.ident = get_ident()
        self.mail: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        # During a flush, Trio itself may be the caller, so nothing may be raised.
        self.is_flushing = False
        self._token = trio.lowlevel.current_trio_token()
        self._flush_is_due = False
        self._pid = os.getpid()

    @property
    def is_in_parent_process(self) -> bool:
        return os.getpid() != self._pid

    def refuse_fork(self) -> None:
        if self.is_in_parent_process:
            raise RuntimeError(
                "this is a forked child, and the Trio thread stayed in its parent: "
                "make a new ProcessorThread here"
            )

    @property
    def is_here(self) -> bool:
        return get_ident() == self.ident

    def require(self, method: str, instead: str | None = None) -> None:
        """Refuse a call from another thread, before it can damage anything."""
        if get_ident() != self.ident:
            instead = instead or f"trio.from_thread.run_sync({method}, trio_token=...)"
            raise RuntimeError(
                f"{method} works only on its own Trio thread; from this one, use {instead}"
            )

    @enable_ki_protection
    def call(self, fn: Callable[..., object], *args: object) -> None:
        """Call `fn` on the Trio thread: at once from that thread, else soon and in order.

        Never blocks. After the run has ended, a call from another thread is dropped.
        """
        if get_ident() == self.ident:
            fn(*args)
            return
        self.mail.append((fn, args))
        # Waking Trio takes a system call, so a burst of calls shares one wake-up.
        if not self._flush_is_due:
            try:
                self._flush_is_due = True
                self._token.run_sync_soon(self.flush)
            except trio.RunFinishedError:
                self.mail.clear()
                self._flush_is_due = False
            except BaseException:  # Ctrl-C, from which Trio cannot protect another thread.
                self._flush_is_due = False
                raise

    def flush(self) -> None:
        """Make the calls that other threads have asked for so far."""
        self._flush_is_due = False
        for _ in range(len(self.mail)):
            fn, args = self.mail[0]
            self.is_flushing = True
            try:
                fn(*args)
            finally:
                self.is_flushing = False
                # Removed only after the call, so that a sender who counts the mail misses no job.
                self.mail.popleft()


NEEDS_TRIO = (
    "this works only under trio.run. From asyncio or blocking code, give it to a ProcessorThread: "
    "its open() takes an `async with` block, and its acall() or call() takes a function"
)
_trio_thread: RunVar[TrioThread] = RunVar("trio_thread")


def current_trio_thread() -> TrioThread:
    try:
        return _trio_thread.get()
    except LookupError:
        _trio_thread.set(trio_thread := TrioThread())
        return trio_thread
    except RuntimeError:
        raise RuntimeError(NEEDS_TRIO) from None


# The thread that was given this context on purpose. Other threads may merely inherit the context.
lent_to: ContextVar[int | None] = ContextVar("lent_to", default=None)


def works_for_a_task() -> bool:
    """Whether this thread is Trio's own, or does work that a task waits for."""
    if trio.lowlevel.in_trio_run() or lent_to.get() == get_ident():
        return True
    try:
        trio.from_thread.check_cancelled()
    except RuntimeError:  # This is not one of Trio's worker threads.
        return False
    except trio.Cancelled:
        pass
    return True
