"""One peer behind each kind of wire, so that the same test runs on them all.

In memory the clock is virtual, and times are exact. On the others the machine may stall at any
moment. So a request that must succeed is `PATIENT`, one that must time out is made to, and only
lower bounds on time are checked.
"""

import math
import os
import select
import socket
import ssl
import time
from contextlib import contextmanager, suppress
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import trio
import trustme
from trio.testing import lockstep_stream_pair, memory_stream_pair

from trio_commands import CommandTimeoutError, State
from trio_commands.devices import TCP, Delimited, Serial, open_device
from trio_commands.devices._io import serial_streams
from trio_commands.testing import Drop

LINES = Delimited(b"\n")
PATIENT = 30
GONE = trio.BrokenResourceError, trio.ClosedResourceError
needs_pty = pytest.mark.skipif(not hasattr(os, "openpty"), reason="needs a pty")
REAL = pytest.mark.real_time
MARKS = {"memory": [], "tcp": [REAL], "tls": [REAL], "pty": [REAL, needs_pty]}
MARKS["pty_with_threads"] = [*MARKS["pty"], pytest.mark.long]  # The stream that Windows has.


def wires(*kinds):
    """All kinds, if none is named. `"pty"` stands for both kinds of serial stream."""
    chosen = [kind for kind in MARKS if not kinds or kind.startswith(kinds)]
    return [pytest.param(kind, marks=MARKS[kind]) for kind in chosen]


def only_on(*kinds):
    return pytest.mark.parametrize("peer", wires(*kinds), indirect=True)


def is_event(frame):
    return frame.startswith(b"EVT")


def echoing(request):
    """`x` gets `re:x`. A test answers `!x` by hand, or not at all, and `OFF` has no reply."""
    return None if request.startswith((b"!", b"OFF")) else b"re:" + request


async def ask(device, payload, **options):
    return await device.request(payload, **{"watchdog": PATIENT, **options})


async def assert_in_step(device, count=5):
    """One wrong frame shifts all later replies, so it takes a run of requests to see it."""
    numbers = [b"%d" % number for number in range(count)]
    assert [await ask(device, n) for n in numbers] == [b"re:" + n for n in numbers]


async def until(condition):
    with trio.fail_after(PATIENT):
        while not condition():
            await trio.sleep(0.005)


def write_now(stream, data):
    """Write to a pty or a socket, with no chance for a task to run."""
    if isinstance(stream, trio.SocketStream):  # On Windows, `os.write` takes no socket.
        sock = stream.socket
        with socket.fromfd(sock.fileno(), sock.family, sock.type) as twin:
            twin.setblocking(False)
            twin.send(data)
    else:
        os.write(stream.fileno(), data)


