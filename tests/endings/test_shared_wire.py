"""A half-duplex wire, on which frames that overlap destroy each other."""

import random
from contextlib import suppress
from dataclasses import dataclass

import pytest
import trio
from pymodbus.framer import FramerRTU
from trio.testing import memory_stream_pair

from tests.devices.wires import LINES, attempt, fake_device
from tests.endings.bench import RUNS
from trio_commands import CommandError
from trio_commands.devices import AwaitReply
from trio_commands.modbus import open_modbus
from trio_commands.testing import Delay, Drop, FakeDevice, Split

BYTE = 11 / 9600  # Seconds.
DRIVE, DEAD = 4, 9


@dataclass
class Frame:
    ends_at: float
    is_destroyed: bool = False


class Rs485:
    """Modbus units at 9600 baud, each of which thinks for a random time."""

    def __init__(self, nursery, chance):
        self.is_running, self.collisions = True, 0
        self._nursery, self._chance, self._last = nursery, chance, Frame(-1)

    async def connect(self):
        ours, self._stream = memory_stream_pair()
        self._nursery.start_soon(self._listen)
        return ours

    async def _listen(self):
        async for request in self._stream:
            self._nursery.start_soon(self._serve, request)

    def _occupy(self, data):
        frame = Frame(trio.current_time() + len(data) * BYTE)
        if trio.current_time() < self._last.ends_at:
            frame.is_destroyed = self._last.is_destroyed = True
            self.collisions += 1
        self._last = max(self._last, frame, key=lambda each: each.ends_at)
        return frame

    async def _serve(self, request):
        frame = self._occupy(request)
        await trio.sleep_until(frame.ends_at)
        if frame.is_destroyed or request[0] == DEAD:
            return
        if is_stop := request[:2] == bytes([DRIVE, 5]):
            self.is_running = False
        reply = (
            request[:6] if is_stop else request[:2] + bytes([2 * request[5]] + [0, 1] * request[5])
        )
        reply += FramerRTU.compute_CRC(reply).to_bytes(2, "big")
        await trio.sleep(self._chance.uniform(0.005, 0.05))
        frame = self._occupy(reply)
        for start in range(0, len(reply), 16):  # As a USB adapter hands them on.
            await trio.sleep(len(part := reply[start : start + 16]) * BYTE)
            with suppress(trio.BrokenResourceError):
                await self._stream.send_all(bytes(len(part)) if frame.is_destroyed else part)


async def poll(unit, count):
    while True:
        with suppress(CommandError):
            await unit.read_holding_registers(0, count)
        await trio.sleep(0.01)


async def exit_at_a_random_moment(chance, units):
    async def stop(bus):
        await bus.unit(DRIVE).write_coil(0, False)

    async with trio.open_nursery() as outside:
        wire = Rs485(outside, chance)
        options = {"watchdog": 0.2, "delay_before_next": 3.5 * BYTE, "on_close": stop}
        opening = open_modbus(wire.connect, mode="rtu", **options)
        with trio.CancelScope() as scope, suppress(ExceptionGroup):
            async with opening as bus, trio.open_nursery() as nursery:
                for address in units:
                    nursery.start_soon(poll, bus.unit(address), chance.randint(1, 20))
                await trio.sleep(chance.uniform(0, 0.35))
                chance.choice([scope.cancel, nursery.cancel_scope.cancel, lambda: 1 / 0])()
        outside.cancel_scope.cancel()
    return wire


@pytest.mark.parametrize("seed", range(4 * len(RUNS)))
@pytest.mark.long
async def test_every_exit_at_a_random_moment_of_polling_stops_the_drive_with_no_collision(seed):
    chance = random.Random(seed)
    for run in range(250):
        wire = await exit_at_a_random_moment(chance, [1, DRIVE, DEAD][: 1 + run % 3])
        assert (run, wire.is_running, wire.collisions) == (run, False, 0)


# The rules, one by one


@pytest.fixture
def wire(log):
    return FakeDevice(lambda request: log(request.decode()) or request + b" ok", LINES)


def bus(wire, **options):
    options = {"gap": 0.25, "resync": AwaitReply(lost_after=20), **options}
    return fake_device(wire, tag_of=lambda frame: frame[:1], **options)


