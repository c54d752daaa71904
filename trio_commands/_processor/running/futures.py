"""Submitting from other threads, and following a job with a `concurrent.futures.Future`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from math import inf
from time import monotonic
from typing import Any, TypeVar

import trio

from trio_commands._common.errors import Halted
from trio_commands._common.trio_thread import works_for_a_task
from trio_commands._processor.rules.gate import Recovery, running_recovery
from trio_commands._processor.rules.job import EXECUTING, Job, running_job
from trio_commands._processor.rules.scheduler import Scheduler, deadlock_message, starts_beside
from trio_commands._processor.rules.state import CANCELLED, FINISHED
from trio_commands._processor.running.submission import unclaim

T = TypeVar("T")
SLICE = 0.1  # The seconds of one wait for a lock, which on Windows no signal can end.
CLOSED = "the processor is closed, and takes no new work: submit inside its `async with` block"


class CommandFuture(Future[T]):
    """A future that raises `RuntimeError` if waiting for it here would deadlock."""

    def __init__(self, scheduler: Scheduler, job: Job) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._job = job

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._job.call_soon(self._job.cancel)
        return cancelled

    def result(self, timeout: float | None = None) -> T:
        return super().result(self._wait(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._wait(timeout))

    def _wait(self, timeout: float | None) -> float:
        """Wait until done, or until `timeout` is nearly up. Returns the timeout for the last slice.

        The wait is cut into slices, since on Windows Ctrl-C does not interrupt a wait for a lock.
        """
        self._refuse_deadlock(timeout)
        ends_at = monotonic() + (inf if timeout is None else timeout)
        while not self.done() and monotonic() + SLICE < ends_at:
            with suppress(TimeoutError):
                super().exception(SLICE)
        return min(SLICE, ends_at - monotonic())

    def _refuse_deadlock(self, timeout: float | None) -> None:
        scheduler = self._scheduler
        employer = employer_in(scheduler)
        holds_it_up = employer is not None and not starts_beside(self._job, employer)
        if timeout != 0 and (scheduler.trio_thread.is_here or holds_it_up) and not self.done():
            raise RuntimeError(
                "waiting for this future here would deadlock: its command cannot run until this "
                "code returns. Use add_done_callback, or wait in another thread"
            )


class Inbox:
    """Carries jobs from other threads to the queue."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._trio_thread = scheduler.trio_thread
        self._lock = threading.RLock()  # Makes "not closed, so send it" one step.
        self.closed = False
        self.unresolved: dict[Future[Any], None] = {}
        self.unclaimed: dict[Job, Future[Any]] = {}  # `future.cancel()` can still stop these.

    def send(self, job: Job) -> Future[Any]:
        trio_thread = self._trio_thread
        trio_thread.refuse_fork()
        future: Future[Any] = CommandFuture(self._scheduler, job)
        if 0 < job.options.start_within < inf:  # It counts from the call, not from the receipt.
            job.deadline = trio_thread.now() + job.options.start_within
        with self._lock:
            try:
                admitted = self._check_room(job)
            except BaseException:
                unclaim(job)
                raise
            self.unresolved[future] = None
            if not trio_thread.is_here:
                trio_thread.call(copy_context().run, self._receive, job, future, admitted)
        if trio_thread.is_here:  # Outside the lock, since listeners will run.
            self._receive(job, future, admitted)
        elif admitted is not None:
            _wait_or_cancel(admitted, future)
        return future

    def refuse(self) -> None:
        """Take no more jobs. Those sent earlier still reach the queue. Works from any thread."""
        with self._lock:
            self.closed = True

    def claim(self, job: Job) -> bool:
        """Mark a job's future as running, just before the start. False if `cancel()` came first."""
        future = self.unclaimed.pop(job, None)
        if not (claimed := future is None or future.set_running_or_notify_cancel()):
            job.cancel()
        return claimed

    def _check_room(self, job: Job) -> threading.Event | None:
        """If the queue may be full, return a flag that the sender must wait for.

        While there is room, the sender need not wait for an answer from the Trio thread.
        """
        queue = self._scheduler.queue
        if self.closed:
            raise trio.ClosedResourceError(CLOSED)
        if job.options.urgent or self._scheduler.halts(job):
            return None
        if self._trio_thread.is_here:
            if not queue.has_room_for(job):
                raise trio.WouldBlock("the queue is full, and its own thread cannot wait for room")
        elif len(self._trio_thread.mail) + len(queue.submitters) + queue.size >= queue.capacity:
            if employer_in(self._scheduler) is None:
                return threading.Event()
            if not queue.has_room_for(job):
                raise RuntimeError(deadlock_message("room in the queue"))
        return None

    def _receive(self, job: Job, future: Future[Any], admitted: threading.Event | None) -> None:
        on_admission: Callable[[], None] = admitted.set if admitted else lambda: None
        self.unclaimed[job] = future
        if job.verdict is not None:
            self._resolve(job, future)
            on_admission()
            return
        job.when_ended(lambda: self._resolve(job, future))
        if self._scheduler.try_submit(job):
            on_admission()
        else:
            self._scheduler.wait_for_room(job, on_admission)

    def _resolve(self, job: Job, future: Future[Any]) -> None:
        del self.unresolved[future]
        is_unclaimed = self.unclaimed.pop(job, None) is not None
        if not job.has_started:
            # A cancelled future holds no error, so `Halted` is set as an exception instead.
            if job.verdict is CANCELLED and not isinstance(job.error, Halted):
                future.cancel()
            if not (is_unclaimed and future.set_running_or_notify_cancel()):
                return
        if job.verdict is FINISHED:
            future.set_result(job.result)
        else:
            future.set_exception(job.error)


def employer_in(scheduler: Scheduler) -> Job | Recovery | None:
    """The running command or recovery of this scheduler that the current thread works for."""
    job, recovery = running_job.get(), running_recovery.get()
    if job is not None and job.phase is EXECUTING and job.owner is scheduler:
        return job if works_for_a_task() else None
    is_recovering = recovery is not None and recovery is scheduler.gate.recovery
    return recovery if is_recovering and works_for_a_task() else None


def _wait_or_cancel(admitted: threading.Event, future: Future[Any]) -> None:
    try:
        admitted.wait()
    except BaseException:  # Ctrl-C: the caller will never see the future.
        future.cancel()
        raise
