"""An instrument in memory that works through its messages in order, as a real one does."""

from collections import deque
from contextlib import asynccontextmanager

import trio

from trio_commands.devices import Delimited
from trio_commands.scpi import open_instrument
from trio_commands.testing import FakeDevice

IDENTITY = "ACME,Meter,7,1.0"
ID = IDENTITY.encode()


class Meter:
    """`ECHO? x` answers x, and `ECHO? x,3` takes 3 s over it. What it does not know, it ignores.

    Each of `replies` is the bytes on the wire for one message, or a function that gives them.
    """

    def __init__(self, replies=(), *, terminator=b"\n", latency=0, gateway=False):
        self.replies = {b"*IDN?": ID + terminator, **dict(replies)}
        self.wire = FakeDevice(self._take, Delimited(terminator))
        self.latency = latency
        self.is_deaf = False  # Switched off behind a gateway.
        self.discards_unread = False  # A new message interrupts a query: error -410.
        self.echo = None  # What it ends each echo with. An echo passes the replies that it owes.
        self.watch = lambda message: None
        self._terminator, self._is_gateway = terminator, gateway
        self._work = deque()
        self._changed = trio.Event()
        self._listeners = trio.lowlevel.ParkingLot()

    @property
    def messages(self):
        return [message for message in self.wire.received if message != b"*IDN?"]

    @property
    def probes(self):
        return self.wire.received.count(b"*IDN?")

    @asynccontextmanager
    async def open(self, **options):
        try:
            async with trio.open_nursery() as nursery:
                self._nursery = nursery
                nursery.start_soon(self._serve)
                async with open_instrument(self._connect, **options) as instrument:
                    yield instrument
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as group:
            [error] = group.exceptions
            raise error from error.__cause__

    def owe(self, data, seconds):
        start = max(trio.current_time(), self._work[-1][0] if self._work else 0)
        self._work.append((start + seconds, data))
        self._changed.set()

    async def hear(self):
        await self._listeners.park()

    def forget(self):
        self._work.clear()

    def hang_up(self):
        self.wire.power_off()
        self.wire.power_on()

    async def _connect(self):
        if not self._is_gateway:
            self.forget()
        return await self.wire.connect()

    def _take(self, message):
        self._listeners.unpark_all()
        self.watch(message)
        if self.is_deaf:
            return
        if self.echo is not None:
            self._nursery.start_soon(self._send_echo, message + self.echo)
        if self.discards_unread:
            self.forget()
        reply, seconds = self.replies.get(message), b""
        if message.startswith(b"ECHO? "):
            text, _, seconds = message.removeprefix(b"ECHO? ").partition(b",")
            reply = text + self._terminator
        if reply is not None:
            self.owe(reply() if callable(reply) else reply, self.latency + float(seconds or 0))

    async def _send_echo(self, data):
        await trio.sleep(0.004)
        self.wire.emit_bytes(data)

    async def _serve(self):
        while True:
            while self._work and self._work[0][0] <= trio.current_time():
                self.wire.emit_bytes(self._work.popleft()[1])
            self._changed = trio.Event()
            with trio.move_on_at(self._work[0][0] if self._work else float("inf")):
                await self._changed.wait()


async def give_up_after(seconds, call, *args, **options):
    with trio.move_on_after(seconds) as scope:
        await call(*args, **options)
    assert scope.cancelled_caught
