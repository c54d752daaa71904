"""The six states of a command, and the one table of moves between them.

A command is PENDING until it starts or is given up. Once RUNNING, it ends in the state that the
first signal chose. A terminal state is final, and is the command's result.
"""

from __future__ import annotations

import enum


class State(enum.Enum):
    """Where a command is in its life."""

    PENDING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    CANCELLED = enum.auto()
    ABORTED = enum.auto()
    WATCHDOG = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and states are hot dict keys.

    @property
    def is_terminal(self) -> bool:
        return not TRANSITIONS[self]


PENDING, RUNNING, FINISHED, CANCELLED, ABORTED, WATCHDOG = State

TRANSITIONS: dict[State, set[State]] = {
    PENDING: {RUNNING, CANCELLED, ABORTED, WATCHDOG},
    RUNNING: {FINISHED, CANCELLED, ABORTED, WATCHDOG},
    FINISHED: set(),
    CANCELLED: set(),
    ABORTED: set(),
    WATCHDOG: set(),
}
