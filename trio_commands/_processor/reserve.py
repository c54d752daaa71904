"""`reserve`: holding several processors for one long procedure."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import Unpack

from trio_commands._processor.processor import CommandProcessor
from trio_commands._processor.rules.options import NO_OPTIONS, BlockOptions
from trio_commands._processor.running.command import Command
from trio_commands._processor.running.exclusive import Block, Hold


def reserve(
    *processors: CommandProcessor, watchdog: float, **options: Unpack[BlockOptions]
) -> AbstractAsyncContextManager[Command[None], None]:
    """`async with` this to hold several processors, while read-only commands still get in.

    The block is one command on each, and the commands in it are nested. Processors are always
    taken in the same order, so reservations cannot deadlock with each other, unless one is made
    inside another or inside a command. If any of the commands is ended, the block is cancelled,
    and all are released::

        async with reserve(bath.processor, plc.processor, watchdog=3600, name="soak"):
            await soak(bath, plc)

    Args:
        processors: One or more. It is harmless to name one twice, or one that this task holds.
        watchdog: Seconds that the block may run, from when all are held.
        options: See `CommandOptions`. `start_within` bounds the whole wait.

    Returns:
        A context manager, which gives the `Command` that has the watchdog.

    Raises:
        CommandTimeoutError: `watchdog` or `start_within` ran out.
        CommandCancelled: It was cancelled, preempted or halted on one of the processors.
        RecoveryError: The recovery before it failed on one of them.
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
            # One watchdog gives one error, and on the last it starts when all are held.
            limits = {} if processor is last else {"watchdog": inf, "time_limit": inf}
            hold = processor._hold("reserve", given | limits, reserves=True)
            if patience:
                hold.job.deadline = deadline
            yield hold

    return Block(plan)
