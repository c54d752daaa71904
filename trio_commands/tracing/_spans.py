"""Turning marks into stretches of time. No I/O here."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from trio_commands._common.events import EventKind
from trio_commands.tracing._marks import BANDS, ENDS, STARTS, Frame, Mark

CHAINS = "chains"  # The lane of steps that run outside any recorded command.
UNFINISHED = "unfinished"
WORK = ("running", "recovery", "step", "attempt", "paused")  # The phases that nest.
DEEPEST = 60  # Spans that nest deeper are indented no further.


@dataclass(slots=True, eq=False)
class Span:
    """One phase of something. Traffic is a span of no length, with a `frame`."""

    lane: str
    phase: str  # One of WORK; waiting or settling; halted or state; sent, received or discarded.
    name: str
    start: float
    end: float
    parent: Span | None
    result: str = UNFINISHED
    waited: float | None = None
    traits: tuple[str, ...] = ()
    frame: Frame | None = None
    pass_number: int | None = None
    depth: int = 0

    def __post_init__(self) -> None:
        if self.parent is not None:  # A chain that relaunches itself would nest without end.
            self.depth = min(self.parent.depth + 1, DEEPEST)

    @property
    def title(self) -> str:
        """The name, with its traits."""
        return f"{self.name} [{', '.join(self.traits)}]" if self.traits else self.name

    @property
    def is_empty_wait(self) -> bool:
        """True for the wait of a command that started at once, which is not worth drawing."""
        return self.phase == "waiting" and self.start == self.end and not self.result

    @property
    def host(self) -> Span | None:
        """The work that this span is drawn inside. None for a frame after its command's end."""
        parent = self.parent
        if parent is None or parent.phase not in WORK or parent.lane != self.lane:
            return None
        return None if self.frame is not None and self.start > parent.end else parent


def to_spans(marks: list[Mark], now: float) -> list[Span]:
    """In order of starting, so a parent is before its children. Open spans end at `now`."""
    builder = _Builder(now)
    for mark in marks:
        builder.add(mark)
    return builder.spans


class _Builder:
    def __init__(self, now: float) -> None:
        self.spans: list[Span] = []
        self._now = now
        self._latest: dict[object, Span] = {}  # By id, or by lane and band.
        # What starts inside a `retry` names the step as its parent, but is drawn inside the
        # attempt. These are the open attempts by that step's id, with the innermost last.
        self._attempts: dict[int | None, list[Span]] = {}

    def add(self, mark: Mark) -> None:
        if mark.frame is not None:
            self._new(mark, mark.kind.name.lower(), mark.time, result=mark.frame.fate)
        elif mark.kind is EventKind.SETTLING:
            end = self._now if mark.seconds == inf else mark.time + mark.seconds
            self._new(mark, "settling", end, result="")
        elif mark.kind in BANDS:
            self._change_band(mark)
        elif mark.kind in STARTS:
            self._start(mark)
        else:
            self._end(mark)

    def _start(self, mark: Mark) -> None:
        wait = self._latest.get(mark.id)
        span = self._latest[mark.id] = self._new(mark, mark.phase or STARTS[mark.kind], self._now)
        if span.phase == "attempt" and span.parent is not None:
            self._attempts.setdefault(mark.parent_id, []).append(span)
        if wait is not None:
            wait.end, wait.result, span.waited = mark.time, "", mark.time - wait.start

    def _end(self, mark: Mark) -> None:
        span = self._latest.get(mark.id)
        if span is None:  # It began before the recording, or never ran and its arrival was dropped.
            span = self._new(mark, mark.phase or ENDS.get(mark.kind, "running"), mark.time)
        span.end, span.result = mark.time, "" if span.phase == "paused" else mark.result
        if span in (attempts := self._attempts.get(mark.parent_id, [])):
            attempts.remove(span)

    def _change_band(self, mark: Mark) -> None:
        band = BANDS[mark.kind]
        if (earlier := self._latest.pop((mark.lane, band), None)) is not None:
            earlier.end = mark.time
        if mark.kind is not EventKind.HALT_CLEARED:
            self._latest[mark.lane, band] = self._new(mark, band, self._now, result="")

    def _new(self, mark: Mark, phase: str, end: float, result: str = UNFINISHED) -> Span:
        attempts = self._attempts.get(mark.parent_id)
        parent = attempts[-1] if attempts else self._latest.get(mark.parent_id)
        lane = mark.lane or (CHAINS if parent is None else parent.lane)
        span = Span(lane, phase, mark.name, mark.time, end, parent, result)
        span.traits, span.frame, span.pass_number = mark.traits, mark.frame, mark.pass_number
        self.spans.append(span)
        return span


def by_lane(spans: list[Span]) -> dict[str, list[Span]]:
    lanes: dict[str, list[Span]] = {}
    for span in spans:
        lanes.setdefault(span.lane, []).append(span)
    return lanes


def show_bytes(frame: Frame) -> str | None:
    """The bytes that were kept: as a literal if they are text, and otherwise in hex."""
    if frame.head is None:
        return None
    is_text = all(32 <= byte < 127 or byte in b"\t\r\n" for byte in frame.head)
    shown = repr(frame.head) if is_text else frame.head.hex(" ")
    return shown if len(frame.head) == frame.size else f"{shown} …"
