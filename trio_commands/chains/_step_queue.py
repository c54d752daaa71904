"""The steps that one run of an executor has yet to take."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Awaitable, Iterator

import trio

from trio_commands._common.trio_thread import TrioThread
from trio_commands._common.workarounds.wakeup import Broadcast, Wakeup
from trio_commands.chains._cursor import Cursor
from trio_commands.chains._structure import PlacedStep, Step, make_entry


class StepSource:
    """An executor's steps, and the queue of each of its runs. Its lock guards all of them.

    Normally steps are `kept`, and every run gets them all. With `consume` they are `shared`, and
    each goes to the run that takes it first.
    """

    def __init__(self, kept: list[PlacedStep], *, consume: bool) -> None:
        self.lock = threading.RLock()
        self.kept = kept
        self.shared: deque[tuple[int, PlacedStep]] = deque()
        self.queues: set[StepQueue] = set()
        self.tickets = itertools.count()  # Orders a run's own steps among the shared ones.
        self._consume = consume
        self._count = 0

    def add(self, entry: PlacedStep) -> None:
        with self.lock:
            entry.number = self._count = self._count + 1
            if self._consume:
                self.shared.append((next(self.tickets), entry))
            else:
                self.kept.append(entry)
            for queue in self.queues:
                queue.offer(None if self._consume else entry)

    def put_back(self, taken: tuple[int, PlacedStep]) -> None:
        """Return a shared step that a paused run took, but was stopped before starting."""
        self.shared.appendleft(taken)
        for queue in self.queues:
            queue.offer(None)

    def steps(self) -> list[PlacedStep]:
        with self.lock:
            return [*self.kept, *(entry for _, entry in self.shared)]


class StepQueue:
    """The steps that one run has yet to take: its own, and those that it shares with other runs.

    Iterating takes the steps that are queued now. `passes` makes the interpreter iterate again
    for steps that arrive later. A closed queue accepts no step.
    """

    def __init__(self, source: StepSource, trio_thread: TrioThread, *, stays_open: bool) -> None:
        self._source = source
        self._trio_thread = trio_thread
        self._stays_open = stays_open
        self._own: deque[tuple[int, PlacedStep]] = deque()
        self._taken: tuple[int, PlacedStep] | None = None  # The current step, if it is shared.
        self._wakeup = Wakeup()
        self._is_waiting = False
        self.is_closed = False
        self.idle = Broadcast()
        self.cursor: Cursor | None = None
        with source.lock:
            self._first = source.kept.copy()
            source.queues.add(self)
        self._count = len(self._first)

    def __iter__(self) -> Iterator[PlacedStep]:
        first, self._first = self._first, []
        return iter(first) if first else self._take(len(self._own) + len(self._source.shared))

    @property
    def backlog(self) -> int:
        return len(self._first) + len(self._own) + len(self._source.shared)

    @property
    def is_idle(self) -> bool:
        return self.is_closed or (self._is_waiting and not self.backlog)

    def passes(self) -> Iterator[Awaitable[object] | None]:
        while True:
            with self._source.lock:  # A step is either run or refused, never dropped.
                if not (self.backlog or self._stays_open):
                    self.close()
                    return
            yield None if self.backlog else self._wait()

    def add(self, step: Step, store_as: str | None, name: str | None) -> None:
        entry = make_entry(step, store_as, 0, name)
        with self._source.lock:
            if self.is_closed:
                raise trio.ClosedResourceError("this run has ended: start another to run more")
            entry.number = self._count = self._count + 1
            self.offer(entry)

    def offer(self, entry: PlacedStep | None) -> None:
        """Queue a step and wake the run. For a new shared step, pass None, which only wakes it."""
        if entry is not None:
            self._own.append((next(self._source.tickets), entry))
        self._trio_thread.call(self._wakeup.wake)

    def finish(self) -> None:
        """End the run once it has nothing left."""
        self._stays_open = False
        self._wakeup.wake()

    def close(self) -> None:
        with self._source.lock:
            self.is_closed = True
            self._source.queues.discard(self)
            if (
                self._taken is not None
                and self.cursor is not None
                and self.cursor.is_step_unstarted
            ):
                self._source.put_back(self._taken)
            self._taken = None
        self.idle.wake()

    async def _wait(self) -> bool:
        self._is_waiting = True
        self.idle.wake()
        if self.cursor is not None and (steering := self.cursor.steering) is not None:
            steering.changed.wake()
        await self._wakeup.wait()
        self._is_waiting = False
        return True

    def _take(self, most: int) -> Iterator[PlacedStep]:
        own, shared = self._own, self._source.shared
        for _ in range(most):
            with self._source.lock:
                earliest = shared if shared and (not own or shared[0][0] < own[0][0]) else own
                if not earliest:  # Another run took the rest.
                    return
                taken = earliest.popleft()
                self._taken = taken if earliest is shared else None
            yield taken[1]
            self._taken = None
