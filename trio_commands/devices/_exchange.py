"""One conversation with a device, while a command holds the line."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import Command, RecoveryError, current_command
from trio_commands._common.callables import check_plain
from trio_commands._common.errors import describe, reraise
from trio_commands.devices._connection import Connection, Write
from trio_commands.devices._framing import check_bytes
from trio_commands.devices._intake import log_stray, log_unwanted, logger
from trio_commands.devices._ledger import FrameTest, Reply
from trio_commands.devices._link import Link
from trio_commands.devices._recovery import Recovery
from trio_commands.devices._resync import Resync, Tagged


class Exchange:
    """What `async with device.exchange()` gives. It stays on the connection of its first write."""

    command: Command[Any]
    _connection: Connection

    def __init__(
        self,
        link: Link,
        recovery: Recovery,
        watchdog: float,
        claim: FrameTest | None = None,
        prompt: bytes | None = None,
    ) -> None:
        self._link = link
        self._recovery = recovery
        self._watchdog = watchdog
        self._claim = claim
        self._prompt = prompt
        self._replies: deque[Reply] = deque()
        self._last_write: Write | None = None
        self._is_closed = self._is_receiving = self._is_guessing = False

    @enable_ki_protection
    async def send(
        self,
        payload: bytes,
        *,
        raw: bool = False,
        accept: FrameTest | None = None,
        is_last: FrameTest | None = None,
    ) -> None:
        """Write a request, framed unless `raw`.

        Only frames that `accept` takes can answer it. `is_last` tells where the reply ends, which
        lets the device get back in step if the exchange is cut short.
        """
        self._check_open()
        check_accept(self._recovery.resync, accept)
        if is_last is not None:
            check_plain("is_last", is_last)
        data = check_bytes("payload", payload) if raw else self._link.framing.encode(payload)
        await trio.lowlevel.checkpoint()
        write = await self._start(data, Reply(self, accept, is_last, self._claim))
        try:
            await self._connection.finish(write)
        finally:
            if self._connection.withdraw(write):
                self._replies.pop()

    @enable_ki_protection
    async def receive(self) -> bytes:
        """The next frame of the replies, in the order of their requests."""
        self._check_open()
        await trio.lowlevel.checkpoint()
        if self._is_receiving:
            raise trio.BusyResourceError("another task is in this exchange's receive() already")
        self._is_receiving = True
        try:
            while True:
                if not self._replies:
                    await self._listen()
                if (frame := await self._next_frame(reply := self._replies[0])) is not None:
                    return frame
                if self._replies and self._replies[0] is reply:
                    self._replies.popleft()
        finally:
            self._is_receiving = False

    def done(self) -> None:
        """Say that nothing more is owed, whatever ends the exchange."""
        self._link.ledger.strike_out(self)
        self._is_guessing = False
        self._discard_replies()

    def _open(self) -> None:
        """Called once its command has the turn."""
        command = current_command()
        assert command is not None
        self.command, self._connection = command, self._link.connection

    async def _start(self, data: bytes, reply: Reply | None) -> Write:
        if self._link.ledger.owed:
            await self._clear_the_line()
        timeout = max(self._link.watchdog, self.command.deadline - trio.current_time())
        self._connection.start(write := Write(data, timeout, reply))
        self._link.intake.prompt = self._prompt
        self._last_write = write
        if reply is not None:
            if self._replies and self._replies[-1].is_last is None:
                self._end_open_reply(self._replies[-1])
            self._replies.append(reply)
        return write

    async def _next_frame(self, reply: Reply) -> bytes | None:
        """None once the reply is over."""
        while reply.error is None:
            if reply.frames:
                return reply.frames.popleft()
            if reply.is_over:
                return None
            self._connection.check()
            await self._link.news.wait()
        error, reply.error = reply.error, None
        reraise(error)

    async def _clear_the_line(self) -> None:
        if any(reply.owner not in (self, None) for reply in self._link.ledger.owed):
            raise RuntimeError(
                "another exchange on this device still expects frames: "
                "use its send() and receive(), or call its done() first"
            )
        if self._link.ledger.has_debt:
            self.command.reset_watchdog(inf)  # A resync has recover_timeout instead.
            try:
                await self._recovery.recover_within_command()
            except Exception as error:
                message = f"nothing was sent, because recovery failed: {describe(error)}"
                raise RecoveryError(message, self.command) from error
            finally:
                self.command.reset_watchdog(self._watchdog)
            if self._last_write is None:
                self._connection = self._link.connection  # The resync may have opened another.

    async def _listen(self) -> None:
        """Expect frames that no request of ours has declared."""
        earlier = self._last_write and self._last_write.reply
        accept = earlier.accept if earlier else None
        check_accept(self._recovery.resync, accept)
        await self._clear_the_line()
        self._replies.append(reply := Reply(self, accept, None, self._claim))
        self._link.intake.prompt = self._prompt
        self._link.intake.expect(reply, trio.current_time())

    def _end_open_reply(self, reply: Reply) -> None:
        """A new request follows one with no `is_last`."""
        if reply.was_read:  # So the user has had it all, and the rest answers nothing.
            self._discard_replies()  # The ledger keeps it until the new write really begins.
        else:  # The ledger can only guess where it ends.
            self._is_guessing = True

    def _discard_replies(self, log: Callable[[bytes], None] = log_stray) -> None:
        while self._replies:
            reply = self._replies.popleft()
            for frame in reply.frames:
                log(frame)
            if reply.error is not None:
                logger.error("a test of a frame raised", exc_info=reply.error)

    def _check_open(self) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError("this exchange has ended: open another")

    def _close(self, *, is_cut_short: bool) -> None:
        self._is_closed = True
        self._link.intake.prompt = None
        if (write := self._last_write) is not None and not write.is_done:
            self._connection.withdraw(write)
        if self._link.ledger.owed:
            if is_cut_short and write is not None:
                self._link.ledger.abandon(self)
            self._link.ledger.strike_out(self)
        if is_cut_short and self._is_guessing:
            self._link.ledger.owe_unknown(trio.current_time())
        self._discard_replies(log_unwanted if is_cut_short else log_stray)


@enable_ki_protection
async def request(
    x: Exchange, data: bytes, accept: FrameTest | None, is_last: FrameTest
) -> list[bytes]:
    """An exchange of one request, as a command. It is woken only for the reply, not the write."""
    x._open()
    frames = []
    try:
        await x._start(data, reply := Reply(x, accept, is_last))
        while (frame := await x._next_frame(reply)) is not None:
            frames.append(frame)
    finally:
        x._close(is_cut_short=True)  # A reply that came whole has left the ledger already.
    return frames


@enable_ki_protection
async def send(x: Exchange, data: bytes) -> None:
    """An exchange of one write with no reply, as a command."""
    x._open()
    try:
        await x._connection.finish(await x._start(data, None))
    finally:
        x._close(is_cut_short=False)


def check_accept(resync: Resync, accept: FrameTest | None) -> None:
    if accept is not None:
        check_plain("accept", accept)
    elif isinstance(resync, Tagged):
        raise TypeError(
            "with resync=Tagged(), a request needs accept=, a test that a frame carries its id. "
            "If it has no reply, use device.send()"
        )
