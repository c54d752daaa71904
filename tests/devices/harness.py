"""A device's core with no Trio, in terms of what it does. Only this file knows its insides.

`Harness` stands where the driver would. Time passes only when a test sets `now`, and nothing is
written until a test calls `start_write`.
"""

from math import inf
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import trio

from trio_commands.devices import AwaitReply, DeviceState, Exchange
from trio_commands.devices._io.requests import Requester
from trio_commands.devices._protocol import entries
from trio_commands.devices._protocol.core import Core
from trio_commands.devices._protocol.entries import Entry, Mailbox, Request, always
from trio_commands.devices._protocol.errors import Broken
from trio_commands.devices._protocol.link import OPEN
from trio_commands.devices._protocol.resync import policy_of
from trio_commands.devices._protocol.vocabulary import (
    Cancel,
    Deliver,
    Fate,
    HangUp,
    Report,
    Sent,
    Settings,
)

SENT = {"nothing": Sent.NOTHING, "part": Sent.PART, "all or nothing": Sent.ALL_OR_NOTHING}


class Due(NamedTuple):
    """A reply that has yet to come."""

    tag: object
    request: bytes | None  # None if no write asked for it, as with the tail of a torn frame.
    is_owed: bool  # Its caller has gone.


class Kept(NamedTuple):
    """How many things are remembered, of each kind that could pile up."""

    timers: int
    echoes: int
    tags: int


class Call:
    """A request or a send, as its caller sees it."""

    def __init__(self, harness, entry):
        self._harness, self._entry = harness, entry
        self.made_at = harness.now

    @property
    def frames(self):
        return list(self._entry.reply.frames)

    @property
    def error(self):
        error = self._entry.reply.error
        return trio.BrokenResourceError(str(error)) if isinstance(error, Broken) else error

    @property
    def stage(self):
        """One of "queued", "awaited", "owed" and "over"."""
        return self._entry.stage.name.lower()

    @property
    def is_done(self):
        """Whether its caller may return: it has its whole reply or, if it wants none, is sent."""
        entry = self._entry
        return entry.is_answered() if entry.request.expects_reply else entry.is_sent()

    @property
    def is_sent(self):
        """Whether its write has ended, and its echo has come if one is due."""
        return self._entry.is_sent()

    @property
    def is_cancelled(self):
        """For an urgent request."""
        return self._entry in self._harness._cancelled

    @property
    def has_heard_bytes(self):
        """Whether anything has arrived since its write, or since the echo of that write."""
        return self._entry.mark < self._harness._core.reader.cutter.end

    def abandon(self, deadline):
        """Its caller goes. `deadline` is when its command was to time out."""
        self._harness._tell(Core.abandon, self._entry, self._harness.now, deadline)


class Conversation:
    """A real `Exchange`, whose steps return where they would have waited."""

    def __init__(self, harness, prompt):
        self._harness, self._deadline = harness, inf
        logbook = SimpleNamespace(log=lambda *_: None)
        driver = SimpleNamespace(core=harness._core, act=harness._act, label="", logbook=logbook)
        requester = Requester(driver, None, None)
        requester.abandon = lambda entry: Call(harness, entry).abandon(self._deadline)
        self._exchange = Exchange(driver, None, requester, entries.Conversation(prompt=prompt))
        self._exchange._handle = None

    def send(self, payload, *, accept=None, is_last=None):
        """A `Call`, or None if the send would have to wait."""
        if (request := self._admit(self._harness._make(payload, accept, is_last))) is None:
            return None
        with self._clock():
            return self._start(Core.submit, self._exchange._add_send(request, is_retry=False))

    def listen(self):
        """Expect frames that no send has declared. None if that would have to wait."""
        exchange, last = self._exchange, self._exchange._last_sent
        request = Request(b"", last and last.tag, last and last.accept, is_listener=True)
        if (request := self._admit(request)) is None:
            return None
        exchange._session = self._harness._core.link.session
        return self._start(Core.listen, exchange._add(request))

    def receive(self):
        """The next frame, or None if none has come. It raises as `Exchange.receive` does."""
        parts = self._exchange._parts
        while parts:
            try:
                self._exchange._next_frame(parts[0]).send(None)
            except BlockingIOError:
                break
            except StopIteration as end:
                if end.value is not None:
                    return end.value
                parts.popleft()
        return None

    def close(self):
        with self._clock():
            self._exchange._close(is_cut_short=False)

    def abandon(self, deadline):
        """Its block is cut short. `deadline` is when it was to time out."""
        self._deadline = deadline
        with self._clock():
            self._exchange._close(is_cut_short=True)

    def _admit(self, request):
        self._exchange._check_usable()
        request = self._exchange._adopt(request)
        request = request._replace(is_from_on_connect=self._harness.is_on_connect_due)
        return request if self._harness._admits(request) else None

    def _start(self, method, part):
        part.entry.reply.waiter = SimpleNamespace(wake=lambda: None, wait=_would_wait)
        self._harness._tell(method, part.entry, self._harness.now)
        return Call(self._harness, part.entry)

    def _clock(self):
        return patch.object(trio, "current_time", lambda: self._harness.now)


def _would_wait():
    raise BlockingIOError


