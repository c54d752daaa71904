"""A device's core with no Trio, in terms of what it does. Only this file knows its insides.

`Harness` stands where the driver would. Time passes only when a test sets `now`, and nothing is
written until a test calls `start_write`.
"""

from math import inf
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import trio

from trio_commands.devices import DeviceState, Exchange
from trio_commands.devices._protocol.core import Core
from trio_commands.devices._protocol.errors import Broken
from trio_commands.devices._protocol.ledger import OVER, OWED, QUEUED, Request, always
from trio_commands.devices._protocol.probing import Prober
from trio_commands.devices._protocol.vocabulary import (
    Cancel,
    Deliver,
    Fate,
    HangUp,
    Link,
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

    def __init__(self, harness, request):
        self._harness, self._request = harness, request
        self.made_at = harness.now

    @property
    def frames(self):
        return list(self._request.frames)

    @property
    def error(self):
        error = self._request.error
        return trio.BrokenResourceError(str(error)) if isinstance(error, Broken) else error

    @property
    def stage(self):
        """One of "queued", "awaited", "owed" and "over"."""
        return {QUEUED: "queued", OWED: "owed", OVER: "over"}.get(self._request.stage, "awaited")

    @property
    def is_done(self):
        """Whether its caller may return: it has its whole reply or, if it wants none, is sent."""
        request = self._request
        return request.is_answered if request.expects_reply else request.is_sent

    @property
    def is_sent(self):
        """Whether its write has ended, and its echo has come if one is due."""
        return self._request.is_sent

    @property
    def is_cancelled(self):
        """For an urgent request."""
        return self._request in self._harness._cancelled

    @property
    def has_heard_bytes(self):
        """Whether anything has arrived since its write, or since the echo of that write."""
        return self._request.mark < self._harness._core.cutter.end

    def abandon(self, deadline):
        """Its caller goes. `deadline` is when its command was to time out."""
        self._harness._tell(Core.abandon, self._request, self._harness.now, deadline)


class Conversation:
    """A real `Exchange`, whose steps return where they would have waited."""

    def __init__(self, harness, prompt):
        self._harness, self._deadline = harness, inf
        driver = SimpleNamespace(core=harness._core, act=harness._act, log=lambda *_: None)
        driver.abandon = lambda request: Call(harness, request).abandon(self._deadline)
        self._exchange = Exchange(driver, None, prompt)

    def send(self, payload, *, accept=None, is_last=None):
        """A `Call`, or None if the send would have to wait."""
        harness, request = self._harness, self._harness._make(payload, accept, is_last)
        if not self._admits(request):
            return None
        with self._clock():
            self._exchange._before_writing(request)
        harness._tell(Core.submit, request, harness.now)
        return Call(harness, request)

    def listen(self):
        """Expect frames that no send has declared. None if that would have to wait."""
        exchange, harness, last = self._exchange, self._harness, self._exchange._last_sent
        request = Request(None, last and last.tag, last and last.accept, None)
        if not self._admits(request):
            return None
        exchange._session = harness._core.session
        exchange._requests.append(request)
        harness._tell(Core.listen, request, harness.now)
        return Call(harness, request)

    def receive(self):
        """The next frame, or None if none has come. It raises as `Exchange.receive` does."""
        requests = self._exchange._requests
        while requests:
            try:
                self._exchange._next_frame(requests[0]).send(None)
            except BlockingIOError:
                break
            except StopIteration as end:
                if end.value is not None:
                    return end.value
                requests.popleft()
        return None

    def close(self):
        with self._clock():
            self._exchange._close(is_cut_short=False)

    def abandon(self, deadline):
        """Its block is cut short. `deadline` is when it was to time out."""
        self._deadline = deadline
        with self._clock():
            self._exchange._close(is_cut_short=True)

    def _admits(self, request):
        self._exchange._check_usable()
        request.waiter = SimpleNamespace(wake=lambda: None, wait=_would_wait)
        request.is_from_on_connect = self._harness.is_on_connect_due
        return self._harness._admits(self._exchange._adopt(request))

    def _clock(self):
        return patch.object(trio, "current_time", lambda: self._harness.now)


def _would_wait():
    raise BlockingIOError


class Harness:
    """`settings` are those of `open_device`, but with `has_on_connect` for `on_connect`."""

    def __init__(self, framing, *, now=0, **settings):
        self.now = now
        self.is_connected = False
        self.events = []
        self.discards = []  # Bytes, and why: "late", "stale", "stray", "unfinished" and so on.
        self._cancelled = set()
        self._core = Core(Settings(framing, **settings))
        self._prober = Prober(self._core)

    def _tell(self, method, *args):
        method(self._core, *args)
        self._act()

    def _act(self):
        core = self._core
        while core.backlog is not None:
            core.work_off(self.now)
        while core.actions:
            match core.actions.popleft():
                case HangUp():
                    self.is_connected = False
                case Deliver(event):
                    self.events.append(event)
                case Cancel(request):
                    self._cancelled.add(request)
                case Report(data, fate) if fate not in (Fate.REPLY, Fate.EVENT, Fate.ECHO):
                    self.discards.append((data, fate.name.lower()))

    # The wire

    def connect(self):
        self.is_connected = True
        self._core.connected(self.now, may_be_dead=True)
        self._act()

    def hang_up(self, sent="all or nothing"):
        """The device ends the connection. `sent` is how much of a write in progress went out."""
        self._tell(Core.lost, self.now, Broken("it hung up"), SENT[sent])

    def receive(self, data):
        self._tell(Core.received, data, self.now)

    def start_write(self, *, has_read_all=True):
        """The bytes to write now, if any. Then call `end_write` or `fail_write`."""
        data = self._core.next_write(self.now, has_read_all=has_read_all)
        self._act()
        return data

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
        request.expects_reply, request.is_urgent = has_reply, urgent
        request.is_from_on_connect = not urgent and self.is_on_connect_due
        if not self._admits(request):
            return None
        self._tell(Core.submit, request, self.now)
        return Call(self, request)

    def exchange(self, prompt=None):
        return Conversation(self, prompt)

    def _make(self, payload, accept, is_last):
        settings = self._core.settings
        tag = settings.tag_of and settings.tag_of(payload)
        return Request(settings.framing.encode(payload), tag, accept, is_last)

    def _admits(self, request):
        core = self._core
        if core.link is not Link.OPEN:
            return False
        if request.is_urgent:
            self._tell(Core.make_way, request, self.now, lambda other: False)
            if core.link is not Link.OPEN:
                self._tell(Core.cancel_rivals, request)
            return core.link is Link.OPEN
        is_ready = core.state is DeviceState.READY or request.is_from_on_connect
        is_refused = self.tag_state(request.tag) == "resting"
        return is_ready and core.is_clear_for(request) and not is_refused

    def reconnect(self):
        self._tell(Core.drop, self.now, "on purpose")

    def assume_in_sync(self):
        self._tell(Core.assume_in_sync, self.now)

    # Recovery

    @property
    def is_on_connect_due(self):
        core = self._core
        return core.link is Link.OPEN and core.needs_on_connect and not core.is_out_of_step

    def end_on_connect(self):
        self._tell(Core.on_connect_ran, self._core.session, self.now)

    @property
    def is_probe_due(self):
        return self.now >= self._prober.due_at

    def probe(self):
        self._prober.probe(self.now)
        self._act()

    # What can be seen

    @property
    def state(self):
        return self._core.state

    @property
    def link(self):
        """One of "down", "listening", "open", "leaving" and "cut"."""
        return self._core.link.name.lower()

    def tag_state(self, tag):
        """One of "free", "busy", "stuck" and "resting"."""
        return self._core.ledger.state_of(tag, self.now).name.lower()

    @property
    def queued(self):
        return [request.data for request in self._core.outbox]

    @property
    def writing(self):
        return [request.data for request in self._core.writing]

    @property
    def due(self):
        """For each tag, the oldest first."""
        return [Due(r.tag, r.data, r.stage is OWED) for r in self._core.ledger.requests()]

    @property
    def debts(self):
        return self._core.ledger.debts

    @property
    def is_last_write_confirmed(self):
        """If not, closing waits until the peer has read all."""
        return self._core.is_confirmed

    @property
    def kept(self):
        ledger = self._core.ledger
        tags = len(ledger.lanes) + len(ledger.losses)
        return Kept(len(ledger._timers), len(self._core._echoes.expected), tags)
