"""Who may join the line: room, keys and preemption. No I/O here.

A job for which there is no room waits in the lobby, which is first in, first out. It is not
accepted yet, so nobody has heard of it. A key names at most one job in the two together, which
is why an older job can never replace a newer one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextvars import Context, copy_context
from math import inf
from typing import NamedTuple

from trio_commands._processor.job import Job
from trio_commands._processor.line import Line


class Visitor(NamedTuple):
    """The submitter of a job in the lobby."""

    context: Context
    on_admission: Callable[[], object]


class Queue:
    def __init__(self, capacity: float) -> None:
        self.capacity = capacity
        self.line = Line()
        self.lobby = Line()
        self.visitors: dict[Job, Visitor] = {}
        self._by_key: dict[Hashable, Job] = {}

    def has_room_for(self, job: Job) -> bool:
        if (self.line.size < self.capacity and not self.visitors) or job.options.preempt:
            return True
        rival = self._by_key.get(job.options.key)
        return rival is not None and rival not in self.visitors

    def join(self, job: Job) -> Job | None:
        """Put a job in line. Returns the one with the same key, which the caller must end."""
        rank = _rank(job)
        rival = None if job.options.key is None else self._take_key(job)
        if rival is not None and rival not in self.visitors and _rank(rival) == rank:
            self.line.insert(job, before=rival)
        else:
            self.line.append(job, rank)
        return rival

    def join_lobby(self, job: Job, on_admission: Callable[[], object]) -> Job | None:
        """Like `join`, for a job that has to wait for room."""
        self.visitors[job] = Visitor(copy_context(), on_admission)
        rival = None if job.options.key is None else self._take_key(job)
        if rival is None:
            self.lobby.append(job, 0)
        else:
            self.lobby.insert(job, before=rival)
        return rival

    def has_accepted(self, job: Job) -> bool:
        return job.ahead is not None and job not in self.visitors

    def leave(self, job: Job) -> Visitor | None:
        """Take a job out. Returns its visitor if it was in the lobby."""
        visitor = self.visitors.pop(job, None) if self.visitors else None
        (self.line if visitor is None else self.lobby).remove(job)
        if self._by_key and self._by_key.get(job.options.key) is job:
            del self._by_key[job.options.key]
        return visitor

    def next_to_admit(self) -> Job | None:
        return self.lobby.first if self.line.size < self.capacity else None

    def _take_key(self, job: Job) -> Job | None:
        rival = self._by_key.get(job.options.key)
        self._by_key[job.options.key] = job
        return rival


def _rank(job: Job) -> float:
    return inf if job.options.preempt else job.options.priority
