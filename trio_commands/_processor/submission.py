"""Turning what a user submits into a job, and refusing misuse before anything has changed."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextvars import Context
from math import inf
from typing import Any

from trio_commands._common.callables import check_callable, is_async, name_of, without_partials
from trio_commands._processor.command import Command, submitting
from trio_commands._processor.job import Job
from trio_commands._processor.kinds import (
    CallbackCommand,
    CheckedCommand,
    FunctionCommand,
    not_async,
)
from trio_commands._processor.options import NO_OPTIONS
from trio_commands._processor.turn import Turn

_ATTRIBUTE_OPTIONS = ("watchdog", "delay_before_next")


def make_job(
    work: Any,
    args: tuple[object, ...],
    given: Mapping[str, object],
    turn: Turn,
    context: Context | None,
) -> Job:
    kind, code = FunctionCommand, getattr(work, "__code__", None)
    if code is None or not code.co_flags & inspect.CO_COROUTINE:
        if isinstance(work, Command):
            return _claim(work, args, given, turn, context)
        _check_function(work)
        kind = CheckedCommand
    command: FunctionCommand[Any] = object.__new__(kind)
    command._fn = work
    command._args = args
    options = turn.defaults.updated(given) if given else turn.defaults
    command._job = job = Job(command, options, turn, context)
    return job


def unclaim(job: Job) -> None:
    """Undo `make_job` for a job that was never accepted, so that it can be submitted again."""
    job.options, job.context, job.deadline = NO_OPTIONS, None, inf
    job.turn = None  # type: ignore[assignment]


def _check_function(work: Any) -> None:
    if isinstance(work, type) and issubclass(work, Command):
        raise TypeError(f"submit an instance, {work.__name__}(...), not the class itself")
    check_callable("work", work)
    # A lambda may well return a coroutine, and only calling it in its turn can tell.
    if not (_gives_a_coroutine(work) or name_of(work) == "<lambda>"):
        raise TypeError(not_async(work))


def _claim(
    command: Command[Any],
    args: tuple[object, ...],
    given: Mapping[str, object],
    turn: Turn,
    context: Context | None,
) -> Job:
    job = command._job
    if job.turn is None:
        _check_command(command, args)
    attributes = {
        name: value
        for name in _ATTRIBUTE_OPTIONS
        if (value := getattr(command, name, None)) is not None
    }
    given = {**attributes, **given}
    options = turn.defaults.updated(given) if given else turn.defaults
    with submitting:
        if job.turn is not None:
            raise RuntimeError(
                f"{command!r} was submitted before, and a command is used once: "
                "make a new one, or take it from a CommandPool"
            )
        job.turn, job.options, job.context = turn, options, context
    return job


def _check_command(command: Command[Any], args: tuple[object, ...]) -> None:
    kind = type(command)
    if args:
        raise TypeError(f"a Command takes no arguments here: pass them to {kind.__name__}(...)")
    if kind.on_execute is Command.on_execute or kind.on_execute is CallbackCommand.on_execute:
        raise TypeError(f"{kind.__name__} has no work to do: define its on_execute(self)")
    if not isinstance(command, CallbackCommand) and not _gives_a_coroutine(kind.on_execute):
        raise TypeError(
            f"{kind.__name__}.on_execute is a plain function. Define it with `async def`; "
            "or, if it only starts the work, subclass CallbackCommand and call finish()"
        )


def _gives_a_coroutine(fn: object) -> bool:
    """Also true of a plain decorator's wrapper around an async function."""
    return is_async(fn) or is_async(inspect.unwrap(without_partials(fn)))
