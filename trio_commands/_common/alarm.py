"""One timer for many deadlines."""

from __future__ import annotations

from math import inf

import trio


class Alarm:
    """An alarm only ever moves earlier, so it may ring when nothing is due.

    In return, setting the alarm takes one comparison. A timer for each deadline would cost
    microseconds.
    """

    def __init__(self, *, shield: bool = False) -> None:
        self.rings_at = inf
        self._scope = trio.CancelScope(shield=shield)

    def ring_by(self, time: float) -> None:
        if time < self.rings_at:
            self.rings_at = self._scope.deadline = time

    async def wait(self) -> None:
        """Once the alarm has rung, whoever still needs it must set it again."""
        try:
            with self._scope:
                await trio.sleep_forever()
        finally:
            self._scope, self.rings_at = trio.CancelScope(shield=self._scope.shield), inf
