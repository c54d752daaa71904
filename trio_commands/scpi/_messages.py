"""What we send to an instrument. No I/O here."""

from __future__ import annotations

import re
from typing import NamedTuple

IDENTIFY = "*IDN?"
LONGEST_BLOCK = 10**9 - 1  # Its length has at most nine digits.
_STRING = re.compile(r"\"[^\"]*\"|'[^']*'")


class Message(NamedTuple):
    data: bytes
    queries: int
    has_command: bool
    asks_identity: bool


def message_of(text: str, terminator: str) -> Message:
    if not isinstance(text, str):
        raise TypeError(f"a message must be a str, not {type(text).__name__}")
    if "\n" in text or "\r" in text or terminator in text:
        raise ValueError(
            "a line ending would make two messages: join commands with ';', and add no terminator"
        )
    parts = [part for part in _STRING.sub('""', text).upper().split(";") if part.strip()]
    if not parts:
        raise ValueError("a message must not be empty")
    queries = sum("?" in part for part in parts)
    asks_identity = any(IDENTIFY in part for part in parts)
    if asks_identity and len(parts) > 1:
        raise ValueError("*IDN? must be alone in its message, since its answer keeps us in step")
    return Message(text.encode("latin-1"), queries, queries < len(parts), asks_identity)


def command_of(text: str, terminator: str) -> Message:
    if (message := message_of(text, terminator)).queries:
        raise ValueError("this message has a query, whose reply would answer the next: use query()")
    return message


def with_block(command: bytes, data: bytes | bytearray | memoryview) -> bytes:
    if (size := (view := memoryview(data)).nbytes) > LONGEST_BLOCK:
        raise ValueError(f"a block holds at most {LONGEST_BLOCK:,} bytes, not {size:,}")
    space = b"" if command.endswith((b" ", b",")) else b" "
    return b"%s%s#%d%d%s" % (command, space, len(str(size)), size, view.tobytes())
