"""What a reply means. Each function raises `ValueError` if it has the wrong form. No I/O here."""

from __future__ import annotations

import re
from math import copysign, hypot, inf, nan

from trio_commands.scpi._replies import BASES, Reply

HUGE = 9e37
_HEADER = r"(?:[:*A-Za-z]\S* +)?"
_ERROR = re.compile(_HEADER + r'([+-]?\d+)\s*(?:,\s*(?:"(.*)"|(.*)))?', re.DOTALL)
_NO_ERROR = re.compile(rf'(?:{_HEADER}|\+?0 +)"?no errors?"?', re.IGNORECASE)
_SEPARATOR = re.compile(rb"\s*,\s*|\t")
_COMPLETE = re.compile(_HEADER + r"\+?1")


def text_in(reply: Reply) -> str:
    return reply.decode("latin-1")


def values_in(reply: Reply) -> list[float]:
    text = reply.removesuffix(b",")  # Some instruments put a comma after the last value too.
    text = text.replace(b";", b",")
    fields = _SEPARATOR.split(text.strip()) if b"\t" in text else text.split(b",")
    if ord("_") in reply:  # Python reads 1_0 as a number, and SCPI does not.
        raise ValueError("it is not all numbers: use query() for the text")
    try:
        values = list(map(float, fields))
    except ValueError:
        values = list(map(_number_in_any_base, fields))
    if hypot(*values) < HUGE:  # The quickest way to see that none is huge.
        return values
    return list(map(_meaning_of, values))


def _meaning_of(value: float) -> float:
    """SCPI writes infinity as 9.9e37, and NaN as 9.91e37. Instruments are less exact.

    One that rounds to 32 bits sends 9.89999993e37, and 9.99999e37 stands for "no measurement".
    """
    if 9.905e37 < abs(value) < 1e38:
        return nan
    return copysign(inf, value) if abs(value) >= HUGE else value


def _number_in_any_base(field: bytes) -> float:
    field = field.strip().upper().replace(b"NINF", b"-INF")
    try:
        return float(int(field[2:], BASES[field[:2]]) if field[:2] in BASES else field)
    except (ValueError, OverflowError):
        raise ValueError(f"{field[:40]!r} is no number: use query() for the text") from None


def block_in(reply: Reply) -> bytes:
    if len(reply.blocks) != 1:
        raise ValueError(f"it has {len(reply.blocks)} blocks, and query_block needs exactly one")
    return reply[reply.blocks[0]]


def error_in(reply: Reply) -> tuple[int, str]:
    if _NO_ERROR.fullmatch(text := text_in(reply).strip()):
        return 0, text
    if (found := _ERROR.fullmatch(text)) is None:
        raise ValueError('it is not of the form code,"text"')
    return int(found[1]), (found[2] or "").replace('""', '"') or found[3] or ""


def completion_in(reply: Reply) -> None:
    if not _COMPLETE.fullmatch(text_in(reply).strip()):
        raise ValueError("it is not 1, so the operation may not be complete")
