"""All that a device may do to its processor, beyond what users can.

A device holds one `Supervision` of its processor, and a `Handle` on each command that makes a
request. The device sees no job, turn or level.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from math import inf
from typing import Any

import trio
from trio.lowlevel import current_task, enable_ki_protection

from trio_commands._common.errors import CommandTimeoutError
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.lifetime import ProcessorPlan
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

__all__ = ["GROUP", "Gate", "Handle", "ProcessorPlan", "Recovery", "Supervision", "check_hashable"]
Work = Callable[[], Awaitable[object]]


class Handle:
    """A device's view of one command."""

    __slots__ = ("_job", "is_urgent")

    def __init__(self, job: Job) -> None:
        self._job = job
        self.is_urgent = job.options.urgent

    @staticmethod
    def current() -> Handle:
        """The handle of the command that this code runs in."""
        return Handle(running_job.get())  # type: ignore[arg-type]

    @property
    def id(self) -> int:
        return self._job.id

    @property
    def command(self) -> Command[Any]:
        return self._job.command  # type: ignore[no-any-return]

    @property
    def deadline(self) -> float:
        return self._job.deadline

    @property
    def delay_before_next(self) -> float:
        return self._job.options.delay_before_next

    @property
    def queued_at(self) -> float:
        return self._job.since

    @property
    def is_waiting(self) -> bool:
        return self._job.is_waiting

    @property
    def is_unwinding(self) -> bool:
        """True if the command's ending is decided, or its time is up."""
        return self._job.verdict is not None or self._job.is_overdue()

    def cancel(self, how: str) -> None:
        self._job.cancel(Cancellation(how))

    def turn_away(self, cause: Exception) -> None:
        """End the waiting command with a `RecoveryError` that has this cause."""
        turn_away(self._job, cause, str(cause))

    def explain_timeout(self, why: Callable[[], str]) -> None:
        """If the command is unwinding because its time is up, say more in its error."""
        job = self._job
        if job.verdict in (None, WATCHDOG) and job.is_overdue():
            error = CommandTimeoutError(f"{job.timeout().error}: {why()}", job.command)
            job.verdict, job.result = WATCHDOG, Failure(error, None)

    @contextmanager
    def watchdog_stopped(self) -> Iterator[None]:
        """Stop the watchdog during the block, and start it afresh afterwards."""
        watchdog = self._job.options.watchdog
        self._job.reset_watchdog(inf)
        try:
            yield
        finally:
            self._job.reset_watchdog(watchdog)


class _OwnCommand(Command[object]):
    """The library's own work, which Ctrl-C must not keep from starting."""

    def __init__(self, work: Work) -> None:
        self._work = work

    async def on_execute(self) -> object:
        return await self._work()

    _perform = on_execute  # `Command._perform` would let Ctrl-C in.


