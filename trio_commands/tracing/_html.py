"""A timeline as a web page. Its rows are filled here, and `timeline.html` draws them."""

from __future__ import annotations

import json
from importlib.resources import files

from trio_commands.tracing._layout import lay_out
from trio_commands.tracing._spans import WORK, Span, by_lane, show_bytes

# The groups of rows in a lane, from the top, and how many rows each may have.
MOST_ROWS = {"state": 1, "halted": 1, "running": 64, "wire": 1, "settling": 1, "waiting": 10}
Row = dict[str, list[object]]  # Its "bars", and the "traffic" that is drawn just under them.


def to_html(spans: list[Span]) -> str:
    lanes = [{"name": name, **_groups(own, spans[0].start)} for name, own in by_lane(spans).items()]
    # With no "<" in it, no name can end the script element.
    text = json.dumps(lanes, separators=(",", ":")).replace("<", "\\u003c")
    page = files(__package__).joinpath("timeline.html").read_text(encoding="utf-8")
    return page.replace("__LANES__", text)


def _groups(spans: list[Span], origin: float) -> dict[str, list[Row]]:
    groups: dict[str, list[Span]] = {group: [] for group in MOST_ROWS}
    for span in spans:
        if not span.is_empty_wait:
            groups[_group_of(span)].append(span)
    return {group: _rows(own, MOST_ROWS[group], origin) for group, own in groups.items() if own}


def _group_of(span: Span) -> str:
    if span.frame is not None:
        return "wire" if span.host is None else "running"
    return "running" if span.phase in WORK else span.phase


def _rows(spans: list[Span], most_rows: int, origin: float) -> list[Row]:
    boxes = lay_out([span for span in spans if span.frame is None], most_rows)
    count = 1 + max((box.row for box in boxes.values()), default=0)
    rows: list[Row] = [{"bars": [], "traffic": []} for _ in range(count)]
    for span in spans:
        if span in boxes:
            rows[boxes[span].row]["bars"].append(_cell(span, origin, boxes[span].height))
        else:
            row = 0 if span.host is None else boxes[span.host].row
            rows[row]["traffic"].append(_cell(span, origin))
    return rows


def _cell(span: Span, origin: float, height: int = 1) -> list[object]:
    """A span as a list, which keeps a long page small. Optional fields come last, in a dict."""
    start, end = round(span.start - origin, 7), round(span.end - origin, 7)
    extras = {
        "waited": span.waited and round(span.waited, 7),
        "traits": span.traits or None,
        "pass": span.pass_number,
        "parent": span.parent and span.parent.name,
        "height": height if height > 1 else None,
        "size": span.frame and span.frame.size,
        "bytes": span.frame and show_bytes(span.frame),
    }
    given = {key: value for key, value in extras.items() if value is not None}
    return [start, end, span.phase, span.result, span.name, given]
