r"""A recording, as the peer of a fake device. No Trio here.

A recording knows nothing of frames, and needs to know nothing. With one request in flight at a
time, all that came between a request and the next is that request's reply::

    0.00  connected                      a connection gets:   after 0.02 s, HELLO\n
    0.02  received  HELLO\n
    0.10  sent      T?\n                 T?\n first gets:     after 0.01 s, 24\n
    0.11  received  24\n
    1.10  sent      T?\n                 and from then on:    after 0.01 s, 25\n
    1.11  received  25\n                                      after 5 s more, ALARM\n
    6.11  received  ALARM\n

A replayed program may ask again sooner than the recorded one did, such as when it is cancelled.
The next reply then waits for 25\n, since replies keep their order. But it must not wait 5 s for
the alarm. So once a reply has begun, a long silence ends it, and other replies may pass the rest.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from operator import eq
from typing import Any, NamedTuple

from trio_commands.devices._protocol.framing import check_bytes
from trio_commands.devices._recording import Happening, Header, bad_line, read
from trio_commands.testing._peers import Cut
from trio_commands.testing._replies import Chunk, refilled

LONG_SILENCE = 0.25  # Adapters and networks put shorter ones inside a reply.
MOST_BYTES_SHOWN = 200


class _Take(NamedTuple):
    """One request or connection, and what followed it."""

    request: bytes
    reply: list[Chunk]


class Replay:
    spacing = 0.0

    def __init__(
        self,
        path: str | os.PathLike[str],
        ids: slice,
        otherwise: Callable[[bytes], Any] | None,
    ) -> None:
        self._path = os.fspath(path)
        self._ids = ids
        self._otherwise = otherwise
        self._takes: dict[bytes | None, list[_Take]] = {}  # Those of connections are under None.
        self._used = Counter[bytes | None]()
        self._load()

    def new_cutter(self) -> Cut:
        return lambda write: [write]

    def greet(self) -> list[Chunk]:
        return self._next_take(None).reply if None in self._takes else []

    def respond(self, request: bytes) -> Any:
        if (key := self._without_ids(request)) in self._takes:
            return self._reply_to(request, self._next_take(key))
        if self._otherwise is None:
            raise LookupError(self._why_unknown(request))
        return self._otherwise(request)

    def reply_from(self, result: Any) -> list[Chunk]:
        if isinstance(result, _Take):
            return result.reply
        return [] if result is None else [Chunk(0, check_bytes("what otherwise returns", result))]

    def encode(self, frame: bytes) -> bytes:
        return check_bytes("frame", frame)

    def _load(self) -> None:
        reply, last_at, links = list[Chunk](), 0.0, set[bool]()
        key: bytes | None = None
        for number, item in read(self._path):
            if isinstance(item, Header):
                links.add(item.has_datagrams)
                if why := _why_unplayable(item, links):
                    raise bad_line(self._path, number, why)
                continue
            if item.event in (Happening.SENT, Happening.CONNECTED):
                key = self._without_ids(item.data) if item.event is Happening.SENT else None
                self._takes.setdefault(key, []).append(_Take(item.data, reply := []))
            elif item.event is not Happening.CLOSED:
                pause = round(item.time - last_at, 6)
                hangs_up = item.event is Happening.LOST
                is_awaited = key is not None and not reply and not hangs_up  # However slow it is.
                is_unasked = pause > LONG_SILENCE and not is_awaited
                reply.append(Chunk(pause, item.data, hangs_up, is_unasked))
            last_at = item.time
        self.has_datagrams = True in links

    def _recorded(self) -> list[bytes]:
        return [takes[0].request for key, takes in self._takes.items() if key is not None]

    def _next_take(self, key: bytes | None) -> _Take:
        self._used[key] += 1
        return self._takes[key][min(self._used[key], len(self._takes[key])) - 1]

    def _without_ids(self, request: bytes) -> bytes:
        rest = bytearray(request)
        del rest[self._ids]
        return bytes(rest)

    def _reply_to(self, request: bytes, take: _Take) -> _Take:
        """The new id goes only where the old one is: a late reply to another request keeps its own.

        Each datagram may have one. In a stream only the first is sure to be no part of the data.
        """
        old, new = take.request[self._ids], request[self._ids]
        if old == new or len(old) != len(new):
            return take
        whole, start = bytearray().join(chunk.data for chunk in take.reply), 0
        for chunk in take.reply:
            end = start + len(chunk.data)
            view = memoryview(whole)[start : end if self.has_datagrams else None][self._ids]
            if view == old:
                view[:] = new
                if not self.has_datagrams:
                    break
            start = end
        return _Take(request, refilled(take.reply, whole))

    def _why_unknown(self, request: bytes) -> str:
        def likeness(other: bytes) -> int:
            alike = sum(map(eq, request, other)) + sum(map(eq, reversed(request), reversed(other)))
            return alike - abs(len(request) - len(other))

        recorded = self._recorded()
        hint = f"The nearest is {_shown(max(recorded, key=likeness))}. " if recorded else ""
        return (
            f"{self._path} has no request {_shown(request)}. {hint}Record it, answer it with "
            "otherwise=, or name the bytes that differ from run to run with ids="
        )


def _why_unplayable(header: Header, links: set[bool]) -> str | None:
    if header.concurrency > 1:
        return (
            f"this recording was made with concurrency={header.concurrency}, so it does not say "
            "which bytes answer which request: record again with concurrency=1"
        )
    if len(links) > 1:
        return "this file has recordings of both datagrams and a stream: give each its own file"
    return None


def _shown(request: bytes) -> str:
    return repr(request[:MOST_BYTES_SHOWN]) + "..." * (len(request) > MOST_BYTES_SHOWN)
