"""Commands, recoveries, steps and halts as OpenTelemetry spans."""

from __future__ import annotations

import enum
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from trio_commands import CommandProcessor
from trio_commands._common.errors import Halted, leaves
from trio_commands._common.events import (
    Admission,
    Event,
    EventKind,
    Traffic,
    chain_observers,
    observe,
)
from trio_commands.chains._reporting import ChainEvent, Tracer
from trio_commands.tracing._marks import result_of

if TYPE_CHECKING:
    from opentelemetry.trace import Span, TracerProvider

_CREATED = {EventKind.PENDING, EventKind.RECOVERY_STARTED, EventKind.STEP_STARTED}
_STARTED = {EventKind.RUNNING, EventKind.RECOVERY_STARTED, EventKind.STEP_STARTED}
_PASSING = {EventKind.PROGRESS, EventKind.SETTLING}
_MOMENTS = {
    EventKind.HALTED: "halted",
    EventKind.HALT_CLEARED: "halt cleared",
    EventKind.DEVICE_STATE: "device state",
}
_FLAGS = ("urgent", "read_only", "exclusive", "reserves")
_RECORDED_IN = "_trio_commands_trace_id"


def trace_with_opentelemetry(
    processor: CommandProcessor, *, tracer_provider: TracerProvider | None = None
) -> ExitStack:
    """From now on, report a processor's work as OpenTelemetry spans.

    Each command, recovery, halt and change of a device's state gets a span. So does each step of
    the chains that run in this task, or in tasks that it starts later. A device's traffic shows
    as sizes, never as bytes::

        with trace_with_opentelemetry(bath.processor):
            await bath.request(b"IN_PV_00")

    A command's span begins at submission, and its event `started` ends the wait. While the span is
    open, traffic adds the events `sent`, `received` and `discarded`.

    An abort or a timeout sets the status `ERROR`, with the error's message, and `error.type`, the
    error's full class name, on every span that it ends. The exception is recorded once in a trace,
    on the innermost of those spans. A cancellation is not an error.

    The spans `halted`, `halt cleared` and `device state` have no length. A span is exported only
    when it ends, so a span as long as the halt would hide the halt while it matters.

    The other attributes all begin with "trio_commands.":

    - "processor", on all but steps: the processor's name.
    - "priority", on commands. Also "urgent", "read_only", "exclusive" and "reserves", if true.
    - "result", on commands, recoveries and steps: finished, cancelled, skipped, aborted or
      watchdog. Also "halted", if the work ended with `Halted`.
    - "reason" on halts, "state" on states, and "size" and "fate" on traffic.

    Args:
        processor: The processor to trace. For a device, pass `device.processor`.
        tracer_provider: Where the spans go. By default, OpenTelemetry's global provider.

    Returns:
        A context manager. Leaving it, or its `close()`, stops new spans. Open spans still end.

    Raises:
        ImportError: The `otel` extra is not installed.
        TypeError: `processor` is not a `CommandProcessor`.
    """
    if not isinstance(processor, CommandProcessor):
        raise TypeError(f"expected a processor, such as device.processor, not {processor!r}")
    spans, stack = _Spans(processor, tracer_provider), ExitStack()
    stack.callback(spans.stop)
    stack.enter_context(observe(spans))
    return stack


