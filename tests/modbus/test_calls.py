"""What is the same in every mode: arguments, options, refusals, retries and hooks."""

import array
import pickle
from contextlib import nullcontext

import numpy
import pytest
import trio
from trio.testing import assert_checkpoints

from tests.modbus.units import MODES, Units
from trio_commands import CommandError, CommandTimeoutError, Halted, State
from trio_commands.devices import TCP, ConnectionLost, Device
from trio_commands.modbus import Bus, ModbusError, open_modbus
from trio_commands.testing import Delay, Disconnect, Drop

READS = [
    ("read_coils", 0, 1),
    ("read_discrete_inputs", 0, 1),
    ("read_holding_registers", 0, 1),
    ("read_input_registers", 0, 1),
    ("read_struct", 0, "f"),
]
WRITES = [
    ("write_coil", 0, True),
    ("write_register", 0, 1),
    ("write_coils", 0, [True]),
    ("write_registers", 0, [1]),
    ("write_struct", 0, "f", 1),
    ("mask_write_register", 0, 1, 2),
    ("read_write_registers", 0, 1, 0, [1]),
    ("request", 3, b"\0\0\0\1"),
]


def call(unit, what, **options):
    return getattr(unit, what[0])(*what[1:], **options)


@pytest.fixture(params=MODES)
def units(request):
    return Units(request.param)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"mode": None}, "give mode="),
        ({"mode": "RTU"}, "mode must be"),
        ({"mode": "rtu", "concurrency": 2}, 'needs mode="tcp"'),
        ({"mode": "ascii", "concurrency": 2}, 'needs mode="tcp"'),
        ({"mode": "tcp", "read_retries": -1}, "read_retries"),
        ({"mode": "rtu", "lost_after": -1}, "lost_after"),
        ({"mode": "rtu", "watchdog": -1}, "watchdog"),
    ],
)
def test_bad_settings_are_refused_at_the_call(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        open_modbus(Units("tcp").wire.connect, **options)


@pytest.mark.parametrize("option", ["watchdg", "on_close", "on_connect"])
def test_a_setting_of_the_wrong_kind_is_named(units, option):
    with pytest.raises(TypeError, match=option):
        units.open(**{option: 1})


async def test_the_mode_follows_from_the_address():
    class Socket(TCP):
        __call__ = staticmethod(Units("tcp").wire.connect)

    for connect in (Socket("127.0.0.1", 1), Units("rtu").port(9600)):
        async with open_modbus(connect) as bus:
            assert await bus.unit(1).read_holding_registers(7, 1) == [7]


async def test_a_unit_is_checked_when_it_is_made(units):
    async with units.open(name="plant") as bus:
        assert [repr(bus.unit(n)) for n in (0, 255)] == [f"<Unit {n} of 'plant'>" for n in (0, 255)]
        for address in (-1, 256, 1.0, "1"):
            with pytest.raises(ValueError, match="from 0 to 255"):
                bus.unit(address)
        with pytest.raises(ValueError, match="word_order"):
            bus.unit(1, word_order="swapped")
        with pytest.raises(TypeError, match="'timeout': give watchdog="):
            bus.unit(1, timeout=1)
        with pytest.raises(TypeError, match="'prio': see CommandOptions"):
            bus.unit(1, prio=1)


@pytest.mark.parametrize(
    "what",
    [
        ("read_coils", 0, 0),
        ("read_coils", 0, 2001),
        ("read_discrete_inputs", 0, 2001),
        ("read_holding_registers", 0, 126),
        ("read_holding_registers", 0, 1.0),
        ("read_holding_registers", 0, "1"),
        ("read_coils", 0, None),
        ("read_holding_registers", -1, 1),
        ("read_input_registers", 65535, 2),
        ("read_input_registers", 65536, 1),
        ("write_coil", 0, "off"),
        ("write_coil", 0, 2),
        ("write_register", 0, -1),
        ("write_register", 0, 65536),
        ("write_register", 0, 1.5),
        ("write_coils", 0, []),
        ("write_coils", 0, [True] * 1969),
        ("write_coils", 0, [True, None]),
        ("write_registers", 0, [1] * 124),
        ("write_registers", 65535, [1, 2]),
        ("mask_write_register", 0, ~1, 0),
        ("read_write_registers", 0, 126, 0, [1]),
        ("read_write_registers", 0, 1, 0, [1] * 122),
        ("read_struct", 0, "<f"),
        ("read_struct", 0, "B"),
        ("read_struct", 0, ""),
        ("read_struct", 0, "63f"),
        ("write_struct", 0, "62f", *[1] * 62),
        ("write_struct", 0, "h", 40000),
        ("write_struct", 0, "f", 1e39),
        ("write_struct", 0, "ff", 1),
        ("write_struct", 0, "4s", b"longer"),
        ("write_struct", 0, "h2xh", 1, 2),
        ("request", 0, b""),
        ("request", 128, b""),
        ("request", 65, bytes(253)),
        ("request", 65, [256]),
        ("write_coils", 0, [1, 2]),
        ("write_coils", 0, [ord("0"), ord("1")]),
        ("write_coils", 0, [1, -1]),
        ("write_coils", 0, numpy.ones((2, 2), bool)),
        ("write_registers", 0, numpy.array([-1], numpy.int16)),
        ("write_registers", 0, numpy.array([1.5])),
    ],
    ids=lambda what: str(what)[:40],
)
async def test_a_bad_argument_is_a_value_error_and_nothing_is_sent(what):
    async with (units := Units("tcp")).open() as bus:
        with pytest.raises(ValueError):
            await call(bus.unit(1), what)
    assert units.asked == []


@pytest.mark.parametrize(
    "what",
    [
        *((name, 0, {0: True, 1: False}) for name in ("write_coils", "write_registers")),
        *((name, 0, {1, 0}) for name in ("write_coils", "write_registers")),
        *((name, 0, "10") for name in ("write_coils", "write_registers")),
        ("write_coils", 0, {0: True, 1: False}.keys()),
        ("write_registers", 0, b"\1\2"),
        ("write_registers", 0, bytearray(2)),
        ("write_registers", 0, memoryview(b"\1\2")),
        ("read_write_registers", 0, 1, 0, {5: 1}),
        ("read_write_registers", 0, 1, 0, b"\1\2"),
        ("request", 65, {5: 1}),
        ("request", 65, "ab"),
        ("request", 65, 2),
    ],
    ids=lambda what: f"{what[0]} {type(what[-1]).__name__}",
)
async def test_values_in_the_wrong_container_are_a_type_error_and_nothing_is_sent(what):
    async with (units := Units("tcp")).open() as bus:
        with pytest.raises(TypeError):
            await call(bus.unit(1), what)
    assert units.asked == []


@pytest.mark.parametrize("size", [-1, 253, 1.0])
async def test_a_reply_size_is_checked(size):
    async with Units("tcp").open() as bus:
        with pytest.raises(ValueError, match="reply_size"):
            await bus.unit(1).request(65, b"", reply_size=size)


@pytest.mark.parametrize("kind", [numpy.uint8, numpy.int8, numpy.uint16, numpy.int64])
async def test_numpys_integers_and_arrays_are_accepted_everywhere(units, kind):
    one, most = kind(1), kind(125)  # Twice `most` overflows the smallest kinds.
    async with units.open(read_retries=one) as bus:
        unit = bus.unit(one)
        await unit.write_registers(one, numpy.array([5, 6], kind))
        await unit.write_register(kind(3), kind(7))
        await unit.write_struct(kind(4), "h", kind(8))
        assert await unit.read_holding_registers(one, most) == [5, 6, 7, 8, *range(5, 126)]
        assert await unit.read_input_registers(most, most) == [*range(125, 250)]
        await unit.write_coils(kind(0), numpy.array([True, False]))
        await unit.write_coils(kind(2), list(numpy.array([False, True])))
        await unit.write_coils(kind(4), numpy.array([0, 1], kind))
        await unit.write_coil(kind(6), numpy.True_)
        assert await unit.read_coils(kind(0), most) == [1, 0, 0, 1, 0, 1, 1] + [0] * 118
        data = numpy.array([0, 1, 0, 1], kind)
        assert await unit.request(kind(3), data, reply_size=kind(3)) == b"\2\0\5"
    assert type(unit.address) is int


async def test_values_may_come_from_any_ordered_iterable(units):
    async with units.open() as bus:
        await bus.unit(1).write_registers(0, {"low": 5, "high": 6}.values())
        await bus.unit(1).write_registers(2, array.array("H", [700]))
        await bus.unit(1).write_coils(0, (n == 1 for n in range(2)))
    assert (units.registers[1], units.coils[1]) == ({0: 5, 1: 6, 2: 700}, {0: 0, 1: 1})


async def test_a_refusal_gives_the_unit_the_request_and_the_meaning(units):
    async with units.open() as bus:
        began = trio.current_time()
        with pytest.raises(ModbusError) as caught:
            await bus.unit(2).read_holding_registers(60000, 3)
        units.script = [["02 86 63"]]
        with pytest.raises(ModbusError, match="code 99: the standard has no such code"):
            await bus.unit(2).write_register(1, 1)
        units.script = [["02 86 07"]]
        with pytest.raises(ModbusError, match=r"code 7: .*negative acknowledge"):
            await bus.unit(2).write_register(1, 1)
        assert await bus.unit(2).read_holding_registers(7, 1) == [7]
        assert trio.current_time() - began <= 0.05
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, CommandError) and error.code == 2
    assert str(error) == (
        "unit 2 refused read_holding_registers(60000, 3) with code 2: "
        "it does not have those addresses (they start at 0 here)"
    )


