"""Jobs in order: by rank, then first in, first out."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from heapq import heapify, heappop, heappush
from typing import Any

from trio_commands._processor.rules.job import Job
from trio_commands._processor.rules.options import Rank


class _Tier:
    """The head of one rank's ring of jobs. `behind` is the first job, and `ahead` is the last."""

    __slots__ = ("ahead", "behind")

    def __init__(self) -> None:
        self.ahead: Any = self
        self.behind: Any = self


class RankedList:
    """The jobs of each rank form a ring, which is linked through the jobs themselves.

    So a job joins, leaves or takes another's place in O(1), and costs no memory beyond its own.
    """

    def __init__(self) -> None:
        self.first: Job | None = None
        self._size = 0
        self._tiers: dict[Rank, _Tier] = {}
        self._ranks: list[Rank] = []  # A heap.

    def __iter__(self) -> Iterator[Job]:
        for rank in sorted(self._tiers):
            tier = self._tiers[rank]
            job = tier.behind
            while job is not tier:
                yield job
                job = job.behind

    def append(self, job: Job, rank: Rank) -> None:
        tier = self._tiers.get(rank) or self._open_tier(rank)
        job.ahead = last = tier.ahead
        job.behind = tier
        last.behind = tier.ahead = job
        self._size += 1
        if last is tier:
            self.first = self._find_first()

    def insert(self, job: Job, before: Job) -> None:
        job.ahead, job.behind = before.ahead, before
        job.ahead.behind = before.ahead = job
        self._size += 1
        if before is self.first:
            self.first = job

    def remove(self, job: Job) -> None:
        ahead, behind = job.ahead, job.behind
        ahead.behind = behind
        behind.ahead = ahead
        job.ahead = job.behind = None
        self._size -= 1
        if job is self.first:
            self.first = self._find_first() if behind is ahead else behind

    def _find_first(self) -> Job | None:
        while self._size:
            tier = self._tiers[self._ranks[0]]
            if tier.behind is not tier:
                return tier.behind  # type: ignore[no-any-return]
            del self._tiers[heappop(self._ranks)]
        return None

    def _open_tier(self, rank: Rank) -> _Tier:
        # `_find_first` never reaches the empty rings behind a busy rank, so drop them here.
        if len(self._tiers) > 2 * self._size + 8:
            self._tiers = {r: tier for r, tier in self._tiers.items() if tier.behind is not tier}
            self._ranks = sorted(self._tiers)
        heappush(self._ranks, rank)
        tier = self._tiers[rank] = _Tier()
        return tier


_Place = tuple[Rank, int]
_Entry = tuple[_Place, int, Job, Hashable]  # A place, a tie-breaker, the job, and its obstacle.


class PassedOver:
    """The jobs that reached the front while an obstacle was in their way. They keep their order.

    When an obstacle is lifted, only its first job comes back. The next job comes back when that
    first job leaves. So an obstacle that comes and goes costs the same, however many jobs it holds
    up.
    """

    def __init__(self) -> None:
        self.places: dict[Job, _Place] = {}
        self._tickets = itertools.count()
        self._held: dict[Hashable, list[_Entry]] = {}  # Heaps, by obstacle.
        self._back: list[_Entry] = []  # A heap.
        self._removals = 0

    def first(self) -> Job | None:
        """The first of the jobs that have come back."""
        while self._back:
            if self._is_current(entry := self._back[0]):
                return entry[2]
            heappop(self._back)
            self.lift(entry[3])
        return None

    def add(self, job: Job, obstacle: Hashable) -> None:
        """Hold up a new job, or the job that `first` returned."""
        if job not in self.places:
            self.places[job] = job.options.rank, next(self._tickets)
        elif (earlier := heappop(self._back)[3]) != obstacle:
            self.lift(earlier)
        heappush(self._held.setdefault(obstacle, []), self._entry(job, obstacle))

    def insert(self, job: Job, like: Job) -> None:
        """Give `job` the place of `like`. The scheduler finds the new job's obstacle later."""
        self.places[job] = self.places[like]
        heappush(self._back, self._entry(job, None))

    def lift(self, obstacle: Hashable) -> None:
        if (held := self._held.get(obstacle)) is not None:
            heappush(self._back, heappop(held))
            if not held:
                del self._held[obstacle]

    def remove(self, job: Job) -> None:
        """The job's entry stays in its heap until it reaches the top, or most entries are stale."""
        del self.places[job]
        self._removals += 1
        if self._removals > len(self.places):
            self._back = [
                entry
                for heap in (self._back, *self._held.values())
                for entry in heap
                if self._is_current(entry)
            ]
            heapify(self._back)
            self._held, self._removals = {}, 0

    def _entry(self, job: Job, obstacle: Hashable) -> _Entry:
        return self.places[job], next(self._tickets), job, obstacle

    def _is_current(self, entry: _Entry) -> bool:
        return self.places.get(entry[2]) is entry[0]
