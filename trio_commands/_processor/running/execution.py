"""How a job gets its turn, begins and ends, whichever task runs it."""

from __future__ import annotations

from collections.abc import Callable

import outcome
import trio
from trio.lowlevel import Task, checkpoint_if_cancelled, enable_ki_protection

from trio_commands._common.callables import name_of
from trio_commands._common.calling import call_user
from trio_commands._common.errors import is_deliberate
from trio_commands._common.events import enclosing_id
from trio_commands._common.workarounds.interruptions import interruptions_in, raise_if_interrupted
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.rules.job import Cancellation, Failure, Job, logger, running_job
from trio_commands._processor.rules.levels import Turn
from trio_commands._processor.rules.scheduler import RECOVER, START, WAIT, Scheduler
from trio_commands._processor.rules.state import ABORTED, CANCELLED, FINISHED, RUNNING, WATCHDOG
from trio_commands._processor.running.kinds import NO_RESULT, FunctionCommand
from trio_commands._processor.running.recovery import recover

# Python binds a method of an imported name anew at each call, which costs 2% of a command.
_set_running, _reset_running = running_job.set, running_job.reset
_WITH_CALLER = Cancellation("was cancelled with its caller")
_WITH_TASK = Cancellation("was cancelled with the task that ran it")


@enable_ki_protection
async def wait_for_turn(scheduler: Scheduler, job: Job) -> None:
    """Wait until a job may start in its caller's task. If the job ends first, raise its error."""
    if job.verdict is None:
        job.wakeup = wakeup = Wakeup()
        try:
            if not scheduler.try_submit(job):
                scheduler.wait_for_room(job, wakeup.wake)
            await _wait_in_queue(scheduler, job, wakeup)
        except BaseException:
            # A timeout or a failed recovery in the same tick would otherwise vanish.
            if not job.cancel(_WITH_CALLER):
                job.log_failure()
            raise
    if job.verdict is not None:
        job.unwrap()


async def _wait_in_queue(scheduler: Scheduler, job: Job, wakeup: Wakeup) -> None:
    level = job.level
    while job.verdict is None:
        action = scheduler.action_for(job) if scheduler.next_in(level) is job else WAIT
        if action is START:
            if scheduler.may_still_start(job):
                return
        elif action is RECOVER and level is not scheduler.top:
            # A nested recovery belongs to the outer command, and must not outlive this call.
            with trio.CancelScope() as job.scope:
                await recover(scheduler, level)
        else:
            scheduler.wake(level)  # The change that woke this task may now concern another task.
            await wakeup.wait()
        if job.verdict is None:
            await checkpoint_if_cancelled()


@enable_ki_protection
async def execute(scheduler: Scheduler, job: Job, task: Task) -> None:
    """Run a job that may start. Only cancellation and the like escape, never a failure."""
    command, has_begun, is_raised = job.command, False, False
    turn = scheduler.start(job, task)
    try:
        try:
            with job.arm():
                if has_begun := begin(scheduler, job, turn):
                    value = await command._perform()
                    note_return(scheduler, job, value)
        except BaseException as error:
            if not note_error(scheduler, job, error):
                raise
        finally:
            verdict = job.verdict or job.final_verdict()
            may_have_hook = type(command) is not FunctionCommand and has_begun
            if may_have_hook and (hook := command._hook_after(verdict)):
                turn.is_cleanup = verdict is not FINISHED
                await _run_hook(job, hook)
        is_raised = job.context is None
    finally:
        end(scheduler, job, turn, is_raised)


def begin(scheduler: Scheduler, job: Job, turn: Turn) -> bool:
    """Announce a job that has its turn and its watchdog. False if the job was ended meanwhile."""
    publisher, level = scheduler.publisher, job.level
    job.token = _set_running(job)
    turn.id_token = enclosing_id.set(job.id) if publisher.observers else None
    publisher.publish(job, RUNNING)
    if level.queue.submitters:
        scheduler.admit(level)
    # Last of all, so that a thread whose `halt` has returned never sees a body begin unannounced.
    if scheduler.current_halt is not None:
        scheduler.catch_up(job)
    return job.verdict is None


def note_return(scheduler: Scheduler, job: Job, value: object) -> None:
    if job.sent is not None or scheduler.current_halt is not None:
        scheduler.catch_up(job)  # The body may have returned because `cancel_requested` said so.
    if value is not NO_RESULT and not job.decide(FINISHED, value):
        job.late_outcome = outcome.Value(value)


def note_error(scheduler: Scheduler, job: Job, error: BaseException) -> bool:
    """Record what a body raised. False for a cancellation, Ctrl-C or exit, which must propagate."""
    scheduler.catch_up(job)
    if not isinstance(error, Exception) or interruptions_in(error):
        job.decide(CANCELLED, _WITH_TASK)
        raise_if_interrupted(error)
        return False
    if not job.decide(ABORTED, Failure(error, error.__traceback__)):
        job.late_outcome = outcome.Error(error)
        # A halt cancels both a command and the commands that it waits for. The outer command then
        # sees `Halted`, which is not worth logging.
        if not (job.verdict is CANCELLED and is_deliberate(error)):
            logger.error("command %r raised after its ending was decided", job.name, exc_info=error)
    return True


def end(scheduler: Scheduler, job: Job, turn: Turn, is_raised: bool) -> None:
    """Restore the contextvars and end the job. A failure that nobody will raise is logged."""
    # An enqueued job has its own contextvars, which are thrown away with the job.
    token, job.token = job.token, None
    if token is not None and job.context is None:
        _reset_running(token)
    if turn.id_token is not None:
        enclosing_id.reset(turn.id_token)
    if job.verdict is not FINISHED and not is_raised:
        job.log_failure()
    scheduler.end(job, turn)


async def _run_hook(job: Job, hook: Callable[[], object]) -> None:
    """A hook's error or timeout overturns a success. After any other ending, it is only logged."""
    trouble = None
    try:
        with job.arm() as scope:
            scope.shield = True
            await call_user(hook)
        if job.is_overdue():
            trouble = WATCHDOG, job.timeout()
            trouble[1].error.add_note(f"in {name_of(hook)}")
    except Exception as error:
        raise_if_interrupted(error)
        trouble = ABORTED, Failure(error, error.__traceback__)
    except BaseException:
        if job.verdict is FINISHED:
            job.verdict, job.result = CANCELLED, Cancellation("was interrupted")
        raise
    if trouble is None:
        return
    if job.verdict is FINISHED:
        job.verdict, job.result = trouble
    else:
        logger.error("%s of command %r failed", name_of(hook), job.name, exc_info=trouble[1].error)
