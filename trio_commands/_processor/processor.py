"""`CommandProcessor`: what users call. The work is done by the modules below it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from dataclasses import dataclass
from threading import get_ident
from typing import Any, TypeVar, TypeVarTuple, Unpack, overload

import trio
from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
)

from trio_commands._common.callables import check_plain
from trio_commands._common.events import Observer
from trio_commands._common.wakeup import Wakeup
from trio_commands._processor.command import Command
from trio_commands._processor.exclusive import Exclusive
from trio_commands._processor.execution import execute
from trio_commands._processor.futures import CLOSED, Inbox
from trio_commands._processor.inline import wait_for_turn
from trio_commands._processor.job import Job
from trio_commands._processor.options import CommandOptions, TurnOptions
from trio_commands._processor.state import ABORTED, CANCELLED, FINISHED, RUNNING, WATCHDOG
from trio_commands._processor.submission import make_job, unclaim
from trio_commands._processor.turn import Turn

T = TypeVar("T")
Args = TypeVarTuple("Args")
Where = Callable[[Command[Any]], object]


@dataclass(frozen=True, slots=True)
class ProcessorStatistics:
    """A processor at one moment. `running` and the four endings count nested commands too."""

    pending: int
    running: int
    finished: int
    cancelled: int
    aborted: int
    watchdog: int
    waiting_for_room: int
    recoveries: int
    needs_recovery: bool
    paused: bool


class CommandProcessor:
    """Runs commands one at a time, each under a watchdog. Get one from `open_processor`."""

    def __init__(self, turn: Turn, name: str) -> None:
        self.name = name
        self._turn = turn
        self._inbox = Inbox(turn)

    def __repr__(self) -> str:
        return f"<CommandProcessor {self.name!r}: {self.activity}>"

    # Submitting

    @overload
    async def run(self, work: Command[T], /, **options: Unpack[CommandOptions]) -> T: ...
    @overload
    async def run(
        self,
        work: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        **options: Unpack[CommandOptions],
    ) -> T: ...
    @enable_ki_protection  # type: ignore[misc]
    async def run(self, work: Any, /, *args: Any, **options: Any) -> Any:
        """Wait for a turn, run the work in this task, and return its value or raise its error."""
        is_held = self._turn.holder is not None
        turn = self._level("processor.run") if is_held else self._top_level("processor.run")
        await checkpoint_if_cancelled()
        job = make_job(work, args, options, turn, None)
        task = current_task()
        task.custom_sleep_data = job
        if job.verdict is not None or not turn.may_skip_line():
            await wait_for_turn(job)
        await execute(job, task)
        if task.custom_sleep_data is job:  # It never waited, and we owe a checkpoint.
            await cancel_shielded_checkpoint()
        return job.unwrap()

    def exclusive(
        self, *, watchdog: float, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Command[None], None]:
        """`async with`: the block is one command, and the commands in it are nested."""
        given = {"watchdog": watchdog, **options}
        return Exclusive(self._level, self._turn.defaults.updated(given))

    @overload
    async def enqueue(
        self, work: Command[T], /, **options: Unpack[CommandOptions]
    ) -> Command[T]: ...
    @overload
    async def enqueue(
        self,
        work: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        **options: Unpack[CommandOptions],
    ) -> Command[T]: ...
    @enable_ki_protection  # type: ignore[misc]
    async def enqueue(self, work: Any, /, *args: Any, **options: Any) -> Command[Any]:
        """Like `enqueue_nowait`, but waits while the queue is full."""
        turn = self._top_level("processor.enqueue")
        await checkpoint_if_cancelled()
        job = make_job(work, args, options, turn, copy_context())
        command = job.command
        if job.verdict is not None or turn.try_submit(job):
            await cancel_shielded_checkpoint()
        else:
            await self._wait_for_room(job)
        return command

    @overload
    def enqueue_nowait(
        self, work: Command[T], /, **options: Unpack[CommandOptions]
    ) -> Command[T]: ...
    @overload
    def enqueue_nowait(
        self,
        work: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        **options: Unpack[CommandOptions],
    ) -> Command[T]: ...
    @enable_ki_protection  # type: ignore[misc]
    def enqueue_nowait(self, work: Any, /, *args: Any, **options: Any) -> Command[Any]:
        """Queue work for the processor's own task. Raises `trio.WouldBlock` if there is no room."""
        turn = self._top_level("processor.enqueue_nowait")
        job = make_job(work, args, options, turn, copy_context())
        if job.verdict is None and not turn.try_submit(job):  # It may be cancelled already.
            unclaim(job)
            raise trio.WouldBlock(
                f"the queue is full at max_pending={turn.queue.capacity}: "
                "use `await processor.enqueue(...)` to wait for room"
            )
        return job.command

    @overload
    def enqueue_from_thread(
        self, work: Command[T], /, **options: Unpack[CommandOptions]
    ) -> Future[T]: ...
    @overload
    def enqueue_from_thread(
        self,
        work: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        **options: Unpack[CommandOptions],
    ) -> Future[T]: ...
    @enable_ki_protection  # type: ignore[misc]
    def enqueue_from_thread(self, work: Any, /, *args: Any, **options: Any) -> Future[Any]:
        """Queue work from any thread, which blocks while the queue is full."""
        return self._inbox.send(make_job(work, args, options, self._turn, copy_context()))

    # Control

    @enable_ki_protection
    def pause(self) -> None:
        """Hold new starts. What runs goes on, and so do the commands nested in it."""
        self._turn.home.require("processor.pause")
        self._turn.paused = True
        self._turn.nudge()

    @enable_ki_protection
    def resume(self) -> None:
        """Undo `pause`."""
        self._turn.home.require("processor.resume")
        self._turn.paused = False
        self._turn.nudge()

    def require_recovery(self) -> None:
        """Have `recover` run before the next command starts."""
        self._turn.home.require("processor.require_recovery")
        self._turn.gate.require_recovery()

    @enable_ki_protection
    def cancel_pending(self, where: Where | None = None) -> int:
        """Cancel the commands in line, or those for which `where(command)`. Returns how many."""
        self._turn.home.require("processor.cancel_pending")
        return _cancel(list(self._turn.line), where)

    @enable_ki_protection
    def cancel_all(self, where: Where | None = None) -> int:
        """Like `cancel_pending`, and the running command too."""
        self._turn.home.require("processor.cancel_all")
        running = [job] if isinstance(job := self._turn.holder, Job) else []
        return _cancel([*running, *self._turn.line], where)

    async def wait_idle(self) -> None:
        """Wait until nothing runs and nothing is in line."""
        turn = self._turn
        turn.home.require("processor.wait_idle", "concurrent.futures.wait on your futures")
        turn.refuse_deadlock(current_task(), "idleness")
        await trio.lowlevel.checkpoint()
        while not turn.is_idle:
            await turn.stalled.wait()

    # Watching

    @property
    def pending(self) -> tuple[Command[Any], ...]:
        """The commands in line, in the order in which they would start."""
        self._turn.home.require("processor.pending", "processor.statistics()")
        return tuple(job.command for job in self._turn.line)

    @property
    def activity(self) -> str:
        """What it is doing now, in words."""
        turn = self._turn
        doing = " > ".join(_describe(level.holder) for level in turn.levels())
        if not doing and self._inbox.closed and turn.is_idle:
            return "closed"
        doing = doing or ("settling" if turn.gate.is_settling(turn) else "idle")
        return f"{doing}, {turn.line.size} pending" + (", paused" if turn.paused else "")

    def statistics(self) -> ProcessorStatistics:
        turn, counts = self._turn, self._turn.publisher.counts
        return ProcessorStatistics(
            pending=turn.line.size,
            running=sum(_is_running(level.holder) for level in turn.levels()),
            finished=counts[FINISHED],
            cancelled=counts[CANCELLED],
            aborted=counts[ABORTED],
            watchdog=counts[WATCHDOG],
            waiting_for_room=len(turn.queue.visitors),
            recoveries=turn.gate.recoveries,
            needs_recovery=turn.gate.needs_recovery,
            paused=turn.paused,
        )

    def add_listener(self, listener: Callable[[Command[Any]], object]) -> Callable[[], None]:
        """Call `listener(command)` on every transition, from PENDING on. Returns its remover."""
        self._turn.home.require("processor.add_listener")
        check_plain("a listener", listener)
        return self._turn.publisher.add_listener(listener)

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        """Call `observer(event)` for every `Event` of this processor. Returns its remover."""
        self._turn.home.require("processor.add_observer")
        check_plain("an observer", observer)
        return self._turn.publisher.add_observer(observer)

    # Shared by the ways of submitting

    def _top_level(self, method: str) -> Turn:
        """The top turn, if new work may join its line."""
        turn = self._turn
        if get_ident() != turn.home.thread or self._inbox.closed:
            turn.home.require(method, "processor.enqueue_from_thread")
            raise trio.ClosedResourceError(CLOSED)
        return turn

    def _level(self, method: str) -> Turn:
        """The turn that a call from this task must take: the top one, unless it is nested."""
        top = self._turn
        turn = top.level_for(current_task()) if top.home.is_here else top
        return self._top_level(method) if turn is top else turn

    async def _wait_for_room(self, job: Job) -> None:
        turn, admitted = self._turn, Wakeup()
        try:
            turn.refuse_deadlock(current_task(), "room in the queue")
            turn.submit_to_lobby(job, admitted.wake)
            while job in turn.queue.visitors:
                await admitted.wait()
        except BaseException as error:
            if job in turn.queue.visitors:
                turn.queue.leave(job)
            if job.ahead is None and job.verdict is None and job.started_at is None:
                unclaim(job)
                raise
            if not isinstance(error, trio.Cancelled):  # Admitted in the same tick: it counts.
                raise
        if job.verdict is CANCELLED and isinstance(job.error, trio.ClosedResourceError):
            job.unwrap()


def _cancel(jobs: list[Job], where: Where | None) -> int:
    if where is not None:  # Choose first: if `where` raises, nothing has changed.
        jobs = [job for job in jobs if job.verdict is None and where(job.command)]
    return sum(job.cancel() for job in jobs)


def _is_running(holder: object) -> bool:
    return isinstance(holder, Job) and holder.state is RUNNING


def _describe(holder: object) -> str:
    if not isinstance(holder, Job):
        return "recovering"
    return f"running {holder.name!r}" if holder.state is RUNNING else "ended"
