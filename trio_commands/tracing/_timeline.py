"""`Timeline`: a bounded record of what ran, and when."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import trio

from trio_commands import CommandProcessor
from trio_commands._common.events import Event, EventKind, chain_observers, new_id, observe
from trio_commands._common.quantities import check_count, check_flag
from trio_commands.chains._reporting import Tracer
from trio_commands.tracing._chrome import to_chrome_trace
from trio_commands.tracing._html import to_html
from trio_commands.tracing._marks import Marks
from trio_commands.tracing._spans import CHAINS, Span, to_spans
from trio_commands.tracing._table import to_table

EARLIER_HALT = "since before the recording"


class _Steps(Tracer):
    """Hears chains for a timeline."""

    def __init__(self, marks: Marks) -> None:
        self._marks = marks
        self.open_blocks = 0

    def __call__(self, event: Event) -> None:
        if self.open_blocks:  # A task may keep the contextvar after `record` has ended.
            self._marks.add(None, event)


class Timeline:
    """A record of what ran, when, and why it waited, to show as a table, a page or a trace.

    It keeps names, times and sizes, and never arguments, values or errors::

        with Timeline().record(bath.processor) as timeline:
            await bath.request(b"IN_PV_00")
        print(timeline)
        Path("timeline.html").write_text(timeline.to_html(), encoding="utf-8")

    Args:
        max_events: How many of the newest events to keep. The start of unfinished work is kept too.
        wire: Also keep the first 64 bytes of each write and frame of a device, for the page and
            the Chrome trace. They may hold a password.

    Raises:
        TypeError: `max_events` is not an int, or `wire` is not a bool.
        ValueError: `max_events` is below 1.
    """

    def __init__(self, max_events: int = 100_000, *, wire: bool = False) -> None:
        self._marks = Marks(check_count("max_events", max_events), check_flag("wire", wire))
        self._lanes: WeakKeyDictionary[CommandProcessor, str] = WeakKeyDictionary()
        self._recording: set[CommandProcessor] = set()
        self._steps = _Steps(self._marks)
        self._stopped_at = 0.0

    def __len__(self) -> int:
        """The number of events that are kept."""
        return len(self._marks)

    def __str__(self) -> str:
        """A table with a row for each command, step, attempt, pause, halt and device state.

        Control characters in names are escaped, so the table is safe to print on a terminal.
        """
        return to_table(self._spans())

    @contextmanager
    def record(self, *processors: CommandProcessor) -> Iterator[Timeline]:
        """`with` this to record processors, and the chains that run in the block.

        Blocks may be nested or repeated, and all add to the same timeline.

        Args:
            processors: Each gets a lane. For a device, pass `device.processor`.

        Returns:
            A context manager, which gives this timeline.

        Raises:
            TypeError: One of them is not a `CommandProcessor`.
        """
        if not self._steps.open_blocks:
            self._marks.forget_open_work()
        with ExitStack() as stack:
            for processor in processors:
                self._attach(processor, stack)
            if self._steps not in chain_observers.get():
                stack.enter_context(observe(self._steps))
            self._steps.open_blocks += 1
            try:
                yield self
            finally:
                self._steps.open_blocks -= 1
                if trio.lowlevel.in_trio_run():
                    self._stopped_at = trio.current_time()

    def to_html(self) -> str:
        """Draw the timeline as a web page, with a lane for each processor.

        Commands that run side by side get rows of their own. Past 64 rows, they share the last.

        Returns:
            The page's text. It needs no other file and no network. Save it as UTF-8.
        """
        return to_html(self._spans())

    def to_chrome_trace(self) -> str:
        """Export the timeline for Perfetto, with a process for each lane.

        Work that runs side by side is on separate threads, and traffic is instant events. Waits,
        settling times, halts and states each have a track in their process.

        Returns:
            JSON text in the Trace Event format.
        """
        return to_chrome_trace(self._spans())

    def _attach(self, processor: CommandProcessor, stack: ExitStack) -> None:
        if not isinstance(processor, CommandProcessor):
            raise TypeError(f"record takes processors, such as device.processor, not {processor!r}")
        if processor not in self._recording:
            lane = self._lane_of(processor)
            stack.callback(processor.add_observer(partial(self._marks.add, lane)))
            self._recording.add(processor)
            stack.callback(self._recording.remove, processor)
            self._catch_up(lane, processor.statistics().halted)

    def _catch_up(self, lane: str, is_halted: bool) -> None:
        """A halt may have begun or been cleared while nobody was listening."""
        if is_halted != self._marks.is_halted(lane):
            kind = EventKind.HALTED if is_halted else EventKind.HALT_CLEARED
            self._marks.add(lane, Event(kind, new_id(), None, EARLIER_HALT, 0, trio.current_time()))

    def _lane_of(self, processor: CommandProcessor) -> str:
        if processor not in self._lanes:
            taken, lane, count = {CHAINS, *self._lanes.values()}, processor.name, 1
            while lane in taken:
                lane = f"{processor.name} ({(count := count + 1)})"
            self._lanes[processor] = lane
        return self._lanes[processor]

    def _spans(self) -> list[Span]:
        marks = self._marks.all()
        if not marks:
            return []
        is_live = self._steps.open_blocks and trio.lowlevel.in_trio_run()
        return to_spans(
            marks, max(trio.current_time() if is_live else self._stopped_at, marks[-1].time)
        )
