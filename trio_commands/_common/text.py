"""Putting users' text safely into our messages."""

from __future__ import annotations


def printable(text: str) -> str:
    """Escape unprintable characters, so that a name cannot break a line or control a terminal."""
    return text if text.isprintable() else "".join(map(_escaped, text))


def _escaped(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]