async def test_reads_pass_a_halt_and_writes_do_not(units):
    async with units.open() as bus:
        bus.device.processor.halt("stop")
        for what in WRITES:
            with pytest.raises(Halted):
                await call(bus.unit(1), what)
        for what in READS:
            with assert_checkpoints():
                await call(bus.unit(1), what)
    assert len(units.asked) == len(READS)
    with pytest.raises(trio.ClosedResourceError):
        await call(bus.unit(1), READS[0])


@pytest.mark.parametrize("what", READS + WRITES, ids=lambda what: what[0])
async def test_only_reads_are_tried_again(units, what):
    async with units.open(read_retries=2, echo=False) as bus:
        with pytest.raises(CommandTimeoutError, match=r"of unit 9.* watchdog of 0.5 s"):
            await call(bus.unit(9), what, watchdog=0.5)
    assert len(units.asked) == (3 if what in READS else 1)


async def test_a_retry_gives_the_value(units):
    units.wire.inject(Drop())
    async with units.open(read_retries=1) as bus:
        assert await bus.unit(1).read_holding_registers(7, 1) == [7]


async def test_an_urgent_read_a_refusal_and_a_missed_turn_bring_no_retry(units, caplog):
    async with units.open(read_retries=2, on_close=lambda bus: None) as bus:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(9).read_coils(0, 1, urgent=True)
        with pytest.raises(CommandTimeoutError):
            await bus.device.processor.run(bus.unit(8).read_coils, 0, 1, urgent=True, watchdog=9)
        with pytest.raises(ModbusError):
            await bus.unit(1).read_coils(60000, 1)
        units.wire.inject(Disconnect())
        with pytest.raises(ConnectionLost):
            await bus.unit(1).read_coils(0, 1, urgent=True)
        bus.device.processor.pause()
        began = trio.current_time()
        with pytest.raises(CommandTimeoutError):
            await bus.unit(2).read_coils(0, 1, start_within=1)
        assert trio.current_time() - began == pytest.approx(1)
    assert len(units.asked) == 4


