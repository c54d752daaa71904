"""Calling a function on a grid of times, and sharing its results."""

from __future__ import annotations

import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from math import ceil, inf
from typing import Generic, TypeVar, TypeVarTuple

import outcome
import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.callables import check_callable, name_of
from trio_commands._common.calling import call_user
from trio_commands._common.errors import log_briefly, reraise
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.quantities import check_duration, check_name
from trio_commands._common.signals import guard
from trio_commands._common.trio_thread import current_trio_thread
from trio_commands._common.workarounds.blocks import protected_block
from trio_commands._common.workarounds.interruptions import raise_if_interrupted
from trio_commands._common.workarounds.wakeup import Broadcast, Wakeup
from trio_commands._processor.rules.gate import running_recovery
from trio_commands._processor.running.command import current_command

logger = logging.getLogger("trio_commands.polling")
T = TypeVar("T")
Args = TypeVarTuple("Args")


class Reading(Generic[T]):
    """The result of one call of a poll. Get one from `Poll.latest`, or by iterating the poll.

    Attributes:
        time: When the call began, on Trio's clock. Use it for ages and intervals.
        timestamp: The same moment as `time.time()` gives it. Use it for a log or a plot.
    """

    __slots__ = ("_error", "_traceback", "_value", "time", "timestamp")

    def __init__(
        self, time: float, timestamp: float, value: T, error: Exception | None = None
    ) -> None:
        self.time, self.timestamp = time, timestamp
        self._value, self._error = value, error
        self._traceback = None if error is None else error.__traceback__

    def __repr__(self) -> str:
        return (
            f"<Reading at {self.time:g}: {self._value if self._error is None else self._error!r}>"
        )

    @property
    def outcome(self) -> outcome.Outcome[T]:
        """What `unwrap` would do, as an `outcome.Value` or an `outcome.Error`."""
        return outcome.Value(self._value) if self._error is None else outcome.Error(self._error)

    def unwrap(self) -> T:
        """Return the call's value, as often as you like.

        Raises:
            Exception: Whatever the call raised.
        """
        if self._error is not None:
            reraise(self._error.with_traceback(self._traceback))
        return self._value


class Poll(Generic[T]):
    """A function that is being called at a fixed rate. Get one from `open_poll`.

    `async for reading in poll` yields each new `Reading`, until the block ends. A slow consumer
    gets the newest reading, and misses those between.

    Attributes:
        latest: The last `Reading`, or None. A failure replaces the last good reading, so that an
            old value is never taken for a new one.
    """

    def __init__(
        self, fn: Callable[..., Awaitable[T]], args: tuple[object, ...], every: float, name: str
    ) -> None:
        self.latest: Reading[T] | None = None
        self._fn, self._args, self._every, self._name = fn, args, every, name
        self._trio_thread = current_trio_thread()
        self._began_at = -inf  # When the last call began. It may still be running.
        self._begun = self._ended = 0  # Counts of calls.
        # A cancellation stops the polling at once, but the block's cleanup may still `read`.
        self._is_polling = True
        self._is_wanted = self._is_closed = False
        self._poller = Wakeup()
        self._changed = Broadcast()

    def __repr__(self) -> str:
        doing = "closed" if self._is_closed else f"every {self._every:g} s"
        return f"<Poll {self._name!r}: {doing}, latest {self.latest}>"

    def __aiter__(self) -> AsyncIterator[Reading[T]]:
        return _Readings(self)

    async def read(self, *, max_age: float | None = None) -> T:
        """Return the value of a recent enough call: the latest, the running one, or a new one.

        Tasks that read at the same time share one call. Cancelling a reader does not cancel it.

        Inside a command or a recovery, the poll's call may be queued behind the reader, so waiting
        would deadlock. There, and in the cleanup of a cancelled block, a read that finds no recent
        value calls the function in the reader's task. That call may overlap the poll's own, and
        does not become a `Reading`.

        Args:
            max_age: How long before now the call may have begun. By default, `every`.

        Raises:
            trio.ClosedResourceError: The poll's block has ended.
            Exception: Whatever that call raised.
        """
        self._trio_thread.require("poll.read", "poll.latest")
        age = self._every if max_age is None else check_duration("max_age", max_age)
        oldest = trio.current_time() - age
        # `max_age=0` needs a new call, even if a virtual clock has not moved since the last call.
        first = 0 if age else self._begun + 1
        await trio.lowlevel.checkpoint()
        while not self._is_closed:
            if self.latest is not None and self.latest.time >= oldest and self._ended >= first:
                return self.latest.unwrap()
            if current_command() is not None or _is_in_recovery() or not self._is_polling:
                return await call_user(self._fn, *self._args)  # type: ignore[no-any-return]
            if self._began_at < oldest or self._begun < first:
                self._is_wanted = True
                self._poller.wake()
            await self._changed.wait()
        raise trio.ClosedResourceError("this poll has ended: read it inside its block")

    @enable_ki_protection
    async def _run(self) -> None:
        try:
            await self._keep_to_the_grid()
        finally:
            self._is_polling = False
            self._changed.wake()

    async def _keep_to_the_grid(self) -> None:
        start, ticks = trio.current_time(), 0
        while True:
            await self._call()
            # Skip the ticks that passed during the call. If the call took no time, also skip the
            # tick at which it began, or that tick would get a second call.
            ticks = max(ticks, ceil((trio.current_time() - start) / self._every), 1)
            ticks += start + ticks * self._every <= self._began_at
            with trio.move_on_at(start + ticks * self._every):
                await (trio.lowlevel.checkpoint() if self._is_wanted else self._poller.wait())

    async def _call(self) -> None:
        self._began_at, self._is_wanted = trio.current_time(), False
        self._begun += 1
        began = self._began_at, time.time()
        try:
            self.latest = Reading(*began, await call_user(self._fn, *self._args))
        except Exception as error:
            raise_if_interrupted(error)
            is_first = self.latest is None or self.latest._error is None
            if is_first and not guard.has_stopped(error):
                log_briefly(
                    logger, logging.WARNING, f"poll {self._name!r} has begun to fail", error
                )
            self.latest = Reading(*began, None, error)  # type: ignore[arg-type]
        self._ended += 1
        self._changed.wake()