class Supervision:
    """A device's view of its processor."""

    def __init__(self, processor: CommandProcessor, label: str) -> None:
        self._scheduler = scheduler = processor._scheduler
        scheduler.label = label
        self._last: Job | None = None
        self.halt = scheduler.halt
        self.emit = scheduler.publisher.emit
        self.unblock = scheduler.unblock
        self.hold_back = scheduler.hold_back
        self.set_needs_recovery = scheduler.set_needs_recovery
        self.observers = scheduler.publisher.observers

    # Holding commands back

    @property
    def settled_at(self) -> float:
        return self._scheduler.gate.settled_at or -inf

    def settle(self) -> None:
        """Rest for `delay_before_next` after traffic that was no command, such as a probe."""
        if delay := self._scheduler.top.defaults.delay_before_next:
            self._scheduler.settle_for(delay)

    # Recovery

    @property
    def recovery(self) -> Recovery | None:
        return self._scheduler.gate.recovery

    def waiting_for(self, recovery: Recovery) -> list[Handle]:
        """The commands that wait for a recovery. In a reservation, they include the guests."""
        levels = self._turn_of(recovery).level.sharers()
        return [Handle(job) for level in levels for job in level.queue if not level.keeps_out(job)]

    def begin_closing(self) -> None:
        """From now on, a recovery ends as soon as no command waits for it."""
        self._scheduler.is_closing = True
        self._scheduler.wake()

    # Who is running

    def is_caller_nested(self) -> bool:
        return self._scheduler.level_for(current_task()) is not self._scheduler.top

    def is_caller_urgent(self) -> bool:
        """Whether a command of this task would be nested in an urgent command."""
        return self._scheduler.level_for(current_task()).is_urgent

    def has_urgent_beside(self, handle: Handle | None) -> bool:
        """Whether an urgent command is running, and `handle` is outside that command.

        With no handle, the question is about the current task.
        """
        return self._urgent_beside(handle) is not None

    async def wait_out_urgent(self, handle: Handle | None) -> None:
        while (urgent := self._urgent_beside(handle)) is not None:
            wakeup = Wakeup()
            remove = urgent.when_ended(wakeup.wake)
            try:
                await wakeup.wait()
            finally:
                remove()

    def _urgent_beside(self, handle: Handle | None) -> Job | None:
        urgent = [other for other in self._scheduler.top.running_jobs() if other.options.urgent]
        return None if not urgent or self._is_inside(urgent[-1], handle) else urgent[-1]

    def _is_inside(self, outer: Job, handle: Handle | None) -> bool:
        if handle is not None and handle._job is outer:
            return True
        level = self._scheduler.level_for(current_task()) if handle is None else handle._job.level
        return any(turn.holder is outer for turn in level.enclosing_turns())

    def _turn_of(self, holder: Job | Recovery) -> Turn:
        return next(turn for turn in self._scheduler.top.all_turns() if turn.holder is holder)

    # Commands of the device's own

    async def run_inside(self, outer: Handle, work: Work, **given: object) -> None:
        """Run a command nested in `outer`, from any task."""
        await self._run(self._job(work, given, self._turn_of(outer._job).open_inner()))

    @enable_ki_protection
    async def run_last(
        self,
        work: Work,
        *,
        name: str,
        watchdog: float,
        start_within: float,
        nested_start_within: float,
    ) -> None:
        """Run a device's `on_close` as an urgent command that nothing can cancel.

        It runs even though the processor takes no more work. `start_within` bounds its own wait for
        a turn, and `nested_start_within` the wait of each command inside it.
        """

        async def begin() -> None:
            job.options = job.options.replaced(start_within=nested_start_within)
            # This command gave up waiting for settling, so its first request must not wait either.
            if job.options.is_forced:
                self._scheduler.gate.end_settling()
            await work()

        given = {"name": name, "watchdog": watchdog, "urgent": True, "start_within": start_within}
        top = self._scheduler.top
        self._last = job = self._job(begin, given, top)
        job.options.is_final = True
        # Only bookkeeping that a signal handler's SystemExit has broken can take this long.
        ends = [other.deadline for other in top.running_jobs() if other.options.urgent]
        with trio.fail_at(max([trio.current_time(), *ends]) + start_within + 2 * watchdog):
            await self._run(job)

    def start_last_now(self) -> None:
        """Have the command of `run_last` stop waiting for its turn."""
        if self._last is not None and self._last.is_waiting:
            self._scheduler.stop_waiting(self._last)

    def skip_recovery_in_last(self) -> None:
        """From now on, the commands inside that of `run_last` wait for no recovery."""
        assert self._last is not None
        self._turn_of(self._last).open_inner().skips_recovery = True

    def _job(self, work: Work, given: Mapping[str, object], level: Level) -> Job:
        options = {**given, "delay_before_next": 0}
        return make_job(_OwnCommand(work), (), options, self._scheduler, level, None)

    async def _run(self, job: Job) -> None:
        await wait_for_turn(self._scheduler, job)
        await execute(self._scheduler, job, current_task())
        job.unwrap()
