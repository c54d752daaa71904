"""The core against a model of a bad device, with no Trio.

`Bench` plays the scheduler and the callers. `Peer` plays the device and the wire. It
may delay, lose and split anything, except for these promises, which the library documents:

- Without tags, replies come in order. Under `Reconnect()`, nothing outlives its connection.
- With `lost_after`, a reply begins within that time, and never pauses for as long. One that is
  damaged, or torn under tags, ends within it, as nobody can tell whose its bytes are.
- What was asked before a banner, or urgently behind such a debt, is answered within a watchdog
  (or a longer `lost_after`), or never. A reboot that cuts a frame or follows a prompt takes at
  least `gap`, and cuts no echo, and no `Sized` frame without a `check`.
- The tail of a torn frame comes within a watchdog on the next connection, or never.
- Without a `check`, nothing is damaged. Between lines, noise comes only while no reply is due,
  and is followed by a silence of `gap`.
- The tail of a frame has no valid tag, id or start byte.
- No reply is lost while an exchange sends ahead, since the next would pass for it.
- Under `Silence`, each frame has its silence, and no pause as long.
- A reply that has no `is_last` ends within `lost_after`. If another is sent for before it is read,
  it is one frame. What an exchange listens for comes only once it listens.
- `assume_in_sync` is called only when it is true.
"""

import sys
import zlib
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from math import inf
from random import Random

import pytest
import trio
from hypothesis import note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tests.devices.harness import Harness
from trio_commands.devices import (
    AwaitReply,
    Datagrams,
    Delimited,
    DeviceState,
    FramingError,
    Marker,
    Reconnect,
    Silence,
    Sized,
    Tagged,
)

GAP, WATCHDOG, LOST_AFTER, RECOVER_TIMEOUT, MOMENT = 1, 8, 12, 20, 1 / 64
STRATEGIES = ["await", "lost_after", "marker", "reconnect", "tagged", "tags", "tags_lost_after"]
STRATEGIES += ["tagged_in_turn"]
UNITS, DEAD_UNIT = b"ABC", ord("D")
PROMPT, SILENCE = b"> ", MOMENT / 64
BREAK = b"|"  # In an `Output`, between frames that have no end of their own.


@dataclass(frozen=True)
class Setup:
    strategy: str
    framing: str
    events: bool
    resets: bool
    echo: bool
    on_connect: bool
    gateway: bool  # Whether what is on its way outlives a connection.
    concurrent: bool


def size_of(buffer):
    return 0 if buffer[0] != 2 else buffer[1] if len(buffer) > 1 else None


def checksum(data):
    return b"%08x" % zlib.crc32(data)


FRAMINGS = {
    "lines": Delimited(b"\r\n"),
    "sized": Sized(size_of),
    "checked": Sized(size_of, check=lambda frame: frame[-8:] == checksum(frame[:-8])),
    "silence": Silence(SILENCE),
    "datagrams": Datagrams(),
}


@dataclass(eq=False)
class Output:
    """Bytes that the device is yet to send, and the promises that bind them."""

    data: bytes
    tag: int | None = None  # Of a reply or an echo.
    is_reply: bool = False
    is_banner: bool = False
    is_prompt: bool = False
    next_byte_by: float = inf
    ends_by: float = inf
    has_begun: bool = False

    @property
    def due(self):
        return min(self.next_byte_by, self.ends_by) - MOMENT


class Peer:
    def __init__(self, framing):
        self.framing = framing
        self.sends_whole_frames = framing in ("silence", "datagrams")
        self.thinking = []  # Replies that are not on the wire yet.
        self.wire = deque()

    def frame(self, body):
        if self.framing not in ("sized", "checked"):
            return body
        if self.framing == "sized":
            return bytes([2, len(body) + 2]) + body
        start = bytes([2, len(body) + 10]) + body
        return start + checksum(start)

    def body(self, frame):
        return {"sized": frame[2:], "checked": frame[2:-8]}.get(self.framing, frame)

    def encode(self, *bodies):
        encode = FRAMINGS[self.framing].encode
        parts = (body if body == PROMPT else encode(self.frame(body)) for body in bodies)
        return (BREAK if self.sends_whole_frames else b"").join(parts)

    @property
    def outputs(self):
        return [*self.wire, *self.thinking]

    @property
    def is_in_mid_frame(self):
        return bool(self.wire) and self.wire[0].has_begun