class _Readings(AsyncIterator[Reading[T]]):
    def __init__(self, poll: Poll[T]) -> None:
        self._poll, self._seen = poll, poll.latest

    async def __anext__(self) -> Reading[T]:
        poll = self._poll
        cure = "`readings = aiter(poll)`, and then `await thread.acall(anext, readings)`"
        poll._trio_thread.require("`async for` over a poll", cure)
        await trio.lowlevel.checkpoint()
        while poll.latest is None or poll.latest is self._seen:
            if not poll._is_polling:
                raise StopAsyncIteration
            await poll._changed.wait()
        self._seen = poll.latest
        return poll.latest


def _is_in_recovery() -> bool:
    return running_recovery.get() is not None


def open_poll(
    fn: Callable[[*Args], Awaitable[T]], /, *args: *Args, every: float, name: str | None = None
) -> AbstractAsyncContextManager[Poll[T], None]:
    """Call a function at once and then at a fixed rate, for the length of an `async with`.

    Calls never overlap, drift or pile up: a tick that passes during a call is skipped. A failure
    is a reading like any other, and polling goes on. Only the first failure of a series is logged.
    Leaving the block cancels the running call::

        async with open_poll(read_temperature, bath, every=0.5) as temperature:
            celsius = await temperature.read()

    Args:
        fn: An async function. To go on during a halt or a reservation, its commands need
            `read_only=True`.
        args: For the function.
        every: Seconds between ticks. With `math.inf`, later calls are made only for `Poll.read`.
        name: What the log and `repr` call the poll. By default, the function's name.

    Raises:
        TypeError: `fn` is not callable, or `name` is not a string.
        ValueError: `every` is not above 0.
    """
    check_callable("fn", fn)
    check_name("name", name)
    if not check_duration("every", every):
        raise ValueError("every must be above 0 seconds")
    return _open(fn, args, every, name or name_of(fn))


@protected_block
async def _open(
    fn: Callable[..., Awaitable[T]], args: tuple[object, ...], every: float, name: str
) -> AsyncIterator[Poll[T]]:
    await trio.lowlevel.checkpoint()
    poll = Poll(fn, args, every, name)
    async with BareNursery() as nursery:
        nursery.start_soon(poll._run, name=f"poll {name}")
        try:
            yield poll
        finally:
            poll._is_closed = True
        nursery.cancel_scope.cancel()
