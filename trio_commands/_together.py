"""`open_all`: several context managers, side by side."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager as Manager
from typing import Any, TypeVar, overload

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import is_cancellation, leaves, reraise
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.signals import guard
from trio_commands._common.workarounds.blocks import protected_block

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
ENDED_EARLY = "a manager in open_all ended its own block before the others had opened"


@overload
def open_all(a: Manager[A], /) -> Manager[tuple[A], None]: ...
@overload
def open_all(a: Manager[A], b: Manager[B], /) -> Manager[tuple[A, B], None]: ...
@overload
def open_all(a: Manager[A], b: Manager[B], c: Manager[C], /) -> Manager[tuple[A, B, C], None]: ...
@overload
def open_all(
    a: Manager[A], b: Manager[B], c: Manager[C], d: Manager[D], /
) -> Manager[tuple[A, B, C, D], None]: ...
@overload
def open_all(*managers: Manager[Any]) -> Manager[tuple[Any, ...], None]: ...
def open_all(*managers: Manager[Any]) -> Manager[tuple[Any, ...], None]:
    """Enter several async context managers side by side, and leave them side by side.

    Nested blocks close one after another, so each dead device would delay the heater behind it::

        async with open_all(open_bath(...), open_modbus(...)) as (bath, plc):
            ...

    The managers are left once the body has unwound. Each is told how the body ended, but none can
    suppress an error. If one fails to open, the others are cancelled or closed. If one crashes, the
    body is cancelled. A lone error comes out bare, and several come in a group.

    Each manager has a task of its own. So this is not for `exclusive` or a lock, nor for a device
    that another device's `on_close` needs.

    Args:
        managers: Async context managers, such as `open_device(...)`.

    Raises:
        TypeError: One of them is no async context manager.
    """
    for manager in managers:
        if not isinstance(manager, Manager):
            raise TypeError(
                f"open_all takes async context managers, such as open_device(...), not {manager!r}"
            )
    return _Group(managers).open()


class _Group:
    def __init__(self, managers: tuple[Manager[Any], ...]) -> None:
        self._managers = managers
        self._values: dict[int, object] = {}
        self._scopes = [trio.CancelScope() for _ in managers]
        self._all_are_open = trio.Event()
        self._body = trio.CancelScope()
        self._body_has_ended = trio.Event()
        self._ending: BaseException | None = None  # What the body raised.
        self._errors: list[BaseException] = []  # What the managers raised.

    @protected_block
    async def open(self) -> AsyncIterator[tuple[Any, ...]]:
        has_begun = False
        try:
            async with BareNursery() as nursery:
                try:
                    for place in range(len(self._managers)):
                        nursery.start_soon(self._hold, place, name="open_all")
                    with self._body:
                        await (self._all_are_open.wait() if self._managers else trio.sleep(0))
                        await trio.lowlevel.checkpoint_if_cancelled()
                        has_begun = True
                        yield tuple(self._values[place] for place in range(len(self._managers)))
                except BaseException as error:
                    self._ending = error
                finally:
                    self._tell_managers()
        except BaseException as error:  # A cancellation or Ctrl-C, while the managers were left.
            self._errors.append(error)
        self._raise_errors()
        if not has_begun:
            raise RuntimeError(ENDED_EARLY)

    @enable_ki_protection
    async def _hold(self, place: int) -> None:
        try:
            with self._scopes[place] as scope:
                async with self._managers[place] as self._values[place]:
                    scope.shield = not self._body_has_ended.is_set()  # The body unwinds first.
                    if len(self._values) == len(self._managers):
                        self._all_are_open.set()
                    await self._wait_for_body()
        except BaseException as error:
            self._errors.append(error)
        finally:
            self._body.cancel()

    async def _wait_for_body(self) -> None:
        try:
            await self._body_has_ended.wait()
        finally:
            self._body.cancel()  # If the manager has crashed, it may be slow to close.
        if self._ending is not None and not is_cancellation(self._ending):
            reraise(self._ending)

    def _tell_managers(self) -> None:
        is_cancelled = self._body.cancelled_caught
        is_cancelled |= self._ending is not None and is_cancellation(self._ending)
        for place, scope in enumerate(self._scopes):
            scope.shield = False
            if is_cancelled or place not in self._values:
                scope.cancel()
        self._body_has_ended.set()

    def _raise_errors(self) -> None:
        """Each manager passes the body's error on, but it counts once. So does Ctrl-C."""
        ending, known = self._ending, [] if self._ending is None else list(leaves(self._ending))
        news = [e for e in self._errors if any(leaf not in known for leaf in leaves(e))]
        errors = news if ending is None else [ending, *news]
        failures = [error for error in errors if not is_cancellation(error)]
        is_ctrl_c = all(isinstance(error, KeyboardInterrupt) for error in failures)
        exits = [error for error in failures if isinstance(error, SystemExit)]
        if exits and all(map(guard.has_stopped, failures)):  # After a signal, each device has one.
            reraise(exits[0])
        if len(failures) > 1 and not is_ctrl_c:
            raise BaseExceptionGroup("errors in open_all", failures) from None
        if errors:
            reraise((failures or errors)[0])
