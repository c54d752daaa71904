"""Test a small driver with the testing kit.

pytest examples/test_driver.py
"""

from contextlib import suppress

import pytest
import trio
from hypothesis.strategies import integers

from trio_commands import CommandError, CommandTimeoutError
from trio_commands.devices import Delimited, Reconnect, open_device
from trio_commands.testing import (
    Drop,
    FakeDevice,
    TrioStateMachine,
    cancel_everywhere,
    faults,
    initialize,
    rule,
)

LINES = Delimited(b"\n")


class PowerSupply:
    """The driver."""

    def __init__(self, device):
        self.device = device

    async def set(self, volts, **options):
        await self.device.request(b"VOLT %d" % volts, **options)

    async def get(self):
        return int(await self.device.request(b"VOLT?"))

    async def pulse(self, volts, seconds):
        try:
            await self.set(volts)
            await trio.sleep(seconds)
        finally:
            # The shield gets it past a cancellation, and `urgent` past a halt or a lost reply.
            with trio.CancelScope(shield=True):
                await self.set(0, urgent=True, start_within=1)


class Hardware:
    def __init__(self):
        self.volts = 0
        self.wire = FakeDevice(self.respond, LINES)

    def respond(self, request):
        if request == b"VOLT?":
            return b"%d" % self.volts
        self.volts = int(request.removeprefix(b"VOLT "))
        return b"OK"

    def open(self):
        return open_device(self.wire.connect, LINES, watchdog=1, resync=Reconnect())


class NeverLies(TrioStateMachine):
    @initialize()
    async def connect(self):
        self.hardware = Hardware()
        self.supply = PowerSupply(await self.enter(self.hardware.open()))

    @rule(volts=integers(0, 30), fault=faults())
    async def set(self, volts, fault):
        self.hardware.wire.inject(fault)
        with suppress(CommandError):
            await self.supply.set(volts)
            assert self.hardware.volts == volts

    @rule(fault=faults())
    async def get(self, fault):
        self.hardware.wire.inject(fault)
        with suppress(CommandError):
            assert await self.supply.get() == self.hardware.volts


TestNeverLies = NeverLies.TestCase


def test_a_pulse_ends_at_zero_wherever_it_is_cancelled():
    hardware = Hardware()

    async def scenario():
        async with hardware.open() as device:
            await PowerSupply(device).pulse(12, seconds=5)

    def check():
        assert hardware.volts == 0

    cancel_everywhere(scenario, check=check)


async def test_a_pulse_ends_at_zero_after_a_lost_reply_and_a_halt(autojump_clock):
    async def halt_soon():
        await trio.sleep(2)
        device.processor.halt("door opened")

    hardware = Hardware()
    async with hardware.open() as device, trio.open_nursery() as nursery:
        hardware.wire.inject(Drop())
        with pytest.raises(CommandTimeoutError):
            await PowerSupply(device).pulse(12, seconds=5)
        nursery.start_soon(halt_soon)
        await PowerSupply(device).pulse(24, seconds=5)
    assert hardware.wire.received == [b"VOLT 12", b"VOLT 0", b"VOLT 24", b"VOLT 0"]
