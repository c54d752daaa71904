"""Keeping a device connected, one connection after another, and ending the last one well.

Closing first lets a write that has begun end. Unless the block was cancelled, it then waits for an
owed reply within `recover_timeout`, and warns if the reply stays owed. If no reply has confirmed
the last write on TCP, closing also waits up to one watchdog for the peer to end the connection.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import describe
from trio_commands._common.workarounds.interruptions import raise_if_interrupted
from trio_commands._common.yielding import let_others_catch_up
from trio_commands.devices._io.connection import Connection, Work
from trio_commands.devices._io.dialling import Dialler
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.transports import Transport
from trio_commands.devices._protocol.entries import Mailbox
from trio_commands.devices._protocol.link import CLOSED, DOWN, LISTENING, OPEN
from trio_commands.devices._protocol.vocabulary import HangUp

LONGEST_CLOSING_WAIT = 30.0  # Stands in for a limit of `math.inf`.
UNREAD = "on_close was written, but the device may not have read it, and so may not be safe"
GOODBYE = HangUp("the connection was ended after on_close", at_once=True)


class Connector:
    """Runs the device's own tasks. They are shielded, to serve until the processor has closed."""

    _nursery: trio.Nursery

    def __init__(self, driver: Driver, dialler: Dialler) -> None:
        self.connection: Connection | None = None  # The latest, which may have ended.
        self.resets = 0  # TCP connections that broke while their last write was unconfirmed.
        self._driver = driver
        self._core = driver.core
        self._settings = driver.core.settings
        self._log = driver.logbook.log
        self._dialler = dialler
        self._hang_up: HangUp | None = None
        self._timer_scope = trio.CancelScope(shield=True)
        self._connecting_scope = trio.CancelScope(shield=True)
        self._is_serving = False
        self._has_served = trio.Event()
        self._closing = trio.Event()
        self._closing_wait_left = _finite(driver.core.settings.recover_timeout)
        self._owed_wait = trio.CancelScope()
        self._may_be_busy_until = -inf
        driver.on_hang_up = self._note_hang_up

    async def connect(self) -> None:
        """Make the first connection, and raise if that fails."""
        self._adopt(await self._dialler.dial_first())

    def start(self, nursery: trio.Nursery, on_closed: Callable[[], None]) -> None:
        self._nursery, self._on_closed, shielded = nursery, on_closed, self._shielded
        keep_time = partial(self._outlast_exit, self._keep_time)
        nursery.start_soon(shielded, self._timer_scope, keep_time, name="device timer")
        nursery.start_soon(shielded, self._connecting_scope, self._run, name="device connection")
        nursery.start_soon(self._close_when_told, name="device closer")

    @contextmanager
    def in_demand(self, *, is_urgent: bool = False) -> Iterator[None]:
        """A request waits for the device, so a connection is wanted soon."""
        with self._dialler.in_demand(at_once=is_urgent and self._core.link.phase is not LISTENING):
            yield

    def close(self) -> None:
        self._closing.set()

    @enable_ki_protection
    async def _shielded(self, scope: trio.CancelScope, work: Work) -> None:
        try:
            with scope:
                await work()
        finally:
            self._shut()  # After a crash too, so that nobody waits for a task that is gone.
            if scope is self._connecting_scope:
                self._on_closed()

    @enable_ki_protection
    async def _outlast_exit(self, work: Work) -> None:
        """Run `work`. If a `SystemExit` lands in it, raise that in another task, and go on.

        A signal handler's `sys.exit` can land in any task, and `on_close` still needs this one.
        """
        while True:
            try:
                return await work()
            except SystemExit as exit:
                self._nursery.start_soon(_raise, exit)

    def _shut(self) -> None:
        try:
            if self.connection is not None:
                self.connection.stop()
            self._driver.close()
        finally:
            self._timer_scope.cancel()
            if not self._is_serving:  # An open connection ends the task itself, after its goodbye.
                self._connecting_scope.cancel()

    # The timer

    async def _keep_time(self) -> None:
        driver = self._driver
        while True:
            await driver.alarm.wait()
            await self._read_up_to(now := driver.now())
            self._core.on_timer(now)
            driver.act()
            driver.state_changed.wake()  # Listening may have ended, with `on_connect` now due.

    async def _read_up_to(self, now: float) -> None:
        """A reply that came in time must be read before it is given up."""
        if may_give_up := self._core.ledger.expiry.timers.earliest <= now:
            await let_others_catch_up()
        hurry_at = inf if may_give_up else now + self._settings.gap
        if self.connection is not None:
            await self.connection.catch_up(lambda: self._driver.now() >= hurry_at)

    # One connection after another

    async def _run(self) -> None:
        while True:
            if self.connection is not None:
                await self._serve(self.connection)
            if self._core.link.phase is CLOSED:
                return
            transport = await self._dialler.dial_until_connected()
            if self._core.link.phase is not DOWN:
                return await self._close(transport)
            self._adopt(transport)

    def _adopt(self, transport: Transport) -> None:
        driver, self._is_serving, self._has_served = self._driver, True, trio.Event()
        self.connection = connection = Connection(driver, transport)
        is_tcp, is_port = transport.is_tcp, transport.seconds_per_byte > 0
        self._core.connected(
            driver.now(), connection.sent_so_far, may_be_dead=is_tcp, is_port=is_port
        )
        driver.act()

    def _note_hang_up(self, hang_up: HangUp) -> None:
        assert self.connection is not None
        self._hang_up = hang_up
        self.connection.stop()
        if hang_up.cause is not None:
            self._note_reset(self.connection)
        if hang_up.at_once:
            self._dialler.skip_backoff()

    def _note_reset(self, connection: Connection) -> None:
        """Count a broken TCP connection if its last write may have been lost."""
        self.resets += connection.transport.is_tcp and not self._core.outbox.is_confirmed

    async def _serve(self, connection: Connection) -> None:
        try:
            await connection.serve(self._outlast_exit)
            if self._core.link.phase is CLOSED or self._hang_up is GOODBYE:
                await self._say_goodbye(connection)
        finally:
            await self._close(connection.transport)
            self._is_serving = False
            self._has_served.set()
        self._dialler.note_ended(has_answered=self._core.link.has_answered)
        if (hang_up := self._hang_up) is not None and self._core.link.phase is not CLOSED:
            self._log(
                logging.WARNING if hang_up.failed_a_request else logging.INFO, "loss", hang_up.why
            )

    async def _close(self, transport: Transport) -> None:
        try:
            with trio.CancelScope(shield=True):
                await transport.close()
        except Exception as error:
            raise_if_interrupted(error)
            self._log(logging.ERROR, "close", "closing the connection failed", error)

    # Closing

    @contextmanager
    def closing_wait(self) -> Iterator[None]:
        """All the waits for the device while it closes share one `recover_timeout`."""
        ends_at = trio.current_time() + self._closing_wait_left
        try:
            with trio.move_on_at(ends_at):
                yield
        finally:
            self._closing_wait_left = max(0, ends_at - trio.current_time())

    def make_way_for_on_close(self) -> None:
        self._core.make_way_for_on_close(trio.current_time())
        self._driver.act()

    def wait_for_no_owed_reply(self) -> None:
        """Have closing wait for no owed reply: the block was cancelled, and must end soon."""
        self._owed_wait.cancel()

    async def confirm_last_write(self) -> None:
        """On TCP, only the peer's orderly end shows that a write with no reply has arrived.

        A peer that owes a reply may be too busy to read, so it gets more than the usual watchdog.
        If we had gone, its reply would draw a reset, and it would throw our write away unread.
        """
        await self._flush()
        connection, outbox = self.connection, self._core.outbox
        if connection is None or not connection.transport.is_tcp or outbox.is_confirmed:
            return
        await self._wait_for_owed_replies()
        if connection.is_live and self._core.link.phase is OPEN:
            ending, is_busy = self._driver.ending, self._core.ledger.debts > 0
            self._may_be_busy_until = ending.began_at + _finite(ending.longest_run) * is_busy
            self._dialler.dial_only_on_demand()
            self._core.drop(trio.current_time(), GOODBYE)
            self._driver.act()
            await self._has_served.wait()

    @enable_ki_protection
    async def _close_when_told(self) -> None:
        try:
            try:
                await self._closing.wait()
            except trio.Cancelled:  # `on_close` is shielded, and so cannot see this for itself.
                self.wait_for_no_owed_reply()
            with trio.CancelScope(shield=True):
                await self._closing.wait()
                await self._flush()
                await self._drain()
            await self._wait_for_owed_replies()
            if self._core.ledger.debts:
                text = "closed while a reply was owed, which the next user of this wire may receive"
                self._log(logging.WARNING, "owed", text)
        finally:
            self._shut()

    async def _flush(self) -> None:
        """Half a request can be a valid other request, so a write that has begun must end."""
        await trio.lowlevel.checkpoint()  # The writer may have yet to set its deadline.
        if (connection := self.connection) is None:
            return
        outbox, deadline = self._core.outbox, trio.current_time() + _finite(self._settings.watchdog)
        if connection.write_deadline != inf:
            deadline = max(deadline, connection.write_deadline)
        with trio.move_on_at(deadline):
            while connection.is_live and (outbox.writing or outbox.waiting):
                await self._driver.changed.wait()

    async def _drain(self) -> None:
        """A serial port takes a write at once, but flow control can then hold it for ever."""
        with trio.move_on_at(self._driver.ending.deadline) as scope:
            if self.connection is not None:
                await self.connection.transport.drain()
        if scope.cancelled_caught and self._driver.ending.has_on_close:
            self._log(logging.WARNING, "unread", UNREAD)

    async def _wait_for_owed_replies(self) -> None:
        """Wait for late replies, which whoever opens this wire next could take for their own."""
        core = self._core
        core.forget_backlog(trio.current_time())
        self._driver.act()
        if not self._owed_wait.cancel_called:
            self._owed_wait = trio.CancelScope()
            with self._owed_wait, self.closing_wait():
                while core.ledger.debts and core.link.phase in (LISTENING, OPEN):
                    await self._probe_or_wait()
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _probe_or_wait(self) -> None:
        """Wait for a change, or send a `Marker`'s probe if one is due.

        A mistyped query is never answered, so only a probe can end its debt. But a device with
        `on_close` is not probed, since nothing may be written after `on_close`.
        """
        core, driver = self._core, self._driver
        due = inf if driver.ending.has_on_close else core.probe_due_at
        if trio.current_time() >= (due := max(due, driver.supervision.settled_at)):
            core.probe(trio.current_time(), Mailbox())
            driver.act()
        else:
            with trio.move_on_at(due):
                await driver.changed.wait()

    async def _say_goodbye(self, connection: Connection) -> None:
        """End the connection in a way that lets our last write arrive."""
        usual_deadline = trio.current_time() + _finite(self._settings.watchdog)
        with trio.move_on_at(max(usual_deadline, self._may_be_busy_until)):
            await trio.sleep_until(connection.drained_at)
            try:
                await connection.transport.say_goodbye(is_confirmed=self._core.outbox.is_confirmed)
            except Exception as error:  # The peer has gone first.
                self._note_reset(connection)
                self._log(logging.INFO, "goodbye", f"closing met {describe(error)}")


def _finite(seconds: float) -> float:
    return LONGEST_CLOSING_WAIT if seconds == inf else seconds


async def _raise(error: BaseException) -> None:
    raise error
