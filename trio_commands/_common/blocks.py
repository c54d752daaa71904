"""`asynccontextmanager`, with Ctrl-C kept out of `contextlib` too."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Generic, ParamSpec, TypeVar

from trio.lowlevel import enable_ki_protection

T = TypeVar("T")
P = ParamSpec("P")


def protected_block(
    fn: Callable[P, AsyncIterator[T]],
) -> Callable[P, AbstractAsyncContextManager[T, Any]]:
    """If Ctrl-C landed in `contextlib`, the generator would never resume to close its nurseries."""
    make = asynccontextmanager(enable_ki_protection(fn))

    @functools.wraps(fn)
    def open_block(*args: P.args, **kwargs: P.kwargs) -> _Protected[T]:
        return _Protected(make(*args, **kwargs))

    return open_block


class _Protected(Generic[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    @enable_ki_protection
    async def __aenter__(self) -> T:
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(self, *ending: Any) -> bool | None:
        return await self._manager.__aexit__(*ending)
