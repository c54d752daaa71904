"""A conversation of many sends and receives, while one command holds the line."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import Command
from trio_commands._common.callables import check_plain
from trio_commands.devices._connection import Connection, Write
from trio_commands.devices._framing import check_bytes
from trio_commands.devices._intake import log_stray, log_unwanted
from trio_commands.devices._ledger import FrameTest, Reply
from trio_commands.devices._link import Link
from trio_commands.devices._requester import Requester, discard


class Exchange:
    """What `async with device.exchange()` gives. It stays on the connection of its first write."""

    command: Command[Any]
    _connection: Connection

    def __init__(
        self,
        link: Link,
        requester: Requester,
        watchdog: float,
        claim: FrameTest | None,
        prompt: bytes | None,
    ) -> None:
        self._link = link
        self._requester = requester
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
        self._requester.check_accept(accept)
        if is_last is not None:
            check_plain("is_last", is_last)
        data = check_bytes("payload", payload) if raw else self._link.framing.encode(payload)
        await trio.lowlevel.checkpoint()
        await self._clear_the_line()
        write = self._start(data, reply := Reply(self, accept, is_last, self._claim))
        try:
            await self._connection.finish(write)
        finally:
            if write.is_withdrawn and reply in self._replies:
                self._replies.remove(reply)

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

    def _open(self, command: Command[Any]) -> None:
        self.command, self._connection = command, self._link.connection

    async def _clear_the_line(self) -> None:
        self._check_open()  # Another task may have left the block meanwhile.
        if not self._link.ledger.owes_only(self):
            await self._requester.clear_the_line(self, self.command, self._watchdog)
            self._check_open()
            if self._last_write is None:
                self._connection = self._link.connection  # A resync may have opened another.

    def _start(self, data: bytes, reply: Reply) -> Write:
        write = self._requester.start(self._connection, data, reply, self._prompt, self.command)
        self._last_write = write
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
            self._check_open()
            self._connection.check()
            await self._link.news.wait()
        reply.raise_error()

    async def _listen(self) -> None:
        """Expect frames that no request of ours has declared."""
        earlier = self._last_write and self._last_write.reply
        accept = earlier.accept if earlier else None
        self._requester.check_accept(accept)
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
            discard(self._replies.popleft(), log)

    def _check_open(self) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError("this exchange has ended: open another")

    def _close(self, *, is_cut_short: bool) -> None:
        self._is_closed = True
        self._link.intake.prompt = None
        if self._is_receiving:
            self._link.news.wake()
        self._connection.withdraw_requests(self)
        if is_cut_short and self._last_write is not None:
            self._link.ledger.abandon(self)
        self._link.ledger.strike_out(self)
        if is_cut_short and self._is_guessing:
            self._link.ledger.owe_unknown(trio.current_time())
        self._discard_replies(log_unwanted if is_cut_short else log_stray)


class ExchangeBlock:
    """What `device.exchange()` returns: an exchange, inside an exclusive block."""

    def __init__(
        self,
        exclusive: AbstractAsyncContextManager[Command[None], None],
        exchange: Exchange,
    ) -> None:
        self._exclusive = exclusive
        self._exchange = exchange

    @enable_ki_protection
    async def __aenter__(self) -> Exchange:
        self._exchange._open(await self._exclusive.__aenter__())
        return self._exchange

    # Not `async def`: Ctrl-C could land between that call and its await, and keep the turn.
    @enable_ki_protection
    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        self._exchange._close(is_cut_short=error is not None)
        return self._exclusive.__aexit__(kind, error, traceback)
