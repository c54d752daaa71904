"""The `Event` records in which processors, devices and chains tell observers what they do."""

from __future__ import annotations

import enum
import itertools
import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trio.lowlevel import RunVar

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
    HALTED = enum.auto()
    HALT_CLEARED = enum.auto()
    SENT = enum.auto()
    RECEIVED = enum.auto()
    DISCARDED = enum.auto()
    DEVICE_STATE = enum.auto()


class Admission(NamedTuple):
    """The detail of `PENDING`: what decides when the command may start.

    Attributes:
        preempt: The command cancels the running commands, and goes next.
        replaces: The id of the older command with the same key, which this command replaces.
        urgent: The command was given `urgent=True`, or is nested in a command that was.
        read_only: The same, for `read_only=True`.
        exclusive: The command needs the whole processor, as `exclusive` and `reserve` do.
        reserves: The command is a `reserve` block.
        out_of_order: The command may pass others or be passed. Either it is a request to one tag of
            a device, or it was submitted to a paused processor during Ctrl-C.
    """

    preempt: bool = False
    replaces: int | None = None
    urgent: bool = False
    read_only: bool = False
    exclusive: bool = False
    reserves: bool = False
    out_of_order: bool = False


class Progress(NamedTuple):
    """The detail of `PROGRESS`: the arguments of `Command.report_progress`."""

    done: float
    total: float


@dataclass(frozen=True, slots=True)
class Traffic:
    """The detail of `SENT`, `RECEIVED` and `DISCARDED`. Its `repr` leaves out the bytes.

    Attributes:
        data: The bytes, which may hold a password.
        fate: What a frame was taken for, or why it was discarded. Empty for a write.
    """

    data: bytes = field(repr=False)
    fate: str = ""


@dataclass(frozen=True, slots=True)
class Event:
    """Something that happened to a command, a recovery, a step, a halt or a device's wire.

    Attributes:
        kind: What happened.
        id: The id of the subject, such as the command or step. It is unique in the process.
        parent_id: The id of what the subject is nested in. For traffic, the id of its command.
        name: The subject's name. For a halt, the reason.
        priority: A command's priority, else 0.
        time: When, on Trio's clock.
        detail: An `Admission`, a `Progress`, a `Traffic`, a `DeviceState`, the seconds of
            `SETTLING`, or the exception that something ended with.
    """

    kind: EventKind
    id: int
    parent_id: int | None
    name: str
    priority: float
    time: float
    detail: Admission | Progress | Traffic | enum.Enum | float | BaseException | None = None


Observer = Callable[[Event], object]

new_id = itertools.count(1).__next__
enclosing_id: ContextVar[int | None] = ContextVar("enclosing_id", default=None)
chain_observers: ContextVar[tuple[Observer, ...]] = ContextVar("chain_observers", default=())
# Each device that opens in this context adds its name.
opened_devices: ContextVar[set[str] | None] = ContextVar("opened_devices", default=None)

# Each hook is called with every processor that opens in this Trio run.
opening_hooks: RunVar[tuple[Callable[[Any], object], ...]] = RunVar("opening_hooks", default=())


def call_observer(observer: Observer, event: Event) -> None:
    try:
        observer(event)
    except Exception:
        logger.exception("observer %r failed on %r", observer, event)


class observe:
    """`with observe(fn):` gives `fn` the events of the chains that run in the block.

    Args:
        observer: A plain function of one `Event`. An error that it raises is logged.

    Raises:
        TypeError: `observer` is async, or not a function.
    """

    def __init__(self, observer: Observer) -> None:
        check_plain("an observer", observer)
        self._observer = observer

    def __enter__(self) -> None:
        chain_observers.set((*chain_observers.get(), self._observer))

    def __exit__(self, *_: object) -> None:
        # Resetting the contextvar with a token would also remove the observers added since.
        observers = list(chain_observers.get())
        if self._observer in observers:
            observers.remove(self._observer)
            chain_observers.set(tuple(observers))
