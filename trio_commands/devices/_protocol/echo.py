"""Finding our own writes in what comes back, and taking them out. No I/O here."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from trio_commands.devices._protocol.ledger import AWAITED, OVER, Request

MOST_OVERDUE = 8  # Each echo that is looked for costs a pass over what comes.


class Echoes:
    """They come in the order of the writes, so one that comes shows that those before it won't."""

    def __init__(self) -> None:
        self.expected: deque[Request] = deque()
        self.held = b""  # It may start an echo. If not, it is given out with the next bytes.

    def expect(self, request: Request) -> None:
        if len(self.expected) > MOST_OVERDUE:  # Or a mute device would add to them.
            self.forget_ended(but=MOST_OVERDUE)
        request.awaits_echo = True
        self.expected.append(request)

    def split(self, data: bytes) -> Iterator[bytes | tuple[Request, bool]]:
        """Yield the bytes that are no echo, and each request with whether its echo came."""
        data, self.held, done = self.held + data, b"", 0
        while (found := self._find(data, done)) is not None:
            at, echoed = found
            if at > done:
                yield data[done:at]
            done = at + len(echoed.data or b"")
            while self.expected and echoed.awaits_echo:
                request = self.expected.popleft()
                request.awaits_echo = False
                yield request, request is echoed
        keep = min(
            (_overlap(data, done, echo) for _, echo in self._candidates()), default=len(data)
        )
        self.held = data[keep:]
        if keep > done:
            yield data[done:keep]

    def forget(self, request: Request) -> None:
        if request.awaits_echo:
            request.awaits_echo = False
            self.expected.remove(request)

    def forget_ended(self, but: int = 0) -> None:
        """Stop looking for those that nobody is owed, but for the newest few."""
        ended = [request for request in self.expected if request.stage is OVER]
        for request in ended[: max(0, len(ended) - but)]:
            self.forget(request)

    def _find(self, data: bytes, start: int) -> tuple[int, Request] | None:
        places = ((data.find(echo, start), request) for request, echo in self._candidates())
        return min((place for place in places if place[0] >= 0), key=lambda p: p[0], default=None)

    def _candidates(self) -> list[tuple[Request, bytes]]:
        """The oldest and the newest that nobody waits for, and the first that is awaited."""
        candidates = []
        for request in self.expected:
            candidates.append((request, request.data or b""))
            if request.stage is AWAITED:
                break
        del candidates[MOST_OVERDUE : -1 - MOST_OVERDUE]
        return candidates


def _overlap(data: bytes, start: int, echo: bytes) -> int:
    """Where the longest end of `data` begins that is a start of `echo`."""
    at = max(start, len(data) - len(echo) + 1)
    while (at := data.find(echo[:1], at)) >= 0:
        if echo.startswith(memoryview(data)[at:]):
            return at
        at += 1
    return len(data)
