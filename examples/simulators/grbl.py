"""A board that runs Grbl 1.1, with one axis. It refuses lines as protocol.c and system.c do."""

import re
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from trio_commands.devices import Sized
from trio_commands.testing import FakeDevice

TICK = 0.05  # How long each move takes.
PLANNER_SIZE, BUFFER_SIZE, LINE_SIZE, TRAVEL = 15, 128, 80, 500
KNOWN_CODES = {b"G": {0, 1, 4, 10, 17, 21, 90}, b"M": {2, 3, 5, 30}}


class GrblBoard:
    """Lines wait in a serial buffer until the planner has room, and real-time bytes pass them."""

    def __init__(self) -> None:
        self.wire = FakeDevice(self._take_byte, Sized(lambda buffer: 1))
        self.position = self.most_buffered = 0
        self.is_locked = self.loses_an_ok = False
        self.buffer = bytearray()
        self.planner: deque[int] = deque()
        self._needs_reset = self._is_jog = self._has_feed_rate = False

    @property
    def state(self) -> str:
        if self.is_locked:
            return "Alarm"
        return "Idle" if not self.planner else "Jog" if self._is_jog else "Run"

    async def connect(self) -> Any:
        stream = await self.wire.connect()
        self.reset()
        return stream

    def reset(self) -> None:
        if self.planner:
            self._alarm(3)
        self.buffer.clear()
        self._needs_reset = self._has_feed_rate = False
        self._say(b"\r\nGrbl 1.1h ['$' for help]")

    def hit_a_limit(self) -> None:
        self._alarm(1)
        self._needs_reset = True

    async def move(self) -> None:
        while True:
            await trio.sleep(TICK)
            if self.planner and self.planner[0] > TRAVEL:
                self.hit_a_limit()
            elif self.planner:
                self.position = self.planner.popleft()
            self._parse()

    def _take_byte(self, byte: bytes) -> None:
        if byte == b"?":
            self._say(b"<%s|MPos:%.3f,0.000,0.000>" % (self.state.encode(), self.position))
        elif byte == b"\x18":
            self.reset()
        elif len(self.buffer) < BUFFER_SIZE:
            self.buffer += byte.replace(b"\r", b"\n")
            self.most_buffered = max(self.most_buffered, len(self.buffer))
            self._parse()

    def _parse(self) -> None:
        while b"\n" in self.buffer and not self._needs_reset:
            text, _, rest = self.buffer.partition(b"\n")
            line = re.sub(rb"\(.*?(\)|$)|;.*|[\0- /]", b"", bytes(text)).upper()
            if (reply := self._execute(line)) is None:
                return
            self.buffer = rest
            if not self.loses_an_ok:
                self._say(reply)
            self.loses_an_ok = False

    def _execute(self, line: bytes) -> bytes | None:
        """The reply, or None while the line has to wait for the planner."""
        if len(line) >= LINE_SIZE:
            return b"error:11"
        if not line:
            return b"ok"
        if line.startswith(b"$J="):
            return self._take_words(line[3:], True) if self.state in ("Idle", "Jog") else b"error:8"
        if line.startswith(b"$"):
            return self._take_system_command(line)
        return b"error:9" if self.state in ("Alarm", "Jog") else self._take_words(line, False)

    def _take_system_command(self, line: bytes) -> bytes:
        is_allowed = line in (b"$", b"$G", b"$X") or (line == b"$$" and self._is_jog)
        if self.planner and not is_allowed:
            return b"error:8"
        if line in (b"$X", b"$H"):
            self.is_locked = False
        return b"ok"

    def _take_words(self, line: bytes, is_jog: bool) -> bytes | None:
        words: dict[bytes, float] = {}
        for letter, number in re.findall(rb"(.)([-+]?(?:\d+\.?\d*|\.\d+))?", line):
            if not letter.isalpha() or not number:
                return b"error:2" if letter.isalpha() else b"error:1"
            words[letter] = value = float(number)
            if letter not in b"FGLMNPSXYZ" or value not in KNOWN_CODES.get(letter, {value}):
                return b"error:20"
        has_feed_rate = b"F" in words or (self._has_feed_rate and not is_jog)
        if (is_jog or words.get(b"G") == 1) and not has_feed_rate:
            return b"error:22"
        if b"M" in words or words.get(b"G") in (4, 10):
            return None if self.planner else b"ok"
        if len(self.planner) == PLANNER_SIZE:
            return None
        self._has_feed_rate |= has_feed_rate and not is_jog
        if b"X" in words:
            self._is_jog = is_jog
            self.planner.append(round(words[b"X"]))
        return b"ok"

    def _alarm(self, code: int) -> None:
        self.planner.clear()
        self.is_locked = True
        self._say(b"ALARM:%d" % code)

    def _say(self, line: bytes) -> None:
        self.wire.emit(line + b"\r\n")


@asynccontextmanager
async def grbl_board() -> AsyncIterator[GrblBoard]:
    async with trio.open_nursery() as nursery:
        nursery.start_soon((board := GrblBoard()).move)
        yield board
        nursery.cancel_scope.cancel()
