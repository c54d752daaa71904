"""One small class for each kind of stream, so that the driver can treat them all alike.

To tell a reply from older bytes, the driver reads all that has arrived before it writes. Trio's
streams cannot read without waiting. So for sockets, pipes and serial ports we go below the stream,
and ask the system. Any other stream is `_Opaque`: all we can see is whether its read is waiting.
"""

from __future__ import annotations

import os
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import trio
from trio.lowlevel import cancel_shielded_checkpoint

from trio_commands._common.callables import is_awaitable
from trio_commands._common.workarounds.awaiting import Watch
from trio_commands.devices._io.addresses import DatagramChannel
from trio_commands.devices._io.serial import opening_device
from trio_commands.devices._io.serial_streams import DescriptorStream, SerialStream, ThreadedStream
from trio_commands.devices._protocol.vocabulary import Sent

Connect = Callable[[], Awaitable[Any]]
CHUNK = 65536
ATOMIC_WRITE = 4096  # We assume that a stream sends up to this many bytes whole, or else waits.
KEEP_ALIVE = (
    (socket.SOL_SOCKET, "SO_KEEPALIVE", 1),
    (socket.IPPROTO_TCP, "TCP_KEEPIDLE", 30),  # The usual default is to wait two hours.
    (socket.IPPROTO_TCP, "TCP_KEEPALIVE", 30),  # The same option, as macOS names it.
    (socket.IPPROTO_TCP, "TCP_KEEPINTVL", 10),
    (socket.IPPROTO_TCP, "TCP_KEEPCNT", 3),
)


class Transport:
    """A connection. The `_nowait` calls raise `BlockingIOError` if they can do nothing now."""

    receive_nowait: Callable[[], bytes]  # b"" is the end of a stream, or an empty message.
    send_nowait: Callable[[bytes], int]
    wait_readable: Callable[[], Awaitable[None]]
    has_messages = False  # Whether it carries whole messages, and not a stream of bytes.
    is_tcp = False
    is_exact = False  # Whether `receive_nowait` sees all that has arrived.
    sent = Sent.NOTHING  # How much of its data the latest `send_rest` has written.

    def __init__(self, stream: trio.abc.AsyncResource) -> None:
        self._stream = stream
        self._serial = stream if isinstance(stream, SerialStream) else None

    @property
    def seconds_per_byte(self) -> float:
        """A byte's time on a serial port, at its present baud rate. Zero for other transports."""
        return 0.0 if self._serial is None else self._serial.seconds_per_byte

    async def send_rest(self, data: bytes, on_wait: Callable[[], object]) -> None:
        """Write what `send_nowait` did not take. Call `on_wait` before having to wait."""
        raise NotImplementedError

    async def is_quiet(self) -> bool:
        """Call it when `receive_nowait` has nothing. False if a read may yet bring older bytes."""
        return True

    async def drain(self) -> None:
        """Wait until a serial port has sent all its output, or has gone. Others return at once.

        Flow control can hold the output for ever, so the caller must set a limit. It is a
        checkpoint only if it has to wait.
        """
        if self._serial is not None:
            await self._serial.drain()

    async def say_goodbye(self, *, is_confirmed: bool) -> None:
        """End the connection so that all that was written arrives. `close` follows.

        `is_confirmed` is whether the device has replied since our last write, and so has read it.
        """

    async def close(self) -> None:
        """Close without waiting for the device. Output that flow control holds is discarded."""
        await trio.aclose_forcefully(self._stream)


class _Descriptor(Transport):
    """Reads and writes without waiting, on a duplicate of the stream's descriptor.

    A write that the kernel takes whole needs no task and no deadline, which saves a third of a
    request's time. We wait on the original, so that we learn of it if the user closes that.
    """

    is_exact = True

    def __init__(self, stream: trio.abc.AsyncResource, original: Any) -> None:
        super().__init__(stream)
        self._original = original
        self.wait_readable = partial(trio.lowlevel.wait_readable, original)

    async def send_rest(self, data: bytes, on_wait: Callable[[], object]) -> None:
        self.sent, rest = Sent.NOTHING, memoryview(data)
        on_wait()
        while rest:
            await trio.lowlevel.wait_writable(self._original)
            with suppress(BlockingIOError):
                rest = rest[self.send_nowait(rest) :]  # type: ignore[arg-type]
                self.sent = Sent.PART


