"""The buffer behind `device.events`."""

from __future__ import annotations

from collections import deque
from math import inf

import trio

MOST_EVENTS = 100_000
MOST_BYTES = 64 * 2**20


class Events:
    """The newest events. A reader that is slow, or absent, never stalls the replies."""

    def __init__(self) -> None:
        self._send, self.channel = trio.open_memory_channel[bytes](inf)
        self.dropped = 0
        self.is_crowded = False
        self._sizes: deque[int] = deque()
        self._bytes = self._taken = 0

    def put(self, frame: bytes) -> bool:
        """Add an event. False if an older event was dropped to make room."""
        try:
            self._send.send_nowait(frame)
        except trio.BrokenResourceError:  # The user closed the channel, and wants no more.
            return True
        self._sizes.append(len(frame))
        self._bytes += len(frame)
        self._recount()
        dropped = self.dropped
        while len(self._sizes) > MOST_EVENTS or (self._bytes > MOST_BYTES and len(self._sizes) > 1):
            self.channel.receive_nowait()
            self._bytes -= self._sizes.popleft()
            self.dropped += 1
        return self.dropped == dropped

    async def let_reader_catch_up(self) -> None:
        """While the buffer is over half full, wait for as long as the user's task is emptying it.

        That task takes one event each time that it runs, while one read can bring thousands.
        Without this wait, a burst would overflow the buffer of even the fastest reader.
        """
        while self.is_crowded:
            before = self._taken
            for _ in range(4):
                await trio.lowlevel.checkpoint()
            self._recount()
            if self._taken == before:
                return

    def close(self) -> None:
        self._send.close()

    def _recount(self) -> None:
        unread = self._send.statistics().current_buffer_used
        while len(self._sizes) > unread:
            self._bytes -= self._sizes.popleft()
            self._taken += 1
        self.is_crowded = unread > MOST_EVENTS // 2 or self._bytes > MOST_BYTES // 2
