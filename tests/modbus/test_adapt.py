"""modbus-connection's register maps, and a device library that is built on them."""

import asyncio
import sys
from contextlib import suppress

import pytest
import trio

from tests.modbus.units import MODES, Units
from trio_commands import CommandTimeoutError, ProcessorThread, RecoveryError
from trio_commands.devices import DeviceState
from trio_commands.modbus import adapt
from trio_commands.testing import Disconnect


@pytest.fixture
def theirs():
    return pytest.importorskip("modbus_connection", reason="needs Python 3.12")


async def test_without_their_package_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "modbus_connection", None)
    async with Units("tcp").open() as bus:
        with pytest.raises(ImportError, match="modbus-connection"):
            adapt(bus.unit(1))


@pytest.mark.parametrize("mode", MODES)
async def test_a_map_merges_its_reads_and_scales_its_values(theirs, mode):
    from modbus_connection.model import Component, coil, gauge, uint32

    class Meter(Component):
        volts = gauge(2300, 0.1, writable=True)
        energy = uint32(2301)
        relay = coil(0, writable=True)

    async with (units := Units(mode)).open() as bus:
        meter = Meter(adapt(bus.unit(1)))
        await meter.async_update()
        assert (meter.volts, meter.energy, meter.relay) == (230, 2301 << 16 | 2302, False)
        assert len(units.asked) == 2
        await meter.write("relay", True)
        await meter.write("volts", 12.5)
    assert (units.coils[1], units.registers[1]) == ({0: True}, {2300: 125})


async def test_a_published_library_runs_unchanged(theirs):
    from flexit_modbus import FanMode, Flexit

    async with (units := Units("rtu")).open() as bus:
        fan = Flexit(adapt(bus.unit(1)))
        await fan.async_set_target_temperature(21.5)
        await fan.async_set_fan_mode(FanMode.HIGH)
        await fan.async_update()
    assert (fan.target_temperature, fan.fan_mode) == (21.5, FanMode.HIGH)
    assert units.registers[1][8] == 215 and fan.measurements.actual_air_speed == 48


async def test_our_errors_become_theirs(theirs, caplog):
    async def fails_with(kind, address=0):
        with pytest.raises(theirs.ModbusError) as caught:
            await unit.read_holding_registers(address, count=1)
        assert type(caught.value) is kind

    async with (units := Units("tcp")).open() as bus:
        unit = adapt(bus.unit(1))
        await fails_with(theirs.IllegalDataAddressError, 60000)
        units.script = [["01 03 00"], []]
        await fails_with(theirs.ModbusProtocolError)
        await fails_with(theirs.ModbusTimeoutError)
        assert unit.connected
        units.wire.inject(Disconnect())
        await fails_with(theirs.ModbusConnectionError)
        units.wire.power_off()
        await fails_with(theirs.ModbusConnectionError)
        assert not unit.connected
    await fails_with(theirs.ClientClosedError)


async def test_a_resting_unit_looks_like_a_timeout(theirs):
    causes = set()
    async with Units("rtu").open() as bus:
        for _ in range(8):
            with pytest.raises(theirs.ModbusTimeoutError) as caught:
                await adapt(bus.unit(9)).read_coils(0, 1)
            causes.add(type(caught.value.__cause__))
    assert causes == {CommandTimeoutError, RecoveryError}


@pytest.mark.parametrize(("asked", "waited"), [([5], 5), ([0.1], 2), ([5, None], 2)])
async def test_require_timeout_only_lengthens_the_watchdog(theirs, asked, waited):
    async with (units := Units("tcp")).open() as bus:
        unit = adapt(bus.unit(9, watchdog=2))
        for seconds in asked:
            unit.require_timeout(seconds)
        with suppress(theirs.ModbusTimeoutError):
            await unit.read_coils(0, 1)
        assert trio.current_time() - units.times[0] == pytest.approx(waited)


@pytest.mark.parametrize("mode", ["tcp", "rtu"])
@pytest.mark.parametrize(("asked", "pause"), [([0.5], 0.5), ([0.5, 0], 0.2)])
async def test_message_spacing_can_be_set_and_withdrawn(theirs, mode, asked, pause):
    async with (units := Units(mode)).open(delay_before_next=0.2) as bus:
        unit = adapt(bus.unit(1))
        for seconds in asked:
            unit.set_message_spacing(seconds)
        for _ in range(2):
            await unit.read_coils(0, 1)
    assert units.times[1] - units.times[0] == pytest.approx(pause)


