"""The jobs that wait at one level: their order, the room for them, and their keys.

A job for which there is no room waits outside, first in, first out. Such a job is not accepted yet,
so no listener has heard of it. A key names at most one job, inside or outside, which is why an
older job can never replace a newer job.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextvars import Context, copy_context
from heapq import merge
from typing import NamedTuple

from trio_commands._processor.rules.job import QUEUED, SUBMITTED, WAITING_FOR_ROOM, Job
from trio_commands._processor.rules.ranked import PassedOver, RankedList


class Submitter(NamedTuple):
    """Whoever waits for room for a job."""

    context: Context
    on_admission: Callable[[], object]


class Queue:
    """Iterating gives the accepted jobs, in order, and `size` counts them.

    `first` is the first accepted job, leaving out the jobs that an obstacle still holds up.
    """

    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.size = 0
        self.first: Job | None = None
        self.submitters: dict[Job, Submitter] = {}
        self._fresh = RankedList()
        self._passed = PassedOver()
        self._outside = RankedList()
        self._by_key: dict[Hashable, Job] = {}

    def __iter__(self) -> Iterator[Job]:
        places = self._passed.places
        passed = sorted(places, key=places.__getitem__)
        return iter(merge(passed, self._fresh, key=lambda job: job.options.rank))

    def everyone(self) -> list[Job]:
        """All the jobs. Jobs outside come first, so that cancelling in this order admits none."""
        return [*self._outside, *self]

    def pass_over(self, job: Job, obstacle: Hashable) -> None:
        """Leave the first job out of `first` until `lift(obstacle)`. The job keeps its place."""
        if job not in self._passed.places:
            self._fresh.remove(job)
        self._passed.add(job, obstacle)
        self._find_first()

    def lift(self, obstacle: Hashable) -> None:
        self._passed.lift(obstacle)
        self._find_first()

    def has_room_for(self, job: Job) -> bool:
        return (self.size < self.capacity and not self.submitters) or self._lets_in(job)

    def _lets_in(self, job: Job) -> bool:
        """Whether a full queue takes the job: it is urgent, preempts, or replaces a queued job."""
        if job.options.rank[0] < 0:
            return True
        older = self._by_key.get(_key(job))
        return older is not None and older.phase is QUEUED

    def join(self, job: Job) -> Job | None:
        """Accept a job. Returns the older job with the same key, which the caller must end."""
        rank = job.options.rank
        older = None if job.options.key is None else self._take_key(job)
        if older is None or older.phase is not QUEUED or older.options.rank != rank:
            self._fresh.append(job, rank)
        elif older in self._passed.places:
            self._passed.insert(job, like=older)
        else:
            self._fresh.insert(job, before=older)
        job.phase = QUEUED
        self.size += 1
        if self._fresh.first is job or older is not None:
            self._find_first()
        return older

    def wait_for_room(self, job: Job, on_admission: Callable[[], object]) -> Job | None:
        """Like `join`, for a job that finds the queue full."""
        self.submitters[job] = Submitter(copy_context(), on_admission)
        older = None if job.options.key is None else self._take_key(job)
        if older is None:
            self._outside.append(job, (0, 0))
        else:
            self._outside.insert(job, before=older)
        job.phase = WAITING_FOR_ROOM
        return older

    def leave(self, job: Job) -> Submitter | None:
        """Take a job out. Returns its submitter if it was waiting for room."""
        phase, job.phase = job.phase, SUBMITTED
        if self._by_key and self._by_key.get(key := _key(job)) is job:
            del self._by_key[key]
        if phase is WAITING_FOR_ROOM:
            self._outside.remove(job)
            return self.submitters.pop(job)
        self.size -= 1
        if self._passed.places:
            (self._passed if job in self._passed.places else self._fresh).remove(job)
            self._find_first()
        else:
            self._fresh.remove(job)
            self.first = self._fresh.first
        return None

    def next_to_admit(self) -> Job | None:
        return self._outside.first if self.size < self.capacity else None

    def _find_first(self) -> None:
        fresh, passed = self._fresh.first, self._passed.first()
        if fresh is None or passed is None:
            self.first = fresh or passed
        else:
            self.first = passed if passed.options.rank <= fresh.options.rank else fresh

    def _take_key(self, job: Job) -> Job | None:
        older = self._by_key.get(key := _key(job))
        self._by_key[key] = job
        return older


def _key(job: Job) -> Hashable:
    """Urgent jobs have separate keys, so that an urgent and an ordinary job never share a key."""
    return job.options.key, job.options.urgent