async def give_up_on(device, wire, fault, **options):
    """Written at 1, and cancelled at 1.125."""
    await trio.sleep_until(1)
    wire.inject(fault)
    with trio.move_on_after(0.125):
        await device.request(b"1", **options)


@pytest.mark.parametrize(
    ("fault", "options", "written_at"),
    [
        (Delay(0.5), {}, 1.5),
        (Drop(), {}, 2),
        (Delay(0.5), {"delay_before_next": 0.25}, 1.75),
        (Split(2, 0.1875), {"delay_before_next": 0.25}, 1.4375),
        (Drop(), {"concurrency": 2}, 1.125),
    ],
)
async def test_a_cancelled_request_keeps_the_wire(wire, log, fault, options, written_at, caplog):
    async with bus(wire, **options) as device:
        await give_up_on(device, wire, fault)
        await device.request(b"2", watchdog=0.5)
    assert log[1:] == [("2", written_at)]


async def test_the_wait_lasts_at_most_recover_timeout(wire, log, caplog):
    async with bus(wire, recover_timeout=3) as device:
        await give_up_on(device, wire, Drop(), watchdog=60)
        await device.request(b"2")
    assert log[1:] == [("2", 4.125)]


async def test_no_request_is_written_while_a_late_reply_is_arriving(wire, log, nursery):
    async with bus(wire, delay_before_next=0.5) as device:
        await give_up_on(device, wire, Drop())
        await trio.sleep_until(5)
        for part in (b"1", b" ", b"o", b"k"):
            wire.emit_bytes(part)
            await trio.sleep(0.125)
            if part == b"1":
                second = attempt(nursery, device.request, b"2", watchdog=0.125)
        wire.emit_bytes(b"\n")
        await trio.sleep(1)
    assert (log[1:], second.value) == ([("2", 6)], b"2 ok")


@pytest.mark.parametrize(("start_within", "written_at"), [(0, 1.125), (0.25, 1.375), (5, 2)])
async def test_an_urgent_request_waits_within_start_within(
    wire, log, start_within, written_at, caplog
):
    async with bus(wire) as device:
        await give_up_on(device, wire, Drop())
        await device.request(b"2", urgent=True, start_within=start_within)
    assert log[1:] == [("2", written_at)]


@pytest.mark.parametrize(("watchdog", "written_at"), [(0.5, 1.5), (60, 3.125)])
async def test_on_close_waits_within_its_own_wait(wire, log, watchdog, written_at, caplog):
    async with bus(wire, watchdog=watchdog, on_close=lambda d: d.request(b"2")) as device:
        await give_up_on(device, wire, Drop())
    assert log[1:] == [("2", written_at)]


@pytest.mark.parametrize(
    ("first", "script", "written_at"),
    [
        ("keep-alive", [0.3, b"a1\n"], 0.41),
        ("request", [0.3, b"a1\n", 0.001, b"+event\n"], 0.41),
        ("request", [0.05, b"+event\n", 0.9, b"a", *[0.01, b"x"] * 20, b"\n"], 1.26),
        ("open-ended", [0.3, b"a1\n"], 0.41),
    ],
)
async def test_neither_a_keep_alive_nor_an_event_changes_when_the_wire_is_free(
    first, script, written_at, nursery
):
    async def play():
        for item in script:
            wire.emit_bytes(item) if isinstance(item, bytes) else await trio.sleep(item)

    times, resync = [], AwaitReply(lost_after=3)
    wire = FakeDevice(lambda request: times.append(trio.current_time()), LINES)
    options = {"tag_of": lambda frame: frame[:1], "is_event": lambda frame: frame[:1] == b"+"}
    async with fake_device(wire, resync=resync, delay_before_next=0.1, **options) as device:
        with trio.move_on_after(0.01):
            if first == "open-ended":
                async with device.exchange() as x:
                    await x.send(b"a")
                    await x.receive()
            await device.request(b"a")
        nursery.start_soon(play)
        if first == "keep-alive":
            await device.send_now(b"k")
        await device.send(b"b")
    assert times[-1] - times[0] == pytest.approx(written_at)
