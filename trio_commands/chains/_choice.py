"""`Choice`: if, elif and else."""

from __future__ import annotations

from typing import Self

from trio_commands._common.callables import name_of
from trio_commands._common.calling import call_user
from trio_commands.chains._context import Context
from trio_commands.chains._cursor import check_for_stop, enclosing_cursor
from trio_commands.chains._interpreter import run_child
from trio_commands.chains._structure import Block, Predicate, Section, check_takes_one


class Choice(Block):
    """A step that runs the first of its sections whose predicate is true: if, elif and else.

    `add` appends to the section that was opened last::

        Choice().when(is_cold).add(heat).when(is_hot).add(cool).otherwise().add(stir)
    """

    def __init__(self) -> None:
        self.__name__ = "choice"
        self._sections = []
        self._predicates: list[Predicate | None] = []

    def when(self, predicate: Predicate) -> Self:
        """Open a section that runs if its predicate is the first to be true.

        Args:
            predicate: A function of the context, plain or async.

        Raises:
            TypeError: It cannot be called with one argument.
            ValueError: This comes after `otherwise`.
        """
        check_takes_one("a predicate", predicate, "ctx")
        return self._open(predicate, f"when {name_of(predicate)}")

    def otherwise(self) -> Self:
        """Open the section that runs if no predicate is true.

        Raises:
            ValueError: The choice has one already.
        """
        return self._open(None, "otherwise")

    async def __call__(self, ctx: Context) -> None:
        cursor = enclosing_cursor()
        for predicate, section in zip(self._predicates, self._sections, strict=True):
            if predicate is None or await call_user(predicate, ctx):
                return await run_child(cursor, section, ctx)
            cursor.restart_watchdog()
            await check_for_stop()

    def _open(self, predicate: Predicate | None, label: str) -> Self:
        if self._predicates and self._predicates[-1] is None:
            raise ValueError(f"{label!r} after otherwise() could never run: put otherwise() last")
        self._predicates.append(predicate)
        self._sections.append(Section(label))
        return self

    def _open_section(self) -> Section:
        if not self._sections:
            raise ValueError("a choice has no section for this yet: call when(...) first")
        return self._sections[-1]
