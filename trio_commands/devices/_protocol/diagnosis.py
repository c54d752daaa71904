"""Putting what the core has seen into words: what came, and the cure that fits it.

Requests can hold passwords, so their bytes are never shown here, nor is an echo of them.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from math import inf

from trio_commands.devices._protocol.core import Core
from trio_commands.devices._protocol.entries import QUEUED, Entry
from trio_commands.devices._protocol.errors import preview
from trio_commands.devices._protocol.link import CUT, OPEN
from trio_commands.devices._protocol.vocabulary import Fate

_CHOICES = (
    "If the reply may never come, choose resync=AwaitReply(lost_after=...), Marker(...), "
    "Reconnect() or Tagged(), or call device.assume_in_sync(). A command that must go out "
    "regardless takes urgent=True, or belongs in on_close"
)
_STILL_ARRIVING = "the reply was still arriving, so the watchdog is too short"
SLOW_ON_CONNECT = "on_connect has not ended: raise recover_timeout"
SHORTEST_SECRET = 4  # A shorter request is not looked for in what comes back.
LEAST_OVERLAP = 6  # Bytes that came are masked where this many in a row match a request.


def shown(core: Core, data: bytes) -> str:
    """Quote bytes that came, for a log or an error, with any echo of a request masked."""
    last = core.outbox.last_write
    if last is not None and last.awaits_echo:
        return f"{len(data)} bytes, which may be a damaged echo"
    start = data[:64]  # More than a preview has.
    masked = _without_echoes(start, core.outbox.recent_writes)
    if masked == start:
        return preview(data)
    cure = "" if core.settings.echo else "; if it is an echo, give echo=True"
    return f"{preview(masked)} (each * repeats a request{cure})"


def _without_echoes(data: bytes, writes: Iterable[bytes]) -> bytes:
    masked = bytearray(data)
    for write in writes:
        secret = write.rstrip()
        if (size := min(len(secret), LEAST_OVERLAP)) >= SHORTEST_SECRET:
            for at in range(len(data) - size + 1):
                if data[at : at + size] in secret:
                    masked[at : at + size] = b"*" * size
    return bytes(masked)


def why_unanswered(core: Core, entry: Entry, now: float) -> str:
    """Why this request timed out, for the end of its error's message."""
    if entry.stage is QUEUED or entry.went_nowhere:
        is_writing = bool(core.outbox.writing)
        obstacle = "another write had not ended" if is_writing else "the device kept talking"
        return _sentences(f"it was not written, as {obstacle}", _unfinished(core, 0))
    if entry.written_at is None:
        return "the device did not take the whole write in time"
    if entry.awaits_echo:
        return "its echo never came: check the wiring, or leave out echo=True"
    if entry.is_behind or entry.is_doubtful:
        return _why_unconfirmed(core, _named(entry.request.tag))
    if not entry.request.expects_reply:
        return "its last byte had not left the port yet"
    if entry.is_answered():
        return "the reply came just as the time ran out, so the watchdog is too short"
    return _what_came_instead(core, entry, now)


def _why_unconfirmed(core: Core, tag: str) -> str:
    if core.settings.tag_of is not None:
        return (
            f"it was written, but could not be confirmed, as {tag} still owed a reply. "
            "Ask again without urgent=True, which waits until it is back in step"
        )
    return (
        "it was written, but could not be confirmed, as the device was out of step. "
        "To ask again, first `await device.wait_for(DeviceState.READY)`"
    )


def _what_came_instead(core: Core, entry: Entry, now: float) -> str:
    reader, seen = core.reader, sighting(core, entry.mark)
    is_in_mid_frame = reader.is_arriving and reader.cutter.start >= entry.mark
    if entry.count:
        is_flowing = is_in_mid_frame or now < core.ledger.answered_at + core.settings.gap
        cure = ": check is_last, or else the watchdog is too short" if is_flowing else ""
        return _sentences(f"after {entry.count} frames, the reply had not ended{cure}", seen)
    if is_in_mid_frame:
        size = reader.cutter.end - reader.cutter.start
        return _sentences(f"after {size:,} bytes, {_STILL_ARRIVING}", _discarded(core, entry.mark))
    if seen:
        return seen
    if reader.cutter.end > entry.mark:
        if reader.event_at >= entry.made_at:
            return "all that came was an event"
        is_for_another = core.ledger.answered_at >= entry.made_at
        return f"all that came was {'the reply to another request' if is_for_another else 'empty'}"
    if not core.link.has_answered and (greeting := _discarded(core, 0)):
        return f"nothing was received after the request. Before that, {greeting}"
    return "nothing was received"


