"""A timeline as a table for a terminal."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from trio_commands._common.text import printable
from trio_commands.tracing._spans import Span

_COLUMNS = ("start", "waited", "took", "result", "sent", "received", "lane", "name")
_WIRE_COLUMNS = ("sent", "received")
_WORDS = ("result", "lane")  # These go on the left of their columns, and numbers on the right.


@dataclass(slots=True)
class _Row:
    """A span, and the traffic that is added up in its row."""

    span: Span
    sent: int = 0
    received: int = 0
    frames: int = 0

    def count(self, phase: str, size: int) -> None:
        self.frames += 1
        if phase == "sent":
            self.sent += size
        else:
            self.received += size


def to_table(spans: list[Span]) -> str:
    has_traffic = any(span.frame is not None for span in spans)
    columns = [column for column in _COLUMNS if has_traffic or column not in _WIRE_COLUMNS]
    lines = [{column: column for column in columns}]
    lines += [_cells(row, depth, spans[0].start) for row, depth in _as_outline(_rows(spans))]
    formats = {
        column: f"{'<' if column in _WORDS else '>'}{max(len(line[column]) for line in lines)}"
        for column in columns[:-1]
    }
    return "\n".join(
        "  ".join(format(line[column], formats.get(column, "")) for column in columns)
        for line in lines
    )


def _rows(spans: list[Span]) -> dict[Span, _Row]:
    """A row for every frame would bury the commands, so traffic is added up.

    A command's traffic is counted in the command's row. Frames that were discarded, or that belong
    to no running command, share one row for each fate until something else happens.
    """
    rows: dict[Span, _Row] = {}
    strays: dict[tuple[str, str, str, Span | None], Span] = {}
    for span in spans:
        if span.frame is not None:
            owner = span.host
            if owner is None or span.phase == "discarded":
                owner = strays.setdefault((span.lane, span.phase, span.result, owner), span)
            rows.setdefault(owner, _Row(owner)).count(span.phase, span.frame.size)
        elif span.phase != "waiting" or span.result:  # Other waits are in the column `waited`.
            rows[span] = _Row(span)
            strays.clear()
    return rows


def _as_outline(rows: dict[Span, _Row]) -> Iterator[tuple[_Row, int]]:
    """Each row, with its depth, and then what is nested in it.

    Sorting by time alone would mix the steps of commands that ran side by side.
    """
    children: dict[Span | None, list[Span]] = {}
    for span in rows:
        children.setdefault(span.host, []).append(span)
    unvisited = children.get(None, [])[::-1]
    while unvisited:
        span = unvisited.pop()
        yield rows[span], 0 if span.host is None else span.depth
        unvisited += children.get(span, [])[::-1]


def _cells(row: _Row, depth: int, origin: float) -> dict[str, str]:
    span = row.span
    waited, took = span.waited, None if span.frame is not None else span.end - span.start
    if span.phase == "waiting":
        waited, took = took, None
    return {
        "start": _seconds(span.start - origin),
        "waited": _seconds(waited),
        "took": _seconds(took),
        "result": span.result if span.frame is None else "",
        "sent": f"{row.sent} B" if row.sent else "",
        "received": f"{row.received} B" if row.received else "",
        "lane": printable(span.lane),
        "name": "  " * depth + printable(_name(row)),
    }


def _name(row: _Row) -> str:
    span = row.span
    if span.phase in ("settling", "recovery", "paused"):
        return f"({span.phase})"
    if span.phase in ("halted", "state"):
        return _aside(span.phase, span.name)
    if span.frame is not None:
        return _aside(span.phase + (f" {row.frames} times" if row.frames > 1 else ""), span.result)
    return span.title if span.pass_number is None else f"{span.name} [pass {span.pass_number}]"


def _aside(what: str, detail: str) -> str:
    return f"({what}: {detail})" if detail else f"({what})"


def _seconds(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
