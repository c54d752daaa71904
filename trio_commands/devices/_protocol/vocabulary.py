"""What the core is set up with, the states that it is in, and what it answers with."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trio_commands.devices._protocol.framing import Framing
from trio_commands.devices._protocol.resync import AwaitReply, Resync

FrameTest = Callable[[bytes], object]


@dataclass(frozen=True)
class Settings:
    """The arguments of `open_device` that the core needs."""

    framing: Framing
    watchdog: float
    resync: Resync = field(default_factory=AwaitReply)
    is_event: FrameTest | None = None
    is_reset: FrameTest | None = None
    tag_of: Callable[[bytes], Hashable] | None = None
    gap: float = 0.05
    echo: bool = False
    recover_timeout: float = 5
    has_on_connect: bool = False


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


class Link(enum.Enum):
    """The state of the connection."""

    DOWN = enum.auto()
    LISTENING = enum.auto()  # Just connected. What comes now is from before.
    OPEN = enum.auto()
    LEAVING = enum.auto()  # It is dropped once the writes that were accepted have ended.
    CUT = enum.auto()  # The device may hold half a request, so nothing more may be written.
    CLOSED = enum.auto()


class Stage(enum.Enum):
    """The state of a request."""

    QUEUED = enum.auto()  # Not a byte of it has been written.
    AWAITED = enum.auto()  # Its caller waits for the write, the echo or the reply.
    OWED = enum.auto()  # A debt: nobody waits for the reply, but it may still come.
    OVER = enum.auto()

    __hash__ = object.__hash__  # Enum's own is in Python, and each move looks a stage up.


class TagState(enum.Enum):
    """The state of a tag. It follows from the ledger, and says what becomes of a new request."""

    FREE = enum.auto()  # It is written.
    BUSY = enum.auto()  # It waits, for a reply that is awaited or owed.
    STUCK = enum.auto()  # It fails: a debt that cannot expire has passed `recover_timeout`.
    RESTING = enum.auto()  # It fails: too many replies in a row were lost.


# Python 3.11 is slow to find a member of an enum, so those that each request needs have names.
READY, OPEN, LEAVING = DeviceState.READY, Link.OPEN, Link.LEAVING

LINK_MOVES = {
    Link.DOWN: {Link.LISTENING, Link.CLOSED},
    Link.LISTENING: {Link.OPEN, Link.LEAVING, Link.DOWN, Link.CLOSED},
    Link.OPEN: {Link.LEAVING, Link.CUT, Link.DOWN, Link.CLOSED},
    Link.LEAVING: {Link.CUT, Link.DOWN, Link.CLOSED},
    Link.CUT: {Link.DOWN, Link.CLOSED},
    Link.CLOSED: set(),
}
STAGE_MOVES = {
    Stage.QUEUED: (Stage.AWAITED, Stage.OVER),
    Stage.AWAITED: (Stage.OWED, Stage.OVER),
    Stage.OWED: (Stage.OVER,),
    Stage.OVER: (),
}


class Sent(enum.Enum):
    """How much of a write that failed has gone out."""

    NOTHING = enum.auto()
    PART = enum.auto()
    ALL_OR_NOTHING = enum.auto()


class Fate(enum.Enum):
    """What became of bytes that arrived. The first three are no discards."""

    REPLY = "a reply"
    EVENT = "an event"
    ECHO = "the echo of a write"
    LATE = "its request was cut short"
    UNCONFIRMED = "it may answer an earlier request"
    STALE = "it began before the request was written"
    STRAY = "it answers no request and is no event"
    REJECTED = "accept turned it away"
    UNCLAIMED = "no waiting request would accept it, so it may be a late reply"
    WRONG_TAG = "no request has its tag"
    GARBAGE = "it is part of no good frame"
    UNFINISHED = "it never became a whole frame"
    UNREAD = "its exchange never received it"
    UNTESTED = "a test of it raised"


# What the core tells its driver to do. A `Request` by itself means: wake whoever waits for it.


class Deliver(NamedTuple):
    event: bytes


class Report(NamedTuple):
    """Tell the logs and the observers what became of some bytes."""

    data: bytes
    fate: Fate
    request: Any = None
    error: Exception | None = None


class Cancel(NamedTuple):
    """Cancel the command of a request whose reply could be confused with an urgent one's."""

    request: Any


class Unblock(NamedTuple):
    tag: Hashable


class HangUp(NamedTuple):
    """Close the connection, and open another: at once, or after the backoff."""

    why: str
    cause: BaseException | None
    at_once: bool
    was_felt: bool  # By a request.
