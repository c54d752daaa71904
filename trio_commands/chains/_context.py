"""The variables of a chain: scopes that read outwards and write in place."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
# The value of a `store_as` variable whose step did not succeed. It counts as missing, and also
# hides that name in the outer scopes. Otherwise an older measurement would pass for the new one.
NO_RESULT = object()
_pairs_met: ContextVar[dict[object, object] | None] = ContextVar("pairs_met", default=None)


class Context(MutableMapping[str, Any]):
    """The variables of a chain: a mutable mapping that every step is given.

    A context is one scope. A read looks in this scope and then in the outer ones. A write stays
    in this scope, and shadows the outer value::

        def convert(ctx):
            ctx["kelvin"] = ctx.require("celsius", float) + 273.15

    If a step is skipped, fails or is cancelled, its `store_as` variable becomes missing, even if
    an earlier pass or an outer scope gave it a value. A step that is never reached leaves its
    variable as it was.

    Args:
        mapping: The first variables, which are copied.

    Attributes:
        parent: The scope around this one, or None.

    Raises:
        TypeError: `mapping` is not a mapping.
    """

    __slots__ = ("_interrupt", "_stored", "_values", "parent")

    def __init__(self, mapping: Mapping[str, Any] | None = None) -> None:
        if mapping is not None and not isinstance(mapping, Mapping):
            raise TypeError(f"a context must be a mapping, such as a dict, not {mapping!r}")
        self._values: dict[str, Any] = {} if mapping is None else dict(mapping)
        self._stored: set[str] = set()  # The names that `store_as` has written in this scope.
        self._interrupt: Callable[[], None] | None = None
        self.parent: Context | None = None

    def __getitem__(self, key: str) -> Any:
        scope: Context | None = self
        while scope is not None:
            if key in scope._values:
                if (value := scope._values[key]) is NO_RESULT:
                    raise KeyError(
                        f"{key!r} has no value, because the step that stores it did not succeed: "
                        "use ctx.get() if that is expected"
                    )
                return value
            scope = scope.parent
        raise KeyError(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._values[key] = value

    def __delitem__(self, key: str) -> None:
        if key not in self:
            raise KeyError(key)
        if key not in self._values:
            raise KeyError(f"{key!r} belongs to an outer scope: it can be shadowed, not deleted")
        del self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._visible())

    def __len__(self) -> int:
        return len(self._visible())

    # A child scope that is stored in its parent sees itself, so `==` and `repr` meet cycles.

    def __eq__(self, other: object) -> bool:
        met, pair = _pairs_met.get() or {}, (id(self), id(other))
        if pair in met:
            return True
        met[pair] = self, other  # Kept alive, so that their ids are not used again.
        token = _pairs_met.set(met)
        try:
            if (is_equal := super().__eq__(other)) is not True:
                while met.popitem()[0] != pair:  # Forget results that assumed this pair equal.
                    pass
            return is_equal
        finally:
            _pairs_met.reset(token)

    @reprlib.recursive_repr("Context(...)")
    def __repr__(self) -> str:
        return f"Context({self._visible()!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a flat snapshot of the variables, without the parents or the run."""
        return Context, (), None, None, iter(self._visible().items())

    def clear(self) -> None:
        """Empty this scope. Outer ones are not touched."""
        self._values.clear()

    def set(self, key: str, value: Any) -> None:
        """Do `ctx[key] = value`, where a statement is not allowed, as in a lambda.

        Args:
            key: The variable's name.
            value: Its value in this scope.
        """
        self._values[key] = value

    def require(self, key: str, type: type[T]) -> T:
        """Return `ctx[key]`, with its type checked at run time and known to type checkers.

        Args:
            key: The variable's name.
            type: The class that its value must be an instance of.

        Raises:
            KeyError: There is no such variable.
            TypeError: Its value is of another type.
        """
        if key not in self:
            raise KeyError(
                f"{key!r} is not in the context: pass it to run(), "
                "or use store_as on a step that succeeds before this one"
            )
        if not isinstance(value := self[key], type):
            raise TypeError(f"context[{key!r}] must be {type!r}, not {value.__class__!r}")
        return value

    def interrupt(self) -> None:
        """Stop the run that this scope belongs to, as `ChainRun.interrupt` does. From any thread.

        Raises:
            RuntimeError: It belongs to no run.
        """
        if self._interrupt is None:
            raise RuntimeError("this context belongs to no run: use the one that a step is given")
        self._interrupt()

    def _child(self) -> Context:
        child = Context()
        child.parent, child._interrupt = self, self._interrupt
        return child

    def _store(self, key: str | None, result: object) -> None:
        """Keep a step's result, or `NO_RESULT`, if the step has a `store_as`."""
        if key is not None:
            self._values[key] = result
            self._stored.add(key)

    def _merge(self, child: Context) -> None:
        self._values.update(child._values)
        self._stored.update(child._stored)

    def _discard(self, child: Context) -> None:
        """The results in a branch's scope are lost, and older ones must not stand in for them."""
        for key in child._stored:
            self._store(key, NO_RESULT)

    def _snapshot(self) -> Context:
        snapshot = Context(self._visible())
        snapshot._interrupt = self._interrupt
        return snapshot

    def _visible(self) -> dict[str, Any]:
        scopes = [self]
        while (parent := scopes[-1].parent) is not None:
            scopes.append(parent)
        visible: dict[str, Any] = {}
        for scope in reversed(scopes):
            visible.update(scope._values)
        return {key: value for key, value in visible.items() if value is not NO_RESULT}


def scope_inside(given: Mapping[str, Any] | None) -> Context:
    """The scope of a new run, whose writes leave the first variables as they were."""
    return (given if isinstance(given, Context) else Context(given))._child()


current_scope: ContextVar[Context] = ContextVar("current_scope")


def current_context() -> Context:
    """Return the scope of the running step. Its helpers, child tasks and threads see it too.

    Raises:
        RuntimeError: The caller is not inside a step.
    """
    try:
        return current_scope.get()
    except LookupError:
        raise RuntimeError("current_context() works only inside a step of a chain") from None