def sighting(core: Core, since: float) -> str:
    """Describe the bytes after position `since` that were discarded, or have made no frame yet."""
    return _sentences(_discarded(core, since), _unfinished(core, since))


def _discarded(core: Core, since: float) -> str:
    last = core.ledger.last_discard
    if last is None or last[0] <= since:
        return ""
    data, fate = last[1].data, last[1].fate
    hint = " (size_of or check turned it away)" if fate is Fate.GARBAGE else ""
    return f"{shown(core, data)} came, but {fate.value}{hint}"


def _unfinished(core: Core, since: float) -> str:
    cutter = core.reader.cutter
    if cutter.start == cutter.end or cutter.end <= since:
        return ""
    pending = shown(core, cutter.peek(cutter.start, min(cutter.end - cutter.start, 4096)))
    return f"{pending} came, but made no frame: {cutter.expectation}"


def why_not_ready(core: Core, now: float) -> str:
    link = core.link
    if link.phase is CUT:
        return link.outage
    if link.phase is not OPEN:
        return f"the device is offline: {link.outage}"
    if core.ledger.is_out_of_step:
        return _why_owed(core, core.ledger.lanes[None][0], now)
    if link.needs_on_connect:
        return SLOW_ON_CONNECT
    return "a write has not ended"


def why_hopeless(core: Core) -> str | None:
    """Why no wait can bring the device back in step, if that is so."""
    link, policy = core.link, core.settings.policy
    if link.phase is CUT:
        return link.outage
    if link.phase is not OPEN or policy.probe is not None or not core.ledger.is_out_of_step:
        return None
    lane = core.ledger.lanes[None]
    may_expire = policy.lost_after != inf or lane[0].forget_at is not None
    if may_expire or not any(map(_is_endless, lane)):
        return None
    return (
        "an unknown amount is owed, which waiting cannot clear. Either an exchange ended while a "
        "send with no is_last was unanswered (if it is never answered, call x.done()), or a "
        f"connection ended in mid-frame, or require_resync() was called. {_CHOICES}"
    )


def _is_endless(entry: Entry) -> bool:
    """True for a debt that no frame can pay, since nothing says where its reply ends."""
    is_open_ended = entry.request.expects_reply and entry.request.is_last is None
    return entry.debt is not None and is_open_ended and entry.forget_at is None


def why_refused(core: Core, tag: Hashable, now: float) -> str | None:
    """Why a request for this tag fails at once, if it does."""
    ledger = core.ledger
    if ledger.rests.is_resting(tag, now):
        losses = ledger.rests[tag]
        return (
            f"{_named(tag)} has lost {losses.in_a_row} replies in a row, and rests for another "
            f"{losses.rest_until - now:.3g} s. Is that unit there, and switched on?"
        )
    if ledger.rests.is_next_loss_a_rest(tag) and (first := ledger.first_of(tag)) and first.debt:
        # Waiting out `lost_after` would stall a task that scans the bus, only to fail then.
        return (
            f"{_named(tag)} has lost {ledger.rests[tag].in_a_row} replies in a row, and rests "
            "while another is missing. Is that unit there, and switched on?"
        )
    if ledger.is_stuck(tag, now):
        return f"for {_named(tag)}, {_why_owed(core, ledger.lanes[tag][0], now)}"
    return None


def _named(tag: Hashable) -> str:
    """A driver can have its tags called "unit 8", by giving them a class with a `__str__`."""
    return f"tag {tag!r}" if type(tag).__module__ == "builtins" else str(tag)


def _why_owed(core: Core, entry: Entry, now: float) -> str:
    seen = sighting(core, entry.mark)
    if entry.request.is_probe:
        advice = (
            "the marker was not answered: the device is switched off, or is busy for longer than "
            "recover_timeout, or does not know the probe"
        )
        return _sentences(advice, seen)
    what = "echo of" if entry.awaits_echo else "reply to"
    age = now - (entry.made_at if entry.written_at is None else entry.written_at)
    owed = f"the {what} an earlier request is still owed, after {age:.3g} s"
    is_of_exchange = entry.request.conversation is not None and not entry.count
    cure = "If that send of an exchange is never answered, call x.done()" if is_of_exchange else ""
    return _sentences(owed, seen, cure, _CHOICES)


def _sentences(*parts: str) -> str:
    return ". ".join(filter(None, parts))
