"""A Trio run in virtual time that plain code steps by hand, and that always comes to an end.

With an autojumping clock, guest mode never waits for I/O. So no thread is involved, and time
stands still whenever the host is not stepping.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import outcome
import trio
from trio.lowlevel import RunVar, Task
from trio.testing import MockClock, active_thread_count

from trio_commands._common.quantities import check_duration, check_limit
from trio_commands.testing._places import MAIN_TASK, TaskCounter
from trio_commands.testing._stuck import describe_tasks, force_awake, remove_shields

QUIET_TICKS = 5  # Jumping the clock takes two or three, in which no task runs.
DEADLOCK_AFTER = 3600.0
MANY_STEPS = 1_000
MAX_STEPS = 200_000


@dataclass(frozen=True)
class Limits:
    """When to give up on a run whose tasks keep moving, which may or may not be stuck."""

    deadlock_after: float
    max_steps: float

    def __post_init__(self) -> None:
        check_duration("deadlock_after", self.deadlock_after)
        check_limit("max_steps", self.max_steps)

    def complaint(self, what: str, steps: int, seconds: float) -> str | None:
        if steps > self.max_steps:
            return (
                f"{what} hit the limit of max_steps={self.max_steps} after {seconds:g} virtual "
                "seconds. If it is long and not stuck, raise max_steps"
            )
        # A task that ticks hides a deadlock. One long sleep is none, so both must be large.
        if steps > MANY_STEPS and seconds > self.deadlock_after:
            return (
                f"deadlock in {what}: it has not ended after {seconds:g} virtual seconds and "
                f"{steps} task steps, so it hit the limit of deadlock_after="
                f"{self.deadlock_after:g}. If it is long and not stuck, raise deadlock_after"
            )
        return None


class GuestRun(trio.abc.Instrument):
    """Runs `main` only while `run_until` is stepping it. `ending` is set once the run is over."""

    def __init__(self, main: Callable[[], Awaitable[object]], limits: Limits) -> None:
        self.ending: outcome.Outcome[object] | None = None
        self._limits = limits
        self._clock = MockClock(autojump_threshold=0)
        self._ticks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._scope = trio.CancelScope()
        self._task: Task | None = None
        self._crash: BaseException | None = None
        self._steps = 0
        trio.lowlevel.start_guest_run(
            self._main,
            main,
            run_sync_soon_threadsafe=self._ticks.put,
            done_callback=self._note_ending,
            host_uses_signal_set_wakeup_fd=True,
            clock=self._clock,
            instruments=[self, TaskCounter()],
        )

    def before_task_step(self, task: Task) -> None:
        self._steps += 1

    def run_until(self, is_done: Callable[[], object], what: str) -> None:
        """Step until `is_done()` or the run's end. A deadlock ends the run, and is raised."""
        if (complaint := self._step_until(is_done, what, self._limits)) is not None:
            assert self._task is not None
            raise AssertionError(f"{complaint}\n{describe_tasks(self._task)}") from self.abandon()

    def abandon(self) -> BaseException | None:
        """End the run by force, or no other could start in this thread. Returns its error."""
        self._scope.cancel()
        # The user's limit may be too low to unwind in, or too high ever to be reached.
        limits = replace(self._limits, max_steps=MAX_STEPS)
        for force in (None, *[remove_shields] * 10, *[force_awake] * 100):
            if force is not None and self._task is not None:
                force(self._task)
            if self._step_until(lambda: False, "the cleanup", limits) is None:
                break
        return self.ending.error if isinstance(self.ending, outcome.Error) else None

    async def _main(self, main: Callable[[], Awaitable[object]]) -> None:
        self._task = trio.lowlevel.current_task()
        self._task.name = MAIN_TASK
        _current.set(self)
        with self._scope:
            await main()

    def _note_ending(self, ending: outcome.Outcome[object]) -> None:
        """A crash cancels the run, so any other error may be only the result of that."""
        self.ending = ending if self._crash is None else outcome.Error(self._crash)

    def _step_until(self, is_done: Callable[[], object], what: str, limits: Limits) -> str | None:
        """Returns what is wrong, if it cannot get there."""
        now = self._clock.current_time
        first_step, start, quiet = self._steps, now(), 0
        while self.ending is None and not is_done():
            before = self._steps, now()
            self._ticks.get()()
            quiet = quiet + 1 if (self._steps, now()) == before else 0
            steps, seconds = self._steps - first_step, now() - start
            if self.ending is not None or is_done():
                break
            if quiet > QUIET_TICKS:
                if not active_thread_count():
                    return f"deadlock in {what}: every task is waiting, and no timer is set"
                time.sleep(0.001)
            elif (complaint := limits.complaint(what, steps, seconds)) is not None:
                return complaint
        return None


_current: RunVar[GuestRun | None] = RunVar("guest_run", default=None)


def is_abandoned() -> bool:
    """Whether this example or trial is being ended by force, after a deadlock or a crash."""
    return (guest := _current.get()) is not None and guest._scope.cancel_called


def report_crash(error: BaseException) -> None:
    """End the example or trial, if this is one, with an error that belongs to none of its tasks."""
    if (guest := _current.get()) is not None and guest._crash is None:
        guest._crash = error
        guest._scope.cancel()
