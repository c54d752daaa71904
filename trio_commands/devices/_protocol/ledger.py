"""The ledger records which replies are owed, and so whom each frame answers.

A *tag* is the address of one unit on a shared wire, which `tag_of` reads from requests and replies.
Each tag has a *lane* of entries, oldest first. Without `tag_of`, all are in the lane of None. An
entry joins its lane when the request is made, and leaves when the last frame of its reply comes.
Two rules keep replies right.

A frame answers an entry only if it began at or after the entry's *mark*, which is the position
that the stream had reached when the request was written:

    device   old reply      reply
    us            A?                       `old reply` began before the mark, so it is discarded
                  ^ mark

An entry whose caller has gone stays in its lane as a *debt*, and swallows its own reply. No
ordinary request is written until the lane is empty:

    device                   a       b
    us       A?     x            B?        `a` pays the debt, and only then is B written
                    ^ timeout

An urgent request is written even so. It is then *behind* the debt, and takes a frame only once the
debt has been paid. If the debt is merely given up, nobody can tell whose the next frame is. The
urgent entry is then *doubtful*: it swallows a reply as usual, but its caller is given nothing.

`expiry` says when a debt is given up, and `outages` what a reset or a lost connection does to it.

In these cases the ledger cannot tell a reply from other bytes:

- A frame that comes unasked, and that `is_event` does not take, passes for the reply to a waiting
  request. Each later request then gets the reply before its own, until the wire is next idle.
  `accept` prevents that. A damaged reply passes too, if the framing has no `check`.
- A reply that is later than `lost_after` can answer the next request. So can a reply that an
  earlier process left behind, unless a `Marker` or an id tells it apart.
- If an exchange sends A and B without `accept`, and A's reply is lost, B's reply passes for A's.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Hashable, Iterable
from itertools import takewhile
from math import inf

from trio_commands.devices._protocol.entries import (
    ANY_TAG,
    AWAITED,
    OVER,
    OWED,
    QUEUED,
    Conversation,
    Debt,
    DebtKind,
    Entry,
    Mailbox,
    Request,
)
from trio_commands.devices._protocol.errors import Broken, FramingError
from trio_commands.devices._protocol.expiry import Expiry, Rests
from trio_commands.devices._protocol.reader import Reader
from trio_commands.devices._protocol.resync import FORGET, OWE
from trio_commands.devices._protocol.vocabulary import (
    Action,
    Cancel,
    Fate,
    Report,
    Settings,
    Unblock,
    Wake,
)

MOST_DEBTS = 1024  # In one lane. More are merged into one of unknown size.
MOST_UNREAD = 64 * 2**20
_UNREADABLE_TAG = object()
_INCOMPLETE = "bytes that made no good frame came during this reply, so it may have lost a frame"
_ENDLESS = (
    f"more than {MOST_UNREAD >> 20} MiB of this reply are unread, and it has not ended: check "
    "is_last, or receive its frames as they come in an exchange"
)


class Ledger:
    def __init__(self, settings: Settings, actions: deque[Action], max_frame: int) -> None:
        self.lanes: dict[Hashable, deque[Entry]] = {}
        self.awaited: dict[Entry, None] = {}  # The written entries whose callers wait for a reply.
        self.debts = 0  # In all the lanes.
        self.expiry = Expiry(settings)
        self.rests = Rests()
        # Requests that an urgent one has cut off, and whose callers have yet to be told.
        self.rivals: dict[Entry, None] = {}
        self.rivals_cancelled = 0
        self.has_forgotten = False  # Whether a reply may still come that no debt records.
        self.prompt: bytes | None = None  # The prompt of the exchange that wrote last.
        self.answered_at = -inf
        # The latest discard: the position at which its bytes ended, and its report.
        self.last_discard: tuple[int, Report] | None = None
        self._settings = settings
        self._missing = settings.policy.missing
        self._actions = actions
        self._most_unread = max(MOST_UNREAD, max_frame)
        self._claimants: dict[Entry, Conversation] = {}
        # How many entries each exchange has in `_claimants`. Its `claim` is called once for an
        # event, however many there are.
        self._claims = Counter[Conversation]()

    # What others ask

    @property
    def is_out_of_step(self) -> bool:
        """Whether a debt holds up all requests. With tags, a debt holds up only its own."""
        return self.debts > 0 and self._settings.tag_of is None

    def entries(self) -> list[Entry]:
        return [entry for lane in self.lanes.values() for entry in lane]

    def first_of(self, tag: Hashable) -> Entry | None:
        return self.lanes[tag][0] if tag in self.lanes else None

    def is_clear_for(self, request: Request) -> bool:
        """True if an ordinary request may be written now, as no earlier reply is in its way.

        Under `Tagged`, any number may be in flight, and only a debt holds a request up. Otherwise a
        request waits for an empty lane, except that an exchange may send ahead of its own replies.
        """
        if (lane := self.lanes.get(request.tag)) is None or self._missing is FORGET:
            return lane is None or not self.debts
        if not (lane[0].is_with(request) and lane[-1].is_with(request)):
            return False
        if self._settings.tag_of is None:
            return not self.debts
        # Each tag has one request at a time, but a send ends an open-ended reply that has begun.
        return lane[-1].is_open_ended and (lane[0].count > 0 or lane[0].request.is_listener)

    def waits_for_own_exchange(self, request: Request) -> bool:
        """True if this exchange is still waiting for an earlier reply from the same unit."""
        first = None if self._settings.tag_of is None else self.first_of(request.tag)
        return first is not None and first.is_with(request) and not self.is_clear_for(request)

    def is_stuck(self, tag: Hashable, now: float) -> bool:
        return tag in self.lanes and self.expiry.is_stuck(self.lanes[tag][0], now)

    def explains_bytes_before(self, position: int, entry: Entry) -> bool:
        """True if the bytes before `position` may be part of a reply to an earlier request.

        Such bytes must be left to become a frame. Any others are an event or noise: see `reader`.
        """
        if self.is_out_of_step and not (entry.request.is_probe or self.first_of(None) is entry):
            return True
        return any(
            other.mark < position and (other is not entry.follows or other.may_go_on)
            for other in self.awaited
        )

    def rivals_of(self, urgent: Request) -> list[Entry]:
        """The earlier live requests whose replies could be confused with this one's."""
        before = takewhile(lambda e: e.request is not urgent, self._lane_from_last_send(urgent))
        return [entry for entry in before if not entry.debt and not entry.is_with(urgent)]

    def _lane_from_last_send(self, urgent: Request) -> deque[Entry]:
        """The request's lane, from its exchange's last awaited send if there is one.

        That send has already cut off the rivals before it. Looking at them again for each send
        would make a long urgent exchange quadratic.
        """
        entries = deque[Entry]()
        for entry in reversed(self.lanes.get(urgent.tag, ())):
            entries.appendleft(entry)
            if entry.is_with(urgent) and entry.stage is AWAITED and not entry.request.is_listener:
                break
        return entries

    # From the making of a request to the end of its write

    def enter(self, entry: Entry, now: float) -> None:
        entry.made_at, request = now, entry.request
        if request.expects_reply:
            self.lanes.setdefault(request.tag, deque()).append(entry)
        if request.conversation is not None and request.conversation.claim is not None:
            self._claimants[entry] = request.conversation
            self._claims[request.conversation] += 1

    def admit_urgent(self, entry: Entry, now: float, *, may_be_out_of_step: bool) -> None:
        """An urgent write begins: cancel its rivals, and note whether its reply can be trusted.

            device                  21.5     OK
            us       T?     OFF                      `T?` is cancelled, and is a debt. `21.5` pays
                                                     that debt, and `OK` then answers `OFF`

        While an earlier reply is missing, only a plain `request` can be given its reply. An urgent
        `request_until` or exchange is written too, but it always times out. An urgent `send`
        expects no reply, and under `Tagged` ids tell the replies apart, so neither cancels
        anything.
        """
        request = entry.request
        if request.expects_reply and self._missing is OWE:
            for rival in self.rivals_of(request):
                self.cut_off(rival)
                self.let_go(rival, now)
            others = (other for other in self._lane_from_last_send(request) if other is not entry)
            entry.is_behind = any(e.is_behind or not e.is_with(request) for e in others)
        if request.expects_reply:
            entry.is_doubtful |= may_be_out_of_step or (entry.is_behind and not request.is_plain)
        self.cancel_rivals()

    def cut_off(self, rival: Entry) -> None:
        """Give this rival of an urgent request no more frames. `cancel_rivals` tells its caller."""
        rival.is_doubtful = True  # Its frames so far must not pass for a whole reply.
        self.rivals[rival] = None

    def cancel_rivals(self) -> None:
        """Cancel the commands of the rivals that have been cut off.

        Call this no sooner than the urgent request is written. A rival's error may cancel a nursery
        in which the urgent request's own task runs, and the stop would then never go out.
        """
        rivals, self.rivals = self.rivals, {}
        for rival in rivals:
            self.rivals_cancelled += 1
            self._actions.append(Cancel(rival))
            self.fail(rival, Broken("an urgent request was written while this one waited"))

    def begin(self, entry: Entry, mark: float | None, now: float) -> None:
        """The entry's write begins. `mark` is None if an echo is to come first."""
        assert entry.stage is QUEUED
        entry.stage, request = AWAITED, entry.request
        if mark is None:
            entry.awaits_echo = True
        elif request.expects_reply:
            entry.mark = mark
        if request.expects_reply:
            self.awaited[entry] = None
        if request.conversation is not None:
            self.prompt = request.conversation.prompt
        if entry.follows is not None:
            self._end_open_reply(entry, entry.follows)
        if request.is_probe:
            self.owe(entry, DebtKind.PROBE, now)

    def _end_open_reply(self, entry: Entry, earlier: Entry) -> None:
        """An exchange sends `entry`. Decide where its `earlier`, open-ended reply ends.

        If that reply has had a frame, it ends now. If it has had none, the caller is sending ahead,
        and the reply is taken to be the next frame alone.
        """
        entry.follows = None
        if earlier.stage is not AWAITED or earlier.is_doubtful:
            return
        if earlier.may_go_on and not earlier.count:
            earlier.takes_one = True
            return
        if earlier.may_go_on and not entry.awaits_echo:
            entry.mark = earlier.mark  # So a frame that is half received is not lost.
        self._strike_out(earlier, entry.made_at)
        self._actions.append(Wake(earlier))

    def note_written(self, entry: Entry, now: float, drained_at: float) -> None:
        entry.written_at, request = drained_at, entry.request
        if entry.debt is not None:
            self.start_clock(entry, drained_at)
        elif entry.stage is AWAITED and not (request.expects_reply or entry.awaits_echo):
            self._strike_out(entry, now)
        if request.conversation is not None or not request.expects_reply:
            self._actions.append(Wake(entry))

    def note_write_failed(self, entry: Entry, now: float, *, may_have_arrived: bool) -> None:
        if may_have_arrived or entry.request.is_probe:  # A probe stands for the debts before it.
            self.start_clock(entry, now)
        elif entry.stage is not OVER:
            entry.awaits_echo, entry.went_nowhere = False, True
            self._strike_out(entry, now)

    def note_echo(self, entry: Entry, mark: float, now: float, *, has_come: bool) -> None:
        """The entry's echo has come, or is known to be lost. Its reply can begin from `mark`.

        If the echo was lost, the request may have been damaged too, so no reply is trusted.
        """
        entry.awaits_echo = False
        if entry.stage is OVER:
            return
        if entry.request.expects_reply:
            entry.mark = mark
            entry.is_doubtful |= not has_come
        else:
            self._strike_out(entry, now)
        self._actions.append(Wake(entry))

    # Frames

    def offer(self, start: int, frame: bytes, now: float, *, is_event: bool) -> Entry | None:
        """Give a frame to the oldest entry that wants it, and return that entry, if there is one.

        `start` is the position of the frame's first byte. An event is offered only to the exchanges
        whose `claim` is true of it.
        """
        claims = None
        if is_event and not (claims := [c for c in self._claims if c.claim and c.claim(frame)]):
            return None
        tag = None if self._settings.tag_of is None else self._tag_of(frame)
        entry = self._route(start, frame, tag, claims) or self._route(start, frame, ANY_TAG, claims)
        if entry is None:
            return None
        request = entry.request
        if request.is_last is not None:
            is_over = bool(request.is_last(frame))
        else:
            is_over = entry.takes_one and entry.stage is AWAITED
        self._give(entry, frame, now)
        if is_over:
            self._strike_out(entry, now)
        elif request.is_last is not None or entry.owes(DebtKind.TAIL_AND_MORE):
            entry.clock_from = now  # The reply is still arriving.
        if is_over or request.conversation is not None:
            self._actions.append(Wake(entry))
        return entry

    def offer_prompt(self, start: int, prompt: bytes, now: float) -> Entry | None:
        for entry in self.awaited:
            conversation = entry.request.conversation
            if conversation is not None and conversation.prompt == prompt and start >= entry.mark:
                entry.has_prompted = True
                self._give(entry, prompt, now)
                self._actions.append(Wake(entry))
                return entry
        return None

    def _route(
        self, start: int, frame: bytes, tag: Hashable, claims: Collection[Conversation] | None
    ) -> Entry | None:
        """The oldest entry of this tag that may take the frame. An event needs one of `claims`."""
        for entry in self.lanes.get(tag, ()):
            if entry.is_behind and entry is not self.lanes[tag][0]:
                break
            request = entry.request
            if start < entry.mark or not request.expects_reply:
                continue
            if claims is not None and self._claimants.get(entry) not in claims:
                continue
            if request.accept is None or request.accept(frame):
                return entry
        return None

    def _tag_of(self, frame: bytes) -> Hashable:
        try:
            hash(tag := self._settings.tag_of and self._settings.tag_of(frame))
        except Exception:  # Noise must not fail the request of some other tag.
            return _UNREADABLE_TAG
        return tag

    def _give(self, entry: Entry, frame: bytes, now: float) -> None:
        """Put the frame in the entry's mailbox. A debt or a doubtful entry only swallows it."""
        entry.count += 1
        self.answered_at, reply = now, entry.reply
        if self.rests:
            self.rests.pop(entry.request.tag, None)
        if entry.debt is not None:
            fate = Fate.REPLY if entry.request.is_probe else Fate.LATE
            self._actions.append(Report(frame, fate, entry))
        elif entry.is_doubtful:
            self._actions.append(Report(frame, Fate.UNCONFIRMED, entry))
        else:
            reply.put(frame)
            if reply.unread > self._most_unread:
                reply.frames.clear()
                entry.is_doubtful = True
                self.fail(entry, FramingError(_ENDLESS))

    # Bytes that answer nothing

    def why_unwanted(self, start: int, frame: bytes, *, has_written: bool) -> Fate:
        """Why no entry took this frame. It only chooses the words for logs and errors."""
        if self.has_forgotten and self._missing is FORGET:
            return Fate.UNCLAIMED
        if (first := self.first_of(self._tag_of(frame))) is not None:
            if first.request.is_probe:
                return Fate.BEFORE_MARKER
            return Fate.STALE if start < first.mark else Fate.REJECTED
        if self.lanes:
            return Fate.WRONG_TAG
        return Fate.STRAY if has_written else Fate.STALE

    def discard(self, start: int, data: bytes, fate: Fate, error: Exception | None = None) -> None:
        report = Report(data, fate, next(iter(self.awaited), None), error)
        self.last_discard = start + len(data), report
        self._actions.append(report)

    def note_hole(self, end: int) -> None:
        """Bytes up to `end` were dropped: fail the replies of several frames that they may be from.

        Such a reply would look whole without the frame that it lost. A reply of one frame needs no
        such care, since its request simply times out.
        """
        self._fail_incomplete(entry for entry in self.awaited if entry.mark < end)

    def note_unwanted_frame(self, start: int, end: int, last_cut_point: int) -> None:
        r"""A frame was discarded. If we wrote while it came, it may have held a reply's start.

            device   \0 \0     first\n   END\n       the frame `\0\0first` began before the mark,
            us          urgent Q?                    and `END` alone would pass for the reply

        So a reply of several frames then fails. A listener writes nothing, and often begins in the
        middle of a frame. It fails only if the frame also stalled, when the listener began or
        later.
        """
        self._fail_incomplete(
            entry
            for entry in self.awaited
            if start < entry.mark < end
            and (entry.mark <= last_cut_point or not entry.request.is_listener)
        )

    def _fail_incomplete(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if not entry.request.is_plain:
                self.fail(entry, FramingError(_INCOMPLETE))

    def note_untested(self, start: int, frame: bytes, error: Exception) -> None:
        """A user's test of this frame raised, such as `accept` or `is_event`.

        The oldest waiting request fails with that error. The frame answers nothing, so the
        request's reply is still owed. If no request is waiting, the error is logged.
        """
        victim = next((entry for entry in self.awaited if entry.reply.error is None), None)
        if victim is not None:
            self.fail(victim, error)
        self.discard(start, frame, Fate.UNTESTED, error if victim is None else None)

    def discard_unread(self, entry: Entry, fate: Fate) -> None:
        while entry.reply.frames:
            self._actions.append(Report(entry.reply.take(), fate, entry))

    # Callers that go

    def fail(self, entry: Entry, error: Exception) -> None:
        if entry.reply.error is None:
            entry.reply.error = error
            self._actions.append(Wake(entry))

    def note_deadline(self, entry: Entry, deadline: float) -> None:
        entry.deadline = deadline

    def leave_open_ended(self, entry: Entry) -> None:
        entry.request = entry.request._replace(is_last=None)

    def forget_prompt(self, conversation: Conversation) -> None:
        if self.prompt is conversation.prompt:
            self.prompt = None

    def let_go(self, entry: Entry, now: float) -> None:
        """Nobody waits for the entry any more. If it has been written, do as `resync` says."""
        is_missing = entry.request.expects_reply or entry.awaits_echo
        if entry.stage is QUEUED:
            entry.went_nowhere = True
            self._strike_out(entry, now)
            self._actions.append(Wake(entry))
        elif entry.stage is AWAITED and is_missing and self._becomes_debt(entry):
            self.has_forgotten |= self._missing is FORGET  # This debt may end before its reply.
            self.owe(entry, DebtKind.REPLY, now)
        elif entry.stage is AWAITED:
            entry.awaits_echo = False
            self.has_forgotten |= is_missing
            self._strike_out(entry, now)

    def _becomes_debt(self, entry: Entry) -> bool:
        """Whether a missing reply is recorded. Under `Reconnect()` the core hangs up instead."""
        if self._missing is FORGET:
            return self.expiry.lost_after > 0 and not entry.request.is_listener
        return self._missing is OWE

    def release(self, entry: Entry, now: float) -> None:
        """The caller says that nothing is owed. A debt stays if an urgent entry is behind it."""
        is_last_debt = entry.debt and not self.lanes[entry.request.tag][-1].is_behind
        if entry.stage is AWAITED or is_last_debt:
            self._strike_out(entry, now)

    # Debts

    def owe(self, entry: Entry, kind: DebtKind, now: float) -> None:
        lane = self.lanes.setdefault(entry.request.tag, deque())
        if not entry.request.expects_reply:  # It owes only its echo, and so is in no lane yet.
            lane.append(entry)
        self.awaited.pop(entry, None)
        entry.stage, entry.debt = OWED, Debt(kind, now)
        self.debts += 1
        if len(lane) > MOST_DEBTS and lane[-1] is entry and lane[-2].debt is not None:
            self._merge(entry, lane[-2], now)
        if self.rests.is_next_loss_a_rest(entry.request.tag):
            self._actions.append(Unblock(entry.request.tag))  # What waits for it now fails.
        if entry.request.is_last is None:
            self._drop_claim(entry)  # An open-ended debt would swallow the claimed events for ever.
        self.set_timer(entry)

    def _merge(self, entry: Entry, earlier: Entry, now: float) -> None:
        """Replace the two newest debts of a full lane by one of unknown size.

        Urgent requests to a device that never answers would otherwise use ever more memory.
        """
        entry.request = Request(entry.request.data, entry.request.tag)
        entry.debt, entry.mark = Debt(DebtKind.UNKNOWN, now), earlier.mark
        self.outlast(entry, [entry, earlier])
        self._strike_out(earlier, now)

    def owe_unknown(self, tag: Hashable, now: float, kind: DebtKind = DebtKind.UNKNOWN) -> None:
        """Add a debt for any number of frames.

        It may swallow the reply of any entry in its lane, so it lasts as long as the slowest of
        them.
        """
        if self._missing is not OWE:
            self.has_forgotten = True
            return
        entry = Entry(Request(b"", tag), Mailbox())
        entry.mark, entry.made_at, entry.written_at = 0, now, now
        if lane := self.lanes.get(tag):
            entry.is_behind = lane[-1].is_behind
            self.outlast(entry, lane)
        self.enter(entry, now)
        self.owe(entry, kind, now)

    def doubt_all(self, now: float) -> None:
        """Some frame made no sense, so nobody can tell what the next ones are."""
        if self._missing is not FORGET:
            for entry in self.entries():
                entry.is_doubtful = True
            last = self.lanes[None][-1] if None in self.lanes else None
            if last is not None and last.owes(DebtKind.UNKNOWN):
                last.clock_from = now
            else:
                self.owe_unknown(None, now)

    def outlast(self, entry: Entry, others: Iterable[Entry]) -> None:
        """Give this debt the extra time of whichever of the `others` had the longest watchdog."""
        extra = max(map(self.expiry.extra_time, others))
        entry.deadline = entry.made_at + self._settings.watchdog + extra

    def start_clock(self, entry: Entry, at: float) -> None:
        """A debt's wait counts from the end of its write, even if a banner came before that."""
        entry.written_at = at
        if entry.forget_at is not None and not entry.owes(DebtKind.TAIL):
            entry.forget_at = max(entry.forget_at, at + self.expiry.after_reset)
        self.set_timer(entry)

    def set_timer(self, entry: Entry) -> None:
        if entry.debt is not None and self.first_of(entry.request.tag) is entry:
            self.expiry.set_timer(entry)

    def give_up_overdue(self, now: float, reader: Reader) -> bool:
        """Give up the debts whose time is over.

        Returns True if the reader's unfinished frame may be the start of one of their replies.
        """
        leaves_half = False
        for entry in self.expiry.pop_overdue(now, reader):
            if self.expiry.is_stuck(entry, now):
                self._actions.append(Unblock(entry.request.tag))  # What waits for it now fails.
                continue
            is_forgotten = entry.forget_at is not None
            leaves_half |= is_forgotten or reader.may_hold_reply(entry, self.expiry.due(entry))
            self._lose(entry, now)
        return leaves_half

    def _lose(self, lost: Entry, now: float) -> None:
        """Give up a debt. Its reply may yet come, so the entries behind it become doubtful."""
        request, lost.awaits_echo = lost.request, False
        for entry in self.lanes[request.tag]:
            entry.is_doubtful |= entry.is_behind
        if self._settings.tag_of is not None and lost.forget_at is None and request.expects_reply:
            self.rests.note_loss(request.tag, now)
        self._strike_out(lost, now)

    def forgive(self, now: float) -> None:
        """Drop all debts, without counting them as lost replies."""
        for entry in self.entries():
            if entry.debt is not None:
                self._strike_out(entry, now)

    def note_connected(self) -> None:
        self.last_discard = None
        self.has_forgotten &= self._missing is FORGET  # Under `Reconnect()`, no old reply comes.

    def assume_in_sync(self, now: float) -> None:
        self.forgive(now)
        self.rests.clear()

    # The end of an entry

    def _strike_out(self, entry: Entry, now: float) -> None:
        assert entry.stage is not OVER
        if entry.request.expects_reply or entry.debt is not None:
            self._leave_lane(entry, now)
        if entry.debt is not None:
            self.debts -= 1
            self.expiry.timers.cancel(entry)
            entry.debt = None
        if self._claimants:
            self._drop_claim(entry)
        self.awaited.pop(entry, None)
        entry.stage = OVER

    def _leave_lane(self, entry: Entry, now: float) -> None:
        lane = self.lanes[tag := entry.request.tag]
        was_first = lane[0] is entry
        lane.remove(entry)
        if not lane:
            del self.lanes[tag]
            if self._settings.tag_of is not None:
                self._actions.append(Unblock(tag))
        elif was_first:
            self._pass_on_clock(entry, lane[0], now)

    def _pass_on_clock(self, first: Entry, heir: Entry, now: float) -> None:
        """The first entry of a lane has ended, and `heir` is now first. Start the heir's timer.

        An heir that is `is_behind` was written while the device was busy with `first`. The device
        may only now begin on it, so its `lost_after` counts from now. If a reset had limited the
        wait for `first`, the heir's wait is limited too, and ends that much later again.
        """
        if heir.is_behind:
            heir.clock_from = now
            was_reset = not first.owes(DebtKind.TAIL)
            if first.forget_at is not None and was_reset and heir.forget_at is None:
                heir.forget_at = max(now, first.forget_at) + self.expiry.after_reset
        self.set_timer(heir)

    def _drop_claim(self, entry: Entry) -> None:
        if (conversation := self._claimants.pop(entry, None)) is not None:
            self._claims -= Counter([conversation])
