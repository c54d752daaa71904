"""Matching errors to catches, and keeping or logging an error that another would replace."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from math import inf
from types import TracebackType

from trio_commands._common.base_error import CommandError
from trio_commands._common.errors import is_deliberate, leaves
from trio_commands._common.workarounds.interruptions import raise_if_interrupted

logger = logging.getLogger("trio_commands.chains")
ErrorTypes = tuple[type[Exception], ...]


class ChainInterrupted(CommandError):
    """The run was stopped by `ChainRun.interrupt` or `Context.interrupt`."""


def check_error_types(role: str, types: tuple[object, ...]) -> None:
    for kind in types:
        if not (isinstance(kind, type) and issubclass(kind, Exception)):
            raise TypeError(
                f"{role} takes subclasses of Exception, not {kind!r}. "
                "To clean up after a cancellation or Ctrl-C, use do_rollback or do_finally"
            )


def distance(error: BaseException, types: ErrorTypes) -> tuple[bool, float] | None:
    """How closely `types` match the error. Less is closer, and None means no match.

    Matching every error in a group beats matching only the group.
    """
    farthest = max(_steps_up(leaf, types) for leaf in leaves(error))
    if farthest < inf:
        return False, farthest
    return (True, steps) if (steps := _steps_up(error, types)) < inf else None


def _steps_up(error: BaseException, types: ErrorTypes) -> float:
    return next((steps for steps, kind in enumerate(type(error).__mro__) if kind in types), inf)


class handling:
    """`with` this around code that runs while `error` is in flight, so that `error` is not lost.

    If the code fails, `error` becomes the new error's `__context__`. If the code is cancelled,
    `error` is logged.
    """

    def __init__(self, error: BaseException | None) -> None:
        self._error = error

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, new: BaseException | None, __: object) -> None:
        if new is None or not isinstance(self._error, Exception):
            return
        if not isinstance(new, Exception):
            log_dropped(self._error)
        elif all(new is not earlier for earlier in _history(self._error)):
            history = list(_history(new))
            if all(self._error is not earlier for earlier in history):
                object.__setattr__(history[-1], "__context__", self._error)


def _history(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__


def log_dropped(error: BaseException) -> None:
    raise_if_interrupted(error)
    if not is_deliberate(error):  # A halt stops both a chain and the commands that it waits for.
        logger.error("a chain was stopped, and this error could not be raised", exc_info=error)


def shorten_traceback(error: BaseException) -> None:
    """Drop this package's entries from the traceback: the error's note gives the path."""
    kept: list[TracebackType] = []
    traceback = error.__traceback__
    while traceback is not None:
        if not traceback.tb_frame.f_globals.get("__name__", "").startswith("trio_commands."):
            kept.append(traceback)
        traceback = traceback.tb_next
    for link in reversed(kept):
        traceback = TracebackType(traceback, link.tb_frame, link.tb_lasti, link.tb_lineno)
    error.with_traceback(traceback)