@dataclass(eq=False)
class Call:
    request: object  # As the harness shows it, or None for a probe.
    unit: int
    reply: list  # The bodies that answer it.
    deadline: float
    extra: float = 0  # By which its watchdog is longer than the device's.
    is_urgent: bool = False
    is_open_ended: bool = False


@dataclass(eq=False)
class Talk:
    """An exchange. Its `script` yields whenever it has to wait."""

    exchange: object
    unit: int
    deadline: float
    sends_ahead: bool
    script: object = None
    calls: list = field(default_factory=list)
    is_urgent = is_done = False


class Bench:
    def __init__(self, setup):
        setup = replace(setup, echo=setup.echo and setup.framing != "datagrams")
        self.setup, self.ids = setup, count(10)
        self.peer = peer = Peer(setup.framing)
        self.has_tags = setup.strategy.startswith("tags")
        self.lost_after = LOST_AFTER if setup.strategy.endswith("lost_after") else inf
        self.patience = WATCHDOG if self.lost_after == inf else LOST_AFTER
        self.has_ids = setup.strategy.startswith("tagged")
        self.is_unordered = self.has_tags or self.has_ids
        is_concurrent = self.is_unordered and setup.concurrent and "in_turn" not in setup.strategy
        self.concurrency = 4 if is_concurrent else 1
        resyncs = {"marker": Marker(self.marker), "reconnect": Reconnect(), "tagged": Tagged()}
        resyncs["tagged_in_turn"] = Tagged(lost_after=LOST_AFTER)
        self.core = Harness(
            FRAMINGS[setup.framing],
            watchdog=WATCHDOG,
            resync=resyncs.get(setup.strategy, AwaitReply(lost_after=self.lost_after)),
            is_event=(lambda frame: peer.body(frame)[:1] == b"!") if setup.events else None,
            is_reset=peer.frame(b"*boot").__eq__ if setup.resets else None,
            tag_of=(lambda frame: peer.body(frame)[0]) if self.has_tags else None,
            gap=GAP,
            echo=setup.echo,
            recover_timeout=RECOVER_TIMEOUT,
            has_on_connect=setup.on_connect,
        )
        self.waiting = []  # The calls whose callers are still there.
        self.calls = {}  # By the bytes of their requests, until the device has heard them.
        self.is_connected = self.blocks_writes = self.is_at_prompt = False
        self.spoilt = set()  # The tags of which a reply may never be seen.
        self.shaken = set()  # The tags whose debts date from a banner.
        self.noise, self.heard_at = 0, -inf  # Bytes that are glued to the front of the next frame.
        self.connect()
        self.wait(GAP)

    @property
    def now(self):
        return self.core.now

    # The driver

    def settle(self):
        """Do what the core says, and let the callers react, until nothing more happens."""
        while True:
            if self.is_connected and not self.core.is_connected:
                self.part()
            self.shaken &= self.busy_tags
            if not (any(map(self.react, list(self.waiting))) or self.write()):
                return

    @property
    def busy_tags(self):
        return {due.tag for due in self.core.due}

    @property
    def is_reply_awaited(self):
        return any(not (due.is_owed or due.request in self.core.queued) for due in self.core.due)

    def react(self, call):
        if type(call) is Talk:
            return self.go_on(call)
        request = call.request
        if request.error is None and request.is_done:
            assert request.frames == [*map(self.peer.frame, call.reply)], "a wrong reply"
            self.waiting.remove(call)
        elif request.error is not None or self.now >= call.deadline:
            self.give_up(call)
        return call not in self.waiting

    def give_up(self, call):
        self.waiting.remove(call)
        if type(call) is Talk:
            self.cut_short(call)
        else:
            self.note_timeout(call.request)
            call.request.abandon(call.deadline)

    def note_timeout(self, request):
        if self.setup.framing == "sized" and self.peer.is_in_mid_frame and request.has_heard_bytes:
            self.spoilt.add(self.peer.wire[0].tag)  # It looks like the wake of a wrong length.

    def write(self):
        core = self.core
        is_quiet = self.now >= self.heard_at + GAP and len(core.due) == 1
        if core.start_write() is None:
            return False
        assert core.link in ("open", "leaving")
        if self.noise and not is_quiet:
            self.spoil_all()
        if not self.blocks_writes:
            self.end_write()
        return True

    def end_write(self):
        self.hear(self.core.writing)
        self.core.end_write()

    def marker(self):
        number = next(self.ids)
        payload, reply = self.peer.frame(b"A?%d" % number), b"A=%d." % number
        self.calls[self.peer.encode(b"A?%d" % number)] = Call(None, ord("A"), [reply], inf)
        return payload, self.peer.frame(reply).__eq__

    def recover(self, _=0):
        if self.core.is_on_connect_due and not self.waiting:
            self.core.end_on_connect()
        if self.core.is_probe_due and not self.waiting:
            self.core.probe()

    # The callers

    def call(self, unit, *, frames=1, is_urgent=False, extra=0, has_accept=False):
        is_full = len(self.waiting) >= self.concurrency or Talk in map(type, self.waiting)
        if self.has_urgent_call or (is_full and not is_urgent):
            return None
        question, reply, options = self.compose(unit, frames, has_accept)
        if frames > 1:
            options["is_last"] = self.is_last
        options |= {"has_reply": frames > 0, "urgent": is_urgent}
        if (request := self.core.submit(self.peer.frame(question), **options)) is None:
            return None
        call = Call(request, unit, reply, self.now + WATCHDOG + extra, extra, is_urgent)
        self.calls[self.peer.encode(question)] = call
        self.waiting.append(call)
        return call

    def compose(self, unit, frames, has_accept=False):
        """A new question, the bodies that answer it, and its `accept` if it has one."""
        number, options = next(self.ids), {}
        question, name = b"%c?%d" % (unit, number), b"%c=%d" % (unit, number)
        if has_accept or self.has_ids:
            options["accept"] = lambda frame: self.peer.body(frame)[:-1] == name
        return question, [name + end for end in (b"+", b"-", b".")[3 - frames :]], options

    def is_last(self, frame):
        return self.peer.body(frame).endswith(b".")

    @property
    def has_urgent_call(self):
        return any(call.is_urgent for call in self.waiting)

    def request(self, n, is_urgent=False):
        self.call(
            (*UNITS, DEAD_UNIT)[n % 4] if self.has_tags else UNITS[0],
            frames=(1, 1, 1, 1, 1, 0, 2, 3)[n >> 2 & 7],
            is_urgent=is_urgent,
            extra=30 if n >> 5 in (6, 7) else 0,
            has_accept=n >> 5 in (5, 6),
        )

    def request_urgently(self, n):
        self.request(n, is_urgent=True)

    def request_twice(self, n):
        self.request(n)
        self.request(n ^ 1)

    def cancel(self, n):
        if self.waiting:
            self.give_up(self.waiting[n % len(self.waiting)])

    def reconnect(self, _):
        self.core.reconnect()

    def assume_in_sync(self, _=0):
        if self.waiting or self.core.writing or self.core.queued:
            return
        self.peer.thinking.clear()
        self.flush()
        self.peer.wire.clear()
        self.wait(GAP)
        self.core.assume_in_sync()
        self.spoilt.clear()

    # Exchanges

    def converse(self, n):
        if self.waiting:
            return None
        scripts = [self.send_ahead, self.take_turns, self.send_ahead_blindly, self.overhear]
        if self.setup.framing == "lines" and not self.is_unordered:
            scripts += [self.obey_prompt] * 2
        script = scripts[n % len(scripts)]
        exchange = self.core.exchange(PROMPT if script == self.obey_prompt else None)
        unit = (*UNITS, DEAD_UNIT)[n >> 6] if self.has_tags else UNITS[0]
        sends_ahead = script in (self.send_ahead, self.send_ahead_blindly)
        talk = Talk(exchange, unit, self.now + WATCHDOG, sends_ahead)
        talk.script = script(talk, Random(n))
        self.waiting.append(talk)
        return talk

    def listen(self, n):
        """An exchange that sends nothing, to a device that speaks at once."""
        if self.waiting or self.peer.outputs or self.is_unordered or self.core.is_on_connect_due:
            return
        if (exchange := self.core.exchange()).listen() is None:
            return
        resets = self.core.resets
        bodies = [b"A=%d." % next(self.ids) for _ in range(1 + n % 3)]
        self.peer.wire.append(Output(self.peer.encode(*bodies)))
        self.flush()
        self.wait(GAP)
        frames = [*map(self.peer.frame, bodies)]
        # A banner behind a false start is found only at the silence, and fails the listener.
        has_hidden_banner = self.setup.framing == "checked" and self.core.resets > resets
        with suppress(FramingError, *[trio.BrokenResourceError] * has_hidden_banner):
            assert list(iter(exchange.receive, None)) == frames, "a listener misheard"
        exchange.close()

    def send_ahead(self, talk, random):
        replies = []
        for _ in range(random.randint(1, 3)):
            replies += yield from self.send(talk, random.randint(1, 3), is_last=self.is_last)
        yield from self.expect(talk, replies)

    def take_turns(self, talk, random):
        for _ in range(random.randint(1, 3)):
            is_last = random.choice((None, None, self.is_last))
            reply = yield from self.send(talk, random.randint(1, 3), is_last=is_last)
            yield from self.expect(talk, reply)

    def send_ahead_blindly(self, talk, random):
        replies = []
        for _ in range(random.randint(2, 3)):
            replies += yield from self.send(talk, 1)
        yield from self.expect(talk, replies)

    def obey_prompt(self, talk, random):
        is_last = random.choice((None, self.is_last))
        yield from self.expect(talk, (yield from self.send(talk, None, is_last=is_last)))
        yield from self.expect(talk, (yield from self.send(talk, 2, is_last=is_last)))

    def overhear(self, talk, random):
        """The device has more to say after a whole reply."""
        [body] = yield from self.send(talk, 1, is_last=self.is_last)
        yield from self.expect(talk, [body])
        assert talk.exchange.receive() is None, "a frame too many"
        while self.has_urgent_call or (request := talk.exchange.listen()) is None:
            yield
        more = [body[:-1] + end for end in (b"+", b"-")[: random.randint(1, 2)]]
        talk.calls.append(call := Call(request, talk.unit, more, inf, is_open_ended=True))
        self.think_about(call)
        yield from self.expect(talk, more)

    def send(self, talk, frames, is_last=None):
        """Returns the bodies that answer it. If `frames` is None, a prompt does."""
        question, reply, options = self.compose(talk.unit, frames or 0)
        send = partial(talk.exchange.send, self.peer.frame(question), is_last=is_last, **options)
        while self.has_urgent_call or (request := send()) is None:
            yield
        call = Call(request, talk.unit, reply or [PROMPT], inf, is_open_ended=is_last is None)
        self.calls[self.peer.encode(question)] = call
        talk.calls.append(call)
        while not request.is_sent:
            yield
        return call.reply

    def expect(self, talk, bodies):
        for body in bodies:
            while (frame := talk.exchange.receive()) is None:
                yield
            assert frame == self.peer.frame(body), "a wrong frame in an exchange"

    def go_on(self, talk):
        """Whether the exchange has ended."""
        has_failed = any(call.request.error for call in talk.calls)
        try:
            if not any(call.request.is_cancelled for call in talk.calls):
                next(talk.script)
        except StopIteration:
            self.waiting.remove(talk)
            talk.exchange.close()
            talk.is_done = True
            return True
        except (trio.BrokenResourceError, FramingError):
            has_failed = True
        if has_failed or self.now >= talk.deadline:
            self.give_up(talk)
        return talk not in self.waiting

    def cut_short(self, talk):
        for call in talk.calls:
            self.note_timeout(call.request)
            if call.is_open_ended or call.reply == [PROMPT]:  # No frame can end that debt.
                self.spoilt.add(self.tag_of(call))
        talk.exchange.abandon(talk.deadline)

    # The device

    def hear(self, requests):
        for request in requests:
            call = self.calls.pop(request)
            if self.setup.echo:
                self.peer.wire.append(Output(request, self.tag_of(call)))
            if call.reply and call.unit != DEAD_UNIT:
                self.think_about(call)

    def tag_of(self, call):
        return call.unit if self.has_tags else None

    def think_about(self, call):
        reply = Output(self.peer.encode(*call.reply), self.tag_of(call), is_reply=True)
        reply.is_prompt = call.reply == [PROMPT]
        reply.next_byte_by = self.now + self.lost_after + call.extra
        if call.is_open_ended:
            reply.ends_by = reply.next_byte_by
        if reply.tag in self.shaken and call.request is not None:
            reply.ends_by = self.now + self.patience
        self.peer.thinking.append(reply)

    def answer(self, n=0):
        if thinking := self.peer.thinking:
            tag = thinking[n % len(thinking)].tag
            at = next(i for i, reply in enumerate(thinking) if reply.tag == tag)
            self.peer.wire.append(thinking.pop(n % len(thinking) if self.has_ids else at))

    def answer_at_once(self, n):
        self.answer(n)
        self.flush()

    def answer_at_the_last_moment(self, n):
        due = min((reply.due for reply in self.peer.thinking), default=inf)
        if due != inf:
            self.wait(max(0, due - self.now - MOMENT))
            self.request(n)
            self.settle()
            self.answer(n)
            self.deliver(n)

    def lose(self, n):
        is_sent_ahead = any(type(call) is Talk and call.sends_ahead for call in self.waiting)
        if (thinking := self.peer.thinking) and not is_sent_ahead:
            self.spoilt.add(thinking.pop(n % len(thinking)).tag)

    def spoil_all(self):
        self.spoilt |= {None, *UNITS}

    def emit(self, _=0):
        if self.setup.events:
            self.peer.wire.append(Output(self.peer.encode(b"!%d." % next(self.ids))))

    def damage(self, n):
        self.answer(n)
        if self.setup.framing == "checked" and self.peer.wire and not self.peer.wire[-1].has_begun:
            output = self.peer.wire[-1]
            data = bytearray(output.data)
            data[n % len(data)] ^= 0x40
            output.data, output.is_banner = bytes(data), False
            output.ends_by = min(output.ends_by, output.next_byte_by)
            self.spoil_all()

    def make_noise(self, n):
        peer, framing = self.peer, self.setup.framing
        if not self.is_connected or peer.is_in_mid_frame:
            return
        is_idle = not (self.is_reply_awaited or self.core.writing or peer.outputs)
        if peer.sends_whole_frames:
            if is_idle and not self.core.due:
                peer.wire.append(Output(b"\0"))
                self.deliver(n)
        elif framing != "lines":
            self.receive((b"\0", b"\2", b"\2\x30")[n % 3] if framing == "checked" else b"\0")
            if self.core.due or framing == "checked":
                self.noise = 1
        elif is_idle:
            self.receive(b"\0")
            self.noise = 1
            if n % 2:
                self.request(n >> 1)  # It is held until the silence has been seen.
            self.wait(GAP)

    def reboot(self, n):
        peer = self.peer
        can_be_cut = self.setup.framing != "sized" and not self.core.kept.echoes
        if not self.setup.resets or (peer.is_in_mid_frame and not can_be_cut):
            return
        is_open = peer.is_in_mid_frame or self.is_at_prompt or any(o.is_prompt for o in peer.wire)
        if n % 2 or is_open:  # Else all survives, in some buffer on the way.
            self.forget_all()
            self.wait(GAP)
            self.forget_all()
        peer.wire.append(Output(peer.encode(b"*boot"), is_banner=True))
        self.flush()

    def forget_all(self):
        self.spoilt |= {output.tag for output in self.peer.outputs}
        self.peer.wire.clear()
        self.peer.thinking.clear()

    def note_banner(self):
        self.shaken = self.busy_tags
        if self.setup.framing == "lines" and not self.core.writing:
            self.spoilt.clear()
        for output in self.peer.outputs:
            if output.is_reply:
                output.ends_by = min(output.ends_by, self.now + self.patience)

    # The wire

    def receive(self, data):
        self.heard_at = self.now
        self.core.receive(data)

    def deliver(self, n):
        self.deliver_bytes(1 + n % 12)

    def flush(self, _=0):
        while self.is_connected and self.peer.wire:
            self.deliver_bytes(10_000)

    def deliver_frame(self, size):
        """Under `Silence` it comes in two pieces, and the silence that ends it is yet to pass."""
        is_timed = self.setup.framing == "silence"
        if is_timed:
            self.slip_to(self.heard_at + SILENCE)
            if self.core.deadline <= self.now:  # The last frame's silence ends at this instant.
                self.core.ring()
                self.settle()
        if not (self.is_connected and self.peer.wire):
            return
        output = self.peer.wire[0]
        frame, _, output.data = output.data.partition(BREAK)
        output.has_begun = True
        if output.is_reply:
            output.next_byte_by = self.now + self.lost_after
        if not output.data:
            self.peer.wire.popleft()
        if is_timed and size < len(frame):
            self.receive(frame[:size])
            frame = frame[size:]
        self.receive(frame)
        if output.is_banner:
            self.slip_to(self.heard_at + SILENCE)
            self.note_banner()
        self.settle()

    def deliver_bytes(self, size):
        if self.peer.sends_whole_frames:
            return self.deliver_frame(size)
        wire, data, is_banner = self.peer.wire, b"", False
        while self.is_connected and wire and len(data) < size and not is_banner:
            output, room = wire[0], size - len(data)
            data, output.data = data + output.data[:room], output.data[room:]
            output.has_begun = True
            if output.is_reply:
                output.next_byte_by = self.now + self.lost_after
            if not output.data:
                is_banner = wire.popleft().is_banner
                if output.is_reply or output.is_banner:
                    self.noise, self.is_at_prompt = 0, output.is_prompt
        if data:
            self.receive(data)
            if is_banner:
                self.note_banner()
            self.settle()

    def block_writes(self, _):
        self.blocks_writes = True

    def unblock_writes(self, n=0):
        self.blocks_writes = False
        if self.core.writing and n % 4 < 2:
            self.end_write()
        elif self.core.writing:
            self.core.fail_write("part" if n % 16 == 15 else "nothing")

    def hang_up(self, n):
        if self.is_connected:
            if n % 4 == 1:
                self.hear(self.core.writing)
            elif self.core.writing:
                self.spoil_all()
            self.core.hang_up(("nothing", "all or nothing", "all or nothing", "part")[n % 4])

    def tear(self, n):
        self.emit() if n & 4 else self.answer(n)
        self.deliver(n >> 3)
        self.hang_up(n)
        self.settle()
        self.connect()
        self.wait(GAP)

    def part(self):
        lacks_silence = self.setup.framing == "silence" and self.now < self.heard_at + SILENCE
        is_torn = self.peer.is_in_mid_frame or self.noise or self.is_at_prompt or lacks_silence
        if self.core.debts and is_torn:
            self.spoil_all()
        if any(due.request is None for due in self.core.due[1:]):
            self.spoil_all()
        self.is_connected, self.noise = False, 0
        if self.setup.strategy == "reconnect" or not self.setup.gateway:
            self.forget_all()

    def connect(self, _=0):
        if self.core.link == "down":
            self.is_connected = True
            self.core.connect()
            if self.peer.is_in_mid_frame:
                tail = self.peer.wire[0]
                tail.ends_by, tail.is_banner = min(tail.ends_by, self.now + WATCHDOG), False
                if self.has_tags:
                    tail.ends_by = min(tail.ends_by, tail.next_byte_by)

    # Time

    def pause(self, n):
        self.wait((MOMENT, 0.5, GAP, GAP, 3, 3, WATCHDOG, LOST_AFTER + 1)[n % 8])

    def wait(self, seconds):
        """The core is woken when it asks to be, and at no other time."""
        end = self.now + seconds
        self.settle()
        while True:
            while late := [output for output in self.peer.outputs if output.due <= self.now]:
                self.keep_promise(late[0])
            for _ in range(2):
                if self.core.deadline <= self.now:
                    self.core.ring()
            assert self.core.deadline > self.now, "the timer would spin"
            self.settle()
            if self.now >= end:
                return
            dues = [o.due for o in self.peer.outputs] + [call.deadline for call in self.waiting]
            self.core.now = max(self.now, min(end, self.core.deadline, *dues))

    def slip_to(self, time):
        """A wait that is too short for any promise to fall due."""
        while self.now < time:
            self.core.now = max(self.now, min(time, self.core.deadline))
            if self.core.deadline <= self.now:
                self.core.ring()
            self.settle()

    def keep_promise(self, output):
        """At the last moment, and by as little as will do."""
        if output in self.peer.thinking or not self.is_connected:
            (self.peer.wire if output in self.peer.wire else self.peer.thinking).remove(output)
            self.spoilt.add(output.tag)
        else:
            self.deliver_bytes(1)

    # What must hold

    def check_memory(self):
        core, debts = self.core, self.core.debts
        calls = sum(len(call.calls) if type(call) is Talk else 1 for call in self.waiting)
        assert debts == sum(due.is_owed for due in core.due)
        assert len(core.due) <= debts + calls + len(core.queued)
        assert core.kept.timers <= 2 * debts + 40
        assert core.kept.echoes <= debts + calls + 16

    def behave(self, seconds):
        """The device is well again, and answers at once."""
        self.unblock_writes()
        for _ in range(int(seconds / GAP)):
            self.settle()
            self.connect()
            self.recover()
            self.settle()
            while self.peer.thinking:
                self.answer()
            self.flush()
            self.slip_to(self.heard_at + SILENCE)
            if self.is_usable:
                return
            self.wait(GAP)

    @property
    def is_usable(self):
        tags = UNITS if self.has_tags else [None]
        is_free = all(self.core.tag_state(tag) == "free" for tag in tags)
        is_idle = not (self.waiting or self.peer.outputs or self.core.writing)
        return self.core.state is DeviceState.READY and is_free and is_idle

    def check_usable(self, n=0):
        """It takes no help from the user, unless a write was cut or a reply is awaited for ever."""
        while self.waiting:
            self.cancel(0)
        longest = (2 + self.core.debts) * (LOST_AFTER + 30 + RECOVER_TIMEOUT)
        waits_for_ever = self.setup.strategy in ("await", "tags")
        self.behave(GAP)
        if self.core.link == "cut" or (waits_for_ever and self.spoilt - {DEAD_UNIT}):
            self.assume_in_sync()
        self.wait(GAP)  # A good frame behind a false start is found only now.
        self.behave(longest)
        assert self.is_usable, "it is blocked"
        for unit in UNITS:
            call = self.call(unit if self.has_tags else UNITS[0])
            self.behave(WATCHDOG)
            assert call.request.is_done, "a healthy device was not heard"
        talk = self.converse((n + next(self.ids)) % 192)  # Higher numbers are for the dead unit.
        self.behave(WATCHDOG)
        assert talk.is_done, "an exchange with a healthy device did not end"
        if self.setup.events:
            self.core.events.clear()
            self.emit()
            self.flush()
            self.wait(MOMENT)
            assert len(self.core.events) == 1

    def step(self, move, n):
        move(self, n)
        self.settle()
        self.check_memory()


