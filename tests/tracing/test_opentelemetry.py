import sys

import pytest
import trio
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from tests.helpers import fail, noop
from tests.tracing.helpers import Wire
from trio_commands import CommandTimeoutError, open_processor, open_queue, reserve
from trio_commands.chains import CommandExecutor, logged, retry, with_timeout
from trio_commands.tracing import observe, trace_with_opentelemetry


class Provider(TracerProvider):
    def __init__(self):
        super().__init__()
        self.exporter = InMemorySpanExporter()
        self.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.get_tracer("test").start_as_current_span

    def spans(self):
        return {span.name: span for span in self.exporter.get_finished_spans()}

    def parents(self):
        spans = self.exporter.get_finished_spans()
        names = {span.context.span_id: span.name for span in spans}
        return sorted((span.name, span.parent and names[span.parent.span_id]) for span in spans)


async def test_each_span_is_under_its_submitters():
    async def inner():
        await trio.sleep(1)
        with provider.span("own"):
            pass

    async def submit(name):
        with provider.span(f"submitter of {name}"):
            await processor.enqueue(noop, name=name)

    provider = Provider()
    chain = CommandExecutor(logged("step", lambda _: processor.run(inner)))
    async with open_queue(max_pending=1) as processor, open_queue() as other:
        trace_with_opentelemetry(processor, tracer_provider=provider)
        trace_with_opentelemetry(other, tracer_provider=provider)
        with provider.span("request"):
            await processor.enqueue(chain.run, name="chain")
        await submit("a")
        await submit("waited for room")
    assert provider.parents() == [
        ("a", "submitter of a"),
        ("chain", "request"),
        ("inner", "step"),
        ("own", "inner"),
        ("request", None),
        ("step", "chain"),
        ("submitter of a", None),
        ("submitter of waited for room", None),
        ("waited for room", "submitter of waited for room"),
    ]


async def test_status_and_exception_even_after_tracing_stops(caplog):
    provider = Provider()
    async with open_processor(watchdog=1, delay_before_next=1) as processor:
        with trace_with_opentelemetry(processor, tracer_provider=provider):
            processor.enqueue_nowait(noop, name="fine")
            processor.enqueue_nowait(fail, OSError("no carrier"), name="fails")
            processor.enqueue_nowait(trio.sleep_forever, name="stalls")
            processor.enqueue_nowait(noop, name="unwanted").cancel()
        processor.enqueue_nowait(noop, name="untraced")
    spans = provider.spans()
    assert {
        n: (s.status.status_code, s.attributes["trio_commands.result"]) for n, s in spans.items()
    } == {
        "fine": (StatusCode.UNSET, "finished"),
        "fails": (StatusCode.ERROR, "aborted"),
        "stalls": (StatusCode.ERROR, "watchdog"),
        "unwanted": (StatusCode.UNSET, "cancelled"),
    }
    assert spans["fails"].events[-1].attributes["exception.message"] == "no carrier"
    assert not processor._scheduler.publisher.observers


async def test_without_opentelemetry_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    async with open_queue() as processor:
        with pytest.raises(ImportError, match="`otel` extra"):
            trace_with_opentelemetry(processor)


async def test_stopping_one_observer_leaves_the_others():
    provider, events = Provider(), []
    async with open_queue() as first, open_queue() as second:
        tracing = trace_with_opentelemetry(first, tracer_provider=provider)
        with observe(events.append):
            trace_with_opentelemetry(second, tracer_provider=provider)
            tracing.close()
            await CommandExecutor(len).run()
        await CommandExecutor(repr).run()
    assert (len(events), provider.parents()) == (2, [("len", None), ("repr", None)])


def recorded(provider):
    spans = provider.exporter.get_finished_spans()
    return [span.name for span in spans for event in span.events if event.name == "exception"]


async def test_an_error_is_recorded_once_and_marks_every_span_that_it_ends():
    provider, error = Provider(), OSError("no carrier")
    chain = CommandExecutor(logged("step", lambda _: other.run(fail, error, name="inner")))
    async with open_queue() as processor, open_queue() as other:
        trace_with_opentelemetry(processor, tracer_provider=provider)
        trace_with_opentelemetry(other, tracer_provider=provider)
        for _ in range(2):  # The same error in another trace is news again.
            with pytest.raises(OSError):
                await processor.run(chain.run, name="outer")
    assert recorded(provider) == ["inner", "inner"]
    assert {
        name: (span.attributes["error.type"], span.status.description)
        for name, span in provider.spans().items()
    } == dict.fromkeys(["inner", "step", "outer"], ("OSError", "no carrier"))


