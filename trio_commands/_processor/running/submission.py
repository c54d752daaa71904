"""Turning what a user submits into a job, and refusing misuse before anything has changed."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextvars import Context
from inspect import CO_COROUTINE
from math import inf
from typing import Any

from trio_commands._common.callables import check_callable, is_async, name_of, without_partials
from trio_commands._processor.rules.job import DROPPED, NEW, SUBMITTED, Job
from trio_commands._processor.rules.levels import Level
from trio_commands._processor.rules.options import NO_OPTIONS
from trio_commands._processor.rules.scheduler import Scheduler
from trio_commands._processor.running.command import ATTRIBUTE_OPTIONS, Command, submitting
from trio_commands._processor.running.kinds import CallbackCommand, FunctionCommand, not_async


def make_job(
    work: Any,
    args: tuple[object, ...],
    given: Mapping[str, object],
    scheduler: Scheduler,
    level: Level,
    context: Context | None,
) -> Job:
    code = getattr(work, "__code__", None)
    if code is None or not code.co_flags & CO_COROUTINE:
        if isinstance(work, Command):
            return _claim(work, args, given, scheduler, level, context)
        _check_function(work, args)
    command: FunctionCommand[Any] = object.__new__(FunctionCommand)
    command._fn = work
    command._args = args
    options = level.defaults.updated(given) if given else level.defaults
    command._job = job = Job(command, options, scheduler, level, context)
    return job


def unclaim(job: Job) -> None:
    """Undo `make_job` for a job that was never accepted, so its command can be submitted again."""
    job.options, job.context, job.deadline, job.phase = NO_OPTIONS, None, inf, NEW


def _check_function(work: Any, args: tuple[object, ...]) -> None:
    if not args and (cure := getattr(type(work), "_as_a_command", None)):
        raise TypeError(f"{name_of(work)!r} is a chain, not a command: submit `{cure}`")
    if isinstance(work, type) and issubclass(work, Command):
        raise TypeError(f"submit an instance, {work.__name__}(...), not the class itself")
    check_callable("work", work)
    # A lambda may well return a coroutine, but we can only tell by calling it, in its turn.
    if not (_gives_a_coroutine(work) or name_of(work) == "<lambda>"):
        raise TypeError(not_async(work))


def _claim(
    command: Command[Any],
    args: tuple[object, ...],
    given: Mapping[str, object],
    scheduler: Scheduler,
    level: Level,
    context: Context | None,
) -> Job:
    job = command._job
    if job.phase is NEW:
        _check_command(command, args)
    attributes = {
        name: value
        for name in ATTRIBUTE_OPTIONS
        if (value := getattr(command, name, None)) is not None
    }
    options = level.defaults
    if attributes or given:
        options = options.updated({**attributes, **given})
        options.keywords = tuple(given)
    with submitting:
        if job.phase is not NEW:
            raise RuntimeError(
                f"{command!r} was submitted before, and a command is used once: "
                "make a new one, or take it from a CommandPool"
            )
        job.owner, job.level, job.options, job.context = scheduler, level, options, context
        job.phase = SUBMITTED if job.verdict is None else DROPPED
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
