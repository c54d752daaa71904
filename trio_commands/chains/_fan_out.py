"""`ParallelForEach`: a loop whose passes run side by side."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import trio
from trio.lowlevel import disable_ki_protection, enable_ki_protection

from trio_commands._common.nurseries import BareNursery
from trio_commands._common.quantities import check_limit
from trio_commands.chains._context import Context, current_scope
from trio_commands.chains._cursor import Cursor, enclosing_cursor
from trio_commands.chains._interpreter import Passes, hold_if_paused, run_section
from trio_commands.chains._loops import ForEach, Values

_NO_MORE: Any = object()


class ParallelForEach(ForEach):
    """A loop with one pass for each item, whose passes run side by side.

    Each pass has a child scope, which holds its item. Nothing is merged back, so to see what the
    passes wrote, give the loop a `store_as`. That gets their scopes, in the order of the items::

        push_all = ParallelForEach("host", hosts, concurrency=4).add(push, store_as="version")
        scope = await CommandExecutor().add(push_all, store_as="pushes").run()
        print([each["version"] for each in scope["pushes"]])

    Without a `store_as` no scope is kept, so the items may be endless. A failure cancels the other
    passes, and is raised in an `ExceptionGroup`. To let them go on, put a catch in the body.

    Args:
        name: The variable that holds each pass's item.
        items: As for `ForEach`. An item is drawn only when there is a place for its pass.
        concurrency: How many passes may run at once, or `math.inf`.

    Raises:
        TypeError: `items` is an iterator, which a second run would find empty.
        ValueError: `concurrency` is below 1.
    """

    name: str

    def __init__(
        self,
        name: str,
        items: Values | Callable[[Context], Values | Awaitable[Values]],
        *,
        concurrency: float = 10,
    ) -> None:
        super().__init__(name, items)
        self._concurrency = check_limit("concurrency", concurrency)

    @enable_ki_protection
    async def _run_passes(self, ctx: Context, passes: Passes) -> list[Context] | None:
        cursor, places = enclosing_cursor(), trio.CapacityLimiter(self._concurrency)
        scopes, draws, number = list[Context]() if cursor.keeps_result else None, iter(passes), 0
        async with BareNursery() as nursery:
            while True:
                await places.acquire_on_behalf_of(number := number + 1)
                await hold_if_paused()
                if not await self._draw(cursor, ctx, _next_of(draws)):
                    break
                scope = ctx._child()
                scope[self.name] = ctx[self.name]
                if scopes is not None:
                    scopes.append(scope)
                nursery.start_soon(self._run_pass, cursor, scope, number, places, name=self.name)
        return scopes

    async def _draw(self, parent: Cursor, ctx: Context, wait: Awaitable[object] | None) -> bool:
        """Whether there is another item. A wait for it gets a cursor, so that it is watched."""
        if wait is None or wait is _NO_MORE:
            return wait is None
        cursor = parent.child(self._sections[0])
        await run_section(cursor, ctx, (), [wait])
        return cursor.passes > 0

    @enable_ki_protection
    async def _run_pass(
        self, parent: Cursor, scope: Context, number: int, places: trio.CapacityLimiter
    ) -> None:
        current_scope.set(scope)
        cursor = parent.child(self._sections[0])
        cursor.passes = number - 1
        await run_section(cursor, scope, self._sections[0].entries)
        places.release_on_behalf_of(number)


@disable_ki_protection
def _next_of(draws: Iterator[Awaitable[object] | None]) -> Awaitable[object] | None:
    """This runs the user's iterator, so Ctrl-C must be able to stop it."""
    return next(draws, _NO_MORE)
