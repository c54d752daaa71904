"""Which existing files `record=` adds to."""

from pathlib import Path

import pytest

from tests.testing.test_record import LINES, entries
from trio_commands.devices import open_device
from trio_commands.testing import FakeDevice

RELEASED = (Path(__file__).parent / "version_1.jsonl").read_bytes()
HEADER, BODY = RELEASED.split(b"\n", 1)
ADDED = [("connected", b""), ("closed", b"")]


async def record_onto(path):
    fake = FakeDevice(bytes.upper, LINES)
    async with open_device(fake.connect, LINES, watchdog=1, record=path):
        pass


def events(path):
    return [(event, data) for _, event, data in entries(path)]


EDITED = {
    "as released": RELEASED,
    "byte order mark": b"\xef\xbb\xbf" + RELEASED,
    "CRLF": RELEASED.replace(b"\n", b"\r\n"),
    "CR": RELEASED.replace(b"\n", b"\r"),
    "blank lines": b"\n \t\r\n\n" + RELEASED,
    "indented": b"  " + RELEASED,
    "no last newline": RELEASED.rstrip(),
    "a title": b"The bath, on Monday\n" + RELEASED,
    "a long note first": b'{ "note" : "%s", ' % (b"x" * 100_000) + RELEASED[1:],
    "spaces": HEADER.replace(b"{", b"{ ").replace(b'":', b'" :') + b"\n" + BODY,
    "after torn headers": b'{"tri\n{\n{"trio_commands_recording": 1, "con\n' + RELEASED,
}


@pytest.mark.parametrize("kind", EDITED)
async def test_an_edited_recording_is_added_to_and_stays_whole(tmp_path, kind):
    (path := tmp_path / "wire.jsonl").write_bytes(RELEASED)
    before = events(path)
    path.write_bytes(EDITED[kind])
    await record_onto(path)
    assert path.read_bytes().startswith(EDITED[kind])
    assert events(path) == before + ADDED


async def test_a_recording_that_is_torn_anywhere_is_added_to(tmp_path):
    path = tmp_path / "wire.jsonl"
    for size in range(len(HEADER) + 20):
        for zeros in (b"", bytes(9)):
            path.write_bytes(RELEASED[:size] + zeros)
            await record_onto(path)
            assert events(path) == ADDED


OTHERS = {
    "one word": b"hello",
    "CSV": b"time,volts\r\n0,1.5\r\n",
    "JSON": b'{\n  "port": "COM3"\n}\n',
    "JSON Lines": b'{"time": 1, "event": "login"}\n',
    "a script": b'import json\n\nMARK = "trio_commands_recording"\n',
    "a manual": b"# Recordings\n\n```json\n" + HEADER + b"\n```\n",
    "binary": bytes(range(256)),
    "binary after zeros": bytes(32_768) + b"\x01CD001",
    "UTF-16": RELEASED.decode().encode("utf-16"),
}


@pytest.mark.parametrize("kind", OTHERS)
async def test_any_other_file_is_refused_before_connecting_and_left_as_it_is(tmp_path, kind):
    (path := tmp_path / "results").write_bytes(OTHERS[kind])
    changed_at = path.stat().st_mtime_ns
    with pytest.raises(ValueError, match="results: this file is not a recording"):
        async with open_device(pytest.fail, LINES, watchdog=1, record=path):
            pass
    assert (path.read_bytes(), path.stat().st_mtime_ns) == (OTHERS[kind], changed_at)
