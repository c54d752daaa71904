"""How far a device has got in closing, who may still write, and how much time is left.

    OPEN   DRAINING                SWITCHING_OFF          FLUSHING                  CLOSED
           the queue ends, and     only on_close writes   the last bytes leave,
           on_close gets its turn                         and the connection ends
                      |--- 2 s ---||------------------ close_within ---------------|

The end of the block and a signal take the same steps. After a signal, the program can write nothing
more. But one device's `on_close` may need another device, so each stays at SWITCHING_OFF, and takes
the requests of any `on_close`, until all are safe.

Nothing here awaits, and only `Lifetime` advances it.
"""

from __future__ import annotations

import enum
from contextvars import ContextVar
from math import inf

import trio

from trio_commands import Halted
from trio_commands._common.signals import guard

LONGEST_WAIT_TO_START = 2.0
SLACK = 1.0  # Seconds by which an outer limit outlasts the limits inside it.
BY_SIGNAL = "a signal is ending the program"
IS_CLOSED = "the device is closed: use it inside its block"
inside_on_close: ContextVar[Ending | None] = ContextVar("inside_on_close", default=None)


class EndStage(enum.IntEnum):
    OPEN = enum.auto()
    DRAINING = enum.auto()
    SWITCHING_OFF = enum.auto()
    FLUSHING = enum.auto()
    CLOSED = enum.auto()


OPEN, DRAINING, SWITCHING_OFF, FLUSHING, CLOSED = EndStage


class Ending:
    def __init__(self, close_within: float, watchdog: float, functions: int) -> None:
        self.stage = OPEN
        self.has_on_close = functions > 0
        self.close_within = close_within
        self.wait_to_start = min(watchdog, LONGEST_WAIT_TO_START)
        # Dead units early in a long list must not use up the time of a live one that comes later.
        self.least_first_run = min(watchdog, close_within)
        self.longest_run = max(close_within, functions * self.least_first_run if functions else 0)
        self.seconds_in_all = LONGEST_WAIT_TO_START + self.longest_run + SLACK
        self.began_at = inf  # When it reached SWITCHING_OFF.
        # A signal leaves alone a device that an `on_close` has opened, and that it will close.
        self._is_exempt = inside_on_close.get() is not None

    @property
    def signal(self) -> int | None:
        """The cause of the ending, if that is a signal and not the end of the block."""
        return None if self._is_exempt else guard.signal

    @property
    def deadline(self) -> float:
        return self.began_at + self.longest_run

    def advance(self, stage: EndStage) -> None:
        self.stage = max(self.stage, stage)
        if stage >= SWITCHING_OFF:
            self.began_at = min(self.began_at, trio.current_time())

    def bars_on_connect(self) -> bool:
        """An `on_connect` that started now could undo `on_close`."""
        return self.stage >= SWITCHING_OFF or self.signal is not None

    def refusal(self, label: str, *, is_from_on_connect: bool = False) -> Exception | None:
        """Why the caller may not write, if it may not."""
        on_close = inside_on_close.get()
        if self.signal is not None and on_close is None and not is_from_on_connect:
            return Halted(f"{label}nothing was sent: {BY_SIGNAL}")
        is_welcome = on_close is self or (on_close is not None and self.signal is not None)
        is_shut = self.stage >= (FLUSHING if is_welcome else SWITCHING_OFF)
        return trio.ClosedResourceError(IS_CLOSED) if is_shut else None
