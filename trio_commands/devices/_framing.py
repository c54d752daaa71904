"""Cutting bytes into frames. No I/O here: the frames are the same however the bytes arrive."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, runtime_checkable

from trio_commands._common.callables import check_plain
from trio_commands._common.errors import CommandError
from trio_commands._common.quantities import check_count

MAX_FRAME = 2**20


class FramingError(CommandError):
    """The bytes from the device cannot be cut into frames."""


class Decoder(Protocol):
    """The framing state of one connection."""

    @property
    def pending(self) -> bytes:
        """The bytes of an unfinished frame."""

    def feed(self, data: bytes) -> Iterable[bytes]:
        """Take more bytes, and yield the frames that they complete."""


@runtime_checkable
class Framing(Protocol):
    """How payloads go onto a wire, and frames come off it."""

    def encode(self, payload: bytes) -> bytes: ...

    def decoder(self) -> Decoder: ...


class Delimited:
    """Frames end with `delimiter`, which is stripped. `send`, by default the same, is appended."""

    def __init__(
        self, delimiter: bytes, *, send: bytes | None = None, max_frame: int = MAX_FRAME
    ) -> None:
        self._delimiter = check_bytes("delimiter", delimiter)
        self._send = self._delimiter if send is None else check_bytes("send", send)
        self._max_frame = check_count("max_frame", max_frame)
        if not delimiter:
            raise ValueError("delimiter must not be empty: for frames without one, use Sized")

    def encode(self, payload: bytes) -> bytes:
        data = check_bytes("payload", payload) + self._send
        if self._send and data.find(self._send) < len(data) - len(self._send):
            raise ValueError(
                f"{preview(payload)} would become two requests, since {self._send!r} is appended "
                "and ends one: leave that out, or use x.send(payload, raw=True) in an exchange"
            )
        return data

    def decoder(self) -> Decoder:
        return _DelimitedDecoder(self._delimiter, self._max_frame)


class Sized:
    """Frames say how long they are. Payloads are written as they are.

    `size_of(buffer)` gives the whole length of the first frame, or None while that is unknown.
    """

    def __init__(
        self, size_of: Callable[[bytearray], int | None], *, max_frame: int = MAX_FRAME
    ) -> None:
        check_plain("size_of", size_of)
        self._size_of = size_of
        self._max_frame = check_count("max_frame", max_frame)

    def encode(self, payload: bytes) -> bytes:
        return check_bytes("payload", payload)

    def decoder(self) -> Decoder:
        return _SizedDecoder(self._size_of, self._max_frame)


class _BufferingDecoder:
    def __init__(self, max_frame: int) -> None:
        self._buffer = bytearray()
        self._max_frame = max_frame

    @property
    def pending(self) -> bytes:
        return bytes(self._buffer)

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        return self._frames()

    def _frames(self) -> Iterator[bytes]:
        raise NotImplementedError

    def _cut(self, size: int, skip: int = 0) -> bytes:
        frame = bytes(self._buffer[:size])
        del self._buffer[: size + skip]  # O(1): a bytearray only moves its start.
        return frame

    def _too_long(self) -> FramingError:
        start = preview(self._buffer)
        self._buffer.clear()  # The error's traceback would keep it alive.
        return FramingError(
            f"a frame that begins {start} is longer than "
            f"max_frame={self._max_frame}: check the framing, or raise max_frame"
        )


class _DelimitedDecoder(_BufferingDecoder):
    def __init__(self, delimiter: bytes, max_frame: int) -> None:
        super().__init__(max_frame)
        self._delimiter = delimiter
        self._searched = 0  # No delimiter starts before this, so no byte is searched twice.

    def _frames(self) -> Iterator[bytes]:
        while 0 <= (size := self._buffer.find(self._delimiter, self._searched)) <= self._max_frame:
            self._searched = 0
            yield self._cut(size, skip=len(self._delimiter))
        self._searched = max(0, len(self._buffer) - len(self._delimiter) + 1)
        if self._searched > self._max_frame:
            raise self._too_long()


class _SizedDecoder(_BufferingDecoder):
    def __init__(self, size_of: Callable[[bytearray], int | None], max_frame: int) -> None:
        super().__init__(max_frame)
        self._size_of = size_of
        self._size: int | None = None

    def _frames(self) -> Iterator[bytes]:
        while self._buffer:
            size = self._size = self._size or self._measure()
            if (size or len(self._buffer)) > self._max_frame:
                raise self._too_long()
            if size is None or size > len(self._buffer):
                return
            self._size = None
            yield self._cut(size)

    def _measure(self) -> int | None:
        try:
            size = self._size_of(self._buffer)
        except Exception as error:
            raise FramingError(f"size_of raised {error!r} for {preview(self._buffer)}") from error
        if size is not None and not (isinstance(size, int) and size > 0):
            raise FramingError(
                f"size_of gave {size!r} for {preview(self._buffer)}: it must give "
                "the frame's whole length, or None while that is unknown"
            )
        return size


def check_bytes(name: str, value: object) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise TypeError(f"{name} must be bytes, not {value!r}: for text, use its encode()")
    return bytes(value)


def preview(data: bytes | bytearray) -> str:
    return repr(bytes(data[:40])) + ("..." if len(data) > 40 else "")
