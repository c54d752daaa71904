"""`Parallel` and `Race`: steps that run at the same time, each in a scope of its own."""

from __future__ import annotations

from collections.abc import Callable

from trio.lowlevel import enable_ki_protection

from trio_commands._common.calling import call_user
from trio_commands._common.nurseries import BareNursery
from trio_commands.chains._context import NO_RESULT, Context, current_scope
from trio_commands.chains._cursor import Cursor, enclosing_cursor
from trio_commands.chains._interpreter import run_section
from trio_commands.chains._structure import Block, PlacedStep, Section, Step


class _Branch:
    """Calls one branch's step, and records the order of finishing before any other task runs."""

    def __init__(self, entry: PlacedStep, ctx: Context, finishers: list[_Branch]) -> None:
        self.__name__ = entry.name
        self._entry = entry
        self._finishers = finishers
        self.scope = ctx._child()
        self.result: object = None

    async def __call__(self, scope: Context) -> object:
        result = await call_user(self._entry.step, scope)
        self.result = None if enclosing_cursor().is_skipping else result
        self._finishers.append(self)
        return result

    @enable_ki_protection
    async def run(self, section: Section, parent: Cursor, on_end: Callable[[], None]) -> None:
        current_scope.set(self.scope)
        cursor = parent.child(section)
        cursor.is_branch = True
        await run_section(cursor, self.scope, [self._entry.run_by(self)])
        self._finishers.append(self)  # In case it was skipped, or a handler swallowed its error.
        on_end()

    def discard(self, ctx: Context) -> None:
        ctx._store(self._entry.store_as, NO_RESULT)  # The step may not even have started.
        ctx._discard(self.scope)


class _Concurrent(Block):
    def __init__(self, *steps: Step) -> None:
        self.__name__ = type(self).__name__.lower()
        for step in steps:
            self.add(step)

    @enable_ki_protection
    async def _run(self, ctx: Context, *, is_race: bool) -> list[object]:
        """Returns the results of the branches that are kept: all, or a race's winner."""
        section, cursor = self._sections[0], enclosing_cursor()
        finishers: list[_Branch] = []
        branches = [_Branch(entry, ctx, finishers) for entry in section.entries]
        try:
            async with BareNursery() as nursery:
                on_end = nursery.cancel_scope.cancel if is_race else lambda: None
                for branch in branches:
                    nursery.start_soon(branch.run, section, cursor, on_end, name=branch.__name__)
        finally:
            for branch in branches:  # The merge brings back the results of those that are kept.
                branch.discard(ctx)
        kept = finishers[:1] if is_race else branches
        for branch in kept:
            ctx._merge(branch.scope)
        return [branch.result for branch in kept]


class Parallel(_Concurrent):
    """A step that runs several steps at the same time, and returns the list of their results.

    Each branch has a child scope, so branches do not see each other's writes. On success the
    scopes are merged back in argument order. A failure cancels the other branches, makes every
    branch's `store_as` variables missing, and is raised in an `ExceptionGroup`::

        chain.add(Parallel(heat_bath, home_stage))

    Args:
        steps: One for each branch. `add` gives it more, and can name them.

    Raises:
        TypeError: A step cannot be called with one argument.
    """

    async def __call__(self, ctx: Context) -> list[object]:
        enclosing_cursor().vouched_for = results = await self._run(ctx, is_race=False)
        return results  # Its branches have checked them.


class Race(_Concurrent):
    """A step that runs several steps until one succeeds, and returns that one's result.

    Each branch has a child scope, and only the winner's is merged back. The losers are cancelled,
    and their `store_as` variables become missing. If a branch fails before any has won, all are
    cancelled, and the error is raised in an `ExceptionGroup`::

        chain.add(Race(reach_temperature, operator_confirms))

    Args:
        steps: One for each branch. `add` gives it more, and can name them.

    Raises:
        TypeError: A step cannot be called with one argument.
        ValueError: There is no step.
    """

    def __init__(self, *steps: Step) -> None:
        if not steps:
            raise ValueError("a Race with no steps has no winner: give it at least one")
        super().__init__(*steps)

    async def __call__(self, ctx: Context) -> object:
        [result] = await self._run(ctx, is_race=True)
        enclosing_cursor().vouched_for = result  # Its branch has checked it.
        return result
