"""What can be told of a frame that has begun and not ended. No I/O here.

Its bytes may be the start of a reply, the start of an event, noise, or noise and then either. The
core asks here, and acts on the answer.
"""

from __future__ import annotations

from collections import deque
from math import inf

from trio_commands.devices._protocol.framing import Cutter
from trio_commands.devices._protocol.ledger import Request

SHORT_NOISE = 4
MOST_SEAMS = 32  # Each costs a call of `is_event`, when the frame ends.


class Unfinished:
    """The bytes that the cutter holds. A *seam* in them is where noise may end and a frame begin.

    The core sets the times itself, since it must for every chunk, and most chunks end a frame.
    """

    def __init__(self, cutter: Cutter, gap: float) -> None:
        self.began_at = self.heard_at = -inf  # When its first byte came, and the last of any frame.
        self.head_end = 0  # The position before which it is noise, unless it proves an event.
        self.stalled_end = 0  # Where it ended when the cutter was last told of a silence.
        self._seams: deque[int] = deque(maxlen=MOST_SEAMS)
        self._cutter = cutter
        self._gap = gap

    def is_silent(self, now: float) -> bool:
        return now >= self.heard_at + self._gap

    @property
    def stalls_at(self) -> float:
        """When the cutter is to be told of a silence."""
        cutter = self._cutter
        patience = cutter.spacing or (self._gap if cutter.minds_gap else inf)
        is_new = cutter.start < cutter.end and cutter.end != self.stalled_end
        return self.heard_at + patience if is_new else inf

    def note_more(self, now: float, *, is_reply_due: bool) -> None:
        """Call this before the cutter is given more of it."""
        is_short = self._cutter.end - self._cutter.start <= SHORT_NOISE
        if self.is_silent(now) or (is_short and not is_reply_due):
            self.add_seam()

    def add_seam(self) -> None:
        if self._cutter.finds_ends and self._cutter.end not in self._seams:
            self._seams.append(self._cutter.end)

    def seams_in(self, start: int, frame: bytes) -> list[int]:
        """As offsets in a frame that has now ended."""
        if not self._seams or self._seams[-1] <= start:
            return []
        return [at - start for at in self._seams if start < at < start + len(frame)]

    def may_answer(self, debt: Request, due: float) -> bool:
        """Whether it may hold a reply that began in time, if only behind a head."""
        cutter = self._cutter
        has_begun = max(cutter.start, debt.mark) < cutter.end and self.began_at <= due
        return has_begun and debt.forget_at is None

    @property
    def shifts_later_frames(self) -> bool:
        """Whether, if it is no real frame, the framing will never find its way by itself."""
        return not (self._cutter.finds_ends or self._cutter.minds_gap or self._cutter.spacing)
