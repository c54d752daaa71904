"""The record of which replies are owed, and so of whom each frame answers. No I/O here.

Each tag has a lane of requests, oldest first. Without `tag_of`, all are in the lane of None. A
request enters when it is made, and leaves when its last frame comes. One whose caller has gone
stays as a debt, which swallows its frames. Only the first of a lane can be given up as lost.
"""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any, NamedTuple

from trio_commands.devices._protocol.vocabulary import (
    STAGE_MOVES,
    FrameTest,
    Settings,
    Stage,
    TagState,
)

QUEUED, AWAITED, OWED, OVER = Stage
MOST_DEBTS = 1024  # In one lane. More are merged into one of unknown size.
LEAST_FRAME_COST = 16  # Or empty frames could pile up without bound.
LOSSES_BEFORE_REST = 3
FIRST_REST, LONGEST_REST = 1.0, 10.0
REMEMBER_LOSSES = 60.0
MOST_DEAD_TIMERS = 16  # Beyond one for each debt.
ANY_TAG = object()  # The lane of those who listen for frames that no request wants.


def always(frame: bytes) -> bool:
    return True


class Request:
    """One write, and the reply to it. Either may be missing.

    Without `is_last`, the reply is open-ended: any number of frames.
    """

    # Most requests leave most of this as it is, so the class holds the defaults.
    exchange: object = None
    expects_reply = True
    claim: FrameTest | None = None
    prompt: bytes | None = None
    follows: Request | None = None  # An open-ended request of its exchange, which it ends.
    is_urgent = False
    is_probe = False
    is_from_on_connect = False
    rivals: tuple[Request, ...] = ()  # Cut off for this urgent one, and yet to be cancelled.
    job: Any = None  # With `waiter`, the driver's own.
    waiter: Any = None

    stage = QUEUED
    mark: float = inf  # Only a frame that begins at or after this position can answer it.
    made_at = 0.0
    written_at: float | None = None  # When its last byte has left.
    deadline = -inf  # Of its command, once its caller has gone.
    count = 0
    unread = 0  # Bytes in `frames`.
    error: Exception | None = None
    awaits_echo = False
    takes_one = False  # Open-ended, but another request follows it.
    is_behind = False  # It was written out of step, and takes no frame until it is first.
    is_doubtful = False  # What it takes may not be its own, so its caller is given nothing.
    clock_from = -inf  # Its `lost_after` counts from this or from its write, whichever is later.
    forget_at: float | None = None  # Instead of `lost_after`, when the device has been reset.
    is_after_reset = False  # It came after that, and has its `forget_at` from the one before it.
    owed_since = inf
    ticket = -1  # Of the one timer that counts for it.
    is_tail = False  # It stands for the rest of a frame that a lost connection tore.
    is_only_tail = False  # And for no reply, so it is forgotten after one watchdog.
    went_nowhere = False  # It is over, and not a byte of it was written.
    is_error_raised = False
    is_cut_off = False  # It is among the `rivals` of an urgent one.
    has_prompted = False  # The device may be waiting for input, so the next send ends it.
    is_given_up = False  # A send or a receive of its exchange has stopped waiting for it.
    is_finished_with = False  # Its exchange has gone on to the next.

    def __init__(
        self, data: bytes | None, tag: Hashable, accept: FrameTest | None, is_last: FrameTest | None
    ) -> None:
        self.data = data
        self.tag = tag
        self.accept = accept
        self.is_last = is_last
        self.frames: deque[bytes] = deque()

    @property
    def was_read(self) -> bool:
        return self.count > len(self.frames)

    @property
    def is_abandoned(self) -> bool:
        return self.deadline != -inf

    @property
    def is_answered(self) -> bool:
        return self.stage is OVER and self.count > 0 and not self.is_doubtful

    @property
    def is_sent(self) -> bool:
        """Whether the write has ended, and its echo has come if one is due."""
        if self.expects_reply:
            return self.written_at is not None and not self.awaits_echo
        return self.written_at is not None and self.stage is OVER

    def put(self, frame: bytes) -> None:
        self.frames.append(frame)
        self.unread += len(frame) if len(frame) > LEAST_FRAME_COST else LEAST_FRAME_COST

    def take(self) -> bytes:
        self.unread -= max(len(self.frames[0]), LEAST_FRAME_COST)
        return self.frames.popleft()

    def renew(self) -> None:
        """Undo the end of one that went nowhere, for another attempt."""
        self.stage, self.mark, self.error = QUEUED, inf, None
        self.went_nowhere = self.is_behind = self.is_doubtful = False

    def move(self, stage: Stage) -> None:
        assert stage in STAGE_MOVES[self.stage], f"{self.stage} cannot become {stage}"
        self.stage = stage

    def is_with(self, other: Request) -> bool:
        """Whether both belong to one caller, who is still there."""
        same = self is other or (self.exchange is not None and self.exchange is other.exchange)
        return same and self.stage is not OWED


