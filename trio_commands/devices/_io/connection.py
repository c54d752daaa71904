"""Reading and writing on one connection.

All that has arrived is read before each write. Otherwise old bytes would seem to have come after
the request, and could pass for its reply.

A write is tried at once, in its caller's task. Whatever has to wait is left to the writer task,
which no caller's cancellation and no Ctrl-C can reach. So no write is ever cut by its caller.

A write that has to wait gets the device's watchdog, or what is left of its command's if that is
longer. If no byte of it went out by then, it is not cut, and no reply is owed. On TLS, and on
Windows' serial ports, we cannot tell how much went out, so such a write counts as cut. A gateway
that fails may also pass on half of a write, and nothing on our side shows that.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import describe
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.workarounds.interruptions import raise_if_interrupted
from trio_commands._processor.supervision import Handle
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.ending import SWITCHING_OFF
from trio_commands.devices._io.transports import Transport
from trio_commands.devices._protocol.diagnosis import sighting
from trio_commands.devices._protocol.entries import Entry
from trio_commands.devices._protocol.errors import Broken
from trio_commands.devices._protocol.vocabulary import Sent
from trio_commands.devices._recording import Happening

MOST_CATCH_UP = 8 * 2**20  # More bytes than a kernel holds back. Past this, it is a flood.
LEAST_LOOKS = 4  # Even in a hurry. Seeing that one stray frame was all takes a few.
Work = Callable[[], Awaitable[None]]


class Connection:
    def __init__(self, driver: Driver, transport: Transport) -> None:
        self.transport = transport
        self.is_live = True
        self.drained_at = -inf  # When the last byte will have left a serial port.
        self.write_deadline = -inf
        self._driver = driver
        self._core = core = driver.core
        self._outbox = core.outbox
        self._reader = core.reader
        self._now = driver.now
        self._scope = trio.CancelScope()
        self._minds_old_bytes = core.settings.minds_old_bytes
        self._hurry_at = inf  # When an urgent write stops waiting for a flood to be read.
        self._taken: list[int] = []  # How much of this write `send_nowait` took, once it has.
        self._unsent: bytes | None = None
        self._has_sent_part = False
        # Whether `send_rest` has begun for this write. Until then, `transport.sent` describes an
        # earlier one.
        self._has_begun_rest = False
        self._ending = Happening.CLOSED
        driver.record(Happening.CONNECTED, None)

    async def serve(self, outlast_exit: Callable[[Work], Awaitable[None]]) -> None:
        """Read and write until `stop`. `outlast_exit` restarts a task after `SystemExit`."""
        with self._scope:
            async with BareNursery() as nursery:
                nursery.start_soon(outlast_exit, self._read_all, name="device reader")
                await outlast_exit(self._write_all)
        self._driver.record(self._ending, None)

    def stop(self) -> None:
        self.is_live = False
        self._scope.cancel()

    def _lose(self, error: Exception | None) -> None:
        raise_if_interrupted(error)
        if not self.is_live:
            return
        self._ending = Happening.LOST
        why = "the connection was closed by the device"
        if error is not None and not isinstance(error, trio.EndOfChannel):
            why = f"the connection was lost: {describe(error)}"
        if not self._core.link.has_answered and (seen := sighting(self._core, 0)):
            why += f". Before that, {seen}"
        lost = Broken(why)
        lost.__cause__ = error
        self._core.lost(self._now(), lost, self.sent_so_far())
        self._driver.act()

    # Reading

    @enable_ki_protection
    async def _read_all(self) -> None:
        reader, events = self._reader, self._driver.events
        while self.is_live:
            try:
                await self.transport.wait_readable()
            except Exception as error:  # Streams differ: a serial port raises a bare OSError.
                return self._lose(error)
            while self._read_once() and (reader.backlog is not None or events.is_crowded):
                await self._let_others_run()

    def _read_once(self) -> bool:
        """Sort some of the backlog, or else read without waiting. False if nothing had come."""
        if not self.is_live:
            return False
        if self._reader.backlog is not None:
            self._core.work_off(self._now())
            self._driver.act()
            return True
        try:
            data = self.transport.receive_nowait()
        except BlockingIOError:
            return False
        except Exception as error:
            self._lose(error)
            return True
        if not (data or self.transport.has_messages):
            self._lose(None)
            return True
        self._core.received(data, self._now(), is_watched=self._driver.logbook.is_watched())
        self._driver.act()
        # Last, so that a `SystemExit` while recording cannot lose the bytes.
        self._driver.record(Happening.RECEIVED, data)
        return True

    async def _let_others_run(self) -> None:
        await trio.lowlevel.checkpoint()
        await self._driver.events.let_reader_catch_up()

    async def catch_up(self, is_in_a_hurry: Callable[[], bool]) -> bool:
        """Read all that has arrived. False if we stopped early, for a flood or `is_in_a_hurry`."""
        cutter, looks = self._reader.cutter, 0
        limit = cutter.end + MOST_CATCH_UP
        while self.is_live:
            looks += 1
            if self._read_once():
                await self._let_others_run()
            elif await self.transport.is_quiet():
                break
            if cutter.end > limit or (looks > LEAST_LOOKS and is_in_a_hurry()):
                return False
        return True

    # Writing

    def submit(self, entry: Entry) -> None:
        """Queue a write. If nothing is ahead of it and nothing is unread, start it in this task."""
        self._core.submit(entry, now := self._now())
        if entry.request.is_urgent:
            self._hurry_at = min(self._hurry_at, now + self._core.settings.gap)
        may_go = len(self._outbox.waiting) == 1 and self.transport.is_exact
        # If no reply is to show that the write arrived, we must first look for a hang-up.
        must_look = (
            self._minds_old_bytes or entry.request.is_urgent or not entry.request.expects_reply
        )
        if may_go and not (must_look and self._read_once()):
            self._start_write(has_read_all=True)
        else:
            self._driver.writer.wake()

    async def _write_all(self) -> None:
        outbox, reader = self._outbox, self._reader
        while self.is_live:
            if (entry := outbox.writing) is not None:
                if self._unsent is None:  # A `SystemExit` has interrupted `_start_write`.
                    self._note_taken(entry, self._now())
                else:
                    await self._finish_write(entry, self._unsent)
                self._driver.act()
                continue
            if outbox.waiting or reader.backlog is not None:
                has_read_all = await self.catch_up(lambda: self._now() >= self._hurry_at)
                self._withdraw_cancelled()
                # A caller may have begun a write while we read, and could not wake this task then.
                if self._start_write(has_read_all) or outbox.writing or reader.backlog is not None:
                    continue
            await self._driver.writer.wait()

    def _withdraw_cancelled(self) -> None:
        """A task that was cancelled may not have run yet, and its write must not go out."""
        while self._outbox.waiting and _is_cancelled(first := self._outbox.waiting[0]):
            self._core.release(first, self._now())
        self._driver.act()

    def _start_write(self, has_read_all: bool) -> bool:
        driver, transport, now = self._driver, self.transport, self._now()
        if not self.is_live:
            return False
        if not self._outbox.writing:
            self._taken.clear()
        if (entry := self._core.next_write(now, has_read_all=has_read_all)) is None:
            driver.act()
            return False
        self._hurry_at, self._has_sent_part, self._has_begun_rest = inf, False, False
        driver.record(Happening.SENT, data := entry.request.data)
        try:
            # `map` stores the count before a signal handler can run, whose `sys.exit` most often
            # lands just after a system call. The writer task then ends this write from the count.
            self._taken.extend(map(transport.send_nowait, (data,)))
        except BlockingIOError:
            self._unsent = data
        except Exception as error:
            self._lose(error)
        else:
            self._note_taken(entry, now)
        if driver.logbook.is_watched():
            driver.logbook.sent(entry, now)
        driver.act()
        return True

    def _note_taken(self, entry: Entry, now: float) -> None:
        data = entry.request.data
        if self._taken and self._taken[0] == len(data):
            self._note_written(len(data), now)
        else:
            self._unsent, self._has_sent_part = data[sum(self._taken) :], any(self._taken)

    async def _finish_write(self, entry: Entry, rest: bytes) -> None:
        """Write the part that the transport did not take at once.

        The deadline is set only once the transport has to wait, so even a late write is tried.
        """
        command = entry.reply.command
        own_deadline = command.deadline if isinstance(command, Handle) else -inf
        if self.transport.seconds_per_byte and self._driver.ending.stage >= SWITCHING_OFF:
            # A serial device may have sent XOFF, so `on_close` waits as long as closing may take.
            own_deadline = self._driver.ending.deadline
        self.write_deadline = deadline = max(
            self._now() + self._core.settings.watchdog, own_deadline
        )
        self._has_begun_rest = True
        with trio.CancelScope() as scope:
            try:
                await self.transport.send_rest(rest, lambda: setattr(scope, "deadline", deadline))
            except Exception as error:
                self._lose(error)
        if not self.is_live:
            return
        self._unsent = None
        if scope.cancelled_caught:
            why = Broken("the device took no byte of the write in time")
            self._core.write_failed(self._now(), why, self.sent_so_far())
        else:
            self._note_written(len(entry.request.data), self._now())

    def sent_so_far(self) -> Sent:
        of_rest = self.transport.sent if self._has_begun_rest else Sent.NOTHING
        sent = Sent.PART if self._has_sent_part else of_rest
        return Sent.ALL_OR_NOTHING if self.transport.has_messages and sent is Sent.PART else sent

    def _note_written(self, size: int, now: float) -> None:
        if seconds_per_byte := self.transport.seconds_per_byte:
            self.drained_at = max(self.drained_at, now) + size * seconds_per_byte
        self._core.wrote(now, now if now > self.drained_at else self.drained_at)


def _is_cancelled(entry: Entry) -> bool:
    return entry.reply.waiter is not None and not entry.reply.waiter.is_awaited
