"""The identity, and getting back in step with nothing else."""

from contextlib import suppress
from math import inf

import pytest
import trio
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from tests.scpi.bench import ID, IDENTITY, Meter, give_up_after
from trio_commands import CommandError, CommandTimeoutError, RecoveryError
from trio_commands.scpi._probes import Probes
from trio_commands.testing import TrioStateMachine, initialize, rule


async def test_an_instrument_may_turn_its_headers_on_and_off():
    async with (meter := Meter({b"*IDN?": b"*IDN " + ID + b"\n"})).open() as instrument:
        assert instrument.identity == await instrument.query("*IDN?") == IDENTITY
        meter.replies[b"*IDN?"] = ID + b"\n"
        await give_up_after(1, instrument.query, "TYPO?")
        assert await instrument.query("ECHO? 1") == "1"
    assert meter.messages == [b"TYPO?", b"ECHO? 1"]


@pytest.mark.parametrize(
    "identity",
    ["GW,GDM8251A,1.0", "LSG Serial #1234", "ACME,#A7,1", "ACME,#1234,1", 'A,5",0;1', 'A,"B,0,1'],
)
async def test_an_odd_identity(identity):
    async with Meter({b"*IDN?": identity.encode() + b"\n"}).open() as instrument:
        assert instrument.identity == await instrument.query("*IDN?") == identity
        await give_up_after(1, instrument.query, "TYPO?")
        assert await instrument.query("ECHO? 1") == "1"


@pytest.mark.parametrize("reply", [None, b"ACME,#45210,1.0\n"])
async def test_an_identity_that_cannot_be_read_is_refused_by_name(reply, caplog):
    with pytest.raises(CommandError, match=r"(?s)same answer to \*IDN\? twice.*looks like a block"):
        async with Meter({b"*IDN?": reply}).open():
            pytest.fail("it opened")


@pytest.mark.parametrize("left", [b"1.5\n", b"#13a\nb\n", b"b\n1\n", ID + b"\n"])
async def test_a_reply_that_an_earlier_process_left_answers_nothing(left, caplog):
    (meter := Meter(latency=0.1, gateway=True)).owe(left, 1)
    async with meter.open() as instrument:
        assert instrument.identity == IDENTITY
        await give_up_after(0.01, instrument.query, "ECHO? 1")
        assert await instrument.query("ECHO? 2") == "2"


async def test_the_identity_never_answers_a_query(caplog):
    async with (meter := Meter()).open() as instrument:
        meter.owe(ID + b"\n", 0.1)
        assert await instrument.query("ECHO? 1") == "1"


async def test_a_users_own_probe_is_answered_by_the_identity_alone(caplog):
    async with (meter := Meter({b"*idn?": ID + b"\n"})).open() as instrument:
        meter.owe(b"stray\n", 1)
        assert await instrument.query("*idn?") == IDENTITY
        assert trio.current_time() == 1.05


async def test_a_typo_costs_one_watchdog_and_one_probe():
    async with (meter := Meter()).open() as instrument:
        await instrument.query("ECHO? 0")
        before = meter.probes
        with pytest.raises(CommandTimeoutError, match=r"errors\(\) tells"):
            await instrument.query("TYPO?")
        assert await instrument.query("ECHO? 1") == "1"
        assert (trio.current_time(), meter.probes - before) == (2.05, 1)


async def ask_past_an_old_probe():
    """The story at the top of `_probes.py`."""
    async with (meter := Meter()).open(recover_timeout=10) as instrument:
        await instrument.query("ECHO? 0")
        await give_up_after(1, instrument.query, "ECHO? slow,12")
        meter.latency = 3
        with pytest.raises(RecoveryError):
            await instrument.query("ECHO? never")
        await give_up_after(5, instrument.query, "ECHO? late,1")
        meter.latency = 0
        return await instrument.query("ECHO? right", watchdog=10)


async def test_an_old_probe_does_not_end_the_resync(caplog):
    assert await ask_past_an_old_probe() == "right"


async def test_it_would_if_old_probes_were_not_counted(monkeypatch, caplog):
    monkeypatch.setattr(Probes, "note_probe", lambda self: None)
    assert await ask_past_an_old_probe() == "late"


async def test_a_late_reply_does_not_vouch_for_a_probe_that_came_after_its_query(caplog):
    async with (meter := Meter()).open() as instrument:
        await instrument.query("ECHO? 0")
        await give_up_after(1, instrument.query, "ECHO? slow,3")
        meter.latency = 1
        await give_up_after(0.1, instrument.query, "*IDN?", urgent=True)
        await trio.sleep(2)
        await give_up_after(1.5, instrument.query, "ECHO? late")
        assert await instrument.query("ECHO? right", watchdog=10) == "right"


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_urgent_query_makes_the_probe_that_it_passes_old(is_nested, caplog):
    async def ask_urgently():
        await give_up_after(0.1, instrument.query, "ECHO? urgent,1", urgent=not is_nested)

    async with (meter := Meter()).open() as instrument:
        await instrument.query("ECHO? 0")  # Now no probe is unanswered.
        await give_up_after(1, instrument.query, "TYPO?")
        meter.latency = 1
        with pytest.raises(CommandTimeoutError):  # This only sends the probe.
            await instrument.query("ECHO? never", start_within=0.1)
        if is_nested:
            await instrument.device.processor.run(ask_urgently, urgent=True)
        else:
            await ask_urgently()
        assert await instrument.query("ECHO? right", watchdog=10) == "right"


