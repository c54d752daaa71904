"""RTU and ASCII: time on the wire, the ends of frames, slow replies, and broadcasts."""

import os
from contextlib import suppress
from functools import partial

import pytest
import trio
from pytest import approx

from tests.devices.wires import needs_pty
from tests.modbus.test_calls import READS, call
from tests.modbus.units import SERIAL_MODES, Units, with_crc, wrap
from trio_commands import CommandError, CommandTimeoutError, RecoveryError
from trio_commands.devices import Serial, Sized
from trio_commands.modbus import ModbusError, open_modbus
from trio_commands.testing import Delay, FakeDevice, Split


@pytest.fixture(params=SERIAL_MODES)
def mode(request):
    return request.param


@pytest.fixture
def units(mode):
    return Units(mode)


# Time


@pytest.mark.parametrize(("baudrate", "pause"), [(9600, 35 / 9600), (115200, 0.00175)])
@pytest.mark.parametrize(
    "options", [{}, {"urgent": True}, {"delay_before_next": 0}, {"preempt": True}], ids=str
)
async def test_the_pause_between_frames_comes_from_the_baud_rate(units, baudrate, pause, options):
    async def read_twice(bus):
        for address in (1, 2):
            await bus.unit(address).read_coils(0, 1, **options)

    async with units.open(baudrate, on_close=read_twice) as bus:
        await read_twice(bus)
    assert [at - units.times[0] for at in units.times] == approx([n * pause for n in range(4)])


async def test_a_longer_pause_may_be_given(units):
    async with units.open(9600, delay_before_next=0.25) as bus:
        for _ in range(2):
            await bus.unit(1).read_coils(0, 1)
    assert units.times[1] - units.times[0] == approx(0.25)


@pytest.mark.parametrize("options", [{}, {"watchdog": 0.5}])
async def test_a_watchdog_is_longer_by_the_time_on_the_wire(units, options):
    size = {"rtu": 8 + 255, "ascii": 17 + 511}[units.mode]
    async with units.open(1200) as bus:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(9).read_holding_registers(0, 125, **options)
        assert trio.current_time() - units.times[0] == approx(
            options.get("watchdog", 1) + size * 10 / 1200
        )


@pytest.mark.parametrize(
    ("options", "seconds"),
    [({}, 3), ({"watchdog": 0.1}, 3), ({"watchdog": 2}, 6), ({"lost_after": 1.5}, 1.5)],
)
async def test_a_reply_is_lost_after_three_watchdogs_and_three_seconds(units, options, seconds):
    async with units.open(**options) as bus:
        for _ in range(2):
            with pytest.raises(CommandTimeoutError):
                await bus.unit(9).read_coils(0, 1)
    assert units.times[1] - units.times[0] == approx(seconds)


@pytest.mark.parametrize(
    ("busy_for", "options", "written_at"),
    [(0.5, {}, 0.5), (5, {}, 1.1), (5, {"start_within": 0}, 0.1)],
)
async def test_an_urgent_call_waits_a_watchdog_for_the_wire(units, busy_for, options, written_at):
    units.wire.inject(Delay(busy_for))
    async with units.open() as bus, trio.open_nursery() as nursery:
        nursery.start_soon(bus.unit(1, watchdog=9).read_coils, 0, 1)
        await trio.sleep_until(0.15)
        await bus.unit(2).write_coils(0, [False], urgent=True, watchdog=9, **options)
    assert units.times[1] - units.times[0] == approx(written_at)


async def test_after_ctrl_c_the_stop_leaves_a_dead_unit_its_whole_watchdog(units):
    """Any sooner, and a unit that runs libmodbus would take the stop for that unit's reply."""
    with trio.move_on_after(0.2):
        async with units.open(on_close=lambda bus: bus.unit(1).write_coils(0, [False])) as bus:
            await bus.unit(9).read_coils(0, 1)
    assert units.times[1] - units.times[0] == approx(1)


async def test_a_dead_unit_leaves_the_others_most_of_the_bus(units):
    async def poll(address):
        while True:
            with suppress(CommandError):
                values.extend(await bus.unit(address).read_holding_registers(7, 1))
            await trio.sleep(0.1)

    values = []
    async with units.open() as bus:
        with trio.move_on_after(100):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(poll, 1)
                nursery.start_soon(poll, 9)
    assert set(values) == {7} and len(values) > 850


async def test_a_late_reply_answers_no_read_of_the_next_opener(mode):
    async def read(address):
        async with open_modbus(units.wire.connect, mode=mode) as bus:
            return await bus.unit(1).read_holding_registers(address, 1)

    units = Units(mode, gateway=True)
    for _ in range(2):
        units.wire.inject(Delay(0.4))
    with trio.move_on_after(0.2):
        await read(10)
    assert trio.current_time() == approx(0.2)
    assert await read(20) == [20]


async def test_errors_call_a_unit_a_unit(units):
    async with units.open() as bus:
        with pytest.raises(RecoveryError, match="unit 8") as caught:
            for _ in range(9):
                with suppress(CommandTimeoutError):
                    await bus.unit(8).read_coils(0, 1)
    assert "tag" not in str(caught.value)


# Code 5, "acknowledge"


