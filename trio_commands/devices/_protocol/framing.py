"""The framings that users choose from. Each makes a cutter, which does the work."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from trio_commands._common.callables import check_plain
from trio_commands._common.quantities import check_count, check_duration, check_flag
from trio_commands.devices._protocol.cutters import (
    MAX_FRAME,
    Cutter,
    DatagramCutter,
    Decoder,
    DelimitedCutter,
    ForeignCutter,
    Framing,
    SilenceCutter,
    SizedCutter,
    SizeOf,
)


class _BuiltIn:
    def encode(self, payload: bytes) -> bytes:
        """The bytes to write.

        Args:
            payload: It is written as it is.

        Raises:
            TypeError: It is not bytes.
        """
        return payload if type(payload) is bytes else check_bytes("payload", payload)

    def decoder(self) -> Decoder:
        """A fresh `Decoder`."""
        return self._cutter()

    def _cutter(self) -> Cutter:
        raise NotImplementedError


class Delimited(_BuiltIn):
    r"""Frames end with a delimiter, which is stripped: `Delimited(b"\r\n", send=b"\r")`.

    Args:
        delimiter: What ends a frame. Of a tuple, the earliest match does.
        send: What is appended to each payload. By default `delimiter`, if that is not a tuple.
        skip_empty: Drop empty frames, such as a modem's blank lines.
        max_frame: A longer frame is a `FramingError`.

    Raises:
        TypeError: A delimiter is not bytes, or there are several and `send` is missing.
        ValueError: A delimiter is empty.
    """

    def __init__(
        self,
        delimiter: bytes | tuple[bytes, ...],
        *,
        send: bytes | None = None,
        skip_empty: bool = False,
        max_frame: int = MAX_FRAME,
    ) -> None:
        if isinstance(delimiter, tuple) and send is None:
            raise TypeError("with several delimiters, say which one ends a request: give send=")
        given = delimiter if isinstance(delimiter, tuple) else (delimiter,)
        self._delimiters = [check_bytes("delimiter", each) for each in given]
        if not (given and all(given)):
            raise ValueError("delimiter must not be empty: for frames without one, use Sized")
        self._send = self._delimiters[0] if send is None else check_bytes("send", send)
        self._skip_empty = check_flag("skip_empty", skip_empty)
        self._max_frame = check_count("max_frame", max_frame)

    def encode(self, payload: bytes) -> bytes:
        """The bytes to write.

        Args:
            payload: `send` is appended to it.

        Raises:
            ValueError: It holds `send` already, so would become two requests.
        """
        data = super().encode(payload) + self._send
        if self._send and (at := data.find(self._send)) < len(data) - len(self._send):
            raise ValueError(
                f"this payload would become two requests, since {self._send!r} at byte {at} ends "
                "one: leave that out, or use x.send(payload, raw=True) in an exchange"
            )
        return data

    def _cutter(self) -> Cutter:
        return DelimitedCutter(self._delimiters, self._skip_empty, self._max_frame)


class Sized(_BuiltIn):
    """Frames say how long they are. Payloads are written as they are. This is Modbus TCP::

        Sized(lambda buffer: 6 + int.from_bytes(buffer[4:6]) if len(buffer) >= 6 else None)

    Args:
        size_of: Given the bytes so far, it returns the whole length of the first frame; None
            while that is unknown; or 0 if no frame starts at this byte, which is then skipped.
        check: Whether a frame is undamaged, by its checksum say. With it, a byte is also skipped
            if its frame fails, if its size is impossible, or if its frame stalls for the
            device's `gap` with a whole good one behind it.
        max_frame: A longer frame is a `FramingError` or, with `check`, an impossible size.
    """

    def __init__(
        self,
        size_of: SizeOf,
        *,
        check: Callable[[bytes], object] | None = None,
        max_frame: int = MAX_FRAME,
    ) -> None:
        check_plain("size_of", size_of)
        if check is not None:
            check_plain("check", check)
        self._size_of = size_of
        self._check = check
        self._max_frame = check_count("max_frame", max_frame)

    def _cutter(self) -> Cutter:
        return SizedCutter(self._size_of, self._check, self._max_frame)


class Silence(_BuiltIn):
    """A frame ends when nothing has come for a while. Use it only if nothing else marks the end.

    Payloads are written as they are, at least that far apart.

    Args:
        seconds: The silence that ends a frame. USB adapters and networks add pauses of their own.
        max_frame: A longer frame is a `FramingError`.
    """

    def __init__(self, seconds: float, *, max_frame: int = MAX_FRAME) -> None:
        if not 0 < check_duration("seconds", seconds) < inf:
            raise ValueError(f"seconds must be above 0 and finite, not {seconds}")
        self._seconds = seconds
        self._max_frame = check_count("max_frame", max_frame)

    def _cutter(self) -> Cutter:
        return SilenceCutter(self._seconds, self._max_frame)


class Datagrams(_BuiltIn):
    """Each datagram, or each item of a channel, is one frame. Payloads are written as they are."""

    def _cutter(self) -> Cutter:
        return DatagramCutter(MAX_FRAME)


def cutter_for(framing: Framing) -> Cutter:
    if isinstance(framing, _BuiltIn) and type(framing).decoder is _BuiltIn.decoder:
        return framing._cutter()
    return ForeignCutter(framing)


def check_bytes(name: str, value: object) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        kind = type(value).__name__  # Not the value, which may be a password.
        raise TypeError(f"{name} must be bytes, not {kind}: for text, use its encode()")
    return bytes(value)
