"""What the core is set up with, and what it answers with."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from trio_commands.devices._protocol.cutters import Framing
from trio_commands.devices._protocol.entries import Entry, FrameTest
from trio_commands.devices._protocol.resync import FORGET, Policy


@dataclass(frozen=True, slots=True)
class Settings:
    """The arguments of `open_device` that the core needs."""

    framing: Framing
    watchdog: float
    policy: Policy
    is_event: FrameTest | None = None
    is_reset: FrameTest | None = None
    tag_of: Callable[[bytes], Hashable] | None = None
    gap: float = 0.05
    echo: bool = False
    recover_timeout: float = 5
    has_on_connect: bool = False
    concurrency: float = 1

    @property
    def minds_old_bytes(self) -> bool:
        """Whether what has already arrived must be read before a request is written.

        With ids, no old reply can answer a request. But a banner that is read late would fail one.
        """
        return self.policy.missing is not FORGET or self.is_reset is not None

    @property
    def is_half_duplex(self) -> bool:
        return self.tag_of is not None and self.concurrency == 1


class DeviceState(enum.Enum):
    """Whether a device can take a request.

    Attributes:
        CONNECTING: It is offline, or is still listening, running `on_connect` or probing.
        READY: A request would be written now. A reply owed by one tag does not change that.
        OUT_OF_STEP: A reply is owed that nobody waits for, or a write was cut.
        CLOSED: Its block has ended.
    """

    CONNECTING = enum.auto()
    READY = enum.auto()
    OUT_OF_STEP = enum.auto()
    CLOSED = enum.auto()


# Python 3.11 is slow to find a member of an enum, so those that each request needs have names.
READY = DeviceState.READY


class Sent(enum.Enum):
    """How much of a write that failed has gone out."""

    NOTHING = enum.auto()
    PART = enum.auto()
    ALL_OR_NOTHING = enum.auto()  # It may have arrived, but not in part, as with a datagram.


class Fate(enum.Enum):
    """What became of bytes that arrived. All but the first three were discarded."""

    REPLY = "a reply"
    EVENT = "an event"
    ECHO = "the echo of a write"
    LATE = "its request had timed out or was cancelled"
    UNCONFIRMED = "it may answer an earlier request"
    STALE = "it began before the request was written"
    BEFORE_MARKER = "it came before the reply to the marker"
    STRAY = "it answers no request and is no event"
    REJECTED = "accept turned it away"
    UNCLAIMED = "no waiting request would accept it, so it may be a late reply"
    WRONG_TAG = "no request has its tag"
    GARBAGE = "it is part of no good frame"
    UNFINISHED = "it never became a whole frame"
    UNREAD = "its exchange never received it"
    UNTESTED = "a test of it raised"


# What the core tells its driver to do.


class Wake(NamedTuple):
    """Something has happened to this entry, so whoever waits for it should look again."""

    entry: Entry


class Deliver(NamedTuple):
    """Put a frame into `device.events`."""

    event: bytes


class Report(NamedTuple):
    """Tell the logs and the observers what became of some bytes."""

    data: bytes
    fate: Fate
    entry: Entry | None = None
    error: Exception | None = None


class Cancel(NamedTuple):
    """Cancel the command of a request whose reply could be confused with an urgent one's."""

    entry: Entry


class Unblock(NamedTuple):
    """The requests that wait for this tag should look again: they may now go, or fail at once."""

    tag: Hashable


class HoldBack(NamedTuple):
    """Start no command before this time, since a shared wire is in use."""

    until: float


class HangUp(NamedTuple):
    """Close the connection, and open another: at once, or after the backoff."""

    why: str
    cause: BaseException | None = None
    at_once: bool = False
    failed_a_request: bool = False


# A `DeviceState` is the new state, to be announced.
Action = Wake | Deliver | Report | Cancel | Unblock | HoldBack | HangUp | DeviceState
