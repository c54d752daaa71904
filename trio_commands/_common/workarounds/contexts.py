"""Running a coroutine in other contextvars, without the cost of a new task."""

from __future__ import annotations

from collections.abc import Awaitable, Coroutine
from contextvars import Context
from typing import Any

from trio.lowlevel import current_task

_DONE = object()


def start_in(context: Context, work: Coroutine[Any, Any, None]) -> Awaitable[None] | None:
    """Run `work` up to its first yield. If it has more to do, await the result at once.

    Setting `task.context` takes effect only at the next yield, so the first part runs in
    `Context.run`. The rest must not run that way, because `Context.run` would override the context
    that `from_thread.run` sets.
    """
    # `next` with a default spares the cost of a StopIteration.
    request = context.run(next, work.__await__(), _DONE)
    return None if request is _DONE else _continue_in(context, _Started(work, request))


async def _continue_in(context: Context, work: _Started) -> None:
    task = current_task()
    own_context, task.context = task.context, context
    try:
        await work
    finally:
        task.context = own_context


class _Started:
    """Lets us await a coroutine that has already yielded its first request to Trio."""

    def __init__(self, coroutine: Coroutine[Any, Any, None], request: object) -> None:
        self._coroutine = coroutine
        self._request = request
        self.send = coroutine.send

    def __await__(self) -> Any:
        return self

    def __next__(self) -> object:
        return self._request  # Called once: Trio answers through `send`.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # `throw`, `close`, and what debuggers read.
