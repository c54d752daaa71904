"""A timeline as a web page. The rows are laid out here, and `timeline.html` draws them."""

from __future__ import annotations

import json
from importlib.resources import files

from trio_commands.tracing._spans import Span

MAX_ROWS = {"running": 64, "settling": 1, "waiting": 10}  # Past this, spans share the last row.


def to_html(spans: list[Span]) -> str:
    lanes: dict[str, dict[str, list[list[Span]]]] = {}
    row_of: dict[Span | None, int] = {}
    for span in spans:
        group = span.phase if span.phase in MAX_ROWS else "running"
        rows = lanes.setdefault(span.lane, {group: [] for group in MAX_ROWS})[group]
        is_nested = group == "running" and span.parent and span.parent.lane == span.lane
        first = row_of.get(span.parent, -1) + 1 if is_nested else 0
        row_of[span] = _place(span, rows, first, last=MAX_ROWS[group] - 1)
    origin = spans[0].start if spans else 0
    data = [
        {
            "name": name,
            **{g: [[_cell(s, origin) for s in row] for row in groups[g]] for g in groups},
        }
        for name, groups in lanes.items()
    ]
    # With no "<" in it, no name can end the script element.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = files(__package__).joinpath("timeline.html").read_text(encoding="utf-8")
    return page.replace("__LANES__", text)


def _place(span: Span, rows: list[list[Span]], first: int, last: int) -> int:
    row = min(first, last, len(rows))
    while row < min(last, len(rows)) and rows[row][-1].end > span.start:
        row += 1
    if row == len(rows):
        rows.append([])
    rows[row].append(span)
    return row


def _cell(span: Span, origin: float) -> list[object]:
    start, end = round(span.start - origin, 7), round(span.end - origin, 7)
    waited = span.waited and round(span.waited, 7)
    return [start, end, span.phase, span.result, span.name, waited]
