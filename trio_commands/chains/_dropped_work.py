"""Refusing a step that hands back work in place of doing it.

`lambda ctx: pool.submit(push)` returns at once, and would pass for a success whatever became of
`push`. So unless a step's result is kept, that result must not be work that nobody waits for.
"""

from __future__ import annotations

from collections.abc import Awaitable
from concurrent.futures import Future
from functools import partial
from types import AsyncGeneratorType, CoroutineType, FunctionType, GeneratorType, MethodType
from typing import Any

from trio_commands import Command
from trio_commands._common.callables import is_async, name_of, without_partials
from trio_commands._processor.rules.job import NEW
from trio_commands.chains._cursor import Cursor
from trio_commands.chains._manual import Manual
from trio_commands.chains._structure import Block, Compound, Wrapper

_MAY_BE_WORK = (
    *(Awaitable, GeneratorType, AsyncGeneratorType, map, Future, Command),
    *(Compound, Manual, FunctionType, MethodType, partial, list, tuple),
)
MOST_PLAIN_TYPES = 1000  # Each mock has a class of its own.
# The classes of results that are never work or awaitable. The interpreter passes those without a
# call, which would make a plain step three times as slow.
plain_types: set[type] = set()


def refuse_dropped_work(cursor: Cursor, result: object) -> None:
    """A list is looked into, as in `lambda ctx: [push(host) for host in ctx["hosts"]]`."""
    if not issubclass(type(result), _MAY_BE_WORK) and len(plain_types) < MOST_PLAIN_TYPES:
        plain_types.add(type(result))
    if cursor.keeps_result or result is cursor.vouched_for:
        return
    items: Any = result if type(result) in (list, tuple) else [result]
    suspects = {kind for kind in set(map(type, items)) if issubclass(kind, _MAY_BE_WORK)}
    found = (_problem(item) for item in items if type(item) in suspects)
    if not suspects or (problem := next(filter(None, found), None)) is None:
        return
    for item in items:
        if type(item) is CoroutineType:
            item.close()  # Otherwise a "never awaited" warning would hide the real message.
    assert cursor.entry is not None
    raise TypeError(
        f"step {cursor.entry.name!r} returned {problem}. "
        "If that value is meant for later steps, keep it with store_as"
    )


def _problem(result: Any) -> str | None:
    kind = type(result)  # Not `isinstance`, since a mock can claim to be of any class.
    if kind is CoroutineType:
        return f"a coroutine that never ran: write `await {result.__name__}(...)`"
    if kind in (GeneratorType, AsyncGeneratorType, map):
        return "a generator that never ran: use a plain or async function, with no yield or map"
    if issubclass(kind, Future):
        return "a Future that nothing waits for: wrap the step in from_future(...)"
    if issubclass(kind, Command) and result._job.phase is NEW:
        return "a command that was never submitted: return `processor.run(command)`"
    if issubclass(kind, Block) and not result._is_in_use:
        return (
            "a block that never ran: add the block itself to the chain. "
            "For branches that depend on the context, use ParallelForEach"
        )
    if issubclass(kind, (Wrapper, Manual)):
        return "a wrapper that never ran: use the wrapper itself as the step"
    if type(without_partials(result)) in (FunctionType, MethodType) and is_async(result):
        return f"an async function that never ran ({name_of(result)}): use it as the step"
    return None