class Losses(NamedTuple):
    in_a_row: int
    last_at: float

    @property
    def rest_until(self) -> float:
        extra = self.in_a_row - LOSSES_BEFORE_REST
        return (
            -inf if extra < 0 else self.last_at + min(FIRST_REST * 2 ** min(extra, 9), LONGEST_REST)
        )


class Ledger:
    """Only the first of a lane has a timer, and `debts` counts the `OWED` in all the lanes."""

    def __init__(self, settings: Settings) -> None:
        self.lanes: dict[Hashable, deque[Request]] = {}
        self.awaited: dict[Request, None] = {}  # Those in the lanes whose callers wait.
        self.debts = 0
        self.losses: OrderedDict[Hashable, Losses] = OrderedDict()  # The oldest first.
        self.freed: list[Hashable] = []  # Tags that no longer hold requests back.
        self.lost_after = settings.resync._lost_after
        self._settings = settings
        self._watchdog = settings.watchdog
        self._timers: list[tuple[float, int, Request]] = []
        self._tickets = itertools.count()

    # Entering and leaving

    def enter(self, request: Request) -> None:
        if (lane := self.lanes.get(request.tag)) is None:
            lane = self.lanes[request.tag] = deque()
        lane.append(request)

    def strike_out(self, request: Request, now: float) -> None:
        """Its reply has come, or none will."""
        if request.expects_reply or request.stage is OWED:
            self._leave_lane(request, now)
        was_owed = request.stage is OWED
        self.awaited.pop(request, None)
        request.move(OVER)
        if was_owed:
            self.debts -= 1
            self._prune_timers()

    def withdraw(self, request: Request, now: float) -> None:
        request.went_nowhere = True
        self.strike_out(request, now)

    def _leave_lane(self, request: Request, now: float) -> None:
        lane = self.lanes[request.tag]
        was_first = lane[0] is request
        lane.remove(request)
        if not lane:
            del self.lanes[request.tag]
            if self._settings.tag_of is not None:
                self.freed.append(request.tag)
        elif was_first:
            if (heir := lane[0]).is_behind:
                heir.clock_from = now
                if (
                    request.forget_at is not None
                    and not request.is_only_tail
                    and heir.forget_at is None
                ):
                    heir.forget_at = max(now, request.forget_at) + self.patience_after_reset
                    heir.is_after_reset = True
            self.set_timer(heir)

    def owe(self, request: Request, now: float) -> None:
        """Nobody waits for it any more."""
        if not request.expects_reply:  # It owes its echo.
            self.enter(request)
        self.awaited.pop(request, None)
        request.move(OWED)
        request.owed_since = now
        if request.is_last is None:
            request.claim = None  # Or it would swallow those events for ever.
        self.debts += 1
        lane = self.lanes[request.tag]
        if len(lane) > MOST_DEBTS and lane[-1] is request and lane[-2].stage is OWED:
            request.accept = request.is_last = request.claim = None
            request.expects_reply, request.mark = True, lane[-2].mark
            self._extend(request, [request, lane[-2]])
            self.strike_out(lane[-2], now)
        self.set_timer(request)

    def owe_unknown(self, tag: Hashable, now: float) -> Request:
        """Any reply in its lane may end up in this debt, so it lasts as long as any."""
        debt = Request(None, tag, accept=None, is_last=None)
        debt.stage, debt.mark, debt.made_at, debt.written_at = AWAITED, 0, now, now
        if lane := self.lanes.get(tag):
            debt.is_behind = lane[-1].is_behind
            self._extend(debt, lane)
        self.enter(debt)
        self.owe(debt, now)
        return debt

    def requests(self) -> list[Request]:
        return [request for lane in self.lanes.values() for request in lane]

    def forgive(self, now: float) -> None:
        for request in self.requests():
            if request.stage is OWED:
                self.strike_out(request, now)

    # Resets and lost connections

    def note_reset(self, now: float) -> None:
        for debt in self.requests():
            if debt.stage is OWED:
                debt.forget_at = now + self.patience_after_reset
                debt.is_after_reset = debt.is_only_tail = False
                self.set_timer(debt)

    def note_hang_up(self, now: float, *, is_torn: bool) -> None:
        """A gateway may bring the rest of a frame on the next connection, where it looks whole."""
        if is_torn:
            is_only_tail = all(debt.is_only_tail for debt in self.requests())
            if is_only_tail:
                self.forgive(now)
            tail = self.owe_unknown(None, now)
            tail.is_tail, tail.is_only_tail = True, is_only_tail
        for debt in self.requests():
            if debt.is_tail:
                debt.written_at = None  # It cannot come, or be given up, with no connection.

    def listen_for_tails(self, now: float) -> None:
        for debt in self.requests():
            if debt.is_tail:
                debt.forget_at = now + self._watchdog if debt.is_only_tail else debt.forget_at
                self.note_written(debt, now)

    # Whom a frame answers

    def route(self, frame: bytes, start: int, tag: Hashable, is_event: bool) -> Request | None:
        """The oldest request that wants this frame."""
        lane: Sequence[Request] = self.lanes.get(tag, ())
        for request in lane:
            if request.is_behind and request is not lane[0]:
                break
            if start < request.mark or not request.expects_reply:
                continue
            if is_event and not (request.claim and request.claim(frame)):
                continue
            if request.accept is None or request.accept(frame):
                return request
        is_listened_for = tag is not ANY_TAG and ANY_TAG in self.lanes
        return self.route(frame, start, ANY_TAG, is_event) if is_listened_for else None

    # Giving up

    @property
    def patience_after_reset(self) -> float:
        return self._watchdog if self.lost_after == inf else max(self._watchdog, self.lost_after)

    def note_written(self, debt: Request, at: float) -> None:
        """Start its clock. A banner that came before the end of its write cannot shorten that."""
        debt.written_at = at
        if debt.forget_at is not None and not debt.is_only_tail:
            debt.forget_at = max(debt.forget_at, at + self.patience_after_reset)
        self.set_timer(debt)

    def note_deadline(self, request: Request, deadline: float) -> None:
        """If a lost connection failed it, its reply may end up in the tail, which must last."""
        request.deadline = deadline
        if request.error is not None and self._extra(request):
            for debt in self.lanes.get(request.tag, ()):
                if debt.is_tail:
                    self._extend(debt, [debt, request])

    def _extra(self, request: Request) -> float:
        """By how much its watchdog was longer than the device's."""
        return max(0.0, request.deadline - (request.made_at + self._watchdog))

    def _extend(self, debt: Request, others: Iterable[Request]) -> None:
        debt.deadline = debt.made_at + self._watchdog + max(map(self._extra, others))

    def due(self, debt: Request) -> float:
        """When it is to be given up, if no frame is arriving then."""
        if debt.written_at is None:
            return inf
        extra = self._extra(debt)
        if debt.forget_at is not None:
            return debt.forget_at + (extra if debt.is_after_reset else 0)
        return max(debt.written_at, debt.clock_from) + self.lost_after + extra

    def stuck_at(self, debt: Request) -> float:
        """When its tag begins to refuse requests, if it is never due."""
        return debt.owed_since + self._settings.recover_timeout

    def longest_wait(self, debt: Request) -> float:
        """For it to be given up, if one frame or one reset puts that off."""
        return 2 * self.patience_after_reset + self._extra(debt)

    def set_timer(self, request: Request, at: float | None = None) -> None:
        if request.stage is not OWED or self.lanes[request.tag][0] is not request:
            return
        if (at := at or self.due(request)) == inf and self._settings.tag_of is not None:
            at = self.stuck_at(request)
        if at != inf:
            request.ticket = next(self._tickets)
            heappush(self._timers, (at, request.ticket, request))
            self._prune_timers()

    def _prune_timers(self) -> None:
        """Or, with a long `lost_after`, those of settled debts would pile up."""
        if len(self._timers) > 2 * self.debts + MOST_DEAD_TIMERS:
            self._timers = [timer for timer in self._timers if _is_live(*timer[1:])]
            heapify(self._timers)

    @property
    def next_timer(self) -> float:
        return self._timers[0][0] if self._timers else inf

    def ringing(self, now: float) -> Iterator[Request]:
        """The debts that may be due. A timer may ring early, or for nothing."""
        while self._timers and self._timers[0][0] <= now:
            _, ticket, request = heappop(self._timers)
            if _is_live(ticket, request):
                yield request

    def lose(self, debt: Request, now: float) -> None:
        """Give up the first of a lane. What was written behind it can no longer be confirmed."""
        for request in self.lanes[debt.tag]:
            request.is_doubtful |= request.is_behind
        if self._settings.tag_of is not None and debt.forget_at is None and debt.expects_reply:
            earlier = self.losses.pop(debt.tag, Losses(0, now))
            self.losses[debt.tag] = Losses(earlier.in_a_row + 1, now)
            while next(iter(self.losses.values())).last_at < now - REMEMBER_LOSSES:
                self.losses.popitem(last=False)
        self.strike_out(debt, now)

    def state_of(self, tag: Hashable, now: float) -> TagState:
        if tag in self.losses and now < self.losses[tag].rest_until:
            return TagState.RESTING
        if (lane := self.lanes.get(tag)) is None:
            return TagState.FREE
        is_old = now >= self.stuck_at(lane[0])
        return TagState.STUCK if is_old and self.due(lane[0]) == inf else TagState.BUSY


def _is_live(ticket: int, request: Request) -> bool:
    return request.stage is OWED and request.ticket == ticket
