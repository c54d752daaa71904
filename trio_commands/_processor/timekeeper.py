"""The deadlines that no cancel scope can serve: `start_within`, and a watchdog that is ignored."""

from __future__ import annotations

import itertools
from heapq import heapify, heappop, heappush
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._processor.job import Job, logger
from trio_commands._processor.turn import Turn

GRACE = 0.1  # How long a body may take to unwind after its watchdog, before it is named.


class Timekeeper:
    """One alarm for a whole processor.

    The alarm only ever moves earlier, and may ring for nothing. That makes watching a running
    command one comparison, where a timer of its own would cost as much as the watchdog.
    """

    def __init__(self) -> None:
        self._ring_at = inf
        self.covers_from = inf  # A watchdog that is due no earlier needs no `watch_running`.
        self._alarm = trio.CancelScope()
        self._stopped = False
        self._pending: list[tuple[float, int, Job]] = []
        self._tickets = itertools.count()
        self._prune_at = 64
        self._named: list[Job] = []

    def watch_running(self, job: Job) -> None:
        self._ring_by(job.deadline + GRACE)

    def watch_pending(self, job: Job) -> None:
        if len(self._pending) >= self._prune_at:
            self._pending = [entry for entry in self._pending if _still_waits(entry)]
            heapify(self._pending)
            self._prune_at = 2 * len(self._pending) + 64
        heappush(self._pending, (job.deadline, next(self._tickets), job))
        self._ring_by(job.deadline)

    def stop(self) -> None:
        self._stopped = True
        self._alarm.cancel()

    @enable_ki_protection
    async def run(self, top: Turn) -> None:
        while not self._stopped:
            self._alarm = trio.CancelScope(deadline=self._ring_at, shield=True)
            with self._alarm:
                await trio.sleep_forever()
            self._ring_at = self.covers_from = inf
            self._expire_pending(top.home.now())
            self._name_stuck(top, top.home.now())

    def _ring_by(self, deadline: float) -> None:
        if deadline < self._ring_at:
            self._ring_at = self._alarm.deadline = deadline
            self.covers_from = deadline - GRACE

    def _expire_pending(self, now: float) -> None:
        while self._pending and self._pending[0][0] <= now:
            if _still_waits(entry := heappop(self._pending)):
                entry[2].expire()
        if self._pending:
            self._ring_by(self._pending[0][0])

    def _name_stuck(self, top: Turn, now: float) -> None:
        named, self._named = self._named, []
        for turn in top.levels():
            if not isinstance(job := turn.holder, Job) or job.state.is_terminal:
                continue
            if now < job.deadline + GRACE:
                self.watch_running(job)
                continue
            self._named.append(job)
            if job not in named:
                logger.warning(
                    "command %r ignores its watchdog and holds the queue: "
                    "look for a shield, or a thread that is stuck",
                    job.name,
                )


def _still_waits(entry: tuple[float, int, Job]) -> bool:
    deadline, _, job = entry
    return job.verdict is None and job.started_at is None and job.deadline == deadline
