"""A timeline as a table for a terminal."""

from __future__ import annotations

from trio_commands.tracing._spans import Span

_HEAD = ("start", "waited", "took", "result", "lane", "name")


def to_table(spans: list[Span]) -> str:
    # A wait that led to a start is shown in that row.
    rows = [_HEAD] + [_row(s, spans[0].start) for s in spans if s.phase != "waiting" or s.result]
    widths = [max(len(row[column]) for row in rows) for column in range(len(_HEAD) - 1)]
    line = "{:>%d}  {:>%d}  {:>%d}  {:<%d}  {:<%d}  {}" % tuple(widths)  # noqa: UP031
    return "\n".join(line.format(*row) for row in rows)


def _row(span: Span, origin: float) -> tuple[str, str, str, str, str, str]:
    length = f"{span.end - span.start:.3f}"
    waited = "" if span.waited is None else f"{span.waited:.3f}"
    name = {"settling": "(settling)", "recovery": "(recovery)"}.get(span.phase, span.name)
    return (
        f"{span.start - origin:.3f}",
        length if span.phase == "waiting" else waited,
        "" if span.phase == "waiting" else length,
        span.result,
        _printable(span.lane),
        "  " * span.depth + _printable(name),
    )


def _printable(name: str) -> str:
    """A name must not break its row, or speak to the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
