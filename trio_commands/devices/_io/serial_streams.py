"""An open serial port as a Trio stream: through its descriptor, or else through threads."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import trio

if TYPE_CHECKING:
    from trio_commands.devices._io.serial_ports import Port

T = TypeVar("T")
HAS_DESCRIPTORS = os.name == "posix"
DRAIN_POLL = 0.005  # Seconds between looks at the output queue, which signals nothing when empty.


def stream_for(port: Port) -> SerialStream:
    return DescriptorStream(port) if HAS_DESCRIPTORS else ThreadedStream(port)


class SerialStream(trio.abc.Stream):
    def __init__(self, port: Port) -> None:
        self.is_closed = False
        self._port = port
        self._in_use = trio.Lock()  # So that the port is not closed under a thread that changes it.
        self._draining = trio.CancelScope()

    @property
    def seconds_per_byte(self) -> float:
        return self._port.seconds_per_byte

    async def configure(self, baudrate: int | None, dtr: bool | None, rts: bool | None) -> None:
        async with self._in_use:
            self._check_is_open()
            with trio.CancelScope() as self._draining:
                await self._drain()
            self._check_is_open()
            await trio.to_thread.run_sync(self._port.change, baudrate, dtr, rts)

    async def _drain(self) -> None:
        """Flow control can hold output for ever, so a thread waits only for the last few bytes."""
        while self._port.num_unwritten_bytes():
            await trio.sleep(DRAIN_POLL)
        await trio.to_thread.run_sync(self._port.flush, abandon_on_cancel=True)

    def _check_is_open(self) -> None:
        if self.is_closed:
            raise trio.ClosedResourceError(f"serial port {self._port.path} is closed")

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self.is_closed = True
        self._draining.cancel()
        with trio.CancelScope(shield=True):  # Closing blocks until the output has drained.
            async with self._in_use:
                await trio.to_thread.run_sync(self._port.close)
        await trio.lowlevel.checkpoint_if_cancelled()


class DescriptorStream(SerialStream):
    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self._stream = trio.lowlevel.FdStream(os.dup(port.fileno()))

    def fileno(self) -> int:
        return self._stream.fileno()

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(bytes(data))

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return await self._stream.receive_some(max_bytes)

    async def aclose(self) -> None:
        self._stream.close()
        await super().aclose()


class ThreadedStream(SerialStream):
    """For Windows, where Trio cannot wait for a port."""

    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self._threads = trio.CapacityLimiter(2)  # Its own, so that other work cannot starve it.

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        async with self._in_use:  # So that the baud rate does not change between two pieces.
            size = max(1, int(1 / self.seconds_per_byte))  # A second's worth, to stay cancellable.
            for start in range(0, len(data), size):
                await self._in_thread(partial(self._port.write_briefly, data[start : start + size]))

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        read = partial(self._port.read_briefly, max_bytes or 65536)
        while not (data := await self._in_thread(read)):
            pass
        return data

    async def _in_thread(self, call: Callable[[], T]) -> T:
        self._check_is_open()
        return await trio.to_thread.run_sync(call, limiter=self._threads)