@pytest.mark.parametrize("query", ["ECHO? 1", "*IDN?"])
async def test_an_impatient_caller_does_not_keep_it_from_recovering(query):
    async def is_answered():
        with trio.move_on_after(1), suppress(CommandError):
            return bool(await instrument.query(query))

    async with (meter := Meter(latency=0.07)).open() as instrument:
        meter.is_deaf = True
        while meter.probes < 40:
            await is_answered()
        meter.is_deaf = False
        assert any([await is_answered() for _ in range(20)])
        await give_up_after(0.01, instrument.query, "TYPO?")
        assert any([await is_answered() for _ in range(20)])


async def test_urgent_calls_and_on_close_do_not_wait_for_the_identity(caplog):
    meter = Meter({b"*IDN?": None})
    async with meter.open(wait=False, on_close=lambda smu: smu.write("OUTP OFF")) as instrument:
        await instrument.write("ABOR", urgent=True)
        assert (instrument.identity, trio.current_time()) == (None, 0.05)
    assert meter.messages == [b"ABOR", b"OUTP OFF"]


async def test_urgent_queries_that_get_the_same_reply_do_not_pass_for_the_identity(caplog):
    async with Meter(latency=0.5).open(wait=False) as instrument:
        for _ in range(2):
            await give_up_after(0.1, instrument.query, "ECHO? 1", urgent=True)
        assert (await instrument.query("ECHO? 2"), instrument.identity) == ("2", IDENTITY)


@pytest.mark.parametrize("is_owed", [False, True])
async def test_the_identity_is_read_at_each_connection(is_owed, caplog):
    async with (meter := Meter()).open() as instrument:
        if is_owed:
            await give_up_after(1, instrument.query, "TYPO?")
        meter.replies[b"*IDN?"] = b"ACME,Meter,7,2.0\n"
        meter.hang_up()
        await trio.sleep(60)
        assert (await instrument.query("ECHO? 1"), instrument.identity) == ("1", "ACME,Meter,7,2.0")


SECONDS = st.sampled_from([0, 0.013, 0.31, 1.7, 2.9, 4.3, 11])
QUERIES = st.sampled_from(["ECHO?", "ECHO?", "ECHO?", "TYPO?", "*IDN?", "BAD?"])


class Resyncing(TrioStateMachine):
    """No answer is wrong, and once the trouble is over, every query is answered."""

    @initialize(
        latency=st.sampled_from([0.11, 0.43, 0]),
        gateway=st.booleans(),
        discards_unread=st.booleans(),
        has_on_connect=st.booleans(),
        left=st.sampled_from([b"", b"left\n", ID + b"\n"]),
    )
    async def open(self, latency, gateway, discards_unread, has_on_connect, left):
        self.meter = meter = Meter({b"BAD?": self.bad_block}, latency=latency, gateway=gateway)
        self.count = 0
        meter.discards_unread = discards_unread
        meter.owe(left, 0.2)
        on_connect = self.check if has_on_connect else None
        opening = meter.open(wait=False, recover_timeout=4, on_connect=on_connect)
        self.instrument = await self.enter(opening)

    def bad_block(self):
        self.meter.owe(b"#0a\n", 0.1)
        self.meter.owe(b"b\n", 0.1)
        return b"c\n"

    async def check(self, instrument, query="ECHO?", takes=0, **options):
        self.count += 1
        right = {"ECHO?": str(self.count), "*IDN?": IDENTITY}.get(query)
        message = f"ECHO? {right},{takes}" if query == "ECHO?" else query
        assert await instrument.query(message, **options) == right, "wrong answer"

    async def try_to(self, patience, query, takes, urgent):
        with trio.move_on_after(patience), suppress(CommandError):
            await self.check(self.instrument, query, takes, urgent=urgent)

    @rule(patience=SECONDS, query=QUERIES, takes=SECONDS, urgent=st.booleans())
    async def ask(self, patience, query, takes, urgent):
        await self.try_to(patience, query, takes, urgent)

    @rule(patience=SECONDS, query=QUERIES, takes=SECONDS, urgent=st.booleans())
    def ask_from_another_task(self, patience, query, takes, urgent):
        self.nursery.start_soon(self.try_to, patience, query, takes, urgent)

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
        self.meter.hang_up()

    async def teardown(self):
        if not hasattr(self, "instrument"):
            return
        for _ in range(100):
            with suppress(CommandError):
                await self.check(self.instrument)
                if not self.nursery.child_tasks:
                    break
            await trio.sleep(1)
        for _ in range(3):
            await self.check(self.instrument)


TestResyncing = pytest.mark.usefixtures("caplog")(Resyncing.TestCase)
TestResyncing.settings = settings(stateful_step_count=15)


def test_the_model_finds_a_wrong_answer_if_old_probes_are_not_counted(monkeypatch, caplog):
    monkeypatch.setattr(Probes, "note_probe", lambda self: None)
    no_shrinking = settings(TestResyncing.settings, phases=[Phase.generate], max_examples=500)
    with pytest.raises((AssertionError, ExceptionGroup)) as info:
        run_state_machine_as_test(Resyncing, settings=no_shrinking)
    assert "wrong answer" in repr(info.value)
