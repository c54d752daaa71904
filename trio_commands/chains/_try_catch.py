"""`TryCatch`: try and catch, with a rollback and a finally that survive cancellation."""

from __future__ import annotations

from functools import partial
from math import inf
from typing import NamedTuple, Self

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.nurseries import BareNursery
from trio_commands._common.quantities import check_duration
from trio_commands.chains._cleanup import Shield
from trio_commands.chains._context import Context
from trio_commands.chains._cursor import ROLLBACK, Cleanup, Cursor, enclosing_cursor
from trio_commands.chains._failures import (
    ErrorTypes,
    check_error_types,
    distance,
    handling,
    log_dropped,
)
from trio_commands.chains._interpreter import run_child, run_in_nursery, run_section
from trio_commands.chains._structure import Block, PlacedStep, Section, check_variable


class _Catch(NamedTuple):
    types: ErrorTypes
    store_as: str | None
    section: Section


class TryCatch(Block):
    """A step that is try, rollback, catch and finally, in that order.

    `add` appends to the try section, until one of the `do_` methods opens another. Unlike Python's
    `finally`, the rollback and finally sections can wait even when they are cancelled::

        TryCatch().add(push).do_rollback().add(restore).do_finally().add(unlock)

    Args:
        cleanup_timeout: Seconds that the rollback, and then the finally section, may each go on
            after a cancellation, or from its own start if that is later. An overrun is cancelled
            and logged. An error that they raise after a cancellation is logged too.

    Raises:
        ValueError: `cleanup_timeout` is negative.
    """

    def __init__(self, cleanup_timeout: float = 30) -> None:
        self.__name__ = "try"
        self._cleanup_timeout = check_duration("cleanup_timeout", cleanup_timeout)
        self._catches: list[_Catch] = []
        self._rollback: Section | None = None
        self._finally: Section | None = None

    def do_rollback(self) -> Self:
        """Open the section that runs if the try section starts and does not finish, for any reason.

        That covers an error, a timeout, a cancellation, an interrupt and Ctrl-C. The rollback
        swallows nothing: the error goes on to the catches afterwards. But if the rollback fails,
        its error replaces the earlier one, and is not offered to this block's catches.

        Like a finally section it is shielded, and is never paused or skipped. It may find the work
        half done or barely begun, so it must be harmless in every case.

        Raises:
            ValueError: This does not come right after the try section.
        """
        if len(self._sections) > 1:
            raise ValueError(
                f"do_rollback() after {self._sections[-1].label!r}: "
                "a block has one rollback, right after its try section"
            )
        self._rollback = Section(ROLLBACK)
        self._sections.append(self._rollback)
        return self

    def do_catch(self, *types: type[Exception], store_as: str | None = None) -> Self:
        """Open the section that runs if the try section fails with one of these errors.

        The catch nearest to the error's class runs, whatever their order. A catch also matches an
        `ExceptionGroup` if it matches every error inside, which beats matching the group's class.

        Args:
            types: Subclasses of `Exception`. With none, any `Exception`.
            store_as: The variable that keeps the error.

        Raises:
            TypeError: A type is not a subclass of `Exception`.
            ValueError: A type is caught twice, or this comes after `do_finally`.
        """
        types = types or (Exception,)
        check_error_types("do_catch", types)
        if store_as is not None:
            check_variable("store_as", store_as)
        if self._finally is not None:
            raise ValueError("do_catch() after do_finally(): put do_finally() last")
        caught = [kind for catch in self._catches for kind in catch.types] + list(types)
        if twice := [kind.__name__ for kind in types if caught.count(kind) > 1]:
            raise ValueError(f"{twice[0]} is caught twice: give each type one do_catch()")
        self._sections.append(Section("catch " + ", ".join(kind.__name__ for kind in types)))
        self._catches.append(_Catch(types, store_as, self._sections[-1]))
        return self

    def do_finally(self) -> Self:
        """Open the section that always runs, even after a cancellation, an interrupt or Ctrl-C.

        Raises:
            ValueError: The block has one already.
        """
        if self._finally is not None:
            raise ValueError("a second do_finally(): add its steps to the first")
        self._finally = Section("finally")
        self._sections.append(self._finally)
        return self

    @enable_ki_protection
    async def __call__(self, ctx: Context) -> None:
        cursor = enclosing_cursor()
        if self._finally is None:
            return await self._attempt(cursor, ctx)
        await cursor.run.check()  # No cleanup for a block whose first step cannot start.
        try:
            await self._attempt(cursor, ctx)
        except BaseException as error:
            await self._clean_up_after(error, self._finally, cursor, ctx)
            raise
        await self._clean_up(self._finally, cursor, ctx, is_stopping=False)

    async def _attempt(self, cursor: Cursor, ctx: Context) -> None:
        attempt = cursor.child(self._sections[0])
        try:
            await run_section(attempt, ctx, attempt.section.entries)
        except BaseException as error:
            if self._rollback is not None and attempt.has_started_a_step:
                await self._clean_up_after(error, self._rollback, cursor, ctx)
            if (catch := self._catch_for(error)) is None:
                raise
            with handling(error):
                await cursor.run.check()
                ctx._store(catch.store_as, error)
                await run_child(cursor, catch.section, ctx)

    def _catch_for(self, error: BaseException) -> _Catch | None:
        matches = [(d, c) for c in self._catches if (d := distance(error, c.types)) is not None]
        return min(matches, key=lambda match: match[0])[1] if matches else None

    async def _clean_up_after(
        self, error: BaseException, section: Section, cursor: Cursor, ctx: Context
    ) -> None:
        if not isinstance(error, GeneratorExit):  # A task that is being thrown away may not await.
            is_stopping = not isinstance(error, Exception)
            with handling(error):
                await self._clean_up(section, cursor, ctx, is_stopping=is_stopping)

    async def _clean_up(
        self, section: Section, parent: Cursor, ctx: Context, *, is_stopping: bool
    ) -> None:
        timeout, cursor = self._cleanup_timeout, parent.child(section)
        shield = Shield(timeout, trio.current_time() + timeout if is_stopping else inf)
        cursor.cleanup = Cleanup(shield, parent.wiretaps, parent.nursery)
        run = _run_in_own_nurseries if is_stopping else run_section
        try:
            work = partial(run, cursor, ctx, section.entries)
            await shield.protect(f"a {section.label} block", work)
        except Exception as error:
            if not (is_stopping or trio.current_effective_deadline() == -inf):
                raise
            log_dropped(error)


async def _run_in_own_nurseries(cursor: Cursor, ctx: Context, entries: list[PlacedStep]) -> None:
    """Give wiretaps and background steps nurseries inside the shield: the run's are cancelled."""
    async with BareNursery(patient=True) as cursor.wiretaps:
        await run_in_nursery(cursor, ctx, entries)