async def test_a_retry_does_not_replace_a_newer_call_with_its_key(units):
    async def read(address):
        values.extend(await bus.unit(1).read_holding_registers(address, 1, key="display"))

    values = []
    units.wire.inject(Drop())
    async with units.open(read_retries=1) as bus, trio.open_nursery() as nursery:
        nursery.start_soon(read, 7)
        await trio.sleep(0.5)
        nursery.start_soon(read, 8)
    assert values == [8, 7]


async def test_a_retry_preempts_nothing(units):
    async def linger():
        await trio.sleep(0.5)
        others.append(await processor.enqueue(trio.sleep, 1, watchdog=2))

    others = []
    units.wire.inject(Drop())
    async with units.open(watchdog=1, read_retries=1) as bus, trio.open_nursery() as nursery:
        processor = bus.device.processor
        nursery.start_soon(linger)
        assert await bus.unit(1).read_holding_registers(7, 1, preempt=True) == [7]
        assert others[0].state is State.FINISHED


@pytest.mark.parametrize("what", READS + WRITES, ids=lambda what: what[0])
async def test_after_a_lost_connection_only_reads_are_tried_again(units, what, caplog):
    units.wire.inject(Disconnect())
    async with units.open(read_retries=1, echo=False) as bus:
        with nullcontext() if what in READS else pytest.raises(ConnectionLost):
            await call(bus.unit(1), what)
    assert len(units.asked) == (2 if what in READS else 1)


