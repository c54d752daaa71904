"""One use of a command: its place in line, its watchdog, and the signals that race to end it.

The first signal sets `verdict`, and later ones are ignored. `state` follows when the body has
unwound. All this is kept out of `Command`, so that a subclass may use any attribute names that
it likes, and so that a pool renews a command by giving it a new job.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context, ContextVar
from math import inf
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple

import outcome
from trio import CancelScope, move_on_after

from trio_commands._common.errors import CommandCancelled, CommandTimeoutError, reraise
from trio_commands._common.events import new_id
from trio_commands._common.wakeup import Wakeup
from trio_commands._processor.options import Options
from trio_commands._processor.state import (
    ABORTED,
    CANCELLED,
    FINISHED,
    PENDING,
    RUNNING,
    WATCHDOG,
    State,
)

if TYPE_CHECKING:
    from trio_commands._processor.command import Command
    from trio_commands._processor.turn import Turn

logger = logging.getLogger("trio_commands.processor")
running_job: ContextVar[Job | None] = ContextVar("running_job", default=None)
Listener = Callable[["Command[Any]"], object]


class Failure(NamedTuple):
    """An error with its first traceback, so that raising it many times does not lengthen that."""

    error: BaseException
    traceback: TracebackType | None


class Job:
    __slots__ = (
        "_id",
        "ahead",
        "behind",
        "command",
        "context",
        "deadline",
        "future",
        "late_outcome",
        "listeners",
        "options",
        "result",
        "scope",
        "started_at",
        "state",
        "turn",
        "verdict",
        "wakeup",
    )
    behind: Any
    result: Any  # Set with the verdict: the value, a Failure, or how it was cancelled.

    def __init__(
        self, command: Command[Any], options: Options, turn: Turn | None, context: Context | None
    ) -> None:
        self.command = command  # Dropped after success, to leave no reference cycle.
        self.options = options
        self.turn: Turn = turn  # type: ignore[assignment]  # None only until it is submitted.
        self.state = PENDING
        self.verdict: State | None = None
        self.late_outcome: outcome.Outcome[Any] | None = None
        self.deadline = inf  # To start by, while pending; the watchdog's, while running.
        self.started_at: float | None = None
        self.scope: CancelScope | None = None
        self.context = context  # None for a job that runs in its caller's task.
        self.wakeup: Wakeup | None = None
        self.future: Future[Any] | None = None
        self.listeners: dict[object, Listener] | None = None
        self.ahead: Any = None  # With `behind`, its neighbours in a line. None outside one.
        self._id: int | None = None

    @property
    def id(self) -> int:
        if self._id is None:
            self._id = new_id()
        return self._id

    @property
    def name(self) -> str:
        return self.options.name or str(self.command.name)

    @property
    def error(self) -> BaseException:
        if isinstance(self.result, str):  # Made late, since few ever ask a cancelled command why.
            error = CommandCancelled(f"command {self.name!r} {self.result}", self.command)
            self.result = Failure(error, None)
        return self.result.error  # type: ignore[no-any-return]

    def listen(self, listener: Listener) -> Callable[[], None]:
        if self.listeners is None:
            self.listeners = {}
        return subscribe(self.listeners, listener)

    def when_ended(self, fn: Callable[[], object]) -> Callable[[], None]:
        return self.listen(lambda _: self.state is RUNNING or fn())

    def arm(self) -> CancelScope:
        """A fresh watchdog, to be entered at once."""
        options, turn = self.options, self.turn
        seconds = options.watchdog if options.watchdog < options.time_limit else options.time_limit
        self.started_at = now = turn.home.now()
        self.deadline = now + seconds
        if self.deadline < turn.timekeeper.covers_from:
            turn.timekeeper.watch_running(self)
        self.scope = scope = move_on_after(seconds)
        return scope

    def reset_watchdog(self, seconds: float | None) -> None:
        if self.scope is None or self.started_at is None or self.is_overdue():
            return
        if seconds is not None:
            self.options = self.options.updated({"watchdog": seconds})
        cap = self.started_at + self.options.time_limit
        self.deadline = self.scope.deadline = min(self.turn.home.now() + self.options.watchdog, cap)
        self.turn.timekeeper.watch_running(self)

    def is_overdue(self) -> bool:
        return self.started_at is not None and self.turn.home.now() >= self.deadline

    def decide(self, verdict: State, result: object) -> bool:
        """Offer a verdict; True if it won. A watchdog that is due goes first, even in a tie."""
        if self.verdict is not None:
            return False
        if self.started_at is not None and self.turn.home.now() >= self.deadline:
            self.verdict, self.result = WATCHDOG, self.timeout()
            return False
        self.verdict = verdict
        self.result = result
        return True

    def signal(self, verdict: State, result: object) -> bool:
        """Offer a verdict from outside the body, and act on it if it wins."""
        if not self.decide(verdict, result):
            return False
        if self.wakeup is not None:
            self.wakeup.wake()
        if self.scope is not None and verdict is not FINISHED:
            self.scope.cancel()
        if self.started_at is None:
            self.turn.withdraw(self)
        return True

    def cancel(self, how: str = "was cancelled") -> bool:
        return self.signal(CANCELLED, how)

    def expire(self) -> None:
        if self.verdict is None:
            self.signal(WATCHDOG, self.timeout())

    def timeout(self) -> Failure:
        options = self.options
        if self.started_at is None:
            how = f"got no turn within start_within={options.start_within:g} s, and never started"
        elif self.deadline >= self.started_at + options.time_limit:
            how = f"passed its time_limit of {options.time_limit:g} s"
        else:
            how = f"passed its watchdog of {options.watchdog:g} s"
        return Failure(CommandTimeoutError(f"command {self.name!r} {how}", self.command), None)

    def unwrap(self) -> Any:
        if self.verdict is FINISHED:
            return self.result
        reraise(self.error.with_traceback(self.result.traceback))

    def log_failure(self) -> None:
        """Log an abort or a timeout that will not be raised to anyone."""
        if self.verdict is ABORTED or self.verdict is WATCHDOG:
            logger.error("command %r ended %s", self.name, self.verdict.name, exc_info=self.error)


def subscribe(subscribers: dict[object, Any], fn: object) -> Callable[[], None]:
    """Add `fn`, perhaps for a second time, and return what removes it."""
    ticket = object()
    subscribers[ticket] = fn

    def remove() -> None:
        subscribers.pop(ticket, None)

    return remove
