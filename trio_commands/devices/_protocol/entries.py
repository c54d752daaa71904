"""One request, in the four parts that have different owners.

Request   what the caller asked. It never changes.
Entry     how far that has got. Only the `Ledger` and its `Outages` write to an entry.
Debt      what an entry becomes if its caller goes before the reply has come.
Mailbox   the reply so far. The `Ledger` puts frames in, and the caller takes them out.
"""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

FrameTest = Callable[[bytes], object]
Check = Callable[[], object]
# A frame counts as at least this many unread bytes, or empty frames could pile up without bound.
LEAST_FRAME_COST = 16
ANY_TAG = object()  # The tag of a listener, which takes the frames that no request wants.


def always(frame: bytes) -> bool:
    return True


@dataclass(frozen=True, eq=False)
class Conversation:
    """What the requests of one exchange have in common."""

    claim: FrameTest | None = None
    prompt: bytes | None = None


class Request(NamedTuple):
    """One write, and how to recognise its reply.

    `accept` says which frames can belong to the reply, and `is_last` which frame ends it. Without
    `is_last` the reply is *open-ended*: it goes on until its exchange ends or sends again.
    """

    data: bytes
    tag: Hashable = None
    accept: FrameTest | None = None
    is_last: FrameTest | None = None
    before_write: Check | None = None
    expects_reply: bool = True
    conversation: Conversation | None = None
    is_listener: bool = False  # Nothing is written: it takes what the device says next.
    is_probe: bool = False
    is_send_now: bool = False  # It waits for no turn, no resync and no `on_connect`.
    is_urgent: bool = False
    is_from_on_connect: bool = False
    # Its command's `delay_before_next`, which a half-duplex wire counts from the end of the reply.
    pause_after: float | None = None

    @property
    def is_plain(self) -> bool:
        """True for a `device.request`: exactly one frame answers it, and it is in no exchange."""
        return self.is_last is always and self.conversation is None


class Mailbox:
    """The frames of a reply that its caller has yet to take, or the error that the caller gets.

    `waiter` and `command` tell the driver whom to wake or cancel. The core does not use them.
    """

    __slots__ = ("command", "error", "frames", "unread", "waiter")

    def __init__(self, waiter: Any = None, command: Any = None) -> None:
        self.waiter = waiter
        self.command = command
        self.frames: deque[bytes] = deque()
        self.unread = 0  # Bytes in `frames`.
        self.error: Exception | None = None

    def put(self, frame: bytes) -> None:
        self.frames.append(frame)
        self.unread += len(frame) if len(frame) > LEAST_FRAME_COST else LEAST_FRAME_COST

    def take(self) -> bytes:
        self.unread -= max(len(self.frames[0]), LEAST_FRAME_COST)
        return self.frames.popleft()


class Stage(enum.Enum):
    """How far an entry has got. It only moves down this list."""

    QUEUED = enum.auto()  # Not a byte of it has been written.
    AWAITED = enum.auto()  # Its caller waits for the write, the echo or the reply.
    OWED = enum.auto()  # Nobody waits for the reply, but it may still come.
    OVER = enum.auto()


QUEUED, AWAITED, OWED, OVER = Stage


class DebtKind(enum.Enum):
    REPLY = enum.auto()  # The reply, or the echo, of a request whose caller has gone.
    PROBE = enum.auto()  # The reply to a `Marker`'s probe, which stands for all debts before it.
    UNKNOWN = enum.auto()  # Any number of frames. It swallows all that come, until it is given up.
    TAIL = enum.auto()  # The rest of a frame that a lost connection tore.
    TAIL_AND_MORE = enum.auto()  # The same, but a reply may come too. See `outages`.


class Debt(NamedTuple):
    kind: DebtKind
    since: float

    @property
    def is_tail(self) -> bool:
        return self.kind in (DebtKind.TAIL, DebtKind.TAIL_AND_MORE)


@dataclass(slots=True, eq=False)
class Entry:
    """One request's line in the ledger."""

    request: Request
    reply: Mailbox
    follows: Entry | None = None  # An open-ended entry of the same exchange, which this one ends.
    stage: Stage = QUEUED
    debt: Debt | None = None  # While it is OWED.

    # The write
    made_at: float = 0
    written_at: float | None = None  # When its last byte has left.
    awaits_echo: bool = False
    went_nowhere: bool = False  # It is OVER, and not a byte of it was written.

    # The reply
    mark: float = inf  # Only a frame that begins at or after this position can answer it.
    count: int = 0  # Frames so far.
    # The exchange's prompt came. The device may be waiting for input, so the next send ends this
    # reply.
    has_prompted: bool = False
    # It is open-ended, and the next send came before its first frame. So it takes one frame only.
    takes_one: bool = False
    # It is urgent, and was written while a reply was owed. It takes no frame until that debt has
    # ended.
    is_behind: bool = False
    # The frames that it takes may answer another request, so its caller is given none of them.
    is_doubtful: bool = False

    # Giving up
    deadline: float = -inf  # When its command was to time out, once its caller has gone.
    clock_from: float = -inf  # `lost_after` counts from this or from the write, if that is later.
    # When the debt is given up. Set by a reset, or for a tail, and then `lost_after` does not
    # apply.
    forget_at: float | None = None

    def is_answered(self) -> bool:
        return self.stage is OVER and self.count > 0 and not self.is_doubtful

    def is_sent(self) -> bool:
        """Whether the write has ended, and its echo has come if one is due."""
        if self.request.expects_reply:
            return self.written_at is not None and not self.awaits_echo
        return self.written_at is not None and self.stage is OVER

    @property
    def is_abandoned(self) -> bool:
        return self.deadline != -inf

    @property
    def is_open_ended(self) -> bool:
        return self.request.is_last is None or self.has_prompted

    @property
    def was_read(self) -> bool:
        """True if the caller has taken at least one frame of the reply."""
        return self.count > len(self.reply.frames)

    @property
    def may_go_on(self) -> bool:
        """True if this open-ended reply may have frames to come after its exchange's next send.

        A caller that has read from a reply and then sends again is done with that reply. One that
        has read nothing is sending ahead, and still wants it.
        """
        return not (self.was_read or self.request.is_listener)

    def owes(self, kind: DebtKind) -> bool:
        return self.debt is not None and self.debt.kind is kind

    def is_with(self, other: Request) -> bool:
        """True if both requests belong to one exchange, and this entry has not become a debt."""
        conversation = self.request.conversation
        return conversation is not None and conversation is other.conversation and not self.debt
