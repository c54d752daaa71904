"""Any mix of queries, writes, stops, typos and restarts."""

from contextlib import contextmanager
from math import inf

import pytest
import trio
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from tests.scpi.bench import ID, IDENTITY, Meter
from trio_commands import CommandError, Halted
from trio_commands.devices import DeviceState
from trio_commands.scpi._interlock import Interlock
from trio_commands.scpi._probes import Probes
from trio_commands.testing import TrioStateMachine, initialize, invariant, rule

SECONDS = st.sampled_from([0, 0.013, 0.31, 1.7, 2.9, 4.3, 11])
QUERIES = st.sampled_from(["ECHO?", "ECHO?", "ECHO?", "TYPO?", "*IDN?", "BAD?", "TORN?"])


class Resyncing(TrioStateMachine):
    """No answer is wrong, and once the trouble is over, every query is answered.

    No write follows a stop that was given after it. After a restart that may have lost a setting,
    no ordinary write or read arrives until the program has cleared the halt.
    """

    @initialize(
        latency=st.sampled_from([0.11, 0.43, 0]),
        gateway=st.booleans(),
        discards_unread=st.booleans(),
        has_on_connect=st.booleans(),
        echo=st.sampled_from([None, None, b"\n", b"\r\n"]),
        left=st.sampled_from([b"", b"left\n", ID + b"\n"]),
    )
    async def open(self, latency, gateway, discards_unread, has_on_connect, echo, left):
        replies = {b"BAD?": self.bad_block, b"TORN?": self.torn_string, b"POLL?": b"poll\n"}
        latency += 0.005 if echo else 0  # No reply comes before its echo.
        self.meter = meter = Meter(replies, latency=latency, gateway=gateway)
        self.count = self.last_stop = 0
        self.has_on_connect = has_on_connect
        self.has_settings = self.has_lost_settings = False
        self.faults = []
        meter.discards_unread, meter.echo, meter.watch = discards_unread, echo, self.watch
        meter.owe(left, 0.2)
        on_connect = self.check if has_on_connect else None
        opening = meter.open(wait=False, recover_timeout=4, on_connect=on_connect, echo=bool(echo))
        self.instrument = await self.enter(opening)

    def bad_block(self):
        self.meter.owe(b"#0a\n", 0.1)
        self.meter.owe(b"b\n", 0.1)
        return b"c\n"

    def torn_string(self):
        self.meter.owe(b'"a\n', 0.1)
        return b'b"\n'

    def watch(self, message):
        header, _, number = message.partition(b" ")
        if header == b"STOP":
            self.last_stop = max(self.last_stop, int(number))
        if header == b"SET" and int(number) < self.last_stop:
            self.faults.append("a write undid a stop")
        if header in (b"SET", b"POLL?") and self.has_lost_settings:
            self.faults.append("a restart went unnoticed")
        self.has_settings |= header in (b"SET", b"STOP")

    @invariant()
    def the_instrument_has_heard_nothing_wrong(self):
        assert self.faults == []

    @contextmanager
    def carrying_on(self):
        try:
            yield
        except Halted:
            self.has_lost_settings = False
            self.instrument.device.processor.clear_halt()
        except CommandError:
            pass

    async def check(self, instrument, query="ECHO?", takes=0, **options):
        self.count += 1
        right = {"ECHO?": str(self.count), "*IDN?": IDENTITY}.get(query)
        message = f"ECHO? {right},{takes}" if query == "ECHO?" else query
        assert await instrument.query(message, **options) == right, "wrong answer"

    async def try_to(self, patience, query, takes, urgent):
        with trio.move_on_after(patience), self.carrying_on():
            await self.check(self.instrument, query, takes, urgent=urgent)

    @rule(patience=SECONDS, query=QUERIES, takes=SECONDS, urgent=st.booleans())
    async def ask(self, patience, query, takes, urgent):
        await self.try_to(patience, query, takes, urgent)

    @rule(patience=SECONDS, query=QUERIES, takes=SECONDS, urgent=st.booleans())
    def ask_from_another_task(self, patience, query, takes, urgent):
        self.nursery.start_soon(self.try_to, patience, query, takes, urgent)

    @rule(urgent=st.lists(st.booleans(), min_size=1, max_size=3))
    async def write_from_other_tasks(self, urgent):
        async def write(is_urgent):
            self.count += 1
            with self.carrying_on():
                header = "STOP" if is_urgent else "SET"
                await self.instrument.write(f"{header} {self.count}", urgent=is_urgent)

        for is_urgent in urgent:
            self.nursery.start_soon(write, is_urgent)

    @rule()
    async def poll(self):
        with self.carrying_on():
            assert await self.instrument.query("POLL?", read_only=True) == "poll", "wrong answer"

    @rule(takes=st.lists(SECONDS, min_size=1, max_size=3))
    async def give_up_on_queries_as_soon_as_they_are_written(self, takes):
        async def insist(seconds):
            while True:
                await self.try_to(inf, "ECHO?", seconds, False)

        for seconds in takes:
            before = len(self.meter.messages)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(insist, seconds)
                while len(self.meter.messages) == before:
                    await self.meter.hear()
                nursery.cancel_scope.cancel()
        await self.try_to(inf, "ECHO?", 0, False)

    @rule(seconds=SECONDS)
    async def wait(self, seconds):
        await trio.sleep(seconds)

    @rule(seconds=SECONDS)
    async def switch_off_behind_a_gateway(self, seconds):
        self.meter.forget()
        self.meter.is_deaf = True
        await self.try_to(seconds, "ECHO?", 0, False)
        self.meter.is_deaf = False

    @rule()
    def lose_the_connection(self):
        is_set_up = self.instrument.device.state is DeviceState.READY
        self.has_lost_settings |= is_set_up and self.has_settings and not self.has_on_connect
        self.meter.hang_up()

    async def teardown(self):
        if not hasattr(self, "instrument"):
            return
        for _ in range(100):
            with self.carrying_on():
                await self.check(self.instrument)
                if not self.nursery.child_tasks:
                    break
            await trio.sleep(1)
        for _ in range(3):
            await self.check(self.instrument)


TestResyncing = pytest.mark.usefixtures("caplog")(Resyncing.TestCase)
TestResyncing.settings = settings(stateful_step_count=15)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (Probes, "note_probe", "wrong answer"),
        (Interlock, "_note_urgent", "a write undid a stop"),
        (Interlock, "_stop_watching_halt", "a restart went unnoticed"),
    ],
)
@pytest.mark.long
def test_the_model_finds_a_rule_that_is_missing(owner, name, fault, monkeypatch, caplog):
    always_none = property(lambda _: None, lambda *_: None)
    stand_in = (lambda *_: None) if hasattr(owner, name) else always_none
    monkeypatch.setattr(owner, name, stand_in, raising=False)
    no_shrinking = settings(TestResyncing.settings, phases=[Phase.generate], max_examples=500)
    with pytest.raises((AssertionError, ExceptionGroup)) as info:
        run_state_machine_as_test(Resyncing, settings=no_shrinking)
    assert fault in repr(info.value)
