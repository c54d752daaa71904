"""What a chain is made of. This is description only: all state belongs to a run."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from types import FunctionType
from typing import Any, Self

from trio_commands import Command
from trio_commands._common.callables import accepts, check_callable, name_of
from trio_commands._common.quantities import check_name
from trio_commands.chains._context import Context

Step = Callable[[Context], object]
Predicate = Callable[[Context], object]
Handler = Callable[[Exception], object]

_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
MAX_DEPTH = 50
MAX_WRAPPERS = 100  # With MAX_DEPTH blocks too, this fits in Python's usual recursion limit.
TOO_DEEP = f"the chain nests more than {MAX_DEPTH} deep: flatten it, or repeat with a loop"


class PlacedStep:
    """A step as it was added: with its number in its section, its name and its `store_as`."""

    __slots__ = ("given_name", "number", "original", "step", "store_as")

    def __init__(
        self, step: Step, store_as: str | None, number: int, name: str | None = None
    ) -> None:
        self.step = self.original = step
        self.store_as = store_as
        self.number = number
        self.given_name = name

    @property
    def name(self) -> str:
        return self.given_name or name_of(self.original)

    @property
    def is_block(self) -> bool:
        return isinstance(innermost(self.original), Block)

    def run_by(self, stand_in: Step) -> PlacedStep:
        """A copy of this entry that calls `stand_in` in place of the step."""
        entry = PlacedStep(self.original, self.store_as, self.number, self.given_name)
        entry.step = stand_in
        return entry


class Section:
    """Steps that run in order, and the handlers of their failures."""

    def __init__(self, label: str = "") -> None:
        self.label = label
        self.entries: list[PlacedStep] = []
        self.handlers: list[Handler] = []


class Compound:
    """A step that is made of other steps."""

    __name__: str
    _height = 0  # How deep its blocks nest, as of when each was added.
    _wrappers = 0  # The same, for wrappers inside each other.
    _is_part = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.__name__!r}>"

    def _parts(self) -> Iterable[Step]:
        raise NotImplementedError

    def _adopt(self, step: Step, *, nests: bool = True) -> None:
        if not isinstance(step, Compound):
            return
        # `self` can be inside `step` only if it was added somewhere, so most adds need no search.
        if step is self or (self._is_part and step._contains(self)):
            raise ValueError(f"{self.__name__!r} would contain itself: repeat with a loop instead")
        if step._height + nests > MAX_DEPTH + 1:
            raise ValueError(TOO_DEEP)
        if (wrappers := step._wrappers + (not nests)) > MAX_WRAPPERS:
            raise ValueError(
                f"more than {MAX_WRAPPERS} wrappers are inside each other: use a Choice, or a loop"
            )
        self._height = max(self._height, step._height + nests)
        self._wrappers = max(self._wrappers, wrappers)
        step._is_part = True

    def _contains(self, other: Compound) -> bool:
        seen, unvisited = {id(self)}, [self]
        while unvisited:
            for part in unvisited.pop()._parts():
                if isinstance(part, Compound) and id(part) not in seen:
                    seen.add(id(part))
                    unvisited.append(part)
        return id(other) in seen


class Block(Compound):
    """A compound with sections, of which the last is open for more steps."""

    _height = 1
    _sections: list[Section]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        block = super().__new__(cls)  # So that a subclass need not call `super().__init__()`.
        block._sections = [Section()]
        return block

    def add(self, step: Step, *, store_as: str | None = None, name: str | None = None) -> Self:
        """Append a step to the open section, and return this block.

        Args:
            step: A function of the context, plain or async, or a block.
            store_as: The variable that keeps what it returns.
            name: What error notes, `position` and traces call it. By default, its function's name.

        Raises:
            TypeError: It cannot be called with one argument.
            ValueError: The chain would contain itself, or nest too deep.
        """
        entries = self._open_section().entries
        entry = make_entry(step, store_as, len(entries) + 1, name)
        self._adopt(step)
        entries.append(entry)
        return self

    def on_failure(self, handler: Handler) -> Self:
        """Call a handler when a step of the open section fails, before any catch around it.

        The error goes on afterwards, unless a `manual` handler swallows it with `chain.next()`.

        Args:
            handler: A function of the error, plain or async.

        Raises:
            TypeError: It cannot be called with one argument, or is a step that needs a context.
        """
        check_takes_one("a handler", handler, "error")
        if isinstance(innermost(handler), Compound):
            raise TypeError(
                f"a handler is given an error, and {handler!r} needs a context: "
                "to run steps after a failure, use do_catch"
            )
        self._open_section().handlers.append(handler)
        return self

    @property
    def _is_in_use(self) -> bool:
        """Whether a step that is added to this block will ever run."""
        return self._is_part

    def _open_section(self) -> Section:
        return self._sections[-1]

    def _parts(self) -> Iterable[Step]:
        return (entry.step for entry in self._entries())

    def _entries(self) -> Iterable[PlacedStep]:
        return (entry for section in self._sections for entry in section.entries)


class Wrapper(Compound):
    """A step that runs other steps, and has the first one's name. `manner` labels it in a chart."""

    _wrappers = 1

    def __init__(
        self,
        manner: str,
        run: Callable[[Context], Awaitable[object]],
        *inner: Step,
        predicate: Predicate | None = None,
        needs_context: bool = False,
    ) -> None:
        self.__name__ = name_of(inner[0])
        self._manner = manner
        self._predicate = predicate
        self._needs_context = needs_context or predicate is not None
        self._run = run
        self._inner = inner
        for step in inner:
            check_step(step)
            self._adopt(step, nests=False)

    def __call__(self, ctx: Context) -> Awaitable[object]:
        return self._run(ctx)

    def _parts(self) -> Iterable[Step]:
        return self._inner


def innermost(step: object) -> object:
    """Unwrap a step from the wrappers that pass their argument on without reading it."""
    while isinstance(step, Wrapper) and not step._needs_context:
        step = step._inner[0]
    return step


def make_entry(step: Step, store_as: str | None, number: int, name: str | None) -> PlacedStep:
    check_step(step)
    check_name("name", name)
    if store_as is not None:
        check_variable("store_as", store_as)
    return PlacedStep(step, store_as, number, name)


def check_variable(role: str, name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"{role} must be a str, the name of a variable, not {name!r}")


def check_step(step: object) -> None:
    if type(step) is not FunctionType and _is_a_command(step):
        raise TypeError(
            f"{name_of(step)} is a command, which is used once, and a step may run many times: "
            "use `lambda ctx: processor.run(...)`, and make the command there. "
            "A chain needs no command to be a step"
        )
    check_takes_one("a step", step, "ctx")
    if type(step) is FunctionType and step.__code__.co_flags & _GENERATOR:
        raise TypeError(
            f"{name_of(step)} is a generator function, so as a step it would do nothing: "
            "remove its yield, or pass it to ForEach"
        )


def _is_a_command(step: object) -> bool:
    return issubclass(step if isinstance(step, type) else type(step), Command)


def check_takes_one(role: str, fn: object, argument: str) -> None:
    if isinstance(fn, Compound):
        return
    check_callable(role, fn)
    if not accepts(fn, 1):
        cure = (
            f"If it takes ({argument}, chain), wrap it in manual(...)"
            if accepts(fn, 2)
            else f"Define it as {name_of(fn)}({argument}), or use functools.partial"
        )
        raise TypeError(f"{role} is called with one argument, and {name_of(fn)} cannot be. {cure}")
