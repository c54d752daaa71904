"""What a timeline keeps of the events that it hears, and for how long."""

from __future__ import annotations

import enum
from collections import deque
from typing import NamedTuple

from trio_commands._common.events import Admission, Event, EventKind, Traffic
from trio_commands.chains._reporting import ChainEvent

MOST_BYTES = 64  # Of each write or frame, and only with `wire=True`.

# The phase that each kind of event begins or ends.
STARTS = {
    EventKind.PENDING: "waiting",
    EventKind.RUNNING: "running",
    EventKind.RECOVERY_STARTED: "recovery",
    EventKind.STEP_STARTED: "step",
}
ENDS = {EventKind.RECOVERY_ENDED: "recovery", EventKind.STEP_ENDED: "step"}
# A band is a condition of a whole lane. It lasts until the next event of the same band.
BANDS = {
    EventKind.HALTED: "halted",
    EventKind.HALT_CLEARED: "halted",
    EventKind.DEVICE_STATE: "state",
}


class Frame(NamedTuple):
    """A write or a frame. `head` is its first bytes, or None if bytes are not kept."""

    size: int
    fate: str
    head: bytes | None


class Mark(NamedTuple):
    """What is kept of an event: no exception, since that would hold the user's data."""

    lane: str | None
    kind: EventKind
    id: int
    parent_id: int | None
    name: str
    time: float
    result: str
    seconds: float = 0
    traits: tuple[str, ...] = ()
    frame: Frame | None = None
    phase: str | None = None  # Only for a `ChainEvent`, whose kind does not tell the phase.
    pass_number: int | None = None
    opener: Mark | None = None  # An ending keeps its start, which leaves the deque long before.


class Marks:
    """The newest marks, and the starts of what has not ended."""

    def __init__(self, most: int, keeps_bytes: bool) -> None:
        self._keeps_bytes = keeps_bytes
        self._newest: deque[Mark] = deque(maxlen=most)
        self._open: dict[object, Mark] = {}  # By id, or by lane and band.
        self._traits: dict[int, tuple[str, ...]] = {}  # By id, from `PENDING` until the start.

    def __len__(self) -> int:
        return len(self._newest)

    def add(self, lane: str | None, event: Event) -> None:
        if event.kind is not EventKind.PROGRESS:
            self._newest.append(self._mark(lane, event))

    def is_halted(self, lane: str) -> bool:
        return (lane, "halted") in self._open

    def forget_open_work(self) -> None:
        """Call this after a gap in the recording, since open work may have ended in the gap."""
        self._open = {key: mark for key, mark in self._open.items() if mark.kind in BANDS}
        self._traits.clear()

    def all(self) -> list[Mark]:
        newest = list(self._newest)
        kept = {(m.id, m.kind) for m in newest}
        starts = [*self._open.values(), *(m.opener for m in newest if m.opener is not None)]
        dropped = [m for m in starts if (m.id, m.kind) not in kept]
        return sorted(dropped, key=lambda m: (m.time, m.id)) + newest

    def _mark(self, lane: str | None, event: Event) -> Mark:
        kind, detail = event.kind, event.detail
        name = detail.name if isinstance(detail, enum.Enum) else event.name
        mark = Mark(lane, kind, event.id, event.parent_id, name, event.time, result_of(event))
        if isinstance(event, ChainEvent):
            mark = mark._replace(phase=event.phase, pass_number=event.pass_number)
            return self._pair(mark._replace(traits=("rollback",)) if event.is_rollback else mark)
        if isinstance(detail, Traffic):
            head = bytes(detail.data[:MOST_BYTES]) if self._keeps_bytes else None
            return mark._replace(frame=Frame(len(detail.data), detail.fate, head))
        if isinstance(detail, (int, float)):
            return mark._replace(seconds=detail)
        if isinstance(detail, Admission):
            self._traits[event.id] = traits_of(detail)
        if traits := self._traits.get(event.id):
            mark = mark._replace(traits=traits)
        if kind is EventKind.PENDING:
            return mark
        self._traits.pop(event.id, None)
        return self._pair(mark)

    def _pair(self, mark: Mark) -> Mark:
        """Join an ending to its start. The mark of a band may end one band and start the next."""
        key = (mark.lane, BANDS[mark.kind]) if mark.kind in BANDS else mark.id
        opener = self._open.pop(key, None)
        if mark.kind in STARTS or mark.kind in (EventKind.HALTED, EventKind.DEVICE_STATE):
            self._open[key] = mark
        return mark if opener is None else mark._replace(opener=opener)


def traits_of(admission: Admission) -> tuple[str, ...]:
    """The words that explain why a command ran beside others, or kept them out."""
    traits = {
        "urgent": admission.urgent,
        "read-only": admission.read_only,
        "reservation": admission.reserves,
    }
    return tuple(word for word, applies in traits.items() if applies)


def result_of(event: Event) -> str:
    """For an ending, one of finished, cancelled, skipped, aborted and watchdog."""
    if isinstance(event, ChainEvent) and event.was_skipped:
        return "skipped"
    if event.kind not in ENDS:
        return event.kind.name.lower()
    if event.detail is None:
        return "finished"
    return "aborted" if isinstance(event.detail, Exception) else "cancelled"
