"""Who may start. All the rules are here, and nothing here awaits.

Each level has a queue, ordered by rank: urgent jobs, then preempting jobs, then by priority, then
first in, first out. Only the first job of a queue can start, and four rules can hold that job back:

1. The job is *passed over*, and keeps its place, in two cases. Its group is blocked, and the job is
   not nested in an urgent job. Or its level is reserved, and the job is neither read-only nor
   urgent.
2. The job needs a *turn*. The top level has `concurrency` turns, and a nested level has one. A
   pause holds the top level, except for urgent and preempting jobs. A job that passes a reservation
   is a *guest*: it takes its turn inside the reservation, and alternates with the reservation's own
   jobs.
3. The job waits at the *gate*: for settling (the rest after a command), and then for recovery.
4. Exclusive blocks, reservations and recovery need the *whole processor*. They wait until every
   other job has ended, or is also waiting for the whole processor. While one of these three runs,
   or an urgent job does, only the jobs nested in it can start.

When its `start_within` is up, an ordinary job ends. An urgent job is *forced* instead: it skips all
four rules, and waits only for another urgent job.

A halt cancels, and then refuses, every job that is not urgent, read-only or part of a cleanup.

A turn is never handed over. The scheduler only wakes the task that should act, and that task asks
again when it runs. So a job stays in its queue until the instant that it starts, and a late cancel,
pause, halt or higher priority needs no special case.
"""

from __future__ import annotations

import enum
import itertools
import sys
import threading
from collections.abc import Callable, Hashable, Iterable
from logging import ERROR
from math import inf
from typing import Protocol

import trio
from trio.lowlevel import Task

from trio_commands._common.errors import Halted, RecoveryError, describe, log_briefly
from trio_commands._common.events import Event, EventKind, new_id
from trio_commands._common.trio_thread import TrioThread
from trio_commands._common.workarounds.interruptions import interruptions_in
from trio_commands._common.workarounds.wakeup import Broadcast
from trio_commands._processor.rules.deadlines import Deadlines
from trio_commands._processor.rules.gate import Gate, Recovery
from trio_commands._processor.rules.job import (
    DROPPED,
    ENDED,
    EXECUTING,
    QUEUED,
    SUBMITTED,
    WITH_PROCESSOR,
    Cancellation,
    Job,
    logger,
)
from trio_commands._processor.rules.levels import Level, Turn, turn_around
from trio_commands._processor.rules.publisher import Publisher
from trio_commands._processor.rules.state import FINISHED, PENDING, WATCHDOG


class Action(enum.Enum):
    """What the first job of a queue needs next."""

    WAIT = enum.auto()
    RECOVER = enum.auto()
    START = enum.auto()


WAIT, RECOVER, START = Action
_RESERVATION = object()
_REPLACED = Cancellation("was replaced by a newer one with the same key")
_PREEMPTED = Cancellation("was preempted")


class Supervisor(Protocol):
    """A device. A supervisor can block groups of jobs, and itself decides when recovery is due."""

    def is_blocked(self, group: Hashable) -> bool: ...
    def refusal(self, group: Hashable) -> Exception | None: ...


class Halt:
    """One call of `halt`. The halt is in force at once, whichever thread made the call."""

    def __init__(self, reason: str | None) -> None:
        self.id = new_id()
        self.reason = reason or ""
        self.cancellation = Cancellation(
            f"was halted: {reason}" if reason else "was halted", Halted
        )
        self.has_swept = False


