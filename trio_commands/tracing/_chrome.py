"""A timeline in the Trace Event format: a process for each lane, and threads for concurrency."""

from __future__ import annotations

import json
from collections.abc import Iterator
from heapq import heappop, heappush

from trio_commands.tracing._spans import WORK, Span, by_lane, show_bytes

TraceEvent = dict[str, object]
_BAND_ARGS = {"halted": "reason", "state": "state"}


def to_chrome_trace(spans: list[Span]) -> str:
    events = [
        event
        for pid, lane in enumerate(by_lane(spans).values(), 1)
        for event in _lane_events(lane, pid, spans[0].start)
    ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _lane_events(spans: list[Span], pid: int, origin: float) -> Iterator[TraceEvent]:
    yield {"ph": "M", "name": "process_name", "pid": pid, "tid": 0, "args": {"name": spans[0].lane}}
    threads = _Threads()
    for number, span in enumerate(spans):
        # Whole microseconds, since rounding errors in `ts + dur` could break the nesting.
        start, end = (round((time - origin) * 1e6) for time in (span.start, span.end))
        event = {"name": _name(span), "cat": span.phase, "pid": pid, "tid": 0, "args": _args(span)}
        if span.frame is not None:
            yield event | {"ph": "i", "s": "t", "tid": threads.of(span.host), "ts": start}
        elif span.phase in WORK:
            yield event | {"ph": "X", "tid": threads.place(span), "ts": start, "dur": end - start}
        elif not span.is_empty_wait:
            yield from _async_events(span, event | {"id2": {"local": hex(number)}}, start, end)


def _async_events(span: Span, event: TraceEvent, start: int, end: int) -> Iterator[TraceEvent]:
    """A wait or a band. These overlap without nesting, which only async events can show.

    The local id keeps them with their process, since Perfetto takes a plain `id` to be global.
    Perfetto makes a track for each outermost name. So the outer slice is named for the phase
    alone, and an inner slice says which command waited, or which state it was.
    """
    inner = {"name": f"{span.phase}: {span.title}", "args": {}}
    yield event | {"ph": "b", "ts": start}
    yield event | inner | {"ph": "b", "ts": start}
    yield event | inner | {"ph": "e", "ts": end}
    yield event | {"ph": "e", "ts": end}


def _name(span: Span) -> str:
    return span.title if span.phase in WORK else span.phase


def _args(span: Span) -> dict[str, object]:
    if span.phase in _BAND_ARGS:
        return {_BAND_ARGS[span.phase]: span.name}
    if span.frame is None:
        facts = {"result": span.result, "pass": span.pass_number}
        return {key: value for key, value in facts.items() if value}
    words = {
        "fate": span.frame.fate,
        "command": span.parent and span.parent.name,
        "bytes": show_bytes(span.frame),
    }
    return {"size": span.frame.size} | {key: text for key, text in words.items() if text}


class _Threads:
    """Spans on one thread must nest. A span that would not nest goes to a free thread."""

    def __init__(self) -> None:
        self._free_from: list[tuple[float, int]] = []
        self._thread: dict[Span, int] = {}
        self._children_end: dict[Span, float] = {}

    def of(self, span: Span | None) -> int:
        return 0 if span is None else self._thread[span]

    def place(self, span: Span) -> int:
        parent = span.parent
        if (
            parent in self._thread
            and span.end <= parent.end
            and span.start >= self._children_end.get(parent, parent.start)
        ):
            thread, self._children_end[parent] = self._thread[parent], span.end
        else:
            is_free = self._free_from and self._free_from[0][0] <= span.start
            thread = heappop(self._free_from)[1] if is_free else len(self._free_from) + 1
            heappush(self._free_from, (span.end, thread))
        self._thread[span] = thread
        return thread
