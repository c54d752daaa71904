r"""How each mode wraps a message, and finds the end of a frame. No I/O here.

    TCP     id id  00 00  size size  unit  message
    RTU                              unit  message  crc crc
    ASCII                          : unit  message  lrc \r\n      all in hexadecimal

Every framing has a `check`, so that bytes which start no frame are skipped.
"""

from __future__ import annotations

import binascii
import secrets
import struct

from trio_commands.devices import Sized
from trio_commands.modbus._functions import LONGEST_MESSAGE, REFUSED

try:
    from fastcrc import crc16
except ImportError as error:
    raise ImportError(
        "trio_commands.modbus needs the fastcrc package: install trio-commands with its "
        "`modbus` extra"
    ) from error

ID_STEP = 40503  # Odd, so that all ids come before any is repeated.
FIXED_SIZES = {5: 8, 6: 8, 15: 8, 16: 8, 22: 10}  # Of RTU replies. The others hold a count.
WITHOUT_A_COUNT = (7, 8, 11, 24, 43)
_HEADER = struct.Struct(">HHHB")


class Tcp:
    """Ids that follow each other are far apart, so a gateway that miscounts matches none."""

    def __init__(self) -> None:
        self.framing = Sized(self._size_of, check=bool, max_frame=7 + LONGEST_MESSAGE)
        # The start is random, since a gateway may still hold a reply to an earlier process.
        self._id = secrets.randbits(16)

    def wrap(self, unit: int, message: bytes) -> bytes:
        self._id = (self._id + ID_STEP) & 0xFFFF
        if self._id <= 0xFF:  # Behind stray zeros, a low id would look like a size.
            self._id += ID_STEP
        return _HEADER.pack(self._id, 0, 1 + len(message), unit) + message

    @staticmethod
    def _size_of(buffer: bytearray) -> int | None:
        if len(buffer) < 8:
            return None
        _, protocol, size, _ = _HEADER.unpack_from(buffer)
        return 6 + size if protocol == 0 and size > 1 and buffer[7] else 0


class SerialEnvelope:
    """RTU or ASCII. `false_starts` counts the places at which no good frame began."""

    bytes_per_byte = 1
    overhead: int

    def __init__(self) -> None:
        self.false_starts = 0
        longest = self.size_on_wire(LONGEST_MESSAGE)
        self.framing = Sized(self._count_start, check=self._count_frame, max_frame=longest)

    def size_on_wire(self, message_size: int) -> int:
        return self.overhead + self.bytes_per_byte * message_size

    def unit_of(self, frame: bytes) -> int:
        return self.unwrap(frame)[0]

    def wrap(self, unit: int, message: bytes) -> bytes:
        raise NotImplementedError

    def unwrap(self, frame: bytes) -> bytes:
        """The unit, and then the message."""
        raise NotImplementedError

    def _size_of(self, buffer: bytearray) -> int | None:
        raise NotImplementedError

    def _is_undamaged(self, frame: bytes) -> bool:
        raise NotImplementedError

    def _count_start(self, buffer: bytearray) -> int | None:
        self.false_starts += (size := self._size_of(buffer)) is not None
        return size

    def _count_frame(self, frame: bytes) -> bool:
        self.false_starts -= (is_undamaged := self._is_undamaged(frame))
        return is_undamaged


class Rtu(SerialEnvelope):
    """Sizes are surer than the standard's silences, which a USB adapter does not keep."""

    overhead = 3

    def wrap(self, unit: int, message: bytes) -> bytes:
        if message[0] in WITHOUT_A_COUNT:
            raise ValueError(
                f"in RTU, the reply to function {message[0]} has no count of bytes that tells "
                "where it ends: use open_device with a framing of your own"
            )
        frame = bytes([unit]) + message
        return frame + crc16.modbus(frame).to_bytes(2, "little")

    def unwrap(self, frame: bytes) -> bytes:
        return frame[:-2]

    def _size_of(self, buffer: bytearray) -> int | None:
        if len(buffer) < 3:
            return None
        unit, function, count = buffer[:3]
        if not (unit and function):
            return 0
        if function & REFUSED:
            return 5
        if function <= 4 and count == 0:  # No reply to a read is empty, so this is a request.
            return 8
        return FIXED_SIZES.get(function, 5 + count)

    def _is_undamaged(self, frame: bytes) -> bool:
        return crc16.modbus(frame) == 0


class Ascii(SerialEnvelope):
    bytes_per_byte, overhead = 2, 7

    def wrap(self, unit: int, message: bytes) -> bytes:
        frame = bytes([unit]) + message
        return b":%s%02X\r\n" % (binascii.hexlify(frame).upper(), -sum(frame) & 0xFF)

    def unwrap(self, frame: bytes) -> bytes:
        return binascii.unhexlify(frame[1:-4])

    def _size_of(self, buffer: bytearray) -> int | None:
        return (buffer.find(b"\n") + 1 or None) if buffer.startswith(b":") else 0

    def _is_undamaged(self, frame: bytes) -> bool:
        try:
            data = binascii.unhexlify(frame[1:-2])
        except binascii.Error:
            return False
        return frame.endswith(b"\r\n") and len(data) > 2 and sum(data) & 0xFF == 0
