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
from trio_commands.modbus._functions import LONGEST_MESSAGE, REFUSED, Question

try:
    from fastcrc import crc16
except ImportError as error:
    raise ImportError(
        "trio_commands.modbus needs the fastcrc package: install trio-commands with its "
        "`modbus` extra"
    ) from error

ID_STEP = 40503  # Odd, so that all ids come before any is repeated.
FIXED_SIZES = {5: 8, 6: 8, 7: 5, 8: 8, 11: 8, 15: 8, 16: 8, 22: 10}  # Of whole RTU replies.
DIAGNOSTICS, READ_FIFO, READ_IDENTITY = 8, 24, b"\x2b\x0e"
_HEADER = struct.Struct(">HHHB")


class UnitTag(int):
    """A unit's address, as the device's errors are to show it."""

    def __str__(self) -> str:
        return f"unit {int(self)}"


_TAGS = [UnitTag(address) for address in range(256)]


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

    def expect(self, unit: int, question: Question) -> None:
        """This question is about to be written."""

    def unit_of(self, frame: bytes) -> UnitTag:
        raise NotImplementedError

    def wrap(self, unit: int, message: bytes) -> bytes:
        raise NotImplementedError

    def unwrap(self, frame: bytes) -> bytes:
        """The message, without the unit."""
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
    """Sizes are surer than the standard's silences, which a USB adapter does not keep.

    Most replies have a fixed size, or a count of bytes after the function's code. For any other,
    the user must give the size. The CRC cannot find the end, since it also fits one byte early in
    one frame of 256.
    """

    overhead = 3

    def __init__(self) -> None:
        super().__init__()
        self._told_sizes: dict[tuple[int, int], int | None] = {}  # By unit and function.

    def expect(self, unit: int, question: Question) -> None:
        function, size = question.message[0], question.reply_size if question.is_raw else None
        if size is None and function == DIAGNOSTICS:  # Its reply is as long as its request.
            size = len(question.message)
        self._told_sizes[unit, function] = size

    def unit_of(self, frame: bytes) -> UnitTag:
        return _TAGS[frame[0]]

    def wrap(self, unit: int, message: bytes) -> bytes:
        frame = bytes([unit]) + message
        return frame + crc16.modbus(frame).to_bytes(2, "little")

    def unwrap(self, frame: bytes) -> bytes:
        return frame[1:-2]

    def _size_of(self, buffer: bytearray) -> int | None:
        if len(buffer) < 4:
            return None
        unit, function, count = buffer[:3]
        if not (unit and function):
            return 0
        if function & REFUSED:
            return 5
        if told := self._told_sizes.get((unit, function)):
            return self.overhead + told
        if function <= 4 and count == 0:  # A request, unless a unit has sent an empty reply.
            return None if len(buffer) < 5 else 5 if self._is_undamaged(bytes(buffer[:5])) else 8
        if function == READ_FIFO:  # Its count has two bytes.
            return 6 + int.from_bytes(buffer[2:4])
        if buffer.startswith(READ_IDENTITY, 1):
            return _size_of_identity(buffer)
        return FIXED_SIZES.get(function, 5 + count)

    def _is_undamaged(self, frame: bytes) -> bool:
        return crc16.modbus(frame) == 0


def _size_of_identity(buffer: bytearray) -> int | None:
    """The eighth byte counts the objects. Each object is an id, a length, and that many bytes."""
    if len(buffer) < (end := 8):
        return None
    for _ in range(buffer[7]):
        if len(buffer) < end + 2:
            return None
        end += 2 + buffer[end + 1]
    return end + 2


class Ascii(SerialEnvelope):
    bytes_per_byte, overhead = 2, 7

    def unit_of(self, frame: bytes) -> UnitTag:
        return _TAGS[int(frame[1:3], 16)]

    def wrap(self, unit: int, message: bytes) -> bytes:
        frame = bytes([unit]) + message
        return b":%s%02X\r\n" % (binascii.hexlify(frame).upper(), -sum(frame) & 0xFF)

    def unwrap(self, frame: bytes) -> bytes:
        return binascii.unhexlify(frame[3:-4])

    def _size_of(self, buffer: bytearray) -> int | None:
        return (buffer.find(b"\n") + 1 or None) if buffer.startswith(b":") else 0

    def _is_undamaged(self, frame: bytes) -> bool:
        try:
            data = binascii.unhexlify(frame[1:-2])
        except binascii.Error:
            return False
        return frame.endswith(b"\r\n") and len(data) > 2 and sum(data) & 0xFF == 0
