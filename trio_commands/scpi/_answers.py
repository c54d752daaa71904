"""What a reply means. Each function raises `ValueError` if it has the wrong form. No I/O here."""

from __future__ import annotations

import re
from math import hypot, inf, nan

from trio_commands.scpi._replies import BASES, Reply

SPECIAL_VALUES = {9.9e37: inf, -9.9e37: -inf, 9.91e37: nan, -9.91e37: nan}
_HEADER = r"(?:[:*A-Za-z]\S* +)?"
_ERROR = re.compile(_HEADER + r'([+-]?\d+)\s*(?:,\s*(?:"(.*)"|(.*)))?', re.DOTALL)
_COMPLETE = re.compile(_HEADER + r"\+?1")


def text_in(reply: Reply) -> str:
    return reply.decode("latin-1")


def values_in(reply: Reply) -> list[float]:
    text = reply.removesuffix(b",")  # Some instruments put a comma after the last value too.
    fields = text.replace(b";", b",").split(b",")
    if ord("_") in reply:  # Python reads 1_0 as a number, and SCPI does not.
        raise ValueError("it is not all numbers: use query() for the text")
    try:
        values = list(map(float, fields))
    except ValueError:
        values = list(map(_number_in_any_base, fields))
    if hypot(*values) < 9e37:  # The quickest way to see that none is huge.
        return values
    return [SPECIAL_VALUES.get(value, value) for value in values]


def _number_in_any_base(field: bytes) -> float:
    field = field.strip().upper()
    try:
        return float(int(field[2:], BASES[field[:2]]) if field[:2] in BASES else field)
    except (ValueError, OverflowError):
        raise ValueError(f"{field[:40]!r} is no number: use query() for the text") from None


def block_in(reply: Reply) -> bytes:
    if len(reply.blocks) != 1:
        raise ValueError(f"it has {len(reply.blocks)} blocks, and query_block needs exactly one")
    return reply[reply.blocks[0]]


def error_in(reply: Reply) -> tuple[int, str]:
    if (found := _ERROR.fullmatch(text_in(reply).strip())) is None:
        raise ValueError('it is not of the form code,"text"')
    return int(found[1]), (found[2] or "").replace('""', '"') or found[3] or ""


def completion_in(reply: Reply) -> None:
    if not _COMPLETE.fullmatch(text_in(reply).strip()):
        raise ValueError("it is not 1, so the operation may not be complete")
