"""The functions of Modbus as bytes, the same in every mode. No I/O here.

A message is a function code and its data. Each request knows what its reply must look like:

    request   03  00 07  00 02           read 2 holding registers from address 7
    reply     03  04  00 2A  00 2B       must begin 03 04, and be 6 bytes long
    refusal   83  02                     the function's top bit, and a code

The limits are those of the Modbus application protocol, V1.1b3.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping, Set
from functools import cache, lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from trio_commands import CommandError

BROADCAST = 0
REFUSED = 0x80
ACKNOWLEDGE = 5
LONGEST_MESSAGE = 253
MOST_REGISTERS = 125
MEANINGS = {
    1: "it does not have that function",
    2: "it does not have those addresses (they start at 0 here)",
    3: "it does not allow a value in the request",
    4: "it failed while carrying out the request",
    5: "it has accepted the request, and needs more time",
    6: "it is busy",
    7: "it cannot carry out the request now (negative acknowledge)",
    8: "its memory has a parity error",
    10: "the gateway has no path to it",
    11: "it did not answer the gateway",
}
# Coils go through these tables, since a loop over 2,000 bits costs more than the rest of a call.
_BITS_OF_BYTE = [tuple(bool(byte >> place & 1) for place in range(8)) for byte in range(256)]
_DIGIT_OF_BYTE = b"01".ljust(256, b"?")


class ModbusError(CommandError):
    """A unit refused a request.

    Args:
        message: The unit, the request, and what the code means.
        code: The exception code of the standard, such as 2 for an illegal address. It is kept as
            the attribute `code`.
    """

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Question(NamedTuple):
    """A request, and the shape of its reply."""

    name: str
    message: bytes
    reply_start: bytes
    reply_size: int | None  # None if only the unit knows.
    is_read: bool = False
    is_raw: bool = False  # It is from `Unit.request`, so its `reply_size` is the user's word.

    def fits(self, reply: bytes) -> bool:
        if reply.startswith(self.reply_start):
            return self.reply_size in (len(reply), None)
        return len(reply) == 2 and reply[0] == self.message[0] | REFUSED

    def is_acknowledged_by(self, reply: bytes) -> bool:
        """Whether a reply that fits says only that the unit needs more time."""
        return reply[0] >= REFUSED and reply[1] == ACKNOWLEDGE

    def refusal(self, unit: int, code: int) -> ModbusError:
        meaning = MEANINGS.get(code, "the standard has no such code")
        return ModbusError(f"unit {unit} refused {self.name} with code {code}: {meaning}", code)


@lru_cache(maxsize=1024, typed=True)  # A poll asks the same again and again.
def read_bits(name: str, function: int, address: int, count: int) -> Question:
    span = _span(address, count, 2000)
    return _read(name, function, address, count, span, (int(count) + 7) // 8)


@lru_cache(maxsize=1024, typed=True)
def read_registers(name: str, function: int, address: int, count: int) -> Question:
    span = _span(address, count, MOST_REGISTERS)
    return _read(name, function, address, count, span, 2 * int(count))


def write_coil(address: int, value: bool) -> Question:
    message = b"\x05" + _words([address, 0xFF00 if _bit(value) else 0])
    return _write(f"write_coil({address})", message, repeated=5)


def write_register(address: int, value: int) -> Question:
    return _write(f"write_register({address})", b"\x06" + _words([address, value]), repeated=5)


def write_coils(address: int, values: Iterable[bool]) -> Question:
    bits = _in_order(values)
    span = _span(address, len(bits), 1968)
    try:
        number = int(bytearray(bits).translate(_DIGIT_OF_BYTE)[::-1], 2)
    except (TypeError, ValueError):  # A bad value, or one that is no int, such as NumPy's True.
        number = sum(_bit(bit) << place for place, bit in enumerate(bits))
    data = _counted(number.to_bytes((len(bits) + 7) // 8, "little"))
    return _write(f"write_coils({address})", b"\x0f" + span + data, repeated=5)


def write_registers(address: int, values: Iterable[int]) -> Question:
    message = b"\x10" + _registers_to_write(address, values, most=123)
    return _write(f"write_registers({address})", message, repeated=5)


def mask_write_register(address: int, and_mask: int, or_mask: int) -> Question:
    message = b"\x16" + _words([address, and_mask, or_mask])
    return _write(f"mask_write_register({address})", message, repeated=7)


def read_write_registers(
    read_address: int, read_count: int, write_address: int, write_values: Iterable[int]
) -> Question:
    read = read_registers("read_write_registers", 23, read_address, read_count)
    written = _registers_to_write(write_address, write_values, most=121)
    return read._replace(message=read.message + written, is_read=False)


def other(function: int, data: bytes, reply_size: int | None) -> Question:
    message = bytes([whole_number("function", function, 1, REFUSED - 1), *_in_order(data)])
    if len(message) > LONGEST_MESSAGE:
        raise ValueError(f"data must be at most {LONGEST_MESSAGE - 1} bytes, not {len(data)}")
    if reply_size is not None:
        reply_size = 1 + whole_number("reply_size", reply_size, 0, LONGEST_MESSAGE - 1)
    return Question(f"function {function}", message, message[:1], reply_size, is_raw=True)


def whole_number(name: str, value: object, least: int, most: float) -> int:
    """NumPy's integers are welcome, but become ints, which do not overflow."""
    if not (isinstance(value, Integral) and least <= int(value) <= most):
        raise ValueError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(value)


