"""What each method sends, and what it makes of a good reply."""

import array
import math

import pytest
import trio

from tests.scpi.bench import IDENTITY, Meter
from trio_commands import CommandTimeoutError, Halted
from trio_commands.devices import FramingError
from trio_commands.scpi import _messages, open_instrument
from trio_commands.testing import FakeDevice


@pytest.mark.parametrize("terminator", ["\n", "\r", "\r\n"])
async def test_a_first_reading(terminator):
    meter = Meter(terminator=terminator.encode())
    async with meter.open(terminator=terminator, name="smu") as smu:
        assert (smu.identity, repr(smu)) == (IDENTITY, f"<Instrument 'smu': {IDENTITY}>")
        await smu.write("SOUR:VOLT 1;:OUTP ON")
        assert await smu.query_values("ECHO? 1e-3") == [0.001]
    assert meter.messages == [b"SOUR:VOLT 1;:OUTP ON", b"ECHO? 1e-3"]
    assert trio.current_time() == 0.05


async def test_tasks_share_an_instrument():
    async def ask(number):
        assert await instrument.query(f"ECHO? {number},0.1") == str(number)

    async with Meter().open() as instrument, trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(ask, number)
    assert trio.current_time() == pytest.approx(2.05)


@pytest.mark.parametrize(
    ("method", "message", "complaint"),
    [
        ("write", "VOLT?", "use query"),
        ("write", "VOLT 1;*OPC?", "use query"),
        ("write", "TEXT 'a';VOLT?;TEXT 'b'", "use query"),
        ("write", "VOLT 1\n", "two messages"),
        ("query", "VOLT?\nCURR?", "two messages"),
        ("query", "VOLT?\rCURR?", "two messages"),
        ("query", " ; ", "empty"),
        ("query", "*RST;*IDN?", "alone"),
        ("query", "*idn?;VOLT?", "alone"),
        ("write", "TEXT 'Ω'", "latin-1"),
    ],
)
async def test_a_message_that_would_put_it_out_of_step_is_refused(method, message, complaint):
    async with (meter := Meter()).open() as instrument:
        before = list(meter.wire.received)
        with pytest.raises(ValueError, match=complaint):
            await getattr(instrument, method)(message)
        assert meter.wire.received == before


async def test_a_question_mark_in_a_string_is_no_query():
    async with (meter := Meter()).open() as instrument:
        await instrument.write("""TEXT "why?;*IDN?";TEXT 'say "what?"'""")
    assert len(meter.messages) == 1


async def test_wrong_types_are_refused():
    async with (meter := Meter()).open() as instrument:
        with pytest.raises(TypeError, match="must be a str"):
            await instrument.query(b"VOLT?")
        with pytest.raises(TypeError, match="bytes-like"):
            await instrument.write_block("DATA", "text")
        with pytest.raises(TypeError, match="unknown option 'timeout'"):
            await instrument.query("VOLT?", timeout=1)
    assert meter.messages == []


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"terminator": ""}, ValueError),
        ({"terminator": b"\n"}, ValueError),
        ({"terminator": ";"}, ValueError),
        ({"on_connect": b"*RST"}, TypeError),
        ({"on_connect": ["*RST", 5]}, TypeError),
        ({"on_connect": "*RST;*OPC?"}, ValueError),
        ({"on_close": b"OUTP OFF"}, TypeError),
        ({"on_close": lambda: None}, TypeError),
        ({"on_close": ["OUTP OFF", "ABOR\n"]}, ValueError),
        ({"on_close": ""}, ValueError),
        ({"concurrency": 2}, ValueError),
    ],
)
def test_bad_options_are_refused_at_the_call(options, error):
    with pytest.raises(error, match=next(iter(options))):
        open_instrument(Meter().wire.connect, **options)


@pytest.mark.parametrize(
    ("reply", "values"),
    [
        (b"+1.5E-03", [0.0015]),
        (b"1, 2;-3", [1, 2, -3]),
        (b"1,2,", [1, 2]),
        (b"#H1F,#q17, #B101,.5", [31, 15, 5, 0.5]),
        (b"9.9e37,-9.9E+37,+9.91000000E+37,8.9e37", [math.inf, -math.inf, math.nan, 8.9e37]),
        (b"9e37,9.89999993E+37,-9.9000003e37,1e38", [math.inf, math.inf, -math.inf, math.inf]),
        (b"9.99999E+37,9.90999953E+37,-9.91e37", [math.nan] * 3),
        (b"8e37,8e37", [8e37, 8e37]),
        (b"INF,NINF, ninfinity,1", [math.inf, -math.inf, -math.inf, 1]),
        (b"1.0e-3\t2\t-3", [0.001, 2, -3]),
        (b"\t1,\t2\t;3 \t 4\t", [1, 2, 3, 4]),
        (b"NAN,9.9e37", [math.nan, math.inf]),
    ],
)
async def test_values(reply, values):
    async with Meter({b"X?": reply + b"\n"}).open() as instrument:
        assert repr(await instrument.query_values("X?")) == repr(list(map(float, values)))


