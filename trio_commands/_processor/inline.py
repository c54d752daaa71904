"""How a job that runs in its caller's task, that of `run` or `exclusive`, gets its turn."""

from __future__ import annotations

import trio
from trio.lowlevel import checkpoint_if_cancelled, enable_ki_protection

from trio_commands._common.wakeup import Wakeup
from trio_commands._processor.execution import is_too_late
from trio_commands._processor.job import Job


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
            if not is_too_late(job):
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
