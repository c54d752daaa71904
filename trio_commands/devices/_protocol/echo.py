r"""Finding our own writes in what comes back, and taking them out.

A two-wire RS-485 adapter, or a device that acts as a terminal, sends each write back. With
`echo=True`, nothing that comes before a request's echo can be its reply:

    device        old\n   T?\n   21.5\n
    us       T?\n         ^ the echo, which is taken out
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from trio_commands.devices._protocol.entries import AWAITED, OVER, Entry

MOST_OVERDUE = 8  # Each echo that is looked for costs a pass over what comes.


class Echo(NamedTuple):
    entry: Entry
    has_come: bool  # False if a later write's echo came first, so this one is lost.


class Echoes:
    """The echoes that are due. They come in order, so one that is overtaken is lost."""

    def __init__(self) -> None:
        self.expected: deque[Entry] = deque()
        # The last bytes received, if they may be the start of an echo. The next bytes will tell.
        self.held = b""

    def expect(self, entry: Entry) -> None:
        # A device that never echoes would make the list grow without end.
        if len(self.expected) > MOST_OVERDUE:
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
        """Stop looking for the echoes of entries that are over, except the newest `but` of them."""
        expected = [entry for entry in self.expected if entry.awaits_echo]
        ended = [entry for entry in expected if entry.stage is OVER]
        forgotten = set(ended[: max(0, len(ended) - but)])
        self.expected = deque(entry for entry in expected if entry not in forgotten)

    def _find(self, data: bytes, start: int) -> tuple[int, bytes, Entry] | None:
        places = ((data.find(echo, start), echo, entry) for echo, entry in self._candidates())
        return min((place for place in places if place[0] >= 0), key=lambda p: p[0], default=None)

    def _candidates(self) -> list[tuple[bytes, Entry]]:
        """The echoes that could come next, each with its entry.

        Those are the first echo that a caller waits for, and the ones before it, whose callers have
        gone. If there are many, the ones in the middle are left out, to bound the search.
        """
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
    """The position from which the end of `data` could be the start of `echo`, or `len(data)`."""
    at = max(start, len(data) - len(echo) + 1)
    while (at := data.find(echo[:1], at)) >= 0:
        if echo.startswith(memoryview(data)[at:]):
            return at
        at += 1
    return len(data)