async def test_a_group_is_recorded_only_if_it_holds_something_new():
    async def gather(*others):
        try:
            await processor.run(fail, OSError(), name="inner")
        except OSError as error:
            raise ExceptionGroup("all", [error, *others]) from None

    provider = Provider()
    async with open_queue() as processor:
        trace_with_opentelemetry(processor, tracer_provider=provider)
        for name, others in [("old", []), ("new", [trio.TooSlowError()])]:
            with pytest.raises(ExceptionGroup):
                await processor.run(gather, *others, name=name)
    assert recorded(provider) == ["inner", "inner", "new"]


async def test_commands_side_by_side_each_have_their_own_children():
    async def outer(name):
        await trio.sleep(1)
        await processor.run(trio.sleep, 1, name=f"in {name}")

    provider = Provider()
    async with open_queue(concurrency=2) as processor:
        trace_with_opentelemetry(processor, tracer_provider=provider)
        processor.enqueue_nowait(outer, "a", name="a")
        processor.enqueue_nowait(outer, "b", name="b")
    assert provider.parents() == [("a", None), ("b", None), ("in a", "a"), ("in b", "b")]


async def test_a_reservation_is_around_its_own_commands_and_not_its_guests():
    provider = Provider()
    async with open_queue() as processor, trio.open_nursery() as nursery:
        trace_with_opentelemetry(processor, tracer_provider=provider)
        nursery.start_soon(guest, processor)
        async with reserve(processor, watchdog=9, name="soak"):
            await processor.run(noop, name="own")
            await trio.sleep(2)
    assert provider.parents() == [("guest", None), ("own", "soak"), ("soak", None)]
    assert provider.spans()["guest"].attributes["trio_commands.read_only"] is True
    assert provider.spans()["soak"].attributes["trio_commands.reserves"] is True


async def guest(processor):
    await trio.sleep(1)
    await processor.run(noop, name="guest", read_only=True)


async def test_a_halt_is_exported_at_once_with_what_it_cancelled_and_what_passed_it():
    provider = Provider()
    async with open_queue(name="p") as processor:
        trace_with_opentelemetry(processor, tracer_provider=provider)
        processor.enqueue_nowait(noop, name="heat")
        processor.halt("door")
        await processor.run(noop, name="off", urgent=True)
        processor.halt("fire")
        processor.clear_halt()
    command = {"processor": "p", "priority": 0}
    assert [
        (span.name, {k.removeprefix("trio_commands."): v for k, v in span.attributes.items()})
        for span in provider.exporter.get_finished_spans()
    ] == [
        ("halted", {"processor": "p", "reason": "door"}),
        ("heat", command | {"result": "cancelled", "halted": True}),
        ("off", command | {"result": "finished", "urgent": True}),
        ("halted", {"processor": "p", "reason": "fire"}),
        ("halt cleared", {"processor": "p", "reason": "fire"}),
    ]


async def test_traffic_shows_as_sizes_and_never_as_bytes():
    provider = Provider()
    async with open_queue() as processor:
        trace_with_opentelemetry(processor, tracer_provider=provider)
        wire = Wire(processor)
        wire.state("READY")
        await processor.run(wire.ask, b"hunter2", b"hunter2?")
        wire.traffic("DISCARDED", b"hunter2", "late", wire.last_request)
    state, ask = provider.exporter.get_finished_spans()
    assert (state.name, state.attributes["trio_commands.state"]) == ("device state", "READY")
    assert [(event.name, dict(event.attributes)) for event in ask.events] == [
        ("started", {}),
        ("sent", {"trio_commands.size": 7}),
        ("received", {"trio_commands.size": 8, "trio_commands.fate": "reply"}),
    ]
    assert "hunter2" not in state.to_json() + ask.to_json()


def test_only_a_processor_can_be_traced():
    with pytest.raises(TypeError, match=r"device\.processor, not 'bath'"):
        trace_with_opentelemetry("bath")


async def test_a_step_has_one_span_whether_it_is_retried_paused_or_skipped():
    provider, soak = Provider(), logged("soak", lambda _: trio.sleep(9))
    hang = retry(with_timeout(1, logged("hang", soak)), on=CommandTimeoutError)
    async with open_queue() as processor:
        trace_with_opentelemetry(processor, tracer_provider=provider)
        with pytest.raises(CommandTimeoutError):
            async with CommandExecutor(soak, hang).open_run() as run:
                await trio.sleep(1)
                run.pause()
                run.skip()
                await run.wait_paused()
                run.resume()
    assert provider.parents() == [("hang", None), ("soak", None)]
    assert provider.spans()["soak"].attributes["trio_commands.result"] == "skipped"
    assert provider.spans()["hang"].attributes["error.type"] == "trio_commands.CommandTimeoutError"
