"""Commands, recoveries and steps as OpenTelemetry spans."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from trio_commands import CommandProcessor
from trio_commands._common.errors import describe
from trio_commands._common.events import Event, EventKind, chain_observers, observe
from trio_commands.tracing._spans import result_of

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

_CREATED = {EventKind.PENDING, EventKind.RECOVERY_STARTED, EventKind.STEP_STARTED}
_STARTED = {EventKind.RUNNING, EventKind.RECOVERY_STARTED, EventKind.STEP_STARTED}
_PASSING = {EventKind.PROGRESS, EventKind.SETTLING}


def trace_with_opentelemetry(
    processor: CommandProcessor, *, tracer_provider: TracerProvider | None = None
) -> ExitStack:
    """From now on, make a span for each command, and for each step of chains run from here.

    To stop, use what it returns as a context manager, or call its `close()`.
    """
    spans, stack = _Spans(tracer_provider), ExitStack()
    spans.unsubscribe = processor.add_observer(spans)
    stack.callback(spans.stop)
    stack.enter_context(observe(spans))
    return stack


class _Spans:
    """An observer. It is called in the contextvars of the work that it hears about.

    So the current span is the right parent, and the span that it makes current is the parent of
    whatever the work itself traces.
    """

    unsubscribe: Callable[[], None]

    def __init__(self, provider: TracerProvider | None) -> None:
        try:
            from opentelemetry import context, trace
        except ImportError as error:
            error.add_note("trace_with_opentelemetry needs the `otel` extra of trio-commands")
            raise
        self.is_active = True
        self._context, self._trace = context, trace
        self._tracer = trace.get_tracer("trio_commands", tracer_provider=provider)
        self._open: dict[int, Span] = {}
        self._tokens: dict[int, Any] = {}

    def __call__(self, event: Event) -> None:
        if event.kind in _CREATED and self._is_in_charge(event):
            self._open[event.id] = self._tracer.start_span(event.name)
        span = self._open.get(event.id)
        if span is None or event.kind in _PASSING:
            return
        if event.kind is EventKind.PENDING:
            span.set_attribute("trio_commands.priority", event.priority)
        elif event.kind in _STARTED:
            span.add_event("started")
            self._tokens[event.id] = self._context.attach(self._trace.set_span_in_context(span))
        else:
            self._end(span, event)

    def stop(self) -> None:
        """Make no new spans. Those that are open still end properly."""
        self.is_active = False
        if not self._open:
            self.unsubscribe()

    def _is_in_charge(self, event: Event) -> bool:
        """With several processors traced, only one of us makes a step's span."""
        if event.kind is not EventKind.STEP_STARTED:
            return self.is_active
        rivals = (s for s in chain_observers.get() if isinstance(s, _Spans) and s.is_active)
        return next(rivals, None) is self

    def _end(self, span: Span, event: Event) -> None:
        if event.id in self._tokens:
            self._context.detach(self._tokens.pop(event.id))
        span.set_attribute("trio_commands.result", result := result_of(event))
        if result != "cancelled" and isinstance(event.detail, Exception):
            span.record_exception(event.detail)
            span.set_status(self._trace.StatusCode.ERROR, describe(event.detail))
        self._open.pop(event.id).end()
        if not self.is_active:
            self.stop()
