"""`reserve`: holding several processors for one long procedure."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import Unpack

from trio_commands._processor.processor import CommandProcessor
from trio_commands._processor.rules.options import NO_OPTIONS, BlockOptions
from trio_commands._processor.running.command import Command
from trio_commands._processor.running.exclusive import ExclusiveBlock, Hold


def reserve(
    *processors: CommandProcessor, watchdog: float, **options: Unpack[BlockOptions]
) -> AbstractAsyncContextManager[Command[None], None]:
    """Hold several processors for an `async with` block, while read-only commands still get in.

    The block is one command on each processor, and the commands in the block are nested::

        async with reserve(bath.processor, plc.processor, watchdog=3600, name="soak"):
            await soak(bath, plc)

    Processors are always taken in the same order, so reservations cannot deadlock with each other,
    unless a reservation is made inside another or inside a command.

    If a timeout, a cancellation, a preemption or a halt ends the command on any processor, the
    block is cancelled and raises that single error. Every processor is released. Each processor
    that had been taken counts the block as a command that did not succeed, and so runs its
    recovery.

    From the moment that a processor is taken, `read_only` commands from outside take turns with the
    block's own commands, and pass the queued commands that wait for the block to end. They still
    wait for room in the queue, a pause, settling and recovery, and never enter an `exclusive`
    block.

    Args:
        processors: One or more. Naming a processor twice, or when this task holds it, is harmless.
        watchdog: Seconds that the block may run, from when all the processors are held.
        options: See `CommandOptions`. `start_within` bounds the whole wait.

    Returns:
        A context manager, which gives the `Command` that has the watchdog.

    Raises:
        CommandTimeoutError: `watchdog` or `start_within` ran out.
        CommandCancelled: The block was cancelled, preempted or halted on one of the processors.
        RecoveryError: The recovery before the block failed on one of the processors.
    """
    if not processors:
        raise TypeError("reserve needs at least one processor, such as device.processor")
    for processor in processors:
        if not isinstance(processor, CommandProcessor):
            raise TypeError(
                f"reserve takes processors, such as device.processor, not {processor!r}"
            )
    given = {"watchdog": watchdog, **options}
    patience = NO_OPTIONS.updated(given).start_within
    *others, last = sorted(set(processors), key=lambda processor: processor._serial)

    def plan() -> Iterator[Hold]:
        deadline = last._trio_thread.now() + patience
        for processor in (*others, last):
            # Only the last processor gets the watchdog. So a timeout raises a single error, and the
            # time counts from when all the processors are held.
            limits = {} if processor is last else {"watchdog": inf, "time_limit": inf}
            hold = processor._hold("reserve", given | limits, reserves=True)
            if patience:
                hold.job.deadline = deadline
            yield hold

    return ExclusiveBlock(plan)
