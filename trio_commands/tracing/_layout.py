"""Giving spans rows on the page, so that none overlap and each is below what it is nested in."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from trio_commands.tracing._spans import Span


@dataclass(slots=True)
class Box:
    """The room that a span takes, with all that is nested in it."""

    start: float
    end: float
    row: int = 0
    height: int = 1


def lay_out(spans: list[Span], most_rows: int) -> dict[Span, Box]:
    """Boxes never overlap, so the steps of commands that run side by side stay apart.

    Past `most_rows`, spans share the last row. A parent must come before its children.
    """
    boxes = {span: Box(span.start, span.end) for span in spans}
    inside: dict[Span | None, list[Box]] = {}
    for span, box in boxes.items():
        inside.setdefault(span.host if span.host in boxes else None, []).append(box)
    for span, box in reversed(boxes.items()):  # Sizes go from the inside out.
        if children := inside.get(span):
            box.height = min(1 + _pack(children, most_rows), most_rows)
            box.end = max(box.end, *(child.end for child in children))
    _pack(inside.get(None, []), most_rows)
    for span, box in boxes.items():  # Places go from the outside in.
        for child in inside.get(span, ()):
            child.row = min(box.row + 1 + child.row, most_rows - 1)
    return boxes


def _pack(boxes: list[Box], most_rows: int) -> int:
    """Put each box as high as it fits. Returns the number of rows that they take."""
    busy_until: list[float] = []
    for box in boxes:
        for row, until in enumerate(busy_until):
            if row >= min(box.row + box.height, most_rows - 1):
                break
            if until > box.start:
                box.row = row + 1
        bottom = box.row + box.height
        busy_until += [-inf] * (bottom - len(busy_until))
        busy_until[box.row : bottom] = [box.end] * box.height
    return len(busy_until)
