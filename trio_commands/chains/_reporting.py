"""Telling observers about the steps of a run."""

from __future__ import annotations

from dataclasses import dataclass

import trio

from trio_commands._common.calling import call_user
from trio_commands._common.events import (
    Event,
    EventKind,
    call_observer,
    chain_observers,
    enclosing_id,
    new_id,
)
from trio_commands.chains._context import Context
from trio_commands.chains._cursor import EACH_PASS, ROLLBACK, Cursor
from trio_commands.chains._structure import PlacedStep


@dataclass(frozen=True, slots=True)
class ChainEvent(Event):
    """The start or the end of a step, of one attempt of a `retry`, or of a pause."""

    phase: str = "step"  # Or "attempt" or "paused".
    pass_number: int | None = None  # Only for a step directly in a loop's body.
    was_skipped: bool = False
    is_rollback: bool = False  # Only for a step directly in a rollback section.


class Tracer:
    """One of our own observers, which is given `ChainEvent`s. Users' observers hear only steps."""

    def __call__(self, event: Event) -> None:
        raise NotImplementedError


class Report:
    """`with` this around a step, an attempt or a pause, to report its start and its end."""

    def __init__(self, cursor: Cursor, phase: str, name: str) -> None:
        self.id = new_id()
        self._parent_id = enclosing_id.get()
        self._observers = chain_observers.get()
        self._cursor, self._phase, self._name = cursor, phase, name

    def __enter__(self) -> Report:
        self._emit(EventKind.STEP_STARTED, None)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._emit(EventKind.STEP_ENDED, error)

    def _emit(self, kind: EventKind, error: BaseException | None) -> None:
        cursor, is_step = self._cursor, self._phase == "step"
        fields = kind, self.id, self._parent_id, self._name, 0, trio.current_time(), error
        pass_number = cursor.passes if is_step and cursor.section.label == EACH_PASS else None
        was_skipped = cursor.is_skipping and not isinstance(error, Exception)
        is_rollback = is_step and cursor.cleanup is not None and cursor.section.label == ROLLBACK
        extras = self._phase, pass_number, was_skipped, is_rollback
        for observer in self._observers:
            if isinstance(observer, Tracer):
                call_observer(observer, ChainEvent(*fields, *extras))
            elif is_step:
                call_observer(observer, Event(*fields))


def reported(cursor: Cursor, entry: PlacedStep) -> PlacedStep:
    """A copy of the entry that reports its step, as the parent of all that the step starts."""

    async def run(ctx: Context) -> object:
        with Report(cursor, "step", entry.name) as report:
            token = enclosing_id.set(report.id)
            try:
                return await call_user(entry.step, ctx)
            finally:
                enclosing_id.reset(token)

    return entry.run_by(run)
