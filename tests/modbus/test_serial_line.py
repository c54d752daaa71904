"""RTU and ASCII: time on the wire, broadcasts, and adapters that echo."""

import os
from contextlib import suppress

import pytest
import trio
from pytest import approx

from tests.devices.wires import needs_pty
from tests.modbus.test_calls import READS, call
from tests.modbus.units import REQUESTS, SERIAL_MODES, Units, with_crc, wrap
from trio_commands import CommandError, CommandTimeoutError
from trio_commands.devices import FramingError, Serial
from trio_commands.modbus import open_modbus
from trio_commands.testing import Corrupt, Delay, FakeDevice, Noise

pytestmark = pytest.mark.usefixtures("caplog")
READ_0 = bytes.fromhex("01 03 0000 0001")
REPEATED = [("write_coil", 7, True), ("write_register", 7, 42), ("mask_write_register", 7, 1, 2)]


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


@pytest.mark.parametrize("function", [7, 8, 11, 24, 43])
async def test_rtu_alone_refuses_a_function_whose_reply_has_no_count(function):
    async with (units := Units("rtu")).open() as bus:
        with pytest.raises(ValueError, match="no count of bytes"):
            await bus.unit(1).request(function, b"")
    assert units.asked == []
    (units := Units("ascii")).script = [[f"01 {function:02x} 6d"]]
    async with units.open() as bus:
        assert await bus.unit(1).request(function, b"") == b"\x6d"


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


# Echoes


@pytest.mark.parametrize("what", REPEATED)
@pytest.mark.parametrize("address", [1, 9])
async def test_an_undeclared_echo_is_an_error_that_names_the_cure(mode, what, address):
    async with Units(mode, echo=True).open() as bus:
        for _ in range(2):
            with pytest.raises(FramingError, match="echo=True"):
                await call(bus.unit(address), what)


async def test_with_a_declared_echo_a_dead_unit_times_out_and_nothing_more_is_read(mode):
    async with (units := Units(mode, echo=True)).open(echo=True) as bus:
        await bus.unit(1).write_register(7, 42)
        await bus.unit(0).write_register(7, 42)
        with pytest.raises(CommandTimeoutError):
            await bus.unit(9).write_register(7, 42)
    assert len(units.asked) == 3


@pytest.mark.parametrize("answer", [["01 03 02 0000"], ["01 83 02"], []])
async def test_the_first_write_is_followed_by_a_read_whose_answer_does_not_matter(units, answer):
    units.script = [["01 06 0007 002a"], answer]
    async with units.open() as bus:
        for _ in range(2):
            await bus.unit(1).write_register(7, 42)
    assert [body == READ_0 for body in units.asked] == [False, True, False]


async def test_no_such_read_is_needed_after_any_read_or_with_echo_given(units):
    async with units.open() as bus:
        await bus.unit(2).read_input_registers(5000, 2)
        await bus.unit(1).write_register(7, 42)
    async with units.open(echo=False) as bus:
        await bus.unit(1).write_register(7, 42)
    async with units.open() as bus:
        await bus.unit(1).write_registers(7, [42])  # Its reply is shorter than the request.
    assert len(units.asked) == 4


async def test_that_read_does_not_replace_a_newer_write_with_the_same_key(units):
    units.wire.inject(Delay(0.5))
    async with units.open() as bus, trio.open_nursery() as nursery:
        setpoint = bus.unit(1, key="setpoint")
        for value in (1, 2, 3):
            nursery.start_soon(
                bus.unit(2).read_coils if value == 2 else setpoint.write_register, 7, value
            )
            await trio.sleep(0.1)
    assert units.registers[1] == {7: 3}


async def test_that_read_passes_a_halt_like_any_other(units):
    async with units.open(9600) as bus, trio.open_nursery() as nursery:
        nursery.start_soon(bus.unit(1).write_register, 7, 42)
        while not units.asked:
            await trio.sleep(0.001)
        await trio.sleep(0.001)
        bus.device.processor.halt("stop")
    assert units.asked[1] == READ_0


async def test_if_that_read_gets_no_turn_the_write_is_not_believed(mode):
    async with (units := Units(mode, echo=True)).open(delay_before_next=1) as bus:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(9).write_register(7, 42, start_within=0.5)
    assert len(units.asked) == 1


@pytest.mark.parametrize("address", [0, 7, 0x0100, 0x0200, 0x0300, 0x0400, 0x0500, 0x9C40])
@pytest.mark.parametrize("count", [1, 2, 20])
@pytest.mark.parametrize("glitch", [b"", b"\0"])
async def test_no_read_hides_an_echo_or_takes_it_for_a_value(address, count, glitch):
    """A driver that lets go of the line often adds a zero, and that keeps a CRC right."""
    units = Units("rtu", echo=True)
    async with units.open() as bus:
        for name, value in ("read_holding_registers", int), ("read_coils", lambda _: False):
            units.wire.inject(Noise(glitch))
            with suppress(FramingError):
                values = await call(bus.unit(1), (name, address, count))
                assert values == [value(address + n) for n in range(count)]
        with pytest.raises(FramingError, match="echo=True"):
            await bus.unit(9).write_register(7, 42)


async def test_an_echo_that_was_taken_for_a_reply_shifts_no_later_read():
    """The first seven bytes of this request are a good reply."""
    [(unit, address), *_] = [
        (unit, address)
        for unit in range(1, 248)
        for address in range(0x0200, 0x0300)
        if with_crc(bytes([unit, 3, *address.to_bytes(2), 0]))[5] == 1
    ]
    units = Units("rtu", alive=[unit], echo=True)
    for seconds in (0.1, 0.3, 0.5):
        units.wire.inject(Delay(seconds))
    async with units.open() as bus:
        for at in (address, 7, 8):
            with pytest.raises(FramingError, match="echo=True"):
                await bus.unit(unit).read_holding_registers(at, 1)


async def test_a_damaged_echo_is_not_silence(units):
    adapter = FakeDevice(bytes, REQUESTS[units.mode])
    adapter.inject(None)
    adapter.inject(Corrupt(4))
    units.wire = adapter
    async with units.open() as bus:
        for _ in range(2):
            with pytest.raises(FramingError, match="echo=True"):
                await bus.unit(9).write_register(7, 42)


async def test_an_echo_that_comes_too_late_for_its_own_write_still_counts_for_the_next(units):
    units.wire = FakeDevice(bytes, REQUESTS[units.mode])
    units.wire.inject(None)
    units.wire.inject(Delay(1.5))
    async with units.open() as bus:
        await bus.unit(9).write_register(7, 42)  # So far, the bytes are those of a live unit.
        with pytest.raises(FramingError, match="echo=True"):
            await bus.unit(9).write_register(7, 42)


@pytest.mark.parametrize("options", [{}, {"urgent": True}])
async def test_a_link_that_is_down_is_not_silence(mode, options):
    async with (units := Units(mode, echo=True)).open(delay_before_next=0.5) as bus:
        async with trio.open_nursery() as nursery:

            @nursery.start_soon
            async def unplug():
                await trio.sleep(0.2)
                units.wire.power_off()

            with pytest.raises(CommandError):
                await bus.unit(9).write_register(7, 42, **options)
    assert len(units.asked) == 1


async def test_on_a_noisy_bus_writes_succeed_but_only_a_clean_read_ends_the_doubt(units):
    async with units.open() as bus:
        units.wire.inject(Noise(b"\0\0"), when=wrap(units.mode, READ_0).__eq__)
        for value in range(3):
            await bus.unit(1).write_register(7, value)
    assert [body[1] for body in units.asked] == [6, 3, 6, 3, 6]
