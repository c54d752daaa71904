"""One use of a command: its phase, its watchdog, and the signals that race to end it.

A *signal* here is anything that can end the job: a return, an error, a timeout, `finish`, `cancel`
or `abort`. The first signal sets `verdict`, and later signals are ignored. `state`, which users
see, follows when the body has unwound.

These fields are kept out of `Command` for two reasons. A subclass may then use any attribute names
that it likes, and a pool can renew a command by giving it a new job.
"""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable
from contextvars import Context, ContextVar
from math import inf
from types import TracebackType
from typing import Any, NamedTuple, Protocol

import outcome
from trio import CancelScope, move_on_after
from trio import Event as TrioEvent

from trio_commands._common.errors import CommandCancelled, CommandTimeoutError, reraise
from trio_commands._common.events import Event, EventKind, new_id
from trio_commands._common.trio_thread import TrioThread
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.rules.options import Options
from trio_commands._processor.rules.state import (
    ABORTED,
    CANCELLED,
    FINISHED,
    PENDING,
    RUNNING,
    WATCHDOG,
    State,
)

logger = logging.getLogger("trio_commands.processor")
running_job: ContextVar[Job | None] = ContextVar("running_job", default=None)
Listener = Callable[[Any], object]


class JobPhase(enum.Enum):
    """Where a job is. A job only moves down this list, unless a submission is undone."""

    NEW = enum.auto()
    SUBMITTED = enum.auto()  # Has an owner, but may still be on its way from another thread.
    WAITING_FOR_ROOM = enum.auto()
    QUEUED = enum.auto()
    DROPPED = enum.auto()  # Ended, never started.
    EXECUTING = enum.auto()
    ENDED = enum.auto()


NEW, SUBMITTED, WAITING_FOR_ROOM, QUEUED, DROPPED, EXECUTING, ENDED = JobPhase


class Owner(Protocol):
    """What a job may ask of the scheduler that it was submitted to."""

    label: str
    trio_thread: TrioThread
    refuses_work: TrioEvent
    deadlines: Any
    now: Callable[[], float]

    def withdraw(self, job: Job) -> None: ...
    def watch(self, job: Job) -> None: ...
    def report(self, job: Job, kind: EventKind, detail: Any) -> None: ...
    def halts(self, job: Job) -> bool: ...
    def refuse_deadlock(self, task: Any, waiting_for: str, job: Job | None = None) -> None: ...


class Failure(NamedTuple):
    """An error and its first traceback, so that the traceback does not grow with each raise."""

    error: BaseException
    traceback: TracebackType | None


class Cancellation(NamedTuple):
    """A cancellation whose error is made only on demand, since few callers ever ask for it."""

    how: str
    kind: type[CommandCancelled] = CommandCancelled


ON_REQUEST = Cancellation("was cancelled")
WITH_PROCESSOR = Cancellation("was cancelled, as its processor closed")


