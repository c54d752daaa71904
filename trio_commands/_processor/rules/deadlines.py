"""The times that no cancel scope can serve: `start_within`, settling, and an ignored watchdog."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from math import inf

from trio_commands._common.alarm import Alarm
from trio_commands._common.timers import Timers
from trio_commands._processor.rules.job import Job, logger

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
        self._named: set[Job] = set()

    def watch_running(self, job: Job) -> None:
        if job.deadline < self._next_watchdog:
            self._next_watchdog = job.deadline
            self.ring_by(job.deadline + GRACE)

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
        for job in running:
            if now < job.deadline + GRACE:
                self.watch_running(job)
                continue
            self._named.add(job)
            if job not in named:
                logger.warning(
                    "command %r ignores its watchdog and holds the queue: "
                    "look for a shield, or a thread that is stuck",
                    job.name,
                )