async def test_spacing_is_kept_before_a_request_too_and_is_not_doubled(theirs):
    async with (units := Units("tcp")).open(concurrency=4) as bus:
        (unit := adapt(bus.unit(1))).set_message_spacing(0.5)
        await unit.read_coils(0, 1)
        await bus.unit(2).read_coils(0, 1)
        await trio.sleep(0.1)
        await unit.read_coils(0, 1)
        await unit.write_coil(0, True)
        await trio.sleep(2)
        await unit.read_coils(0, 1)
    assert [at - units.times[0] for at in units.times] == pytest.approx([0, 0.5, 1, 1.5, 3.5])


async def test_a_write_that_waits_for_its_spacing_cannot_undo_an_urgent_write(theirs):
    async def start():
        with pytest.raises(theirs.ModbusError, match="urgent write"):
            await unit.write_register(0, 1)

    async with (units := Units("tcp")).open() as bus, trio.open_nursery() as nursery:
        unit, stop = adapt(bus.unit(1)), adapt(bus.unit(1, urgent=True))
        for each in (unit, stop):
            each.set_message_spacing(0.5)
        nursery.start_soon(start)
        await trio.sleep_until(0.2)
        await stop.write_register(0, 0)
    assert units.times == [0.2] and units.registers[1] == {0: 0}


async def test_a_connect_delay_follows_each_connection_until_it_is_withdrawn(theirs):
    async def wait_after_connecting():
        await unit.disconnect()
        await bus.device.wait_for(DeviceState.READY)
        connected_at = trio.current_time()
        await unit.read_coils(0, 1)
        return units.times[-1] - connected_at

    async with (units := Units("tcp")).open() as bus:
        (unit := adapt(bus.unit(1))).require_connect_delay(2)
        opened_at = trio.current_time()
        for _ in range(2):
            await unit.read_coils(0, 1)
        assert units.times == pytest.approx([opened_at + 2] * 2)
        assert await wait_after_connecting() == pytest.approx(2)
        unit.require_connect_delay(None)
        assert await wait_after_connecting() == 0


async def test_a_callback_hears_of_each_loss_but_not_of_disconnect_or_closing(theirs, caplog):
    async def lose_the_connection():
        units.wire.inject(Disconnect())
        with suppress(theirs.ModbusConnectionError):
            await unit.read_coils(0, 1)
        await unit.read_coils(0, 1)

    losses, dropped = [], []
    async with (units := Units("tcp")).open() as bus:
        unit = adapt(bus.unit(1))
        unit.on_connection_lost(lambda: losses.append(1))
        unsubscribe = adapt(bus).on_connection_lost(lambda: dropped.append(1))
        await lose_the_connection()
        unsubscribe()
        await adapt(bus.unit(2)).disconnect()
        await unit.read_coils(0, 1)
        await lose_the_connection()
    assert (losses, dropped) == ([1, 1], [1])


async def test_it_is_their_kind_of_unit_but_for_the_rare_functions(theirs):
    async with Units("tcp").open() as bus:
        unit = adapt(bus.unit(1))
        assert isinstance(unit, theirs.ModbusUnit)
        with pytest.raises(NotImplementedError, match=r"Unit\.request"):
            await unit.read_file_record(1, 2, 3)
        for name in ("require_timeout", "set_message_spacing", "require_connect_delay"):
            with pytest.raises(ValueError, match="0 or more"):
                getattr(unit, name)(-1)
        with pytest.raises(TypeError, match="takes a Bus"):
            adapt(bus.device)


async def test_a_bus_becomes_a_connection_that_keeps_its_units(theirs):
    async with (units := Units("tcp")).open() as bus:
        connection = adapt(bus)
        assert connection.for_unit(2) is connection.for_unit(2)
        await connection.for_unit(2).write_register(0, 5)
        assert connection.connected and units.registers[2] == {0: 5}


def test_with_a_thread_it_is_awaited_from_asyncio(theirs, caplog):
    async def main(unit):
        lost = asyncio.Event()
        unit.on_connection_lost(lost.set)
        unit.set_message_spacing(0.001)
        await unit.disconnect()
        values = await asyncio.gather(*(unit.read_input_registers(n, 1) for n in (7, 8)))
        assert values == [[7], [8]] and not lost.is_set()
        units.wire.inject(Disconnect())
        with pytest.raises(theirs.ModbusConnectionError):
            await unit.read_coils(0, 1)
        await asyncio.wait_for(lost.wait(), 30)

    with ProcessorThread() as thread:
        bus = thread.enter((units := Units("tcp")).open(watchdog=30))
        asyncio.run(main(adapt(bus, thread).for_unit(1)))
