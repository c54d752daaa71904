"""A Trio run in virtual time that plain code steps by hand, and that always comes to an end.

With an autojumping clock, guest mode never waits for I/O. So no thread is involved, and time
stands still whenever the host is not stepping.
"""

from __future__ import annotations

import queue
import time
from collections.abc import Awaitable, Callable

import outcome
import trio
from trio.lowlevel import RunVar, Task
from trio.testing import MockClock, active_thread_count

from trio_commands._common.errors import reraise
from trio_commands.testing._stuck import describe_tasks, force_awake, remove_shields

QUIET_TICKS = 5  # Jumping the clock takes two or three, in which no task runs.
DEADLOCK_AFTER = 3600.0
MANY_STEPS = 1_000
MOST_STEPS = 200_000


class GuestRun(trio.abc.Instrument):
    def __init__(self, main: Callable[[], Awaitable[object]], deadlock_after: float) -> None:
        self.ending: outcome.Outcome[object] | None = None
        self._deadlock_after = deadlock_after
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
            instruments=[self],
        )

    def before_task_step(self, task: Task) -> None:
        self._steps += 1

    def run_until(self, is_done: Callable[[], object], what: str) -> None:
        """Step until `is_done()` or the run's end. A deadlock ends the run, and is raised."""
        if (symptom := self._step_until(is_done)) is not None:
            assert self._task is not None
            report = f"deadlock in {what}: {symptom}\n{describe_tasks(self._task)}"
            raise AssertionError(report) from self.abandon()

    def abandon(self) -> BaseException | None:
        """End the run by force, or no other could start in this thread. Returns its error."""
        self._scope.cancel()
        for force in (None, *[remove_shields] * 10, *[force_awake] * 100):
            if force is not None and self._task is not None:
                force(self._task)
            if self._step_until(lambda: False) is None:
                break
        return self.ending.error if isinstance(self.ending, outcome.Error) else None

    async def _main(self, main: Callable[[], Awaitable[object]]) -> None:
        self._task = trio.lowlevel.current_task()
        _current.set(self)
        with self._scope:
            await main()
        if self._crash is not None:
            reraise(self._crash)

    def _note_ending(self, ending: outcome.Outcome[object]) -> None:
        self.ending = ending

    def _step_until(self, is_done: Callable[[], object]) -> str | None:
        """Returns the symptom, if it cannot get there."""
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
                    return "every task is waiting, and no timer is set"
                time.sleep(0.001)
            # A task that ticks hides a deadlock. One long sleep is none, so both must be large.
            elif steps > MOST_STEPS or (steps > MANY_STEPS and seconds > self._deadlock_after):
                return f"it has not ended after {seconds:g} virtual seconds and {steps} task steps"
        return None


_current: RunVar[GuestRun | None] = RunVar("guest_run", default=None)


def report_crash(error: BaseException) -> None:
    """End the example or trial, if this is one, with an error that belongs to none of its tasks."""
    if (guest := _current.get()) is not None and guest._crash is None:
        guest._crash = error
        guest._scope.cancel()
