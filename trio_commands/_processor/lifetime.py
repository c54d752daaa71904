"""Opening a processor, and closing it."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import TypedDict, Unpack

import trio

from trio_commands._common.blocks import protected_block
from trio_commands._common.callables import check_callable
from trio_commands._common.errors import reraise
from trio_commands._common.home import current_home
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.quantities import check_count, check_duration
from trio_commands._processor.futures import CLOSED
from trio_commands._processor.gate import Gate
from trio_commands._processor.job import Failure, Job
from trio_commands._processor.options import NO_OPTIONS, check_name
from trio_commands._processor.processor import CommandProcessor
from trio_commands._processor.publisher import Publisher
from trio_commands._processor.state import CANCELLED
from trio_commands._processor.timekeeper import Timekeeper
from trio_commands._processor.turn import Turn
from trio_commands._processor.worker import Worker

_WITH_PROCESSOR = "was cancelled, as its processor closed"


class ProcessorOptions(TypedDict, total=False):
    """The keywords of `open_processor`, besides `watchdog`."""

    max_pending: int
    delay_before_next: float
    recover: Callable[[], object] | None
    recover_timeout: float
    name: str | None


def open_processor(
    *,
    watchdog: float,
    max_pending: int = 100_000,
    delay_before_next: float = 0,
    recover: Callable[[], object] | None = None,
    recover_timeout: float = 5,
    name: str | None = None,
) -> AbstractAsyncContextManager[CommandProcessor, None]:
    """`async with` this for a processor that gives each command `watchdog` seconds.

    Leaving the block normally drains the queue. An error or a cancellation cancels what is left.
    """
    defaults = NO_OPTIONS.updated({"watchdog": watchdog, "delay_before_next": delay_before_next})
    check_name("name", name)
    check_count("max_pending", max_pending)
    if recover is not None:
        check_callable("recover", recover)
    gate = Gate(recover, check_duration("recover_timeout", recover_timeout))

    def make_turn() -> Turn:
        return Turn(current_home(), defaults, Publisher(), gate, Timekeeper(), max_pending)

    return _open(make_turn, name or "processor")


def open_queue(
    **options: Unpack[ProcessorOptions],
) -> AbstractAsyncContextManager[CommandProcessor, None]:
    """A processor with no watchdog: a plain command queue."""
    return open_processor(watchdog=inf, **options)


async def serve_processor(
    watchdog: float,
    *,
    task_status: trio.TaskStatus[CommandProcessor] = trio.TASK_STATUS_IGNORED,
    **options: Unpack[ProcessorOptions],
) -> None:
    """For `await nursery.start(serve_processor, watchdog)`. It serves until it is cancelled."""
    async with open_processor(watchdog=watchdog, **options) as processor:
        task_status.started(processor)
        await trio.sleep_forever()


@protected_block
async def _open(make_turn: Callable[[], Turn], name: str) -> AsyncIterator[CommandProcessor]:
    await trio.lowlevel.checkpoint()
    turn = make_turn()
    processor = CommandProcessor(turn, name)
    body = trio.CancelScope()
    worker = Worker(turn, body)
    turn.publisher.pass_on = worker.pass_on
    async with BareNursery() as nursery:
        nursery.start_soon(worker.run, name=f"{name} worker")
        nursery.start_soon(turn.timekeeper.run, turn, name=f"{name} timekeeper")
        try:
            with body:
                yield processor
                await close_gracefully(processor)
        finally:
            try:
                _refuse_new_work(processor)
                _cancel_what_is_left(turn)
            finally:
                await _stop(turn, worker)


async def close_gracefully(processor: CommandProcessor) -> None:
    """Refuse new work, and wait for the rest. A pause ends that, as nobody is left to resume."""
    _refuse_new_work(processor)
    turn = processor._turn
    while not turn.paused and not turn.is_idle:
        await turn.stalled.wait()


def _refuse_new_work(processor: CommandProcessor) -> None:
    processor._inbox.refuse()
    processor._turn.home.flush()
    for job in list(processor._turn.queue.lobby):
        if job.future is None:  # A thread may have its future already, so its job is drained.
            job.signal(CANCELLED, Failure(trio.ClosedResourceError(CLOSED), None))


def _cancel_what_is_left(turn: Turn) -> None:
    holders = (level.holder for level in turn.levels())
    for job in list(itertools.chain(turn.queue.lobby, turn.line, holders)):
        if isinstance(job, Job):
            job.cancel(_WITH_PROCESSOR)


async def _stop(turn: Turn, worker: Worker) -> None:
    """Wait for the running command to unwind, in whichever task that is."""
    worker.stop()
    try:
        with trio.CancelScope(shield=True):
            while not turn.is_idle:
                await turn.stalled.wait()
    finally:
        turn.timekeeper.stop()
        turn.publisher.pass_on = reraise  # The worker's would be a reference cycle.
    if worker.interruption is not None:
        raise worker.interruption
