"""`Parallel` and `Race`: steps that run at the same time, each in a scope of its own."""

from __future__ import annotations

from collections.abc import Callable

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.nurseries import BareNursery
from trio_commands.chains._context import Context, current_scope
from trio_commands.chains._frame import Frame, enclosing_frame
from trio_commands.chains._interpreter import run_section
from trio_commands.chains._structure import Block, Entry, Step

_RESULT = "the result of this branch"


class _Branch:
    def __init__(self, entry: Entry, ctx: Context) -> None:
        self._entry = entry
        self._scope = ctx._child()

    @enable_ki_protection
    async def run(self, block: Block, parent: Frame, on_success: Callable[[_Branch], None]) -> None:
        current_scope.set(self._scope)
        entry = Entry(self._entry.step, _RESULT, self._entry.number)
        await run_section(parent.child(block._sections[0]), self._scope, [entry])
        on_success(self)

    def merge_into(self, ctx: Context) -> object:
        result = self._scope._values.pop(_RESULT, None)
        ctx.update(self._scope._values)
        if self._entry.store_as is not None:
            ctx[self._entry.store_as] = result
        return result


class _Concurrent(Block):
    def __init__(self, *steps: Step) -> None:
        self.__name__ = type(self).__name__.lower()
        for step in steps:
            self.add(step)

    def _start(
        self, nursery: trio.Nursery, ctx: Context, on_success: Callable[[_Branch], None]
    ) -> list[_Branch]:
        branches = [_Branch(entry, ctx) for entry in self._sections[0].entries]
        for branch in branches:
            nursery.start_soon(branch.run, self, enclosing_frame(), on_success)
        return branches


class Parallel(_Concurrent):
    """Runs all its steps. Their scopes are merged in argument order, and their results listed."""

    @enable_ki_protection
    async def __call__(self, ctx: Context) -> list[object]:
        async with BareNursery() as nursery:
            branches = self._start(nursery, ctx, lambda _: None)
        return [branch.merge_into(ctx) for branch in branches]


class Race(_Concurrent):
    """Runs its steps until one succeeds. Only that one's scope and result are kept."""

    def __init__(self, *steps: Step) -> None:
        if not steps:
            raise ValueError("a Race with no steps has no winner: give it at least one")
        super().__init__(*steps)

    @enable_ki_protection
    async def __call__(self, ctx: Context) -> object:
        finishers: list[_Branch] = []

        def finish(branch: _Branch) -> None:
            finishers.append(branch)
            nursery.cancel_scope.cancel()

        async with BareNursery() as nursery:
            self._start(nursery, ctx, finish)
        return finishers[0].merge_into(ctx)