@pytest.mark.parametrize("options", [{}, {"urgent": True}])
async def test_after_code_5_the_call_gives_the_real_reply(units, options, caplog):
    units.script = [["01 83 05", "01 03 02 002a"]]
    units.wire.inject(Split(len(wrap(units.mode, b"\1\x83\5")), 0.3))
    async with units.open() as bus:
        assert await bus.unit(1).read_holding_registers(7, 1, **options) == [42]
        assert trio.current_time() - units.times[0] == approx(0.3)
        assert await bus.unit(1).read_holding_registers(8, 1) == [8]


@pytest.mark.parametrize(("real_reply", "next_at"), [(["01 03 02 002a"], 2), ([], 3)])
async def test_without_that_reply_in_time_code_5_is_the_answer(units, real_reply, next_at, caplog):
    units.script = [["01 83 05", *real_reply]]
    units.wire.inject(Split(len(wrap(units.mode, b"\1\x83\5")), 2) if real_reply else None)
    async with units.open(read_retries=2) as bus:
        with pytest.raises(ModbusError) as caught:
            await bus.unit(1).read_holding_registers(7, 1)
        assert (caught.value.code, trio.current_time() - units.times[0]) == (5, approx(1))
        assert await bus.unit(1).read_holding_registers(8, 1) == [8]
    assert units.times[1] - units.times[0] == approx(next_at)


# The end of an RTU reply


def answering(*replies):
    """A unit that takes whatever is written at once for one request."""
    frames = iter(with_crc(bytes.fromhex(reply)) for reply in replies)
    return FakeDevice(lambda request: next(frames), Sized(len))


@pytest.mark.parametrize(
    ("function", "data", "reply"),
    [
        (7, "", "6d"),
        (8, "0000 a537", "0000 a537"),
        (8, "0000 0102 0304 0506", "0000 0102 0304 0506"),
        (8, "000b 0000", "000b 0108"),
        (11, "", "ffff 0108"),
        (12, "", "08 0000 0108 0121 2000"),
        (24, "04de", "0006 0002 01b8 1284"),
        (24, "04de", "0002 0000"),
        (43, "0e 01 00", "0e 01 01 00 00 03  00 04 41434d45  01 00  02 02 5631"),
        (43, "0e 04 05", "0e 04 81 00 00 00"),
    ],
)
async def test_the_replies_of_the_standard_need_no_size(function, data, reply):
    size = len(expected := bytes.fromhex(reply)) + 4
    unit = answering(*[f"01 {function:02x} {reply}"] * size)
    async with open_modbus(unit.connect, mode="rtu", echo=False) as bus:
        for at in range(1, size):
            unit.inject(Split(at, 0.01))
            assert await bus.unit(1).request(function, bytes.fromhex(data)) == expected


async def test_a_vendors_reply_needs_reply_size_and_the_error_says_so():
    pzem = answering("01 42", "01 42", "01 c2 04")
    async with open_modbus(pzem.connect, mode="rtu", echo=False) as bus:
        with pytest.raises(CommandTimeoutError, match="give reply_size="):
            await bus.unit(1).request(0x42, b"")
        assert await bus.unit(1).request(0x42, b"", reply_size=0) == b""
        with pytest.raises(ModbusError):
            await bus.unit(1).request(0x42, b"", reply_size=0)


async def test_a_crc_that_fits_one_byte_early_does_not_end_the_reply():
    data = with_crc(b"\1\x41\7")[2:4]  # So the frame ends in the rest of that CRC, and a zero.
    unit = answering(f"01 41 {data.hex()}")
    unit.inject(Split(5, 0.3))
    async with open_modbus(unit.connect, mode="rtu", echo=False) as bus:
        assert await bus.unit(1).request(0x41, b"", reply_size=2) == data


async def test_a_reply_size_holds_only_for_its_own_request():
    async def ask(data, **size):
        assert await bus.unit(1).request(6, data, **size) == data

    unit = answering("01 06 0007 00000001", "01 06 0007 000002", "01 06 0007 0003")
    unit.inject(Delay(0.5))
    async with open_modbus(unit.connect, mode="rtu", echo=False) as bus:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(ask, b"\0\7\0\0\0\1", reply_size=6))
            await trio.sleep(0.1)
            nursery.start_soon(partial(ask, b"\0\7\0\0\2", reply_size=5))
            await trio.sleep(0.1)
            await bus.unit(1).write_register(7, 3)


# Broadcasts


@pytest.mark.parametrize("options", [{}, {"urgent": True}])
async def test_a_broadcast_gets_no_reply_and_then_a_pause(units, options):
    async with units.open() as bus:
        await bus.unit(0).write_register(7, 42)
        assert trio.current_time() == units.times[0]
        await bus.unit(1).read_coils(0, 1, **options)
    assert units.asked[0] == bytes.fromhex("00 06 0007 002a")
    assert units.times[1] - units.times[0] == approx(0.1)


@needs_pty
@pytest.mark.real_time
async def test_the_pause_after_a_broadcast_begins_when_its_last_byte_has_left():
    far_end, port = os.openpty()
    with open(far_end), open(port):
        async with open_modbus(Serial(os.ttyname(port), baudrate=1200)) as bus:
            start = trio.current_time()
            for _ in range(2):
                await bus.unit(0).write_register(7, 42)
            assert trio.current_time() - start >= 2 * 8 / 120 + 0.1


async def test_a_broadcast_takes_only_writes(units):
    async with units.open() as bus:
        for what in [*READS, ("read_write_registers", 0, 1, 0, [1])]:
            with pytest.raises(ValueError, match="broadcast"):
                await call(bus.unit(0), what)
    assert units.asked == []
