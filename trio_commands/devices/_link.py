"""Keeping a device connected: one connection after another, with backoff."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.callables import is_awaitable
from trio_commands._common.errors import describe
from trio_commands._common.wakeup import Broadcast, Wakeup
from trio_commands.devices._connection import Connection
from trio_commands.devices._framing import Framing, FramingError
from trio_commands.devices._intake import Intake, logger
from trio_commands.devices._ledger import FrameTest

Connect = Callable[[], Awaitable[trio.abc.Stream]]
FIRST_BACKOFF = 0.1
MAX_BACKOFF = 2.0
CONNECT_TIMEOUT = 60.0  # So that an attempt that hangs is not the last.


class Link:
    """`connection` is the latest one, open or not."""

    connection: Connection

    def __init__(
        self, connect: Connect, framing: Framing, is_event: FrameTest | None, watchdog: float
    ) -> None:
        self.framing = framing
        self.watchdog = watchdog
        self.intake = Intake(framing, is_event)
        self.ledger = self.intake.ledger
        self.news = Broadcast()  # Woken when bytes arrive, or the connection changes.
        self.reconnected = Wakeup()
        self.on_trouble: Callable[[], object] = lambda: None
        self.is_closed = False
        self.outage = ""
        self._connect = connect
        self._wants_new_session = False
        self._scope = trio.CancelScope(shield=True)

    async def open(self) -> None:
        opening = self._connect()
        stream = await opening if is_awaitable(opening) else None
        if not isinstance(stream, trio.abc.Stream):
            raise TypeError(
                f"connect must be an async function that returns a trio.abc.Stream, such as "
                f"partial(trio.open_tcp_stream, host, port); it gave {stream or opening!r}"
            )
        self.intake.restart()
        self.connection = Connection(stream, self.intake, self.news.wake, self._note_trouble)

    def start_new_session(self) -> None:
        """Drop the connection on purpose. Nothing from before counts, not even a cut write."""
        self.ledger.clear()
        self.connection.is_cut = False
        if not self.connection.is_closed:
            self._wants_new_session = True
            self.connection.close(trio.BrokenResourceError("the connection was dropped to resync"))
        self.news.wake()

    def forgive(self, *, unfinished_too: bool = True) -> None:
        """Take it that the debts will never be paid."""
        self.ledger.strike_out(None)
        if unfinished_too:
            self.intake.restart()  # Half a lost reply would spoil the next one.
        self.news.wake()

    @enable_ki_protection
    async def run(self) -> None:
        """Shielded from the outside, so that it serves until the processor has closed."""
        backoff = FIRST_BACKOFF
        with self._scope:
            while True:
                opened_at = trio.current_time()
                await self.connection.serve()
                if self.connection.has_spoken or trio.current_time() > opened_at + MAX_BACKOFF:
                    backoff = FIRST_BACKOFF
                while self.connection.is_cut:
                    await self.news.wait()
                backoff = await self._reconnect(backoff)

    async def close(self) -> None:
        self.is_closed = True
        try:
            with trio.CancelScope(shield=True):
                await self.connection.flush()
        finally:
            self.connection.close(trio.BrokenResourceError("the device was closed"))
            self.intake.events.close()
            self._scope.cancel()

    async def _reconnect(self, backoff: float) -> float:
        while self.connection.is_closed:
            await trio.sleep(0 if self._wants_new_session else backoff)
            self._wants_new_session = False
            backoff = min(2 * backoff, MAX_BACKOFF)
            try:
                with trio.fail_after(CONNECT_TIMEOUT):
                    await self.open()
            except Exception as error:
                self.outage = f"connecting again failed with {describe(error)}"
                logger.info("%s", self.outage)
                self.news.wake()
        self.reconnected.wake()
        self.news.wake()
        return backoff

    def _note_half_a_frame(self, connection: Connection) -> None:
        """A gateway may deliver the rest on the next connection, where it would look whole."""
        is_torn = self.intake.is_in_mid_frame or isinstance(connection.trouble, FramingError)
        if connection.is_closed and is_torn:
            self.ledger.owe_unknown(trio.current_time())

    def _note_trouble(self, connection: Connection) -> None:
        assert connection.trouble is not None
        self.outage = str(connection.trouble)
        if not self.is_closed:
            if not self._wants_new_session:
                logger.warning("%s", self.outage, exc_info=connection.trouble.__cause__)
                self._note_half_a_frame(connection)
            self.on_trouble()