class Job:
    """What the processor knows of one command. Only `sent` may be written by another thread."""

    __slots__ = (
        "_id",
        "command",
        "context",
        "deadline",
        "late_outcome",
        "level",
        "listeners",
        "options",
        "owner",
        "phase",
        "place",
        "result",
        "scope",
        "sent",
        "since",
        "state",
        "token",
        "verdict",
        "wakeup",
    )
    place: Any  # In its `Queue`, while it waits.
    result: Any  # Set with the verdict: the value, a Failure or a Cancellation.
    since: float  # When the watchdog was armed. Before that, on a device, when the job was queued.

    def __init__(
        self, command: Any, options: Options, owner: Any, level: Any, context: Context | None
    ) -> None:
        self.command = command  # Dropped after success, to leave no reference cycle.
        self.options = options
        self.owner: Owner = owner  # None while the job is NEW.
        self.level = level  # The `Level` that the job was submitted to.
        self.context = context  # None for a job that runs in its caller's task.
        self.phase = NEW if owner is None else SUBMITTED
        self.state = PENDING
        self.verdict: State | None = None
        # A cancel or an abort that the Trio thread may not have acted on yet.
        self.sent: tuple[State, Any] | None = None
        self.late_outcome: outcome.Outcome[Any] | None = None
        # When `start_within` runs out or, once the job executes, when its watchdog does.
        self.deadline = inf
        self.scope: CancelScope | None = None
        self.wakeup: Wakeup | None = None
        self.listeners: dict[object, Listener] | None = None
        self.token: Any = None  # While it executes, this restores `running_job`.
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
    def title(self) -> str:
        """How the message of an error begins."""
        label = "" if self.owner is None else self.owner.label
        return f"{label}command {self.name!r}"

    @property
    def is_waiting(self) -> bool:
        return self.phase is QUEUED or self.phase is WAITING_FOR_ROOM

    @property
    def has_started(self) -> bool:
        return self.phase is EXECUTING or self.phase is ENDED

    @property
    def error(self) -> BaseException:
        if isinstance(self.result, Cancellation):
            how, kind = self.result
            self.result = Failure(kind(f"{self.title} {how}", self.command), None)
        return self.result.error  # type: ignore[no-any-return]

    def event(self, kind: EventKind, detail: Any) -> Event:
        parent_id, priority = self.level.parent_id, self.options.priority
        return Event(kind, self.id, parent_id, self.name, priority, self.owner.now(), detail)

    def listen(self, listener: Listener) -> Callable[[], None]:
        if self.listeners is None:
            self.listeners = {}
        return subscribe(self.listeners, listener)

    def when_ended(self, fn: Callable[[], object]) -> Callable[[], None]:
        """Call `fn` once the job has ended. Returns a function that undoes this."""
        return self.listen(lambda _: self.state is RUNNING or fn())

    def call_soon(self, fn: Callable[..., object], *args: object) -> None:
        """Call `fn` on the owner's thread."""
        self.owner.trio_thread.call(fn, *args)

    # The watchdog

    def arm(self) -> CancelScope:
        """Start the watchdog afresh. The caller must enter the returned scope at once."""
        options, owner = self.options, self.owner
        seconds = options.watchdog if options.watchdog < options.time_limit else options.time_limit
        self.since = now = owner.now()
        self.deadline = now + seconds
        owner.watch(self)
        self.scope = scope = move_on_after(seconds)
        return scope

    def reset_watchdog(self, seconds: float | None) -> None:
        if self.is_overdue():
            return
        if seconds is not None:
            self.options = self.options.replaced(watchdog=seconds)
        if self.phase is EXECUTING and self.scope is not None:
            cap = self.since + self.options.time_limit
            self.deadline = self.scope.deadline = min(self.owner.now() + self.options.watchdog, cap)
            self.owner.watch(self)

    def time_out(self, how: str) -> None:
        """End the job as `WATCHDOG`. This is for a command that keeps a timer of its own."""
        self.signal(
            WATCHDOG, Failure(CommandTimeoutError(f"{self.title} {how}", self.command), None)
        )
        self.deadline = min(self.deadline, self.owner.now())
        self.owner.watch(self)

    def is_overdue(self) -> bool:
        return self.phase is EXECUTING and self.owner.now() >= self.deadline

    def timeout(self) -> Failure:
        options = self.options
        if not self.has_started:
            how = f"got no turn within start_within={options.start_within:g} s, and never started"
        elif self.deadline >= self.since + options.time_limit:
            how = f"passed its time_limit of {options.time_limit:g} s"
        else:
            how = f"passed its watchdog of {options.watchdog:g} s"
        return Failure(CommandTimeoutError(f"{self.title} {how}", self.command), None)

    # The race of signals

    def decide(self, verdict: State, result: object) -> bool:
        """Offer a verdict, and return whether it won. A watchdog that is due wins, even a tie."""
        if self.verdict is not None:
            return False
        if self.is_overdue():
            self.verdict, self.result = WATCHDOG, self.timeout()
            return False
        self.verdict = verdict
        self.result = result
        return True

    def final_verdict(self) -> State:
        """The verdict once the body has unwound. With no other signal, the watchdog ended it."""
        if self.verdict is None:
            self.verdict, self.result = WATCHDOG, self.timeout()
        return self.verdict

    def signal(self, verdict: State, result: object) -> bool:
        """Offer a verdict from outside the body, and act on it if it wins."""
        if self.options.is_final or not self.decide(verdict, result):
            return False
        if self.wakeup is not None:
            self.wakeup.wake()
        if self.scope is not None and verdict is not FINISHED:
            self.scope.cancel()
        if self.phase is not EXECUTING:
            self.owner.withdraw(self)
        return True

    def cancel(self, cancellation: Cancellation = ON_REQUEST) -> bool:
        return self.signal(CANCELLED, cancellation)

    def abort(self, error: Exception) -> bool:
        return self.signal(ABORTED, Failure(error, error.__traceback__))

    def unwrap(self) -> Any:
        if self.verdict is FINISHED:
            return self.result
        reraise(self._fresh_error())

    def failure(self) -> BaseException | None:
        """What `unwrap` would raise."""
        return None if self.verdict is FINISHED else self._fresh_error()

    def _fresh_error(self) -> BaseException:
        return self.error.with_traceback(self.result.traceback)

    def log_failure(self) -> None:
        """Log an abort or a timeout that will not be raised to anyone."""
        if self.verdict is ABORTED or self.verdict is WATCHDOG:
            logger.error("command %r ended %s", self.name, self.verdict.name, exc_info=self.error)


def subscribe(subscribers: dict[object, Any], fn: object) -> Callable[[], None]:
    """Add `fn`, perhaps for a second time, and return a function that removes it."""
    ticket = object()
    subscribers[ticket] = fn

    def remove() -> None:
        subscribers.pop(ticket, None)

    return remove