async def test_retries_after_lost_connections_come_to_an_end(units, caplog):
    for _ in range(9):
        units.wire.inject(Disconnect())
    async with units.open(read_retries=2) as bus:
        with pytest.raises(ConnectionLost):
            await bus.unit(1).read_coils(0, 1)
    assert len(units.asked) == 3


async def test_a_units_options_are_the_defaults_of_its_calls(units):
    async with units.open() as bus:
        unit = bus.unit(9, watchdog=0.25, name="meter")
        with pytest.raises(CommandTimeoutError, match=r"'meter' passed its watchdog of 0.25 s"):
            await unit.read_coils(0, 1)
        with pytest.raises(CommandTimeoutError, match="'meter' passed its watchdog of 2 s"):
            await unit.read_coils(0, 1, watchdog=2)
        with pytest.raises(TypeError, match="timeout"):
            await unit.read_coils(0, 1, timeout=2)


async def test_hooks_are_given_the_bus(units):
    given = []
    async with units.open(on_connect=given.append, on_close=given.append) as bus:
        assert isinstance(bus, Bus) and isinstance(bus.device, Device)
    assert given == [bus, bus]


async def test_on_close_stops_a_unit_behind_a_dead_one(units, caplog):
    stops = [lambda bus, n=n: bus.unit(n).write_coil(0, False) for n in (9, 1)]
    with pytest.raises(CommandTimeoutError, match="unit 9"):
        async with units.open(on_close=stops) as bus:
            await bus.unit(1).write_coil(0, True)
    assert units.coils[1] == {0: False}


async def test_a_late_reply_answers_no_later_read(units):
    units.wire.inject(Delay(1.5))
    async with units.open(watchdog=1) as bus:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(1).read_holding_registers(7, 1)
        assert await bus.unit(1).read_holding_registers(8, 1) == [8]


@pytest.mark.parametrize(
    ("word_order", "registers"),
    [
        ("big", [0x3F80, 0, 0xFFFE, 0x6162, 0x6364, 1, 2, 3, 4, 0x0700]),
        ("little", [0, 0x3F80, 0xFFFE, 0x6162, 0x6364, 4, 3, 2, 1, 0x0700]),
    ],
)
async def test_word_order_reverses_numbers_and_leaves_strings(units, word_order, registers):
    values = 1.0, -2, b"abcd", 0x0001_0002_0003_0004, 7
    async with units.open() as bus:
        unit = bus.unit(1, word_order=word_order)
        await unit.write_struct(10, "fh4sQBx", *values)
        assert await unit.read_holding_registers(10, 10) == registers
        assert await unit.read_struct(10, ">fh4sQBx") == values
        assert await unit.read_struct(10, "4xh", input=True) == (-2,)
    assert [body[1] for body in units.asked] == [16, 3, 3, 4]


@pytest.mark.parametrize("mode", MODES)
async def test_a_write_that_is_said_to_be_read_only_is_still_sent_only_once(mode):
    (units := Units(mode)).wire.inject(Drop())
    async with units.open(read_retries=2, watchdog=1, echo=False) as bus:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(1, read_only=True).write_register(0, 1)
        assert trio.current_time() - units.times[0] == pytest.approx(1)
    assert len(units.asked) == 1
