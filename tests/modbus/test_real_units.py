"""Every function, against the servers of pymodbus and libmodbus."""

from contextlib import asynccontextmanager, suppress
from ctypes.util import find_library
from functools import partial
from pathlib import Path

import pytest
import trio

from simulators import HOST, child
from simulators.rs485 import pty
from tests.devices.wires import needs_pty
from tests.modbus.units import Units
from trio_commands import CommandTimeoutError
from trio_commands.devices import TCP, Serial
from trio_commands.modbus import ModbusError, open_modbus

pytestmark = pytest.mark.real_time
needs_libmodbus = pytest.mark.skipif(not find_library("modbus"), reason="needs libmodbus")


@asynccontextmanager
async def serving(script, *arguments):
    async with child(Path(__file__).with_name(script), *arguments) as output:
        with trio.fail_after(60):
            ready = await output.receive_some()
        assert ready, "the server did not start"
        yield ready


@asynccontextmanager
async def serving_on_a_port(script, *arguments):
    async def carry(source, target):
        async for data in source:
            await target.send_all(data)

    async with (
        pty() as (ours, our_path),
        pty() as (theirs, their_path),
        serving(script, *arguments, their_path),
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(carry, ours, theirs)
        nursery.start_soon(carry, theirs, ours)
        yield Serial(our_path, baudrate=115200)
        nursery.cancel_scope.cancel()


async def use_every_function(unit):
    """The longest request and reply that the standard allows are among them."""
    await unit.write_register(7, 0x12)
    await unit.mask_write_register(7, 0xF2, 0x25)
    assert await unit.read_holding_registers(6, 3) == [6, 0x17, 8]
    assert await unit.read_input_registers(0, 125) == list(range(125))
    await unit.write_registers(200, values := list(range(65535, 65412, -1)))
    assert await unit.read_holding_registers(199, 125) == [199, *values, 323]
    assert (
        await unit.read_write_registers(400, 125, 404, [9] * 121) == [*range(400, 404)] + [9] * 121
    )
    await unit.write_coils(3, bits := [n % 3 == 0 for n in range(1968)])
    await unit.write_coil(1, True)
    assert await unit.read_coils(0, 2000) == [False, True, False, *bits] + [False] * 29
    assert await unit.read_discrete_inputs(0, 11) == [False] * 11
    await unit.write_struct(600, "fi", 1.5, -2)
    assert await unit.read_holding_registers(600, 4) == [0x3FC0, 0, 0xFFFF, 0xFFFE]
    assert await unit.read_struct(600, "fi") == (1.5, -2)
    assert await unit.read_struct(1, "I", input=True) == (0x0001_0002,)
    identity = await unit.request(17, b"")
    assert identity[0] == len(identity) - 1 > 0
    with pytest.raises(ModbusError) as caught:
        await unit.read_holding_registers(5000, 1)
    assert caught.value.code == 2


@pytest.mark.parametrize(("mode", "framer"), [(None, "socket"), ("rtu", "rtu")])
async def test_pymodbus_on_tcp(mode, framer):
    async with (
        serving("pymodbus_unit.py", framer, "tcp") as port,
        open_modbus(TCP(HOST, int(port)), mode=mode, watchdog=30) as bus,
    ):
        await use_every_function(bus.unit(1))


@pytest.mark.parametrize(
    ("mode", "server"),
    [
        (None, ["pymodbus_unit.py", "rtu"]),
        ("ascii", ["pymodbus_unit.py", "ascii"]),
        pytest.param(None, ["libmodbus_unit.py"], marks=needs_libmodbus),
    ],
    ids=["pymodbus in RTU", "pymodbus in ASCII", "libmodbus"],
)
@needs_pty
async def test_on_a_serial_port(mode, server):
    async with (
        serving_on_a_port(*server) as port,
        open_modbus(port, mode=mode, watchdog=30, read_retries=1) as bus,
    ):
        await use_every_function(bus.unit(1))
        await bus.unit(0).write_register(7, 42, delay_before_next=0.3)
        assert await bus.unit(1).read_holding_registers(7, 1) == [42]


async def test_read_retries_cover_a_server_that_hangs_up_after_each_reply(caplog):
    async def answer_once(stream):
        with suppress(trio.BrokenResourceError):
            if request := await stream.receive_some():
                await stream.send_all(*units.respond(request))

    units = Units("tcp")
    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, answer_once, 0, host=HOST))
        address = TCP(*listener.socket.getsockname())
        async with open_modbus(address, watchdog=30, read_retries=2) as bus:
            for at in range(6):
                assert await bus.unit(1).read_holding_registers(at, 1) == [at]
        nursery.cancel_scope.cancel()


@needs_libmodbus
async def test_with_the_defaults_a_dead_unit_does_not_fail_its_neighbour():
    """For 0.5 s, libmodbus takes any frame for the reply of the unit that was asked before."""

    async def ask_the_dead_unit():
        with pytest.raises(CommandTimeoutError):
            await bus.unit(9).read_holding_registers(7, 1)

    async with serving_on_a_port("libmodbus_unit.py") as port, open_modbus(port) as bus:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask_the_dead_unit)
            await trio.sleep(0.1)
            assert await bus.unit(1).read_holding_registers(7, 1, watchdog=10) == [7]
