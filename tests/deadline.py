"""A deadline for tests in virtual time, so that a hang fails one test and the run goes on.

An autojumping clock keeps Trio's loop spinning even in a deadlock. So the limits are in seconds of
CPU, which a loaded machine does not use up any sooner.
"""

import gc
import time
from contextlib import suppress
from math import inf
from unittest.mock import patch

import pytest
import trio

TICKS_PER_LOOK = 1000
MOST_CLOSES = 100  # A coroutine that awaits in a `finally` block survives one.


def run_with_deadline(test, clock, instruments=(), *, longest_idle=1, longest_run=30):
    deadline = _Deadline(clock, longest_idle, longest_run)
    try:
        return trio.run(test, clock=clock, instruments=[*instruments, deadline])
    except trio.TrioInternalError:
        if deadline.verdict is None:
            raise
    _clear_away(deadline.tasks)
    pytest.fail(deadline.verdict, pytrace=False)


def _clear_away(tasks):
    """What never finished would complain in whichever later test collects it."""
    with patch("sys.unraisablehook", lambda unraisable: None):
        while tasks:
            task = tasks.pop()
            for nursery in task.child_nurseries:
                nursery._children.clear()
            for _ in range(MOST_CLOSES):
                with suppress(BaseException):
                    task.coro.close()
        gc.collect()


class _Deadline(trio.abc.Instrument):
    def __init__(self, clock, longest_idle, longest_run):
        self.verdict, self.tasks = None, []
        self._clock, self._longest_idle, self._longest_run = clock, longest_idle, longest_run
        self._ticks = 0
        self._began_at = self._busy_at = time.thread_time()

    def before_io_wait(self, timeout):
        self._ticks += 1
        if self._ticks % TICKS_PER_LOOK:
            return
        now, statistics = time.thread_time(), trio.lowlevel.current_statistics()
        if statistics.tasks_runnable or statistics.seconds_to_next_deadline != inf:
            self._busy_at = now
        if now - self._busy_at > self._longest_idle:
            self._end_run("deadlock: every task waits, and no timer is set")
        elif now - self._began_at > self._longest_run:
            self._end_run(f"still running after {self._longest_run} s of CPU")

    def _end_run(self, why):
        """Cancelling would not reach a shielded task, so make the loop's next step raise."""
        self.tasks = list(_family(trio.lowlevel.current_root_task()))
        places = "".join(map(_place_of, self.tasks))
        self.verdict = f"{why}, at virtual time {trio.current_time()}{places}"
        self._clock.current_time = _stop


def _stop():
    raise RuntimeError("the test has passed its deadline")


def _family(task):
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _family(child)


def _place_of(task):
    calls = (f"\n    {f.f_code.co_filename}:{line}" for f, line in task.iter_await_frames())
    return f"\n  {task.name}" + "".join(call for call in calls if "site-packages" not in call)
