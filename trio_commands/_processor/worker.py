"""The processor's own task: it runs enqueued jobs, and opens the gate for all."""

from __future__ import annotations

from collections.abc import Coroutine
from contextvars import Context
from math import inf
from typing import Any

import trio
from trio.lowlevel import Task, current_task, enable_ki_protection

from trio_commands._common.errors import reraise
from trio_commands._common.yielding import Pace, let_others_catch_up
from trio_commands._processor.execution import execute, is_too_late
from trio_commands._processor.futures import claim_future
from trio_commands._processor.job import Job, logger
from trio_commands._processor.turn import Turn

YIELD_INTERVAL = 0.001
_DONE = object()


class Worker:
    """Shielded from the outside, so that it serves until the block's body has unwound."""

    def __init__(self, turn: Turn, body: trio.CancelScope) -> None:
        self._turn = turn
        self._body = body
        self._scope = trio.CancelScope(shield=True)
        self._stopped = False
        self.interruption: BaseException | None = None

    def stop(self) -> None:
        self._stopped = True
        self._scope.cancel()

    def pass_on(self, interruption: BaseException) -> None:
        """Raise it here or, if the caller is on another thread, from the processor's block."""
        if not self._turn.home.is_flushing:
            reraise(interruption)
        self._interrupt(interruption)

    def _interrupt(self, interruption: BaseException) -> None:
        self.interruption = interruption
        self._body.cancel()

    @enable_ki_protection
    async def run(self) -> None:
        while not self._stopped:
            self._scope = trio.CancelScope(shield=True)
            try:
                with self._scope:
                    await self._serve()
            except Exception:
                if not self._stopped:
                    raise
                # It came in a group with our own cancellation, so no job took it for its failure.
                logger.exception("a command or recovery raised while its processor closed")
            except BaseException as interruption:
                # Ctrl-C in a command. The body gets to clean up, and needs us for that.
                self._interrupt(interruption)
                await let_others_catch_up()  # So that its `cancel_all()` beats the next start.
        self._turn.nudge()  # It may have been stopped before it could.

    async def _serve(self) -> None:
        turn, gate = self._turn, self._turn.gate
        turn.worker_task = task = current_task()
        pace = Pace(turn.home.now, YIELD_INTERVAL)
        while True:
            job = turn.next_job()
            if job is not None and not (gate.is_clear or gate.is_open(turn)):
                await gate.work_on_opening(turn)
            elif job is None or job.context is None:
                turn.nudge()
                await turn.worker.wait()
                pace.restart()
            elif (job.deadline == inf and job.future is None) or _is_still_wanted(job):
                turn.queue.leave(job)
                context, execution = job.context, execute(job, task)
                # `next` with a default spares the cost of a StopIteration.
                request = context.run(next, execution.__await__(), _DONE)
                if request is not _DONE:
                    await _continue_in(context, _Started(execution, request), task)
                if pace.is_due(1):
                    await trio.lowlevel.checkpoint()
                    pace.restart()


def _is_still_wanted(job: Job) -> bool:
    return not is_too_late(job) and (job.future is None or claim_future(job))


async def _continue_in(context: Context, execution: _Started, task: Task) -> None:
    """Go on with a job that has had to wait, still in its submitter's contextvars.

    Setting `task.context` takes effect only at the next yield, so the first stretch went through
    `Context.run`. The rest may not: that would override the context that `from_thread.run` sets.
    """
    own_context, task.context = task.context, context
    try:
        await execution
    finally:
        task.context = own_context


class _Started:
    """Awaits a coroutine that has made its first request to Trio, and stands in for it after."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], request: object) -> None:
        self._coroutine = coroutine
        self._request = request
        self.send = coroutine.send

    def __await__(self) -> Any:
        return self

    def __next__(self) -> object:
        return self._request  # Called once: Trio answers through `send`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # `throw`, `close`, and what debuggers read.
