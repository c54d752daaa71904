"""Who gets each frame that the reader has cut. The first rule that fits wins.

1. If the frame starts with a prompt that an exchange waits for, the exchange gets the prompt. The
   rest of the frame goes on to the next rule.
2. A banner or an event, whole or from a cut point, goes to an exchange that claims it, or else to
   `device.events`.
3. The oldest entry that wants the frame gets it as a reply. If none does and the frame has a head,
   the head was noise, and the rest is offered instead.
4. Before our first write, the frame is kept as a greeting for `on_connect`.
5. The frame is discarded.

Bytes that are dropped in the middle of a reply of many frames fail its request, since the reply may
have lost a frame:

    device   a 1.5E+03   b 2.5E ... gap ... +03   OK
                         ^ dropped          ^ looks like an event
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from trio_commands.devices._protocol.echo import Echo
from trio_commands.devices._protocol.entries import OVER, Entry
from trio_commands.devices._protocol.ledger import Ledger
from trio_commands.devices._protocol.link import Link
from trio_commands.devices._protocol.outbox import Outbox
from trio_commands.devices._protocol.reader import Reader, Unasked
from trio_commands.devices._protocol.vocabulary import Action, Deliver, Fate, Report, Settings


class Sorter:
    """The half of the core that deals with what arrives."""

    def __init__(
        self,
        settings: Settings,
        actions: deque[Action],
        reader: Reader,
        outbox: Outbox,
        ledger: Ledger,
        link: Link,
        on_banner: Callable[[float], None],
    ) -> None:
        self._settings = settings
        self._actions = actions
        self._reader = reader
        self._outbox = outbox
        self._ledger = ledger
        self._link = link
        self._on_banner = on_banner
        self._is_watched = False
        self._is_testing = self._has_doubt = False

    def sort_some(self, now: float, *, is_watched: bool) -> None:
        """An error of the framing is raised. An error of a frame's test fails a request."""
        reader, self._is_watched = self._reader, is_watched
        for piece in reader.take_some(now):
            if isinstance(piece, Echo):
                self._note_echo(piece, now)
                continue
            start, data, is_frame = piece
            if is_frame:
                self._sort(start, data, now)
            else:
                self._drop(start, data, Fate.GARBAGE)
        if reader.cutter.start < reader.cutter.end:
            self._look_for_prompt(now)

    def put_off_doubt(self) -> bool:
        """Note a `require_resync` that a test of a frame has called. False if no test is running.

        That frame is sorted first, and only then does the ledger doubt what follows.
        """
        self._has_doubt = self._is_testing
        return self._has_doubt

    # The rules

    def _sort(self, start: int, frame: bytes, now: float, *, is_greeting: bool = False) -> None:
        reader, prompt = self._reader, self._ledger.prompt
        if prompt and frame.startswith(prompt) and self._offer_prompt(start, prompt, now):
            start, frame = start + len(prompt), frame[len(prompt) :]
            if not (frame or reader.cutter.has_empty_frames):
                return
        self._is_testing = True
        try:
            # A greeting was tested when it came, and `is_event` sees no frame twice.
            may_be_unasked = reader.has_unasked and not is_greeting
            if may_be_unasked and (unasked := reader.find_unasked(start, frame, now)):
                self._deliver(start, frame, unasked, now)
            elif not self._offer(start, frame, now, is_event=False):
                self._turn_away(start, frame, now)
        except Exception as error:
            self._ledger.note_untested(start, frame, error)
        finally:
            self._is_testing = False
        if self._has_doubt:
            self._has_doubt = False
            self._ledger.doubt_all(now)

    def _deliver(self, start: int, frame: bytes, unasked: Unasked, now: float) -> None:
        offset, event = unasked.offset, frame[unasked.offset :]
        if unasked.is_banner:
            self._on_banner(now)
        if offset:
            self._drop(start, frame[:offset], Fate.UNFINISHED)
        if not self._offer(start + offset, event, now, is_event=True):
            self._actions.append(Deliver(event))
            if self._is_watched:
                self._actions.append(Report(event, Fate.EVENT))

    def _offer(self, start: int, frame: bytes, now: float, *, is_event: bool) -> bool:
        if (entry := self._ledger.offer(start, frame, now, is_event=is_event)) is not None:
            self._note_taken(entry, frame)
        return entry is not None

    def _turn_away(self, start: int, frame: bytes, now: float) -> None:
        """Offer an unwanted frame without its head, or keep it as a greeting, or discard it."""
        ledger, has_written = self._ledger, self._outbox.last_write is not None
        if head := self._reader.head_size(start, frame):
            ledger.discard(start, frame[:head], Fate.UNFINISHED)
            if not self._offer(start + head, frame[head:], now, is_event=False):
                self._turn_away(start + head, frame[head:], now)
        elif has_written or not self._link.keep_greeting(start, frame):
            ledger.discard(start, frame, ledger.why_unwanted(start, frame, has_written=has_written))
            if self._reader.cutter.finds_ends:
                ledger.note_unwanted_frame(start, start + len(frame), self._reader.last_cut_point)

    def _note_taken(self, entry: Entry, frame: bytes) -> None:
        link = self._link
        if not link.has_answered or link.needs_probe:
            link.note_answer(entry, has_written=self._outbox.last_write is not None)
        if self._is_watched and entry.reply.frames and entry.reply.frames[-1] is frame:
            self._actions.append(Report(frame, Fate.REPLY, entry))

    def _drop(self, start: int, data: bytes, fate: Fate) -> None:
        self._ledger.discard(start, data, fate)
        self._ledger.note_hole(start + len(data))

    def _note_echo(self, echo: Echo, now: float) -> None:
        entry, mark = echo.entry, self._reader.cutter.end
        if echo.has_come and self._is_watched:
            self._actions.append(Report(entry.request.data, Fate.ECHO, entry))
        if entry.stage is not OVER:
            mark = self.place_mark(entry)
        self._ledger.note_echo(entry, mark, now, has_come=echo.has_come)

    # Prompts and greetings

    def _look_for_prompt(self, now: float) -> None:
        prompt = self._ledger.prompt
        start = self._reader.find_prompt(prompt) if prompt else None
        if prompt and start is not None and self._offer_prompt(start, prompt, now):
            self._reader.cutter.drop_to(start + len(prompt))

    def _offer_prompt(self, start: int, prompt: bytes, now: float) -> bool:
        if (entry := self._ledger.offer_prompt(start, prompt, now)) is not None:
            self._note_taken(entry, prompt)
        return entry is not None

    def greet(self, listener: Entry, now: float) -> None:
        """Sort the kept greeting again, now that a listener is there to take it."""
        for_on_connect = listener.request.is_from_on_connect
        for start, frame in self._link.take_greeting(for_on_connect=for_on_connect):
            self._sort(start, frame, now, is_greeting=True)
        self._look_for_prompt(now)

    def drop_greeting(self) -> None:
        for start, frame in self._link.take_greeting():
            self._ledger.discard(start, frame, Fate.STALE)

    # The unfinished frame

    def has_head(self, entry: Entry) -> bool:
        """True if this entry's reply would be glued to an unfinished event, or to noise."""
        return (
            entry.request.expects_reply
            and self._reader.has_unfinished
            and not self._ledger.explains_bytes_before(self._reader.cutter.end, entry)
        )

    def place_mark(self, entry: Entry) -> int:
        """The entry's mark: the position from which a frame can answer it.

        This is called as its write begins or, with `echo`, when its echo comes. A stalled frame may
        be in the way. If that could yet become an event or a late reply, it is kept as a head.
        Otherwise it can only be noise, and is dropped.
        """
        reader, cutter = self._reader, self._reader.cutter
        is_cut_point = cutter.start < cutter.end and (reader.is_stalled or self._settings.echo)
        if is_cut_point and self.has_head(entry):
            if reader.has_unasked or self._ledger.debts:
                reader.set_head_aside()
            else:
                self.drop_unfinished()
        return cutter.end

    def drop_unfinished(self) -> None:
        if self._reader.has_unfinished:
            self._ledger.discard(*self._reader.drop_unfinished(), Fate.UNFINISHED)

    def drop_half_a_reply(self) -> None:
        """Drop a stalled frame, if the framing could not find the start of the next one behind it.

        Under `Sized` with no `check`, half of a lost reply would be filled up with the next reply.
        """
        if self._reader.cutter.can_be_shifted and self._reader.is_stalled:
            self.drop_unfinished()

    def drop_if_misaligned(self, timed_out: Entry) -> None:
        """Drop the unfinished frame if bytes came while this request waited, and all were useless.

        If they made no reply and no event, the cutter has probably lost track of where frames
        start.
        """
        reader, ledger, mark = self._reader, self._ledger, timed_out.mark
        has_discarded = ledger.last_discard is not None and ledger.last_discard[0] > mark
        has_heard = has_discarded or reader.cutter.start < mark < reader.cutter.end
        is_of_no_use = max(ledger.answered_at, reader.event_at) <= timed_out.made_at
        if reader.cutter.can_be_shifted and has_heard and is_of_no_use:
            self.drop_unfinished()
