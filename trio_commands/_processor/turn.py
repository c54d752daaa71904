"""Whose turn it is.

One job, or one recovery, holds a turn at a time. The commands nested in it take turns of their
own, at the next level, so the turns of a processor form a chain from the top one inwards.

A turn is never handed over. `nudge` only wakes the task that should act, and that task takes the
turn if it is still entitled when it runs. A job therefore stays in line until the moment that it
starts, and a late cancel, pause or higher priority needs no special case.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import inf
from typing import TYPE_CHECKING

from trio.lowlevel import Task

from trio_commands._common.events import Admission
from trio_commands._common.home import Home
from trio_commands._common.wakeup import Broadcast, Wakeup
from trio_commands._processor.job import Job
from trio_commands._processor.options import Options
from trio_commands._processor.publisher import Publisher
from trio_commands._processor.queue import Queue
from trio_commands._processor.state import PENDING

if TYPE_CHECKING:
    from trio_commands._processor.gate import Gate, Recovery
    from trio_commands._processor.timekeeper import Timekeeper


class Turn:
    def __init__(
        self,
        home: Home,
        defaults: Options,
        publisher: Publisher,
        gate: Gate,
        timekeeper: Timekeeper,
        capacity: float = inf,
        outer: Turn | None = None,
    ) -> None:
        self.home = home
        self.defaults = defaults
        self.publisher = publisher
        self.gate = gate
        self.timekeeper = timekeeper
        self.queue = Queue(capacity)
        self.line = self.queue.line
        self.paused = False
        self.worker = Wakeup()
        self.worker_task: Task | None = None
        self.stalled = Broadcast()  # Woken when nothing runs and nothing can start.
        self.holder: Job | Recovery | None = None
        self.outer = outer
        self.inner: Turn | None = None
        self._task: Task | None = None
        self._older_nurseries = 0
        self._parent = None if outer is None else outer.holder
        self.in_recovery: bool = outer is not None and (
            outer.in_recovery or not isinstance(outer.holder, Job)
        )

    @property
    def parent_id(self) -> int | None:
        return None if self._parent is None else self._parent.id

    @property
    def is_idle(self) -> bool:
        return self.holder is None and not self.line.size

    # Joining and leaving the line

    def try_submit(self, job: Job) -> bool:
        """Accept a job, unless there is no room for it."""
        line, queue = self.line, self.queue
        if job.options is self.defaults and line.size < queue.capacity and not queue.visitors:
            line.append(job, 0)  # With no key, timer or preemption, that is all there is to do.
            if line.first is job:
                self.nudge()
            if self.publisher.may_be_heard:
                self.publisher.publish(job, PENDING)
        elif queue.has_room_for(job):
            self._start_timer(job)
            self._accept(job)
        else:
            return False
        return True

    def submit_to_lobby(self, job: Job, on_admission: Callable[[], object]) -> None:
        self._start_timer(job)
        if (rival := self.queue.join_lobby(job, on_admission)) is not None:
            rival.cancel(_REPLACED)

    def withdraw(self, job: Job) -> None:
        """End a job that got its verdict before it started."""
        assert job.verdict is not None
        if job.context is not None:
            job.log_failure()
        was_announced = self.queue.has_accepted(job)
        # A job from another thread may be in no line yet.
        if job.ahead is not None and (visitor := self.queue.leave(job)) is not None:
            visitor.on_admission()
        self.nudge()
        if not was_announced:
            self.publisher.publish(job, PENDING)
        self.publisher.publish(job, job.verdict)
        self.admit_visitors()

    def admit_visitors(self) -> None:
        while (job := self.queue.next_to_admit()) is not None:
            visitor = self.queue.leave(job)
            assert visitor is not None
            visitor.on_admission()
            visitor.context.run(self._accept, job)

    def _start_timer(self, job: Job) -> None:
        seconds = job.options.start_within
        if seconds != inf and (seconds or not self.is_free()):  # 0 means "only if free now".
            job.deadline = min(job.deadline, self.home.now() + seconds)
            self.timekeeper.watch_pending(job)

    def _accept(self, job: Job) -> None:
        rival = self.queue.join(job)
        self.nudge()
        if rival is None and not job.options.preempt:
            self.publisher.publish(job, PENDING)
            return
        replaces = None if rival is None else rival.id
        self.publisher.publish(job, PENDING, Admission(job.options.preempt, replaces))
        if rival is not None:
            rival.cancel(_REPLACED)
        if job.options.preempt and isinstance(self.holder, Job) and not self.holder.options.preempt:
            self.holder.cancel("was preempted")

    # Taking turns

    def is_free(self) -> bool:
        """Whether a newcomer could start this instant."""
        return (
            self.holder is None
            and not self.line.size
            and not self.paused
            and (self.gate.is_clear or self.gate.is_open(self))
        )

    def may_skip_line(self) -> bool:
        """With the turn free and nobody to hear of it, joining the line would change nothing."""
        return not self.publisher.may_be_heard and self.is_free()

    def next_job(self) -> Job | None:
        """The job that will start once the gate is open, unless the turn is held."""
        if self.holder is None and (job := self.line.first) is not None:
            return job if not self.paused or job.options.preempt else None
        return None

    def nudge(self) -> None:
        """Wake whichever task has to act next."""
        if self.holder is not None:
            return
        if (job := self.next_job()) is None:
            self._stall()
        elif job.wakeup is not None and (self.outer is not None or self.gate.is_open(self)):
            job.wakeup.wake()
        else:
            self.worker.wake()

    def take(self, holder: Job | Recovery, task: Task) -> None:
        self.holder = holder
        self._task = task
        self._older_nurseries = 0 if task is self.worker_task else len(task.child_nurseries)

    def release(self) -> None:
        by_worker = self._task is self.worker_task is not None
        self._task = None
        # `nursery.start` can move a task out of a command while the task is in a nested one.
        # The turn then stays held, until the inner turn stalls and calls this again.
        if self.inner is None or self.inner.is_idle:
            self.holder = self.inner = None
            # The worker looks for the next job by itself.
            if not by_worker and (self.line.size or self.stalled.sleepers or self.outer):
                self.nudge()

    def _stall(self) -> None:
        self.stalled.wake()
        if (outer := self.outer) is not None and outer._task is None and outer.inner is self:
            outer.release()

    # Nesting

    def levels(self) -> Iterator[Turn]:
        """The turns that are held, from this one inwards."""
        turn: Turn | None = self
        while turn is not None and turn.holder is not None:
            yield turn
            turn = turn.inner

    def level_for(self, task: Task) -> Turn:
        """Where a `run` from this task belongs: below the innermost holder that contains it."""
        for turn in reversed(list(self.levels())):
            if turn._contains(task):
                if turn.inner is None:
                    parts = self.home, self.defaults, self.publisher, self.gate, self.timekeeper
                    turn.inner = Turn(*parts, outer=turn)
                return turn.inner
        return self

    def refuse_deadlock(self, task: Task, waiting_for: str) -> None:
        if any(turn._contains(task) for turn in self.levels()):
            raise RuntimeError(deadlock_message(waiting_for))

    def _contains(self, task: Task) -> bool:
        """Whether this is the holder's task, or one in a nursery that the holder opened.

        A contextvar could not tell: a task started in an outside nursery would inherit it.
        """
        if task is self._task:
            return True
        while (nursery := task.parent_nursery) is not None:
            task = nursery.parent_task
            if task is self._task:
                return nursery in task.child_nurseries[self._older_nurseries :]
        return False


_REPLACED = "was replaced by a newer one with the same key"


def deadlock_message(waiting_for: str) -> str:
    return (
        f"waiting for {waiting_for} from inside a running command would deadlock, since that "
        "command holds the turn. Use `await processor.run(...)`, which nests, or wait outside"
    )
