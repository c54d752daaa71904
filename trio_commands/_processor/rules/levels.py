"""Who is nested in whom.

A job or a recovery runs while it holds a `Turn`. The turns of a processor's own commands are at
its top `Level`. Each turn may have an inner level, for the commands that are nested in it. So
levels and turns alternate, and form a tree.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import inf
from typing import Any

from trio.lowlevel import Task

from trio_commands._processor.rules.gate import Recovery
from trio_commands._processor.rules.job import EXECUTING, Job
from trio_commands._processor.rules.options import Options
from trio_commands._processor.rules.queue import Queue


class Turn:
    """The right to run. A turn outlasts its holder for as long as any job is nested in it."""

    __slots__ = (
        "earlier",
        "holder",
        "id_token",
        "inner",
        "is_cleanup",
        "level",
        "older_nurseries",
        "skips_recovery",
        "task",
    )
    skips_recovery: bool  # Set only if the holder is urgent.

    def __init__(
        self, holder: Job | Recovery, level: Level, task: Task, held: dict[Task, Turn], is_own: bool
    ) -> None:
        """Take a turn.

        `is_own` is true in a worker's task, which is known to have no other turn and no nursery.
        """
        self.holder = holder
        self.level = level
        self.task: Task | None = task  # None once the holder has ended.
        self.earlier = None if is_own else held.get(task)  # The task's previous turn, if any.
        # How many nurseries the task had open already. Their tasks are not inside this turn.
        self.older_nurseries = 0 if is_own else len(task.child_nurseries)
        self.inner: Level | None = None
        self.is_cleanup = False  # True in `recover` or `on_cancel`, whose commands pass a halt.
        self.id_token: Any = None  # It restores the task's `enclosing_id`.
        held[task] = self
        level.turns[self] = None

    def open_inner(self) -> Level:
        if self.inner is None:
            self.inner = Level(self._inherited(), slots=1, capacity=inf, outer=self)
        return self.inner

    def _inherited(self) -> Options:
        """The defaults for nested commands, which are urgent or read-only if the holder is."""
        holder = self.holder
        defaults = (holder.level if isinstance(holder, Job) else self.level).defaults
        if holder.options.urgent:
            patience = holder.options.start_within
            defaults = defaults.replaced(urgent=True, start_within=patience, is_forced=False)
        return defaults.replaced(read_only=True) if holder.options.read_only else defaults


class Level:
    """A queue, and the turns that its jobs take. `outer` is None for the top level."""

    def __init__(
        self, defaults: Options, slots: float, capacity: float, outer: Turn | None = None
    ) -> None:
        self.defaults = defaults
        self.is_urgent = defaults.urgent
        self.slots = slots
        self.queue = Queue(capacity)
        self.outer = outer
        self.turns: dict[Turn, None] = {}
        self.reservation: Turn | None = None
        self.served = 0  # Orders the levels by their latest start, so that they can alternate.
        self.in_recovery: bool = False
        self.skips_recovery: bool = False
        if outer is not None:
            self.in_recovery = outer.level.in_recovery or isinstance(outer.holder, Recovery)
            gave_up = outer.holder.options.urgent and outer.skips_recovery
            self.skips_recovery = self.in_recovery or gave_up

    @property
    def parent_id(self) -> int | None:
        return None if self.outer is None else self.outer.holder.id

    @property
    def is_idle(self) -> bool:
        return not self.turns and not self.queue.size

    def enclosing_turns(self) -> Iterator[Turn]:
        """The turns that this level is nested in, from the innermost outwards."""
        level = self
        while (turn := level.outer) is not None:
            yield turn
            level = turn.level

    def all_turns(self) -> Iterator[Turn]:
        """The turns at this level and below, outer before inner. Works from any thread."""
        for turn in list(self.turns):
            yield turn
            if (inner := turn.inner) is not None:
                yield from inner.all_turns()

    def oldest_innermost(self) -> Level:
        """Go down through the oldest turn of each level, and return the last level reached."""
        level = self
        while level.turns and (inner := next(iter(level.turns)).inner) is not None:
            level = inner
        return level

    def running_jobs(self) -> Iterator[Job]:
        for turn in self.all_turns():
            if isinstance(job := turn.holder, Job) and job.phase is EXECUTING:
                yield job

    def keeps_out(self, job: Job) -> bool:
        """Whether a job of this level has to wait for a reservation to end."""
        return self.reservation is not None and not (job.options.read_only or job.options.urgent)

    def host(self) -> Level:
        """Where this level's jobs take their turns: here, or inside the innermost reservation."""
        level = self
        while (turn := level.reservation) is not None and _takes_guests(turn):
            level = turn.open_inner()
        return level

    def sharers(self) -> Iterator[Level]:
        """This level, and the outer levels whose read-only jobs take turns here, as guests."""
        yield self
        for turn in self.enclosing_turns():
            if not _takes_guests(turn):
                return
            yield turn.level


def _takes_guests(turn: Turn) -> bool:
    """True if the turn is a live reservation's, which lets read-only jobs in from outside."""
    job = turn.holder
    return turn.level.reservation is turn and isinstance(job, Job) and job.verdict is None


def turn_around(task: Task, held: dict[Task, Turn]) -> Turn | None:
    """The innermost turn that this task is inside, if any.

    A task is inside a turn if it holds the turn, or runs in a nursery that the turn's holder
    opened. A contextvar could not tell, since a task started in an outside nursery would inherit
    the contextvar too.
    """
    turn = held.get(task)
    while turn is None and (nursery := task.parent_nursery) is not None:
        task = nursery.parent_task
        turn = held.get(task)
        while turn is not None and nursery not in task.child_nurseries[turn.older_nurseries :]:
            turn = turn.earlier
    return turn
