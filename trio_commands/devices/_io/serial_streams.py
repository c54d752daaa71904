"""An open serial port as a Trio stream: through its descriptor, or else through threads.

A write to a port ends when the kernel has queued the bytes, not when the device has them. With
flow control, the device can hold them in that queue for ever, and the kernel's own ways to wait
for them cannot be cancelled. So `drain` watches the queue, and `aclose` discards what is stuck.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import trio

if TYPE_CHECKING:
    from trio_commands.devices._io.serial_ports import Port

FdStream: Any = getattr(trio.lowlevel, "FdStream", None)  # Windows has none.

# All in seconds.
INPUT_POLL = 0.001  # Between looks at the input queue, on Windows.
DRAIN_POLL = 0.005  # Between looks at the output queue, which signals nothing when it is empty.
LONGEST_DRAIN = 30.0  # The most that `aclose` waits for flow control, as in Linux's own `close`.
GRACE = 0.25  # What `aclose` always allows, beyond the time that the queued bytes need.


def stream_for(port: Port) -> SerialStream:
    return DescriptorStream(port) if FdStream else ThreadedStream(port)


class SerialStream(trio.abc.Stream):
    def __init__(self, port: Port) -> None:
        self.is_closed = False
        self._port = port
        # Threads use the port under these locks, and `aclose` takes both before it closes the port.
        self._output_lock, self._input_lock = trio.Lock(), trio.Lock()
        # The stream's own limiter, so that the program's other threads cannot starve the port.
        self._in_thread = partial(trio.to_thread.run_sync, limiter=trio.CapacityLimiter(8))

    @property
    def seconds_per_byte(self) -> float:
        return self._port.seconds_per_byte

    async def configure(self, baudrate: int | None, dtr: bool | None, rts: bool | None) -> None:
        await self.drain()
        async with self._output_lock:
            self._check_is_open()
            await self._in_thread(self._port.change, baudrate, dtr, rts)

    async def drain(self) -> None:
        """Wait until no output is queued, or the port has gone.

        The count of queued bytes leaves out those in the port's chip. They leave by themselves,
        unless there is flow control, which a USB adapter obeys in its chip. Only `flush` can wait
        for those, and it needs a thread.
        """
        while self._count_unsent():
            await trio.sleep(DRAIN_POLL)
        if self._port.flow_control and not self.is_closed:
            with suppress(OSError):  # It was unplugged.
                await self._in_thread(self._port.flush, abandon_on_cancel=True)

    def _count_unsent(self) -> int:
        with suppress(OSError):  # It was unplugged.
            return 0 if self.is_closed else self._port.num_unwritten_bytes()
        return 0

    def _check_is_open(self) -> None:
        if self.is_closed:
            raise trio.ClosedResourceError(f"serial port {self._port.path} is closed")

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """Wait for the output until the caller's deadline, discard what is left, and close.

        Even a caller that is cancelled waits for as long as the queued bytes need at this baud
        rate, since half a request can be a valid other request.
        """
        needed = self._count_unsent() * self.seconds_per_byte + GRACE
        allowed = min(trio.current_effective_deadline() - trio.current_time(), LONGEST_DRAIN)
        with trio.CancelScope(shield=True):
            with trio.move_on_after(max(needed, allowed)):
                await self.drain()
            if self._count_unsent():  # On a pty, a discard would also hit bytes that have left.
                with suppress(OSError):
                    self._port.reset_write_buffer()
            self.is_closed = True
            async with self._output_lock, self._input_lock:
                await self._in_thread(self._port.close)
        await trio.lowlevel.checkpoint_if_cancelled()


class DescriptorStream(SerialStream):
    """For POSIX, where Trio waits for a port as it does for a pipe."""

    def __init__(self, port: Port) -> None:
        super().__init__(port)
        self._stream = FdStream(os.dup(port.fileno()))
        self.fileno = self._stream.fileno

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(bytes(data))

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        return bytes(await self._stream.receive_some(max_bytes))

    async def aclose(self) -> None:
        self._stream.close()
        await super().aclose()


class ThreadedStream(SerialStream):
    """For Windows, where Trio cannot wait for a port.

    A thread waits until there is input, but only Trio's thread reads it. If the other thread read
    it, a late reply could be on its way to us, unseen, while we write the next request. It would
    then pass for the answer to that request.
    """

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        async with self._output_lock:  # So that the baud rate does not change between two pieces.
            size = max(1, int(1 / self.seconds_per_byte))  # A second's worth, to stay cancellable.
            for start in range(0, len(data), size):
                self._check_is_open()
                await self._in_thread(self._port.write_briefly, data[start : start + size])

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while True:
            await self.wait_readable()
            with suppress(BlockingIOError):
                return self.receive_nowait(max_bytes)

    def receive_nowait(self, max_bytes: int | None = None) -> bytes:
        """It asks only for bytes that are there, since a driver may ignore a timeout of zero."""
        self._check_is_open()
        buffer = bytearray(min(self._port.num_unread_bytes(), max_bytes or 65536))
        if not (buffer and (size := self._port.readinto(buffer, timeout=0))):
            raise BlockingIOError
        return bytes(buffer[:size])

    async def wait_readable(self) -> None:
        async with self._input_lock:
            await self._in_thread(self._poll_for_input)

    def _poll_for_input(self) -> None:
        """Runs in a thread, since on Windows a sleep of Trio's can take 16 ms, however short."""
        while not (self.is_closed or self._port.num_unread_bytes()):
            trio.from_thread.check_cancelled()
            time.sleep(INPUT_POLL)
