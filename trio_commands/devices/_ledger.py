"""The record of which replies are owed, and so of whom each frame answers. No I/O here.

A reply is entered when its request starts to be written, and struck out when its last frame
comes. One whose exchange was cut short stays, as a debt: it swallows its frames, and no request
may be written while there is one.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NoReturn

from trio_commands._common.errors import reraise

FrameTest = Callable[[bytes], object]


def always(frame: bytes) -> bool:
    return True


class Reply:
    """What one request expects. Without `is_last` it is open-ended: any number of frames."""

    __slots__ = (
        "accept",
        "claim",
        "count",
        "error",
        "first_frame",
        "frames",
        "is_last",
        "is_over",
        "owner",
        "written_at",
    )

    def __init__(
        self,
        owner: object,
        accept: FrameTest | None,
        is_last: FrameTest | None,
        claim: FrameTest | None = None,
    ) -> None:
        self.owner = owner  # Whoever reads it, or None for a debt.
        self.accept = accept
        self.is_last = is_last
        self.claim = claim
        self.frames: deque[bytes] = deque()
        self.count = 0
        self.is_over = False
        self.error: Exception | None = None
        self.first_frame = 0  # The number of the first frame that began after the request.
        self.written_at = 0.0

    @property
    def was_read(self) -> bool:
        return self.count > len(self.frames)

    def raise_error(self) -> NoReturn:
        error, self.error = self.error, None
        assert error is not None
        reraise(error)

    def wants(self, frame: bytes, number: int, is_event: bool) -> bool:
        if number < self.first_frame or (is_event and not (self.claim and self.claim(frame))):
            return False
        return self.accept is None or bool(self.accept(frame))


class Ledger:
    def __init__(self) -> None:
        self.owed: deque[Reply] = deque()

    @property
    def has_debt(self) -> bool:
        return any(reply.owner is None for reply in self.owed)

    @property
    def has_unknown_debt(self) -> bool:
        return any(reply.owner is None and reply.is_last is None for reply in self.owed)

    def owes_only(self, owner: object) -> bool:
        """Nobody writes while another's reply is owed, so only the ends need a look."""
        return not self.owed or self.owed[0].owner is owner is self.owed[-1].owner

    def expect(self, reply: Reply, first_frame: int, now: float) -> None:
        """Enter a reply. That ends an open-ended one before it, once it has had a frame."""
        if self.owed and self.owed[-1].is_last is None and self.owed[-1].count:
            earlier = self.owed.pop()
            earlier.is_over = True
            if not earlier.was_read:  # Its frames are still wanted, a half-received one too.
                first_frame = earlier.first_frame
        reply.first_frame = first_frame
        self.owe(reply, now)

    def route(self, frame: bytes, number: int, is_event: bool) -> Reply | None:
        """Give a frame to the oldest reply that wants it."""
        for reply in self.owed:
            if reply.wants(frame, number, is_event):
                if reply.is_last is not None:
                    is_over = bool(reply.is_last(frame))
                else:
                    is_over = reply.owner is not None and reply is not self.owed[-1]
                self._deliver(reply, frame, is_over)
                return reply
        return None

    def route_prompt(self, prompt: bytes, number: int) -> Reply | None:
        """The device now waits for input, so no `is_last` can tell when the line is clean."""
        for reply in self.owed:
            if number >= reply.first_frame and reply.owner is not None:
                reply.is_last = None
                self._deliver(reply, prompt, is_over=False)
                return reply
        return None

    def fail(self, error: Exception) -> bool:
        """Give an error to the exchange that is waiting. False if there is none."""
        for reply in self.owed:
            if reply.owner is not None and reply.error is None:
                reply.error = error
                return True
        return False

    def abandon(self, owner: object) -> None:
        for reply in self.owed:
            if reply.owner is owner:
                reply.owner = None
                reply.frames.clear()
                if reply.is_last is None:
                    reply.claim = None  # Or it would swallow those events for ever.

    def owe(self, reply: Reply, now: float) -> None:
        reply.written_at = now
        self.owed.append(reply)

    def owe_unknown(self, now: float) -> None:
        self.owe(Reply(None, accept=None, is_last=None), now)

    def clear(self) -> None:
        self.owed.clear()

    def strike_out(self, owner: object) -> None:
        """Nothing more is owed to this exchange or, for None, as a debt."""
        self.owed = deque(reply for reply in self.owed if reply.owner is not owner)

    def _deliver(self, reply: Reply, frame: bytes, is_over: bool) -> None:
        reply.count += 1
        if reply.owner is not None:
            reply.frames.append(frame)
        if is_over:
            reply.is_over = True
            self.owed.remove(reply)
