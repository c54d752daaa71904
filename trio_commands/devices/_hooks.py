"""`on_connect` and `on_close`: the forms that a user may give them in, and how they are called."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from trio_commands._common.callables import accepts, check_callable, is_awaitable, name_of

Hook = Callable[[Any], object]


def hooks_in(role: str, given: Hook | Sequence[Hook] | None) -> list[Hook]:
    """Refuse a bad hook now. At the end of an overnight run, it would be too late."""
    hooks: list[Any] = [] if given is None else [given]
    if isinstance(given, Sequence) and not isinstance(given, (str, bytes, bytearray)):
        hooks = list(given)
    for hook in hooks:
        if isinstance(hook, (str, bytes, bytearray)):
            raise TypeError(f"{role} takes functions, not text: try `lambda d: d.send(...)`")
        check_callable(role, hook)
        if not accepts(hook, 1) or inspect.isasyncgenfunction(hook):
            raise TypeError(
                f"{role} is called with one argument, the device, and is then awaited. "
                f"{name_of(hook)} does not allow that: define it as `async def {role}(device)`"
            )
    return hooks


async def call_hook(hook: Hook, subject: object) -> None:
    """A lambda can make several calls only by returning them, in a list or a generator, say."""
    result: Any = hook(subject)
    parts = result if isinstance(result, Iterable) and not is_awaitable(result) else [result]
    try:
        for part in filter(is_awaitable, parts):
            await part
    finally:
        for coroutine in filter(inspect.iscoroutine, parts if isinstance(parts, Sequence) else ()):
            coroutine.close()  # Or those after a failure would warn that they were never awaited.
