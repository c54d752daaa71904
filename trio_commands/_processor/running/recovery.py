"""Running the user's `recover`."""

from __future__ import annotations

import trio

from trio_commands._common.calling import call_user
from trio_commands._common.events import Event, EventKind, enclosing_id
from trio_commands._common.workarounds.interruptions import raise_if_interrupted
from trio_commands._processor.rules.gate import Gate, Recovery, running_recovery
from trio_commands._processor.rules.levels import Level
from trio_commands._processor.rules.scheduler import RECOVER, Scheduler


async def recover(scheduler: Scheduler, level: Level) -> None:
    """Recover for the first job of a level. The caller must then look at the queue again."""
    # The checkpoint also takes a worker out of the last job's contextvars, before `recover` runs.
    await trio.lowlevel.checkpoint()
    job = scheduler.next_in(level)
    if job is not None and scheduler.action_for(job) is RECOVER:
        try:
            await _hold_turn(scheduler, level)
        except Exception as error:
            raise_if_interrupted(error)
            scheduler.fail_next(level, error)


async def _hold_turn(scheduler: Scheduler, level: Level) -> None:
    def report(kind: EventKind, error: BaseException | None) -> None:
        event = Event(kind, recovery.id, level.parent_id, "recovery", 0, scheduler.now(), error)
        scheduler.publisher.emit(event)

    turn = scheduler.start_recovery(level, trio.lowlevel.current_task())
    recovery = turn.holder
    assert isinstance(recovery, Recovery)
    tokens = enclosing_id.set(recovery.id), running_recovery.set(recovery)
    ending: BaseException | None = None
    try:
        report(EventKind.RECOVERY_STARTED, None)
        ending = await _recover_in_time(scheduler.gate, recovery)
    except BaseException as error:
        ending = error
        raise
    finally:
        enclosing_id.reset(tokens[0])
        running_recovery.reset(tokens[1])
        scheduler.end_recovery(turn, has_succeeded=ending is None)
        report(EventKind.RECOVERY_ENDED, ending)


async def _recover_in_time(gate: Gate, recovery: Recovery) -> BaseException | None:
    """Call `recover`. If the recovery is abandoned, return the cancellation that ended it."""
    assert gate.recover is not None
    cancellation = None
    with recovery.timer:
        try:
            await call_user(gate.recover)
        except BaseException as error:
            cancellation = error
            raise
        if not recovery.timer.cancel_called:
            return None
    if recovery.is_abandoned:
        return cancellation
    raise trio.TooSlowError(f"recover passed its recover_timeout of {gate.recover_timeout:g} s")
