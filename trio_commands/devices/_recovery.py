"""A device's recovery: connect, resync, then `on_connect`."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import CommandCancelled, CommandProcessor, RecoveryError
from trio_commands._common.callables import call_user
from trio_commands.devices._connection import CUT, Connection
from trio_commands.devices._intake import logger
from trio_commands.devices._link import MAX_BACKOFF, Link
from trio_commands.devices._resync import OutOfStep, Resync


class Recovery:
    def __init__(
        self, link: Link, resync: Resync, on_connect: Callable[[], object] | None, timeout: float
    ) -> None:
        self.resync = resync
        self._link = link
        self._on_connect = on_connect
        self._timeout = timeout
        self._greeted: Connection | None = None
        self._is_greeting = False
        self._awaited = ""
        self._scope = trio.CancelScope()

    async def recover(self) -> None:
        """The processor's `recover`."""
        self._scope = trio.CancelScope()
        with self._scope:
            await self._in_time(self._make_ready)

    def abandon(self) -> None:
        """Stop a recovery that no command will ever follow."""
        self._scope.cancel()

    async def recover_within_command(self) -> None:
        """For a request that the processor starts with no recovery: one in `on_connect`, say."""
        await self._in_time(self._get_in_step if self._is_greeting else self._make_ready)

    async def greet(self, processor: CommandProcessor) -> None:
        """Have `on_connect` run now, through a command that does nothing but follow a recovery."""
        if self._needs_greeting:
            processor.require_recovery()
            await processor.run(
                _nothing, name="connect", priority=-sys.maxsize, delay_before_next=0
            )

    @enable_ki_protection
    async def greet_when_idle(self, processor: CommandProcessor) -> None:
        """Events may depend on `on_connect`, so it must not wait for the next request."""
        while True:
            while not self._needs_greeting:
                await self._link.reconnected.wait()
            await processor.wait_idle()
            try:
                await self.greet(processor)
            except trio.ClosedResourceError:
                return
            except CommandCancelled:
                continue
            except RecoveryError as error:
                logger.warning("on_connect is still due", exc_info=error.__cause__)
                await trio.sleep(MAX_BACKOFF)

    @property
    def _needs_greeting(self) -> bool:
        connection = self._link.connection
        return (
            self._on_connect is not None
            and not connection.trouble
            and connection is not self._greeted
        )

    async def _in_time(self, work: Callable[[], Awaitable[None]]) -> None:
        """Timed here and not by the processor, so that the error can say what was missing."""
        with trio.move_on_after(self._timeout):
            return await work()
        raise OutOfStep(f"after recover_timeout={self._timeout:g} s, {self._awaited}")

    async def _make_ready(self) -> None:
        await self._get_in_step()
        while self._on_connect is not None and self._needs_greeting:
            connection = self._link.connection
            await self._call_on_connect(self._on_connect)
            self._greeted = connection
            await self._get_in_step()

    async def _get_in_step(self) -> None:
        link = self._link
        while True:
            self._awaited = "a write has not ended"
            await link.connection.flush()  # It may yet be cut, and a resync must not cut it.
            if link.connection.is_cut:
                raise OutOfStep(CUT)
            if link.connection.trouble is not None:
                self._awaited = link.outage
                await link.news.wait()
            elif link.ledger.has_debt:
                self._awaited = self.resync._explain()
                await self.resync._work_on_debt(link)
            else:
                self._awaited = "on_connect has not ended: raise recover_timeout"
                return

    async def _call_on_connect(self, on_connect: Callable[[], object]) -> None:
        self._is_greeting = True
        try:
            await call_user(on_connect)
        finally:
            self._is_greeting = False


async def _nothing() -> None:
    pass