def bits_in(reply: bytes, count: int) -> list[bool]:
    bits: list[bool] = []
    for byte in reply[2:]:
        bits += _BITS_OF_BYTE[byte]
    del bits[count:]
    return bits


def registers_in(data: bytes, start: int = 2) -> list[int]:
    return list(_struct_of((len(data) - start) // 2).unpack_from(data, start))


def _read(name: str, function: int, address: int, count: int, span: bytes, size: int) -> Question:
    start = bytes((function, size))
    return Question(f"{name}({address}, {count})", start[:1] + span, start, 2 + size, True)


def _write(name: str, message: bytes, *, repeated: int) -> Question:
    return Question(name, message, message[:repeated], repeated)


def _registers_to_write(address: int, values: Iterable[int], *, most: int) -> bytes:
    if isinstance(values, (bytes, bytearray, memoryview)) and memoryview(values).itemsize == 1:
        raise TypeError(
            "each byte would fill a register of its own: to pack two into each, use "
            f'write_struct(address, "{len(values)}s", data); otherwise give list(data)'
        )
    words = _in_order(values)
    return _span(address, len(words), most) + _counted(_words(words))


def _in_order(values: Any) -> list[Any]:
    """A dict would give its keys, and a set has no order."""
    if type(values) is list:
        return values
    if isinstance(values, (Mapping, Set, str)):
        raise TypeError(
            f"give the values in the order in which they are sent, in a list, and not in a "
            f"{type(values).__name__}"
        )
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _span(address: int, count: int, most: int) -> bytes:
    if count not in range(1, most + 1):
        raise ValueError(f"one request of this kind takes 1 to {most} values, not {count!r}")
    span = _words([address, count])
    if int(address) + int(count) > 0x10000:
        raise ValueError(f"{count} values from address {address} would pass the last, 65535")
    return span


def _words(numbers: list[int]) -> bytes:
    try:
        return _struct_of(len(numbers)).pack(*numbers)
    except struct.error:
        raise ValueError(
            f"addresses and registers are whole numbers from 0 to 65535, unlike some of "
            f"{numbers}: for a negative number or a float, use write_struct"
        ) from None


@cache
def _struct_of(words: int) -> struct.Struct:
    return struct.Struct(f">{words}H")


def _bit(value: object) -> bool:
    if value not in (0, 1):
        raise ValueError(f"a coil is True or False, not {value!r}")
    return bool(value)


def _counted(data: bytes) -> bytes:
    return bytes([len(data)]) + data