class Harness:
    """`settings` are those of `open_device`, but with `has_on_connect` for `on_connect`."""

    def __init__(self, framing, *, now=0, resync=None, concurrency=4, **settings):
        self.now = now
        self.is_connected = False
        self.events = []
        self.discards = []  # Bytes, and why: "late", "stale", "stray", "unfinished" and so on.
        self._cancelled = set()
        policy = policy_of(resync or AwaitReply())
        self._core = Core(Settings(framing, policy=policy, concurrency=concurrency, **settings))

    def _tell(self, method, *args):
        method(self._core, *args)
        self._act()

    def _act(self):
        core = self._core
        while core.reader.backlog is not None:
            core.work_off(self.now)
        while core.actions:
            match core.actions.popleft():
                case HangUp():
                    self.is_connected = False
                case Deliver(event):
                    self.events.append(event)
                case Cancel(entry):
                    self._cancelled.add(entry)
                case Report(data, fate) if fate not in (Fate.REPLY, Fate.EVENT, Fate.ECHO):
                    self.discards.append((data, fate.name.lower()))

    # The wire

    def connect(self):
        self.is_connected = True
        self._core.connected(self.now, lambda: Sent.PART, may_be_dead=True)
        self._act()

    def hang_up(self, sent="all or nothing"):
        """The device ends the connection. `sent` is how much of a write in progress went out."""
        self._tell(Core.lost, self.now, Broken("it hung up"), SENT[sent])

    def receive(self, data):
        self._tell(Core.received, data, self.now)

    def start_write(self, *, has_read_all=True):
        """The bytes to write now, if any. Then call `end_write` or `fail_write`."""
        entry = self._core.next_write(self.now, has_read_all=has_read_all)
        self._act()
        return entry and entry.request.data

    def end_write(self, drains_in=0):
        self._tell(Core.wrote, self.now, self.now + drains_in)

    def fail_write(self, sent):
        self._tell(Core.write_failed, self.now, Broken("too slow"), SENT[sent])

    # Time

    @property
    def deadline(self):
        """When to call `ring`."""
        return self._core.deadline

    def ring(self):
        self._tell(Core.on_timer, self.now)

    # Callers

    def submit(self, payload, *, accept=None, is_last=always, has_reply=True, urgent=False):
        """A `Call`, or None if its caller would have to wait."""
        request = self._make(payload, accept, is_last if has_reply else None)
        request = request._replace(
            expects_reply=has_reply,
            is_urgent=urgent,
            is_from_on_connect=not urgent and self.is_on_connect_due,
        )
        if not self._admits(request):
            return None
        self._tell(Core.submit, entry := Entry(request, Mailbox()), self.now)
        return Call(self, entry)

    def exchange(self, prompt=None):
        return Conversation(self, prompt)

    def _make(self, payload, accept, is_last):
        settings = self._core.settings
        tag = settings.tag_of and settings.tag_of(payload)
        return Request(settings.framing.encode(payload), tag, accept, is_last)

    def _admits(self, request):
        core = self._core
        if core.link.phase is not OPEN:
            return False
        if request.is_urgent:
            self._tell(Core.make_way, request, self.now, lambda other: False)
            if core.link.phase is not OPEN:
                self._tell(lambda core: core.ledger.cancel_rivals())
            return core.link.phase is OPEN
        is_ready = core.state is DeviceState.READY or request.is_from_on_connect
        is_refused = self.tag_state(request.tag) == "resting"
        return is_ready and core.ledger.is_clear_for(request) and not is_refused

    def reconnect(self):
        self._tell(Core.drop, self.now, HangUp("on purpose"))

    def assume_in_sync(self):
        self._tell(Core.assume_in_sync, self.now)

    # Recovery

    @property
    def is_on_connect_due(self):
        return self._core.is_on_connect_due

    def end_on_connect(self):
        self._tell(Core.on_connect_ran, self._core.link.session, self.now)

    @property
    def is_probe_due(self):
        return self.now >= self._core.probe_due_at

    def probe(self):
        self._tell(Core.probe, self.now, Mailbox())

    # What can be seen

    @property
    def state(self):
        return self._core.state

    @property
    def link(self):
        """One of "down", "listening", "open", "leaving" and "cut"."""
        return self._core.link.phase.name.lower()

    def tag_state(self, tag):
        """One of "free", "busy", "stuck" and "resting"."""
        ledger = self._core.ledger
        if ledger.rests.is_resting(tag, self.now):
            return "resting"
        if tag not in ledger.lanes:
            return "free"
        return "stuck" if ledger.is_stuck(tag, self.now) else "busy"

    @property
    def queued(self):
        return [entry.request.data for entry in self._core.outbox.waiting]

    @property
    def writing(self):
        return [entry.request.data] if (entry := self._core.outbox.writing) else []

    @property
    def due(self):
        """For each tag, the oldest first."""
        return [
            Due(e.request.tag, e.request.data or None, bool(e.debt))
            for e in self._core.ledger.entries()
        ]

    @property
    def resets(self):
        return self._core.link.resets

    @property
    def debts(self):
        return self._core.ledger.debts

    @property
    def is_last_write_confirmed(self):
        """If not, closing waits until the peer has read all."""
        return self._core.outbox.is_confirmed

    @property
    def kept(self):
        ledger = self._core.ledger
        tags = len(ledger.lanes) + len(ledger.rests)
        return Kept(len(ledger.expiry.timers), len(self._core.reader.echoes.expected), tags)
