"""modbus-connection's register maps, and a device library that is built on them."""

import sys
from contextlib import suppress

import pytest
import trio

from tests.modbus.units import MODES, Units
from trio_commands import CommandTimeoutError, RecoveryError
from trio_commands.modbus import adapt
from trio_commands.testing import Disconnect

pytestmark = pytest.mark.usefixtures("caplog")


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


async def test_our_errors_become_theirs(theirs):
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
