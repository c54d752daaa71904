"""Submitting from other threads, and following a job with a `concurrent.futures.Future`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from math import inf
from typing import Any, TypeVar

import trio

from trio_commands._processor.gate import running_recovery
from trio_commands._processor.job import Job, running_job
from trio_commands._processor.state import CANCELLED, FINISHED
from trio_commands._processor.submission import unclaim
from trio_commands._processor.turn import Turn, deadlock_message

T = TypeVar("T")
CLOSED = "the processor is closed, and takes no new work: submit inside its `async with` block"


class CommandFuture(Future[T]):
    """Refuses to be waited for by the code that keeps it from finishing."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._job.turn.home.call(self._job.cancel)
        return cancelled

    def result(self, timeout: float | None = None) -> T:
        self._refuse_deadlock(timeout)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_deadlock(timeout)
        return super().exception(timeout)

    def _refuse_deadlock(self, timeout: float | None) -> None:
        turn = self._job.turn
        if timeout != 0 and (turn.home.is_here or works_for(turn)) and not self.done():
            raise RuntimeError(
                "waiting for this future here would deadlock: its command cannot run until this "
                "code returns. Use add_done_callback, or wait in another thread"
            )


class Inbox:
    """Carries jobs from other threads to the line."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._lock = threading.RLock()  # Makes "not closed, so send it" one step.
        self.closed = False
        self.unresolved: dict[Future[Any], None] = {}

    def send(self, job: Job) -> Future[Any]:
        turn = self._turn
        future: Future[Any] = CommandFuture(job)
        if 0 < job.options.start_within < inf:  # It counts from the call, not from the receipt.
            job.deadline = turn.home.now() + job.options.start_within
        with self._lock:
            try:
                admitted = self._reserve(job)
            except BaseException:
                unclaim(job)
                raise
            self.unresolved[future] = None
            if not turn.home.is_here:
                turn.home.call(copy_context().run, self._receive, job, future, admitted)
        if turn.home.is_here:  # Outside the lock, since listeners will run.
            self._receive(job, future, admitted)
        elif admitted is not None:
            _wait_or_cancel(admitted, future)
        return future

    def refuse(self) -> None:
        """From any thread. Whatever was sent before this is in the home's mail, or in line."""
        with self._lock:
            self.closed = True

    def _reserve(self, job: Job) -> threading.Event | None:
        """What to wait for if the queue may be full. A burst that fits makes no round trips."""
        turn, queue = self._turn, self._turn.queue
        if self.closed:
            raise trio.ClosedResourceError(CLOSED)
        if turn.home.is_here:
            if not queue.has_room_for(job):
                raise trio.WouldBlock("the queue is full, and its own thread cannot wait for room")
        elif len(turn.home.mail) + len(queue.visitors) + queue.line.size >= queue.capacity:
            if not works_for(turn):
                return threading.Event()
            if not queue.has_room_for(job):
                raise RuntimeError(deadlock_message("room in the queue"))
        return None

    def _receive(self, job: Job, future: Future[Any], admitted: threading.Event | None) -> None:
        on_admission: Callable[[], None] = admitted.set if admitted else lambda: None
        job.future = future
        if job.verdict is not None:
            self._resolve(job, future)
            on_admission()
            return
        job.when_ended(lambda: self._resolve(job, future))
        if self._turn.try_submit(job):
            on_admission()
        else:
            self._turn.submit_to_lobby(job, on_admission)

    def _resolve(self, job: Job, future: Future[Any]) -> None:
        del self.unresolved[future]
        is_unclaimed, job.future = job.future is not None, None
        if job.started_at is None:
            if job.verdict is CANCELLED:
                future.cancel()
            if not (is_unclaimed and future.set_running_or_notify_cancel()):
                return
        if job.verdict is FINISHED:
            future.set_result(job.result)
        else:
            future.set_exception(job.error)


def claim_future(job: Job) -> bool:
    """Settle the race with `future.cancel()`, just before the job starts. False if it lost."""
    future, job.future = job.future, None
    assert future is not None
    if not (claimed := future.set_running_or_notify_cancel()):
        job.cancel()
    return claimed


def works_for(turn: Turn) -> bool:
    """Whether this thread works for the command or recovery that holds the turn."""
    employers = running_job.get(), running_recovery.get()
    return any(employers) and any(level.holder in employers for level in turn.levels())


def _wait_or_cancel(admitted: threading.Event, future: Future[Any]) -> None:
    try:
        admitted.wait()
    except BaseException:  # Ctrl-C: the caller will never see the future.
        future.cancel()
        raise
