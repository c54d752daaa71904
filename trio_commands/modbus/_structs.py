"""Numbers and strings that span registers. No I/O here."""

from __future__ import annotations

import re
import struct
from functools import lru_cache
from typing import Any

from trio_commands.modbus._functions import MOST_REGISTERS


class Layout:
    """A format of `struct`, over registers. With little word order, 1.0 is 0000 3F80."""

    def __init__(self, format: str, word_order: str) -> None:
        try:
            self._struct = struct.Struct(">" + format.removeprefix(">"))
        except struct.error as error:
            raise ValueError(
                f"format {format!r} is not one of struct's ({error}): leave out any byte order, "
                'and give the unit word_order="little" if it needs that'
            ) from None
        self.count, odd = divmod(self._struct.size, 2)
        if odd or not 0 < self.count <= MOST_REGISTERS:
            raise ValueError(
                f"format {format!r} has {self._struct.size} bytes, and must fill 1 to "
                f'{MOST_REGISTERS} whole registers: pad it with "x", or split it'
            )
        self._reversed = _long_numbers(format) if word_order == "little" else []

    def unpack(self, data: bytes) -> tuple[Any, ...]:
        return self._struct.unpack(self._reorder(data))

    def pack(self, values: tuple[Any, ...]) -> bytes:
        try:
            data = self._struct.pack(*values)
        except (struct.error, OverflowError) as error:
            raise ValueError(f"{values!r} do not fit {self._struct.format!r}: {error}") from None
        for given, kept in zip(values, self._struct.unpack(data), strict=True):
            if isinstance(kept, bytes) and len(given) > len(kept):  # `struct` would cut it short.
                raise ValueError(f"{given!r} is longer than its {len(kept)} bytes in the format")
        return self._reorder(data)

    def _reorder(self, data: bytes) -> bytes:
        registers = memoryview(bytearray(data)).cast("H")
        for number in self._reversed:
            registers[number] = registers[number][::-1]
        return registers.tobytes()


layout_of = lru_cache(maxsize=256)(Layout)


def _long_numbers(format: str) -> list[slice]:
    """The registers of each number that has more than one."""
    numbers, start = [], 0
    for count, code in re.findall(r"(\d*)([a-zA-Z?])", format):
        size, end = struct.calcsize(f">{code}"), start + struct.calcsize(f">{count}{code}")
        if size > 2 and start % 2:
            raise ValueError(f"format {format!r} starts a number in mid-register: pad it with 'x'")
        if size > 2:
            numbers += [slice(at // 2, (at + size) // 2) for at in range(start, end, size)]
        start = end
    return numbers