class _Spans(Tracer):
    """The observer that makes the spans.

    An observer is called in the contextvars of the work that it hears about. So the current span
    is the right parent for a new span, and a span that we make current becomes the parent of
    whatever the work itself traces. This also holds for commands that run side by side.
    """

    def __init__(self, processor: CommandProcessor, provider: TracerProvider | None) -> None:
        try:
            from opentelemetry import context, trace
        except ImportError as error:
            error.add_note("trace_with_opentelemetry needs the `otel` extra of trio-commands")
            raise
        self.is_active = True
        self._context, self._trace = context, trace
        self._tracer = trace.get_tracer("trio_commands", tracer_provider=provider)
        self._processor_name = processor.name
        self._open: dict[int, Span] = {}
        self._tokens: dict[int, Any] = {}
        self._unsubscribe = processor.add_observer(self)

    def __call__(self, event: Event) -> None:
        if isinstance(event.detail, Traffic):
            self._add_traffic(event, event.detail)
        elif event.kind in _MOMENTS:
            self._add_moment(event)
        elif isinstance(event, ChainEvent) and event.phase != "step":
            pass  # Attempts and pauses get no span.
        elif event.kind not in _PASSING:
            self._follow(event)

    def stop(self) -> None:
        """Make no new spans. Those that are open still end properly."""
        self.is_active = False
        if not self._open:
            self._unsubscribe()

    def _add_traffic(self, event: Event, traffic: Traffic) -> None:
        if event.parent_id in self._open:
            fate = {"fate": traffic.fate} if traffic.fate else {}
            attributes = _prefixed(size=len(traffic.data), **fate)
            self._open[event.parent_id].add_event(event.kind.name.lower(), attributes)

    def _add_moment(self, event: Event) -> None:
        if self.is_active:
            state = event.detail
            what = {"state": state.name} if isinstance(state, enum.Enum) else {"reason": event.name}
            attributes = _prefixed(processor=self._processor_name, **what)
            self._tracer.start_span(_MOMENTS[event.kind], attributes=attributes).end()

    def _follow(self, event: Event) -> None:
        if event.kind in _CREATED and self._is_in_charge(event):
            attributes = self._attributes(event)
            self._open[event.id] = self._tracer.start_span(event.name, attributes=attributes)
        span = self._open.get(event.id)
        if span is None or event.kind is EventKind.PENDING:
            return
        if event.kind in _STARTED:
            span.add_event("started")
            self._tokens[event.id] = self._context.attach(self._trace.set_span_in_context(span))
        else:
            self._end(span, event)

    def _is_in_charge(self, event: Event) -> bool:
        """With several processors traced, only the first active observer makes a step's span."""
        if event.kind is not EventKind.STEP_STARTED:
            return self.is_active
        tracers = (s for s in chain_observers.get() if isinstance(s, _Spans) and s.is_active)
        return next(tracers, None) is self

    def _attributes(self, event: Event) -> dict[str, Any]:
        if event.kind is EventKind.STEP_STARTED:  # A step belongs to no processor.
            return {}
        if not isinstance(event.detail, Admission):
            return _prefixed(processor=self._processor_name)
        flags = {flag: True for flag in _FLAGS if getattr(event.detail, flag)}
        return _prefixed(processor=self._processor_name, priority=event.priority, **flags)

    def _end(self, span: Span, event: Event) -> None:
        if event.id in self._tokens:
            self._context.detach(self._tokens.pop(event.id))
        try:
            self._describe_ending(span, result_of(event), event.detail)
        finally:  # An error's `__str__` is the user's code, and may raise.
            self._open.pop(event.id).end()
            if not self.is_active:
                self.stop()

    def _describe_ending(self, span: Span, result: str, error: object) -> None:
        span.set_attribute("trio_commands.result", result)
        if isinstance(error, Halted):
            span.set_attribute("trio_commands.halted", True)
        if result != "cancelled" and isinstance(error, Exception):
            span.set_attribute("error.type", _full_name(type(error)))
            span.set_status(self._trace.StatusCode.ERROR, str(error) or None)
            _record_once(span, error)


def _record_once(span: Span, error: Exception) -> None:
    """Record an error on the innermost span that it ends, and not again on those around it.

    The trace's id is kept on the error, which may cross processors and has no weak references.
    """
    trace_id = span.get_span_context().trace_id
    new = [leaf for leaf in leaves(error) if vars(leaf).get(_RECORDED_IN) != trace_id]
    if new and span.is_recording():
        span.record_exception(error)
        for leaf in new:
            vars(leaf)[_RECORDED_IN] = trace_id


def _full_name(kind: type) -> str:
    """As OpenTelemetry writes `exception.type`, so that the two can be matched."""
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _prefixed(**attributes: object) -> dict[str, Any]:
    return {f"trio_commands.{key}": value for key, value in attributes.items()}
