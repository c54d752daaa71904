"""Noticing a TCP connection whose peer has vanished, which can look healthy for twenty minutes.

After three timeouts in a row with no byte received, the connection is opened again. Requests that
were in flight together count as one. A serial port is never reopened for silence, since opening it
resets some boards.
"""

from __future__ import annotations

from math import inf

SILENT_TIMEOUTS = 3


class SilentTimeouts:
    """Counts the timeouts in a row, on one connection, through which not one byte came."""

    def __init__(self) -> None:
        self._count = 0
        self._last_at = -inf

    def add(self, made_at: float, heard_at: float, now: float) -> bool:
        """A request has timed out. True if the peer now counts as dead."""
        if heard_at >= self._last_at:
            self._count = 0
        was_in_flight_with_last = self._count > 0 and made_at < self._last_at
        if heard_at < made_at and not was_in_flight_with_last:
            self._count, self._last_at = self._count + 1, now
        return self._count >= SILENT_TIMEOUTS
