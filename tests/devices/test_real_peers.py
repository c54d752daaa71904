"""pymodbus's server over TCP and a pty, and the Julabo bath of lewis, through a faulty proxy.

No test here races the clock. Watchdogs are too long to fire by themselves: the proxy fires one
once it holds the reply, and lets that go once the request has failed.
"""

import itertools
import struct
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import pytest
import trio

from simulators import HOST, julabo_bath, modbus_server
from simulators.rs485 import pty
from tests.devices.wires import needs_pty
from tests.modbus.units import MBAP, with_crc
from trio_commands import CommandTimeoutError, RecoveryError
from trio_commands.devices import (
    AwaitReply,
    Delimited,
    DeviceState,
    Marker,
    Reconnect,
    Serial,
    Sized,
    Tagged,
    open_device,
)

pytestmark = pytest.mark.real_time
PATIENT = {"watchdog": 60, "recover_timeout": 60}
# By request number. Where `lost_after` is short, no reply may be late: that is its promise.
LATE = {2: "late", 6: "late", 7: "late", 13: "split", 15: "event"}
LOST = {4: "lost", 15: "event", 17: "lost"}


class Proxy:
    """Spoils replies, and keeps their order, as a gateway would."""

    def __init__(self, framing, event):
        self.framing, self.event = framing, event
        self.requests = []
        self.inject(None)

    def inject(self, fault, time_out=None):
        """`time_out` is called once the next reply is held, which it is until `release` is set."""
        self.fault, self.time_out, self.release = fault, time_out, trio.Event()

    async def relay(self, client, server):
        async def until_broken(work):
            with suppress(trio.BrokenResourceError):
                await work(client, server)
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(until_broken, self.forward_requests)
            nursery.start_soon(until_broken, self.forward_replies)

    async def forward_requests(self, client, server):
        while data := await client.receive_some():
            self.requests.append(bytes(data))
            await server.send_all(data)

    async def forward_replies(self, client, server):
        decoder = self.framing.decoder()
        while data := await server.receive_some():
            for reply in map(self.framing.encode, decoder.feed(data)):
                fault, self.fault = self.fault, None
                if fault == "event":
                    await client.send_all(self.event)
                if fault == "split":
                    await client.send_all(reply[:3])
                    reply = reply[3:]
                if fault in ("late", "split", "lost"):
                    self.time_out()
                    await self.release.wait()
                if fault == "lost":
                    continue
                await client.send_all(reply)


@asynccontextmanager
async def listening(proxy, connect_upstream):
    async def serve(client):
        with suppress(OSError):
            async with await connect_upstream() as server:
                await proxy.relay(client, server)

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, serve, 0, host=HOST))
        yield partial(trio.open_tcp_stream, HOST, listener.socket.getsockname()[1])
        nursery.cancel_scope.cancel()


async def ask_twenty(ask, device, proxy, faults):
    """`ask(n)` says whether it got the right answer. Just the spoilt ones must fail."""
    failed = []
    for n in range(20):
        try:
            async with device.processor.exclusive(watchdog=60) as command:
                proxy.inject(faults.get(n), time_out=partial(command.reset_watchdog, 0.001))
                assert await ask(n), f"request {n} got a wrong answer"
        except CommandTimeoutError:
            failed.append(n)
            proxy.release.set()
    assert failed == sorted(n for n, fault in faults.items() if fault != "event")
    assert [await device.events.receive()] == list(proxy.framing.decoder().feed(proxy.event))


class Modbus:
    """The least of a driver, since `open_modbus` leaves no choice of `resync`."""

    def __init__(self, device):
        self.device, self.ids = device, itertools.count()

    async def read(self, register):
        request = struct.pack(">HHHBBHH", next(self.ids), 0, 6, 1, 3, register, 1)
        reply = await self.device.request(request, accept=lambda frame: frame[:2] == request[:2])
        return int.from_bytes(reply[9:])


async def test_modbus_tcp_with_tagged(caplog):
    async def ask(register):
        return await plc.read(register) == register

    proxy = Proxy(MBAP, event=b"\xff\xff\0\0\0\1!")
    async with (
        modbus_server() as port,
        listening(proxy, partial(trio.open_tcp_stream, HOST, port)) as connect,
        open_device(
            connect, MBAP, resync=Tagged(), is_event=proxy.event.__eq__, **PATIENT
        ) as device,
    ):
        plc = Modbus(device)
        await ask_twenty(ask, device, proxy, LATE | LOST)
    assert max(Counter(proxy.requests).values()) == 1


@pytest.mark.parametrize("resync", [Tagged(), Reconnect(), AwaitReply(lost_after=1)])
async def test_the_peer_is_killed_and_restarted_under_fifteen_requests(resync, caplog):
    async def read(register):
        try:
            results[register] = await plc.read(register)
        except trio.BrokenResourceError:
            results[register] = "broken"

    async def upstream():
        await is_up.wait()
        return await trio.open_tcp_stream(HOST, port)

    results, proxy, is_up = {}, Proxy(MBAP, event=b""), trio.Event()
    is_up.set()
    async with AsyncExitStack() as first, AsyncExitStack() as second:
        port = await first.enter_async_context(modbus_server())
        async with (
            listening(proxy, upstream) as connect,
            open_device(connect, MBAP, resync=resync, **PATIENT) as device,
            trio.open_nursery() as nursery,
        ):
            plc = Modbus(device)
            nursery.start_soon(read, 999)
            while not proxy.requests:
                await trio.sleep(0.001)
            for register in range(15):
                nursery.start_soon(read, register)
            is_up = trio.Event()
            await first.aclose()
            port = await second.enter_async_context(modbus_server())
            is_up.set()
    assert results == {999: "broken"} | {register: register for register in range(15)}
    assert len(proxy.requests) == len(set(proxy.requests)) == 16


