"""Naming and checking the functions that users hand us."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import CoroutineType, FunctionType
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
NO_TIMEOUT = "unknown option 'timeout': here a time limit is called a watchdog, so give watchdog="


def without_partials(fn: Any) -> Any:
    while isinstance(fn, partial):
        fn = fn.func
    return fn


def name_of(fn: object) -> str:
    fn = without_partials(fn)
    return str(getattr(fn, "__name__", type(fn).__name__))


def is_async(fn: object) -> bool:
    """Whether `fn` is declared async, looking through partials and `__call__`."""
    fn = without_partials(fn)
    if type(fn) is FunctionType:  # The usual case, at a tenth of the cost.
        return bool(fn.__code__.co_flags & inspect.CO_COROUTINE)
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def is_awaitable(value: object) -> bool:
    # `inspect.isawaitable` is slow to say no, so the cheap tests go first.
    return type(value) is CoroutineType or (
        hasattr(value, "__await__") and inspect.isawaitable(value)
    )


def check_callable(role: str, fn: object) -> None:
    if type(fn) is CoroutineType:
        fn.close()  # Otherwise a "never awaited" warning would hide the real message.
        raise TypeError(
            f"{role} must be a function, not a coroutine object: "
            f"pass `{fn.__name__}` itself, not `{fn.__name__}(...)`"
        )
    if not callable(fn):
        raise TypeError(f"{role} must be a function, not {fn!r}")


def check_plain(role: str, fn: object) -> None:
    if type(fn) is FunctionType and not fn.__code__.co_flags & inspect.CO_COROUTINE:
        return  # The usual case, which each request's `accept` goes through.
    check_callable(role, fn)
    if is_async(fn):
        raise TypeError(
            f"{role} must be a plain function, and {name_of(fn)} is async: "
            "nothing would await it. Define it with `def`"
        )


def accepts(fn: Any, count: int) -> bool:
    """Whether `fn` can be called with this many arguments."""
    code = fn.__code__ if type(fn) is FunctionType else None
    if code is not None and code.co_argcount == count and not code.co_kwonlyargcount:
        return True  # The usual case. `inspect.signature` takes ten times as long.
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # A builtin with no signature.
        pass
    return True


def refuses_timeout(opener: F) -> F:
    """Other libraries say `timeout=`, and Python's own error would not name our word for it."""

    @wraps(opener)
    def checked(*args: Any, **keywords: Any) -> Any:
        if "timeout" in keywords:
            raise TypeError(NO_TIMEOUT)
        return opener(*args, **keywords)

    return cast(F, checked)
