"""`TCP` and `UDP`: ready-made values for `connect`."""

from __future__ import annotations

import socket
from dataclasses import dataclass

import trio

from trio_commands._common.errors import reraise
from trio_commands._common.quantities import check_count
from trio_commands._common.workarounds.interruptions import interruptions_in


@dataclass(frozen=True)
class _HostAndPort:
    host: str
    port: int
    is_address = True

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
        try:
            return await trio.open_tcp_stream(self.host, self.port)
        except BaseExceptionGroup as group:  # Trio connects in a nursery, which wraps a Ctrl-C.
            if not (interruptions := interruptions_in(group)):
                raise
        reraise(interruptions[0])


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
    """A connected UDP socket. Each item is one datagram."""

    def __init__(self, sock: trio.socket.SocketType) -> None:
        self.socket = sock

    async def send(self, value: bytes) -> None:
        await self.socket.send(value)

    async def receive(self) -> bytes:
        return await self.socket.recv(65536)

    async def aclose(self) -> None:
        self.socket.close()
        await trio.lowlevel.checkpoint()
