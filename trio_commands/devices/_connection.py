"""One stream, with the one task that reads it and the one that writes it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import describe
from trio_commands._common.wakeup import Broadcast, Wakeup
from trio_commands.devices._framing import FramingError
from trio_commands.devices._intake import Intake, logger
from trio_commands.devices._ledger import Reply
from trio_commands.devices._shortcut import Shortcut

CUT = (
    "a write was cut short by its deadline, so the device may hold half a request. "
    "Clear it and call device.assume_in_sync(), or use resync=Reconnect()"
)
BUSY = (
    "another exchange on this device still expects frames: "
    "use its send() and receive(), or call its done() first"
)


class Write:
    __slots__ = ("data", "is_done", "is_withdrawn", "reply", "timeout", "wakeup")

    def __init__(self, data: bytes, timeout: float, reply: Reply | None) -> None:
        self.data = data
        self.timeout = timeout
        self.reply = reply
        self.is_done = self.is_withdrawn = False
        self.wakeup: Wakeup | None = None  # Made only if somebody has to wait.

    def wake(self) -> None:
        if self.wakeup is not None:
            self.wakeup.wake()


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
        self._shortcut = Shortcut(stream) if isinstance(stream, trio.SocketStream) else None
        self._intake = intake
        self._on_news = on_news
        self._on_trouble = on_trouble
        self._now = trio.lowlevel.current_clock().current_time
        self._writes: OrderedDict[Write, None] = OrderedDict()
        self._writing: Write | None = None
        self._writer = Wakeup()
        self._flushed = Broadcast()
        self._scope = trio.CancelScope()

    def start(self, data: bytes, timeout: float, reply: Reply | None = None) -> Write:
        if self._shortcut is not None and reply is not None and not self.is_closed:
            self._read_at_once(self._shortcut)
        self.check()
        write = Write(data, timeout, reply)
        if self._shortcut is not None and self._writing is None and not self._writes:
            self._begin(write)
        else:
            self._queue(write)
        if not write.is_done:
            self._writer.wake()
        return write

    def withdraw_requests(self, owner: object) -> None:
        """Take back all of its writes that have not begun."""
        for write in list(self._writes):
            if write.reply is not None and write.reply.owner is owner:
                self._withdraw(write)

    async def finish(self, write: Write) -> None:
        """Wait for a write. Giving up withdraws it."""
        write.wakeup = Wakeup()
        try:
            while not write.is_done:
                self.check()
                if write.is_withdrawn:
                    raise trio.ClosedResourceError("nothing was sent, as its exchange has ended")
                await write.wakeup.wait()
        finally:
            self._withdraw(write)

    @enable_ki_protection
    async def write(self, data: bytes, timeout: float) -> None:
        await self.finish(self.start(data, timeout))

    async def flush(self) -> None:
        """Wait until nothing is being written."""
        while self.trouble is None and (self._writes or self._writing):
            await self._flushed.wait()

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
                if self._shortcut is not None:
                    self._shortcut.close()
                await trio.aclose_forcefully(self._stream)
            except Exception:
                logger.exception("closing the connection failed")

    @enable_ki_protection
    async def _survive(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:  # Streams differ: a serial port raises a bare OSError.
            self._break(error)

    async def _read_all(self) -> None:
        while not self.is_closed:
            if self._shortcut is None:
                self._take_in(bytes(await self._stream.receive_some()))
            else:
                await self._shortcut.wait_readable()
                self._read_at_once(self._shortcut)

    def _read_at_once(self, shortcut: Shortcut) -> None:
        try:
            if (data := shortcut.receive()) is not None:
                self._take_in(data)
        except Exception as error:
            self._break(error)

    def _take_in(self, data: bytes) -> None:
        if self.is_closed:
            return
        if not data:
            self.close(trio.BrokenResourceError("the connection was closed by the device"))
            return
        self.has_spoken = True
        self._intake.feed(data, self._now())
        self._on_news()

    async def _write_all(self) -> None:
        while self.trouble is None:
            if self._writing is not None:
                await self._send(self._writing)
            elif self._writes:
                self._begin(self._writes.popitem(last=False)[0])
            else:
                self._flushed.wake()
                await self._writer.wait()

    def _queue(self, write: Write) -> None:
        if write.reply is not None:  # The ledger has not heard of those that wait here.
            last = next((other.reply for other in reversed(self._writes) if other.reply), None)
            if last is not None and last.owner is not write.reply.owner:
                raise RuntimeError(BUSY)
        self._writes[write] = None

    def _withdraw(self, write: Write) -> None:
        if write in self._writes:
            del self._writes[write]
            write.is_withdrawn = True
            write.wake()

    def _begin(self, write: Write) -> None:
        self._writing = write
        if write.reply is not None:
            self._intake.expect(write.reply, self._now())
        if self._shortcut is not None and write.data:
            write.data = self._shortcut.send(write.data)
        if not write.data:
            self._complete(write)

    async def _send(self, write: Write) -> None:
        with trio.move_on_after(write.timeout):
            await self._stream.send_all(write.data)
            if write.reply is not None:
                write.reply.written_at = self._now()
            return self._complete(write)
        self.is_cut = True
        self._give_up(trio.BrokenResourceError(CUT))

    def _complete(self, write: Write) -> None:
        self._writing, write.is_done = None, True
        write.wake()

    def _break(self, error: Exception) -> None:
        if not isinstance(error, FramingError):
            lost = trio.BrokenResourceError(f"the connection was lost: {describe(error)}")
            lost.__cause__, error = error, lost
        self.close(error)

    def _give_up(self, why: Exception) -> None:
        self.trouble = why
        for write in (self._writing, *self._writes):
            if write is not None:
                write.wake()
        self._writes.clear()
        self._flushed.wake()
        self._on_trouble(self)
        self._on_news()
