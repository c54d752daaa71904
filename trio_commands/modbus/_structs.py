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
        codes = _code_of_each_byte(format)
        self._skips_registers = any(codes[at : at + 2] == "xx" for at in range(0, len(codes), 2))
        self._reversed = _long_numbers(codes) if word_order == "little" else []

    def unpack(self, data: bytes) -> tuple[Any, ...]:
        return self._struct.unpack(self._reorder(data))

    def pack(self, values: tuple[Any, ...]) -> bytes:
        if self._skips_registers:
            raise ValueError(
                f'a write cannot skip registers, so "x" in {self._struct.format!r} would set them '
                'to 0: make two writes, or give "H" and a value'
            )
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


def _code_of_each_byte(format: str) -> str:
    """`"h2xf"` gives `"hhxxffff"`."""
    items = re.findall(r"(\d*)([a-zA-Z?])", format)
    return "".join(code * struct.calcsize(f">{count}{code}") for count, code in items)


def _long_numbers(codes: str) -> list[slice]:
    """The registers of each number that has more than one."""
    numbers, at = [], 0
    while at < len(codes):
        if (size := struct.calcsize(f">{codes[at]}")) > 2:
            if at % 2:
                raise ValueError(f'"{codes[at]}" starts in mid-register: pad it with "x"')
            numbers.append(slice(at // 2, (at + size) // 2))
        at += size
    return numbers
