"""Reading a recording, and a fake device that replays it.

`version_1.jsonl` stands for the files that users have kept, so it must never change.
"""

import json
from pathlib import Path

import pytest
import trio

from trio_commands.devices._recording import LONGEST_LINE, read
from trio_commands.testing import (
    Corrupt,
    Delay,
    Disconnect,
    Drop,
    Duplicate,
    FakeDevice,
    Noise,
    Split,
    explore,
)

VERSION_1 = Path(__file__).with_name("version_1.jsonl")
HEADER = '{"trio_commands_recording": 1, "concurrency": 1, "datagrams": false}'
SENT = '{"time": 1, "event": "sent", "text": "a"}'


@pytest.fixture
def file_of(tmp_path):
    """A line is text, or its time, its event and its data."""

    def write(*lines):
        def as_text(time, event, data):
            return json.dumps({"time": time, "event": event, "hex": data.hex()})

        texts = [line if isinstance(line, str) else as_text(*line) for line in lines]
        (path := tmp_path / "edited.jsonl").write_text("\n".join(texts), "utf-8", "surrogateescape")
        return path

    return write


async def heard(stream, request=None):
    """What comes in the next 20 s, and after how long."""
    chunks, began = [], trio.current_time()
    if request is not None:
        await stream.send_all(request)
    with trio.move_on_after(20):
        while not chunks or chunks[-1][0]:
            chunks.append((await stream.receive_some(), round(trio.current_time() - began, 6)))
    return chunks


async def test_a_file_of_version_1_is_replayed_with_its_delays():
    fake = FakeDevice.replaying(VERSION_1)
    stream = await fake.connect()
    assert await heard(stream) == [(b"HELLO\n", 0.02)]
    assert await heard(stream, b"OFF\n") == []
    assert await heard(stream, b"T?\n") == [(b"2", 0.125), (b"4\xb0\n", 0.25)]
    for _ in range(2):
        assert await heard(stream, b"T?\n") == [(b"25\n", 0.5), (b"ALARM\n", 5.5)]
    assert await heard(stream, b"BYE\n") == [(b"", 0.25)]
    assert await heard(await fake.connect()) == []
    assert fake.received == [b"OFF\n", b"T?\n", b"T?\n", b"T?\n", b"BYE\n"]


async def test_a_request_that_comes_early_waits_for_a_reply_but_not_for_an_event(file_of):
    slow = (0, "sent", b"a"), (2, "received", b"A"), (9, "received", b"!")
    fake = FakeDevice.replaying(file_of(HEADER, *slow, (10, "sent", b"b"), (11, "received", b"B")))
    await (stream := await fake.connect()).send_all(b"a")
    assert await heard(stream, b"b") == [(b"AB", 2), (b"!", 9)]


async def test_an_event_or_a_hang_up_on_an_idle_wire_holds_back_no_reply(file_of):
    connected, lost = '{"time": 0, "event": "connected"}', '{"time": 19, "event": "lost"}'
    talk = (5, "received", b"!"), (6, "sent", b"b"), (7, "received", b"B"), (10, "sent", b"off")
    stream = await FakeDevice.replaying(file_of(HEADER, connected, *talk, lost)).connect()
    await stream.send_all(b"off")
    assert await heard(stream, b"b") == [(b"B", 1), (b"!", 5), (b"", 9)]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Delay(3), [(b"AB", 3), (b"CD", 3.125)]),
        (Drop(), []),
        (Split(3, 2), [(b"AB", 1), (b"C", 1.125), (b"D", 3.125)]),
        (Disconnect(), [(b"", 0)]),
        (Noise(b"?"), [(b"?AB", 1), (b"CD", 1.125)]),
        (Corrupt(2), [(b"AB", 1), (b"\xbcD", 1.125)]),
        (Duplicate(), [(b"AB", 1), (b"CDAB", 1.125), (b"CD", 1.25)]),
    ],
)
async def test_a_fault_spoils_a_recorded_reply(file_of, fault, expected):
    reply = (1, "received", b"AB"), (1.125, "received", b"CD")
    fake = FakeDevice.replaying(file_of(HEADER, (0, "sent", b"a"), *reply))
    fake.inject(fault)
    assert await heard(await fake.connect(), b"a") == expected


@pytest.mark.parametrize(
    ("recorded", "replayed"),
    [
        ([b"07=07"], b"42=07"),
        ([b"0", b"7=", b"07"], b"42=07"),
        ([b"06=late", b"07=07"], b"06=late42=07"),
    ],
)
async def test_an_id_is_copied_only_into_the_reply_that_had_the_old(file_of, recorded, replayed):
    path = file_of(HEADER, (0, "sent", b"07?"), *[(0, "received", data) for data in recorded])
    fake = FakeDevice.replaying(path, ids=slice(0, 2))
    assert await heard(await fake.connect(), b"42?") == [(replayed, 0)]
    assert fake.received == [b"42?"]


