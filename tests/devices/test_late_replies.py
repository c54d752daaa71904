"""Replies that outlast their device, and gateways that serve requests in turn."""

import math
import os
import time
from contextlib import suppress

import pytest
import trio
from trio.testing import MockClock

from trio_commands import CommandTimeoutError, RecoveryError
from trio_commands.devices import TCP, AwaitReply, Delimited, Serial, Tagged, open_device
from trio_commands.testing import Delay, Disconnect, Drop, FakeDevice

LINES = Delimited(b"\n")


class Wire:
    """Its replies go to whoever is connected by then, as on a serial port."""

    def __init__(self, nursery, delay):
        self.nursery, self.delay, self.heard = nursery, delay, []

    async def connect(self):
        ours, self.theirs = trio.testing.memory_stream_pair()
        self.nursery.start_soon(self.serve, self.theirs)
        return ours

    async def serve(self, stream):
        with suppress(trio.BrokenResourceError):
            async for request in stream:
                self.heard.append((request.strip(), trio.current_time()))
                self.nursery.start_soon(self.answer, request)

    async def answer(self, request):
        await trio.sleep(self.delay)
        with suppress(trio.BrokenResourceError):
            await self.theirs.send_all(request)


def opened(connect, lost_after=3, **options):
    resync = AwaitReply(lost_after=lost_after)
    return open_device(connect, LINES, watchdog=2, gap=0, resync=resync, **options)


async def give_up_on(request, connect, **options):
    with trio.move_on_after(0.25):
        async with opened(connect, **options) as device:
            await device.request(request)


@pytest.mark.parametrize("options", [{}, {"tag_of": lambda frame: frame[0]}])
async def test_the_next_opener_waits_for_the_reply_that_a_cancelled_block_left(nursery, options):
    wire = Wire(nursery, delay=1)
    await give_up_on(b"a1", wire.connect, **options)
    await give_up_on(b"a2", wire.connect, **options)  # It passes the debt on in turn.
    assert trio.current_time() == 0.5
    async with opened(wire.connect, **options) as device:
        assert await device.request(b"a3") == b"a3"
    assert wire.heard == [(b"a1", 0), (b"a3", 1)]


async def test_an_inherited_debt_holds_up_only_its_own_tag_and_ends_when_it_would_have(nursery):
    wire, options = Wire(nursery, delay=math.inf), {"tag_of": lambda frame: frame[0]}
    await give_up_on(b"a1", wire.connect, **options)
    wire.delay = 0
    async with opened(wire.connect, **options) as device:
        await device.request(b"b1")
        await device.request(b"a2")
    assert wire.heard == [(b"a1", 0), (b"b1", 0.25), (b"a2", 3)]


async def test_the_reply_of_an_exchange_is_awaited_for_all_its_time(nursery):
    wire = Wire(nursery, delay=1)
    with trio.move_on_after(0.25):
        async with opened(wire.connect) as device, device.exchange() as x:
            await x.send(b"a1", is_last=bool)
            await x.receive()
    async with opened(wire.connect) as device:
        assert await device.request(b"a2") == b"a2"
    assert wire.heard == [(b"a1", 0), (b"a2", 3)]


@pytest.mark.parametrize(("first", "second"), [({"watchdog": math.inf}, 3), ({}, math.inf)])
async def test_neither_owner_can_lose_a_debt_by_having_no_limit(nursery, first, second):
    wire = Wire(nursery, delay=1)
    with trio.move_on_after(0.25):
        async with opened(wire.connect) as device:
            await device.request(b"a1", **first)
    async with opened(wire.connect, lost_after=second) as device:
        assert await device.request(b"a2") == b"a2"
    assert wire.heard == [(b"a1", 0), (b"a2", 1)]


async def test_the_tail_of_an_event_does_not_pay_an_inherited_debt(nursery):
    wire, options = Wire(nursery, delay=1), {"is_event": lambda frame: frame.startswith(b"EVT")}
    with trio.move_on_after(0.25):
        async with opened(wire.connect, **options) as device:
            nursery.start_soon(say_later, wire, 0.1, b"EVT 2")
            nursery.start_soon(say_later, wire, 0.5, b"1.5\n")
            await device.request(b"a1")
    async with opened(wire.connect, **options) as device:
        assert await device.request(b"a2") == b"a2"


async def say_later(wire, delay, data):
    await trio.sleep(delay)
    await wire.theirs.send_all(data)


@pytest.mark.parametrize("case", ["another wire", "no lost_after", "expired"])
async def test_no_other_debt_is_inherited(nursery, case):
    wire = Wire(nursery, delay=math.inf)
    await give_up_on(b"a1", wire.connect, lost_after=math.inf if case == "no lost_after" else 3)
    await trio.sleep(9 if case == "expired" else 0)
    wire = Wire(nursery, delay=0) if case == "another wire" else wire
    wire.delay, start = 0, trio.current_time()
    async with opened(wire.connect) as device:
        await device.request(b"a2")
    assert trio.current_time() == start


@pytest.mark.parametrize("is_real", [True, False])
def test_debts_pass_between_runs_only_on_the_real_clock(is_real):
    async def connect():
        return await FakeDevice(replies.get, LINES).connect()

    async def ask():
        async with opened(connect, lost_after=1) as device:
            await device.request(b"next")
        return time.monotonic() - began if is_real else trio.current_time()

    async def leave_a_debt():
        with trio.CancelScope() as scope:
            async with opened(connect, lost_after=1) as device:
                await device.request(b"never", before_write=lambda: set_deadline(scope))

    def set_deadline(scope):
        scope.deadline = trio.current_time() + 0.1

    replies, began = {b"next": b"ok"}, time.monotonic()
    trio.run(leave_a_debt, clock=None if is_real else MockClock(autojump_threshold=0))
    took = trio.run(ask, clock=None if is_real else MockClock(autojump_threshold=0))
    assert took >= 1 if is_real else took == 0


