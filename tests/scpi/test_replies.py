"""Where a reply ends, and what becomes of one that has the wrong form."""

import tracemalloc
from itertools import pairwise

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.scpi.bench import Meter, give_up_after
from trio_commands import CommandTimeoutError, RecoveryError
from trio_commands.devices import FramingError
from trio_commands.scpi import _replies
from trio_commands.scpi._replies import Replies


def frames_of(pieces, terminator=b"\n", block_terminator=True):
    decoder = Replies(terminator, block_terminator=block_terminator).decoder()
    replies = [reply for piece in pieces for reply in decoder.feed(piece)]
    return [(r, r.answers, [r[block] for block in r.blocks], r.problem) for r in replies]


@pytest.mark.parametrize(
    ("reply", "answers", "blocks"),
    [
        (b"#13a\nb", 1, [b"a\nb"]),
        (b"#10", 1, [b""]),
        (b"#9000000002\n\n", 1, [b"\n\n"]),
        (b"#1212", 1, [b"12"]),
        (b"#14\0\r\r\0", 1, [b"\0\r\r\0"]),
        (b'#14";#1;2', 2, [b'";#1']),
        (b":CURVE #11\n", 1, [b"\n"]),
        (b"1;#11\n", 2, [b"\n"]),
        (b"1;:CURV #11\n;2", 3, [b"\n"]),
        (b"C1:WF DAT2,#11\n", 1, [b"\n"]),
        (b"#11\n,#11;, #11,", 1, [b"\n", b";", b","]),
        (b"1," * 200 + b"#11\n", 1, [b"\n"]),
        (b"#H1F,#Q7;#B1", 2, []),
        (b'"a;,#19","say "",#19"""', 1, []),
        (b"LSG Serial #1234", 1, []),
        (b"SN#19", 1, []),
        (b'a 5" disk', 1, []),
        (b'12" wafer', 1, []),
        (b'wafer,12"', 1, []),
        (b'"12" wafer"', 1, []),
        (b'-113,"Undefined header;TEXT "a"', 1, []),
        (b"'tis,'a", 1, []),
        (b'#12,",12" wafer', 1, [b',"']),
    ],
)
def test_a_reply_ends_at_the_first_terminator_outside_a_block(reply, answers, blocks):
    expected = [(reply, answers, blocks, None), (b"next", 1, [], None)]
    assert frames_of([stream := reply + b"\nnext\n"]) == expected
    assert frames_of(bytes([byte]) for byte in stream) == expected


BITS = [*map(str.encode, '#0129AH;," x'), b"\n", b"\r", b"\0", b"#11", b"#203", b"x" * 250]


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(BITS), max_size=30).map(b"".join),
    st.lists(st.integers(0, 300)),
    st.sampled_from([b"\n", b"\r", b"\r\n", b"\n\r", b"\n\n", b"\0"]),
    st.booleans(),
)
def test_how_the_bytes_are_split_never_changes_the_frames(stream, cuts, terminator, has_end):
    def outcome(pieces):
        try:
            return frames_of(pieces, terminator, has_end)
        except FramingError as error:
            return str(error)

    stream += terminator
    whole = outcome([stream])
    assert outcome(stream[a:b] for a, b in pairwise([0, *sorted(cuts), None])) == whole
    assert outcome(bytes([byte]) for byte in stream) == whole


@pytest.mark.parametrize(
    ("terminator", "before", "after"),
    [
        ("\n", b"", b"\r\n"),
        ("\n", b"\n\r\n\0", b"\0\n"),
        ("\n", b"", b"\n\n"),  # After a waveform, Teledyne's oscilloscopes send two.
        ("\n", b"", b"\n\r"),
        ("\n", b"", b"\n\0"),
        ("\r", b"", b"\r\n"),
        ("\r\n", b"\r\n", b"\r\n\0"),
    ],
)
async def test_padding_around_a_reply_is_dropped_and_costs_no_time(terminator, before, after):
    replies = {b"X?": before + b"1" + after, b"CURV?": before + b"#13\r\n\0" + after}
    meter = Meter(replies, terminator=terminator.encode())
    async with meter.open(terminator=terminator) as instrument:
        for _ in range(2):
            assert await instrument.query("X?") == "1"
            assert await instrument.query_block("CURV?") == b"\r\n\0"
        assert trio.current_time() == 0.05


WRONG_FORMS = [
    ("query_block", "X?", b"#0ab\ncd\n1\n", "no block of definite length"),
    ("query_block", "X?", b"#A\0\4a\nb\n", "no block of definite length"),  # HP's.
    ("query_block", "X?", b"#A\0\4a\nbc", "no block of definite length"),
    ("query_block", "X?", b"#(4)a\nbc\n", "no block of definite length"),  # Rohde & Schwarz's.
    ("query", "X?", b"#2x\n1\n", "no block of definite length"),
    ("query_block", "X?", b"#12abc\nd\n", "longer than it says"),
    ("query_block", "X?", b"1\n", "0 blocks"),
    ("query_block", "X?", b"#11a,#11b\n", "2 blocks"),
    ("query", "X?;Y?", b"1\n", "only 1 of 2"),
    ("query", "X?;Y?", b"1\n2\n", "only 1 of 2"),
    ("query", "X?;Y?", b'"a;b"\n', "only 1 of 2"),
    ("query", "X?", b'"STEP 1\nWAIT"\n', "has no end"),
    ("query", "X?", b'"\nWAIT"\n', "has no end"),
    ("query", "X?", b'"a","\nb"\n', "has no end"),
    ("query", "X?", b':PROG "say ""a"" and\nb\nc"\n', "has no end"),
    ("query", "X?;Y?", b'1;"a\r\nb"\n', "has no end"),
    ("query_block", "X?", b'#11a,"b\nc"\n', "has no end"),
    ("query_values", "X?", b"1\t\t2\n", "no number"),
    ("query_values", "X?", b"1,OVER\n2\n", "b'OVER' is no number"),
    ("query_values", "X?", b"1,,2\n", "no number"),
    ("query_values", "X?", b",\n", "no number"),
    ("query_values", "X?;Y?", b"1;\n", "no number"),
    ("query_values", "X?", b"1_0\n", "not all numbers"),
    ("query_values", "X?", b"#B12\n", "no number"),
    ("query_values", "X?", b"#H" + b"F" * 300 + b"\n", "no number"),
]


