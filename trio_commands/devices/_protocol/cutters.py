"""Cutting bytes into frames. The frames are the same however the bytes arrive."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush
from itertools import chain
from typing import Protocol, runtime_checkable

from trio_commands.devices._protocol.errors import FramingError, preview

MAX_FRAME = 2**20
# Skipped bytes are handed on in runs of up to this many. One piece for each byte would make noise
# far slower to handle than frames.
GARBAGE_RUN = 16
# Past this many bytes, a user's decoder is not asked for `pending` after each read.
LONG_FRAME = 256
MOST_UNMEASURED = 32  # Starts of unknown size that a search for a good frame may pass.
MOST_CHECKED = 100_000  # Bytes that may be checked before other tasks get to run.
MEASURING_COST = 16  # A call of `size_of` counts as checking this many bytes.
Piece = tuple[int, bytes, bool]  # Where it starts in the stream, its bytes, and if it is a frame.
Pieces = Iterator[Piece | None]  # None says: this is taking long, so let other tasks run.
SizeOf = Callable[[bytearray], int | None]


class Decoder(Protocol):
    """The framing state of one connection, for a `Framing` of your own."""

    @property
    def pending(self) -> bytes:
        """The bytes of an unfinished frame."""

    def feed(self, data: bytes) -> Iterable[bytes]:
        """Take more bytes, and yield the frames that they complete.

        Args:
            data: Any piece of the stream.

        Raises:
            FramingError: The bytes make no sense. The device then drops the connection.
        """


@runtime_checkable
class Framing(Protocol):
    """How payloads go onto a wire, and frames come off it.

    A framing whose frames can be longer than 64 MiB needs an attribute `max_frame`, which is the
    most bytes that one may have. The decoder itself must refuse a longer frame.
    """

    def encode(self, payload: bytes) -> bytes:
        """The bytes to write.

        Args:
            payload: What the user gave to `request` or `send`.
        """

    def decoder(self) -> Decoder:
        """A fresh `Decoder`."""


class Cutter:
    """A `Decoder` that also tells where in the stream each frame began, and what it skipped.

    `start` is the position of the first byte that is not yet cut, and `end` follows the last. All
    that one `cut` gives must be taken before the next.
    """

    expectation = "the framing found no whole frame in them"
    # True if a frame's end is found even when reading began in the middle of the frame.
    finds_ends = False
    has_empty_frames = False
    minds_gap = False  # Whether `after_silence` is due after the device's `gap`.
    spacing = 0.0  # The silence that ends a frame, if one does.

    def __init__(self, max_frame: int) -> None:
        self.max_frame = max_frame
        self.start = self.end = 0
        self.show: Callable[[bytes], str] = preview  # How an error quotes what came.
        self._buffer = bytearray()

    @property
    def pending(self) -> bytes:
        return bytes(self._buffer)

    @property
    def can_be_shifted(self) -> bool:
        """True if one stray byte can spoil all later frames, as under `Sized` with no `check`."""
        return not (self.finds_ends or self.minds_gap or self.spacing)

    def feed(self, data: bytes) -> Iterator[bytes]:
        return (piece for _, piece, is_frame in filter(None, self.cut(data)) if is_frame)

    def cut(self, data: bytes) -> Pieces:
        self._buffer += data
        self.end += len(data)
        return self._pieces()

    def after_silence(self) -> Pieces:
        """The pieces that can be cut now that the unfinished frame has stalled."""
        return iter(())

    def recount(self) -> None:
        """Bring `start` up to date. Only a `ForeignCutter` lets it lag."""

    def peek(self, at: int, count: int) -> bytes:
        return bytes(self._buffer[at - self.start : at - self.start + count])

    def drop_to(self, position: int) -> None:
        """Begin the next frame there."""
        self._take(0, skip=position - self.start)

    def _pieces(self) -> Pieces:
        raise NotImplementedError

    def _take(self, size: int, skip: int = 0, *, is_frame: bool = True) -> Piece:
        piece = self.start, bytes(self._buffer[:size]), is_frame
        del self._buffer[: size + skip]  # O(1): a bytearray only moves its start.
        self.start += size + skip
        return piece

    def _too_long(self) -> FramingError:
        beginning = self.show(bytes(self._buffer[:64]))
        self._buffer.clear()  # The error's traceback would keep it alive.
        return FramingError(
            f"a frame that begins {beginning} is longer than "
            f"max_frame={self.max_frame}: check the framing, or raise max_frame"
        )


class DelimitedCutter(Cutter):
    finds_ends = True

    def __init__(self, delimiters: list[bytes], skip_empty: bool, max_frame: int) -> None:
        super().__init__(max_frame)
        self.expectation = f"a frame must end with {' or '.join(map(repr, delimiters))}"
        # Of (b"\r", b"\r\n"), the second would match only if both its bytes came in one read. So a
        # delimiter that holds another before its own last byte is not searched for.
        enders = [long for long in delimiters if not any(d in long[:-1] for d in delimiters)]
        self._search = re.compile(b"|".join(map(re.escape, enders))).search
        self._longest = max(map(len, enders))
        self.has_empty_frames = not skip_empty
        # Instead b"\r" ends the frame, and the *rest*, b"\n", is dropped if it comes next.
        self._rests = {
            ender: sorted(d[len(ender) :] for d in delimiters if d != ender and d.startswith(ender))
            for ender in enders
        }
        self._expected_rests: list[bytes] = []
        self._searched = 0  # No delimiter starts before this position, so none is searched twice.

    def drop_to(self, position: int) -> None:
        r"""If the dropped bytes end in half a delimiter, the other half is dropped when it comes.

        If `stray\r` is dropped, and then `\nreply\r\n` comes, the frame is `reply`.
        """
        if position == self.end and self._buffer:
            halves = ((d[:at], d[at:]) for d in self._rests for at in range(1, len(d)))
            self._expected_rests = sorted(b for a, b in halves if self._buffer.endswith(a))
        super().drop_to(position)

    def _pieces(self) -> Pieces:
        while self._buffer and not (self._expected_rests and self._awaits_rest()):
            match = self._search(self._buffer, max(0, self._searched - self.start))
            if match is None or match.start() > self.max_frame:
                self._searched = self.end - self._longest + 1
                if self._searched - self.start > self.max_frame or match is not None:
                    raise self._too_long()
                return
            size, ender = match.start(), bytes(match[0])
            self._expected_rests = self._rests[ender]
            piece = self._take(size, skip=len(ender))
            if size or self.has_empty_frames:
                yield piece

    def _awaits_rest(self) -> bool:
        """Drop the rest of a delimiter if it has come. True if more bytes are needed to tell."""
        for rest in self._expected_rests:
            if self._buffer.startswith(rest):
                self._take(0, skip=len(rest))
                break
            if rest.startswith(self._buffer):
                return True
        self._expected_rests = []
        return False


class SizedCutter(Cutter):
    r"""Cuts frames that say how long they are. With `check`, it also finds its way past noise.

    A frame that fails `check` loses its first byte, and the next byte is tried as a start. But
    noise can also look like the start of a long frame, which never ends:

        device   \x50 \x02. ... gap ...        `\x50` asks for 80 bytes, and `\x02.` is a good frame

    So after a silence, `after_silence` searches behind that *false start*. A device that streams
    events is never silent, and then only `max_frame` limits how long a false start holds frames up.
    """

    expectation = "size_of asks for more"

    def __init__(
        self, size_of: SizeOf, check: Callable[[bytes], object] | None, max_frame: int
    ) -> None:
        super().__init__(max_frame)
        self.minds_gap = check is not None
        self._size_of = size_of
        self._check = check
        self._size: int | None = None
        self._checked = 0  # Bytes, since other tasks last ran.
        self._scouted = 0  # Each start before this position has been measured.
        # Except these starts, for which `size_of` needed more bytes.
        self._unmeasured: list[int] = []
        # A heap of the end and the start of each frame that has been measured, and not yet checked.
        self._candidates: list[tuple[int, int]] = []

    def drop_to(self, position: int) -> None:
        super().drop_to(position)
        self._size = None

    def _pieces(self) -> Pieces:
        buffer, self._checked = self._buffer, 0
        garbage = b""
        while buffer:
            size = self._size = self._size or self._measure(buffer)
            if size is None or size > len(buffer):
                break
            self._size = None
            frame = bytes(buffer[:size])
            is_good = size and (self._check is None or self._passes_check(frame))
            if not is_good:
                garbage += self._take(1)[1]
            if garbage and (is_good or len(garbage) == GARBAGE_RUN or self._checked > MOST_CHECKED):
                yield self.start - len(garbage), garbage, False
                garbage = b""
                yield from self._breathe()
            if is_good:
                del buffer[:size]
                self.start += size
                yield self.start - size, frame, True
        if garbage:
            yield self.start - len(garbage), garbage, False

    def after_silence(self) -> Pieces:
        """Skip to the first good frame behind the unfinished one. No start is checked twice."""
        if not self.minds_gap:
            return
        self._checked = 0
        yield from self._scout()
        while self._candidates and self._candidates[0][0] <= self.end:
            end, start = heappop(self._candidates)
            if start > self.start and self._passes_check(self.peek(start, end - start)):
                self._size = None
                yield self._take(start - self.start, is_frame=False)
                yield from self._pieces()
                yield from self._scout()
            yield from self._breathe()

    def _breathe(self) -> Iterator[None]:
        """Yield None, to let other tasks run, if much has been checked since they last did."""
        if self._checked > MOST_CHECKED:
            self._checked = 0
            yield None

    def _scout(self) -> Iterator[None]:
        """For each byte after the first, measure the frame that would start there."""
        again = [start for start in self._unmeasured if start > self.start]
        self._scouted, self._unmeasured = max(self._scouted, self.start + 1), []
        at = again[0] if again else self._scouted
        rest = self._buffer[at - self.start :]
        for start in chain(again, range(self._scouted, self.end)):
            if len(self._unmeasured) == MOST_UNMEASURED:
                return
            del rest[: start - at]
            at, self._scouted = start, max(self._scouted, start + 1)
            if (size := self._measure(rest)) is None:
                self._unmeasured.append(start)
            elif size:
                heappush(self._candidates, (start + size, start))
            self._checked += MEASURING_COST
            yield from self._breathe()

    def _passes_check(self, frame: bytes) -> bool:
        assert self._check is not None
        self._checked += len(frame)
        try:
            return bool(self._check(frame))
        except Exception as error:
            raise FramingError(f"check raised {error!r} for {self.show(frame)}") from error

    def _measure(self, buffer: bytearray) -> int | None:
        """The size of the frame at the start of `buffer`: None if unknown, and 0 to skip a byte."""
        try:
            size = self._size_of(buffer)
        except Exception as error:
            raise FramingError(
                f"size_of raised {error!r} for {self.show(bytes(buffer[:64]))}"
            ) from error
        if size is not None and not (isinstance(size, int) and (size >= 0 or self._check)):
            raise FramingError(
                f"size_of gave {size!r} for {self.show(bytes(buffer[:64]))}: it must give the "
                "frame's whole length, None while that is unknown, or 0 if no frame starts there"
            )
        if 0 <= (len(buffer) if size is None else size) <= self.max_frame:
            return size
        if self._check is None:
            raise self._too_long()
        return 0


class SilenceCutter(Cutter):
    expectation = "the silence that ends a frame has not come"

    def __init__(self, seconds: float, max_frame: int) -> None:
        super().__init__(max_frame)
        self.spacing = seconds

    def _pieces(self) -> Pieces:
        if len(self._buffer) > self.max_frame:
            raise self._too_long()
        yield from ()

    def after_silence(self) -> Pieces:
        if self._buffer:
            yield self._take(len(self._buffer))


class DatagramCutter(Cutter):
    def _pieces(self) -> Pieces:
        piece = self._take(len(self._buffer))
        self.start = self.end = self.end + 1  # So that an empty one has a position of its own.
        yield piece


class ForeignCutter(Cutter):
    """Wraps a user's own `Decoder`, and works out the positions of frames from its `pending`."""

    def __init__(self, framing: Framing) -> None:
        super().__init__(getattr(framing, "max_frame", MAX_FRAME))
        self._framing = framing
        self._decoder = framing.decoder()

    def cut(self, data: bytes) -> Pieces:
        arrival = self.end
        self.end += len(data)
        return self._relay(data, arrival)

    def peek(self, at: int, count: int) -> bytes:
        return self._decoder.pending[at - self.start :][:count]

    def drop_to(self, position: int) -> None:
        rest = self.peek(position, self.end - position)
        self._decoder, self.start = self._framing.decoder(), position
        list(self._decoder.feed(rest) if rest else ())

    def _relay(self, data: bytes, arrival: int) -> Pieces:
        """Feed the decoder. A frame after the first is said to start where this read did.

        Its true start is later, but no mark can lie inside one read, so the ledger decides the
        same.
        """
        start = self.start
        for frame in self._decoder.feed(data):
            yield start, frame, True
            start = self.start = arrival
        # `pending` copies the unfinished frame. For a long one, a copy at each read is quadratic.
        if arrival - self.start <= LONG_FRAME:
            self.start = self.end - len(self._decoder.pending)

    def recount(self) -> None:
        self.start = max(self.start, self.end - len(self._decoder.pending))
