"""`Timeline`: a bounded record of what ran, and when."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import trio

from trio_commands import CommandProcessor
from trio_commands._common.events import Event, EventKind, chain_observers, observe
from trio_commands._common.quantities import check_count
from trio_commands.tracing._chrome import to_chrome_trace
from trio_commands.tracing._html import to_html
from trio_commands.tracing._spans import CHAINS, Marks, Span, to_spans
from trio_commands.tracing._table import to_table


class Timeline:
    """Keeps the newest `max_events` events: names and times only, never arguments or values."""

    def __init__(self, max_events: int = 100_000) -> None:
        self._marks = Marks(check_count("max_events", max_events))
        self._lanes: WeakKeyDictionary[CommandProcessor, str] = WeakKeyDictionary()
        self._recording: set[CommandProcessor] = set()
        self._depth = 0
        self._stopped_at = 0.0

    def __len__(self) -> int:
        return len(self._marks.newest)

    def __str__(self) -> str:
        """A table for a terminal."""
        return to_table(self._spans())

    @contextmanager
    def record(self, *processors: CommandProcessor) -> Iterator[Timeline]:
        """Record these processors, and the chains that run in this block."""
        with ExitStack() as stack:
            for processor in processors:
                self._attach(processor, stack)
            if self._hear_step not in chain_observers.get():
                stack.enter_context(observe(self._hear_step))
            self._depth += 1
            try:
                yield self
            finally:
                self._depth -= 1
                if trio.lowlevel.in_trio_run():
                    self._stopped_at = trio.current_time()
                if not self._depth:
                    self._marks.open.clear()  # Their ends will never be heard.

    def to_html(self) -> str:
        """One self-contained page, with a lane for each processor."""
        return to_html(self._spans())

    def to_chrome_trace(self) -> str:
        """JSON text in the Trace Event format, which Perfetto opens."""
        return to_chrome_trace(self._spans())

    def _attach(self, processor: CommandProcessor, stack: ExitStack) -> None:
        if not isinstance(processor, CommandProcessor):
            raise TypeError(f"record takes processors, such as device.processor, not {processor!r}")
        if processor not in self._recording:
            stack.callback(processor.add_observer(partial(self._hear, self._lane_of(processor))))
            self._recording.add(processor)
            stack.callback(self._recording.remove, processor)

    def _lane_of(self, processor: CommandProcessor) -> str:
        if processor not in self._lanes:
            taken, lane, count = {CHAINS, *self._lanes.values()}, processor.name, 1
            while lane in taken:
                lane = f"{processor.name} ({(count := count + 1)})"
            self._lanes[processor] = lane
        return self._lanes[processor]

    def _hear(self, lane: str | None, event: Event) -> None:
        if event.kind is not EventKind.PROGRESS:
            self._marks.add(lane, event)

    def _hear_step(self, event: Event) -> None:
        if self._depth:  # A task may keep the contextvar after the block has ended.
            self._hear(None, event)

    def _spans(self) -> list[Span]:
        marks = self._marks.all()
        if not marks:
            return []
        is_live = self._depth and trio.lowlevel.in_trio_run()
        return to_spans(
            marks, max(trio.current_time() if is_live else self._stopped_at, marks[-1].time)
        )
