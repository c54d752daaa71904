"""One stream, with the one task that reads it and the one that writes it."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import describe
from trio_commands._common.wakeup import Wakeup
from trio_commands.devices._framing import FramingError
from trio_commands.devices._intake import Intake, logger
from trio_commands.devices._ledger import Reply

CUT = (
    "a write was cut short by its deadline, so the device may hold half a request. "
    "Clear it and call device.assume_in_sync(), or use resync=Reconnect()"
)


class Write:
    __slots__ = ("data", "is_done", "reply", "timeout", "wakeup")

    def __init__(self, data: bytes, timeout: float, reply: Reply | None = None) -> None:
        self.data = data
        self.timeout = timeout
        self.reply = reply
        self.is_done = False
        self.wakeup = Wakeup()


class Connection:
    """The writes are made here, in a task that no caller's cancellation or Ctrl-C can reach."""

    def __init__(
        self,
        stream: trio.abc.Stream,
        intake: Intake,
        on_news: Callable[[], object],
        on_trouble: Callable[[Connection], object],
    ) -> None:
        self.trouble: Exception | None = None  # Why nothing more may be written.
        self.is_cut = False
        self.is_closed = False
        self.has_spoken = False
        self._stream = stream
        self._intake = intake
        self._on_news = on_news
        self._on_trouble = on_trouble
        self._now = trio.lowlevel.current_clock().current_time
        self._writes: deque[Write] = deque()
        self._writing: Write | None = None
        self._writer = Wakeup()
        self._scope = trio.CancelScope()

    def start(self, write: Write) -> None:
        self.check()
        self._writes.append(write)
        self._writer.wake()

    def withdraw(self, write: Write) -> bool:
        """Take a write back if it has not begun."""
        if is_waiting := write in self._writes:
            self._writes.remove(write)
        return is_waiting

    async def finish(self, write: Write) -> None:
        while not write.is_done:
            self.check()
            await write.wakeup.wait()

    @enable_ki_protection
    async def write(self, write: Write) -> None:
        self.start(write)
        try:
            await self.finish(write)
        finally:
            self.withdraw(write)

    async def flush(self) -> None:
        """Wait until the writes so far have ended, one way or another."""
        if self.trouble is None and (self._writes or self._writing):
            self.start(last := Write(b"", 0))
            while not last.is_done and self.trouble is None:
                await last.wakeup.wait()

    def check(self) -> None:
        if isinstance(self.trouble, FramingError):
            raise FramingError(str(self.trouble)) from self.trouble.__cause__
        if self.trouble is not None:
            raise trio.BrokenResourceError(str(self.trouble)) from self.trouble.__cause__

    def close(self, why: Exception) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._scope.cancel()
            self._give_up(why)

    async def serve(self) -> None:
        try:
            with self._scope:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._survive, self._read_all, name="device reader")
                    await self._survive(self._write_all)
        finally:
            try:
                await trio.aclose_forcefully(self._stream)
            except Exception:
                logger.exception("closing the connection failed")

    @enable_ki_protection
    async def _survive(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except FramingError as error:
            self.close(error)
        except Exception as error:  # Streams differ: a serial port raises a bare OSError.
            lost = trio.BrokenResourceError(f"the connection was lost: {describe(error)}")
            lost.__cause__ = error
            self.close(lost)

    async def _read_all(self) -> None:
        while (data := await self._stream.receive_some()) and not self.is_closed:
            self.has_spoken = True
            self._intake.feed(bytes(data), self._now())
            self._on_news()
        self.close(trio.BrokenResourceError("the connection was closed by the device"))

    async def _write_all(self) -> None:
        while self.trouble is None:
            if not self._writes:
                await self._writer.wait()
                continue
            self._writing = write = self._writes.popleft()
            if write.reply is not None:
                self._intake.expect(write.reply, self._now())
            with trio.move_on_after(write.timeout) as deadline:
                if write.data:
                    await self._stream.send_all(write.data)
            if deadline.cancelled_caught:
                self.is_cut = True
                self._give_up(trio.BrokenResourceError(CUT))
                return
            if write.reply is not None:
                write.reply.written_at = self._now()
            self._writing, write.is_done = None, True
            write.wakeup.wake()

    def _give_up(self, why: Exception) -> None:
        self.trouble = why
        for write in (self._writing, *self._writes):
            if write is not None:
                write.wakeup.wake()
        self._writes.clear()
        self._on_trouble(self)
        self._on_news()