class _Socket(_Descriptor):
    def __init__(self, stream: trio.SocketStream | DatagramChannel) -> None:
        super().__init__(stream, stream.socket)
        self._socket = _duplicate(stream.socket)
        self.has_messages = isinstance(stream, DatagramChannel)
        self.is_tcp = _keep_alive(stream.socket)
        self.receive_nowait = partial(self._socket.recv, CHUNK)
        self.send_nowait = self._socket.send

    async def say_goodbye(self, *, is_confirmed: bool) -> None:
        if self.is_tcp and not is_confirmed:
            await _linger(self._socket)

    async def close(self) -> None:
        self._socket.close()
        await super().close()


class _File(_Descriptor):
    """A serial port, a pty or a pipe."""

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, stream)
        self._fd = os.dup(stream.fileno())
        self.receive_nowait = partial(os.read, self._fd, CHUNK)
        self.send_nowait = partial(os.write, self._fd)

    async def close(self) -> None:
        os.close(self._fd)  # A port's last close can block, so that is left to the stream's thread.
        await super().close()


class _ThreadedPort(Transport):
    """A serial port on Windows. We read it directly, but each write needs a thread."""

    is_exact = True

    def __init__(self, stream: ThreadedStream) -> None:
        super().__init__(stream)
        self.wait_readable, self.receive_nowait = stream.wait_readable, stream.receive_nowait
        self._send = stream.send_all

    def send_nowait(self, data: bytes) -> int:
        raise BlockingIOError

    async def send_rest(self, data: bytes, on_wait: Callable[[], object]) -> None:
        self.sent = Sent.PART  # A write that fails does not say how far it got.
        # A short write has the port's own timeout. Our deadline could cut it for a mere stall.
        if len(data) * self.seconds_per_byte > 1:
            on_wait()
        await self._send(data)


class _Opaque(Transport):
    """Any other stream or channel. It cannot say what has arrived, or how much went out."""

    def __init__(
        self,
        stream: Any,
        receive: Callable[[], Awaitable[bytes | bytearray]],
        send: Callable[[bytes], Awaitable[None]],
        sock: Any = None,
    ) -> None:
        super().__init__(stream)
        self._socket = sock  # The socket below the stream, if we know of one.
        self.is_tcp = sock is not None and _keep_alive(sock)
        self._receive, self._send = receive, send
        self._received: bytes | None = None
        self._reading = Watch()

    async def wait_readable(self) -> None:
        if self._received is None:
            self._received = bytes(await self._reading.follow(self._receive()))

    def receive_nowait(self) -> bytes:
        data, self._received = self._received, None
        if data is None:
            raise BlockingIOError
        return data

    def send_nowait(self, data: bytes) -> int:
        raise BlockingIOError

    async def send_rest(self, data: bytes, on_wait: Callable[[], object]) -> None:
        def note_wait() -> None:
            self.sent = Sent.PART
            on_wait()

        self.sent = Sent.PART if len(data) > ATOMIC_WRITE else Sent.ALL_OR_NOTHING
        try:
            await Watch(note_wait).follow(self._send(data))
        except Exception:
            self.sent = Sent.PART if self.sent is Sent.PART else Sent.NOTHING
            raise

    async def say_goodbye(self, *, is_confirmed: bool) -> None:
        await self._stream.aclose()

    async def close(self) -> None:
        self._received = None  # Free it now: an error's traceback may keep this object alive.
        await super().close()

    async def is_quiet(self) -> bool:
        """True if the stream's read is waiting, and Trio's next look for I/O does not wake it."""
        steps = self._reading.steps
        for _ in range(2):  # One turn for that look, and one since the reader may run after us.
            await cancel_shielded_checkpoint()
        return self._reading.is_waiting and self._reading.steps == steps


class _Tls(_Opaque):
    def __init__(self, stream: trio.SSLStream[Any]) -> None:
        sock = _socket_of(stream.transport_stream)
        super().__init__(stream, stream.receive_some, stream.send_all, sock)

    async def say_goodbye(self, *, is_confirmed: bool) -> None:
        if is_confirmed or self._socket is None or not _has_descriptor(self._socket):
            return await self._stream.aclose()
        with _duplicate(self._socket) as survivor:  # `aclose` closes the stream's own socket.
            await self._stream.aclose()
            await _linger(survivor)


