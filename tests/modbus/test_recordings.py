"""A user records a bus, and then tests their program against the recording."""

from contextlib import suppress

import pytest
import trio
from trio.testing import MockClock

from tests.modbus.units import MODES, Units
from trio_commands import CommandError
from trio_commands.modbus import open_modbus
from trio_commands.testing import FakeDevice, Split, explore, faults


async def run_the_pump(connect, mode, readings, **options):
    async def stop(bus):
        await bus.unit(2).write_coil(0, False)

    async with open_modbus(connect, mode=mode, on_close=stop, **options) as bus:
        await bus.unit(2).write_coil(0, True)
        for address in (7, 8, 9):
            with suppress(CommandError):
                [readings[address]] = await bus.unit(1).read_holding_registers(address, 1)


@pytest.fixture(params=MODES)
def recording(request, tmp_path):
    async def record():
        await run_the_pump(units.wire.connect, mode, {}, record=path)

    units, path = Units(mode := request.param), tmp_path / "bus.jsonl"
    units.wire.inject(Split(1, 0.01))
    trio.run(record, clock=MockClock(autojump_threshold=0))
    return mode, path, {"ids": slice(0, 2)} if mode == "tcp" else {}, units.wire.received


def test_a_recording_answers_as_the_bus_did(recording):
    mode, path, options, sent = recording
    fake, readings = FakeDevice.replaying(path, **options), {}
    trio.run(run_the_pump, fake.connect, mode, readings, clock=MockClock(autojump_threshold=0))
    assert readings == {7: 7, 8: 8, 9: 9}
    assert [request[2:] for request in fake.received] == [request[2:] for request in sent]


def test_under_explore_no_value_is_wrong_and_the_stop_goes_last(recording, caplog):
    async def scenario(trial):
        fake, readings = FakeDevice.replaying(path, **options), {}
        trial.inject_faults(fake, faults(max_seconds=1.4))
        with trial.cancellable(), suppress(CommandError):
            await run_the_pump(fake.connect, mode, readings, lost_after=10)
        assert all(address == value for address, value in readings.items())
        writes = [request[2:] for request in fake.received if request[2:] in (start, stop)]
        assert writes[-1:] in ([], [stop])

    mode, path, options, sent = recording
    start, stop = sent[0][2:], sent[-1][2:]
    assert explore(scenario, runs=60, seed=1) > 30
