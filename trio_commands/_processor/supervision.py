"""What a device may do to its processor, beyond what users can."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Mapping
from math import inf

import trio
from trio.lowlevel import current_task, enable_ki_protection

from trio_commands._common.errors import CommandTimeoutError
from trio_commands._common.events import Event
from trio_commands._common.wakeup import Wakeup
from trio_commands._processor.lifetime import Plan
from trio_commands._processor.processor import CommandProcessor
from trio_commands._processor.rules.gate import Gate, Recovery
from trio_commands._processor.rules.job import Cancellation, Failure, Job, running_job
from trio_commands._processor.rules.levels import Level, Turn
from trio_commands._processor.rules.options import GROUP, check_hashable
from trio_commands._processor.rules.scheduler import turn_away
from trio_commands._processor.rules.state import WATCHDOG
from trio_commands._processor.running.command import Command
from trio_commands._processor.running.execution import execute, wait_for_turn
from trio_commands._processor.running.submission import make_job

__all__ = [
    "GROUP",
    "Cancellation",
    "Gate",
    "Job",
    "Plan",
    "Recovery",
    "Supervision",
    "check_hashable",
    "explain_timeout",
    "running_job",
    "turn_away",
]
Work = Callable[[], Awaitable[object]]


class _OwnCommand(Command[object]):
    """The library's own work, which Ctrl-C must not keep from starting."""

    def __init__(self, work: Work) -> None:
        self._work = work

    async def on_execute(self) -> object:
        return await self._work()

    _perform = on_execute  # That of `Command` lets Ctrl-C in.


class Supervision:
    def __init__(self, processor: CommandProcessor) -> None:
        self._scheduler = scheduler = processor._scheduler
        self._publisher = scheduler.publisher
        self._last: Job | None = None
        self.has_last = False
        self.observers = scheduler.publisher.observers

    def emit(self, event: Event) -> None:
        self._publisher.emit(event)

    def unblock(self, group: Hashable) -> None:
        self._scheduler.unblock(group)

    def set_needs_recovery(self, is_needed: bool) -> None:
        self._scheduler.set_needs_recovery(is_needed)

    @property
    def recovery(self) -> Recovery | None:
        return self._scheduler.gate.recovery

    def waiting_for(self, recovery: Recovery) -> list[Job]:
        """In a reservation, those are both its own jobs and its guests."""
        levels = self._turn_of(recovery).level.sharers()
        return [job for level in levels for job in level.queue if not level.keeps_out(job)]

    @property
    def settled_at(self) -> float:
        return self._scheduler.gate.settled_at or -inf

    def settle(self) -> None:
        """After something that is no command, as after one."""
        if delay := self._scheduler.top.defaults.delay_before_next:
            self._scheduler.settle_for(delay)

    def begin_closing(self) -> None:
        """From now on, a recovery ends as soon as no command waits for it."""
        self._scheduler.is_closing = True
        self._scheduler.wake()

    def is_starting_more(self) -> bool:
        """Whether a queued command has a free slot."""
        top = self._scheduler.top
        return top.queue.first is not None and len(top.turns) < top.slots

    def is_caller_nested(self) -> bool:
        return self._scheduler.level_for(current_task()) is not self._scheduler.top

    def is_caller_urgent(self) -> bool:
        """Whether a command of this task would be nested in an urgent one."""
        return self._scheduler.level_for(current_task()).is_urgent

    def urgent_beside(self, job: Job | None) -> Job | None:
        """The urgent command that runs, unless that is `job`, or the caller is nested in it."""
        urgent = [other for other in self._scheduler.top.running_jobs() if other.options.urgent]
        if not urgent or job is urgent[-1] or self._is_inside(urgent[-1], job):
            return None
        return urgent[-1]

    async def wait_out_urgent(self, job: Job | None) -> None:
        while (urgent := self.urgent_beside(job)) is not None:
            wakeup = Wakeup()
            remove = urgent.when_ended(wakeup.wake)
            try:
                await wakeup.wait()
            finally:
                remove()

    def is_shut_out(self, job: Job | None) -> bool:
        """Whether the last command has begun, and the caller is no part of it."""
        last = self._last
        return last is not None and last.has_started and not self._is_inside(last, job)

    def _is_inside(self, outer: Job, job: Job | None) -> bool:
        level = self._scheduler.level_for(current_task()) if job is None else job.level
        return any(turn.holder is outer for turn in level.enclosing_turns())

    async def run_inside(self, outer: Job, work: Work, **given: object) -> None:
        """Run a command nested in `outer`, whichever task this is."""
        await self._run(self._job(work, given, self._turn_of(outer).open_inner()))

    def _turn_of(self, holder: Job | Recovery) -> Turn:
        return next(turn for turn in self._scheduler.top.all_turns() if turn.holder is holder)

    @enable_ki_protection
    async def run_last(
        self, work: Work, *, name: str, watchdog: float, start_within: float
    ) -> None:
        """Run an urgent command that nothing can cancel, though the processor is closed."""
        given = {"name": name, "watchdog": watchdog, "urgent": True, "start_within": start_within}
        top = self._scheduler.top
        self._last = job = self._job(work, given, top)
        job.options.is_final = self.has_last = True
        # Only bookkeeping that a signal handler's SystemExit has broken can keep it this long.
        ends = [other.deadline for other in top.running_jobs() if other.options.urgent]
        with trio.fail_at(max([trio.current_time(), *ends]) + start_within + 2 * watchdog):
            await self._run(job)

    def _job(self, work: Work, given: Mapping[str, object], level: Level) -> Job:
        options = {**given, "delay_before_next": 0}
        return make_job(_OwnCommand(work), (), options, self._scheduler, level, None)

    async def _run(self, job: Job) -> None:
        await wait_for_turn(self._scheduler, job)
        await execute(self._scheduler, job, current_task())
        job.unwrap()


def explain_timeout(job: Job, why: str) -> None:
    """Say more in the error of a job that is unwinding because its time is up."""
    if job.verdict in (None, WATCHDOG) and job.is_overdue():
        error = CommandTimeoutError(f"{job.timeout().error}: {why}", job.command)
        job.verdict, job.result = WATCHDOG, Failure(error, None)
