"""Adapters that hear themselves, and the read that tests for one."""

from contextlib import suppress

import pytest
import trio
from pytest import approx

from tests.modbus.test_calls import call
from tests.modbus.units import REQUESTS, SERIAL_MODES, Units, with_crc, wrap
from trio_commands import CommandCancelled, CommandError, CommandTimeoutError, Halted
from trio_commands.devices import FramingError
from trio_commands.testing import Corrupt, Delay, Drop, FakeDevice, Noise

READ_0 = bytes.fromhex("01 03 0000 0001")
REPEATED = [
    ("write_coil", 7, True),
    ("write_register", 7, 42),
    ("mask_write_register", 7, 1, 2),
    ("request", 8, b"\0\0ab"),
]


@pytest.fixture(params=SERIAL_MODES)
def mode(request):
    return request.param


@pytest.fixture
def units(mode):
    return Units(mode)


def ignore_the_test(units):
    units.wire.inject(Drop(), when=wrap(units.mode, READ_0).__eq__)


@pytest.mark.parametrize("what", REPEATED)
@pytest.mark.parametrize("address", [1, 9])
async def test_an_undeclared_echo_is_an_error_that_names_the_cure(mode, what, address, caplog):
    async with (units := Units(mode, echo=True)).open() as bus:
        for _ in range(2):
            with pytest.raises(FramingError, match="echo=True"):
                await call(bus.unit(address), what)
    assert [body[1] for body in units.asked] == [3, 3]


async def test_an_urgent_write_goes_out_despite_an_echo_but_is_not_believed(mode, caplog):
    async with (units := Units(mode, echo=True)).open() as bus:
        await bus.unit(1).read_holding_registers(7, 1)
        with pytest.raises(FramingError, match="echo=True"):
            await bus.unit(1).write_register(7, 42, urgent=True)
    assert units.registers[1] == {7: 42}


async def test_with_a_declared_echo_a_dead_unit_times_out_and_nothing_more_is_read(mode):
    async with (units := Units(mode, echo=True)).open(echo=True) as bus:
        await bus.unit(1).write_register(7, 42)
        await bus.unit(0).write_register(7, 42)
        with pytest.raises(CommandTimeoutError):
            await bus.unit(9).write_register(7, 42)
    assert len(units.asked) == 3


@pytest.mark.parametrize(
    ("answer", "waited"),
    [
        (["01 03 02 0000"], 0),
        (["01 83 02"], 0),
        ([], 3),
        (["01 03 04 0000 0001"], 3),
        (["01 03 00"], 3),
        (["01 80 01"], 3),
        (["01 83 05"], 3),
    ],
)
async def test_a_read_goes_before_the_first_write_and_any_answer_will_do(
    units, answer, waited, caplog
):
    units.script = [answer]
    async with units.open() as bus:
        for _ in range(2):
            await bus.unit(1).write_register(7, 42)
    assert [body == READ_0 for body in units.asked] == [True, False, False]
    assert units.times[1] - units.times[0] == approx(waited)


def test_the_echo_of_that_read_never_begins_like_an_empty_reply():
    assert all(with_crc(bytes([unit, 3, 0]))[3:] != b"\0\0" for unit in range(256))


@pytest.mark.parametrize("switch_on", [("write_coil", 0, True), ("write_coils", 0, [True])])
async def test_a_unit_that_ignores_that_read_keeps_no_coil_on(units, switch_on):
    ignore_the_test(units)
    async with units.open() as bus:
        await call(bus.unit(1), switch_on)
        await trio.sleep(0.2)
        await bus.unit(1).write_coil(0, False)
    on, off = (at for at, body in zip(units.times, units.asked, strict=True) if body != READ_0)
    assert off - on == approx(0.2)


@pytest.mark.parametrize("options", [{}, {"max_pending": 1}])
async def test_writes_keep_their_order_behind_that_read_and_share_it(units, options):
    ignore_the_test(units)
    async with units.open(**options) as bus, trio.open_nursery() as nursery:
        for value in range(6):
            what = ("write_registers", 7, [value]) if value == 2 else ("write_register", 7, value)
            nursery.start_soon(call, bus.unit(1), what)
            await trio.sleep(0.3)
    assert units.asked[0] == READ_0 and [body[-1] for body in units.asked[1:]] == [*range(6)]


async def test_the_pause_between_frames_is_kept_around_that_read(units):
    async with units.open(9600) as bus:
        await trio.sleep(1)
        await bus.unit(1).write_register(7, 42, start_within=0)
        await bus.unit(1).write_register(7, 43)
    assert [at - units.times[0] for at in units.times] == approx([0, 35 / 9600, 70 / 9600])


async def test_an_urgent_write_and_on_close_start_no_such_read(units):
    async with units.open(on_close=lambda bus: bus.unit(1).write_coil(0, False)) as bus:
        await bus.unit(1).write_coil(1, False, urgent=True)
        await bus.device.processor.run(bus.unit(1).write_coil, 2, False, urgent=True)
    assert [body[1] for body in units.asked] == [5, 5, 5]


