"""The four loops, and the base for one's own."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, Self

import trio

from trio_commands._common.callables import accepts, check_plain, is_awaitable, name_of
from trio_commands._common.quantities import check_duration
from trio_commands.chains._context import Context
from trio_commands.chains._cursor import EACH_PASS, enclosing_cursor
from trio_commands.chains._failures import handling
from trio_commands.chains._interpreter import Passes, do_nothing, run_section
from trio_commands.chains._structure import (
    Block,
    PlacedStep,
    Predicate,
    check_takes_one,
    check_variable,
)

Values = Iterable[Any] | AsyncIterable[Any]
_UNSET: Any = object()
_EMPTY_BODY = [PlacedStep(do_nothing, None, 0)]


class Loop(Block):
    """The base of the loops: a step that runs its own steps once for each of `values`.

    A loop tests its condition before each pass, and never cuts a pass short. `add` appends to
    the body. For a loop of your own, define `values`::

        class Ramp(Loop):
            def values(self, ctx):
                return range(20, ctx["target"], 5)

        Ramp("celsius").add(hold_temperature)

    Args:
        name: The variable that holds each pass's value. The loop restores its earlier value.

    Raises:
        TypeError: `name` is not a string.
    """

    name: str | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        loop = super().__new__(cls)
        loop.__name__, loop._sections[0].label = cls.__name__, EACH_PASS
        return loop

    def __init__(self, name: str | None = None) -> None:
        if name is not None:
            check_variable("a loop's name", name)
            self.name, self.__name__ = name, f"for {name}"

    def values(self, ctx: Context) -> Values | Awaitable[Values]:
        """Return an iterable, plain or async, with one value for each pass.

        It is called anew each time that the loop runs. An override may be async.

        Args:
            ctx: The scope that the loop runs in.

        Raises:
            NotImplementedError: The subclass has not defined it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define values(self, ctx)")

    async def __call__(self, ctx: Context) -> object:
        variables, name = ctx._values, self.name
        earlier = _UNSET if name is None else variables.get(name, _UNSET)
        try:
            return await self._repeat(ctx)
        finally:
            if name is not None and earlier is _UNSET:
                variables.pop(name, None)
            elif name is not None:
                variables[name] = earlier

    async def _repeat(self, ctx: Context) -> object:
        values: Any = self.values(ctx)
        if is_awaitable(values):
            values = await values
        if not isinstance(values, AsyncIterable):
            return await self._run_passes(ctx, self._bind_each(values, ctx))
        iterator = aiter(values)
        passes = (self._bind_next(iterator, ctx) for _ in itertools.count())
        try:
            return await self._run_passes(ctx, passes)
        except BaseException as error:
            if hasattr(iterator, "aclose"):  # Or the garbage collector closes it, after the run.
                with handling(error):
                    await iterator.aclose()
            raise

    def _run_passes(self, ctx: Context, passes: Passes) -> Awaitable[object]:
        body = self._sections[0]
        return run_section(enclosing_cursor().child(body), ctx, body.entries or _EMPTY_BODY, passes)

    def _bind_each(self, values: Iterable[Any], ctx: Context) -> Iterator[None]:
        variables, name = ctx._values, self.name
        for value in values:
            if name is not None:
                variables[name] = value
            yield None

    async def _bind_next(self, values: AsyncIterator[Any], ctx: Context) -> bool:
        value = await anext(values, _UNSET)
        if value is not _UNSET and self.name is not None:
            ctx[self.name] = value
        return value is not _UNSET


class ForLoop(Loop):
    """A loop in the style of C and Java. `ForEach` over a `range` is usually simpler.

    Args:
        name: The variable that holds each pass's value.
        init: Returns the first value.
        condition: Given a value, says whether to run a pass with it.
        update: Given a value, returns the next.

    Raises:
        TypeError: One of the functions is async, or takes other arguments.
    """

    def __init__(
        self,
        name: str,
        init: Callable[[], Any],
        condition: Callable[[Any], object],
        update: Callable[[Any], Any],
    ) -> None:
        super().__init__(name)
        for role, fn, count in (
            ("init", init, 0),
            ("condition", condition, 1),
            ("update", update, 1),
        ):
            check_plain(role, fn)
            if not accepts(fn, count):
                raise TypeError(f"ForLoop calls {role}({'value' * count}), which {fn!r} refuses")
        self._init, self._condition, self._update = init, condition, update

    def values(self, ctx: Context) -> Iterator[Any]:
        value = self._init()
        while self._condition(value):
            yield value
            value = self._update(value)


class ForEach(Loop):
    """A loop with one pass for each item.

    The items may depend on the run::

        ForEach("well", lambda ctx: ctx["plate"].wells).add(move_to_well).add(dispense)

    Args:
        name: The variable that holds each pass's item.
        items: A collection; or a function of the context, plain or async, that returns an
            iterable, plain or async.

    Raises:
        TypeError: `items` is an iterator, which a second run would find empty.
    """

    def __init__(
        self, name: str, items: Values | Callable[[Context], Values | Awaitable[Values]]
    ) -> None:
        super().__init__(name)
        if isinstance(items, (Iterator, AsyncIterator)):
            raise TypeError(
                f"{items!r} can be iterated only once, and a chain can run many times: "
                "pass a list, or a function of ctx that returns a fresh iterator"
            )
        if not isinstance(items, (Iterable, AsyncIterable)):
            check_takes_one("items, unless it is a collection,", items, "ctx")
        self._items = items

    def values(self, ctx: Context) -> Values | Awaitable[Values]:
        items = self._items
        return items if isinstance(items, (Iterable, AsyncIterable)) else items(ctx)


class TimedLoop(Loop):
    """A loop that starts passes until its time is up. A pass is never cut short.

    Args:
        name: The variable that counts the passes, from 0.
        seconds: How long after its start a pass may still begin.

    Raises:
        ValueError: `seconds` is negative.
    """

    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(name)
        self._seconds = check_duration("seconds", seconds)

    def values(self, ctx: Context) -> Iterator[int]:
        end = trio.current_time() + self._seconds
        return itertools.takewhile(lambda _: trio.current_time() < end, itertools.count())


class WhileLoop(Loop):
    """A loop that repeats while a predicate is true.

    Args:
        predicate: A function of the context, plain or async. It is tested before each pass.

    Raises:
        TypeError: It cannot be called with one argument.
    """

    def __init__(self, predicate: Predicate) -> None:
        check_takes_one("a predicate", predicate, "ctx")
        self._predicate = predicate
        self.__name__ = f"while {name_of(predicate)}"

    async def _repeat(self, ctx: Context) -> object:
        return await self._run_passes(ctx, self._answers(ctx))

    def _answers(self, ctx: Context) -> Iterator[Any]:
        while answer := self._predicate(ctx):
            yield answer if answer is not True and is_awaitable(answer) else None
