"""`on_connect` and `on_close`: the forms that a user may give them in, and how they are called."""

from __future__ import annotations

import inspect
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from typing import Any

from trio_commands._common.callables import accepts, check_callable, is_awaitable, name_of

Hook = Callable[[Any], object]
TEXT = str, bytes, bytearray
HOLDS_CALLS = list, tuple, map, Generator, AsyncGenerator


def hooks_in(role: str, given: Hook | Sequence[Hook] | None) -> list[Hook]:
    """Refuse a bad hook now. At the end of an overnight run, it would be too late."""
    hooks: list[Any] = [] if given is None else [given]
    if isinstance(given, Sequence) and not isinstance(given, TEXT):
        hooks = list(given)
    for hook in hooks:
        if isinstance(hook, TEXT):
            raise TypeError(f"{role} takes functions, not text: try `lambda d: d.send(...)`")
        check_callable(role, hook)
        if not accepts(hook, 1) or inspect.isasyncgenfunction(hook):
            raise TypeError(
                f"{role} is called with one argument, the device, and is then awaited. "
                f"{name_of(hook)} does not allow that: define it as `async def {role}(device)`"
            )
    return hooks


async def await_all(result: Any) -> None:
    """A lambda can make several calls only by returning them, in a list or a generator, say."""
    if is_awaitable(result):
        await result
    elif inspect.isasyncgen(result):
        async for part in result:
            await await_all(part)
    elif isinstance(result, Iterable):
        try:
            for part in result:
                if is_awaitable(part) or isinstance(part, HOLDS_CALLS):  # Not a file or an array.
                    await await_all(part)
        finally:  # Or the calls after a failure would warn that they were never awaited.
            for call in filter(inspect.iscoroutine, result if isinstance(result, Sequence) else ()):
                call.close()
