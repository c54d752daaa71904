"""The fluent way to assemble blocks. Each builder's type says what `end()` returns to."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from trio_commands.chains._choice import Choice
from trio_commands.chains._executor import CommandExecutor
from trio_commands.chains._loops import Loop
from trio_commands.chains._structure import Block, Handler, Predicate, Step, check_variable
from trio_commands.chains._try_catch import TryCatch
from trio_commands.chains._wrappers import wiretap

Outer = TypeVar("Outer", bound="_Builder")

_WHERE_IT_BELONGS = {
    "build": "on the outermost builder: an end() is missing",
    "end": "inside a block: there is one end() too many",
    "when": "directly in a choice(): is an end() missing?",
    "otherwise": "directly in a choice(): is an end() missing?",
    **dict.fromkeys(
        ["do_rollback", "do_catch", "do_finally"], "directly in a do_try(): is an end() missing?"
    ),
    **dict.fromkeys(
        ["exec", "wiretap", "on_failure", "loop", "choice", "do_try"], "after when() or otherwise()"
    ),
}


class _Builder:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._unended: _Builder | None = None
        self._has_ended = False

    def __repr__(self) -> str:
        return f"<the builder of {self._block.__name__!r}, which has yet to build()>"

    if not TYPE_CHECKING:  # A type checker should report these calls, not accept them.

        def __getattr__(self, name: str) -> Any:
            if name not in _WHERE_IT_BELONGS:
                raise AttributeError(f"a chain builder has no method {name!r}")

            def refuse(*args: object, **kwargs: object) -> None:
                where = f"{name}() was called in {self._block.__name__!r}"
                raise ValueError(f"{where}, but belongs {_WHERE_IT_BELONGS[name]}")

            return refuse

    def _current(self) -> Any:
        """Return the block, unless it has ended or a block inside it is still open."""
        if self._unended is not None:
            raise ValueError(f"{self._unended._block.__name__!r} is still open: call its end()")
        if self._has_ended:
            raise ValueError(f"{self._block.__name__!r} has ended: use what its end() returned")
        return self._block


class _Nested(_Builder, Generic[Outer]):
    def __init__(self, block: Block, outer: Outer, store_as: str | None = None) -> None:
        super().__init__(block)
        self._outer, self._store_as = outer, store_as
        outer._current()
        outer._unended = self

    def end(self) -> Outer:
        """Close this block, and return the builder around it.

        Raises:
            ValueError: A block inside it is still open, or it has ended already.
        """
        block = self._current()
        if block is not self._outer._block:
            self._outer._block.add(block, store_as=self._store_as)
        self._has_ended, self._outer._unended = True, None
        return self._outer


class _Steps(_Builder):
    def exec(self, step: Step, *, store_as: str | None = None, name: str | None = None) -> Self:
        """Add a step.

        Args:
            step: A function of the context, plain or async, or a block.
            store_as: The variable that keeps what it returns.
            name: What error notes, `position` and traces call it. By default, its function's name.

        Raises:
            TypeError: It cannot be called with one argument.
        """
        self._current().add(step, store_as=store_as, name=name)
        return self

    def wiretap(self, step: Step) -> Self:
        """Add a step that runs on the side. Short for `exec(wiretap(step))`.

        Args:
            step: It gets a snapshot of the context, and its failure is only logged.

        Raises:
            TypeError: It cannot be called with one argument.
        """
        return self.exec(wiretap(step))

    def on_failure(self, handler: Handler) -> Self:
        """Call a handler when a step of the open section fails, before any catch around it.

        The error goes on afterwards, unless a `manual` handler swallows it with `chain.next()`.

        Args:
            handler: A function of the error, plain or async.

        Raises:
            TypeError: It cannot be called with one argument, or is a step that needs a context.
        """
        self._current().on_failure(handler)
        return self

    def loop(self, loop: Loop, *, store_as: str | None = None) -> BlockBuilder[Self]:
        """Open the body of a loop. Close it with `end()`.

        Args:
            loop: A new loop, such as `ForEach(name, items)`.
            store_as: The variable that keeps the scopes of a `ParallelForEach`'s passes.

        Raises:
            TypeError: It is not a `Loop`.
            ValueError: It is part of a chain already.
        """
        if not isinstance(loop, Loop):
            raise TypeError(f"loop() takes a Loop, such as ForEach(name, items), not {loop!r}")
        if loop._is_part:
            raise ValueError(f"{loop.__name__!r} has a body in a chain already: make a new loop")
        if store_as is not None:
            check_variable("store_as", store_as)
        return BlockBuilder(loop, self, store_as)

    def choice(self) -> ChoiceBuilder[Self]:
        """Open a `Choice`. Go on with `when`, and close it with `end()`."""
        return ChoiceBuilder(Choice(), self)

    def do_try(self, cleanup_timeout: float = 30) -> TryBuilder[Self]:
        """Open a `TryCatch`. One `end()` closes it, with all its sections.

        Args:
            cleanup_timeout: Seconds that its rollback, and then its finally section, may each go
                on after a cancellation.

        Raises:
            ValueError: `cleanup_timeout` is negative.
        """
        return TryBuilder(TryCatch(cleanup_timeout), self)


class ChainBuilder(_Steps):
    """The outermost builder of a chain. Get one from `pipeline_builder` or `queue_builder`.

    Each method returns the builder to go on with. A call in the wrong place, such as one after a
    missing `end()`, raises `ValueError`, and type checkers report it too.
    """

    def build(self) -> CommandExecutor:
        """Return the chain.

        Raises:
            ValueError: A block is still open.
        """
        executor: CommandExecutor = self._current()
        return executor


class BlockBuilder(_Nested[Outer], _Steps):
    """Builds a loop's body or a choice's section. Get one from `loop`, `when` or `otherwise`."""


class ChoiceBuilder(_Nested[Outer]):
    """Builds a `Choice`. Get one from a builder's `choice`.

    Each section has an `end()`, and so has the choice::

        builder.choice().when(is_cold).exec(heat).end().otherwise().exec(cool).end().end()
    """

    def when(self, predicate: Predicate) -> BlockBuilder[Self]:
        """Open a section that runs if its predicate is the first to be true.

        Args:
            predicate: A function of the context, plain or async.

        Raises:
            TypeError: It cannot be called with one argument.
            ValueError: This comes after `otherwise`.
        """
        return BlockBuilder(self._current().when(predicate), self)

    def otherwise(self) -> BlockBuilder[Self]:
        """Open the section that runs if no predicate is true.

        Raises:
            ValueError: The choice has one already.
        """
        return BlockBuilder(self._current().otherwise(), self)


class TryBuilder(_Nested[Outer], _Steps):
    """Builds a `TryCatch`. Get one from a builder's `do_try`.

    One `end()` closes all its sections::

        builder.do_try().exec(push).do_rollback().exec(restore).do_finally().exec(unlock).end()
    """

    def do_rollback(self) -> Self:
        """Open the section that runs if the try section starts and does not finish, for any reason.

        It swallows nothing, and runs before the catches. See `TryCatch.do_rollback`.

        Raises:
            ValueError: This does not come right after the try section.
        """
        self._current().do_rollback()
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
        self._current().do_catch(*types, store_as=store_as)
        return self

    def do_finally(self) -> Self:
        """Open the section that always runs, even after a cancellation, an interrupt or Ctrl-C.

        Raises:
            ValueError: The block has one already.
        """
        self._current().do_finally()
        return self


def pipeline_builder(name: str | None = None) -> ChainBuilder:
    """Start to build a chain that keeps its steps, so that it can run many times.

    The result is the same as that of putting the blocks together by hand::

        wash = (
            pipeline_builder("wash")
            .exec(fill)
            .loop(ForEach("speed", [400, 800]))
                .exec(spin)
            .end()
            .build()
        )

    Args:
        name: What error notes, `position` and traces call the chain.

    Raises:
        TypeError: `name` is not a string.
    """
    return ChainBuilder(CommandExecutor(name=name))


def queue_builder(name: str | None = None) -> ChainBuilder:
    """Like `pipeline_builder`, for a `CommandExecutor` with `consume=True`: each step runs once.

    Args:
        name: What error notes, `position` and traces call the chain.

    Raises:
        TypeError: `name` is not a string.
    """
    return ChainBuilder(CommandExecutor(name=name, consume=True))
