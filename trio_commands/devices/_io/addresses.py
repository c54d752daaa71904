"""`TCP`, `UDP` and `Serial`: ready-made values for `connect`."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import trio

from trio_commands._common.quantities import check_count

T = TypeVar("T")
HAS_DESCRIPTORS = os.name == "posix"
THREAD_PATIENCE = 0.05  # Seconds that a thread may block in a read, as it cannot be cancelled.


@dataclass(frozen=True)
class _HostAndPort:
    host: str
    port: int

    def __post_init__(self) -> None:
        if not isinstance(self.host, str):
            raise TypeError(f"host must be a str, such as '192.0.2.7', not {self.host!r}")
        if check_count("port", self.port) > 65535:
            raise ValueError(f"port must be 65535 or less, not {self.port}")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class TCP(_HostAndPort):
    """A TCP server, as `connect` for `open_device`.

    Args:
        host: A name or an address.
        port: Its port.
    """

    async def __call__(self) -> trio.SocketStream:
        return await trio.open_tcp_stream(self.host, self.port)


class UDP(_HostAndPort):
    """A UDP server, as `connect` for `open_device`. Use it with `Datagrams()`.

    Each connection has a new local port, so under `Reconnect()` a late reply never arrives.

    Args:
        host: A name or an address. If a name has both kinds of address, IPv4 is used.
        port: Its port.
    """

    async def __call__(self) -> trio.abc.Channel[bytes]:
        found = await trio.socket.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM)
        family, kind, protocol, _, address = min(found, key=lambda f: f[0] != socket.AF_INET)
        sock = trio.socket.socket(family, kind, protocol)
        try:
            await sock.connect(address)
        except BaseException:
            sock.close()
            raise
        return DatagramChannel(sock)


class DatagramChannel(trio.abc.Channel[bytes]):
    def __init__(self, sock: trio.socket.SocketType) -> None:
        self.socket = sock

    async def send(self, value: bytes) -> None:
        await self.socket.send(value)

    async def receive(self) -> bytes:
        return await self.socket.recv(65536)

    async def aclose(self) -> None:
        self.socket.close()
        await trio.lowlevel.checkpoint()


class Serial:
    """A serial port, as `connect` for `open_device`. It needs the `serial` extra.

    The port is locked while it is open. Opening it pulses DTR, which resets many boards.

    Args:
        path: Such as `"/dev/ttyUSB0"` or `"COM3"`.
        baudrate: Bits a second.
        settings: For `serialx.Serial`, such as `parity="E"`, `stopbits=2` or `rtscts=True`.

    Raises:
        ImportError: The `serial` extra is missing.
        TypeError: A setting is unknown.
        ValueError: A setting has a bad value.
    """

    def __init__(self, path: str | os.PathLike[str], *, baudrate: int, **settings: Any) -> None:
        try:
            import serialx
        except ImportError as error:
            raise ImportError(
                "Serial needs the serialx package: install trio-commands with its `serial` extra"
            ) from error
        self._path = os.fspath(path)
        self._baudrate = check_count("baudrate", baudrate)
        kind: Any = serialx.Serial  # The class for this platform.
        self._make = partial(kind, self._path, baudrate=baudrate, **settings)
        self._unopened = self._make()  # It refuses a bad setting.

    @property
    def seconds_per_byte(self) -> float:
        """How long a byte takes on the wire, with its start, parity and stop bits.

        It follows from the settings, so it is known before the port is opened.
        """
        return _seconds_per_byte(self._unopened)

    def __repr__(self) -> str:
        return f"Serial({self._path!r}, baudrate={self._baudrate})"

    def __str__(self) -> str:
        return self._path

    async def __call__(self) -> trio.abc.Stream:
        port = self._make()
        try:
            await trio.to_thread.run_sync(port.open)
        except OSError as error:
            if error.errno in _HINTS:
                error.add_note(_HINTS[error.errno].format(self._path))
            raise
        return _DescriptorPort(port) if HAS_DESCRIPTORS else _ThreadedPort(port)


def _seconds_per_byte(port: Any) -> float:
    has_parity = port.parity.name != "NONE"
    return float(1 + port.byte_size + has_parity + port.stopbits.value) / int(port.baudrate)


_HINTS: dict[int | None, str] = {
    errno.ENOENT: "There is no such serial port: check its path, and that it is plugged in",
    errno.EACCES: "Another program has this serial port, or this user may not open it",
    errno.EBUSY: "Another program, or another device in this one, is using this serial port",
    errno.ENOTTY: "Is {} a serial port?",
}


class SerialPort(trio.abc.Stream):
    """An open port."""

    has_descriptor = False

    def __init__(self, port: Any) -> None:
        self._port = port
        self.seconds_per_byte = _seconds_per_byte(port)

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):  # Closing blocks until the output has drained.
            await trio.to_thread.run_sync(self._port.close)
        await trio.lowlevel.checkpoint_if_cancelled()


class _DescriptorPort(SerialPort):
    has_descriptor = True

    def __init__(self, port: Any) -> None:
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


class _ThreadedPort(SerialPort):
    """For Windows, where Trio cannot wait for a port."""

    def __init__(self, port: Any) -> None:
        super().__init__(port)
        self._threads = trio.CapacityLimiter(2)  # Its own, so that other work cannot starve it.

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        size = max(1, int(1 / self.seconds_per_byte))  # A second's worth, to stay cancellable.
        for start in range(0, len(data), size):
            await self._in_thread(partial(self._port.write, data[start : start + size], timeout=5))

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while not (data := await self._in_thread(partial(self._read, max_bytes or 65536))):
            pass
        return data

    def _read(self, most: int) -> bytes:
        buffer = bytearray(min(most, self._port.num_unread_bytes() or 1))
        return bytes(buffer[: self._port.readinto(buffer, timeout=THREAD_PATIENCE)])

    async def _in_thread(self, call: Callable[[], T]) -> T:
        return await trio.to_thread.run_sync(call, limiter=self._threads)