@cache
def tls_contexts():
    """A client's, and that of a server which it trusts."""
    authority = trustme.CA()
    client, server = ssl.create_default_context(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.configure_trust(client)
    authority.issue_cert("127.0.0.1").configure_cert(server)
    return client, server


class Pty:
    """The device's end of a serial line. The port at `path` can be opened again and again."""

    def __init__(self):
        import tty

        master, self.slave = os.openpty()
        tty.setraw(self.slave)
        self.path = os.ttyname(self.slave)
        self.stream = trio.lowlevel.FdStream(master)

    def close(self):
        if self.stream.fileno() != -1:
            self.stream.close()
            os.close(self.slave)


class _Valve(trio.abc.Stream):
    """Can hold back what is written. It lies below TLS, so it holds whole records."""

    def __init__(self, stream):
        self.stream, self.held = stream, None

    async def send_all(self, data):
        if self.held is None:
            await self.stream.send_all(data)
        else:
            self.held += data

    async def receive_some(self, max_bytes=None):
        return await self.stream.receive_some(max_bytes)

    async def wait_send_all_might_not_block(self):
        await self.stream.wait_send_all_might_not_block()

    async def aclose(self):
        await self.stream.aclose()


class Peer:
    """A device behind a gateway: it outlives connections, and writes to the newest."""

    def __init__(self, kind, nursery):
        self.kind = kind
        self.is_virtual = kind == "memory"
        self.second = 1 if self.is_virtual else 0.1  # What tests count their times in.
        self.framing, self.respond = LINES, echoing
        self.waiting = b""  # What the next connection finds there already.
        self.is_offline = False
        self.has_buffer = True  # In memory. The kernel always has one.
        self.read_size, self.read_pause = 65536, 0
        self.on_open = None
        self.received, self.bytes_received = [], 0
        self.attempts, self.streams = [], []  # When `connect` was called, and what it returned.
        self.endings = []  # For each connection that the driver ended, None or the error.
        self.writing = trio.StrictFIFOLock()
        self._nursery, self._news = nursery, trio.Event()
        self._decoder = self._pty = self._valve = self._stream = None

    def open(self, framing=LINES, **options):
        patience = 5 if self.is_virtual else PATIENT
        defaults = {"watchdog": self.second, "recover_timeout": patience}
        return open_device(self.connect, framing, **{**defaults, **options})

    # What the peer does

    async def write(self, data):
        async with self.writing:
            await self.write_part(data)

    async def write_part(self, data):
        """For a task that holds `writing`."""
        with suppress(*GONE):
            await self._stream.send_all(data)

    async def write_later(self, data, seconds, task_status=trio.TASK_STATUS_IGNORED):
        """As in a device that is busy, other replies wait behind it."""
        async with self.writing:
            task_status.started()
            await trio.sleep(seconds * self.second)
            await self.write_part(data)

    async def prepare(self, *chunks):
        """Returns a function that makes these writes arrive, with no chance for a task to run."""

        def arrive():
            if self.is_virtual:
                self.streams[-1].receive_stream.put_data(data)
            else:
                write_now(self._valve.stream, data)
            if self._pty is not None:  # The kernel passes a pty's bytes on a moment later.
                select.select([self._pty.slave], [], [], 1)

        self._valve.held = data = bytearray()
        for chunk in chunks:
            await self.write(chunk)
        self._valve.held = None
        return arrive

    def hang_up(self):
        """At once. On a pty, this is pulling the adapter's plug."""
        if self._pty is not None:
            self._pty.close()
            self._pty = None
        elif self._valve is not None and self.kind in ("tcp", "tls"):
            self._valve.stream.socket.close()
        elif self._valve is not None and self.is_virtual:
            self._valve.stream.send_stream.close()
            self._valve.stream.receive_stream.close()

    # What tests do

    async def hears(self, request):
        with trio.fail_after(PATIENT):
            while request not in self.received:
                await self._news.wait()

    async def abandon(self, call, payload, *args, **options):
        """Cancel `call(payload)` once the peer has the payload."""
        options = {"watchdog": self.second if self.is_virtual else PATIENT, **options}
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: call(payload, *args, **options))
            await self.hears(payload)
            nursery.cancel_scope.cancel()

    async def time_out(self, device, payload, **options):
        """The error of a request whose watchdog ends a `second` after the peer has it."""

        async def expire():
            await self.hears(payload)
            await trio.sleep(self.second)
            [command] = [c for c in commands if c.state is State.RUNNING][-1:]
            command.reset_watchdog(0)

        commands = []
        remove = device.processor.add_listener(commands.append)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(expire)
            try:
                await ask(device, payload, **options)
            except CommandTimeoutError as error:
                return error
            finally:
                remove()
                nursery.cancel_scope.cancel()

    def stall(self, seconds):
        """Block the loop."""
        (trio.lowlevel.current_clock().jump if self.is_virtual else time.sleep)(seconds)

    def has_taken(self, seconds, since):
        elapsed = trio.current_time() - since
        return elapsed == pytest.approx(seconds) if self.is_virtual else elapsed >= seconds * 0.99

    # Connections

    async def connect(self):
        self.attempts.append(trio.current_time())
        await trio.lowlevel.checkpoint()
        if self.is_offline:
            raise ConnectionRefusedError("the peer is offline")
        with trio.CancelScope(shield=True):
            ours = await getattr(self, f"_connect_{self.kind}")()
            self.streams.append(ours)
            waiting, self.waiting = self.waiting, b""
            if waiting:
                await self.write_part(waiting)
        if self.on_open is not None:
            self._nursery.start_soon(self.on_open)
        return ours

    async def _connect_memory(self):
        ours, theirs = (memory_stream_pair if self.has_buffer else lockstep_stream_pair)()
        self._valve = _Valve(theirs)
        self._serve(self._valve)
        return ours

    async def _connect_tcp(self):
        ours = await self._dial()
        self._serve(self._valve)
        return ours

    async def _connect_tls(self):
        client, server = tls_contexts()
        ours = trio.SSLStream(await self._dial(), client, server_hostname="127.0.0.1")
        theirs = trio.SSLStream(self._valve, server, server_side=True)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ours.do_handshake)
            nursery.start_soon(theirs.do_handshake)
        self._serve(theirs)
        return ours

    async def _connect_pty(self):
        if self._pty is None:
            self._pty = Pty()
            self._valve = _Valve(self._pty.stream)
            self._serve(self._valve)
        return await Serial(self._pty.path, baudrate=4_000_000)()

    async def _connect_pty_with_threads(self):
        with patch.object(serial_streams, "FdStream", None):
            return await self._connect_pty()

    async def _dial(self):
        with trio.socket.socket() as listener:
            if self.read_pause:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
            await listener.bind(("127.0.0.1", 0))
            listener.listen()
            ours = await TCP(*listener.getsockname())()
            self._valve = _Valve(trio.SocketStream((await listener.accept())[0]))
        return ours

    def _serve(self, stream):
        self._stream = stream
        self._decoder = self._decoder or self.framing.decoder()
        self._nursery.start_soon(self._answer_all, stream, self._valve)

    async def _answer_all(self, stream, valve):
        try:
            while data := await stream.receive_some(self.read_size):
                self.bytes_received += len(data)
                if self.kind == "pty_with_threads" and len(data) < 256 and not self.read_pause:
                    await self._let_write_end()
                for request in list(self._decoder.feed(data)):
                    await self._answer(request)
                if self.read_pause:
                    await trio.sleep(min(self.read_pause, 1e6))
            self.endings.append(None)
        except GONE as error:
            self.endings.append(error)
        finally:
            await trio.aclose_forcefully(valve)

    async def _let_write_end(self):
        """Until its thread has reported, even a whole write counts as cut if we hang up."""
        with trio.move_on_after(5):
            while self.streams[-1]._output_lock.locked():
                await trio.sleep(0.001)

    async def _answer(self, request):
        self.received.append(request)
        self._news.set()
        self._news = trio.Event()
        if (reply := self.respond(request)) is not None:
            await self.write(self.framing.encode(reply))

    def stop_reading_after_a_little(self):
        self.has_buffer, self.read_size, self.read_pause = False, 16, math.inf


# For tests in virtual time, with a `FakeDevice`


def fake_device(wire, framing=LINES, **options):
    return open_device(wire.connect, framing, **{"watchdog": 1, **options})


@contextmanager
def takes(seconds):
    start = trio.current_time()
    yield
    assert trio.current_time() - start == pytest.approx(seconds)


def attempt(nursery, call, *args, **options):
    """Start a call. The result tells how and when it has ended."""

    async def run():
        try:
            ending.value = await call(*args, **options)
        except Exception as error:
            ending.error, ending.type = error, type(error)
        ending.after = round(trio.current_time() - start, 6)

    ending = SimpleNamespace(value=None, error=None, type=None, after=None)
    start = trio.current_time()
    nursery.start_soon(run)
    return ending


async def lose(device, wire, fault=None, payload=b"a", **options):
    """Have a request time out."""
    wire.inject(fault or Drop())
    with pytest.raises(CommandTimeoutError) as caught:
        await device.request(payload, **options)
    return caught.value
