"""Gateways from Modbus TCP to RTU, which serve one request at a time."""

from contextlib import suppress

import pytest
import trio
from pytest import approx

from tests.modbus.units import MBAP, Units
from trio_commands import CommandError, CommandTimeoutError
from trio_commands.modbus import ModbusError
from trio_commands.testing import Delay, Disconnect, FakeDevice

PUMP, METERS = 4, (1, 2, 3, 5, 6)


class Gateway(Units):
    """Like mbusd: it tries a dead unit for 2.1 s, and then answers with code 11."""

    def __init__(self, dead):
        super().__init__("tcp", alive={PUMP, *METERS} - set(dead))
        self.wire = FakeDevice(self.serve_in_turn, MBAP)

    async def serve_in_turn(self, frame):
        await trio.sleep(0.1 if frame[6] in self.alive else 2.1)
        if frame[6] not in self.alive:
            self.script = [[f"{frame[6]:02x} {frame[7] | 0x80:02x} 0b"]]
        return self.respond(frame)


async def poll_the_meters(bus, outcomes):
    async def poll(meter):
        while True:
            due = trio.current_time() + 5
            try:
                outcomes.append((meter, await bus.unit(meter).read_input_registers(meter, 1)))
            except CommandError as error:
                outcomes.append((meter, type(error)))
            await trio.sleep_until(due)

    async with trio.open_nursery() as nursery:
        for meter in METERS:
            nursery.start_soon(poll, meter)


@pytest.mark.parametrize("options", [{}, {"watchdog": 1}], ids=str)
@pytest.mark.parametrize("seconds", [20, 20.9, 22.3, 23.8, 25.1, 61])
async def test_the_pump_stops_although_three_of_five_meters_are_dead(seconds, options, caplog):
    gateway = Gateway(dead=(2, 3, 5))
    with trio.move_on_at(seconds):
        async with gateway.open(
            on_close=lambda bus: bus.unit(PUMP).write_coil(0, False), **options
        ) as bus:
            await bus.unit(PUMP).write_coil(0, True)
            await poll_the_meters(bus, [])
    assert gateway.coils[PUMP] == {0: False}
    stops = [at for at, body in zip(gateway.times, gateway.asked, strict=True) if body[1] == 5][1:]
    assert stops[0] <= seconds + 2.2  # At most one dead meter is ahead of it.


@pytest.mark.parametrize(
    ("options", "error"), [({}, ModbusError), ({"watchdog": 1}, CommandTimeoutError)], ids=str
)
async def test_a_dead_meter_fails_no_healthy_poll_and_never_rests(options, error):
    outcomes = []
    async with Gateway(dead=[2]).open(**options) as bus:
        with trio.move_on_after(59):
            await poll_the_meters(bus, outcomes)
    assert len(outcomes) == 60
    assert all(outcome == (error if meter == 2 else [meter]) for meter, outcome in outcomes)


@pytest.mark.parametrize("late", [3.5, 4.9])
async def test_a_late_reply_that_is_given_the_newest_id_answers_no_other_read(late):
    async def relay(request, seconds):
        [reply] = units.respond(request)
        await trio.sleep(seconds)
        units.wire.emit(units.wire.received[-1][:2] + reply[2:])

    units, delays = Units("tcp"), iter([late, 2.5])
    async with trio.open_nursery() as nursery:
        units.wire = FakeDevice(lambda ask: nursery.start_soon(relay, ask, next(delays)), MBAP)
        async with units.open() as bus:
            with pytest.raises(CommandTimeoutError):
                await bus.unit(1).read_holding_registers(10, 1)
            assert await bus.unit(1).read_holding_registers(20, 1) == [20]
    assert units.times[1] - units.times[0] == approx(late)


@pytest.mark.parametrize(
    ("options", "timed_out_at", "next_at"),
    [
        ({}, 3, 5),
        ({"watchdog": 1}, 1, 5),
        ({"watchdog": 10}, 10, 12),
        ({"lost_after": 8}, 3, 8),
        ({"watchdog": 1, "lost_after": 0}, 1, 1),
        ({"concurrency": 2}, 3, 3),
        ({"concurrency": 2, "lost_after": 0}, 3, 3),
    ],
    ids=str,
)
async def test_after_silence_the_next_request_waits_until_lost_after(
    options, timed_out_at, next_at
):
    async with (units := Units("tcp")).open(**options) as bus:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(9).read_coils(0, 1)
        assert trio.current_time() - units.times[0] == approx(timed_out_at)
        await bus.unit(1).read_coils(0, 1)
    assert units.times[1] - units.times[0] == approx(next_at)


def test_lost_after_and_concurrency_do_not_go_together():
    with pytest.raises(ValueError, match="concurrency"):
        Units("tcp").open(lost_after=5, concurrency=2)


async def test_an_urgent_write_does_not_wait_and_is_confirmed_by_its_id():
    async with (units := Units("tcp")).open() as bus:
        with pytest.raises(CommandTimeoutError):
            await bus.unit(9).read_coils(0, 1)
        await bus.unit(1).write_coil(0, False, urgent=True)
        assert trio.current_time() - units.times[0] == approx(3)


async def test_an_urgent_write_cancels_no_read():
    (units := Units("tcp")).wire.inject(Delay(1))
    async with units.open() as bus, trio.open_nursery() as nursery:
        nursery.start_soon(bus.unit(1).read_coils, 0, 1)
        await trio.sleep_until(0.5)
        await bus.unit(1).write_coil(0, False, urgent=True)
    assert units.times[1] == 0.5


async def test_neither_closing_nor_the_next_opener_waits_for_a_missing_reply():
    units = Units("tcp")
    for _ in range(2):
        async with units.open() as bus:
            with suppress(CommandTimeoutError):
                await bus.unit(9).read_coils(0, 1)
    assert units.times == approx([0, 3]) and trio.current_time() == approx(6)


async def test_the_wait_ends_when_the_server_hangs_up(caplog):
    (units := Units("tcp")).wire.inject(Disconnect())
    async with units.open(read_retries=1) as bus:
        assert await bus.unit(1).read_holding_registers(7, 1) == [7]
    assert units.times[1] - units.times[0] < 1
