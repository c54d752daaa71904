r"""The outbox holds what waits to be written, and says when the wire is free for it.

A write waits while an unexplained frame is arriving, since the reply would be glued to that frame.
It goes once the frame has ended, or has been silent for `gap`:

    device   ..EV..T 2..1\n                device   \0
    us          request ...|write          us         request ...|write
                                                      |-- gap --|

A half-duplex wire needs more care, since two that talk at once destroy both frames. A request whose
caller has gone still draws its reply, so the wire stays in use until that has ended:

    unit                     reply....
    us       request  x                  |pause| next request
                      ^ cancelled
"""

from __future__ import annotations

from collections import deque
from math import inf

from trio_commands.devices._protocol.entries import Entry
from trio_commands.devices._protocol.ledger import Ledger
from trio_commands.devices._protocol.reader import Reader
from trio_commands.devices._protocol.vocabulary import Settings

# How many cancelled requests a half-duplex wire keeps track of. Only an exchange that sent ahead
# leaves more, and its requests all have one deadline.
MOST_CANCELLED = 8


class Outbox:
    def __init__(self, settings: Settings, *, spacing: float) -> None:
        self.waiting: deque[Entry] = deque()
        self.writing: Entry | None = None
        self.last_write: Entry | None = None  # On this connection.
        # The first 1 KiB of recent writes, so that errors can hide a password that is echoed.
        self.recent_writes: deque[bytes] = deque(maxlen=16)
        self.deadline = inf  # When a write that is held may go.
        self._gap = max(settings.gap, spacing)
        self._spacing = spacing
        self._held_since: float | None = None

    @property
    def is_confirmed(self) -> bool:
        """Whether a reply has shown that the last write arrived."""
        last = self.last_write
        return last is None or (last.count > 0 and not last.is_behind)

    def note_connected(self) -> None:
        self.last_write = None

    def add(self, entry: Entry) -> None:
        self.waiting.append(entry)

    def remove(self, entry: Entry) -> None:
        self.waiting.remove(entry)
        if not self.waiting:
            self._held_since, self.deadline = None, inf

    def start_write(self, now: float, talker: Reader | None, not_before: float) -> Entry | None:
        """The entry to write now, or None if the wire is not free before `deadline`.

        `talker` is the reader, if it holds an unfinished frame that no earlier request explains.
        `not_before` is the end of a half-duplex wire's pause between frames.
        """
        is_in_doubt = talker or self._spacing or now < not_before
        if is_in_doubt and now < (free_at := self._free_at(now, talker, not_before)):
            self.deadline = free_at
            return None
        self._held_since, self.deadline = None, inf
        self.writing = self.last_write = entry = self.waiting.popleft()
        self.recent_writes.append(entry.request.data[:1024])
        return entry

    def end_write(self) -> Entry:
        assert self.writing is not None
        written, self.writing = self.writing, None
        return written

    def on_timer(self, now: float) -> None:
        if now >= self.deadline:
            self.deadline = inf

    def _free_at(self, now: float, talker: Reader | None, not_before: float) -> float:
        """When the first waiting write may go.

        Under `Silence`, writes must be far enough apart to be separate frames. An unfinished frame
        holds a write until it has been silent for `gap`. But if events keep coming, or an urgent
        write waits, the hold lasts for at most `gap` in all.
        """
        last = self.last_write
        if self._spacing and last and now < (apart_at := (last.written_at or 0) + self._spacing):
            return apart_at
        since = self._held_since = now if self._held_since is None else self._held_since
        if talker is None:
            return min(not_before, since + self._gap)
        # Neither endless events nor endless noise may keep a stop waiting.
        is_pressed = talker.event_at >= since or any(e.request.is_urgent for e in self.waiting)
        return (min(since, talker.heard_at) if is_pressed else talker.heard_at) + self._gap


class SharedWire:
    """When a half-duplex wire is next free. That is a device with `tag_of` and `concurrency=1`.

    An ordinary request waits until `free_at`, before its watchdog starts. The wire counts as busy
    for at most `recover_timeout`, so that a unit that babbles cannot block it for ever. An urgent
    request waits only within its `start_within`, and then until `next_frame_at`.
    """

    def __init__(self, settings: Settings) -> None:
        self.free_at = -inf
        # `delay_before_next` after the last byte, but at most `gap`. Even an urgent write waits for
        # this.
        self.next_frame_at = -inf
        self._settings = settings
        self._cancelled = deque[Entry](maxlen=MOST_CANCELLED)  # Their replies may be on the way.
        self._pause = 0.0
        self._busy_since = self._busy_until = -inf

    def note_abandoned(self, entry: Entry, now: float) -> None:
        if _may_draw_a_reply(entry, now):
            self._cancelled.append(entry)
            self._busy_since = now

    def update(self, now: float, last: Entry | None, ledger: Ledger, reader: Reader) -> bool:
        """Work out `free_at` again. True if it has changed, and the scheduler must be told."""
        if now > self._busy_until:
            self._busy_since = now
        if last is not None:
            self._busy_since = max(self._busy_since, last.made_at)
            if last.request.pause_after is not None:
                self._pause = last.request.pause_after
        self._busy_until = self._quiet_at(last, ledger, reader)
        while self._cancelled and not _may_draw_a_reply(self._cancelled[0], now):
            self._cancelled.popleft()
        for entry in self._cancelled:
            if _may_draw_a_reply(entry, now):
                self._busy_until = max(self._busy_until, entry.deadline)
        earlier = self.free_at
        self.free_at = min(self._busy_until, self._busy_since + self._settings.recover_timeout)
        return self.free_at != earlier and max(self.free_at, earlier) > now

    def _quiet_at(self, last: Entry | None, ledger: Ledger, reader: Reader) -> float:
        """When the wire will have been quiet for `delay_before_next`, with no frame still arriving.

        Events may never stop. So while they come, only bytes that are or may be a reply count.
        """
        pause, gap = self._pause, self._settings.gap
        has_events = reader.event_at >= min(reader.heard_at, self._busy_since)
        last_byte_at = ledger.answered_at if has_events else reader.heard_at
        if last is not None and last.written_at is not None:
            last_byte_at = max(last_byte_at, last.written_at)
        self.next_frame_at = last_byte_at + min(pause, gap)
        is_in_mid_frame = reader.is_arriving and (ledger.debts or not has_events)
        return max(last_byte_at + pause, reader.heard_at + gap if is_in_mid_frame else -inf)


def _may_draw_a_reply(entry: Entry, now: float) -> bool:
    """True if a unit may still answer this cancelled request, so the wire must stay clear.

    That holds until the request would have timed out, or its reply has ended. Nothing marks the end
    of an open-ended reply, so its first frame counts as the end.
    """
    has_ended = entry.debt is None or (entry.is_open_ended and entry.count > 0)
    return now < entry.deadline and not has_ended
