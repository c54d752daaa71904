r"""The file that `record=` writes, and `FakeDevice.replaying` reads. No Trio here.

It is JSON Lines. A header begins each recording, and every other line is an entry::

    {"trio_commands_recording": 1, "concurrency": 1, "datagrams": false, "device": "bath", ...}
    {"time": 0.000412, "event": "connected"}
    {"time": 0.051003, "event": "sent", "text": "IN_PV_00\r"}
    {"time": 0.062210, "event": "received", "hex": "32 34 b0 0d 0a"}
    {"time": 0.070118, "event": "closed"}

`docs/recordings.md` is the specification. Files outlive releases, so a change that an older reader
would misread needs a new version. A new key does not, since readers ignore keys they do not know.

Each entry goes to the kernel in one write, with no buffer of ours, so it survives the death of the
process. A full disk or a power cut can still tear a line. The writer therefore stops at its first
failure, and the next one starts on a new line: a torn line is always the last of its recording,
and only there does the reader forgive one. Long data is spread over `more` lines. So no
good line is huge, and the reader can refuse a huge one without reading to its end.
"""

from __future__ import annotations

import json
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial
from math import inf
from typing import Any, NamedTuple

from trio_commands._common.text import printable

if sys.platform != "win32":
    import fcntl

VERSION = 1
MARK = "trio_commands_recording"  # The key that only a header has. Its value is the version.
MOST_BYTES_A_LINE = 2**16  # Of data, when writing.
LONGEST_LINE = 2**20  # In characters, when reading.
LATEST_TIME = 1e10  # In seconds.
_HEADER_START = f'{{"{MARK}"'
_ends_like_an_entry = re.compile(r'(?=.*"event").*\},?').fullmatch
_starts_like_a_header = re.compile(rf'\{{.*"{MARK}"').match
_is_text = re.compile(rb"[\t\n\r -~]*").fullmatch


class Happening(StrEnum):
    CONNECTED = "connected"
    SENT = "sent"
    RECEIVED = "received"
    MORE = "more"  # More of the data on the line before.
    LOST = "lost"  # The device hung up, or the link broke.
    CLOSED = "closed"  # We hung up.


class Header(NamedTuple):
    concurrency: float
    has_datagrams: bool


class Moment(NamedTuple):
    time: float  # Seconds since the recording began.
    event: Happening
    data: bytes


# Writing


