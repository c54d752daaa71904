"""Putting what the core has seen into words: what came, and the cure that fits it.

Requests can hold passwords, so their bytes are never shown here, nor is an echo of them.
"""

from __future__ import annotations

from collections.abc import Iterable
from math import inf

from trio_commands.devices._protocol.core import Core
from trio_commands.devices._protocol.errors import preview
from trio_commands.devices._protocol.ledger import QUEUED, Request
from trio_commands.devices._protocol.vocabulary import Fate, Link, TagState

_CHOICES = (
    "If the reply may never come, choose resync=AwaitReply(lost_after=...), Marker(...), "
    "Reconnect() or Tagged(), or call device.assume_in_sync(). A command that must go out "
    "regardless takes urgent=True, or belongs in on_close"
)
SLOW_ON_CONNECT = "on_connect has not ended: raise recover_timeout"
SHORTEST_SECRET = 4  # A shorter request is not looked for in what comes back.
LEAST_OVERLAP = 6  # Of a longer one, this many bytes in a row are taken for an echo.


def shown(core: Core, data: bytes) -> str:
    """Bytes that came, for a log or an error."""
    request = core.last_write
    if request is not None and core.settings.echo and request.awaits_echo:
        return f"{len(data)} bytes, which may be a damaged echo"
    start = data[:64]  # More than a preview has.
    masked = _without_echoes(start, core.recent_writes)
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


def why_unanswered(core: Core, request: Request) -> str:
    if request.stage is QUEUED or request.went_nowhere:
        obstacle = "another write had not ended" if core.writing else "the device kept talking"
        return f"it was not written, as {obstacle}{_unfinished(core, 0, '. ')}"
    if request.written_at is None:
        return "the device did not take the whole write in time"
    if request.awaits_echo:
        return "its echo never came: check the wiring, or leave out echo=True"
    if request.is_behind or request.is_doubtful:
        return (
            "it was written, but could not be confirmed, as the device was out of step. "
            "To ask again, first `await device.wait_for(DeviceState.READY)`"
        )
    if not request.expects_reply:
        return "its last byte had not left the port yet"
    seen = sighting(core, request.mark)
    if request.count:
        return f"after {request.count} frames, the reply had not ended{seen and '. ' + seen}"
    if not seen and core.cutter.end > request.mark:
        return "all that came was an event, an empty frame, or the reply to another request"
    return seen or "nothing was received"


def sighting(core: Core, since: float) -> str:
    """What has come after this position of the stream, and was of no use."""
    turned_away = ""
    if core.last_discard is not None and core.last_discard[0] > since:
        report = core.last_discard[1]
        turned_away = f"{shown(core, report.data)} came, but {report.fate.value}"
        if report.fate is Fate.GARBAGE:
            turned_away += " (size_of or check turned it away)"
    return turned_away + _unfinished(core, since, ". " if turned_away else "")


def _unfinished(core: Core, since: float, joint: str) -> str:
    cutter = core.cutter
    if cutter.start == cutter.end or cutter.end <= since:
        return ""
    pending = shown(core, cutter.peek(cutter.start, min(cutter.end - cutter.start, 4096)))
    return f"{joint}{pending} came, but made no frame: {cutter.expectation}"


def why_not_ready(core: Core, now: float) -> str:
    if core.link is Link.CUT:
        return core.outage
    if core.link is not Link.OPEN:
        return f"the device is offline: {core.outage}"
    if core.is_out_of_step:
        return _why_owed(core, core.ledger.lanes[None][0], now)
    if core.needs_on_connect:
        return SLOW_ON_CONNECT
    return "a write has not ended"


def why_hopeless(core: Core) -> str | None:
    """Why no wait can bring the device back in step, if that is so."""
    if core.link is Link.CUT:
        return core.outage
    if core.link is not Link.OPEN or core.has_marker or not core.is_out_of_step:
        return None
    lane = core.ledger.lanes[None]
    may_expire = core.ledger.lost_after != inf or lane[0].forget_at is not None
    if may_expire or not any(map(_is_endless, lane)):
        return None
    return (
        "an unknown amount is owed, which waiting cannot clear: an exchange was cut "
        f"short with no is_last, or a connection ended in mid-frame. {_CHOICES}"
    )


def _is_endless(debt: Request) -> bool:
    is_open_ended = debt.expects_reply and debt.is_last is None
    return debt.owed_since != inf and is_open_ended and debt.forget_at is None


def why_refused(core: Core, tag: object, now: float) -> str | None:
    """Why a request for this tag fails at once, if it does."""
    state = core.ledger.state_of(tag, now)
    if state is TagState.RESTING:
        losses = core.ledger.losses[tag]
        return (
            f"tag {tag!r} has lost {losses.in_a_row} replies in a row, and rests for another "
            f"{losses.rest_until - now:.3g} s. Is that unit there, and switched on?"
        )
    if state is TagState.STUCK:
        return f"for tag {tag!r}, {_why_owed(core, core.ledger.lanes[tag][0], now)}"
    return None


def _why_owed(core: Core, debt: Request, now: float) -> str:
    seen = sighting(core, debt.mark)
    if debt.is_probe:
        return f"the marker was not answered: check the probe, or raise recover_timeout. {seen}"
    what = "echo of" if debt.awaits_echo else "reply to"
    age = now - (debt.made_at if debt.written_at is None else debt.written_at)
    owed = f"the {what} an earlier request is still owed, after {age:.3g} s"
    return ". ".join(filter(None, (owed, seen, _CHOICES)))
