"""The one way in which a job executes, whichever task does it."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

import outcome
import trio
from trio.lowlevel import Task, enable_ki_protection

from trio_commands._common.callables import call_user, name_of
from trio_commands._common.events import enclosing_id
from trio_commands._processor.job import Failure, Job, logger, running_job
from trio_commands._processor.kinds import NO_RESULT, FunctionCommand
from trio_commands._processor.state import ABORTED, CANCELLED, FINISHED, RUNNING, WATCHDOG

# Python binds a method of an imported name anew at each call, which costs 2% of a command.
_set_running, _reset_running = running_job.set, running_job.reset


@enable_ki_protection
async def execute(job: Job, task: Task) -> None:
    """Run a job that has left the line. Only cancellation and the like escape, never a failure."""
    turn, command, has_begun, is_raised = job.turn, job.command, False, False
    publisher = turn.publisher
    turn.take(job, task)
    job_token = _set_running(job)
    id_token = enclosing_id.set(job.id) if publisher.observers else None
    try:
        try:
            with job.arm():
                publisher.publish(job, RUNNING)
                if turn.queue.visitors:
                    turn.admit_visitors()
                if has_begun := job.verdict is None:  # A listener may have ended it.
                    value = await command._perform()
                    if value is not NO_RESULT and not job.decide(FINISHED, value):
                        job.late_outcome = outcome.Value(value)
        except Exception as error:
            note_failure(job, error)
        except BaseException:
            job.decide(CANCELLED, "was cancelled with the task that ran it")
            raise
        finally:
            if job.verdict is None:
                job.verdict, job.result = WATCHDOG, job.timeout()
            may_have_hook = type(command) is not FunctionCommand and has_begun
            if may_have_hook and (hook := command._hook_after(job.verdict)):
                await _run_hook(job, hook)
        is_raised = job.context is None
    finally:
        _reset_running(job_token)
        if id_token is not None:
            enclosing_id.reset(id_token)
        _end(job, is_raised)


def _end(job: Job, is_raised: bool) -> None:
    """Release the turn and publish the verdict. A failure that nobody will raise is logged."""
    turn, verdict = job.turn, job.verdict
    assert verdict is not None
    job.scope = None
    if verdict is not FINISHED or job.options.delay_before_next:
        turn.gate.close_behind(job)
        if not is_raised:
            job.log_failure()
    turn.release()
    turn.publisher.publish(job, verdict)


def note_failure(job: Job, error: Exception) -> None:
    if not job.decide(ABORTED, Failure(error, error.__traceback__)):
        job.late_outcome = outcome.Error(error)
        logger.error("command %r raised after its ending was decided", job.name, exc_info=error)


async def _run_hook(job: Job, hook: Callable[[], object]) -> None:
    """A hook's trouble overturns a success. After any other ending it is only logged."""
    trouble = None
    try:
        with job.arm() as scope:
            scope.shield = True
            await call_user(hook)
        if job.is_overdue():
            trouble = WATCHDOG, job.timeout()
            trouble[1].error.add_note(f"in {name_of(hook)}")
    except Exception as error:
        trouble = ABORTED, Failure(error, error.__traceback__)
    except BaseException:
        if job.verdict is FINISHED:
            job.verdict, job.result = CANCELLED, "was interrupted"
        raise
    if trouble is None:
        return
    if job.verdict is FINISHED:
        job.verdict, job.result = trouble
    else:
        logger.error("%s of command %r failed", name_of(hook), job.name, exc_info=trouble[1].error)


def is_too_late(job: Job) -> bool:
    """End a job whose `start_within` is up. The timekeeper may not have had its chance yet."""
    if job.deadline != inf and trio.current_time() >= job.deadline:
        job.expire()
        return True
    return False