@pytest.mark.parametrize(("called_at", "written_at"), [(0.5, 1), (1.5, 1.5)])
async def test_an_urgent_write_cancels_that_read_and_its_write(units, called_at, written_at):
    """Until its watchdog has passed, the read may still draw a reply, so it keeps the wire."""

    async def start():
        with pytest.raises(CommandCancelled, match=r"write_coil\(0\) of unit 1 was not sent"):
            await bus.unit(1).write_coil(0, True)
        assert trio.current_time() - units.times[0] == approx(called_at)

    ignore_the_test(units)
    async with units.open() as bus, trio.open_nursery() as nursery:
        await trio.sleep(1)
        nursery.start_soon(start)
        await trio.sleep(called_at)
        await bus.unit(2).write_coil(0, False, urgent=True)
    assert [body[:2] for body in units.asked] == [b"\1\3", b"\2\5"]
    assert units.times[1] - units.times[0] == approx(written_at)


async def test_once_the_write_is_on_the_wire_another_units_urgent_write_spares_it(units):
    units.wire.inject(None)
    units.wire.inject(Delay(0.5))
    async with units.open() as bus, trio.open_nursery() as nursery:
        nursery.start_soon(bus.unit(1).write_coil, 0, True)
        await trio.sleep(0.2)
        await bus.unit(2).write_coil(0, False, urgent=True)
    assert (units.coils[1], units.coils[2]) == ({0: True}, {0: False})


async def test_that_read_is_not_cancelled_in_on_connect(units):
    async def set_up(bus):
        runs.append(trio.current_time())
        await bus.unit(1).write_register(7, 42)

    runs = []
    units.wire.inject(Delay(0.5))
    async with units.open(on_connect=set_up, wait=False) as bus:
        await trio.sleep(0.2)
        await bus.unit(2).write_coil(0, False, urgent=True)
        assert await bus.unit(1).read_holding_registers(7, 1) == [42]
    assert len(runs) == 1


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


async def test_a_halt_during_that_read_stops_the_write(units):
    async def halt():
        await trio.sleep(0.2)
        bus.device.processor.halt("stop")

    units.wire.inject(Delay(0.5))
    async with units.open() as bus, trio.open_nursery() as nursery:
        nursery.start_soon(halt)
        with pytest.raises(Halted):
            await bus.unit(1).write_register(7, 42)
    assert units.asked == [READ_0]


async def test_a_read_that_is_like_its_echo_is_believed_only_after_that_read(units):
    like_an_echo = "read_coils", 0x0300, 24
    units.script = [["01 01 03 00 0018"]] * 2
    async with units.open(delay_before_next=1) as bus:
        with pytest.raises(CommandTimeoutError):
            await call(bus.unit(1), like_an_echo, start_within=0.5)
        assert sum(await call(bus.unit(1), like_an_echo)) == 2
    assert [body[1] for body in units.asked] == [1, 1, 3]


@pytest.mark.parametrize("address", [0, 7, 0x0100, 0x0200, 0x0300, 0x0400, 0x0500, 0x9C40])
@pytest.mark.parametrize("count", [1, 2, 20])
@pytest.mark.parametrize("glitch", [b"", b"\0"])
async def test_no_read_hides_an_echo_or_takes_it_for_a_value(address, count, glitch, caplog):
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


async def test_an_echo_that_was_taken_for_a_reply_shifts_no_later_read(caplog):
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


async def test_a_damaged_echo_is_not_silence(units, caplog):
    adapter = FakeDevice(bytes, REQUESTS[units.mode])
    adapter.inject(Corrupt(4))
    units.wire = adapter
    async with units.open() as bus:
        for _ in range(2):
            with pytest.raises(FramingError, match="echo=True"):
                await bus.unit(9).write_register(7, 42)


async def test_an_echo_that_comes_too_late_for_that_read_still_counts_for_the_write(units, caplog):
    units.wire = FakeDevice(bytes, REQUESTS[units.mode])
    units.wire.inject(Delay(1.5))
    async with units.open() as bus:
        for _ in range(2):
            with pytest.raises(FramingError, match="echo=True"):
                await bus.unit(9).write_register(7, 42)


async def test_a_link_that_is_down_is_not_silence(units, caplog):
    async def unplug():
        await trio.sleep(0.2)
        units.wire.power_off()
        units.wire.power_on()

    async with units.open() as bus, trio.open_nursery() as nursery:
        nursery.start_soon(unplug)
        with pytest.raises(CommandError):
            await bus.unit(9).write_register(7, 42)
        await bus.unit(1).write_register(7, 42)
    assert [body[1] for body in units.asked] == [3, 3, 6]


async def test_on_a_noisy_bus_writes_succeed_but_only_a_clean_read_ends_the_doubt(units, caplog):
    async with units.open() as bus:
        units.wire.inject(Noise(b"\0\0"), when=wrap(units.mode, READ_0).__eq__)
        for value in range(3):
            await bus.unit(1).write_register(7, value)
    assert [body[1] for body in units.asked] == [3, 6, 3, 6, 6]
