"""The six states of a command, and the one table of moves between them.

A command is PENDING until it starts or is given up. Once RUNNING, it ends in the state that the
first signal chose. A terminal state is final, and is the command's result.
"""

from __future__ import annotations

import enum


class State(enum.Enum):
    """Where a command is in its life. The last four are terminal, and it reaches exactly one.

    Attributes:
        PENDING: It has not started.
        RUNNING: It has started, and has not yet fully unwound.
        FINISHED: It succeeded.
        CANCELLED: It was cancelled, preempted, replaced or halted, or its processor closed.
        ABORTED: It failed, or `abort` was called.
        WATCHDOG: It passed its watchdog, `time_limit` or `start_within`.
    """

    PENDING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    CANCELLED = enum.auto()
    ABORTED = enum.auto()
    WATCHDOG = enum.auto()

    __hash__ = object.__hash__  # Enum's own is written in Python, and states are hot dict keys.

    @property
    def is_terminal(self) -> bool:
        """Whether a command in this state has ended."""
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