class Scheduler:
    """Owns the levels of one processor. Only `halt` and `clear_halt` work from other threads."""

    def __init__(
        self, trio_thread: TrioThread, top: Level, gate: Gate, supervisor: Supervisor | None = None
    ) -> None:
        self.trio_thread = trio_thread
        self.now = trio_thread.now
        self.top = top
        self.queue = top.queue
        self.gate = gate
        self.publisher = Publisher()
        self.deadlines = Deadlines()
        self.watch = self.deadlines.watch_running
        self.report = self.publisher.report
        self.wake_worker: Callable[[], None] = lambda: None
        self.at_rest = Broadcast()  # Woken when nothing runs, and nothing can start.
        self.label = ""  # What the messages of errors begin with, such as a device's name.
        self.is_paused = False
        self.refuses_work = trio.Event()  # Set once the processor's block has ended.
        self.is_closing = False  # While closing, a recovery ends as soon as no job waits for it.
        self.current_halt: Halt | None = None
        self.held: dict[Task, Turn] = {}  # The innermost turn of each task that holds any.
        self._supervisor = supervisor
        self._halt_lock = threading.RLock()  # Keeps `_clear` from wiping out a newer halt.
        self._may_pause = True
        self._sole: list[Turn] = []  # The turns that hold the whole processor, oldest first.
        self._nested: dict[Level, None] = {}  # The nested levels in which jobs may be waiting.
        self._held_up: dict[Level, None] = {}  # The levels whose first job had to wait.
        # The exclusive jobs that are waiting, at the top level and at nested levels.
        self._top_exclusives: set[Job] = set()
        self._nested_exclusives: set[Job] = set()
        self._starts = itertools.count(1)

    # The rules

    def next_in(self, level: Level) -> Job | None:
        """The level's first job that has no obstacle. Jobs ahead of it are passed over."""
        queue = level.queue
        if self._supervisor is not None or level.reservation is not None:
            while queue.first is not None and (obstacle := self._obstacle(queue.first)) is not None:
                queue.pass_over(queue.first, obstacle)
        return queue.first

    def _obstacle(self, job: Job) -> Hashable:
        options = job.options
        if options.group is not None and not (options.is_forced or job.level.is_urgent):
            assert self._supervisor is not None
            if self._supervisor.is_blocked(options.group):
                return options.group
        return _RESERVATION if job.level.keeps_out(job) else None

    def action_for(self, job: Job) -> Action:
        """Apply rules 2 to 4 to the job that `next_in` returned."""
        options, level, gate = job.options, job.level, self.gate
        if options.is_forced:
            return WAIT if self._is_beside_urgent(level) else START
        host = level if level.reservation is None else level.host()
        if len(host.turns) >= host.slots or (self.is_paused and self._is_paused(job)):
            return WAIT
        if (self._sole or self._nested_exclusives) and self._gives_way(job, host):
            return WAIT
        if gate.settled_at is not None and gate.is_settling(self.now()):
            return WAIT
        if gate.needs_recovery and not level.skips_recovery:
            return RECOVER if self._is_alone(host) else WAIT
        return START if not options.is_exclusive or self._is_alone(host) else WAIT

    def _is_paused(self, job: Job) -> bool:
        """True if a pause holds this job. A job that passes a pause has a negative rank."""
        return self.is_paused and job.level is self.top and job.options.rank[0] == 0

    def _is_beside_urgent(self, level: Level) -> bool:
        urgent = next((turn for turn in reversed(self._sole) if turn.holder.options.urgent), None)
        return urgent is not None and urgent not in level.enclosing_turns()

    def _gives_way(self, job: Job, host: Level) -> bool:
        """Whether the job must let other work go first.

        That work holds the whole processor, or waits for the whole processor, or is next in line
        for the turn that a reservation shares with its guests.
        """
        if not self._sole:
            return host is self.top and not job.options.urgent
        if self._sole[-1] not in host.enclosing_turns():
            return True
        sharers = (self.next_in(level) for level in host.sharers() if level is not job.level)
        return any(
            (other.options.rank, other.level.served) < (job.options.rank, job.level.served)
            for other in sharers
            if other is not None and not self._is_paused(other)
        )

    def _is_alone(self, level: Level) -> bool:
        """Whether the whole processor can go to this level.

        If every running command has a nested job that waits for the whole processor, those jobs get
        the processor one by one, starting in the oldest command.
        """
        if level.turns or level is self.top or self._sole:
            return not level.turns
        return self.top.oldest_innermost() is level and all(
            # The newest turn is the likeliest to fail this test.
            map(self._waits_for_whole, reversed(self.top.turns))
        )

    def _waits_for_whole(self, turn: Turn) -> bool:
        """True if this turn's command waits for a nested job that needs the whole processor."""
        if (level := turn.inner) is None or level.turns:
            return level is not None and all(map(self._waits_for_whole, level.turns))
        job = self.next_in(level)
        return job is not None and (job.options.is_exclusive or self.gate.needs_recovery)

    def halts(self, job: Job) -> bool:
        """Whether a halt is in force, and applies to this job."""
        if self.current_halt is None or job.options.urgent or job.options.read_only:
            return False
        return not any(turn.is_cleanup for turn in job.level.enclosing_turns())

    # Waking the task that has to act

    def wake(self, level: Level | None = None) -> None:
        """Wake the tasks that can act after a change at `level`. None stands for any level."""
        if level is None or self._sole or self._nested_exclusives or self.gate.needs_recovery:
            for each in self._concerned_by(level):
                self._wake_next(each)
            if self.gate.recovery is not None:
                self._watch_recovery(self.gate.recovery)
        elif level.queue.size:
            self._wake_next(level)
        if self.at_rest.sleepers and not self.top.turns and (self.top.is_idle or self.is_paused):
            self.at_rest.wake()

    def _concerned_by(self, changed: Level | None) -> dict[Level, None]:
        """The levels at which a job may be able to start after a change.

        A change at one level can also free the top level, the level that is next to get the whole
        processor, and the levels that share a reservation. Looking at every level instead would
        make each change cost time in proportion to the number of running commands.
        """
        if changed is None:
            levels, self._held_up = self._held_up, {}
        else:
            levels = {changed: None}
        for level in (self.top, self.top.oldest_innermost()):
            levels[level] = None
        for turn in self._sole:
            levels[turn.level] = None
        return levels

    def _wake_next(self, level: Level) -> None:
        if (job := self.next_in(level)) is None:
            return
        if (action := self.action_for(job)) is WAIT:
            # A waiting exclusive job is found through `oldest_innermost` instead.
            if job.options.urgent or not job.options.is_exclusive:
                self._held_up[level] = None
            return
        # A worker runs the top level's recovery, so that cancelling a caller cannot cut it short.
        if job.wakeup is None or (action is RECOVER and level is self.top):
            self.wake_worker()
        else:
            job.wakeup.wake()

    def _watch_recovery(self, recovery: Recovery) -> None:
        """Stop a recovery's clock while an urgent command holds up the commands inside it.

        While closing, also abandon a recovery that no job waits for.
        """
        if self.is_closing and not recovery.queue.size:
            recovery.abandon()
        is_held_up = any(turn.holder.options.urgent for turn in self._sole) and any(
            level.in_recovery and level.queue.size and self._is_beside_urgent(level)
            for level in self._nested
        )
        recovery.hold_timer(is_held_up, self.now())

    def on_alarm(self) -> None:
        now = self.now()
        for job in self.deadlines.late_jobs(now):
            self.stop_waiting(job)
        self.deadlines.name_stuck(self.top.running_jobs(), now)
        if self.gate.settled_at is not None and self.gate.is_settling(now):
            self.deadlines.ring_by(self.gate.settled_at)
        elif self.gate.settled_at is not None:
            self.gate.end_settling()
            self.wake()

    def stop_waiting(self, job: Job) -> None:
        """The job's `start_within` is up. An ordinary job ends, and an urgent job is forced."""
        if not job.options.urgent:
            job.signal(WATCHDOG, job.timeout())
            return
        if job.options.is_forced:  # The job waits for another urgent job, and keeps its place.
            return
        queue = job.level.queue
        queue.leave(job)
        job.options, job.deadline = job.options.replaced(is_forced=True), inf
        queue.join(job)
        if job.scope is not None:  # The job's own task is running a nested recovery.
            job.scope.cancel()
        self.wake(job.level)

    # Joining and leaving a queue

    def level_for(self, task: Task) -> Level:
        turn = turn_around(task, self.held)
        return self.top if turn is None else turn.open_inner()

    def may_skip_queue(self, job: Job) -> bool:
        """Whether the job can start now, with no listener or observer to see it in the queue."""
        level, options = job.level, job.options
        is_ordinary = options.group is None and level.reservation is None
        return (
            not (level.queue.size or self.publisher.may_be_heard or options.preempt)
            and self.current_halt is None
            and options.key is None
            and (is_ordinary or (self._obstacle(job) is None and self._refusal(job) is None))
            and self.action_for(job) is START
        )

    def try_submit(self, job: Job) -> bool:
        """Accept a job, or refuse it for a halt. False if the queue has no room for the job."""
        if self.current_halt is not None and self._cancel_if_halted(job):
            return True
        # This job is cleanup after Ctrl-C or an exit, and nobody would call `resume` for it.
        if self.is_paused and interruptions_in(sys.exception()):
            job.options = job.options.replaced(passes_pause=True)
        if not job.level.queue.has_room_for(job):
            return False
        self._accept(job)
        if job.options.start_within != inf:
            self._start_timer(job)
        return True

    def wait_for_room(self, job: Job, on_admission: Callable[[], object]) -> None:
        replaced = job.level.queue.wait_for_room(job, on_admission)
        if job.options.start_within != inf:
            self._start_timer(job)
        if replaced is not None:
            replaced.cancel(_REPLACED)

    def _start_timer(self, job: Job) -> None:
        seconds = job.options.start_within
        if job.verdict is None and not job.options.is_forced and (seconds or not self._is_due(job)):
            job.deadline = min(job.deadline, self.now() + seconds)
            self.deadlines.watch_waiting(job)

    def _is_due(self, job: Job) -> bool:
        """Whether the job will start without any wait, which is what `start_within=0` asks."""
        level = job.level
        if job.phase is not QUEUED or (first := self.next_in(level)) is None:
            return False
        if first is not job and (
            level.reservation is not None
            or len(level.turns) + level.queue.size > level.slots
            or self._obstacle(job) is not None
            or any(other.options.rank <= job.options.rank for other in self._top_exclusives)
        ):
            return False
        return self.action_for(first) is START and self.action_for(job) is START

    def _accept(self, job: Job) -> None:
        level, options = job.level, job.options
        replaced = level.queue.join(job)
        if self._supervisor is not None:
            job.since = self.now()
        if level is not self.top:
            self._nested[level] = None
        if options.is_exclusive:
            self._exclusives_like(job).add(job)
        if level.queue.first is job:
            self.wake(level)
        if self.publisher.may_be_heard:
            self.publisher.publish(job, PENDING, replaced)
        if replaced is not None:
            replaced.cancel(_REPLACED)
        if options.urgent and options.key is not None:
            for each in (self.top, *self._nested):  # It overtakes the jobs at every level.
                if (overtaken := each.queue.ordinary_with(options.key)) is not None:
                    overtaken.cancel(_REPLACED)  # Or it would run afterwards, and undo this job.
        if options.preempt:
            for other in self.running_at(level):
                if not (other.options.preempt or other.options.urgent):
                    other.cancel(_PREEMPTED)

    def _exclusives_like(self, job: Job) -> set[Job]:
        return self._top_exclusives if job.level is self.top else self._nested_exclusives

    def admit(self, level: Level) -> None:
        """Accept the jobs that wait for room, as far as there is room."""
        while (job := level.queue.next_to_admit()) is not None:
            submitter = level.queue.leave(job)
            assert submitter is not None
            submitter.on_admission()
            submitter.context.run(self._accept, job)

    def withdraw(self, job: Job) -> None:
        """End a job that got its verdict before it started."""
        assert job.verdict is not None
        level, was_announced = job.level, job.phase is QUEUED
        if job.context is not None:
            job.log_failure()
        if job.phase is not SUBMITTED and (submitter := level.queue.leave(job)) is not None:
            submitter.on_admission()
        job.phase = DROPPED
        self.deadlines.forget_waiting(job)
        self._exclusives_like(job).discard(job)
        self._after_change(level, concerns_all=job.options.is_exclusive)
        if not was_announced:
            self.publisher.publish(job, PENDING)
        self.publisher.publish(job, job.verdict)
        self.admit(level)

    def may_still_start(self, job: Job) -> bool:
        """The last check before a start. Returns False if the job has ended instead.

        The job's time may be up, or the job may have been cancelled, halted or refused, without the
        scheduler having acted on that yet.
        """
        if job.deadline != inf and self.now() >= job.deadline and not job.options.urgent:
            self.stop_waiting(job)
        if job.sent is not None:
            job.signal(*job.sent)
        if self.current_halt is not None:
            self._cancel_if_halted(job)
        if job.options.group is not None and (cause := self._refusal(job)) is not None:
            turn_away(job, cause, str(cause))
        return job.verdict is None

    def _refusal(self, job: Job) -> Exception | None:
        if job.options.group is None or job.options.urgent:
            return None
        assert self._supervisor is not None
        return self._supervisor.refusal(job.options.group)

    # Taking and ending turns

    def start(self, job: Job, task: Task) -> Turn:
        """Give a turn to a job whose action is START."""
        level, options = job.level, job.options
        if job.phase is QUEUED:
            level.queue.leave(job)
            if options.start_within != inf:
                self.deadlines.forget_waiting(job)
        job.phase = EXECUTING
        host = level if level.reservation is None or options.is_forced else level.host()
        turn = Turn(job, host, task, self.held, job.context is not None)
        if options is not level.defaults or level is not self.top or level.slots > 1:
            self._note_start(job, turn)
        return turn

    def _note_start(self, job: Job, turn: Turn) -> None:
        level, options, host = job.level, job.options, turn.level
        level.served = next(self._starts)
        if options.urgent:
            # Recovery needs the whole processor, so it cannot run in a job that is beside another.
            is_beside = any(len(t.level.turns) > 1 for t in (turn, *host.enclosing_turns()))
            gave_up = self.gate.needs_recovery or self.gate.recovery is not None
            turn.skips_recovery = is_beside or gave_up
        elif options.reserves:
            host.reservation = turn
        if options.is_exclusive or options.urgent:
            self._exclusives_like(job).discard(job)
            self._sole.append(turn)
            self.wake(level)
        elif level.slots > 1:
            self.wake(level)

    def end(self, job: Job, turn: Turn) -> None:
        """Give up the turn of a job that has its verdict and has unwound. Publish the verdict."""
        assert job.verdict is not None
        job.phase, job.scope = ENDED, None
        if job.verdict is not FINISHED and self._supervisor is None and not job.level.in_recovery:
            self.gate.require_recovery()
        if delay := job.options.delay_before_next:
            self.settle_for(delay)
            self.report(job, EventKind.SETTLING, delay)
        self._give_up(turn, job.context is not None)
        self.publisher.publish(job, job.verdict)

    def settle_for(self, delay: float) -> None:
        self.gate.settle_until(settled_at := self.now() + delay)
        self.deadlines.ring_by(settled_at)

    def hold_back(self, until: float) -> None:
        """Start nothing before `until`. Unlike `settle_for`, a later call can shorten the wait."""
        self.gate.hold_until(until)
        self.deadlines.ring_by(max(until, self.now()))

    def start_recovery(self, level: Level, task: Task) -> Turn:
        """Give a turn to a new recovery, for a level whose first job's action is RECOVER."""
        recovery = self.gate.begin_recovery(level.queue, self.now())
        turn = Turn(recovery, level.host(), task, self.held, is_own=False)
        turn.is_cleanup, level.served = True, next(self._starts)
        self._sole.append(turn)
        return turn

    def end_recovery(self, turn: Turn, *, has_succeeded: bool) -> None:
        self.gate.recovery = None
        if not has_succeeded:
            self.gate.require_recovery()
        self._give_up(turn, by_worker=False)

    def fail_next(self, level: Level, cause: Exception) -> None:
        """A failed recovery aborts the job that waited for it. An urgent job starts instead."""
        job = self.next_in(level)
        if job is None or self._is_paused(job):
            log_briefly(logger, ERROR, "recovery failed, and no command was waiting for it", cause)
        elif job.options.urgent:
            log_briefly(
                logger, ERROR, f"recovery failed, so urgent {job.name!r} starts without", cause
            )
            self.stop_waiting(job)
        else:
            turn_away(job, cause, f"recovery failed: {describe(cause)}")

    def _give_up(self, turn: Turn, by_worker: bool) -> None:
        assert turn.task is not None
        if turn.earlier is None:
            del self.held[turn.task]
        else:
            self.held[turn.task] = turn.earlier
        turn.task = None
        level = turn.level
        if turn.inner is None and level is self.top and not self._sole and not self._nested:
            # The usual case: only top-level jobs can be waiting for the turn.
            del level.turns[turn]
            # A worker looks for the next job by itself.
            if not by_worker and (level.queue.size or self.at_rest.sleepers):
                self.wake(level)
        elif turn.inner is None or turn.inner.is_idle:
            self._release(turn)
        # Otherwise the turn stays until its inner level is idle. A guest still runs there, or a
        # command of a task that `nursery.start` has moved out of the holder.

    def _release(self, turn: Turn) -> None:
        level, was_sole = turn.level, turn in self._sole
        del level.turns[turn]
        turn.inner = None
        if was_sole:
            self._sole.remove(turn)
        if level.reservation is turn:
            level.reservation = None
            level.queue.lift(_RESERVATION)
        self._after_change(level, concerns_all=was_sole)

    def _after_change(self, level: Level, *, concerns_all: bool) -> None:
        if (outer := level.outer) is not None and level.is_idle:
            self._nested.pop(level, None)
            self._held_up.pop(level, None)
            if outer.task is None and outer.inner is level:
                self._release(outer)
        self.wake(level)
        if concerns_all:
            self.wake()

    # Control

    def running_at(self, level: Level) -> list[Job]:
        """The jobs of this level that run, here or as guests of a reservation."""
        return [job for job in level.running_jobs() if job.level is level]

    def set_paused(self, is_paused: bool) -> None:
        self.is_paused = is_paused and self._may_pause
        self.wake()

    def end_pausing(self, held: Iterable[Job]) -> None:
        """The processor's block was cancelled: drop what the pause held, and pause no more."""
        self._may_pause = False
        self._cancel_for_close(held)
        self.set_paused(False)

    def cancel_paused(self) -> None:
        self._cancel_for_close([job for job in self.queue.everyone() if self._is_paused(job)])

    def set_needs_recovery(self, is_needed: bool) -> None:
        self.gate.needs_recovery = is_needed and self.gate.recover is not None
        self.wake()

    def unblock(self, group: Hashable) -> None:
        """The supervisor no longer blocks this group."""
        for level in (self.top, *self._nested):
            if level.queue.size:
                level.queue.lift(group)
                self.wake(level)

    def halt(self, reason: str | None) -> None:
        with self._halt_lock:
            self.current_halt = halt = Halt(reason)
        self.trio_thread.call(self._sweep, halt)

    def clear_halt(self) -> None:
        if (halt := self.current_halt) is not None:
            self.trio_thread.call(self._clear, halt)

    def catch_up(self, job: Job) -> None:
        """Apply another thread's cancel, abort or halt to a running job now.

        That thread has sent the Trio thread a message, which may not have been read yet.
        """
        if job.sent is not None:
            job.signal(*job.sent)
        self._cancel_if_halted(job)

    def _cancel_if_halted(self, job: Job) -> bool:
        halt = self.current_halt
        return halt is not None and self.halts(job) and job.cancel(halt.cancellation)

    def _sweep(self, halt: Halt) -> None:
        """Cancel every waiting or running job that the halt applies to, once for each halt."""
        # With no halt in force, a later halt has already been swept and cleared.
        if halt.has_swept or self.current_halt is None:
            return
        halt.has_swept = True
        waiting = [job for level in (self.top, *self._nested) for job in level.queue.everyone()]
        # Choose the jobs first: a listener may clear the halt, and that must not spare any of them.
        halted = [job for job in (*waiting, *self.top.running_jobs()) if self.halts(job)]
        self._report_halt(EventKind.HALTED, halt)
        for job in halted:
            job.cancel(halt.cancellation)

    def _clear(self, halt: Halt) -> None:
        self._sweep(halt)
        with self._halt_lock:
            if self.current_halt is not halt:  # Cleared already, or halted again since.
                return
            self.current_halt = None
        self._report_halt(EventKind.HALT_CLEARED, halt)

    def _report_halt(self, kind: EventKind, halt: Halt) -> None:
        self.publisher.emit(Event(kind, halt.id, None, halt.reason, 0, self.now()))

    def close(self) -> None:
        """Cancel the remaining jobs, except urgent jobs."""
        self.is_closing = True
        self._cancel_for_close([*self.queue.everyone(), *self.running_at(self.top)])
        self.wake()

    def _cancel_for_close(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            if not job.options.urgent:
                job.cancel(WITH_PROCESSOR)

    def refuse_deadlock(self, task: Task, waiting_for: str, job: Job | None = None) -> None:
        """Refuse a wait from inside a command, unless `job` can start beside that command."""
        turn = turn_around(task, self.held)
        if turn is not None and not (job is not None and starts_beside(job, turn.holder)):
            raise RuntimeError(deadlock_message(waiting_for))


def starts_beside(job: Job, holder: Job | Recovery) -> bool:
    """True if `job` is sure to start even while `holder` runs, so `holder` may wait for it."""
    options = job.options
    return options.urgent and options.start_within != inf and not holder.options.urgent


def turn_away(job: Job, cause: Exception, why: str) -> None:
    """End a waiting job with a `RecoveryError`."""
    error = RecoveryError(f"{job.title} never started, because {why}", job.command)
    error.__cause__ = cause
    job.abort(error)


def deadlock_message(waiting_for: str) -> str:
    return (
        f"waiting for {waiting_for} from inside a running command would deadlock, since that "
        "command holds the turn. Use `await processor.run(...)`, which nests, or wait outside"
    )
