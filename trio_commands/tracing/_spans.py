"""Turning a stream of events into stretches of time. No I/O here."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from trio_commands._common.events import Event, EventKind

CHAINS = "chains"  # The lane of steps that run outside any recorded command.
UNFINISHED = "unfinished"
DEEPEST = 60
_OPENERS = {
    EventKind.PENDING: "waiting",
    EventKind.RUNNING: "running",
    EventKind.RECOVERY_STARTED: "recovery",
    EventKind.STEP_STARTED: "step",
}
_CLOSERS = {EventKind.RECOVERY_ENDED: "recovery", EventKind.STEP_ENDED: "step"}


class Mark(NamedTuple):
    """What a timeline keeps of an event: no exception, since that would hold the user's data."""

    lane: str | None
    kind: EventKind
    id: int
    parent_id: int | None
    name: str
    time: float
    result: str
    seconds: float
    opener: Mark | None  # An ending keeps its start, which may be dropped long before it is.


@dataclass(slots=True, eq=False)
class Span:
    lane: str
    phase: str  # waiting, running, recovery, settling or step
    name: str
    start: float
    end: float
    parent: Span | None
    result: str = UNFINISHED
    waited: float | None = None
    depth: int = 0

    def __post_init__(self) -> None:
        if self.parent is not None:  # A chain that relaunches itself would nest without end.
            self.depth = min(self.parent.depth + 1, DEEPEST)


class Marks:
    """The newest marks, and the starts of what has not ended."""

    def __init__(self, most: int) -> None:
        self.newest: deque[Mark] = deque(maxlen=most)
        self.open: dict[int, Mark] = {}

    def add(self, lane: str | None, event: Event) -> None:
        is_ending = event.kind not in _OPENERS and event.kind is not EventKind.SETTLING
        mark = _mark(lane, event, self.open.pop(event.id, None) if is_ending else None)
        if event.kind in _OPENERS and event.kind is not EventKind.PENDING:
            self.open[event.id] = mark
        self.newest.append(mark)

    def all(self) -> list[Mark]:
        newest = list(self.newest)
        kept = set(map(id, newest))
        starts = [*self.open.values(), *(m.opener for m in newest if m.opener is not None)]
        dropped = [m for m in starts if id(m) not in kept]
        return sorted(dropped, key=lambda m: (m.time, m.id)) + newest


def _mark(lane: str | None, event: Event, opener: Mark | None) -> Mark:
    seconds = event.detail if isinstance(event.detail, (int, float)) else 0
    result = result_of(event)
    return Mark(
        lane, event.kind, event.id, event.parent_id, event.name, event.time, result, seconds, opener
    )


def result_of(event: Event) -> str:
    """For an ending, one of finished, cancelled, aborted and watchdog."""
    if event.kind not in _CLOSERS:
        return event.kind.name.lower()
    if event.detail is None:
        return "finished"
    return "aborted" if isinstance(event.detail, Exception) else "cancelled"


def to_spans(marks: Iterable[Mark], now: float) -> list[Span]:
    """In order of starting. What is still open ends `now`."""
    spans: list[Span] = []
    latest: dict[int, Span] = {}
    for m in marks:
        earlier = latest.get(m.id)
        parent = None if m.parent_id is None else latest.get(m.parent_id)
        lane = m.lane or (CHAINS if parent is None else parent.lane)
        if m.kind is EventKind.SETTLING:
            end = now if m.seconds == inf else m.time + m.seconds
            spans.append(Span(lane, "settling", m.name, m.time, end, parent, result=""))
        elif m.kind in _OPENERS:
            span = latest[m.id] = Span(lane, _OPENERS[m.kind], m.name, m.time, now, parent)
            spans.append(span)
            if earlier is not None:
                earlier.end, earlier.result, span.waited = m.time, "", m.time - earlier.start
        elif earlier is not None:
            earlier.end, earlier.result = m.time, m.result
        else:  # It began before the recording, or never ran and its arrival has been dropped.
            phase = _CLOSERS.get(m.kind, "running")
            spans.append(Span(lane, phase, m.name, m.time, m.time, parent, m.result))
    return spans
