"""Ctrl-C and a signal handler's `sys.exit`, which can land between any two calls.

An *interruption* here is the `KeyboardInterrupt` or `SystemExit` that results. Trio keeps
`KeyboardInterrupt` out of most of its bookkeeping, but `SystemExit` out of none. Two things can go
wrong:

- An interruption that lands in entering or leaving a cancel scope corrupts the scopes. Trio then
  raises an ordinary error instead. That error must not pass for a failure, or the program would go
  on.
- A `SystemExit` that lands in starting or cancelling a task can leave that task asleep for ever.
"""

from __future__ import annotations

from traceback import walk_tb
from types import CodeType

import trio

from trio_commands._common.errors import leaves, reraise

PATIENCE_AT_EXIT = 3.0  # Seconds to wait for tasks that may never end.
_START_SOON, _CANCEL = trio.Nursery.start_soon.__code__, trio.CancelScope.cancel.__code__


def interruptions_in(error: BaseException | None) -> list[BaseException]:
    """The interruptions in an error: itself, members of a group, or any that Trio has replaced."""
    causes = () if error is None else map(_behind_corruption, leaves(error))
    return [cause for cause in causes if isinstance(cause, (KeyboardInterrupt, SystemExit))]


def exits_in(error: BaseException | None) -> list[SystemExit]:
    return [each for each in interruptions_in(error) if isinstance(each, SystemExit)]


def raise_if_interrupted(error: BaseException | None) -> None:
    """Raise any interruption that an ordinary error hides. Call this before handling a failure."""
    if isinstance(error, Exception) and (interruptions := interruptions_in(error)):
        reraise(interruptions[0])


def may_have_stranded_a_task(error: BaseException) -> bool:
    return any(_START_SOON in path or _CANCEL in path for path in map(_path_of, exits_in(error)))


def _behind_corruption(error: BaseException) -> BaseException:
    """Look past Trio's complaints of corrupt scopes, to the error that caused them.

    A complaint is known by its traceback. Either that ends in the file that defines Trio's scopes
    and nurseries, or it is empty, since Trio makes some errors without raising them.
    """
    while isinstance(error, Exception) and error.__context__ is not None:
        if (path := _path_of(error)) and path[-1].co_filename != _CANCEL.co_filename:
            break
        error = error.__context__
    return error


def _path_of(error: BaseException) -> list[CodeType]:
    return [frame.f_code for frame, _ in walk_tb(error.__traceback__)]
