"""Jobs that run in their caller's task: `run` and `exclusive`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from types import TracebackType
from typing import Any

import outcome
import trio
from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
)

from trio_commands._common.wakeup import Wakeup
from trio_commands._processor import execution
from trio_commands._processor.command import Command
from trio_commands._processor.job import Job
from trio_commands._processor.state import ABORTED, FINISHED


def may_skip_line(job: Job) -> bool:
    """With the turn free and nobody to hear of it, joining the line would change nothing."""
    turn = job.turn
    publisher = turn.publisher
    return turn.is_free() and not (publisher.listeners or publisher.observers or job.verdict)


@enable_ki_protection
async def wait_for_turn(job: Job) -> None:
    """Return with the job out of the line and due to start, or raise what it ended with."""
    if job.verdict is None:
        job.wakeup = wakeup = Wakeup()
        try:
            if not job.turn.try_submit(job):
                job.turn.submit_to_lobby(job, wakeup.wake)
            await _wait_in_line(job, wakeup)
        except BaseException:
            # A timeout or a failed recovery in the same tick would otherwise vanish.
            if not job.cancel("was cancelled with its caller"):
                job.log_failure()
            raise
    if job.verdict is not None:
        job.unwrap()
    job.turn.queue.leave(job)


async def _wait_in_line(job: Job, wakeup: Wakeup) -> None:
    turn = job.turn
    while job.verdict is None:
        if turn.next_job() is not job:
            await wakeup.wait()
        elif turn.gate.is_open(turn):
            if not execution.is_too_late(job):
                return
        elif turn.outer is None:
            # The worker opens the gate, so that an impatient caller cannot cut a recovery short.
            turn.nudge()
            await wakeup.wait()
        else:
            # A nested recovery belongs to the outer command, and must not outlive this call.
            job.scope = trio.CancelScope()
            with job.scope:
                await turn.gate.work_on_opening(turn)
        if job.verdict is None:
            await checkpoint_if_cancelled()


class Exclusive:
    """The context manager behind `CommandProcessor.exclusive`: `execute`, cut in two."""

    __slots__ = ("_job", "_make_job", "_scope", "_tokens")

    def __init__(self, make_job: Callable[[], Job]) -> None:
        self._make_job = make_job

    @enable_ki_protection
    async def __aenter__(self) -> Command[None]:
        if hasattr(self, "_job"):
            raise RuntimeError("an exclusive block is used once: call exclusive() again")
        self._job = job = self._make_job()
        await checkpoint_if_cancelled()
        task = current_task()
        task.custom_sleep_data = job
        if not may_skip_line(job):
            await wait_for_turn(job)
        self._tokens = execution.take_turn(job, task)
        self._scope = job.arm()
        self._scope.__enter__()
        try:
            execution.announce_start(job)
        except BaseException as error:
            self._leave(error)
            raise
        return job.command

    # Not `async def`: Ctrl-C could land between that call and its await, and keep the turn.
    @enable_ki_protection
    def __aexit__(
        self, _: type[BaseException] | None, error: BaseException | None, __: TracebackType | None
    ) -> Coroutine[Any, Any, None]:
        self._leave(error)
        return yield_unless_waited(self._job)

    def _leave(self, error: BaseException | None) -> None:
        """End the job. Raises, unless the block's own ending is the one that should go on."""
        job, escaping = self._job, error
        try:
            if self._scope.__exit__(None if error is None else type(error), error, None):
                escaping = None
        except BaseException as rest:  # What is left of a group, without our cancellation.
            escaping = rest
        if error is None and not job.decide(FINISHED, None):
            job.late_outcome = outcome.Value(None)
        is_raised = escaping is None or execution.note_error(job, escaping)
        if job.verdict is None:
            execution.note_timeout(job)
        execution.end(job, self._tokens, is_raised)
        if is_raised and not (job.verdict is ABORTED and job.error is error):
            job.unwrap()
        elif escaping is not error and escaping is not None:
            raise escaping


async def yield_unless_waited(job: Job) -> None:
    """The second half of a checkpoint. It cannot be cancelled, so it cannot lose a value."""
    if current_task().custom_sleep_data is job:
        await cancel_shielded_checkpoint()
