r"""What a fake device sends, and when. No Trio here: the time is given.

A reply is a list of chunks, each with the pause before it, and a fault only rewrites that list.
The schedule gives each chunk its time. No task sends them: whoever looks at the connection takes
what is due. So bytes arrive even while the clock jumps, as they do while a real machine is busy.

Replies keep their order, and nothing lands in the middle of one::

    0 s   a\n comes, with Delay(2)
          b\n comes, with Split(1, 1)
    1 s   emit(b"x")                     x\n      an event waits for no late reply
    2 s                                  A\nB     the reply to b was held back
    2.5   emit(b"y")                              but an event waits for one that has begun
    3 s                                  \ny\n
"""

from __future__ import annotations

from collections import deque
from heapq import heappop, heappush
from itertools import accumulate, count
from math import inf
from typing import NamedTuple

from trio_commands.testing._faults import Corrupt, Disconnect, Drop, Duplicate, Fault, Noise, Split


class Chunk(NamedTuple):
    pause: float  # Since the chunk before or, for the first, since the request.
    data: bytes
    hangs_up: bool = False
    is_unasked: bool = False  # The reply has ended before this chunk, so other replies may pass.


HANG_UP = Chunk(0, b"", hangs_up=True)


class Schedule:
    """The chunks that are yet to come."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, int, deque[tuple[float, Chunk]]]] = []  # A heap.
        self._begun: deque[tuple[float, Chunk]] = deque()
        self._numbers = count()
        self._replies_end_at = -inf

    @property
    def next_at(self) -> float:
        return self._begun[0][0] if self._begun else self._waiting[0][0] if self._waiting else inf

    def add_reply(self, reply: list[Chunk], now: float, not_before: float) -> None:
        pauses = [chunk.pause for chunk in reply] or [0]
        self._replies_end_at = max(not_before, self._replies_end_at)
        start = max(now + pauses[0], self._replies_end_at)
        first = run = self._new_run(start) if reply else deque()
        for at, chunk in zip(accumulate(pauses[1:], initial=start), reply, strict=False):
            if chunk.is_unasked and run:
                run = self._new_run(at)
            run.append((at, chunk))
        if first and not reply[0].is_unasked:
            self._replies_end_at = first[-1][0]

    def add_event(self, data: bytes, now: float) -> None:
        self._new_run(now).append((now, Chunk(0, data)))

    def forget_hang_ups(self) -> None:
        self._waiting = sorted(entry for entry in self._waiting if not entry[2][0][1].hangs_up)

    def take(self) -> Chunk:
        """The chunk that is due at `next_at`."""
        self._begun = self._begun or heappop(self._waiting)[2]
        return self._begun.popleft()[1]

    def _new_run(self, at: float) -> deque[tuple[float, Chunk]]:
        """For chunks that nothing may come between."""
        run: deque[tuple[float, Chunk]] = deque()
        heappush(self._waiting, (at, next(self._numbers), run))
        return run


def spoiled(reply: list[Chunk], fault: Fault | None, spacing: float) -> list[Chunk]:
    """The reply as the fault leaves it. `spacing` is the pause that keeps two frames apart."""
    again = [reply[0]._replace(pause=spacing), *reply[1:]] if reply else []
    match fault:
        case Drop():
            return []
        case Disconnect():
            return [HANG_UP]
        case Noise(data):
            return [Chunk(reply[0].pause if reply else 0, data), *again]
        case Duplicate():
            return reply + again
        case Corrupt(index) if any(chunk.data for chunk in reply):
            whole = bytearray().join(chunk.data for chunk in reply)
            whole[index % len(whole)] ^= 0xFF
            return refilled(reply, whole)
        case Split(index, seconds) if reply:
            return _with_pause(reply, index, seconds)
    return reply


def refilled(reply: list[Chunk], whole: bytearray) -> list[Chunk]:
    """The same chunks, with other bytes in them."""
    ends = accumulate(len(chunk.data) for chunk in reply)
    return [
        chunk._replace(data=bytes(whole[end - len(chunk.data) : end]))
        for chunk, end in zip(reply, ends, strict=True)
    ]


def _with_pause(reply: list[Chunk], index: int, seconds: float) -> list[Chunk]:
    number = 0
    while index > len(reply[number].data) and number + 1 < len(reply):
        index, number = index - len(reply[number].data), number + 1
    chunk = reply[number]
    head = chunk._replace(data=chunk.data[:index], hangs_up=False)
    tail = Chunk(seconds, chunk.data[index:], chunk.hangs_up)
    return [*reply[:number], head, tail, *reply[number + 1 :]]
