"""Whatever the wire does, a call gives a right value or an error, and no false success."""

import itertools
from contextlib import suppress

import pytest
import trio
from hypothesis import settings
from hypothesis import strategies as st

from tests.modbus.units import MODES, VENDORS, Units, wrap
from trio_commands import CommandError
from trio_commands.testing import Corrupt, Delay, Split, TrioStateMachine, faults, initialize, rule

addresses = st.sampled_from([1, 1, 2, 9])  # There is no unit 9.
manners = st.sampled_from([{}, {}, {"urgent": True}, {"watchdog": 0.2}])
patience = st.sampled_from([0, 0.01, 0.5, 100, 100, 100])
FOREIGN = [
    "04 03 02 dead",
    "04 06 0007 002a",
    "01 04 02 dead",
    "01 03 06 dead dead dead",
    "01 03 0005 0001",
]


class BusMachine(TrioStateMachine):
    """Each read has its own address and each write its own value, so any mix-up shows."""

    @initialize(
        mode=st.sampled_from(MODES),
        echo=st.sampled_from(["none", "none", "declared", "undeclared"]),
        retries=st.integers(0, 1),
        concurrency=st.sampled_from([1, 4]),
    )
    async def open(self, mode, echo, retries, concurrency):
        echo = "none" if mode == "tcp" else echo
        self.units = Units(mode, echo=echo != "none", gateway=True)
        self.numbers, self.can_work = itertools.count(100, 61), echo != "undeclared"
        self.urgent_writes = set()
        # TCP has no checksum, and an echo that is held up for a watchdog looks like no echo.
        self.undetectable = Corrupt if mode == "tcp" else () if self.can_work else (Delay, Split)
        # Delays add up behind each other, and their sum must keep the promise of `lost_after`.
        options = (
            {"concurrency": concurrency} if mode == "tcp" else {"baudrate": 9600, "lost_after": 40}
        )
        options |= {"echo": True} if echo == "declared" else {}
        self.bus = await self.nursery.start(self.own, options | {"read_retries": retries})

    async def own(self, options, task_status):
        async with self.units.open(**options) as bus, trio.open_nursery() as self.calls:
            task_status.started(bus)
            await trio.sleep_forever()

    def start(self, call, seconds):
        async def attempt():
            with trio.move_on_after(seconds), suppress(CommandError):
                await call(next(self.numbers))

        self.calls.start_soon(attempt)

    @rule(unit=addresses, count=st.integers(1, 2), options=manners, seconds=patience)
    def read(self, unit, count, options, seconds):
        async def call(at):
            values = await self.bus.unit(unit).read_holding_registers(at, count, **options)
            assert unit != 9 and values == list(range(at, at + count))

        self.start(call, seconds)

    @rule(unit=addresses | st.just(0), is_single=st.booleans(), options=manners, seconds=patience)
    def write(self, unit, is_single, options, seconds):
        async def call(number):
            target, at = self.bus.unit(unit, **options), 50000 + number % 9000
            self.urgent_writes |= {number} if "urgent" in options else set()
            await (
                target.write_register(at, number)
                if is_single
                else target.write_registers(at, [number])
            )
            is_unconfirmed = unit == 0 or ("urgent" in options and not self.can_work)
            assert is_unconfirmed or self.units.registers[unit].get(at) == number

        self.start(call, seconds)

    @rule(unit=addresses, times=st.integers(1, 3), options=manners, seconds=patience)
    def ask_the_vendors_function(self, unit, times, options, seconds):
        async def call(number):
            data, reply = number.to_bytes(2), (bytes([VENDORS]) + number.to_bytes(2)) * times
            target = self.bus.unit(unit, read_only=True, **options)
            told = await target.request(VENDORS, data + times.to_bytes(2), reply_size=3 * times - 1)
            assert unit != 9 and told == reply[1:]

        self.start(call, seconds)

    @rule()
    def acknowledge_first(self):
        self.units.acknowledges_next = True
        self.spoil(Split(len(wrap(self.units.mode, b"\1\x83\5")), 0.3))

    @rule(fault=faults(max_seconds=1.5, dirty=True))
    def spoil(self, fault):
        if not isinstance(fault, self.undetectable):
            self.units.wire.inject(fault)

    @rule(body=st.sampled_from(FOREIGN))
    def another_master_talks(self, body):
        self.units.wire.emit(wrap(self.units.mode, bytes.fromhex(body)))

    @rule(seconds=st.sampled_from([0.002, 0.06, 1.1, 50]))
    async def wait(self, seconds):
        await trio.sleep(seconds)

    def check_the_order_of_writes(self):
        """None is sent twice, and none after an urgent write to its unit that was called later."""
        bodies = [body for body in self.units.asked if body[1] in (6, 16)]
        writes = [(body[0], int.from_bytes(body[-2:])) for body in bodies]
        assert len(writes) == len(set(writes))
        for (unit, number), (next_unit, next_number) in itertools.combinations(writes, 2):
            is_overtaking = number in self.urgent_writes and next_number not in self.urgent_writes
            if is_overtaking and (unit == next_unit or 0 in (unit, next_unit)):
                assert next_number > number

    async def teardown(self):
        if not hasattr(self, "bus"):
            return
        await trio.sleep(200)
        self.check_the_order_of_writes()
        for _ in range(100 * self.can_work):  # These use up the faults that are left.
            with suppress(CommandError):
                assert await self.bus.unit(1).read_holding_registers(7, 1) == [7]
                return
            await trio.sleep(60)
        assert not self.can_work


TestBus = pytest.mark.usefixtures("caplog")(BusMachine.TestCase)
TestBus.settings = settings(stateful_step_count=25)
