"""The jobs that wait at one level: their order, the room for them, and their keys.

A job's *place* is its rank and then its ticket, so jobs of one rank are first in, first out. A job
that reaches the front while an obstacle is in its way is *passed over*: it moves to that obstacle's
own list, and keeps its place. When the obstacle is lifted, only its first job comes back, and the
next follows once that one has left. So an obstacle that comes and goes costs the same, however many
jobs it holds up.

A job for which there is no room waits outside, first in, first out. Such a job is not accepted yet,
so no listener has heard of it. A key names at most one job, inside or outside, which is why an
older job can never replace a newer job.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from contextvars import Context, copy_context
from typing import NamedTuple

from sortedcontainers import SortedList

from trio_commands._processor.rules.job import QUEUED, SUBMITTED, WAITING_FOR_ROOM, Job
from trio_commands._processor.rules.options import Rank

_NO_ROOM = object()
_next_ticket = itertools.count().__next__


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
        # The places, by what holds their jobs up: None for nothing, or `_NO_ROOM`, or an obstacle.
        self._lists: dict[Hashable, SortedList] = {}
        # For each job that was passed over, its latest obstacle.
        self._obstacles: dict[Job, Hashable] = {}
        self._by_key: dict[Hashable, Job] = {}

    def __iter__(self) -> Iterator[Job]:
        inside = (places for why, places in self._lists.items() if why is not _NO_ROOM)
        return (place[-1] for place in sorted(itertools.chain(*inside)))

    def everyone(self) -> list[Job]:
        """All the jobs. Jobs outside come first, so that cancelling in this order admits none."""
        return [*(place[-1] for place in self._lists.get(_NO_ROOM, ())), *self]

    def pass_over(self, job: Job, obstacle: Hashable) -> None:
        """Leave the first job out of `first` until `lift(obstacle)`."""
        self._remove(job, None)
        if (earlier := self._obstacles.get(job, obstacle)) != obstacle:
            self.lift(earlier)
        self._obstacles[job] = obstacle
        self._add(job, obstacle)

    def lift(self, obstacle: Hashable) -> None:
        """The obstacle has gone: bring back the first job that it held up."""
        if (job := self._first_in(obstacle)) is not None:
            self._remove(job, obstacle)
            self._add(job, None)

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
        is_heir = older is not None and older.phase is QUEUED and older.options.rank == rank
        job.place = _place(job, rank, older if is_heir else None)
        self._add(job, None)
        job.phase = QUEUED  # Only now, in case a signal handler's `sys.exit` lands in the list.
        self.size += 1
        return older

    def wait_for_room(self, job: Job, on_admission: Callable[[], object]) -> Job | None:
        """Like `join`, for a job that finds the queue full."""
        self.submitters[job] = Submitter(copy_context(), on_admission)
        older = None if job.options.key is None else self._take_key(job)
        job.place, job.phase = _place(job, (0, 0), older), WAITING_FOR_ROOM
        self._add(job, _NO_ROOM)
        return older

    def leave(self, job: Job) -> Submitter | None:
        """Take a job out. Returns its submitter if it was waiting for room."""
        if self._by_key and self._by_key.get(key := _key(job)) is job:
            del self._by_key[key]
        if job.phase is WAITING_FOR_ROOM:
            self._remove(job, _NO_ROOM)
        elif (obstacle := self._obstacles.pop(job, None)) is None:
            self._remove(job, None)
        elif job.place in self._lists.get(obstacle, ()):
            self._remove(job, obstacle)
        else:  # It had come back, so now the next job behind that obstacle does.
            self._remove(job, None)
            self.lift(obstacle)
        self.size -= job.phase is QUEUED
        job.place, job.phase = None, SUBMITTED
        return self.submitters.pop(job, None)

    def ordinary_with(self, key: Hashable) -> Job | None:
        return self._by_key.get((key, False))

    def next_to_admit(self) -> Job | None:
        return self._first_in(_NO_ROOM) if self.size < self.capacity else None

    def _add(self, job: Job, why: Hashable) -> None:
        if (places := self._lists.get(why)) is None:
            places = self._lists[why] = SortedList()
        try:
            places.add(job.place)
        except SystemExit:  # From a signal handler. It may have left the list half changed.
            self._lists[why] = SortedList(place for place in places if place is not job.place)
            raise
        if why is None and (self.first is None or job.place < self.first.place):
            self.first = job

    def _remove(self, job: Job, why: Hashable) -> None:
        if job is self.first:  # The usual case, which needs no search.
            self._lists[why].pop(0)
            self.first = self._first_in(None)
        else:
            self._lists[why].remove(job.place)
        if why is not None and not self._lists[why]:
            del self._lists[why]

    def _first_in(self, why: Hashable) -> Job | None:
        return places[0][-1] if (places := self._lists.get(why)) else None

    def _take_key(self, job: Job) -> Job | None:
        older = self._by_key.get(key := _key(job))
        self._by_key[key] = job
        return older


def _place(job: Job, rank: Rank, older: Job | None) -> tuple[object, ...]:
    """A job that replaces another gets the older ticket. Its own comes last, to break that tie."""
    ticket = _next_ticket()
    return *rank, ticket if older is None else older.place[2], ticket, job


def _key(job: Job) -> Hashable:
    """Urgent jobs have separate keys, so that an ordinary job never replaces an urgent one."""
    return job.options.key, job.options.urgent