class Writer:
    """Appends one recording to a file. A failure to write is told to `on_failure`, once."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        header: Header,
        device: str,
        on_failure: Callable[[OSError], object],
    ) -> None:
        self._file = open(path, "a+b", buffering=0, opener=_open_privately)  # noqa: SIM115
        self._on_failure = on_failure
        try:
            is_torn = self._claim()
        except BaseException:
            self._file.close()
            raise
        fields = {
            MARK: VERSION,
            "concurrency": None if header.concurrency == inf else header.concurrency,
            "datagrams": header.has_datagrams,
            "device": device,
            "began": datetime.now(UTC).isoformat(timespec="milliseconds"),
        }
        self._put("\n" * is_torn + json.dumps(fields) + "\n")

    def write(self, time: float, event: Happening, data: bytes | None = None) -> None:
        if self._file.closed:
            return
        if data is None or len(data) <= MOST_BYTES_A_LINE:
            return self._put(_line(time, event, data))
        for at in range(0, len(data), MOST_BYTES_A_LINE):
            part = data[at : at + MOST_BYTES_A_LINE]
            self._put(_line(time, Happening.MORE if at else event, part))

    def close(self) -> None:
        if not self._file.closed:
            with suppress(OSError), self._file:
                if sys.platform != "win32":  # Or a forked child would keep the file locked.
                    fcntl.flock(self._file, fcntl.LOCK_UN)

    def _claim(self) -> bool:
        """Refuse a file that is in use or holds something else, and keep other writers out.

        Returns whether the file's last line lacks its end.
        """
        status = os.fstat(self._file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return False
        try:
            if sys.platform != "win32":
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(
                f"another device is recording to {self._file.name}, and their lines would mix: "
                "give each device a file of its own"
            ) from None
        except OSError:  # Some network file systems have no locks.
            pass
        self._file.seek(0)
        if not _is_a_recording(self._file.read(LONGEST_LINE).decode(errors="replace")):
            why = "this file is not a recording in UTF-8: give record= another path, or move it"
            raise ValueError(f"{self._file.name}: {why}")
        self._file.seek(max(0, status.st_size - 1))
        return self._file.read(1) not in (b"", b"\n")

    def _put(self, line: str) -> None:
        rest = line.encode()
        try:
            while rest and not self._file.closed:
                rest = rest[os.write(self._file.fileno(), rest) :]
        except OSError as error:
            self.close()
            self._on_failure(error)


def _is_a_recording(start: str) -> bool:
    """Whether a file that starts so is a recording, or is as good as empty.

    A line says nothing if it is blank, or is a header that was torn before the end of its first
    key. A power cut can also leave zeros in place of what was written. Of the other lines, the
    header may be the second, because the reader forgives one bad line before it.
    """
    lines = (line.strip("\ufeff\0 \t") for line in start.splitlines())
    telling = [line for line in lines if not _HEADER_START.startswith(line)]
    return not telling or any(map(_starts_like_a_header, telling[:2]))


def _open_privately(path: str, flags: int) -> int:
    """Only the owner may read a new file, since a recording may hold passwords.

    If the path is a pipe that nobody reads, `O_NONBLOCK` makes a write fail and not block the loop.
    """
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0), 0o600)


def _line(time: float, event: Happening, data: bytes | None) -> str:
    """One entry as JSON, put together by hand: `json.dumps` of a dict takes three times as long."""
    if data is None:
        rest = ""
    elif _is_text(data):
        rest = f', "text": {json.dumps(data.decode())}'
    else:
        rest = f', "hex": "{data.hex(" ")}"'
    return f'{{"time": {time:.6f}, "event": "{event}"{rest}}}\n'


# Reading

_EVENTS = {event.value: event for event in Happening}
_WITH_DATA = {Happening.SENT, Happening.RECEIVED, Happening.MORE}
_FROM_THE_DEVICE = {Happening.RECEIVED, Happening.LOST}
_ENDS = {Happening.LOST, Happening.CLOSED}


def read(path: str | os.PathLike[str]) -> Iterator[tuple[int, Header | Moment]]:
    """Each header and entry, with the number of its line. `more` is joined to its entry."""
    held: tuple[int, Header | Moment] | None = None
    parts: list[bytes] = []
    for number, fields in _objects(path):
        try:
            item = _header_from(fields) if MARK in fields else _entry_from(fields)
            if isinstance(item, Moment):
                _check_order(held[1] if held else None, item)
        except ValueError as error:
            raise bad_line(path, number, str(error)) from None
        if isinstance(item, Moment) and item.event is Happening.MORE:
            parts.append(item.data)
            continue
        if held is not None:
            yield _joined(held, parts)
        held, parts = (number, item), []
    if held is None:
        raise bad_line(path, 1, "this file holds no recording: make one with open_device(record=)")
    yield _joined(held, parts)


def bad_line(path: str | os.PathLike[str], number: int, why: str) -> ValueError:
    return ValueError(f"{os.fspath(path)}, line {number}: {why}")


def _joined(held: tuple[int, Header | Moment], parts: list[bytes]) -> tuple[int, Header | Moment]:
    number, item = held
    if parts and isinstance(item, Moment):
        return number, item._replace(data=b"".join([item.data, *parts]))
    return held


def _objects(path: str | os.PathLike[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The JSON object of each line, with the line's number. Torn lines are left out."""
    # The error for a line that is not JSON. If a header or the end of the file comes next, the line
    # was torn, and is forgiven. If anything else comes next, this is raised.
    torn: ValueError | None = None
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
            if len(line.removesuffix("\n")) > LONGEST_LINE:
                why = f'it is longer than {LONGEST_LINE} characters: spread it over "more" lines'
                raise bad_line(path, number, why)
            if not (line := line.strip("\ufeff \t\n")):
                continue
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                if torn is not None and not _HEADER_START.startswith(line[: len(_HEADER_START)]):
                    raise torn from None
                cause = getattr(error, "msg", "it is too large")
                why = f"{printable(line[:40])} is not JSON ({cause}): each line is one object"
                torn = bad_line(path, number, f"{why}, in UTF-8")
                if _ends_like_an_entry(line) and not cause.startswith("Unterminated"):
                    raise torn from None  # Nothing tore this line, so it is a slip in editing.
                continue
            if torn is not None and not (isinstance(fields, dict) and MARK in fields):
                raise torn
            if not isinstance(fields, dict):
                raise bad_line(path, number, "each line must be one JSON object, in braces")
            torn = None
            yield number, fields


