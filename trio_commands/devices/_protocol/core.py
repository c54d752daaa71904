"""The core joins the four parts that decide all that a device does.

    bytes ───> Reader ──> frame, event, banner, garbage, echo ──> Ledger ──> answered, late, failed
    request ─> Outbox ──> written, with its mark ───────────────> Ledger
    connected, lost, banner, "is anything owed?" ───────────────> Link ────> state, hang up

Each part is the only writer of its own state, and opens with an account of its rules. The core
hands what comes out of one part to the next. The driver may read the parts, but changes them only
through the core.

The driver tells the core what happened, and when: a connection began or ended, bytes came, a write
ended, a request was made or abandoned, the timer fired. The core answers by adding to `actions`, by
giving entries from `next_write`, and through `deadline`.

The parts share a few words. Each is explained in the module that is named beside it:

    entry      one request, and how far it has got                                  entries
    debt       an entry whose caller has gone, though its reply may still come      ledger
    mark       how far the incoming bytes had got when a request was written        ledger
    tag        the address of one unit, on a wire that several share                ledger
    banner     the frame that a device sends when it has been reset                 outages
    probe      a `Marker`'s request, whose reply cannot be mistaken for another     probing
    head       the start of a frame that had stalled when a request was written     reader
    cut write  a write of which only a part went out                                link
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable

from trio_commands.devices._protocol.entries import (
    AWAITED,
    QUEUED,
    Conversation,
    Entry,
    Mailbox,
    Request,
    always,
)
from trio_commands.devices._protocol.errors import Broken, FramingError, as_framing_error
from trio_commands.devices._protocol.ledger import Ledger
from trio_commands.devices._protocol.link import (
    AFTER_CUT,
    CLOSED,
    CUT,
    CUT_WRITE,
    DEAD_PEER,
    DOWN,
    LEAVING,
    OPEN,
    TO_RESYNC,
    Link,
)
from trio_commands.devices._protocol.outages import Outages
from trio_commands.devices._protocol.outbox import Outbox, SharedWire
from trio_commands.devices._protocol.probing import Prober
from trio_commands.devices._protocol.reader import Reader
from trio_commands.devices._protocol.resync import FORGET, HANG_UP
from trio_commands.devices._protocol.sorting import Sorter
from trio_commands.devices._protocol.vocabulary import (
    Action,
    DeviceState,
    Fate,
    HangUp,
    HoldBack,
    Sent,
    Settings,
)


class Core:
    """One device, over all its connections."""

    def __init__(self, settings: Settings, is_closing: Callable[[], bool] = lambda: False) -> None:
        self.settings = settings
        self.actions: deque[Action] = deque()
        self.state = DeviceState.CONNECTING
        self.reader = reader = Reader(settings)
        cutter = reader.cutter
        self.outbox = Outbox(settings, spacing=cutter.spacing)
        self.ledger = Ledger(settings, self.actions, cutter.max_frame)
        self.link = Link(settings, is_closing)
        self._outages = Outages(settings, self.ledger)
        self.inherit, self.bequests = self._outages.inherit, self._outages.bequests
        self._prober = Prober(settings)
        self._wire = SharedWire(settings) if settings.is_half_duplex else None
        self._sorter = Sorter(
            settings, self.actions, reader, self.outbox, self.ledger, self.link, self._note_banner
        )
        self._hangs_up_to_resync = settings.policy.missing is HANG_UP
        self._is_watched = False
        # A serial port. Opening one again does not clear the half request that a device holds.
        self._is_port = False
        self._sent_so_far: Callable[[], Sent] = lambda: Sent.PART

    @property
    def deadline(self) -> float:
        """When to call `on_timer`, which may then find that nothing is due."""
        timers = self.ledger.expiry.timers
        return min(self.link.deadline, self.reader.deadline, self.outbox.deadline, timers.earliest)

    def on_timer(self, now: float) -> None:
        """Do what is due. All bytes that had arrived by `now` must be given to `received` first."""
        self.link.on_timer(now)
        self.outbox.on_timer(now)
        if now >= self.reader.deadline:
            self._note_silence(now)
        if self.ledger.give_up_overdue(now, self.reader):
            self._sorter.drop_half_a_reply()
        self._update(now)

    def _update(self, now: float) -> None:
        """Work out what follows from the new state of the parts. Inputs end by calling this."""
        link, outbox = self.link, self.outbox
        if self._hangs_up_to_resync and self.ledger.has_forgotten and link.phase is OPEN:
            link.leave(TO_RESYNC)
        if link.phase is LEAVING and not (outbox.waiting or outbox.writing):
            self._hang_up(now, link.leaving, Broken(link.leaving.why))
        if self._wire and self._wire.update(now, outbox.last_write, self.ledger, self.reader):
            self.actions.append(HoldBack(self._wire.free_at))
        if (state := link.state(self.ledger, outbox.writing)) is not self.state:
            self.state = state
            self.actions.append(state)

    # Connections

    def connected(
        self,
        now: float,
        sent_so_far: Callable[[], Sent],
        *,
        may_be_dead: bool,
        is_port: bool = False,
    ) -> None:
        """A connection has opened.

        `sent_so_far` tells how much of a write in progress has gone out. `may_be_dead` is true for
        TCP, where the peer can vanish without the connection ending: see `dead_peers`.
        """
        self._sent_so_far, self._is_port = sent_so_far, is_port
        self.link.connect(now, may_be_dead=may_be_dead)
        self.outbox.note_connected()
        self._outages.note_connected(now)
        self._update(now)

    def connect_failed(self, why: str) -> None:
        self.link.note_failed_connect(why)

    def lost(self, now: float, why: Exception, sent: Sent = Sent.ALL_OR_NOTHING) -> None:
        """The connection has failed. `why` is a `Broken` or a `FramingError`.

        `sent` is how much has gone out of a write that is in progress.
        """
        if isinstance(why, Broken):
            self._read_past_false_start(now)
        if self.link.phase in (DOWN, CLOSED):
            return
        was_in_use = bool(self.ledger.awaited or self.outbox.waiting or self.outbox.writing)
        if self.outbox.writing:
            self.write_failed(now, why, sent)
        if self.link.phase is not DOWN:
            self._hang_up(now, HangUp(str(why), why.__cause__, failed_a_request=was_in_use), why)
        if isinstance(why, Broken):  # A server that hangs up has dropped our requests.
            self.forget_backlog(now)
        self._update(now)

    def drop(self, now: float, hang_up: HangUp) -> None:
        """End the connection on purpose, as soon as that cuts no write."""
        self._read_past_false_start(now)
        self.link.leave(hang_up)
        self._update(now)

    def close(self, now: float) -> None:
        self.link.close()
        self._fail_all(now, Broken("the device was closed"))
        self._update(now)

    def _hang_up(self, now: float, hang_up: HangUp, why: Exception) -> None:
        """Fail every request, note whether a frame was torn, and tell the driver to disconnect."""
        reader = self.reader
        is_in_mid_frame = bool(reader.echoes.held) or reader.cutter.start < reader.cutter.end
        self.link.hang_up(hang_up.why)
        self._fail_all(now, why)
        is_torn = is_in_mid_frame or isinstance(why, FramingError)
        self._outages.note_hang_up(now, reader, is_torn=is_torn)
        reader.hang_up()
        self._sorter.drop_greeting()
        self._sorter.drop_unfinished()
        self.actions.append(hang_up)

    def _fail_all(self, now: float, why: Exception, *, but: Collection[Entry] = ()) -> None:
        for entry in (*self.outbox.waiting, *self.ledger.awaited, *self.reader.echoes.expected):
            if entry.stage in (QUEUED, AWAITED) and entry not in but:
                self.ledger.fail(entry, why)
                self._let_go(entry, now)

    def _note_banner(self, now: float) -> None:
        """The device says that it has been reset: fail what is in flight, and set it up again."""
        # A banner before our first write is the normal start-up, so nothing fails.
        if self.outbox.last_write is not None or not self.link.needs_on_connect:
            self._sorter.drop_greeting()
            self.link.reset()
            # A `send_now` may be a stop, and can as well be written after the reset.
            unaffected = {entry for entry in self.outbox.waiting if entry.request.is_send_now}
            self._fail_all(now, Broken("the device was reset"), but=unaffected)
        self._outages.note_reset(now)
        self._prober.note_banner()
        if self.ledger.debts:  # With `Marker`, probe after a reset: old replies may still come.
            self.link.require_probe()

    # Setting up, and getting back in step

    @property
    def is_on_connect_due(self) -> bool:
        link = self.link
        return link.phase is OPEN and link.awaits_on_connect and not self.ledger.is_out_of_step

    @property
    def is_usable(self) -> bool:
        """Whether recovery has nothing left to do.

        Usually that means READY. But `on_connect` does not start once the device is closing, so it
        is then enough to be connected and in step.
        """
        link = self.link
        is_in_step = link.phase is OPEN and not (self.ledger.is_out_of_step or link.needs_probe)
        return self.state is DeviceState.READY or (link.is_closing() and is_in_step)

    def on_connect_ran(self, session: int, now: float) -> None:
        """`on_connect` began in `session`. If that session has ended, it is still due."""
        if session == self.link.session:
            self.link.note_on_connect_ran()
            self._sorter.drop_greeting()
        self._update(now)

    def on_connect_failed(self, session: int, now: float) -> None:
        """If `on_connect` listened for a greeting, its next try needs a new connection."""
        if session == self.link.session and self.link.was_greeting_wanted:
            why = "on_connect failed, and only a new connection brings a new greeting"
            self.drop(now, HangUp(why))

    @property
    def probe_due_at(self) -> float:
        return self._prober.due_at(self.link, self.ledger)

    def probe(self, now: float, reply: Mailbox) -> None:
        """Send a `Marker`'s probe, unless the `Prober` says that `on_connect` must go first.

        The probe replaces all debts by its own, which only the probe's reply can pay.
        """
        if self._prober.insists(self.link, self.ledger, self.reader.heard_at, now):
            self._send_probe(now, reply)
        else:  # `on_connect` goes first. All other requests still wait for a probe.
            self.ledger.forgive(now)
            self.link.require_probe()
        self._update(now)

    def _send_probe(self, now: float, reply: Mailbox) -> None:
        assert self.settings.policy.probe is not None
        payload, is_marker = self.settings.policy.probe()
        data = self.settings.framing.encode(payload)
        for earlier in self.ledger.entries():
            if earlier.request.is_probe:
                # Half a frame may have hidden the reply to that probe.
                self._sorter.drop_half_a_reply()
                self._count_timeout(earlier, now)
        if self.link.phase is OPEN:  # Counting that timeout may have ended the connection.
            self.submit(Entry(Request(data, None, is_marker, always, is_probe=True), reply), now)

    def assume_in_sync(self, now: float) -> None:
        """The user says that no reply is on its way, and that the device holds no half request."""
        if self.link.phase is CUT:
            self._reopen(now)
        self.link.assume_in_sync()
        self.ledger.assume_in_sync(now)
        self.reader.echoes.forget_ended()
        if not self.ledger.awaited:
            self._sorter.drop_half_a_reply()
        self._update(now)

    def forget_backlog(self, now: float) -> None:
        """Under `Tagged`, drop all debts. Under any other `resync`, do nothing.

        A reply with an id cannot pass for another. Such a debt exists only to spare a slow gateway
        more requests, so it may be dropped whenever waiting would do more harm.
        """
        if self.settings.policy.missing is FORGET:
            self.ledger.forgive(now)
            self._update(now)

    def make_way_for_on_close(self, now: float) -> None:
        """Remove what would keep `on_close` from being written.

        After a cut write, a new connection is the only chance that `on_close` has. That is no help
        on a serial port, where the device would still hold the half request.
        """
        self.forget_backlog(now)
        if self.link.phase is CUT and not self._is_port:
            self._reopen(now)
            self.ledger.forgive(now)
            self._update(now)

    def _reopen(self, now: float) -> None:
        self._hang_up(now, TO_RESYNC, Broken(CUT_WRITE))
        self.link.end_cut()

    def require_resync(self, now: float) -> None:
        """A reply made no sense. If a test of a frame says so, that frame is dealt with first."""
        if not self._sorter.put_off_doubt():
            self.ledger.doubt_all(now)
            self._update(now)

    def owe_unknown(self, tag: Hashable, now: float) -> None:
        self.ledger.owe_unknown(tag, now)
        self._update(now)

    def recover_timeout_starts_at(self, since: float) -> float:
        first = self.ledger.first_of(None)
        return self.ledger.expiry.recover_timeout_starts_at(since, first, self.reader)

    # Requests

    def submit(self, entry: Entry, now: float) -> None:
        """Queue a write. The link must be open, and an ordinary request must have no debt ahead."""
        self.ledger.enter(entry, now)
        self.outbox.add(entry)

    def listen(self, entry: Entry, now: float) -> None:
        """Expect frames that no write has asked for. In `on_connect`, those include a greeting."""
        link, is_fresh = self.link, self.outbox.last_write is None
        is_greeted = link.needs_on_connect and (is_fresh or bool(link.greeting))
        self.ledger.enter(entry, now)
        self.ledger.begin(entry, 0 if is_greeted else self.reader.cutter.end, now)
        self.ledger.note_written(entry, now, now)
        self._sorter.greet(entry, now)
        self._update(now)

    def make_way(
        self, urgent: Request, now: float, is_being_cancelled: Callable[[Entry], bool]
    ) -> None:
        """Under `Reconnect()`, give an urgent write a new connection if a reply is outstanding.

        An urgent `send` expects no reply, so it leaves a waiting request alone. But a request that
        is being cancelled is about to drop the connection, and the send would be lost with it.
        """
        if self._hangs_up_to_resync:
            for rival in self.ledger.rivals_of(urgent):
                if urgent.expects_reply or is_being_cancelled(rival):
                    self.ledger.cut_off(rival)
                    self._let_go(rival, now)
            self._update(now)

    def cancel_rivals(self) -> None:
        self.ledger.cancel_rivals()

    def abandon(self, entry: Entry, now: float, deadline: float) -> None:
        """The entry's caller has gone. `deadline` is when the command was to time out."""
        self.ledger.note_deadline(entry, deadline)
        self._outages.note_abandoned(entry)
        if entry.request.is_urgent:
            self.ledger.cancel_rivals()
        if entry.stage is AWAITED and now >= deadline and entry.request.expects_reply:
            self._count_timeout(entry, now)
            self._realign(entry)
        self._let_go(entry, now)
        if self._wire is not None and not entry.request.is_listener:
            self._wire.note_abandoned(entry, now)
        self.ledger.discard_unread(entry, Fate.LATE)
        self._update(now)

    def release(self, entry: Entry, now: float) -> None:
        """The entry's caller says that nothing more is owed."""
        if entry.stage is QUEUED:
            self._let_go(entry, now)
        self.ledger.release(entry, now)
        self.discard_unread(entry)
        self._update(now)

    def _let_go(self, entry: Entry, now: float) -> None:
        if entry.stage is QUEUED:
            self.outbox.remove(entry)
        self.ledger.let_go(entry, now)

    def _count_timeout(self, entry: Entry, now: float) -> None:
        """Drop the connection if this timeout is the one that shows the peer to be dead."""
        if self.link.seems_dead_after(entry, self.reader.heard_at, now):
            self.drop(now, DEAD_PEER)

    def _realign(self, timed_out: Entry) -> None:
        r"""After a timeout with ids or tags, drop bytes that may have shifted the frames.

        Under `Sized` with no `check`, one byte of noise can be read as a length:

            device   \x50      \x02a          \x02b       `\x50` asks for 80 bytes, so it would
            us             A?         x   B?              swallow both replies and many more
                                      ^ timeout

        Other devices get past that when they resync. These go on without a resync, so only a
        timeout shows that something is wrong. The price is that a good frame is dropped too, if it
        trickles in through the whole of another request's timeout.
        """
        if self.settings.policy.missing is FORGET:
            self._sorter.drop_half_a_reply()
        elif self.settings.tag_of is None:
            return
        self._sorter.drop_if_misaligned(timed_out)

    # Exchanges

    def discard_unread(self, entry: Entry) -> None:
        self.ledger.discard_unread(entry, Fate.UNREAD)

    def leave_open_ended(self, entry: Entry) -> None:
        self.ledger.leave_open_ended(entry)

    def fail(self, entry: Entry, error: Exception) -> None:
        self.ledger.fail(entry, error)

    def end_exchange(self, conversation: Conversation) -> None:
        self.ledger.forget_prompt(conversation)

    # Writing

    def next_write(self, now: float, *, has_read_all: bool = True) -> Entry | None:
        """The entry to write now, if any. The driver must then call `wrote` or `write_failed`.

        `has_read_all` is False if a flood kept the driver from reading all that had arrived. Older
        bytes may then lie beyond the write's mark, so an urgent request trusts no reply.
        """
        outbox, reader = self.outbox, self.reader
        if now >= reader.deadline and has_read_all:
            self._note_silence(now)
        if outbox.writing or not outbox.waiting:
            return None
        is_talking = reader.cutter.start < reader.cutter.end
        talker = reader if is_talking and self._sorter.has_head(outbox.waiting[0]) else None
        not_before = now if self._wire is None else self._wire.next_frame_at
        if (entry := outbox.start_write(now, talker, not_before)) is not None:
            self._begin(entry, now, has_read_all)
        return entry

    def _begin(self, entry: Entry, now: float, has_read_all: bool) -> None:
        """A write begins: give it its mark. With `echo`, the mark is placed when the echo comes."""
        request = entry.request
        if request.is_from_on_connect:
            self._sorter.drop_greeting()
        if request.is_probe:
            self.ledger.forgive(now)
            # If an earlier probe's echo was lost, that probe would take this one's equal echo.
            self.reader.echoes.forget_ended()
        elif request.is_urgent:
            is_unprobed = self.link.needs_probe and not request.is_from_on_connect
            self.ledger.admit_urgent(entry, now, may_be_out_of_step=is_unprobed or not has_read_all)
        if self.settings.echo and request.data:
            self.reader.echoes.expect(entry)
            self.ledger.begin(entry, None, now)
        else:
            self.ledger.begin(entry, self._sorter.place_mark(entry), now)

    def wrote(self, now: float, drained_at: float) -> None:
        """The write has ended. Its last byte leaves at `drained_at`."""
        self.ledger.note_written(self.outbox.end_write(), now, drained_at)
        self._update(now)

    def write_failed(self, now: float, why: Exception, sent: Sent) -> None:
        """If no byte went out, nothing is owed. If only a part did, the write is cut."""
        entry = self.outbox.end_write()
        self.ledger.note_write_failed(entry, now, may_have_arrived=sent is not Sent.NOTHING)
        self.ledger.fail(entry, self._note_cut(now) if sent is Sent.PART else why)
        self._update(now)

    def _note_cut(self, now: float) -> Broken:
        r"""Only part of a write went out. Returns the error for its request.

        The device holds half a request, and would join the next write to it:

            we wrote         VOLT 1      (of `VOLT 12.5\n`)      and then   OUTP OFF\n
            it would read    VOLT 1OUTP OFF\n

        A new connection clears that, unless it leads to the same gateway. `Reconnect()` is the
        user's word that it does not, and under `Marker` a probe can tell. So those two connect
        again, though `Marker` does not on a serial port. Any other device writes nothing more until
        `assume_in_sync`, except as `make_way_for_on_close` says.
        """
        if not self._hangs_up_to_resync:
            self.link.note_half_request()
        has_marker = self.settings.policy.probe is not None
        if self._hangs_up_to_resync or (has_marker and not self._is_port):
            self._hang_up(now, AFTER_CUT, why := Broken(AFTER_CUT.why))
            self.ledger.owe_unknown(None, now)
        else:
            self.link.cut()
            self._fail_all(now, why := Broken(CUT_WRITE))
        return why

    # Reading

    def received(self, data: bytes, now: float, *, is_watched: bool = False) -> None:
        """Bytes came. Call `work_off` for as long as the reader has a `backlog`.

        `is_watched` asks for a `Report` of all frames, and not only of those that are discarded.
        """
        self.reader.feed(data, now)
        self._is_watched = is_watched
        self.work_off(now)

    def work_off(self, now: float) -> None:
        """Sort some of the reader's backlog. An error of the framing ends the connection."""
        try:
            self._sorter.sort_some(now, is_watched=self._is_watched)
        except Exception as error:
            self.lost(now, as_framing_error(error), self._sent_so_far())
        else:
            self._update(now)

    def _note_silence(self, now: float) -> None:
        self.reader.note_silence()
        self.work_off(now)

    def _read_past_false_start(self, now: float) -> None:
        r"""Before the connection ends, look for a good frame behind noise that seems to start one.

            device   \x50 \x02.  and hangs up       `\x50` is noise, and `\x02.` is the reply

        Under `Sized` with `check`, that search usually waits for a silence of `gap`.
        """
        reader = self.reader
        if reader.cutter.minds_gap and reader.backlog is None and self.link.phase is not CLOSED:
            reader.look_past_false_start()
            while reader.backlog is not None:
                self.work_off(now)
