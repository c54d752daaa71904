"""Opening a processor, and closing it."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from math import inf
from typing import TypedDict, Unpack

import trio
from trio.lowlevel import Task, current_task

from trio_commands._common.callables import check_callable, refuses_timeout
from trio_commands._common.errors import reraise
from trio_commands._common.events import opening_hooks
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.quantities import check_duration, check_limit, check_name
from trio_commands._common.trio_thread import current_trio_thread
from trio_commands._common.workarounds.blocks import protected_block
from trio_commands._common.workarounds.interruptions import PATIENCE_AT_EXIT, exits_in
from trio_commands._processor.processor import CommandProcessor
from trio_commands._processor.rules.gate import Gate
from trio_commands._processor.rules.job import Failure
from trio_commands._processor.rules.levels import Level
from trio_commands._processor.rules.options import NO_OPTIONS
from trio_commands._processor.rules.scheduler import Scheduler, Supervisor
from trio_commands._processor.rules.state import CANCELLED
from trio_commands._processor.running.futures import CLOSED
from trio_commands._processor.running.worker import Workers

LastWork = Callable[[], Awaitable[None]]


class ProcessorOptions(TypedDict, total=False):
    """The keywords of `open_processor`, besides `watchdog`. That function describes each."""

    concurrency: float
    max_pending: float
    delay_before_next: float
    recover: Callable[[], object] | None
    recover_timeout: float
    name: str | None


@refuses_timeout
def open_processor(
    *,
    watchdog: float,
    concurrency: float = 1,
    max_pending: float = 100_000,
    delay_before_next: float = 0,
    recover: Callable[[], object] | None = None,
    recover_timeout: float = 5,
    name: str | None = None,
) -> AbstractAsyncContextManager[CommandProcessor, None]:
    """Open a `CommandProcessor`, which runs commands one at a time. Use with `async with`.

    Leaving the block normally drains the queue. An error, a cancellation or a pause cancels what
    is left, except urgent commands. Either way, nothing is running afterwards::

        async with open_processor(watchdog=2) as processor:
            print(await processor.run(query, "*IDN?"))

    Args:
        watchdog: Seconds that a command may run, unless it has its own. `math.inf` is no limit.
        concurrency: How many commands may run at once, or `math.inf`.
        max_pending: How many commands may wait in the queue, or `math.inf`.
        delay_before_next: Seconds after each command's end in which nothing starts.
        recover: A plain or async function of no arguments. After a command has started and not
            succeeded, `recover` is called before the next command.
        recover_timeout: Seconds that `recover` may take.
        name: What logs and timelines call the processor.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: A duration is negative, or a count is below 1.
    """
    if recover is not None:
        check_callable("recover", recover)
    check_duration("recover_timeout", recover_timeout)
    plan = ProcessorPlan(watchdog, concurrency, max_pending, delay_before_next, name, "processor")
    return plan.open(Gate(recover, recover_timeout))


def open_queue(
    **options: Unpack[ProcessorOptions],
) -> AbstractAsyncContextManager[CommandProcessor, None]:
    """Open a processor with no watchdog: a plain command queue. Use with `async with`.

    Args:
        options: The keywords of `open_processor`, except `watchdog`.
    """
    return open_processor(watchdog=inf, **options)


async def serve_processor(
    watchdog: float,
    *,
    task_status: trio.TaskStatus[CommandProcessor] = trio.TASK_STATUS_IGNORED,
    **options: Unpack[ProcessorOptions],
) -> None:
    """A processor that serves until its nursery is cancelled.

    Start it with `processor = await nursery.start(serve_processor, watchdog)`.

    Args:
        watchdog: As for `open_processor`.
        task_status: Given by `nursery.start`.
        options: The other keywords of `open_processor`. Pass them with `functools.partial`.
    """
    async with open_processor(watchdog=watchdog, **options) as processor:
        task_status.started(processor)
        await trio.sleep_forever()


@dataclass
class ProcessorPlan:
    """The checked options that `open_processor` and `open_device` have in common."""

    watchdog: float
    concurrency: float
    max_pending: float
    delay_before_next: float
    name: str | None
    default_name: str

    def __post_init__(self) -> None:
        given = {"watchdog": self.watchdog, "delay_before_next": self.delay_before_next}
        self._defaults = NO_OPTIONS.updated(given)
        check_limit("concurrency", self.concurrency)
        check_limit("max_pending", self.max_pending)
        check_name("name", self.name)

    @protected_block
    async def open(
        self, gate: Gate, supervisor: Supervisor | None = None, last: LastWork | None = None
    ) -> AsyncIterator[CommandProcessor]:
        """`last` runs once the queue is drained or cancelled, and before the workers stop."""
        await trio.lowlevel.checkpoint()
        top = Level(self._defaults, self.concurrency, self.max_pending)
        scheduler = Scheduler(current_trio_thread(), top, gate, supervisor)
        processor = CommandProcessor(scheduler, self.name or self.default_name)
        for hook in opening_hooks.get():
            hook(processor)
        async with BareNursery() as nursery:
            workers = Workers(scheduler, processor._inbox, nursery, processor.name)
            scheduler.wake_worker, scheduler.publisher.pass_on = workers.wake, workers.pass_on
            try:
                with workers.body:
                    yield processor
                    await drain(processor)
            finally:
                await _close(processor, workers, last)


async def drain(processor: CommandProcessor) -> None:
    """Refuse new work, and wait for the accepted work to end.

    A pause ends the wait, since nobody is left to call `resume`.
    """
    _refuse_new_work(processor)
    scheduler = processor._scheduler
    while not scheduler.is_paused and not scheduler.top.is_idle:
        await scheduler.at_rest.wait()


def _refuse_new_work(processor: CommandProcessor) -> None:
    scheduler, inbox = processor._scheduler, processor._inbox
    inbox.refuse()
    scheduler.refuses_work.set()
    scheduler.trio_thread.flush()
    for job in list(scheduler.queue.submitters):
        # A job from another thread is kept, since that thread may have its future already.
        if job not in inbox.unclaimed:
            job.signal(CANCELLED, Failure(trio.ClosedResourceError(CLOSED), None))


async def _close(processor: CommandProcessor, workers: Workers, last: LastWork | None) -> None:
    def wake_worker() -> None:
        with suppress(RuntimeError):  # Trio has closed the nursery if the block was abandoned.
            workers.wake()

    scheduler = processor._scheduler
    scheduler.wake_worker = wake_worker
    try:
        try:
            _refuse_new_work(processor)
            scheduler.close()
        finally:
            with trio.CancelScope(shield=True):
                try:
                    if last is not None:
                        await last()
                finally:
                    await _wait_until_idle(scheduler, workers)
    finally:
        workers.stop()
        # The workers' methods would make a reference cycle.
        scheduler.wake_worker, scheduler.publisher.pass_on = lambda: None, reraise
    if workers.interruption is not None:
        raise workers.interruption


async def _wait_until_idle(scheduler: Scheduler, workers: Workers) -> None:
    """Wait for the running commands to unwind, in whichever tasks they run.

    A signal handler's `SystemExit` can land in our bookkeeping, and leave a turn that nobody will
    ever give up. So the wait has a time limit after a `SystemExit`. It has the same limit when a
    turn is held by a task that cannot go on: a task that has ended, or the task that waits here.
    """
    is_exiting = exits_in(sys.exception()) or exits_in(workers.interruption)
    is_lost = any(task is current_task() or _has_ended(task) for task in scheduler.held)
    with trio.move_on_after(PATIENCE_AT_EXIT if is_exiting or is_lost else inf):
        while not scheduler.top.is_idle:
            await scheduler.at_rest.wait()


def _has_ended(task: Task) -> bool:
    return task.parent_nursery is not None and task not in task.parent_nursery.child_tasks
