"""The timers that a cancel scope cannot provide.

They end a wait at `start_within`, end the rest between two commands, and warn of a command that
ignores its watchdog.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf

from trio_commands._common.alarm import Alarm
from trio_commands._common.timers import Timers
from trio_commands._processor.rules.job import EXECUTING, Job, logger

# Seconds that a body may take to unwind after its watchdog, before a warning is logged.
GRACE = 0.1


class Deadlines:
    """One alarm for a whole processor: a timer for each command would double a command's cost."""

    def __init__(self) -> None:
        self.alarm = Alarm(shield=True)
        self.ring_by = self.alarm.ring_by
        self._next_watchdog = inf
        self._stalled_at = -inf  # When the alarm last rang late, as the whole loop was blocked.
        self._waiting = Timers[Job]()
        self._named: set[Job] = set()  # The stuck jobs that have been warned of already.
        self._excuses: dict[Job, dict[object, float]] = {}  # Until when each cleanup may go on.

    def watch_running(self, job: Job) -> None:
        if job.deadline < self._next_watchdog:
            self._look_after(job.deadline)

    def excuse(self, job: Job, cleanup: object, until: float, *, has_ended: bool) -> None:
        """A chain's cleanup may keep this job past its watchdog, and that is no sign of trouble."""
        ends = self._excuses.setdefault(job, {})
        ends.pop(cleanup, None)
        ends[None if has_ended else cleanup] = until  # Of those that have ended, the last counts.
        self._look_after(until)

    def _look_after(self, time: float) -> None:
        self._next_watchdog = min(self._next_watchdog, time)
        self.ring_by(time + GRACE)

    def watch_waiting(self, job: Job) -> None:
        self._waiting.set(job, job.deadline)
        self.ring_by(job.deadline)

    def forget_waiting(self, job: Job) -> None:
        self._waiting.cancel(job)

    def late_jobs(self, now: float) -> Iterator[Job]:
        """The waiting jobs whose `start_within` is up."""
        for job in self._waiting.pop_due(now):
            if job.is_waiting and job.deadline <= now:
                yield job
        self.ring_by(self._waiting.earliest)

    def name_stuck(self, running: Iterable[Job], now: float) -> None:
        """Warn, once, of each job that is still running well after its watchdog."""
        due = max(self._next_watchdog, self._stalled_at) + GRACE
        if now > due + GRACE / 2 and self._stalled_at < self._next_watchdog:
            # The loop was blocked, so no body has had a chance to unwind yet.
            self._stalled_at, due = now, now + GRACE
        if now < due:
            self.ring_by(due)
            return
        named, self._named, self._next_watchdog = self._named, set(), inf
        self._excuses = {job: e for job, e in self._excuses.items() if job.phase is EXECUTING}
        for job in running:
            if now < (due := max([job.deadline, *self._excuses.get(job, {}).values()])) + GRACE:
                self._look_after(due)
                continue
            self._named.add(job)
            if job not in named:
                logger.warning(
                    "command %r ignores its watchdog and holds the queue: "
                    "look for a shield, or a thread that is stuck",
                    job.name,
                )