WEIGHTS = {
    Bench.request: 36,
    Bench.request_twice: 6,
    Bench.request_urgently: 14,
    Bench.converse: 16,
    Bench.listen: 3,
    Bench.cancel: 12,
    Bench.answer: 22,
    Bench.answer_at_once: 14,
    Bench.answer_at_the_last_moment: 8,
    Bench.lose: 4,
    Bench.emit: 12,
    Bench.deliver: 34,
    Bench.flush: 6,
    Bench.pause: 36,
    Bench.make_noise: 9,
    Bench.damage: 6,
    Bench.reboot: 3,
    Bench.hang_up: 3,
    Bench.tear: 4,
    Bench.reconnect: 1,
    Bench.connect: 14,
    Bench.recover: 12,
    Bench.block_writes: 2,
    Bench.unblock_writes: 7,
    Bench.assume_in_sync: 2,
    Bench.check_usable: 3,
}


def mix(random):
    """Each run leaves out some moves and favours others, since an even mix stays shallow."""
    factors = {move: random.choice((0, 1, 1, 3)) for move in WEIGHTS} | {Bench.request: 1}
    return [move for move, weight in WEIGHTS.items() for _ in range(weight * factors[move])]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_reply_is_wrong_and_the_device_is_usable_whenever_its_strategy_allows(strategy):
    setups = st.builds(Setup, st.just(strategy), st.sampled_from([*FRAMINGS, "lines"]))

    class Machine(RuleBasedStateMachine):
        @initialize(setup=setups, seed=st.integers())
        def open(self, setup, seed):
            self.bench, self.moves = Bench(setup), mix(Random(seed))

        @rule(seed=st.integers(), steps=st.sampled_from([1, 5, 20, 100, 100]))
        def take(self, seed, steps):
            """Many steps to a rule, as Hypothesis takes far longer over one than the core does."""
            random = Random(seed)
            for _ in range(steps):
                move, n = random.choice(self.moves), random.randrange(256)
                note(f"{self.bench.now}: {move.__name__}({n})")
                self.bench.step(move, n)

        def teardown(self):
            if hasattr(self, "bench") and sys.exception() is None:
                self.bench.check_usable()

    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=6))


REPLAYS = {
    "a reply trickles in behind a torn event": (
        Setup("lost_after", "lines", True, False, False, True, True, True),
        "converse 77, answer 78, flush 141, emit 77, deliver 241, hang_up 101, tear 171, pause 7, "
        "request_urgently 114, deliver 249, answer_at_the_last_moment 18, pause 11, request 79, "
        "deliver 43",
    ),
    "a listener meets a banner behind a false start": (
        Setup("marker", "checked", True, True, False, False, True, False),
        "make_noise 167, reboot 255, listen 72",
    ),
}


@pytest.mark.parametrize("case", REPLAYS)
def test_a_rare_case_that_only_the_long_profile_finds(case):
    setup, steps = REPLAYS[case]
    bench = Bench(setup)
    for move, n in map(str.split, steps.split(", ")):
        bench.step(getattr(Bench, move), int(n))
    bench.check_usable()
