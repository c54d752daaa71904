"""Reading and writing a plain socket without waiting, which `trio.SocketStream` cannot do.

It saves a third of a request's CPU time. A write that the kernel takes whole, in one call, cannot
be cut short, so it needs no task or deadline. And what has arrived can be read before a request
goes out, so that it cannot pass for the reply.
"""

from __future__ import annotations

import socket
from collections.abc import Awaitable

import trio

CHUNK = 65536


class Shortcut:
    def __init__(self, stream: trio.SocketStream) -> None:
        theirs = stream.socket
        self._socket = socket.fromfd(theirs.fileno(), theirs.family, theirs.type, theirs.proto)
        self._socket.setblocking(False)

    def wait_readable(self) -> Awaitable[None]:
        return trio.lowlevel.wait_readable(self._socket)

    def receive(self) -> bytes | None:
        """None if nothing has come, and empty at the end."""
        try:
            return self._socket.recv(CHUNK)
        except BlockingIOError:
            return None

    def send(self, data: bytes) -> bytes:
        """Returns what is left for the stream, which will also meet any error again."""
        try:
            return data[self._socket.send(data) :]
        except (OSError, TypeError):
            return data

    def close(self) -> None:
        trio.lowlevel.notify_closing(self._socket)
        self._socket.close()
