"""Finding our own writes in what comes back, and taking them out."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from trio_commands.devices._protocol.entries import AWAITED, OVER, Entry

MOST_OVERDUE = 8  # Each echo that is looked for costs a pass over what comes.


class Echo(NamedTuple):
    entry: Entry
    has_come: bool  # If not, it never will.


class Echoes:
    """Echoes come in the order of the writes, so each shows that any missing before it is lost."""

    def __init__(self) -> None:
        self.expected: deque[Entry] = deque()
        self.held = b""  # It may start an echo. If not, it is given out with the next bytes.

    def expect(self, entry: Entry) -> None:
        if len(self.expected) > MOST_OVERDUE:  # Or a mute device would add to them.
            self.forget_ended(but=MOST_OVERDUE)
        self.expected.append(entry)

    def split(self, data: bytes) -> Iterator[bytes | Echo]:
        """Yield the echoes, and the bytes between them."""
        data, self.held, done = self.held + data, b"", 0
        while (found := self._find(data, done)) is not None:
            at, echo, echoed = found
            if at > done:
                yield data[done:at]
            done = at + len(echo)
            while echoed in self.expected:
                if (entry := self.expected.popleft()).awaits_echo:
                    yield Echo(entry, entry is echoed)
        overlaps = (_overlap(data, done, echo) for echo, _ in self._candidates())
        keep = min(overlaps, default=len(data))
        self.held = data[keep:]
        if keep > done:
            yield data[done:keep]

    def drop_held(self) -> None:
        self.held = b""

    def forget_ended(self, but: int = 0) -> None:
        """Stop looking for the echoes that nobody is owed, except the newest few."""
        expected = [entry for entry in self.expected if entry.awaits_echo]
        ended = [entry for entry in expected if entry.stage is OVER]
        forgotten = set(ended[: max(0, len(ended) - but)])
        self.expected = deque(entry for entry in expected if entry not in forgotten)

    def _find(self, data: bytes, start: int) -> tuple[int, bytes, Entry] | None:
        places = ((data.find(echo, start), echo, entry) for echo, entry in self._candidates())
        return min((place for place in places if place[0] >= 0), key=lambda p: p[0], default=None)

    def _candidates(self) -> list[tuple[bytes, Entry]]:
        """The oldest and the newest that nobody waits for, and the first that is awaited."""
        candidates = []
        for entry in self.expected:
            if entry.awaits_echo:
                candidates.append(entry)
                if entry.stage is AWAITED:
                    break
        del candidates[MOST_OVERDUE : -1 - MOST_OVERDUE]
        return [(echo, entry) for entry in candidates for echo in _forms_of(entry.request.data)]


def _forms_of(write: bytes) -> list[bytes]:
    """A device that echoes as a terminal does sends CR LF for the LF that ends a line."""
    return [write, write[:-1] + b"\r\n"] if write.endswith(b"\n") else [write]


def _overlap(data: bytes, start: int, echo: bytes) -> int:
    """Where the longest end of `data` begins that is a start of `echo`."""
    at = max(start, len(data) - len(echo) + 1)
    while (at := data.find(echo[:1], at)) >= 0:
        if echo.startswith(memoryview(data)[at:]):
            return at
        at += 1
    return len(data)