async def test_by_default_a_reply_owed_by_a_killed_peer_holds_the_line_until_the_users_word(caplog):
    async def upstream():
        return await trio.open_tcp_stream(HOST, ports[-1])

    proxy = Proxy(MBAP, event=b"")
    proxy.inject("lost", time_out=(is_held := trio.Event()).set)
    async with modbus_server() as spare_port, AsyncExitStack() as first:
        ports = [await first.enter_async_context(modbus_server())]
        async with (
            listening(proxy, upstream) as connect,
            open_device(connect, MBAP, watchdog=60, recover_timeout=0.2) as device,
        ):
            plc = Modbus(device)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(expect, trio.BrokenResourceError, plc.read, 1)
                await is_held.wait()
                ports.append(spare_port)
                await first.aclose()
                proxy.release.set()
            await device.wait_for(DeviceState.OUT_OF_STEP)
            with pytest.raises(RecoveryError, match="still owed"):
                await plc.read(2)
            assert len(proxy.requests) == 1
            device.assume_in_sync()
            await device.wait_for(DeviceState.READY)
            assert await plc.read(3) == 3


async def expect(error, fn, *args):
    with pytest.raises(error):
        await fn(*args)


RTU = Sized(
    lambda buffer: 5 + buffer[2] if len(buffer) > 2 else None,
    check=lambda frame: with_crc(frame[:-2]) == frame,
)


def rtu_read(register):
    return with_crc(struct.pack(">BBHH", 1, 3, register, 1))


def rtu_reply(value):
    return with_crc(struct.pack(">BBBH", 1, 3, 2, value))


@pytest.fixture
async def serial_line(nursery):
    """A null modem of two ptys, with pymodbus's RTU server on one and the proxy between."""

    proxy = Proxy(RTU, event=with_crc(b"\xff\x03\x00"))
    async with pty() as (ours, our_port), pty() as (theirs, their_port), modbus_server(their_port):
        proxy.connect, proxy.unplug = Serial(our_port, baudrate=115200), ours.aclose
        nursery.start_soon(relay_until_unplugged, proxy, ours, theirs)
        yield proxy


async def relay_until_unplugged(proxy, ours, theirs):
    try:
        await proxy.relay(ours, theirs)
    except* trio.ClosedResourceError:
        pass


def rtu_marker():
    registers = itertools.count(500)
    return Marker(lambda: (rtu_read(nonce := next(registers)), rtu_reply(nonce).__eq__))


@needs_pty
@pytest.mark.parametrize(
    ("resync", "faults"),
    [(AwaitReply(), LATE), (AwaitReply(lost_after=0.1), LOST), (rtu_marker(), LATE | LOST)],
)
async def test_modbus_rtu_on_a_pty(serial_line, resync, faults, caplog):
    async def ask(register):
        return await device.request(rtu_read(register)) == rtu_reply(register)

    is_event = serial_line.event.__eq__
    async with open_device(
        serial_line.connect, RTU, resync=resync, is_event=is_event, **PATIENT
    ) as device:
        await ask_twenty(ask, device, serial_line, faults)
    assert max(Counter(serial_line.requests).values()) == 1


@needs_pty
async def test_a_serial_port_that_dies_is_a_broken_resource(serial_line, nursery, caplog):
    async def unplug():
        await is_held.wait()
        await serial_line.unplug()

    serial_line.inject("lost", time_out=(is_held := trio.Event()).set)
    async with open_device(serial_line.connect, RTU, **PATIENT) as device:
        nursery.start_soon(unplug)
        with pytest.raises(trio.BrokenResourceError):
            await device.request(rtu_read(7))


@needs_pty
async def test_the_plain_lock_and_timeout_driver_gives_wrong_answers(serial_line, caplog):
    async def read(register):
        async with lock:
            with trio.CancelScope() as timeout:
                serial_line.inject("late" if register == 2 else None, time_out=timeout.cancel)
                await port.send_all(rtu_read(register))
                return await port.receive_some(7)
            serial_line.release.set()

    lock = trio.Lock()
    async with await serial_line.connect() as port:
        replies = [await read(register) for register in range(4)]
    assert replies == [rtu_reply(0), rtu_reply(1), None, rtu_reply(2)]


@pytest.mark.parametrize(
    ("resync", "faults"), [(AwaitReply(), LATE), (AwaitReply(lost_after=0.1), LOST)]
)
async def test_the_julabo_bath(resync, faults, caplog):
    known = [(b"IN_SP_01", b"100.0"), (b"IN_SP_02", b"0.0"), (b"IN_PV_01", b"26.0")]

    async def ask(n):
        request, reply = known[n % 3]
        return await bath.request(request) == reply

    proxy = Proxy(Delimited(b"\r\n"), event=b"!ALARM\r\n")
    async with (
        julabo_bath() as upstream,
        listening(proxy, upstream) as connect,
        open_device(
            connect,
            Delimited(b"\r\n", send=b"\r"),
            resync=resync,
            is_event=lambda frame: frame.startswith(b"!"),
            **PATIENT,
        ) as bath,
    ):
        assert b"JULABO" in await bath.request(b"VERSION")
        await ask_twenty(ask, bath, proxy, faults)
    assert len(proxy.requests) == 21
