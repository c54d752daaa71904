"""An urgent write cancels the earlier writes that it overtakes, wherever they wait."""

from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

from tests.modbus.test_calls import WRITES, call
from tests.modbus.units import MODES, SERIAL_MODES, Units
from trio_commands import CommandCancelled, CommandTimeoutError
from trio_commands.devices import DeviceState
from trio_commands.testing import Delay

START, STOP = ("write_register", 0, 1), ("write_register", 0, 0)


@pytest.fixture(params=MODES)
def units(request):
    return Units(request.param, alive=(0, 1, 2, 3) if request.param == "tcp" else (1, 2, 3))


def written(units):
    """The unit and the value of each `write_register`."""
    return [(body[0], body[-1]) for body in units.asked if body[1] == 6]


async def overtaken(fn, *args):
    with pytest.raises(CommandCancelled, match=r"of unit \d was not sent.* later, urgent write"):
        await fn(*args)


@asynccontextmanager
async def busy_bus(units, **options):
    """A read has the bus for the next 0.4 s. `start` gives a task time to join the queue."""

    async def start(fn, *args):
        nursery.start_soon(fn, *args)
        await trio.sleep(0.01)

    units.wire.inject(Delay(0.5))
    async with units.open(**{"echo": False, **options}) as bus, trio.open_nursery() as nursery:
        nursery.start_soon(bus.unit(3).read_coils, 0, 1)
        await trio.sleep(0.1)
        yield bus, start


@pytest.mark.parametrize("what", WRITES, ids=lambda what: what[0])
async def test_a_queued_write_is_cancelled(units, what):
    async with busy_bus(units) as (bus, start):
        await start(overtaken, call, bus.unit(1), what)
        await call(bus.unit(1), STOP, urgent=True)
    assert len(units.asked) == 2 and units.registers[1] == {0: 0}


async def test_so_are_writes_that_wait_for_room(units):
    async with busy_bus(units, max_pending=1) as (bus, start):
        for _ in range(3):
            await start(overtaken, call, bus.unit(1), START)
        await call(bus.unit(1), STOP, urgent=True)
    assert written(units) == [(1, 0)]


async def test_so_is_a_write_that_waits_inside_a_block(units):
    async def block():
        async with bus.device.processor.exclusive(watchdog=60), trio.open_nursery() as nursery:
            nursery.start_soon(partial(bus.device.processor.run, trio.sleep, 5, watchdog=9))
            await trio.sleep(0.1)
            await overtaken(call, bus.unit(1), START)

    async with busy_bus(units) as (bus, start):
        await start(block)
        await trio.sleep(1)
        await call(bus.unit(1), STOP, urgent=True)
    assert written(units) == [(1, 0)]


async def test_so_is_a_write_that_waits_for_an_owed_reply(units):
    units.wire.inject(Delay(1.5))
    async with units.open(watchdog=1, echo=False) as bus, trio.open_nursery() as nursery:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(1).read_coils(0, 1)
        nursery.start_soon(overtaken, call, bus.unit(1), START)
        await trio.sleep(0.1)
        await call(bus.unit(1), STOP, urgent=True)
    assert written(units) == [(1, 0)]


@pytest.mark.parametrize("mode", SERIAL_MODES)
async def test_so_is_a_first_write_and_its_test_for_an_echo(mode):
    async with (units := Units(mode)).open() as bus, trio.open_nursery() as nursery:
        bus.device.processor.pause()
        nursery.start_soon(overtaken, call, bus.unit(1), START)
        await trio.sleep(0.1)
        await call(bus.unit(1), STOP, urgent=True)
        bus.device.processor.resume()
    assert len(units.asked) == 1


async def test_a_write_inside_an_urgent_command_is_urgent(units):
    async with busy_bus(units) as (bus, start):
        await start(overtaken, call, bus.unit(1), START)
        await bus.device.processor.run(
            bus.unit(1).write_register, 0, 0, urgent=True, start_within=1
        )
    assert written(units) == [(1, 0)]


async def test_an_urgent_write_cancels_even_if_its_own_caller_gives_up(units):
    async with busy_bus(units) as (bus, start):
        await start(overtaken, call, bus.unit(1), START)
        with trio.move_on_after(0.1):
            await call(bus.unit(1), STOP, urgent=True, start_within=1)
    assert written(units) == []


@pytest.mark.parametrize(("started", "stopped"), [(0, 1), (1, 0), (0, 0)])
async def test_unit_0_matches_every_unit_both_ways(units, started, stopped):
    async with busy_bus(units) as (bus, start):
        await start(overtaken, call, bus.unit(started), START)
        await call(bus.unit(stopped), STOP, urgent=True)
    assert written(units) == [(stopped, 0)]


async def test_reads_other_units_and_later_writes_are_spared(units):
    async with busy_bus(units) as (bus, start):
        await start(bus.unit(1).read_coils, 0, 1)
        await start(call, bus.unit(1, read_only=True), ("write_register", 9, 5))
        await start(call, bus.unit(2), START)
        await start(call, bus.unit(1, urgent=True, start_within=1), STOP)
        await call(bus.unit(1), ("write_register", 0, 2))
    assert written(units) == [(1, 0), (1, 5), (2, 1), (1, 2)]


async def test_an_urgent_read_cancels_no_write_and_an_urgent_write_no_urgent_one(units):
    async with busy_bus(units) as (bus, start):
        await start(call, bus.unit(1), START)
        await start(bus.unit(1, urgent=True).read_coils, 0, 1)
        for value in (3, 4):
            await start(bus.unit(2, urgent=True, start_within=1).write_register, 0, value)
    assert written(units) == [(2, 3), (2, 4), (1, 1)]


async def test_a_write_of_on_connect_is_spared_or_on_connect_would_run_again(units):
    async def set_up(bus):
        runs.append(trio.current_time())
        await bus.unit(2).write_register(0, 7, delay_before_next=0.5)
        await call(bus.unit(1), START)

    runs = []
    async with units.open(on_connect=set_up, wait=False, echo=False) as bus:
        await trio.sleep(0.2)
        with suppress(CommandTimeoutError):
            await call(bus.unit(1), STOP, urgent=True, start_within=0)
        await bus.unit(1).read_coils(0, 1)
    assert len(runs) == 1 and written(units) == [(2, 7), (1, 0), (1, 1)]


async def test_a_stop_inside_an_urgent_command_counts_even_if_it_is_never_written(units, caplog):
    async with units.open(echo=False) as bus, trio.open_nursery() as nursery:
        units.wire.power_off()
        await bus.device.wait_for(DeviceState.CONNECTING)
        nursery.start_soon(overtaken, call, bus.unit(1), START)
        await trio.sleep(0.1)
        with trio.move_on_after(0.1):
            await bus.device.processor.run(bus.unit(1).write_register, 0, 0, urgent=True)
        units.wire.power_on()
    assert written(units) == []