async def test_datagrams_stay_apart_and_each_gets_the_id(file_of):
    reply = [(0, "received", data) for data in (b"7a", b"", b"7b")]
    path = file_of(HEADER.replace("false", "true"), (0, "sent", b"7?"), *reply)
    channel = await FakeDevice.replaying(path, ids=slice(1)).connect()
    await channel.send(b"9?")
    assert [await channel.receive() for _ in reply] == [b"9a", b"", b"9b"]


async def test_otherwise_answers_what_was_not_recorded():
    fake = FakeDevice.replaying(VERSION_1, otherwise={b"P?\n": b"1\n"}.get)
    await heard(stream := await fake.connect())
    fake.emit(b"as it is")
    assert await heard(stream, b"X?\n") == [(b"as it is", 0)]
    assert await heard(stream, b"P?\n") == [(b"1\n", 0)]


def test_an_unknown_request_fails_the_run_and_shows_the_nearest():
    async def scenario(trial):
        await (await FakeDevice.replaying(VERSION_1).connect()).send_all(b"OF\n")

    with pytest.raises(LookupError, match=r"no request b'OF\\n'. The nearest is b'OFF\\n'"):
        explore(scenario)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.replace('"event"', '"note": "°C", "event"'),
        lambda text: text + '{"time": 9, "ev\n{"trio_comm\n',
        lambda text: text + '{"time": 9, "event": "sent", "text": "{a}',
        lambda text: text + "\0" * 99,
    ],
)
def test_an_editor_or_a_torn_end_changes_nothing(file_of, resave):
    again = read(file_of(resave(VERSION_1.read_text("utf-8"))))
    assert [item for _, item in again] == [item for _, item in read(VERSION_1)]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "1: this file holds no recording"),
        ([SENT], "1: a recording must begin with a header"),
        ([HEADER.replace("1", "2", 1)], "1: this recording is of version 2.*upgrade"),
        ([HEADER.replace("1", '"1"', 1)], "1: .* must be the number of a version"),
        ([HEADER.replace('1, "d', '0, "d')], '1: "concurrency" must be'),
        ([HEADER, HEADER.replace('1, "d', '8, "d')], "2: .* made with concurrency=8"),
        ([HEADER.replace('1, "d', 'null, "d')], "1: .* made with concurrency=inf"),
        ([HEADER.replace("false", "0")], '1: "datagrams" must be true or false'),
        ([HEADER, HEADER.replace("false", "true")], "2: .* both datagrams and a stream"),
        ([HEADER, "", SENT[:-1], SENT], "3: .* is not JSON"),
        ([HEADER, SENT + ","], "2: .* is not JSON"),
        ([HEADER, SENT.replace("}", ",}")], "2: .* is not JSON"),
        ([HEADER, "a", "b"], "2: a is not JSON"),
        ([HEADER, "[" * 100_000, SENT], "2: .* is not JSON"),
        ([HEADER, " " * LONGEST_LINE + SENT], "2: it is longer than"),
        ([HEADER, "[]"], "2: each line must be one JSON object"),
        ([HEADER, SENT.replace("sent", "send")], "2: \"event\" must be one of .* not 'send'"),
        ([HEADER, SENT.replace("1", "NaN")], '2: "time" must be'),
        ([HEADER, SENT.replace("time", "at")], '2: "time" must be .* missing'),
        ([HEADER, SENT.replace("text", "data")], '2: .* either "text" or "hex"'),
        ([HEADER, SENT.replace("sent", "closed")], '2: .* no "text" and no "hex"'),
        ([HEADER, SENT.replace("text", "hex")], '2: "hex" must be pairs of digits'),
        ([HEADER, SENT.replace('"a"', "24")], '2: "text" must be a string'),
        ([HEADER, SENT.replace('"a"', '"\udcb0"')], '2: "text" must be a string in UTF-8'),
        ([HEADER, (0, "more", b"a")], '2: a "more" line must follow'),
        ([HEADER, (0, "received", b"a")], '2: .* needs a "connected" line'),
        ([HEADER, SENT, (0.5, "received", b"a")], "3: its time, 0.5, must not be before"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(file_of, lines, message):
    with pytest.raises(ValueError, match=f"edited.jsonl, line {message}"):
        FakeDevice.replaying(file_of(*lines))


@pytest.mark.parametrize("options", [{"ids": (0, 2)}, {"otherwise": b"OK"}])
def test_a_bad_argument_is_refused(options):
    with pytest.raises(TypeError, match=f"{next(iter(options))} must be"):
        FakeDevice.replaying(VERSION_1, **options)
