"""The times that no cancel scope can serve: `start_within`, settling, and an ignored watchdog."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from math import inf

import trio

from trio_commands._processor.rules.job import QUEUED, WAITING_FOR_ROOM, Job, logger

GRACE = 0.1  # How long a body may take to unwind after its watchdog, before it is named.


class Deadlines:
    """One alarm for a whole processor.

    The alarm only ever moves earlier, and may ring for nothing. That makes watching a running
    command one comparison, where a timer of its own would cost as much as the watchdog.
    """

    def __init__(self) -> None:
        self.alarm = trio.CancelScope(shield=True)
        self._ring_at = inf
        self._next_watchdog = inf
        self._stalled_at = -inf  # When the alarm last rang late, as the whole loop was blocked.
        self._waiting: list[tuple[float, int, Job]] = []
        self._tickets = itertools.count()
        self._prune_at = 64
        self._named: set[Job] = set()

    def ring_by(self, time: float) -> None:
        if time < self._ring_at:
            self._ring_at = self.alarm.deadline = time

    def reset(self) -> None:
        """The alarm has rung. Whoever still needs it must set it again."""
        self.alarm, self._ring_at = trio.CancelScope(shield=True), inf

    def watch_running(self, job: Job) -> None:
        if job.deadline < self._next_watchdog:
            self._next_watchdog = job.deadline
            self.ring_by(job.deadline + GRACE)

    def watch_waiting(self, job: Job) -> None:
        if len(self._waiting) >= self._prune_at:
            self._waiting = [entry for entry in self._waiting if _still_waits(entry)]
            heapify(self._waiting)
            self._prune_at = 2 * len(self._waiting) + 64
        heappush(self._waiting, (job.deadline, next(self._tickets), job))
        self.ring_by(job.deadline)

    def late_jobs(self, now: float) -> Iterator[Job]:
        """Those whose `start_within` is up."""
        while self._waiting and self._waiting[0][0] <= now:
            if _still_waits(entry := heappop(self._waiting)):
                yield entry[2]
        if self._waiting:
            self.ring_by(self._waiting[0][0])

    def name_stuck(self, running: Iterable[Job], now: float) -> None:
        """Warn, once, of each job that is still running well after its watchdog."""
        due = max(self._next_watchdog, self._stalled_at) + GRACE
        if now > due + GRACE / 2 and self._stalled_at < self._next_watchdog:
            self._stalled_at, due = now, now + GRACE  # Nobody has had a chance to unwind yet.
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


def _still_waits(entry: tuple[float, int, Job]) -> bool:
    deadline, _, job = entry
    return job.phase in (QUEUED, WAITING_FOR_ROOM) and job.deadline == deadline