async def test_any_byte_is_text():
    async with Meter({b"X?": b" 21 \xb0C \n"}).open() as instrument:
        assert await instrument.query("X?") == " 21 °C "


@pytest.mark.parametrize(
    ("command", "data", "sent"),
    [
        ("DATA", b"a\n?", b"DATA #13a\n?\n"),
        ("DATA ", b"", b"DATA #10\n"),
        ("DATA 'w',", bytearray(10), b"DATA 'w',#210" + bytes(10) + b"\n"),
        ("DATA", array.array("H", [257, 514]), b"DATA #14\1\1\2\2\n"),
        ("DATA", memoryview(b"abcd")[::2], b"DATA #12ac\n"),
    ],
)
async def test_write_block(command, data, sent):
    async with (meter := Meter()).open() as instrument:
        await instrument.write_block(command, data)
    assert b"\n".join(meter.messages) + b"\n" == sent


async def test_a_block_that_cannot_be_sent_is_refused(monkeypatch):
    monkeypatch.setattr(_messages, "LONGEST_BLOCK", 3)
    async with (meter := Meter()).open() as instrument:
        with pytest.raises(ValueError, match="at most 3 bytes"):
            await instrument.write_block("DATA", b"abcd")
        with pytest.raises(ValueError, match="use query"):
            await instrument.write_block("DATA?", b"a")
    assert meter.messages == []


@pytest.mark.parametrize("reply", [b"1\n", b"+1\r\n", b"*OPC 1\n"])
async def test_wait_until_complete(reply):
    async with (meter := Meter({b"*OPC?": reply})).open() as instrument:
        meter.owe(b"", 100)
        await instrument.wait_until_complete(watchdog=120)
        assert trio.current_time() == 100.05


async def test_an_operation_that_is_not_complete_is_an_error():
    async with Meter({b"*OPC?": b"0\n"}).open() as instrument:
        with pytest.raises(FramingError, match="may not be complete"):
            await instrument.wait_until_complete(watchdog=1)


def with_errors(*replies):
    return Meter({b"SYST:ERR?": iter(reply + b"\n" for reply in replies).__next__})


async def test_errors():
    queue = {
        b'-113,"Undefined header;VOLT ""#1"", x"': (-113, 'Undefined header;VOLT "#1", x'),
        b"+5, Too hot": (5, "Too hot"),
        b':SYST:ERR -410,""': (-410, ""),
        b"-100": (-100, ""),
    }
    async with with_errors(*queue, b'+0,"No error"', b"0").open() as instrument:
        assert await instrument.errors() == list(queue.values())
        assert await instrument.errors() == []


@pytest.mark.parametrize(
    "reply", [b"No Error", b"NO ERRORS", b'"No error"', b"0  No Error", b":SYST:ERR No error"]
)
async def test_an_empty_error_queue_may_say_so_in_words(reply):
    async with with_errors(b'1,"No error yet"', reply).open() as instrument:
        assert await instrument.errors() == [(1, "No error yet")]


async def test_an_error_queue_that_never_empties_gives_a_thousand():
    async with (meter := Meter({b"SYST:ERR?": b'1,"x"\n'})).open() as instrument:
        assert await instrument.errors() == [(1, "x")] * 1000
    assert len(meter.messages) == 1000


async def test_errors_that_were_taken_before_a_failure_are_not_lost():
    async with with_errors(b'1,"x"', b"what?").open() as instrument:
        with pytest.raises(FramingError, match=r"(?s)not of the form.*\[\(1, 'x'\)\]"):
            await instrument.errors()


async def test_a_query_passes_a_halt_only_if_it_is_said_to_be_read_only():
    async with Meter().open() as instrument:
        instrument.device.processor.halt()
        with pytest.raises(Halted):
            await instrument.query("ECHO? 1")
        assert await instrument.query("ECHO? 2", read_only=True) == "2"


async def test_a_timeout_names_the_header_and_not_what_follows():
    async with Meter().open() as instrument:
        with pytest.raises(CommandTimeoutError, match=r"'PASS\?' passed its watchdog of 2") as info:
            await instrument.query("PASS? secret")
        assert "secret" not in str(info.value)
        with pytest.raises(CommandTimeoutError, match="'mine' passed its watchdog of 1"):
            await instrument.query("PASS?", name="mine", watchdog=1)


async def test_a_recording_can_be_replayed(tmp_path):
    async def measure(instrument):
        await instrument.write("OUTP ON")
        block, values = await instrument.query_block("CURV?"), await instrument.query_values("X?")
        return instrument.identity, block, values

    meter = Meter({b"CURV?": b"#13\xff\n\0\n", b"X?": b"1,2\n"}, latency=0.01)
    async with meter.open(record=(path := tmp_path / "meter.jsonl")) as instrument:
        live = await measure(instrument)
    async with open_instrument(FakeDevice.replaying(path).connect) as instrument:
        assert await measure(instrument) == live == (IDENTITY, b"\xff\n\0", [1, 2])


def test_bytes_as_a_hook_are_refused_with_the_cure():
    with pytest.raises(TypeError, match="must be a str, not bytes"):
        open_instrument(Meter().wire.connect, on_close=b"OUTP OFF")