class _AnyIO(_Opaque):
    def __init__(self, stream: Any, anyio: Any) -> None:
        async def receive() -> bytes:
            with suppress(anyio.EndOfStream):
                return await stream.receive()  # type: ignore[no-any-return]
            return b""

        sock = stream.extra(anyio.abc.SocketAttribute.raw_socket, None)
        super().__init__(stream, receive, stream.send, sock)
        self._failed_goodbye = OSError, anyio.ClosedResourceError, anyio.BrokenResourceError

    async def say_goodbye(self, *, is_confirmed: bool) -> None:
        if self.is_tcp and not is_confirmed:
            with _duplicate(self._socket) as twin:
                await _linger(twin)
        await self._stream.aclose()

    async def close(self) -> None:
        """In AnyIO 4.10, a TLS stream whose goodbye fails closes its socket, and then raises."""
        with suppress(*self._failed_goodbye):
            await super().close()


async def open_transport(connect: Connect, device_name: str) -> Transport:
    token = opening_device.set(device_name)
    try:
        opening = connect()
        if not is_awaitable(opening):
            raise _not_a_connection(opening)
        stream = await opening
    finally:
        opening_device.reset(token)
    try:
        if isinstance(stream, trio.SSLStream):
            await stream.do_handshake()
        return _transport_for(stream)
    except BaseException:
        if isinstance(stream, trio.abc.AsyncResource):
            await trio.aclose_forcefully(stream)
        raise


def _transport_for(stream: object) -> Transport:
    if isinstance(stream, (trio.SocketStream, DatagramChannel)) and _has_descriptor(stream.socket):
        return _Socket(stream)
    if type(stream) in (DescriptorStream, getattr(trio.lowlevel, "FdStream", None)):
        return _File(stream)
    if isinstance(stream, ThreadedStream):
        return _ThreadedPort(stream)
    if isinstance(stream, trio.SSLStream):
        return _Tls(stream)
    if isinstance(stream, trio.abc.Stream):
        return _Opaque(stream, stream.receive_some, stream.send_all, _socket_of(stream))
    if isinstance(stream, trio.abc.Channel):
        transport = _Opaque(stream, stream.receive, stream.send)
        transport.has_messages = True
        return transport
    if "anyio.abc" in sys.modules and isinstance(stream, sys.modules["anyio.abc"].ByteStream):
        return _AnyIO(stream, sys.modules["anyio"])
    raise _not_a_connection(stream)


def _not_a_connection(given: object) -> TypeError:
    return TypeError(
        "connect must be TCP(...), UDP(...), Serial(...), or an async function that returns "
        f"a trio.abc.Stream, a trio.abc.Channel or an AnyIO byte stream; it gave {given!r}"
    )


def _socket_of(stream: trio.abc.Stream) -> trio.socket.SocketType | None:
    return stream.socket if isinstance(stream, trio.SocketStream) else None


def _has_descriptor(sock: trio.socket.SocketType) -> bool:
    """False for a fake socket, as a `trio.abc.SocketFactory` makes. It has no real descriptor."""
    return type(sock).__module__.startswith("trio.") and "testing" not in type(sock).__module__


def _duplicate(sock: Any) -> socket.socket:
    twin = socket.fromfd(sock.fileno(), sock.family, sock.type, sock.proto)
    twin.setblocking(False)
    return twin


def _keep_alive(sock: Any) -> bool:
    """Have the kernel notice a peer that has vanished. False if this is no TCP socket."""
    if sock.type != socket.SOCK_STREAM or sock.family not in (socket.AF_INET, socket.AF_INET6):
        return False
    for level, name, value in KEEP_ALIVE:
        if hasattr(socket, name):
            with suppress(OSError, NotImplementedError):  # The other options still help.
                sock.setsockopt(level, getattr(socket, name), value)
    return True


async def _linger(sock: socket.socket) -> None:
    """End our half of a TCP connection, and read until the peer has ended its half.

    Closing a socket that has unread input sends a reset, which throws away our own unsent output.
    """
    sock.shutdown(socket.SHUT_WR)
    while True:
        await trio.lowlevel.wait_readable(sock)
        with suppress(BlockingIOError):
            if not sock.recv(CHUNK):
                return
