"""`CommandProcessor`: what users call. The work is done by the modules below it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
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
from trio_commands._common.events import Observer, new_id
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.rules.job import SUBMITTED, WAITING_FOR_ROOM, Job
from trio_commands._processor.rules.levels import Level, Turn
from trio_commands._processor.rules.options import NO_OPTIONS, BlockOptions, CommandOptions
from trio_commands._processor.rules.scheduler import Scheduler
from trio_commands._processor.rules.state import ABORTED, CANCELLED, FINISHED, RUNNING, WATCHDOG
from trio_commands._processor.running.command import Command
from trio_commands._processor.running.exclusive import ExclusiveBlock, Hold
from trio_commands._processor.running.execution import execute, wait_for_turn
from trio_commands._processor.running.futures import CLOSED, Inbox
from trio_commands._processor.running.submission import make_job, unclaim

T = TypeVar("T")
C = TypeVar("C", bound=Command[Any])
Args = TypeVarTuple("Args")
MOST_DESCRIBED = 3
Where = Callable[[Command[Any]], object]


@dataclass(frozen=True, slots=True)
class ProcessorStatistics:
    """A processor at one moment.

    Attributes:
        pending: Commands in the queue.
        running: Commands that are running. This count and the next four include nested commands.
        finished: Commands that have ended as `FINISHED`.
        cancelled: The same for `CANCELLED`.
        aborted: The same for `ABORTED`.
        watchdog: The same for `WATCHDOG`.
        waiting_for_room: Submitters that wait because the queue is full.
        recoveries: How often recovery has begun.
        needs_recovery: Whether recovery will run before the next command.
        paused: Whether `pause` is in force.
        halted: Whether `halt` is in force.
    """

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
    halted: bool


class CommandProcessor:
    """Runs commands one at a time, each under a watchdog. Get one from `open_processor`.

    The methods work only on the processor's own Trio thread, unless they say otherwise. Methods
    that take new work raise `trio.ClosedResourceError` once the processor's block has ended.

    Attributes:
        name: What logs and timelines call the processor.
    """

    def __init__(self, scheduler: Scheduler, name: str) -> None:
        self.name = name
        self._scheduler = scheduler
        self._trio_thread = scheduler.trio_thread
        self._inbox = Inbox(scheduler)
        self._serial = new_id()  # The order in which `reserve` takes processors.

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
        """Wait for a turn, run the work in this task, and return its value or raise its error.

        Inside a running command, the work is nested: it skips the queue, and has its own watchdog.
        Cancelling the caller cancels the command, but cannot lose a value that the work returned.

        Args:
            work: An async function, or a `Command`.
            args: For the function.
            options: See `CommandOptions`.

        Raises:
            CommandTimeoutError: The command passed its watchdog, `time_limit` or `start_within`.
            CommandCancelled: The command was cancelled, preempted, replaced or halted.
            RecoveryError: The command never started, because the recovery before it failed.
            Exception: Whatever the work raised.
        """
        scheduler, level = self._scheduler, self._level("processor.run")
        await checkpoint_if_cancelled()
        job = make_job(work, args, options, scheduler, level, None)
        task = current_task()
        task.custom_sleep_data = job  # Trio clears this if the task yields.
        if job.verdict is not None or not scheduler.may_skip_queue(job):
            await wait_for_turn(scheduler, job)
        await execute(scheduler, job, task)
        if task.custom_sleep_data is job:  # The task never yielded, so a checkpoint is due.
            await cancel_shielded_checkpoint()
        return job.unwrap()

    def exclusive(
        self, *, watchdog: float, **options: Unpack[BlockOptions]
    ) -> AbstractAsyncContextManager[Command[None], None]:
        """Keep out other commands, unless they are urgent, for an `async with` block.

        The block is one command, and `as` gives that `Command`. Commands in the block are nested::

            async with processor.exclusive(watchdog=30):
                await processor.run(unlock)
                await processor.run(write, value)

        Args:
            watchdog: Seconds that the whole block may run.
            options: See `CommandOptions`.

        Raises:
            CommandError: As for `run`.
        """
        given = {"watchdog": watchdog, **options}
        NO_OPTIONS.updated(given)  # Refuse a bad option at the call, not at `async with`.
        return ExclusiveBlock(lambda: (self._hold("processor.exclusive", given),))

    @overload
    async def enqueue(self, work: C, /, **options: Unpack[CommandOptions]) -> C: ...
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
        """Like `enqueue_nowait`, but waits while the queue is full.

        Args:
            work: An async function, or a `Command`.
            args: For the function.
            options: See `CommandOptions`.

        Raises:
            RuntimeError: The queue is full and the caller is inside a command, so would deadlock.
        """
        scheduler, top = self._scheduler, self._top_level("processor.enqueue")
        await checkpoint_if_cancelled()
        job = make_job(work, args, options, scheduler, top, copy_context())
        command: Command[Any] = job.command
        if job.verdict is not None or scheduler.try_submit(job):
            await cancel_shielded_checkpoint()
        else:
            await self._wait_for_room(job)
        return command

    @overload
    def enqueue_nowait(self, work: C, /, **options: Unpack[CommandOptions]) -> C: ...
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
        """Queue work for one of the processor's own tasks, and return its `Command`.

        The work runs in a copy of the caller's contextvars, and is never nested. A failure is
        logged, and kept for `Command.unwrap`.

        Args:
            work: An async function, or a `Command`.
            args: For the function.
            options: See `CommandOptions`.

        Raises:
            trio.WouldBlock: The queue is full.
        """
        scheduler, top = self._scheduler, self._top_level("processor.enqueue_nowait")
        job = make_job(work, args, options, scheduler, top, copy_context())
        # A command that was cancelled beforehand has a verdict, and needs no room.
        if job.verdict is None and not scheduler.try_submit(job):
            unclaim(job)
            raise trio.WouldBlock(
                f"the queue is full at max_pending={top.queue.capacity}: "
                "use `await processor.enqueue(...)` to wait for room"
            )
        return job.command  # type: ignore[no-any-return]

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
        """Queue work from any thread. The calling thread blocks while the queue is full.

        Args:
            work: An async function, or a `Command`.
            args: For the function.
            options: See `CommandOptions`.

        Returns:
            A future of the result. Cancelling the future stops only a command that has not started.

        Raises:
            trio.WouldBlock: The queue is full, and this is the Trio thread.
            RuntimeError: The queue is full, and this thread works for the running command.
        """
        scheduler = self._scheduler
        job = make_job(work, args, options, scheduler, scheduler.top, copy_context())
        return self._inbox.send(job)

    # Control

    @enable_ki_protection
    def pause(self) -> None:
        """Start no more commands until `resume`, except nested, preempting and urgent commands.

        A pause is no safety stop, since the queued commands run on `resume`. For that, use `halt`.
        """
        self._trio_thread.require("processor.pause")
        self._scheduler.set_paused(True)

    @enable_ki_protection
    def resume(self) -> None:
        """Undo `pause`. It does not clear a halt."""
        self._trio_thread.require("processor.resume")
        self._scheduler.set_paused(False)

    @enable_ki_protection
    def halt(self, reason: str | None = None) -> None:
        """Cancel running and waiting commands at any depth, and refuse more until `clear_halt`.

        A cancelled or refused command ends `CANCELLED` with `Halted`. So `run` raises `Halted`,
        `enqueue` returns a command that has ended, and a thread's future has `Halted` as its
        exception.

        A halt lets through urgent commands, commands in `on_cancel` or `recover`, and read-only
        commands with all that is nested in them on this processor. Even these commands end if they
        run in the task of a command that is cancelled. All other cleanup must be urgent.

        `halt` works from any thread, and never blocks. Once it has returned, no command that the
        halt applies to starts::

            processor.halt("door opened")
            await processor.run(heater_off, urgent=True)

        Args:
            reason: For the errors, `activity` and the timeline.
        """
        self._scheduler.halt(None if reason is None else str(reason))

    @enable_ki_protection
    def clear_halt(self) -> None:
        """Accept work again. The commands that the halt cancelled do not come back.

        Works from any thread, and never blocks.
        """
        self._scheduler.clear_halt()

    @enable_ki_protection
    def require_recovery(self) -> None:
        """Have `recover` run before the next command starts."""
        self._trio_thread.require("processor.require_recovery")
        self._scheduler.set_needs_recovery(True)

    @enable_ki_protection
    def cancel_pending(self, where: Where | None = None) -> int:
        """Cancel the commands in the queue, and return how many.

        Args:
            where: If given, cancel only those for which `where(command)` is true.
        """
        self._trio_thread.require("processor.cancel_pending")
        return _cancel(list(self._scheduler.queue), where)

    @enable_ki_protection
    def cancel_all(self, where: Where | None = None) -> int:
        """Cancel the running and queued commands, even if they are urgent, and return how many.

        Args:
            where: If given, cancel only those for which `where(command)` is true.
        """
        self._trio_thread.require("processor.cancel_all")
        scheduler = self._scheduler
        return _cancel([*scheduler.running_at(scheduler.top), *scheduler.queue], where)

    async def wait_idle(self) -> None:
        """Wait until nothing runs and the queue is empty.

        Raises:
            RuntimeError: The caller is inside a command, so would deadlock.
        """
        scheduler = self._scheduler
        self._trio_thread.require("processor.wait_idle", "concurrent.futures.wait on your futures")
        scheduler.refuse_deadlock(current_task(), "idleness")
        await trio.lowlevel.checkpoint()
        while not scheduler.top.is_idle:
            await scheduler.at_rest.wait()

    # Watching

    @property
    def pending(self) -> tuple[Command[Any], ...]:
        """The commands in the queue, in its order."""
        self._trio_thread.require("processor.pending", "processor.statistics()")
        return tuple(job.command for job in self._scheduler.queue)

    @property
    def activity(self) -> str:
        """What the processor is doing now, in words. Works from any thread."""
        scheduler, halt = self._scheduler, self._scheduler.current_halt
        doing = _describe_level(scheduler.top)
        if not doing and self._inbox.closed and scheduler.top.is_idle:
            return "closed"
        words = [
            doing or ("settling" if scheduler.gate.is_settling(scheduler.now()) else "idle"),
            f"{scheduler.queue.size} pending",
            "paused" if scheduler.is_paused else "",
            "" if halt is None else f"halted: {halt.reason}".removesuffix(": "),
        ]
        return ", ".join(filter(None, words))

    def statistics(self) -> ProcessorStatistics:
        """The processor's counts and flags at this moment. Works from any thread."""
        scheduler = self._scheduler
        counts, top = scheduler.publisher.counts, scheduler.top
        return ProcessorStatistics(
            pending=scheduler.queue.size,
            running=sum(job.state is RUNNING for job in top.running_jobs()),
            finished=counts[FINISHED],
            cancelled=counts[CANCELLED],
            aborted=counts[ABORTED],
            watchdog=counts[WATCHDOG],
            waiting_for_room=len(scheduler.queue.submitters),
            recoveries=scheduler.gate.recoveries,
            needs_recovery=scheduler.gate.needs_recovery,
            paused=scheduler.is_paused,
            halted=scheduler.current_halt is not None,
        )

    def add_listener(self, listener: Callable[[Command[Any]], object]) -> Callable[[], None]:
        """Hear of every transition of every command, from `PENDING` on.

        Listeners are called in order, on the Trio thread. A listener may submit or cancel commands.
        The transitions that it causes are published once every listener has heard the current
        transition.

        `SystemExit` and the like are not caught. They reach the code that caused the transition or,
        if that code is on another thread, come out of the processor's block.

        Args:
            listener: A plain function of the command. Its error is logged, and changes nothing.

        Returns:
            A function that removes the listener.
        """
        self._trio_thread.require("processor.add_listener")
        check_plain("a listener", listener)
        return self._scheduler.publisher.add_listener(listener)

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        """Hear of every `Event`: transitions, progress, recovery, halts and a device's traffic.

        Args:
            observer: A plain function of the event. Its error is logged, and changes nothing.

        Returns:
            A function that removes the observer.
        """
        self._trio_thread.require("processor.add_observer")
        check_plain("an observer", observer)
        return self._scheduler.publisher.add_observer(observer)

    # Shared by the ways of submitting

    def _top_level(self, method: str) -> Level:
        """The top level, if new work may join its queue."""
        if get_ident() != self._trio_thread.ident or self._inbox.closed:
            self._trio_thread.require(method, "processor.enqueue_from_thread")
            raise trio.ClosedResourceError(CLOSED)
        return self._scheduler.top

    def _level(self, method: str) -> Level:
        """The level for a call from this task: the top level, unless the call is nested."""
        scheduler = self._scheduler
        if scheduler.held and self._trio_thread.is_here:
            level = scheduler.level_for(current_task())
            return self._top_level(method) if level is scheduler.top else level
        return self._top_level(method)

    def _hold(self, method: str, given: Mapping[str, object], *, reserves: bool = False) -> Hold:
        level = self._level(method)
        options = level.defaults.updated(given)
        options.is_exclusive, options.reserves = True, reserves
        return Hold(self._scheduler, level, options)

    async def _wait_for_room(self, job: Job) -> None:
        scheduler, admitted = self._scheduler, Wakeup()
        try:
            scheduler.refuse_deadlock(current_task(), "room in the queue")
            scheduler.wait_for_room(job, admitted.wake)
            while job.phase is WAITING_FOR_ROOM:
                await admitted.wait()
        except BaseException as error:
            if job.phase is WAITING_FOR_ROOM:
                scheduler.queue.leave(job)
            if job.phase is SUBMITTED:
                unclaim(job)
                raise
            # A job that was admitted in the tick of the cancellation stays queued, so return.
            if not isinstance(error, trio.Cancelled):
                raise
        if job.verdict is CANCELLED and isinstance(job.error, trio.ClosedResourceError):
            job.unwrap()


def _cancel(jobs: list[Job], where: Where | None) -> int:
    if where is not None:  # Choose first: if `where` raises, nothing has changed.
        jobs = [job for job in jobs if job.verdict is None and where(job.command)]
    return sum(job.cancel() for job in jobs)


def _describe_level(level: Level) -> str:
    turns = list(level.turns)
    shown = [_describe_turn(turn) for turn in turns[:MOST_DESCRIBED]]
    if len(turns) > MOST_DESCRIBED:
        shown.append(f"{len(turns) - MOST_DESCRIBED} more")
    return " and ".join(shown)


def _describe_turn(turn: Turn) -> str:
    job, inner = turn.holder, turn.inner
    if not isinstance(job, Job):
        doing = "recovering"
    else:
        command = job.command  # Read once, as the Trio thread may set `job.command` to None.
        is_running = job.state is RUNNING
        doing = f"running {job.options.name or command.name!r}" if is_running else "ended"
    return f"{doing} > {_describe_level(inner)}" if inner and inner.turns else doing
