"""`TryCatch`: try, catch, and a finally that survives cancellation."""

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
from trio_commands.chains._cursor import Cleanup, Cursor, enclosing_cursor
from trio_commands.chains._failures import (
    ErrorTypes,
    check_error_types,
    distance,
    handling,
    log_dropped,
)
from trio_commands.chains._interpreter import run_child, run_in_nursery, run_section
from trio_commands.chains._structure import Block, Entry, Section, check_variable


class _Catch(NamedTuple):
    types: ErrorTypes
    store_as: str | None
    section: Section


class TryCatch(Block):
    """A step that is try, catch and finally. Its finally block can wait even when cancelled.

    `add` appends to the try section, until `do_catch` or `do_finally` opens another::

        TryCatch().add(heat).do_catch(OSError).add(alarm).do_finally().add(heater_off)

    Args:
        cleanup_timeout: Seconds that the finally block may go on after a cancellation, or from its
            own start if that is later. An overrun is cancelled and logged. An error that the block
            raises after a cancellation is logged too.

    Raises:
        ValueError: `cleanup_timeout` is negative.
    """

    def __init__(self, cleanup_timeout: float = 30) -> None:
        self.__name__ = "try"
        self._cleanup_timeout = check_duration("cleanup_timeout", cleanup_timeout)
        self._catches: list[_Catch] = []
        self._finally: Section | None = None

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
        except GeneratorExit:  # The task is being thrown away, and may not await.
            raise
        except BaseException as error:
            with handling(error):
                await self._clean_up(cursor, ctx, is_stopping=not isinstance(error, Exception))
            raise
        await self._clean_up(cursor, ctx, is_stopping=False)

    async def _attempt(self, cursor: Cursor, ctx: Context) -> None:
        try:
            await run_child(cursor, self._sections[0], ctx)
        except Exception as error:
            matches = [(d, c) for c in self._catches if (d := distance(error, c.types)) is not None]
            if not matches:
                raise
            _, catch = min(matches, key=lambda match: match[0])
            with handling(error):
                await cursor.run.check()
                ctx._store(catch.store_as, error)
                await run_child(cursor, catch.section, ctx)

    async def _clean_up(self, cursor: Cursor, ctx: Context, *, is_stopping: bool) -> None:
        assert self._finally is not None
        timeout, section = self._cleanup_timeout, cursor.child(self._finally)
        shield = Shield(timeout, trio.current_time() + timeout if is_stopping else inf)
        section.cleanup = Cleanup(shield, cursor.wiretaps, cursor.nursery)
        run = _run_in_own_nurseries if is_stopping else run_section
        try:
            await shield.protect(
                "a finally block", partial(run, section, ctx, self._finally.entries)
            )
        except Exception as error:
            if not (is_stopping or trio.current_effective_deadline() == -inf):
                raise
            log_dropped(error)


async def _run_in_own_nurseries(cursor: Cursor, ctx: Context, entries: list[Entry]) -> None:
    """Give wiretaps and background steps nurseries inside the shield: the run's are cancelled."""
    async with BareNursery(patient=True) as cursor.wiretaps:
        await run_in_nursery(cursor, ctx, entries)