@pytest.mark.parametrize("has_gone", [False, True])
@pytest.mark.parametrize(("method", "query", "reply", "complaint"), WRONG_FORMS)
async def test_no_later_query_gets_any_of_a_wrong_reply(method, query, reply, complaint, has_gone):
    async with (meter := Meter(latency=0.01)).open() as instrument:
        await instrument.write("OUTP ON")  # So that a new connection would be a halt.
        for line in reply.splitlines(keepends=True):
            meter.owe(line, 0.02)
        if has_gone:
            await give_up_after(0.01, getattr(instrument, method), query)
            await trio.sleep(0.015)
        else:
            with pytest.raises(FramingError, match=complaint):
                await getattr(instrument, method)(query)
        with trio.fail_after(5):
            assert [await instrument.query(f"ECHO? {n}") for n in "abc"] == list("abc")


async def test_it_recovers_from_data_that_only_looks_like_a_block():
    async with (meter := Meter({b"CURV?": b"#0a\n"}, latency=0.1)).open() as instrument:
        with pytest.raises(FramingError):
            await instrument.query_block("CURV?")
        meter.owe(b",#3500b\n", 0.05)  # This swallows the identity.
        with pytest.raises(RecoveryError):
            await instrument.query("ECHO? 1")
        assert await instrument.query("ECHO? 2") == "2"


async def test_an_instrument_that_sends_nothing_after_a_block():
    meter = Meter({b"CURV?": b"#13a\nb", b"EMPTY?": b"#10", b"TIDY?": b"#11c\n"})
    async with meter.open() as instrument:
        with pytest.raises(CommandTimeoutError, match="block_terminator=False"):
            await instrument.query_block("CURV?")
        assert await instrument.query("ECHO? 1") == "1"
    async with meter.open(block_terminator=False) as instrument:
        blocks = [await instrument.query_block(query) for query in ("CURV?", "EMPTY?", "TIDY?")]
        assert (blocks, await instrument.query("ECHO? 1")) == ([b"a\nb", b"", b"c"], "1")


async def test_then_what_follows_a_block_answers_no_query():
    async with (meter := Meter({b"CURV?": b"#11a"})).open(block_terminator=False) as instrument:
        assert await instrument.query_block("CURV?") == b"a"
        meter.owe(b",5\n", 0.1)
        with pytest.raises(FramingError, match="went on after its block"):
            await instrument.query("ECHO? 1")
        assert await instrument.query("ECHO? 2") == "2"


async def test_a_block_that_is_cut_short_is_never_returned():
    async with Meter({b"CURV?": b"#41000abc"}).open() as instrument:
        with pytest.raises(CommandTimeoutError) as info:
            await instrument.query_block("CURV?")
        assert "block_terminator" not in str(info.value)
        assert await instrument.query("ECHO? 1") == "1"


async def test_a_block_that_stalls_past_its_watchdog_answers_nothing_else():
    async with (meter := Meter({b"CURV?": b"#16a\n"})).open() as instrument:
        with pytest.raises(CommandTimeoutError):
            await instrument.query_block("CURV?")
        meter.owe(b"1\n2\n\n", 1)
        assert await instrument.query("ECHO? 3") == "3"


async def test_a_header_that_announces_too_much_is_refused_at_once(caplog):
    async with Meter({b"CURV?": b"1;" * 50 + b"#9300000000"}).open() as instrument:
        with pytest.raises(FramingError, match="over the limit of 256 MiB"):
            await instrument.query_block("CURV?")
        assert trio.current_time() == 0.05
        assert await instrument.query("ECHO? 1") == "1"
        assert trio.current_time() < 3


def test_a_decoder_keeps_nothing_of_a_reply_that_was_too_long():
    decoder = Replies(b"\n", block_terminator=True).decoder()
    with pytest.raises(FramingError, match="over the limit"):
        list(decoder.feed(b"1;#9300000000abc"))
    assert decoder.pending == b""
    assert [(reply, reply.answers) for reply in decoder.feed(b"2\n")] == [(b"2", 1)]


async def test_text_with_no_end_is_refused_at_the_limit(monkeypatch, caplog):
    monkeypatch.setattr(_replies, "LONGEST_REPLY", 1000)
    async with Meter({b"X?": b"1" * 1001}).open() as instrument:
        with pytest.raises(FramingError, match="over the limit"):
            await instrument.query("X?")
        assert await instrument.query("ECHO? 1") == "1"


async def test_a_block_of_a_hundred_megabytes():
    megabyte = bytes(range(250)) * 4000
    async with (meter := Meter({b"CURV?": b"#9100000000"})).open() as instrument:

        async def send_the_data():
            for data in [*[megabyte] * 100, b"\n"]:
                await trio.sleep(0.01)
                meter.wire.emit_bytes(data)

        tracemalloc.start()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(send_the_data)
                block = await instrument.query_block("CURV?")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (len(block), block.count(megabyte)) == (10**8, 100)
    assert peak < 3.5e8
