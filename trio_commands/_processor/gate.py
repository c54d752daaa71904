"""What stands between one command and the next: settling, then recovery."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from math import inf

import trio

from trio_commands._common.callables import call_user
from trio_commands._common.errors import RecoveryError, describe
from trio_commands._common.events import Event, EventKind, enclosing_id, new_id
from trio_commands._processor.job import Failure, Job, logger
from trio_commands._processor.state import ABORTED, FINISHED
from trio_commands._processor.turn import Turn


class Recovery:
    """Holds the turn while `recover` runs, so that commands can nest in it."""

    def __init__(self) -> None:
        self.id = new_id()


running_recovery: ContextVar[Recovery | None] = ContextVar("running_recovery", default=None)


class Gate:
    """One for each processor: a device needs its rest and its recovery at any depth of nesting."""

    def __init__(self, recover: Callable[[], object] | None, recover_timeout: float) -> None:
        self._recover = recover
        self._recover_timeout = recover_timeout
        self.needs_recovery = False
        self.recoveries = 0
        self.settled_at = -inf
        self.is_clear = True  # Known to be open, without a look at the clock.

    def is_open(self, turn: Turn) -> bool:
        if self.is_settling(turn):
            return False
        self.is_clear = not self.needs_recovery
        return self.is_clear or turn.in_recovery

    def is_settling(self, turn: Turn) -> bool:
        return turn.home.now() < self.settled_at

    def require_recovery(self) -> None:
        if self._recover is not None:
            self.needs_recovery, self.is_clear = True, False

    def close_behind(self, job: Job) -> None:
        """Note that a job that started has ended."""
        turn = job.turn
        if job.verdict is not FINISHED and not turn.in_recovery:
            self.require_recovery()
        if delay := job.options.delay_before_next:
            self.settled_at = max(self.settled_at, turn.home.now() + delay)
            self.is_clear = False
            turn.publisher.report(job, EventKind.SETTLING, delay)

    async def work_on_opening(self, turn: Turn) -> None:
        """Do the next thing that keeps the gate shut. Anything may change meanwhile: look again."""
        # Also lets the worker leave the last job's contextvars, before `recover` can see them.
        await trio.lowlevel.checkpoint()
        if self.is_settling(turn):
            await trio.sleep_until(self.settled_at)
        elif turn.next_job() is not None and not self.is_open(turn):
            try:
                await self._run_recovery(turn)
            except Exception as error:
                _abort_next(turn, error)

    async def _run_recovery(self, turn: Turn) -> None:
        recovery = Recovery()
        turn.take(recovery, trio.lowlevel.current_task())
        self.needs_recovery = False  # Now, so that a request made during the recovery counts.
        self.recoveries += 1
        _report(turn, recovery, EventKind.RECOVERY_STARTED, None)
        tokens = enclosing_id.set(recovery.id), running_recovery.set(recovery)
        ending = None
        try:
            await self._recover_in_time()
        except BaseException as error:
            self.require_recovery()
            ending = error
            raise
        finally:
            enclosing_id.reset(tokens[0])
            running_recovery.reset(tokens[1])
            turn.release()
            _report(turn, recovery, EventKind.RECOVERY_ENDED, ending)

    async def _recover_in_time(self) -> None:
        assert self._recover is not None
        with trio.move_on_after(self._recover_timeout) as scope:
            await call_user(self._recover)
            if not scope.cancel_called:
                return
        raise trio.TooSlowError(
            f"recover passed its recover_timeout of {self._recover_timeout:g} s"
        )


def _abort_next(turn: Turn, cause: Exception) -> None:
    if (job := turn.next_job()) is None:
        logger.error("recovery failed, and no command was waiting for it", exc_info=cause)
        return
    message = f"command {job.name!r} never started, because recovery failed: {describe(cause)}"
    error = RecoveryError(message, job.command)
    error.__cause__ = cause
    job.signal(ABORTED, Failure(error, None))


def _report(turn: Turn, recovery: Recovery, kind: EventKind, error: BaseException | None) -> None:
    now = turn.home.now()
    turn.publisher.emit(Event(kind, recovery.id, turn.parent_id, "recovery", 0, now, error))
