"""Keeping a device connected, one connection after another, and ending the last one well."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import cycle
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import describe
from trio_commands._common.interruptions import raise_if_interrupted
from trio_commands._common.nurseries import BareNursery
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.transports import Connect, Transport, open_transport
from trio_commands.devices._protocol.vocabulary import Link

FIRST_BACKOFF = 0.1
MAX_BACKOFF = 2.0
BACKOFF_IN_DEMAND = 0.5  # While a request waits.
CONNECT_TIMEOUT = 60.0  # So that an attempt that hangs is not the last.
SLACK = 3  # An attempt may be hanging once it has taken this many times as long as the fastest.
LONGEST_CLOSING_WAIT = 30.0  # Stands in for a watchdog of `math.inf`.


class _Race:
    """Attempts to connect, side by side. It is over when one succeeds, or the first has failed."""

    def __init__(self) -> None:
        self.winner: Transport | None = None
        self.is_over = trio.Event()


class Connector:
    """Its tasks are shielded, so that they serve until the processor has closed."""

    def __init__(self, driver: Driver, connect: Connect, name: str) -> None:
        self.has_connected = False
        self.demand = 0  # How many wait for a connection.
        self._driver = driver
        self._core = driver.core
        self._settings = driver.core.settings
        self._log = driver.logbook.log
        self._connect = connect
        self._name = name
        self._backoff = FIRST_BACKOFF
        self._tried_at = -inf
        self._skips_backoff = True
        self._fastest = inf  # Seconds, of the attempts that have succeeded.
        self._timer_scope = trio.CancelScope(shield=True)
        self._connecting_scope = trio.CancelScope(shield=True)
        self._pause = trio.CancelScope()
        self._is_serving = False
        self._closing = trio.Event()

    async def connect(self) -> None:
        self._adopt(await self._open())

    async def _open(self) -> Transport:
        began_at = trio.current_time()
        transport = await open_transport(self._connect, self._name)
        self._fastest = min(self._fastest, trio.current_time() - began_at)
        return transport

    def _adopt(self, transport: Transport) -> None:
        self._driver.adopt(transport)
        self.has_connected, self._skips_backoff = True, False

    def start(self, nursery: trio.Nursery) -> None:
        driver = self._driver
        self._is_serving = driver.transport is not None
        driver.pass_on = lambda exit: nursery.start_soon(_raise, exit)
        keep_time = partial(driver.outlast_exit, driver.keep_time)
        nursery.start_soon(self._shielded, self._timer_scope, keep_time, name="device timer")
        nursery.start_soon(
            self._shielded, self._connecting_scope, self._run, name="device connection"
        )
        nursery.start_soon(self._close_when_told, name="device closer")

    def hurry(self) -> None:
        """An urgent request waits: try at once."""
        self._skips_backoff = self._core.link is not Link.LISTENING
        self.reconsider()

    def reconsider(self) -> None:
        """A request waits, so the next attempt may be due sooner."""
        self._pause.cancel()

    def close(self) -> None:
        self._driver.is_closing = True
        self._closing.set()

    @enable_ki_protection
    async def _shielded(self, scope: trio.CancelScope, work: Callable[[], Awaitable[None]]) -> None:
        try:
            with scope:
                await work()
        finally:
            self._shut()  # After a crash too, so that nobody waits for a task that is gone.

    def _shut(self) -> None:
        try:
            self._driver.close()
        finally:
            self._timer_scope.cancel()
            if not self._is_serving:  # Else it says goodbye first.
                self._connecting_scope.cancel()

    # Connecting

    async def _run(self) -> None:
        transport = self._driver.transport
        async with BareNursery() as nursery:  # An attempt that has lost may be slow to unwind.
            while True:
                if transport is not None:
                    await self._serve(transport)
                if self._core.link is Link.CLOSED:
                    return
                await self._wait_for_backoff()
                transport = await self._try_to_connect(nursery)

    async def _serve(self, transport: Transport) -> None:
        self._is_serving, opened_at = True, trio.current_time()
        try:
            await self._driver.serve(transport)
            if self._core.link is Link.CLOSED:
                await self._say_goodbye(transport)
        finally:
            await self._close(transport)
            self._is_serving = False
        self._tried_at = trio.current_time()
        if self._core.has_answered or self._tried_at >= opened_at + MAX_BACKOFF:
            self._backoff = FIRST_BACKOFF
        if (hang_up := self._driver.hang_up) is not None and self._core.link is not Link.CLOSED:
            level = logging.WARNING if hang_up.was_felt else logging.INFO
            self._log(level, "loss", hang_up.why, hang_up.cause if hang_up.was_felt else None)

    async def _wait_for_backoff(self) -> None:
        driver = self._driver
        while True:
            pause = min(self._backoff, BACKOFF_IN_DEMAND) if self.demand else self._backoff
            if self._skips_backoff or (driver.hang_up is not None and driver.hang_up.at_once):
                pause = 0
            due = inf if self._core.link is Link.CUT else self._tried_at + pause
            with trio.move_on_at(due) as self._pause:
                await driver.state_changed.wait()
            if trio.current_time() >= due:
                driver.hang_up, self._skips_backoff = None, False
                self._backoff = min(2 * self._backoff, MAX_BACKOFF) if pause else self._backoff
                return

    async def _try_to_connect(self, nursery: trio.Nursery) -> Transport | None:
        self._tried_at, race = trio.current_time(), _Race()
        nursery.start_soon(self._run_race, race, name="device attempts")
        try:
            await race.is_over.wait()
        finally:
            race.is_over.set()
            if race.winner is not None and self._core.link is Link.CLOSED:
                await self._close(race.winner)
                race.winner = None
        if race.winner is not None:
            self._adopt(race.winner)
        return race.winner

    @enable_ki_protection
    async def _run_race(self, race: _Race) -> None:
        """The first attempt may hang or merely be slow, so it goes on while fresh ones are made."""

        @enable_ki_protection
        async def try_first() -> None:
            await self._attempt(race, CONNECT_TIMEOUT)
            race.is_over.set()

        async with BareNursery() as attempts:
            attempts.start_soon(try_first, name="device attempt")
            attempts.start_soon(self._try_beside, race, name="device attempt")
            await race.is_over.wait()
            attempts.cancel_scope.cancel()

    @enable_ki_protection
    async def _try_beside(self, race: _Race) -> None:
        usual = max(BACKOFF_IN_DEMAND, min(SLACK * self._fastest, self._settings.recover_timeout))
        for allowance in cycle((1, 2, 4)):  # The link may have become slow as well.
            await trio.sleep_until(self._tried_at + usual)
            while not self.demand:
                with trio.CancelScope() as self._pause:
                    await trio.sleep_forever()
            if race.is_over.is_set():
                return
            self._tried_at = trio.current_time()
            await self._attempt(race, allowance * usual)

    async def _attempt(self, race: _Race, seconds: float) -> None:
        trouble = f"connecting took longer than {seconds:.3g} s"
        try:
            with trio.move_on_after(seconds):
                transport = await self._open()
                if race.is_over.is_set():
                    return await self._close(transport)
                race.winner = transport
                return race.is_over.set()
        except Exception as error:
            raise_if_interrupted(error)
            trouble = f"connecting failed with {describe(error)}"
        if not race.is_over.is_set():
            self._core.outage = trouble
            self._log(logging.WARNING, "connect", trouble)

    async def _close(self, transport: Transport) -> None:
        try:
            with trio.CancelScope(shield=True):
                await transport.close()
        except Exception as error:
            raise_if_interrupted(error)
            self._log(logging.ERROR, "close", "closing the connection failed", error)

    # Closing

    @enable_ki_protection
    async def _close_when_told(self) -> None:
        try:
            with trio.CancelScope(shield=True):
                await self._closing.wait()
                await self._flush()
            await self._wait_for_owed_replies()
        finally:
            self._shut()

    @property
    def _patience(self) -> float:
        watchdog = self._settings.watchdog
        return LONGEST_CLOSING_WAIT if watchdog == inf else watchdog

    async def _flush(self) -> None:
        """Half a request can be a valid other request, so a write that has begun must end."""
        core, driver = self._core, self._driver
        await trio.lowlevel.checkpoint()  # The writer may have yet to set its deadline.
        deadline = trio.current_time() + self._patience
        if driver.write_deadline != inf:
            deadline = max(deadline, driver.write_deadline)
        with trio.move_on_at(deadline):
            while driver.transport is not None and (core.writing or core.outbox):
                await driver.changed.wait()

    async def _wait_for_owed_replies(self) -> None:
        """Or whoever opens the port next would take them for answers."""
        core, timeout = self._core, self._settings.recover_timeout
        with trio.move_on_after(LONGEST_CLOSING_WAIT if timeout == inf else timeout):
            while core.ledger.debts and core.link in (Link.LISTENING, Link.OPEN):
                await self._driver.changed.wait()
        if core.ledger.debts:
            text = "closed while a reply was owed, which the next user of this wire may receive"
            self._log(logging.WARNING, "owed", text)

    async def _say_goodbye(self, transport: Transport) -> None:
        with trio.move_on_after(self._patience):
            await trio.sleep_until(self._driver.drained_at)
            try:
                await transport.say_goodbye(is_confirmed=self._core.is_confirmed)
            except Exception as error:  # The peer has gone first.
                self._log(logging.INFO, "goodbye", f"closing met {describe(error)}")


async def _raise(error: BaseException) -> None:
    raise error