def in_turn(fake, **options):
    return open_device(fake.connect, LINES, watchdog=1, resync=Tagged(lost_after=9), **options)


async def ask(device, id, **options):
    return await device.request(id, accept=id.__eq__, **options)


async def times_out(device, id):
    with pytest.raises(CommandTimeoutError):
        await ask(device, id)


@pytest.mark.parametrize(("fault", "goes_at"), [(Delay(4), 4), (Drop(), 9)])
async def test_with_ids_an_ordinary_request_waits_for_the_reply_or_for_lost_after(fault, goes_at):
    async with in_turn(fake := FakeDevice(bytes, LINES)) as device:
        fake.inject(fault)
        await times_out(device, b"1")
        assert await ask(device, b"2") == b"2"
    assert trio.current_time() == goes_at


async def test_with_ids_a_long_watchdog_does_not_make_the_wait_longer():
    async with in_turn(fake := FakeDevice(bytes, LINES)) as device:
        fake.inject(Drop())
        with trio.move_on_after(1):
            await ask(device, b"1", watchdog=math.inf)
        await ask(device, b"2")
    assert trio.current_time() == 9


async def test_an_urgent_request_goes_at_once_and_is_confirmed_and_closing_waits_for_nothing():
    fake = FakeDevice(bytes, LINES)
    async with in_turn(fake, on_close=lambda device: ask(device, b"off")) as device:
        fake.inject(Drop())
        await times_out(device, b"1")
        assert await ask(device, b"stop", urgent=True) == b"stop"
    assert (trio.current_time(), fake.received) == (1, [b"1", b"stop", b"off"])


async def test_on_close_is_tried_again_without_waiting_for_its_own_missing_reply():
    fake, ids = FakeDevice(bytes, LINES), iter([b"1", b"2"])
    async with in_turn(fake, on_close=lambda device: ask(device, next(ids))):
        fake.inject(Drop())
    assert (trio.current_time(), fake.received) == (1, [b"1", b"2"])


async def test_an_urgent_request_cancels_no_read(nursery):
    async with in_turn(fake := FakeDevice(bytes, LINES)) as device:
        fake.inject(Delay(0.5))
        read = await device.processor.enqueue(ask, device, b"read")
        await trio.sleep(0.25)
        await ask(device, b"stop", urgent=True)
    assert read.unwrap() == b"read"


async def test_the_debt_ends_when_the_server_hangs_up_but_not_when_we_do(caplog):
    async with in_turn(fake := FakeDevice(bytes, LINES)) as device:
        fake.inject(Disconnect())
        with pytest.raises(trio.BrokenResourceError):
            await ask(device, b"1")
        await ask(device, b"2")
        assert trio.current_time() == 0.1  # The pause before a new connection.
        fake.inject(Drop())
        await times_out(device, b"3")
        device.reconnect()
        await ask(device, b"4")
        assert trio.current_time() == 9.1


def test_waiting_for_a_reply_is_refused_with_concurrency():
    with pytest.raises(ValueError, match="needs concurrency=1"):
        in_turn(FakeDevice(bytes, LINES), concurrency=2)


@pytest.mark.parametrize(("options", "opens_at"), [({}, 0), ({"is_reset": b"boot".__eq__}, 0.05)])
async def test_with_ids_opening_listens_only_for_a_banner(options, opens_at):
    async with in_turn(FakeDevice(bytes, LINES), **options):
        assert trio.current_time() == opens_at


async def test_calls_fail_at_once_while_a_third_reply_in_a_row_is_missing(nursery):
    async def queued_behind_it():
        await trio.sleep(1)
        with pytest.raises(RecoveryError, match="lost 2 replies in a row"):
            await device.request(b"a")
        assert trio.current_time() == 8

    async with opened(FakeDevice({}.get, LINES).connect, tag_of=bytes) as device:
        for attempt in range(3):
            if attempt == 2:
                await trio.sleep_until(6)
                nursery.start_soon(queued_behind_it)
            with pytest.raises(CommandTimeoutError):
                await device.request(b"a")
        await trio.sleep(0.5)


@pytest.mark.parametrize(("port", "asked_at"), [(502, 1), (503, 0.25)])
async def test_a_wire_is_known_by_its_address(nursery, monkeypatch, port, asked_at):
    wire = Wire(nursery, delay=1)
    monkeypatch.setattr(TCP, "__call__", lambda _: wire.connect())
    await give_up_on(b"a1", TCP("127.0.0.1", 502))
    wire.delay = 0
    async with opened(TCP("127.0.0.1", port)) as device:
        assert await device.request(b"a2") == b"a2"
    assert wire.heard == [(b"a1", 0), (b"a2", asked_at)]


@pytest.mark.skipif(os.name != "posix", reason="makes a symbolic link")
@pytest.mark.parametrize(("name", "asked_at"), [("ttyUSB0", 1), ("by-id", 1), ("ttyUSB1", 0.25)])
async def test_a_serial_port_is_known_by_its_path(nursery, monkeypatch, tmp_path, name, asked_at):
    wire = Wire(nursery, delay=1)
    monkeypatch.setattr(Serial, "__call__", lambda _: wire.connect())
    (tmp_path / "by-id").symlink_to(tmp_path / "ttyUSB0")
    await give_up_on(b"a1", Serial(tmp_path / "ttyUSB0", baudrate=9600))
    wire.delay = 0
    async with opened(Serial(tmp_path / name, baudrate=19200)) as device:
        assert await device.request(b"a2") == b"a2"
    assert wire.heard == [(b"a1", 0), (b"a2", asked_at)]
