"""The six states of a command, and the one table of moves between them.

A command is PENDING until it starts or is given up. Once RUNNING, it ends by whichever comes first:
a return, an error, a timeout or a cancellation. A terminal state never changes.
"""

from __future__ import annotations

import enum


class State(enum.Enum):
    """Where a command is in its life. Each command ends in exactly one of the last four states.

    Attributes:
        PENDING: The command has not started.
        RUNNING: The command has started, and has not yet fully unwound.
        FINISHED: The command succeeded.
        CANCELLED: The command was cancelled, preempted, replaced or halted, or its processor
            closed.
        ABORTED: The command failed, or `abort` was called.
        WATCHDOG: The command passed its watchdog, `time_limit` or `start_within`.
    """

    PENDING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    CANCELLED = enum.auto()
    ABORTED = enum.auto()
    WATCHDOG = enum.auto()

    # Enum's own hash is slow, as it is written in Python, and states are often used as dict keys.
    __hash__ = object.__hash__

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
