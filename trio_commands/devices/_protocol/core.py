"""Everything that a device decides. No I/O, no clock and no Trio here.

The driver tells the core what happened, and when: a connection began or ended, bytes came, a
write ended, a request was made or abandoned, the timer fired. The core answers by adding to
`actions`, by giving bytes from `next_write`, and by setting `deadline`.

One idea keeps replies right. Each byte that arrives has a position in the stream. When a request
is written, its *mark* is the position reached by then, and only a frame that begins at or after
the mark can answer it. The ledger does the rest: it remembers each reply until that has come.

Bytes of an unfinished frame at the time of a write are its *head*. They may be noise, or the
start of an event, and only the end of the frame can tell. So a write waits until the head has
ended or has been silent for `gap`; and when the frame ends, it is first tried whole, then from
each seam in it, as an event, and only then without its head, as a reply.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import islice, takewhile
from math import inf

from trio_commands.devices._protocol.dead_peers import SILENT_TIMEOUTS, SilentTimeouts
from trio_commands.devices._protocol.echo import Echoes
from trio_commands.devices._protocol.errors import Broken, FramingError
from trio_commands.devices._protocol.framing import Piece, cutter_for
from trio_commands.devices._protocol.ledger import (
    AWAITED,
    OVER,
    OWED,
    QUEUED,
    Ledger,
    Request,
    always,
)
from trio_commands.devices._protocol.unfinished import Unfinished
from trio_commands.devices._protocol.vocabulary import (
    LEAVING,
    LINK_MOVES,
    OPEN,
    READY,
    Cancel,
    Deliver,
    DeviceState,
    Fate,
    FrameTest,
    HangUp,
    Link,
    Report,
    Sent,
    Settings,
    Unblock,
)

Action = Request | Deliver | Report | Cancel | Unblock | HangUp | DeviceState
PIECES_AT_ONCE = 256
MOST_UNREAD = 64 * 2**20
MOST_GREETING = 64
CUT = (
    "a write was cut short, so the device may hold half a request. "
    "Clear it and call device.assume_in_sync(), or use resync=Reconnect()"
)


class Core:
    """The state of one device, over all its connections."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.actions: deque[Action] = deque()
        self.deadline = inf  # Call `on_timer` then. It may be for nothing.
        self.is_watched = False  # Whether anybody wants a Report of frames that are not discarded.
        self.ledger = Ledger(settings)
        self.state = DeviceState.CONNECTING
        self._resync = settings.resync
        self.has_marker = settings.resync._probe is not None

        self.link = Link.DOWN
        self.outage = "it has not connected yet"
        self.session = 0  # Counts connections and resets.
        self.interruptions = 0  # Counts resets, and requests cancelled for urgent ones.
        self.has_answered = False  # On this connection.
        self.needs_on_connect = self.needs_probe = False
        self.excused_at = -inf  # When a wait for a finite `lost_after` last ended.
        self._needs_greeting = False  # `on_connect` has listened for one on this connection.
        self._longest_excuse = 0.0
        self._opens_at = inf
        self._silent_timeouts: SilentTimeouts | None = None  # If reopening could help.
        self._leaving = _TO_RESYNC
        self._has_let_go = False  # Under `Tagged()`, of a reply that may still come.

        self.outbox: deque[Request] = deque()
        self.writing: list[Request] = []
        self.sent_so_far: Callable[[], Sent] = lambda: Sent.PART  # Of those, if the driver knows.
        self.last_write: Request | None = None  # On this connection.
        self.last_question: Request | None = None  # Since the last reset, and expecting a reply.
        self.recent_writes: deque[bytes] = deque(maxlen=16)  # Their starts, to mask in an echo.
        self.is_confirmed = True  # Whether a reply has shown that the last write arrived.
        self._held_since: float | None = None
        self._echoes = Echoes()

        self.cutter = cutter_for(settings.framing)
        self.backlog: Iterator[Piece] | None = None
        self.prompt: bytes | None = None
        self.last_discard: tuple[int, Report] | None = None  # With its position.
        self._unfinished = Unfinished(self.cutter, settings.gap)
        self._event_at = self._answered_at = -inf
        self._greeting: deque[tuple[int, bytes]] = deque()

    @property
    def is_out_of_step(self) -> bool:
        """Whether a debt holds up all requests, which with tags none does."""
        return self.ledger.debts > 0 and self.settings.tag_of is None

    @property
    def heard_at(self) -> float:
        return self._unfinished.heard_at

    # The link

    def connected(self, now: float, *, may_be_dead: bool = False) -> None:
        self._move(Link.LISTENING)
        self.has_answered, self.last_write, self.is_confirmed = False, None, True
        self.last_discard = self.last_question = None
        self._needs_greeting = False
        self._silent_timeouts = SilentTimeouts() if may_be_dead else None
        self.needs_on_connect = self.settings.has_on_connect
        self.needs_probe = self.has_marker
        self._opens_at = now + self.settings.gap
        self._wake_by(self._opens_at)
        self.ledger.listen_for_tails(now)
        self._conclude(now)

    def lost(self, now: float, why: Exception, sent: Sent = Sent.ALL_OR_NOTHING) -> None:
        """The connection has ended. `why` is a `Broken` or a `FramingError`."""
        if isinstance(why, Broken):
            self._read_past_false_start(now)
        if self.link in (Link.DOWN, Link.CLOSED):
            return
        was_felt = bool(self.ledger.awaited or self.outbox or self.writing)
        if self.writing:
            self.write_failed(now, why, sent)
        if self.link in (Link.LISTENING, OPEN, LEAVING, Link.CUT):
            self._hang_up(now, HangUp(str(why), why.__cause__, False, was_felt), why)
        self._conclude(now)

    def drop(self, now: float, why: str, *, at_once: bool = False) -> None:
        """End the connection on purpose, once that cuts no write."""
        self._read_past_false_start(now)
        if self.link in (Link.LISTENING, OPEN):
            self._move(LEAVING)
            self._leaving = HangUp(why, None, at_once, was_felt=False)
        self._conclude(now)

    def on_connect_ran(self, session: int, now: float) -> None:
        if session == self.session:
            self.needs_on_connect = False
            self._drop_greeting()
        self._conclude(now)

    def on_connect_failed(self, session: int, now: float) -> None:
        if session == self.session and self._needs_greeting:
            self.drop(now, "on_connect failed, and only a new connection brings a new greeting")

    def assume_in_sync(self, now: float) -> None:
        if self.link is Link.CUT:
            self._hang_up(now, _TO_RESYNC, Broken(CUT))
            self._move(Link.DOWN)
        self.ledger.forgive(now)
        self._echoes.forget_ended()
        self.needs_probe = False
        if not self.ledger.awaited:
            self._forget_unfinished(now)
        self._conclude(now)

    def close(self, now: float) -> None:
        self._move(Link.CLOSED)
        self._fail_all(now, Broken("the device was closed"))
        self._conclude(now)

    def _move(self, link: Link) -> None:
        assert link in LINK_MOVES[self.link], f"{self.link} cannot become {link}"
        self.link = link

    def _hang_up(self, now: float, hang_up: HangUp, why: Exception) -> None:
        held, self._echoes.held = self._echoes.held, b""
        is_torn = bool(held) or self.cutter.start < self.cutter.end or isinstance(why, FramingError)
        if self.link is not Link.CUT:
            self._move(Link.DOWN)
            self.outage = hang_up.why
        self._fail_all(now, why)
        for debt in self.ledger.requests():  # More of a reply that had begun may come on the next.
            if self._unfinished.may_answer(debt, self.ledger.due(debt)):
                debt.clock_from = max(debt.clock_from, self._unfinished.heard_at)
        self.backlog = None
        self._drop_greeting()
        self._drop_unfinished()
        self.actions.append(hang_up)
        if self._resync._keeps_debts and self.settings.tag_of is None:
            self.ledger.note_hang_up(now, is_torn=is_torn)

    def _fail_all(self, now: float, why: Exception) -> None:
        self.session += 1
        for request in (*self.outbox, *self.ledger.awaited, *self._echoes.expected):
            if request.stage in (QUEUED, AWAITED):
                self._fail(request, why)
                self._let_go(request, now)

    def _note_reset(self, now: float) -> None:
        # Else it is the banner of the start that `on_connect` is due for anyway.
        if self.last_write is not None or not self.needs_on_connect:
            self.interruptions += 1
            self._drop_greeting()
            self.needs_on_connect = self.settings.has_on_connect
            self._fail_all(now, Broken("the device was reset"))
        self.ledger.note_reset(now)
        self.needs_probe |= self.has_marker and self.ledger.debts > 0  # Surer than forgetting.
        self.last_question = None  # A probe may have been lost in it, so the next need not wait.

    # Requests

    def submit(self, request: Request, now: float) -> None:
        """Accept a write. The link must be open, and the request urgent or its way clear."""
        request.made_at = now
        if request.expects_reply:
            self.ledger.enter(request)
        self.outbox.append(request)

    def listen(self, request: Request, now: float) -> None:
        """Expect frames that no write has asked for. In `on_connect`, those include a greeting."""
        is_greeted = self.needs_on_connect and (self.last_write is None or bool(self._greeting))
        self._needs_greeting |= request.is_from_on_connect
        request.made_at = request.written_at = now
        self.ledger.enter(request)
        self._begin(request)
        request.mark = 0 if is_greeted else self.cutter.end
        greeting, self._greeting = self._greeting, deque()
        for start, frame in greeting:
            self._offer(start, frame, now, is_event=False)
        self._look_for_prompt(now)
        self._conclude(now)

    def is_clear_for(self, request: Request) -> bool:
        """Whether nothing is owed that an ordinary request would have to wait for."""
        lane = self.ledger.lanes.get(request.tag)
        if lane is None or not (self._resync._keeps_debts or self._resync._hangs_up):
            return True
        if self.settings.tag_of is not None:  # One at a time for each tag.
            return lane[-1] is request.follows and lane[0].is_with(request) and lane[0].count > 0
        return lane[0].is_with(request) and lane[-1].is_with(request) and not self.ledger.debts

    def make_way(self, urgent: Request, now: float, is_doomed: Callable[[Request], bool]) -> None:
        """Under `Reconnect()`, an urgent write goes on a new connection if anything is owed.

        A send leaves a live request alone, but not one whose end would take the connection along.
        """
        if self._resync._hangs_up:
            rivals = self._rivals(urgent)
            self._cut_off([r for r in rivals if urgent.expects_reply or is_doomed(r)], urgent, now)
            self._conclude(now)

    def cancel_rivals(self, urgent: Request) -> None:
        """Not before it is written or given up, since their errors may cancel its own caller."""
        rivals, urgent.rivals = urgent.rivals, ()
        for rival in rivals:
            self.interruptions += 1
            self.actions.append(Cancel(rival))
            self._fail(rival, Broken("an urgent request was written while this one waited"))

    def probe(self, now: float) -> Request:
        """Replace all debts by the `Marker`'s, which only its own reply can settle."""
        assert self._resync._probe is not None
        payload, is_marker = self._resync._probe()
        probe = Request(self.settings.framing.encode(payload), None, is_marker, always)
        probe.is_probe = True
        for earlier in self.ledger.requests():
            if earlier.is_probe:
                self._forget_unfinished(now)  # Half a lost reply may be what spoilt it.
                self._count_timeout(earlier, now)
        if self.link is OPEN:  # That timeout may have been one too many.
            self.submit(probe, now)
        self._conclude(now)
        return probe

    def put_off_probe(self, now: float) -> None:
        """Let `on_connect` go first. Other requests wait for a probe, as on a new connection."""
        self.ledger.forgive(now)
        self.needs_probe = True
        self._conclude(now)

    def abandon(self, request: Request, now: float, deadline: float) -> None:
        """Its caller has gone. `deadline` is when its command was to time out."""
        self.ledger.note_deadline(request, deadline)
        self.cancel_rivals(request)
        if request.stage is AWAITED and now >= deadline and request.expects_reply:
            self._count_timeout(request, now)
            self._realign(request, now)
        self._let_go(request, now)
        self.discard_unread(request, Fate.LATE)
        self._conclude(now)

    def release(self, request: Request, now: float) -> None:
        """Its caller says that nothing more is owed for it."""
        if request.stage is QUEUED:
            self._let_go(request, now)
        elif request.stage is AWAITED or (request.stage is OWED and self._is_last_debt(request)):
            self.ledger.strike_out(request, now)
        self.discard_unread(request, Fate.UNREAD)
        self._conclude(now)

    def owe_unknown(self, tag: Hashable, now: float) -> None:
        if self._resync._keeps_debts:
            self.ledger.owe_unknown(tag, now)
        elif self._resync._hangs_up:
            self._leave_to_resync()
        self._conclude(now)

    def discard_unread(self, request: Request, fate: Fate) -> None:
        while request.frames:
            self.actions.append(Report(request.frames.popleft(), fate, request))

    def _is_last_debt(self, request: Request) -> bool:
        return not self.ledger.lanes[request.tag][-1].is_behind

    def _fail(self, request: Request, error: Exception) -> None:
        if request.error is None:
            request.error = error
            self.actions.append(request)

    def _let_go(self, request: Request, now: float) -> None:
        """Withdraw it or, if it has been written, do as the strategy says."""
        if request.stage is QUEUED:
            self.outbox.remove(request)
            if not self.outbox:
                self._held_since = None
            self.ledger.withdraw(request, now)
            self.actions.append(request)
        elif request.stage is AWAITED:
            is_owed = request.expects_reply or request.awaits_echo
            if is_owed and self._resync._keeps_debts:
                self.ledger.owe(request, now)
                return
            self._echoes.forget(request)
            self.ledger.strike_out(request, now)
            if is_owed and self._resync._hangs_up:
                self._leave_to_resync()
            elif is_owed:
                self._has_let_go = True

    def _leave_to_resync(self) -> None:
        if self.link is OPEN:
            self._move(LEAVING)
            self._leaving = _TO_RESYNC

    def _rivals(self, urgent: Request) -> list[Request]:
        """Those before it whose callers wait for replies that could be confused with its own."""
        before = takewhile(lambda other: other is not urgent, self.ledger.lanes.get(urgent.tag, ()))
        return [other for other in before if other.stage is not OWED and not other.is_with(urgent)]

    def _cut_off(self, rivals: list[Request], urgent: Request, now: float) -> None:
        urgent.rivals += tuple(rivals)
        for rival in rivals:
            rival.is_cut_off = rival.is_doubtful = True  # What it has so far is no whole reply.
            self._let_go(rival, now)

    def _count_timeout(self, request: Request, now: float) -> None:
        timeouts = self._silent_timeouts
        if timeouts is not None and timeouts.add(request.made_at, self._unfinished.heard_at, now):
            self.drop(now, f"the device was silent through {SILENT_TIMEOUTS} timeouts")

    # Writing

    def next_write(self, now: float, *, has_read_all: bool = True) -> bytes | None:
        """The bytes to write now, if any. Then call `wrote` or `write_failed`."""
        if self.writing or not self.outbox:
            return None
        if (free_at := self._held_until(now)) > now:
            self._wake_by(free_at)
            return None
        self._held_since, batch = None, self.writing
        if self._greeting and self.outbox[0].is_from_on_connect:
            self._drop_greeting()
        while self.outbox and (not batch or self.cutter.joins_writes):
            batch.append(request := self.outbox.popleft())
            if request.is_probe:
                self.ledger.forgive(now)
            elif request.is_urgent and request.expects_reply:
                self._admit_urgent(request, now, has_read_all)
            if request.rivals:
                self.cancel_rivals(request)
            if self.settings.echo and request.data:
                self._echoes.expect(request)
            elif request.expects_reply:
                self._place_mark(request, now)
            self._begin(request)
            self.recent_writes.append((request.data or b"")[:1024])
            if request.is_probe:
                self.ledger.owe(request, now)
        self.last_write, self.is_confirmed = batch[-1], False
        return batch[0].data if len(batch) == 1 else b"".join([r.data or b"" for r in batch])

    def wrote(self, now: float, drained_at: float) -> None:
        """The write has ended. Its last byte leaves at `drained_at`."""
        batch, self.writing = self.writing, []
        for request in batch:
            request.written_at = drained_at
            if request.stage is OWED:
                self.ledger.note_written(request, drained_at)
            elif request.stage is AWAITED and not (request.expects_reply or request.awaits_echo):
                self.ledger.strike_out(request, now)
            if request.exchange is not None or not request.expects_reply:
                self.actions.append(request)
        self._conclude(now)

    def write_failed(self, now: float, why: Exception, sent: Sent) -> None:
        """A write of which no byte went out owes nothing. One of which a part did is cut."""
        batch, self.writing = self.writing, []
        for request in batch:
            self._fail(request, Broken(CUT) if sent is Sent.PART else why)
            if sent is not Sent.NOTHING or request.is_probe:  # It stands for the debts it replaced.
                self.ledger.note_written(request, now)
            elif request.stage is not OVER:
                self._echoes.forget(request)
                self.ledger.withdraw(request, now)
        if sent is Sent.PART and self._resync._hangs_up:
            self._hang_up(now, HangUp(CUT, None, True, True), Broken(CUT))
        elif sent is Sent.PART:
            self._move(Link.CUT)
            self.outage = CUT
            self._fail_all(now, Broken(CUT))
        self._conclude(now)

    def _held_until(self, now: float) -> float:
        """The next write waits for a head to end, or to keep its distance from the last."""
        cutter, last = self.cutter, self.last_write
        if cutter.spacing and last and now < (free_at := (last.written_at or 0) + cutter.spacing):
            return free_at
        if cutter.start == cutter.end or not self._has_head(self.outbox[0]):
            return now
        gap, heard_at = max(self.settings.gap, cutter.spacing), self._unfinished.heard_at
        since = self._held_since = now if self._held_since is None else self._held_since
        # A device that never stops sending events must not starve us.
        is_pressed = self._event_at >= since or any(request.is_urgent for request in self.outbox)
        return (min(since, heard_at) if is_pressed else heard_at) + gap

    def _has_head(self, request: Request) -> bool:
        """Whether the unfinished frame is something that no request accounts for."""
        self.cutter.recount()
        if self.cutter.start == self.cutter.end or self.backlog or not request.expects_reply:
            return False
        if self.is_out_of_step and not (request.is_probe or self.ledger.lanes[None][0] is request):
            return False
        earlier, end = request.follows, self.cutter.end
        return all(r.mark >= end or (r is earlier and r.was_read) for r in self.ledger.awaited)

    def _admit_urgent(self, request: Request, now: float, has_read_all: bool) -> None:
        """Cut off whom it could be confused with, and note whether it can be confirmed."""
        lane = self.ledger.lanes[request.tag]
        if self._resync._keeps_debts:
            self._cut_off(self._rivals(request), request, now)
            request.is_behind = any(r.is_behind or not r.is_with(request) for r in lane)
        is_plain = request.is_last is always and request.exchange is None
        is_unprobed = self.needs_probe and not request.is_from_on_connect
        request.is_doubtful = (
            (request.is_behind and not is_plain) or is_unprobed or not has_read_all
        )

    def _place_mark(self, request: Request, now: float) -> None:
        cutter = self.cutter
        request.mark = cutter.end
        if cutter.start == cutter.end or not self._has_head(request):
            return
        settings, unfinished = self.settings, self._unfinished
        unfinished.add_seam()
        if not (unfinished.is_silent(now) or settings.echo):
            return
        if settings.is_event or settings.is_reset or self.ledger.debts:
            unfinished.head_end = cutter.end
        else:
            self._drop_unfinished()

    def _begin(self, request: Request) -> None:
        request.move(AWAITED)
        if request.expects_reply:
            self.ledger.awaited[request] = None
            self.last_question = request
        if request.exchange is not None:
            self.prompt = request.prompt
            self._end_open_reply(request)

    def _end_open_reply(self, request: Request) -> None:
        earlier, request.follows = request.follows, None
        if earlier is None or earlier.stage is not AWAITED or earlier.is_doubtful:
            return
        if not earlier.count:
            earlier.takes_one = True
            return
        if not earlier.was_read and not request.awaits_echo:
            request.mark = earlier.mark  # Its frames are still wanted, a half-received one too.
        self.ledger.strike_out(earlier, request.made_at)
        self.actions.append(earlier)

    # Reading

    def received(self, data: bytes, now: float) -> None:
        """Bytes came. Call `work_off` for as long as that leaves a `backlog`."""
        cutter, unfinished, ledger = self.cutter, self._unfinished, self.ledger
        if cutter.start == cutter.end:
            unfinished.began_at = now
        else:
            unfinished.note_more(now, is_reply_due=bool(ledger.awaited or ledger.debts))
        unfinished.heard_at = now
        may_echo = self._echoes.expected or self._echoes.held
        self.backlog = self._without_echoes(data, now) if may_echo else cutter.cut(data)
        self.work_off(now)

    def work_off(self, now: float) -> None:
        """Deal with a few frames, so that a flood cannot keep other tasks from running."""
        assert self.backlog is not None
        done = 0
        try:
            for start, data, is_frame in islice(self.backlog, PIECES_AT_ONCE):
                done += 1
                (self._sort if is_frame else self._skip)(start, data, now)
        except Exception as error:
            self.lost(now, _as_framing_error(error), self.sent_so_far())
            return
        if done:
            self._unfinished.began_at = now
        if done < PIECES_AT_ONCE:
            self.backlog = None
            if self.cutter.start < self.cutter.end:
                self._look_for_prompt(now)
                self._wake_by(self._unfinished.stalls_at)
        self._conclude(now)

    def _without_echoes(self, data: bytes, now: float) -> Iterator[Piece]:
        for item in self._echoes.split(data):
            if isinstance(item, bytes):
                yield from self.cutter.cut(item)
            else:
                backlog, self.backlog = self.backlog, None  # All before the echo is dealt with.
                self._note_echo(*item, now)
                self.backlog = backlog

    def _note_echo(self, request: Request, has_come: bool, now: float) -> None:
        if has_come and self.is_watched:
            self.actions.append(Report(request.data or b"", Fate.ECHO, request))
        if request.stage is OVER:
            return
        if request.expects_reply:
            self._place_mark(request, now)
            request.is_doubtful |= not has_come
        else:
            self.ledger.strike_out(request, now)
        self.actions.append(request)

    def _sort(self, start: int, frame: bytes, now: float) -> None:
        if self.prompt and (rest := self._after_prompt(start, frame, now)) is not None:
            start, frame = start + len(frame) - len(rest), rest
        try:
            may_be_unasked = self.settings.is_event or self.settings.is_reset
            if not (may_be_unasked and self._take_unasked(start, frame, now)):
                self._offer_as_reply(start, frame, now)
        except Exception as error:  # The frame counts for nothing, so what was owed still is.
            victim = next((r for r in self.ledger.awaited if r.error is None), None)
            if victim is not None:
                self._fail(victim, error)
            self._discard(start, frame, Fate.UNTESTED, error if victim is None else None)

    def _take_unasked(self, start: int, frame: bytes, now: float) -> bool:
        """Deliver it if it is a banner or an event, whole or from one of its seams."""
        skips = [0, *self._unfinished.seams_in(start, frame)]
        # A reboot can cut an event short, and the two together still look like that event.
        if (skip := _find_start(self.settings.is_reset, frame, skips)) is not None:
            self._note_reset(now)
        elif (skip := _find_start(self.settings.is_event, frame, skips)) is None:
            return False
        self._event_at, event = now, frame[skip:]
        if skip:
            self._discard(start, frame[:skip], Fate.UNFINISHED)
        if not self._offer(start + skip, event, now, is_event=True):
            self.actions.append(Deliver(event))
            if self.is_watched:
                self.actions.append(Report(event, Fate.EVENT))
        return True

    def _offer_as_reply(self, start: int, frame: bytes, now: float) -> None:
        if self._offer(start, frame, now, is_event=False):
            return
        if self.cutter.finds_ends and 0 < (head := self._unfinished.head_end - start) < len(frame):
            self._discard(start, frame[:head], Fate.UNFINISHED)
            self._offer_as_reply(start + head, frame[head:], now)
        elif self.needs_on_connect and not self.last_write and len(self._greeting) < MOST_GREETING:
            self._greeting.append((start, frame))
        else:
            self._discard(start, frame, self._why_unwanted(start, frame))
            for seam in self._unfinished.seams_in(start, frame):  # Noise, and then a reply?
                self._fail_incomplete(r for r in self.ledger.awaited if r.mark == start + seam)

    def _offer(self, start: int, frame: bytes, now: float, is_event: bool) -> bool:
        if (request := self.ledger.route(frame, start, self._tag_of(frame), is_event)) is None:
            return False
        if request.is_last is not None:
            is_over = bool(request.is_last(frame))
        else:
            is_over = request.takes_one and request.stage is AWAITED
        self._give(request, frame, now)
        if is_over:
            if request.is_probe and not self.needs_on_connect:
                self.needs_probe = False
            self.ledger.strike_out(request, now)
        elif request.is_last is not None:
            request.clock_from = now  # It is still arriving.
        if is_over or request.exchange is not None:
            self.actions.append(request)
        return True

    def _tag_of(self, frame: bytes) -> Hashable:
        if self.settings.tag_of is None:
            return None
        try:
            hash(tag := self.settings.tag_of(frame))
        except Exception:  # Noise must not fail the request of some other tag.
            return _UNREADABLE_TAG
        return tag

    def _give(self, request: Request, frame: bytes, now: float) -> None:
        request.count += 1
        self._answered_at = now
        self.has_answered |= self.last_write is not None
        self.is_confirmed |= request is self.last_write and not request.is_behind
        if self.ledger.losses:
            self.ledger.losses.pop(request.tag, None)
        if request.stage is OWED:
            self.actions.append(
                Report(frame, Fate.REPLY if request.is_probe else Fate.LATE, request)
            )
            return
        if request.is_doubtful:
            self.actions.append(Report(frame, Fate.UNCONFIRMED, request))
            return
        request.put(frame)
        if self.is_watched:
            self.actions.append(Report(frame, Fate.REPLY, request))
        if request.unread > MOST_UNREAD and request.unread > self.cutter.max_frame:
            request.frames.clear()
            request.is_doubtful = True
            self._fail(request, FramingError(_ENDLESS))

    def _why_unwanted(self, start: int, frame: bytes) -> Fate:
        if self._has_let_go:
            return Fate.UNCLAIMED
        if (lane := self.ledger.lanes.get(self._tag_of(frame))) is None:
            if self.ledger.lanes:
                return Fate.WRONG_TAG
            return Fate.STRAY if self.last_write else Fate.STALE
        return Fate.STALE if start < lane[0].mark else Fate.REJECTED

    def _skip(self, start: int, garbage: bytes, now: float) -> None:
        self._discard(start, garbage, Fate.GARBAGE)
        self._fail_incomplete(r for r in self.ledger.awaited if r.mark < start + len(garbage))

    def _fail_incomplete(self, requests: Iterable[Request]) -> None:
        """A reply of many frames may have lost one, and the rest would look whole."""
        for request in requests:
            if request.is_last is not always or request.exchange is not None:
                self._fail(request, FramingError(_INCOMPLETE))

    def _discard(self, start: int, data: bytes, fate: Fate, error: Exception | None = None) -> None:
        report = Report(data, fate, next(iter(self.ledger.awaited), None), error)
        self.last_discard = start + len(data), report
        self.actions.append(report)

    def _drop_greeting(self) -> None:
        while self._greeting:
            self._discard(*self._greeting.popleft(), Fate.STALE)

    # Prompts, which are frames with no end

    def _look_for_prompt(self, now: float) -> None:
        if self.prompt and self.backlog is None:
            start = max(self.cutter.start, self._unfinished.head_end)
            if self._after_prompt(start, self.cutter.peek(start, len(self.prompt)), now) == b"":
                self.cutter.drop_to(start + len(self.prompt))

    def _after_prompt(self, start: int, data: bytes, now: float) -> bytes | None:
        """If `data` starts with the prompt and an exchange wants that, the rest."""
        assert self.prompt
        if not data.startswith(self.prompt):
            return None
        for request in self.ledger.awaited:
            if request.prompt and start >= request.mark:
                request.has_prompted = True
                self._give(request, self.prompt, now)
                self.actions.append(request)
                return data.removeprefix(self.prompt)
        return None

    # Unfinished frames

    def _read_past_false_start(self, now: float) -> None:
        """The connection ends, so there is no time for the silence that would do this."""
        if self.cutter.minds_gap and self.backlog is None and self.link is not Link.CLOSED:
            self.backlog = self.cutter.after_silence()
            while self.backlog is not None:
                self.work_off(now)

    def _drop_unfinished(self) -> None:
        cutter = self.cutter
        if cutter.start < cutter.end and self.backlog is None:
            self._discard(cutter.start, cutter.peek(cutter.start, 4096), Fate.UNFINISHED)
            cutter.drop_to(cutter.end)

    def _forget_unfinished(self, now: float) -> None:
        """Half a lost reply must not spoil the next, if the next write cannot see to that."""
        if self._unfinished.shifts_later_frames and self._unfinished.is_silent(now):
            self._drop_unfinished()

    def _realign(self, timed_out: Request, now: float) -> None:
        """One wrong length shifts every later frame, and with tags nothing else would mend it."""
        cutter, discard = self.cutter, self.last_discard
        if not self._unfinished.shifts_later_frames or self._resync._hangs_up:
            return
        if not self._resync._keeps_debts:
            self._forget_unfinished(now)
        elif self.settings.tag_of is None:
            return
        mark = timed_out.mark  # If nothing has come since, an earlier frame may merely be stalled.
        is_not_its_own = cutter.start < mark < cutter.end or (discard and discard[0] > mark)
        if is_not_its_own and max(self._answered_at, self._event_at) <= timed_out.made_at:
            self._drop_unfinished()

    # Time

    def on_timer(self, now: float) -> None:
        """All that had arrived by `now` must have been given to `received` first."""
        self.deadline = inf
        if self.link is Link.LISTENING and now >= self._opens_at:
            self._move(OPEN)
        elif self.link is Link.LISTENING:
            self._wake_by(self._opens_at)
        if self.backlog is None and now >= self._unfinished.stalls_at:
            self._unfinished.stalled_end = self.cutter.end
            self.backlog = self.cutter.after_silence()
            self.work_off(now)
        elif self.backlog is None:
            self._wake_by(self._unfinished.stalls_at)
        for debt in self.ledger.ringing(now):
            self._give_up(debt, now)
        self._conclude(now)

    def excused_until(self, since: float) -> float:
        """When a wait that began `since` starts to count, as one for `lost_after` does not.

        That has a bound, or a reply that never ends or a boot loop would excuse all time.
        """
        ledger, until = self.ledger, self.excused_at
        lane = ledger.lanes.get(None)
        if lane and lane[0].stage is OWED and (until := ledger.due(lane[0])) != inf:
            self._longest_excuse = ledger.longest_wait(lane[0])
            if self._unfinished.may_answer(lane[0], until):
                until = max(until, self._unfinished.began_at + ledger.lost_after)
        elif until == inf:
            until = self.excused_at
        return min(max(since, until), since + self._longest_excuse)

    def _give_up(self, debt: Request, now: float) -> None:
        if (due := self.ledger.due(debt)) == inf:
            if now < self.ledger.stuck_at(debt):
                self.ledger.set_timer(debt)
            else:
                self.ledger.freed.append(debt.tag)  # What waits for its tag now fails.
            return
        if is_arriving := self._unfinished.may_answer(debt, due):
            due = max(due, self._unfinished.heard_at + self.ledger.lost_after)
        if now < due:
            self.ledger.set_timer(debt, due)
            return
        self.excused_at = now
        self._echoes.forget(debt)
        self.ledger.lose(debt, now)
        if is_arriving or debt.forget_at is not None:
            self._forget_unfinished(now)

    def _wake_by(self, time: float) -> None:
        self.deadline = min(self.deadline, time)

    def _conclude(self, now: float) -> None:
        """The end of every input: draw what follows from the new state."""
        ledger = self.ledger
        if self.link is LEAVING and not (self.outbox or self.writing):
            self._hang_up(now, self._leaving, Broken(self._leaving.why))
        if ledger.debts:
            self._wake_by(ledger.next_timer)
        if ledger.freed:
            self.actions.extend(map(Unblock, ledger.freed))
            ledger.freed.clear()
        if (state := self._find_state()) is not self.state:
            self.state = state
            self.actions.append(state)

    def _find_state(self) -> DeviceState:
        if self.link is not OPEN:
            return _STATE_BY_LINK[self.link]
        if self.is_out_of_step:
            is_first_probe = self.needs_probe and self.ledger.lanes[None][0].is_probe
            return DeviceState.CONNECTING if is_first_probe else DeviceState.OUT_OF_STEP
        if self.needs_on_connect or self.needs_probe:
            return DeviceState.CONNECTING
        if self.writing and self.writing[0].is_abandoned:  # It may yet be cut.
            return DeviceState.OUT_OF_STEP
        return READY


def _find_start(test: FrameTest | None, frame: bytes, skips: list[int]) -> int | None:
    if test is not None:
        for skip in skips:
            if test(frame[skip:]):
                return skip
    return None


def _as_framing_error(error: Exception) -> FramingError:
    if isinstance(error, FramingError):
        return error.with_traceback(None)  # That would keep the bytes alive, in a cycle.
    wrapped = FramingError(f"the framing's decoder raised {error!r}")
    wrapped.__cause__ = error
    return wrapped


_UNREADABLE_TAG = object()
_TO_RESYNC = HangUp("the connection was dropped to resync", None, at_once=True, was_felt=False)
_STATE_BY_LINK = {
    Link.DOWN: DeviceState.CONNECTING,
    Link.LISTENING: DeviceState.CONNECTING,
    LEAVING: DeviceState.CONNECTING,
    Link.CUT: DeviceState.OUT_OF_STEP,
    Link.CLOSED: DeviceState.CLOSED,
}
_ENDLESS = (
    f"more than {MOST_UNREAD >> 20} MiB of this reply are unread, and it has not ended: check "
    "is_last, or receive its frames as they come in an exchange"
)
_INCOMPLETE = "bytes that made no good frame came during this reply, so it may have lost a frame"