def _header_from(fields: dict[str, Any]) -> Header:
    version, concurrency = fields[MARK], fields.get("concurrency", 0)
    if type(version) is not int or version < 1:
        raise _wrong(fields, MARK, "the number of a version, such as 1")
    if version > VERSION:
        raise ValueError(
            f"this recording is of version {version}, and this release reads up to version "
            f"{VERSION}: upgrade trio-commands"
        )
    if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
        raise _wrong(fields, "concurrency", "1 or more, or null for no limit")
    if type(fields.get("datagrams")) is not bool:
        raise _wrong(fields, "datagrams", "true or false")
    return Header(concurrency or inf, fields["datagrams"])


def _entry_from(fields: dict[str, Any]) -> Moment:
    time, name = fields.get("time", ""), fields.get("event")
    if type(name) is not str or (event := _EVENTS.get(name)) is None:
        raise _wrong(fields, "event", f"one of {', '.join(Happening)}")
    if type(time) not in (int, float) or not 0 <= time <= LATEST_TIME:
        raise _wrong(fields, "time", "the seconds since the recording began")
    if ("text" in fields) + ("hex" in fields) != (event in _WITH_DATA):
        need = 'either "text" or "hex"' if event in _WITH_DATA else 'no "text" and no "hex"'
        raise ValueError(f'a "{event}" line must have {need}')
    return Moment(time, event, _data_from(fields))


def _data_from(fields: dict[str, Any]) -> bytes:
    try:
        if "hex" in fields:
            return bytes.fromhex(fields["hex"])
        return str.encode(fields.get("text", ""))
    except (TypeError, ValueError):
        if "hex" in fields:
            raise _wrong(fields, "hex", 'pairs of digits, such as "0d 0a"') from None
        raise _wrong(fields, "text", 'a string in UTF-8 (for other bytes, use "hex")') from None


def _check_order(before: Header | Moment | None, entry: Moment) -> None:
    """Refuse an entry that cannot follow the line before it.

    The time may go back at `sent` and `connected`, so that people can copy or move a request
    together with its reply.
    """
    if before is None:
        raise ValueError(f"a recording must begin with a header, such as {_HEADER_START}: 1, ...}}")
    if entry.event is Happening.MORE:
        if isinstance(before, Header) or before.event not in _WITH_DATA:
            raise ValueError('a "more" line must follow a line that has data')
    elif entry.event in _FROM_THE_DEVICE:
        if isinstance(before, Header) or before.event in _ENDS:
            raise ValueError(f'a "{entry.event}" line needs a "connected" line before it')
        if entry.time < before.time:
            raise ValueError(f"its time, {entry.time}, must not be before the last, {before.time}")


def _wrong(fields: dict[str, Any], key: str, right: str) -> ValueError:
    found = f"not {fields[key]!r:.40}" if key in fields else "but it is missing"
    return ValueError(f'"{key}" must be {right}, {found}')
