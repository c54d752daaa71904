r"""Cutting an instrument's bytes into replies. No I/O here.

A reply ends at the first terminator that is outside a block. A block may hold any bytes, so it
announces its length: `#`, a digit that counts the digits of the length, and then those digits.

    1;:CURV #15ab\ncd\n            two answers, of which the second has a header and a block
            ^^^     ^ the end of the block
            1 digit, 5 bytes

A block can begin only where a value can: at the start of an answer, after a header of one word, or
after a comma. Where the bytes cannot be understood, the reply gets a `problem`, and ends at the
next terminator. More of it may follow, so whoever receives it must get back in step.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from trio_commands.devices import FramingError

LONGEST_REPLY = 256 * 2**20
LONGEST_HEADER = 256
BASES = {b"#H": 16, b"#Q": 8, b"#B": 2}
PADDING = b"\r\n\0"
_UP_TO_A_VALUE = rb"(?:(?:^|;) *(?:[^\s;,\"#]+ +)?|, *)"
_BEFORE_A_VALUE = re.compile(_UP_TO_A_VALUE + rb"\Z")
_OPENING_QUOTE = re.compile(_UP_TO_A_VALUE + b'"')
_BLOCK_HEADER = re.compile(rb"#([1-9])(\d{0,9})")
_AFTER_A_BLOCK = re.compile(rb"[\r\0 ]*(?:[;,]|\Z)")


class Reply(bytes):
    """A reply without its terminator, and what was found in it."""

    answers = 1
    blocks: Sequence[slice] = ()
    problem: str | None = None


class Replies:
    """The `Framing` of an instrument."""

    max_frame = LONGEST_REPLY

    def __init__(self, terminator: bytes, *, block_terminator: bool) -> None:
        self._settings = terminator, block_terminator
        self._latest = self.decoder()

    @property
    def is_waiting_after_a_block(self) -> bool:
        return self._latest.is_waiting_after_a_block

    def encode(self, payload: bytes) -> bytes:
        return payload + self._settings[0]

    def decoder(self) -> ReplyDecoder:
        self._latest = ReplyDecoder(*self._settings)
        return self._latest


class ReplyDecoder:
    """It never goes back over what it has passed, and does not look inside a block."""

    def __init__(self, terminator: bytes, block_terminator: bool) -> None:
        self._terminator = terminator
        self._block_terminator = block_terminator
        self._specials = terminator[-1:] + b'"#'
        self._find_special = re.compile(b"[%s]" % re.escape(self._specials)).search
        self._buffer = bytearray()
        self._begin_reply()

    def _begin_reply(self) -> None:
        self._at = self._text_start = 0  # How far we have looked, and where the last block ended.
        self._answers, self._blocks = 1, list[slice]()
        self._is_in_string = False
        self._problem: str | None = None

    @property
    def pending(self) -> bytes:
        return bytes(self._buffer)

    @property
    def is_waiting_after_a_block(self) -> bool:
        return bool(self._blocks) and self._text_start == len(self._buffer)

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while self._pass_padding() and (end := self._find_end()) is not None:
            if reply := self._take(end):
                yield reply
        self._refuse_if_too_long(len(self._buffer))

    def _pass_padding(self) -> bool:
        """True if a reply has begun. Padding that was kept would look like an unfinished one."""
        buffer = self._buffer
        while buffer and buffer[0] in PADDING:
            del buffer[0]
        return bool(buffer)

    def _find_end(self) -> int | None:
        """Where the reply ends. `_at` is then just past its terminator."""
        buffer, plain_end = self._buffer, self._end_of_plain_text()
        while self._at <= len(buffer):
            if self._blocks and not self._block_terminator:
                return self._at
            found = self._find_special(buffer, max(self._at, plain_end))
            at = len(buffer) if found is None else found.start()
            if not self._is_in_string:
                self._answers += buffer.count(b";", self._at, at)
            self._at = at
            if found is None or (found[0] == b"#" and not self._pass_hash()):
                return None
            if found[0] == b"#":
                continue
            self._at += 1
            self._is_in_string ^= found[0] == b'"'
            if buffer.endswith(self._terminator, self._text_start, self._at):
                return self._at - len(self._terminator)
        return None

    def _end_of_plain_text(self) -> int:
        """A long list of numbers is passed thirty times faster with `find` than with a pattern."""
        end = len(self._buffer)
        for special in self._specials:
            if (at := self._buffer.find(special, self._at, end)) >= 0:
                end = at
        return end

    def _pass_hash(self) -> bool:
        """Move past a `#`, and past any block that it begins. False if it is too early to tell."""
        at, start = self._at, bytes(self._buffer[self._at : self._at + 11])
        is_number = start[:2].upper() in BASES
        if is_number or self._is_in_string or self._problem or not self._is_at_value():
            self._at += 1
            return True
        header = _BLOCK_HEADER.match(start)
        if header and len(header[2]) >= (digits := int(header[1])):
            self._add_block(at + 2 + digits, int(header[2][:digits]))
            return True
        if start == (header[0] if header else b"#"):
            return False
        self._problem = f"{start[:2]!r} begins no block of definite length"
        self._at += 1
        return True

    def _is_at_value(self) -> bool:
        since = max(self._text_start, self._at - LONGEST_HEADER)
        before = (b'"' if since else b"") + self._buffer[since : self._at]
        return _BEFORE_A_VALUE.search(before) is not None

    def _add_block(self, start: int, size: int) -> None:
        self._refuse_if_too_long(start + size)
        self._blocks.append(slice(start, start + size))
        self._at = self._text_start = start + size

    def _take(self, end: int) -> Reply:
        buffer = self._buffer
        self._refuse_if_too_long(end)
        while end > self._text_start and buffer[end - 1] in PADDING:
            end -= 1
        reply = Reply(memoryview(buffer)[:end])
        reply.answers, reply.blocks, reply.problem = self._answers, self._blocks, self._problem
        if self._is_in_string and _ends_inside_a_string(reply, self._text_start):
            reply.problem = "a string in it has no end, so it may go on after this line"
        if not all(_AFTER_A_BLOCK.match(reply, block.stop) for block in reply.blocks):
            reply.problem = "a block is longer than it says"
        if not self._block_terminator and reply.startswith((b",", b";")):
            reply.problem = "this is the rest of a reply that went on after its block"
        del buffer[: self._at]
        self._begin_reply()
        return reply

    def _refuse_if_too_long(self, size: int) -> None:
        if size > LONGEST_REPLY:
            self._buffer.clear()
            self._begin_reply()  # The next connection may get this same decoder.
            raise FramingError(
                f"a reply of {size:,} bytes is over the limit of {LONGEST_REPLY >> 20} MiB: "
                "fetch the data in parts"
            )


def _ends_inside_a_string(reply: bytes, start: int) -> bool:
    """For a reply with an odd number of quotes. Not all of those are cut off:

    "STEP 1         cut off, by a line ending inside the string
    12" wafer       whole: no quote begins a value
    "12" wafer"     whole: the instrument did not double the quote in the middle
    """
    openings = [found.end() for found in _OPENING_QUOTE.finditer(reply, start)]
    return bool(openings) and (openings[-1] == len(reply) or not reply.endswith(b'"'))
