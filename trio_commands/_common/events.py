"""The seam through which processors and chains report what they do."""

from __future__ import annotations

import enum
import itertools
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from trio_commands._common.callables import check_plain

logger = logging.getLogger("trio_commands.tracing")


class EventKind(enum.Enum):
    """What happened. The first six are a command's transitions, and are named after its states."""

    PENDING = enum.auto()
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    CANCELLED = enum.auto()
    ABORTED = enum.auto()
    WATCHDOG = enum.auto()
    PROGRESS = enum.auto()
    SETTLING = enum.auto()
    RECOVERY_STARTED = enum.auto()
    RECOVERY_ENDED = enum.auto()
    STEP_STARTED = enum.auto()
    STEP_ENDED = enum.auto()


class Admission(NamedTuple):
    """The detail of `PENDING`: whether the command preempts, and the id whose place it takes."""

    preempt: bool = False
    replaces: int | None = None


class Progress(NamedTuple):
    """The detail of `PROGRESS`."""

    done: float
    total: float


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a command, a recovery or a step.

    `id` names that thing, uniquely in the process, and `parent_id` the one that it is nested in.
    `detail` is an `Admission`, a `Progress`, the seconds of `SETTLING`, or the exception that
    something ended with.
    """

    kind: EventKind
    id: int
    parent_id: int | None
    name: str
    priority: float
    time: float
    detail: Admission | Progress | float | BaseException | None = None


Observer = Callable[[Event], object]

new_id = itertools.count(1).__next__
enclosing_id: ContextVar[int | None] = ContextVar("enclosing_id", default=None)
chain_observers: ContextVar[tuple[Observer, ...]] = ContextVar("chain_observers", default=())


def call_observer(observer: Observer, event: Event) -> None:
    try:
        observer(event)
    except Exception:
        logger.exception("observer %r failed on %r", observer, event)


class observe:
    """`with observe(fn):` gives `fn` the events of the chains that run in the block."""

    def __init__(self, observer: Observer) -> None:
        check_plain("an observer", observer)
        self._observer = observer

    def __enter__(self) -> None:
        chain_observers.set((*chain_observers.get(), self._observer))

    def __exit__(self, *_: object) -> None:
        # Not a token's reset, which would also undo the observers that were added since.
        observers = list(chain_observers.get())
        if self._observer in observers:
            observers.remove(self._observer)
            chain_observers.set(tuple(observers))
