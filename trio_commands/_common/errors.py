"""The library's errors, and ways to pass an error on without damaging it."""

from __future__ import annotations

from collections.abc import Iterator
from logging import Logger
from typing import NoReturn

import trio

from trio_commands._common.base_error import CommandError


class CommandAborted(CommandError):
    """`abort()` was called without an error."""


class CommandCancelled(CommandError):
    """The command was cancelled, preempted or replaced, or its processor closed."""


class Halted(CommandCancelled):
    """The command was cancelled or refused by `CommandProcessor.halt`. The message says why."""


class CommandTimeoutError(CommandError, trio.TooSlowError):
    """A watchdog, `time_limit`, `start_within` or `with_timeout` ran out."""


class RecoveryError(CommandError):
    """The command never started, because the recovery before it failed."""


def reraise(error: BaseException) -> NoReturn:
    """Raise a stored error. A plain `raise` would overwrite its `__context__`."""
    context = error.__context__
    try:
        raise error
    finally:
        object.__setattr__(error, "__context__", context)  # Frozen errors refuse plain assignment.
        del error, context  # The traceback holds this frame.


def add_note(error: BaseException, note: str) -> None:
    """`error.add_note(note)`, which a frozen error refuses."""
    vars(error).setdefault("__notes__", []).append(note)


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The error itself or, for a group, the errors in it at any depth."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from leaves(member)
    else:
        yield error


def is_cancellation(error: BaseException) -> bool:
    """True for `trio.Cancelled`, and for the group of them that a cancelled nursery raises."""
    return all(isinstance(leaf, trio.Cancelled) for leaf in leaves(error))


def has_cancellation(error: BaseException) -> bool:
    """Like `is_cancellation`, but a group may hold other errors too."""
    return any(isinstance(leaf, trio.Cancelled) for leaf in leaves(error))


def is_deliberate(error: BaseException) -> bool:
    """True for a `CommandCancelled`, such as `Halted`, and for a group of nothing else."""
    return all(isinstance(leaf, CommandCancelled) for leaf in leaves(error))


def describe(error: BaseException) -> str:
    """The error as the last line of a traceback shows it."""
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def log_briefly(logger: Logger, level: int, text: str, error: BaseException) -> None:
    """An outage fails many calls in the same way, so one of our own errors gets only one line."""
    if isinstance(error, CommandError):
        logger.log(level, "%s: %s", text, describe(error))
    else:
        logger.log(level, "%s", text, exc_info=error)
