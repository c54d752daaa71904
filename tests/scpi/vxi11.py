"""A source meter behind a small VXI-11 server, on 127.0.0.1 and with no portmapper.

It follows IEEE 488.2's rules for its input buffer and its output queue:

- Messages wait in the input buffer while a slow query runs.
- A message that finds an unread reply throws that reply away, which is error -410.
- A read that finds no reply, and no query at work, is error -420.
- Device clear ends a slow query, and empties both the buffer and the queue.
- The MAV bit of the status byte is set while the queue holds anything.

Run as a program, it prints its resource name, and serves until its stdin ends.
"""

import socket
import socketserver
import struct
import sys
import threading
import time
from collections import deque
from contextlib import suppress

HOST = "127.0.0.1"
IDENTITY = "ACME,SMU,7,1.0"
CREATE_LINK, WRITE, READ, READ_STB, CLEAR, DESTROY_LINK = 10, 11, 12, 13, 15, 23
NO_SUCH_DEVICE, NOT_SUPPORTED, IO_TIMEOUT = 3, 8, 15
END_FLAG, END_REASON, MAV = 8, 4, 16
LAST_FRAGMENT = 1 << 31
NO_LINGER = struct.pack("ii", 1, 0)


class Smu:
    """`ECHO? x` answers x. `SLOW?` answers once the test calls `finish`, and `TORN?` ends then.

    Args:
        replies: The bytes for further queries.
        status: "mav", or "blank" for a status byte that is always 0, or None for none at all.
            With "deaf", polls time out during a slow query.
        can_clear: False to refuse device clear.
        keeps_unread: True to break the rule of error -410, as simple instruments do.
        round_trip: Seconds that each call takes.
    """

    def __init__(
        self, replies=(), *, status="mav", can_clear=True, keeps_unread=False, round_trip=0
    ):
        self.replies = {b"*IDN?": IDENTITY.encode() + b"\n", b"*OPC?": b"1\n", **dict(replies)}
        self.status, self.can_clear, self.keeps_unread = status, can_clear, keeps_unread
        self.round_trip = round_trip
        self.takes_bytes = None  # If a number, a write times out after that many.
        self.loses_a_write = False  # It seems to succeed, as on a dead HiSLIP connection.
        self.calls, self.received, self.obeyed, self.errors = [], [], [], []
        self._changed = threading.Condition()
        self._connections = set()
        self._empty()

    def __enter__(self):
        self._server = socketserver.ThreadingTCPServer((HOST, 0), self._serve)
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, args=[0.005], daemon=True).start()
        self.resource = f"TCPIP::{HOST},{self._server.server_address[1]}::INSTR"
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
        self.power_cycle()

    # For the test

    @property
    def links(self):
        return len(self._connections)

    def finish(self):
        with self._changed:
            if self._rest is not None:
                self._output.append((self._rest, True))
            self._rest = None
            self._work()

    def power_cycle(self):
        with self._changed:
            self._empty()
            self.hang_up()

    def hang_up(self):
        """Each link gets a TCP reset, and the instrument goes on as it was."""
        with self._changed:
            for connection in self._connections:
                with suppress(OSError):  # The client may have gone first.
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER)
                    connection.shutdown(socket.SHUT_RD)
            self._connections.clear()
            self._changed.notify_all()

    def end_links(self):
        """In good order, with no reset. pyvisa-py takes that for silence."""
        with self._changed:
            for connection in self._connections:
                connection.shutdown(socket.SHUT_RDWR)

    # The instrument

    def _empty(self):
        self._partial, self._input = b"", deque()
        self._output = deque()  # Bytes, and whether END comes with the last of them.
        self._rest = None  # What the slow query that is running will add.

    def _work(self):
        while self._input and self._rest is None:
            if self._output and not self.keeps_unread:
                self._output.clear()
                self.errors.append(-410)
            message = self._input.popleft()
            for part in [message] if b"#" in message else message.split(b";"):
                self._obey(part)
        self._changed.notify_all()

    def _obey(self, part):
        if part == b"SLOW?":
            self._rest = b"slow\n"
        elif part == b"TORN?":
            self._output.append((b"-12", False))
            self._rest = b"3.5\n"
        elif part.startswith(b"ECHO? "):
            self._output.append((part[6:] + b"\n", True))
        elif part in self.replies:
            replies = self.replies[part]
            replies = replies if isinstance(replies, list) else [replies]
            self._output.extend((reply, True) for reply in replies)
        elif not part.endswith(b"?"):
            self.obeyed.append(part)

    # VXI-11

    def _serve(self, connection, *_):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with self._changed:
            self._connections.add(connection)
        with connection, connection.makefile("rb") as reader, suppress(OSError):
            while header := reader.read(4):
                call = reader.read(int.from_bytes(header) - LAST_FRAGMENT)
                if self.round_trip:
                    time.sleep(self.round_trip)
                with self._changed:
                    if connection not in self._connections:
                        break
                    self.calls.append(procedure := int.from_bytes(call[20:24]))
                    result = self._PROCEDURES[procedure](self, call[40:], connection)
                    if connection not in self._connections:
                        break
                reply = call[:4] + _numbers(1, 0, 0, 0, 0) + result
                connection.sendall(_numbers(LAST_FRAGMENT + len(reply)) + reply)
        with self._changed:
            self._connections.discard(connection)

    def _create_link(self, arguments, _):
        return _numbers(0 if _bytes_at(12, arguments) == b"inst0" else NO_SUCH_DEVICE, 1, 0, 65536)

    def _write(self, arguments, _):
        data = _bytes_at(16, arguments)
        if self.loses_a_write:
            return _numbers(0, len(data))
        if (taken := self.takes_bytes) is not None:
            self._partial, self.takes_bytes = self._partial + data[:taken], None
            return _numbers(IO_TIMEOUT, taken)
        self._partial += data
        if int.from_bytes(arguments[12:16]) & END_FLAG:
            message, self._partial = self._partial.removesuffix(b"\n"), b""
            self.received.append(message)
            self._input.append(message)
            self._work()
        return _numbers(0, len(data))

    def _read(self, arguments, connection):
        size, milliseconds = struct.unpack_from(">II", arguments, 4)
        if not self._output and self._rest is None:
            self.errors.append(-420)
        self._changed.wait_for(
            lambda: self._output or connection not in self._connections, milliseconds / 1000
        )
        if not self._output or connection not in self._connections:
            return _numbers(IO_TIMEOUT, 0, 0)
        data, ends = self._output.popleft()
        if len(data) > size:
            self._output.appendleft((data[size:], ends))
            data, ends = data[:size], False
        return _numbers(0, END_REASON * ends, len(data)) + data + bytes(-len(data) % 4)

    def _read_stb(self, *_):
        if self.loses_a_write:
            self.loses_a_write = False
            self.hang_up()
        if self.status == "deaf" and self._rest is not None:
            return _numbers(IO_TIMEOUT, 0)
        is_set = self.status != "blank" and bool(self._output)
        return _numbers(0 if self.status else NOT_SUPPORTED, MAV * is_set)

    def _clear(self, *_):
        if self.can_clear:
            self._empty()
        return _numbers(0 if self.can_clear else NOT_SUPPORTED)

    _PROCEDURES = {  # noqa: RUF012
        CREATE_LINK: _create_link,
        WRITE: _write,
        READ: _read,
        READ_STB: _read_stb,
        CLEAR: _clear,
        DESTROY_LINK: lambda *_: _numbers(0),
    }


def _numbers(*numbers):
    return struct.pack(f">{len(numbers)}I", *numbers)


def _bytes_at(at, arguments):
    return arguments[at + 4 :][: int.from_bytes(arguments[at : at + 4])]


if __name__ == "__main__":
    with Smu(status=sys.argv[1], round_trip=float(sys.argv[2])) as smu:
        print(smu.resource, flush=True)
        sys.stdin.read()
