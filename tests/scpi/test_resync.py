"""The identity, and getting back in step with nothing else."""

from contextlib import suppress
from itertools import count

import pytest
import trio

from tests.scpi.bench import ID, IDENTITY, Meter, give_up_after
from trio_commands import CommandError, CommandTimeoutError, RecoveryError
from trio_commands.devices import FramingError
from trio_commands.scpi._probes import Probes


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


@pytest.mark.parametrize("apart", [0, 0.01])
async def test_many_lines_that_an_earlier_process_left_are_passed(apart, caplog):
    meter = Meter(latency=0.01, gateway=True)
    meter.owe(b"", 0.1)
    for number in range(200):
        meter.owe(b"%d\n" % number, apart)
    async with meter.open() as instrument:
        assert (instrument.identity, await instrument.query("ECHO? a")) == (IDENTITY, "a")
    assert meter.probes <= 20


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        (ID + b"\r\n=>\r\n", f"b'{IDENTITY}', b'=>'"),
        (map(b"ACME,Clock,%d\n".__mod__, count()).__next__, r"b'ACME,Clock,\d+', b'ACME,Clock,"),
        (b"x" * 2000 + b"\n", "b'x{80}', "),
    ],
)
async def test_if_no_reply_comes_twice_running_the_error_shows_what_came(reply, shown, caplog):
    with pytest.raises(RecoveryError) as info:
        async with (meter := Meter({b"*IDN?": reply}, latency=0.03)).open():
            pytest.fail("it opened")
    assert info.match(shown) and "switched off" not in str(info.value)
    assert meter.probes <= 20


async def test_calls_that_wait_for_the_first_identity_are_told_what_came_too(caplog):
    async with (meter := Meter({b"*IDN?": ID + b"\n=>\n"}, latency=0.03)).open(wait=False) as dmm:
        for _ in range(2):
            with pytest.raises(RecoveryError, match="b'=>'"):
                await dmm.query("ECHO? 1")
        meter.replies[b"*IDN?"] = ID + b"\n"  # Somebody has turned the prompt off.
        await trio.sleep(60)
        assert await dmm.query("ECHO? 2") == "2"


async def test_broken_replies_to_the_probes_draw_only_a_few_more():
    async with (meter := Meter(latency=0.03)).open() as instrument:
        await give_up_after(1, instrument.query, "TYPO?")
        meter.replies[b"*IDN?"], before = b"#0\n", meter.probes
        with pytest.raises(RecoveryError):
            await instrument.query("ECHO? 1")
        assert meter.probes - before == 17
        meter.replies[b"*IDN?"] = ID + b"\n"
        assert await instrument.query("ECHO? 2") == "2"


async def test_the_allowance_of_probes_is_renewed_by_each_identity():
    async with (meter := Meter(latency=0.01)).open() as instrument:
        for _ in range(20):
            await give_up_after(0.1, instrument.query, "TYPO?")
            meter.replies[b"*IDN?"] = iter([b"noise" + ID + b"\n", *[ID + b"\n"] * 9]).__next__
            with trio.fail_after(1):
                assert await instrument.query("ECHO? 1") == "1"


@pytest.mark.parametrize("left", [0, 3])
@pytest.mark.parametrize("latency", [0.005, 0.025])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
async def test_an_instrument_that_echoes_is_refused_with_the_cure(ending, latency, left, caplog):
    meter = Meter(latency=latency, gateway=True)
    meter.echo = ending
    for number in range(left):  # Each draws a probe, so two identities come with no echo between.
        meter.owe(b"%d\n" % number, 0.001 if number else 0.051)
    with pytest.raises(RecoveryError, match=r"echoes what it is sent, so give .* echo=True"):
        async with meter.open():
            pytest.fail("it opened")
    assert meter.probes <= 20


@pytest.mark.parametrize(
    ("terminator", "ending"),
    [("\n", "\n"), ("\n", "\r\n"), ("\r", "\r\n"), ("\r\n", "\r\n"), ("\r\n", "\r\r\n")],
)
async def test_with_that_cure_it_works(terminator, ending):
    meter = Meter(latency=0.025, terminator=terminator.encode())
    meter.echo = ending.encode()
    async with meter.open(echo=True, terminator=terminator) as instrument:
        await instrument.write("VOLT 1")
        assert (instrument.identity, await instrument.query("ECHO? 1")) == (IDENTITY, "1")
        await give_up_after(0.01, instrument.query, "ECHO? late")
        assert await instrument.query("ECHO? 2") == "2"


async def test_an_instrument_that_echoes_is_found_again_after_it_has_missed_a_probe():
    meter = Meter(latency=0.025)
    meter.echo = b"\n"
    async with meter.open(echo=True) as instrument:
        meter.is_deaf = True
        for _ in range(2):
            with pytest.raises(CommandError):
                await instrument.query("ECHO? 1")
        meter.is_deaf = False
        assert await instrument.query("ECHO? 2") == "2"


async def test_echoes_that_an_earlier_process_left_are_no_identity(caplog):
    meter = Meter(latency=0.025, gateway=True)
    meter.echo = b"\n"
    meter.owe(b"*IDN?\n" * 3, 0.06)
    async with meter.open(echo=True) as instrument:
        assert (instrument.identity, await instrument.query("ECHO? 1")) == (IDENTITY, "1")


async def test_an_echo_that_is_turned_on_later_is_no_answer():
    async with (meter := Meter(latency=0.025)).open() as instrument:
        meter.echo = b"\r\n"
        for _ in range(2):
            with pytest.raises(FramingError, match="echo=True"):
                await instrument.query("ECHO? 1")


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


async def test_nor_if_their_replies_come_while_a_probe_waits():
    async with (meter := Meter()).open(wait=False) as instrument:
        meter.is_deaf = (
            True  # The first probe is lost, so the two replies come before any identity.
        )
        await trio.sleep(0.1)
        meter.is_deaf = False
        for _ in range(2):
            await give_up_after(0.1, instrument.query, "ECHO? 1,1", urgent=True)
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


@pytest.mark.parametrize("has_asked_before", [True, False])
async def test_leaving_after_a_typo_waits_only_for_a_probe(has_asked_before):
    async with (meter := Meter(latency=0.01)).open() as instrument:
        if has_asked_before:
            await instrument.query("ECHO? 0")
        with pytest.raises(CommandTimeoutError):
            await instrument.query("TYPO?")
        before, left_at = meter.probes, trio.current_time()
    assert trio.current_time() - left_at == pytest.approx(0.01 * (meter.probes - before))
    assert 1 <= meter.probes - before <= 2 - has_asked_before
