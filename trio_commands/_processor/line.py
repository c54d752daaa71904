"""The order in which jobs wait: higher rank first, then first in, first out. No I/O here.

Each rank has a lane, which is a ring linked through the jobs themselves. So a job joins, leaves
or takes another's place in O(1), and costs no memory beyond its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any

from trio_commands._processor.job import Job


class _Lane:
    """Closes a ring: the first job is behind it, and the last is ahead of it."""

    __slots__ = ("ahead", "behind")

    def __init__(self) -> None:
        self.ahead: Any = self
        self.behind: Any = self


class Line:
    def __init__(self) -> None:
        self.size = 0
        self.first: Job | None = None
        self._lanes: dict[float, _Lane] = {}
        self._ranks: list[float] = []  # A heap of the lanes' ranks, negated.

    def __iter__(self) -> Iterator[Job]:
        for rank in sorted(self._lanes, reverse=True):
            lane = self._lanes[rank]
            job = lane.behind
            while job is not lane:
                yield job
                job = job.behind

    def append(self, job: Job, rank: float) -> None:
        lane = self._lanes.get(rank) or self._open_lane(rank)
        job.ahead = last = lane.ahead
        job.behind = lane
        last.behind = lane.ahead = job
        self.size += 1
        if last is lane:
            self.first = self._find_first()

    def insert(self, job: Job, before: Job) -> None:
        job.ahead, job.behind = before.ahead, before
        job.ahead.behind = before.ahead = job
        self.size += 1
        if before is self.first:
            self.first = job

    def remove(self, job: Job) -> None:
        ahead, behind = job.ahead, job.behind
        ahead.behind = behind
        behind.ahead = ahead
        job.ahead = job.behind = None
        self.size -= 1
        if job is self.first:
            self.first = self._find_first() if behind is ahead else behind

    def _find_first(self) -> Job | None:
        while self.size:
            lane = self._lanes[-self._ranks[0]]
            if lane.behind is not lane:
                return lane.behind  # type: ignore[no-any-return]
            del self._lanes[-heappop(self._ranks)]
        return None

    def _open_lane(self, rank: float) -> _Lane:
        if len(self._lanes) > 2 * self.size + 8:  # Empty lanes pile up below a busy one.
            self._lanes = {r: lane for r, lane in self._lanes.items() if lane.behind is not lane}
            self._ranks = sorted(-r for r in self._lanes)
        heappush(self._ranks, -rank)
        lane = self._lanes[rank] = _Lane()
        return lane
