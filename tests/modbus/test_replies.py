"""A reply is checked against its request, and TCP finds it by its id."""

import itertools

import pytest
import trio

from tests.modbus.test_calls import call
from tests.modbus.units import MBAP, MODES, SERIAL_MODES, Units, wrap
from trio_commands import CommandTimeoutError
from trio_commands.devices import FramingError
from trio_commands.modbus import ModbusError, open_modbus
from trio_commands.modbus._envelopes import Tcp
from trio_commands.testing import Delay, FakeDevice, Noise, Split

READ = "read_holding_registers", 7, 1
MISFITS = [
    (READ, "02 03 02 0001"),  # The unit.
    (READ, "01 04 02 0001"),  # The function.
    (READ, "01 03"),
    (READ, "01 03 00"),
    (READ, "01 03 02 00"),
    (READ, "01 03 02 0001 01"),
    (READ, "01 03 04 0001"),  # The count of bytes.
    (READ, "01 03 04 0001 0002"),
    (READ, "01 03 0007 0001"),  # Another master's request.
    (READ, "01 84 02"),  # The refusal of another function.
    (READ, "01 83"),
    (("read_coils", 0, 9), "01 01 01 ff"),
    (("write_coil", 7, False), "01 05 0007 ff00"),
    (("write_register", 7, 42), "01 06 0008 002a"),
    (("write_register", 7, 42), "01 06 0007 002b"),
    (("write_coils", 7, [True] * 3), "01 0f 0007 0002"),
    (("write_registers", 7, [1, 2]), "01 10 0007 0001"),
    (("mask_write_register", 7, 1, 2), "01 16 0007 0001 0003"),
    (("read_write_registers", 0, 2, 0, [1]), "01 17 02 0001"),
    (("request", 17, b""), "01 12 01 00"),
]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("what", "reply"), MISFITS)
async def test_a_reply_that_does_not_fit_is_never_believed(mode, what, reply, caplog):
    (units := Units(mode)).script = [[reply]]
    async with units.open(echo=False) as bus:
        with pytest.raises(FramingError if mode == "tcp" else CommandTimeoutError):
            await call(bus.unit(1), what)
        assert await call(bus.unit(1), READ) == [7]


@pytest.mark.parametrize("mode", SERIAL_MODES)
async def test_on_a_serial_line_the_reply_is_found_behind_frames_that_do_not_fit(mode, caplog):
    async with (units := Units(mode)).open() as bus:
        for misfit in [reply for what, reply in MISFITS if what == READ]:
            units.script = [[misfit, "01 03 02 002a"]]
            assert await call(bus.unit(1), READ) == [42]


@pytest.mark.parametrize("asked", [0, 255])
async def test_on_tcp_any_unit_may_answer_for_the_server_itself(asked):
    (units := Units("tcp")).script = [["01 03 02 002a"]]
    async with units.open() as bus:
        assert await call(bus.unit(asked), READ) == [42]


@pytest.mark.parametrize(("options", "in_flight"), [({}, 1), ({"concurrency": 16}, 16)])
async def test_one_request_is_in_flight_unless_more_are_allowed(options, in_flight):
    async def read(address):
        values[address] = await bus.unit(1).read_holding_registers(address, 1)

    units, values = Units("tcp"), {}
    units.wire.inject(Delay(0.5))
    async with units.open(**options) as bus, trio.open_nursery() as nursery:
        for address in range(40):
            nursery.start_soon(read, address)
        await trio.sleep(0.4)
        assert len(units.asked) == in_flight
    assert values == {address: [address] for address in range(40)}


def test_ids_are_far_apart_and_come_again_only_after_all_the_others():
    envelope = Tcp()
    ids = [int.from_bytes(envelope.wrap(1, b"\3")[:2]) for _ in range(65536 - 256)]
    assert len(set(ids)) == len(ids)
    assert min(abs(a - b) for a, b in itertools.pairwise(ids)) > 1000


@pytest.mark.parametrize("error", [-1, 1])
async def test_a_gateway_that_miscounts_gives_no_neighbours_value(error, caplog):
    def respond(request):
        id = (int.from_bytes(request[:2]) + error) % 65536
        return wrap("tcp", b"\1\3\2" + request[8:10], id.to_bytes(2))

    async def read(address):
        with pytest.raises(CommandTimeoutError):
            await bus.unit(1).read_holding_registers(address, 1)

    gateway = FakeDevice(respond, MBAP)
    async with open_modbus(gateway.connect, mode="tcp", concurrency=16) as bus:
        async with trio.open_nursery() as nursery:
            for address in range(3):
                nursery.start_soon(read, address)


async def test_a_server_that_always_answers_with_id_0_is_named_and_not_believed(caplog):
    server = FakeDevice(lambda request: wrap("tcp", b"\1\3\2\0\7", id=b"\0\0"), MBAP)
    async with open_modbus(server.connect, mode="tcp") as bus:
        with pytest.raises(CommandTimeoutError, match="does not return our transaction id"):
            await call(bus.unit(1), READ)


async def test_on_tcp_code_5_is_the_answer_at_once_since_the_id_keeps_a_later_reply_apart():
    (units := Units("tcp")).script = [["01 83 05"]]
    async with units.open() as bus:
        with pytest.raises(ModbusError, match="code 5"):
            await call(bus.unit(1), READ)
        assert trio.current_time() == units.times[0]


@pytest.mark.parametrize(
    "stray", [b"Q", b"www.example.com", b"\xaa\x55\r\n", *(bytes(n) for n in range(1, 10))]
)
async def test_a_gateways_heartbeat_fails_no_request(stray, caplog):
    async with (units := Units("tcp")).open() as bus:
        for pause in (0, 0.01, 1):
            units.wire.emit_bytes(stray)
            await trio.sleep(pause)
            assert await call(bus.unit(1), READ) == [7]
        units.wire.inject(Noise(stray))
        assert await call(bus.unit(1), READ) == [7]


@pytest.mark.parametrize("mode", MODES)
async def test_a_reply_may_stall_anywhere(mode):
    values = [0, 0, 0, 0x0103, 0x0200, 0x3A30, 0x0D0A, 0, 9]
    async with (units := Units(mode)).open() as bus:
        await bus.unit(1).write_registers(0, values)
        for at in range(1, 47):
            units.wire.inject(Split(at, 0.3))
            assert await bus.unit(1).read_holding_registers(0, len(values)) == values


async def test_on_tcp_a_stall_before_values_that_look_like_a_frame_needs_a_longer_gap(caplog):
    units, values = Units("tcp"), [5, 0, 2, 7, 9]
    units.registers[1].update(enumerate(values))
    for _ in range(2):
        units.wire.inject(Split(18, 0.3))
    async with units.open() as bus:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(1).read_holding_registers(0, 5)
    async with units.open(gap=0.5) as bus:
        assert await bus.unit(1).read_holding_registers(0, 5) == values
