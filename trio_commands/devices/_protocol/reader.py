r"""The reader turns bytes into frames, garbage and echoes. It knows nothing of who asked for what.

Every byte that arrives has a *position* in the stream, and each frame is handed on with the
position of its first byte. That is how the ledger tells a frame that began before a request was
written, which cannot answer it.

The hard part is a frame that has begun and then stops. It may be noise, or an event that stalls,
and only its end can tell:

    device   \0 ........... RING\n          noise, and then an event
    device   RI ........... NG\n            one event
                |-- gap --|
                          ^ a cut point

So the reader keeps the bytes, and notes a *cut point*. A frame that ends is tested for being an
event as a whole, and then from each of its cut points. There are only two kinds of cut point: a
silence of `gap`, and our own echo. A silence counts only if it was observed, by looking after `gap`
and finding nothing, since bytes also seem late when it is our own loop that was busy.

If a request is written during such a silence, the bytes so far are the frame's *head*. Should the
frame prove to be no event, the head was noise, and the rest may be the reply.

These cases remain, in which the bytes do not say what they are:

- If a frame stalls for `gap`, its second part may look like an event, and is then taken for one.
- That second part can pass for a reply: under `Silence`; if the frame was unasked and `is_event`
  does not take it; if the frame began before the connection did; or if the part holds a whole frame
  that passes `check`.
- Noise that comes less than `gap` before an event or a banner is glued to it, and so hides it. A
  banner is also hidden if the device reboots in the middle of an echo, or of a `Sized` frame that
  has no `check`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from math import inf
from typing import NamedTuple

from trio_commands.devices._protocol.cutters import Piece
from trio_commands.devices._protocol.echo import Echo, Echoes
from trio_commands.devices._protocol.entries import Entry
from trio_commands.devices._protocol.framing import cutter_for
from trio_commands.devices._protocol.vocabulary import Settings

PIECES_AT_ONCE = 256
MOST_CUT_POINTS = 32  # Each costs a call of `is_event`, when the frame ends.


class Unasked(NamedTuple):
    """An event or a banner, which begins `offset` bytes into its frame."""

    offset: int
    is_banner: bool


class Reader:
    def __init__(self, settings: Settings) -> None:
        self.cutter = cutter = cutter_for(settings.framing)
        self.echoes = Echoes()
        # What has arrived, and has yet to be handed on.
        self.backlog: Iterator[Piece | Echo | None] | None = None
        self.deadline = inf  # When the unfinished frame will have been silent for long enough.
        self.heard_at = self.event_at = -inf
        self.began_at = -inf  # When the first byte of the unfinished frame came.
        self.head_end = 0  # The position at which the latest head ends.
        self.has_unasked = bool(settings.is_event or settings.is_reset)
        tests = (settings.is_reset, True), (settings.is_event, False)
        self._tests = [(test, is_banner) for test, is_banner in tests if test is not None]
        self._patience = cutter.spacing or settings.gap
        self._silent_at = 0  # The position at which the last silence was observed.
        self._cut_points: deque[int] = deque(maxlen=MOST_CUT_POINTS)
        self._is_at_echo = False

    # From bytes to pieces

    def feed(self, data: bytes, now: float) -> None:
        cutter, echoes = self.cutter, self.echoes
        if cutter.start == cutter.end:
            self.began_at = now
        self.heard_at, self.deadline = now, inf
        may_echo = echoes.expected or echoes.held
        self.backlog = self._without_echoes(data) if may_echo else cutter.cut(data)

    def take_some(self, now: float) -> Iterator[Piece | Echo]:
        """Yield a part of the backlog. A flood must not keep other tasks from running."""
        assert self.backlog is not None
        for count, piece in enumerate(self.backlog, 1):
            if piece is None:
                return
            if not self._is_at_echo:
                self.began_at = now
            yield piece
            if count == PIECES_AT_ONCE:
                return
        self.backlog = None
        if self.cutter.start < self.cutter.end != self._silent_at:
            self.deadline = self.heard_at + self._patience

    def _without_echoes(self, data: bytes) -> Iterator[Piece | Echo | None]:
        for item in self.echoes.split(data):
            if isinstance(item, bytes):
                yield from self.cutter.cut(item)
            else:
                self._is_at_echo = True
                yield item
                self._is_at_echo = False

    def find_unasked(self, start: int, frame: bytes, now: float) -> Unasked | None:
        r"""The banner or event that this frame is, or that it ends with from one of its cut points.

        Banners are tested first, since an event that a reboot has cut short still looks like one:

            device   EVT t=2 ... gap ... BOOT\n        as a whole, this frame would pass `is_event`
        """
        offsets = [0]
        if self.last_cut_point > start:
            offsets += [at - start for at in self._cut_points if start < at < start + len(frame)]
        for test, is_banner in self._tests:
            for offset in offsets:
                if test(frame[offset:]):
                    self.event_at = now
                    return Unasked(offset, is_banner)
        return None

    # The unfinished frame

    @property
    def has_unfinished(self) -> bool:
        """True if a frame has begun and not ended.

        It is False during a backlog, since the cutter may then hold whole frames too.
        """
        self.cutter.recount()
        return self.cutter.start < self.cutter.end and (self.backlog is None or self._is_at_echo)

    @property
    def is_arriving(self) -> bool:
        """True if a frame has begun, and no silence has been observed since its latest byte."""
        return self.cutter.start < self.cutter.end != self._silent_at

    @property
    def is_stalled(self) -> bool:
        """True if a frame has begun, and a silence has been observed since its latest byte."""
        return self.cutter.start < self.cutter.end == self._silent_at

    @property
    def last_cut_point(self) -> int:
        return self._cut_points[-1] if self._cut_points else 0

    def may_hold_reply(self, entry: Entry, begun_by: float) -> bool:
        """Whether the unfinished frame may hold a reply to this entry that began in time."""
        has_begun = max(self.cutter.start, entry.mark) < self.cutter.end
        return has_begun and self.began_at <= begun_by and entry.forget_at is None

    def note_silence(self) -> None:
        """The `deadline` has passed, and all that had arrived by then has been fed."""
        self._silent_at, self.deadline = self.cutter.end, inf
        self._add_cut_point()
        self.backlog = self.cutter.after_silence()

    def look_past_false_start(self) -> None:
        """Search the unfinished frame for a good one now, as the connection is about to end.

        The search stops where it would have paused to let other tasks run.
        """
        self.backlog = takewhile(bool, self.cutter.after_silence())

    def set_head_aside(self) -> None:
        self._add_cut_point()
        self.head_end = self.cutter.end

    def head_size(self, start: int, frame: bytes) -> int:
        """How many of this frame's first bytes are a head, or 0 if it has none."""
        size = self.head_end - start
        return size if self.cutter.finds_ends and 0 < size < len(frame) else 0

    def drop_unfinished(self) -> tuple[int, bytes]:
        """Drop the unfinished frame. Returns its position, and enough of its bytes for a log."""
        cutter = self.cutter
        dropped = cutter.start, cutter.peek(cutter.start, 4096)
        cutter.drop_to(cutter.end)
        self.deadline = inf
        return dropped

    def find_prompt(self, prompt: bytes) -> int | None:
        """A prompt is a frame with no end, so it is looked for in the unfinished one."""
        start = max(self.cutter.start, self.head_end)
        is_there = self.backlog is None and self.cutter.peek(start, len(prompt)) == prompt
        return start if is_there else None

    def hang_up(self) -> None:
        self.backlog, self._is_at_echo = None, False
        self.echoes.drop_held()

    def _add_cut_point(self) -> None:
        if self.cutter.finds_ends and self.cutter.end not in self._cut_points:
            self._cut_points.append(self.cutter.end)
