"""Errors, logs and observers show what came, and keep what was sent to themselves."""

import logging
import traceback
from contextlib import suppress

import pytest
import trio

from tests.devices.wires import LINES, fake_device, is_event, lose
from tests.tracing.helpers import page_data
from trio_commands import CommandError, CommandTimeoutError, RecoveryError
from trio_commands.devices import (
    AwaitReply,
    Datagrams,
    Delimited,
    DeviceState,
    FramingError,
    Sized,
    Tagged,
    open_device,
)
from trio_commands.devices._io import logbook
from trio_commands.testing import Corrupt, Delay, Disconnect, Drop, FakeDevice, Noise
from trio_commands.tracing import EventKind, Timeline

WIRE = "trio_commands.devices.wire"


async def test_a_timeout_says_that_nothing_came(wire, caplog):
    async with fake_device(wire) as device:
        assert str(await lose(device, wire)).endswith("nothing was received")


@pytest.mark.parametrize(
    ("options", "per_request", "text"),
    [
        ({}, {"accept": b"".__eq__}, "b're a' came, but accept turned it away"),
        ({"tag_of": bytes}, {}, "b're a' came, but no request has its tag"),
        ({"is_event": bool}, {}, "all that came was an event"),
    ],
)
async def test_a_timeout_says_what_turned_a_frame_away(wire, options, per_request, text, caplog):
    async with fake_device(wire, **options) as device:
        assert text in str(await lose(device, wire, Delay(0), **per_request))


async def test_a_reply_that_ties_with_the_watchdog_is_not_blamed_on_is_last(wire):
    async with fake_device(wire) as device:  # The order of the tasks decides each tie.
        errors = {str(await lose(device, wire, Delay(1))).partition("s: ")[2] for _ in range(60)}
    late = "the reply came just as the time ran out, so the watchdog is too short"
    assert errors == {"nothing was received", late}


async def test_an_echo_that_never_comes_fails_a_request_or_a_send(wire):
    async with fake_device(wire, echo=True, resync=AwaitReply(lost_after=1)) as device:
        for call in (device.request, device.send, device.send_now):
            with pytest.raises(CommandTimeoutError, match="its echo never came"):
                await call(b"!a")


async def test_an_echo_that_was_not_declared_is_named_and_masked(caplog):
    wire = FakeDevice(lambda request: b"ERR " + request + b"?", LINES)
    async with fake_device(wire) as device:
        error = await lose(device, wire, Delay(0), b"PIN 1234", accept=b"ok".__eq__)
    hint = "(each * repeats a request; if it is an echo, give echo=True)"
    assert f"b'ERR ********?' {hint}" in str(error)


async def test_a_timeout_shows_a_frame_that_failed_its_check(caplog):
    framing = Sized(lambda _: 2, check=b"ok".__eq__)
    wire = FakeDevice(bytes, framing)
    async with fake_device(wire, framing) as device:
        assert "check turned it away" in str(await lose(device, wire, Corrupt(1), b"ok"))


async def test_a_refusal_says_how_long_a_reply_has_been_owed_and_what_to_do(wire, caplog):
    async with fake_device(wire) as device:
        await lose(device, wire)
        with pytest.raises(RecoveryError, match=r"still owed, after 6 s.*lost_after.*urgent.*on_c"):
            await device.request(b"b")


async def test_a_device_that_is_offline_is_called_that(wire, caplog):
    async with fake_device(wire) as device:
        await lose(device, wire)
        wire.power_off()
        with pytest.raises(RecoveryError, match=r"offline: .*powered off"):
            await device.request(b"b")
        with pytest.raises(trio.BrokenResourceError, match="offline"):
            await device.send_now(b"b")


async def converse(device, wire):
    await device.request(b"a")
    wire.emit(b"EVT")
    await lose(device, wire, Delay(2), b"b")
    await device.wait_for(DeviceState.READY)


async def test_the_wire_log_has_every_write_and_frame_with_its_fate(wire, caplog):
    async with fake_device(wire, is_event=is_event, name="bath") as device:
        caplog.set_level("DEBUG", WIRE)
        await converse(device, wire)
    records = [record for record in caplog.records if record.name == WIRE]
    assert {record.levelno for record in records} == {logging.DEBUG}
    assert [record.getMessage() for record in records] == [
        r"bath: sent b'a\n'",
        "bath: received b're a', a reply",
        "bath: received b'EVT', an event",
        r"bath: sent b'b\n'",
        "bath: OUT_OF_STEP",
        "bath: discarded b're b': its request had timed out or was cancelled",
        "bath: READY",
        "bath: CLOSED",
    ]


async def test_observers_get_the_traffic_under_its_commands(wire):
    events = []
    async with fake_device(wire, is_event=is_event) as device:
        remove = device.processor.add_observer(events.append)
        await converse(device, wire)
        remove()
    a, b = (event.id for event in events if event.kind is EventKind.RUNNING)
    traffic = [event for event in events if hasattr(event.detail, "fate")]
    assert [(e.kind.name, e.parent_id, e.detail.data, e.detail.fate) for e in traffic] == [
        ("SENT", a, b"a\n", ""),
        ("RECEIVED", a, b"re a", "a reply"),
        ("RECEIVED", None, b"EVT", "an event"),
        ("SENT", b, b"b\n", ""),
        ("DISCARDED", b, b"re b", "its request had timed out or was cancelled"),
    ]
    states = [event.detail for event in events if event.kind is EventKind.DEVICE_STATE]
    assert states == [DeviceState.OUT_OF_STEP, DeviceState.READY]


@pytest.mark.parametrize("with_bytes", [False, True])
async def test_a_timeline_draws_the_traffic(wire, with_bytes):
    async with fake_device(wire, is_event=is_event) as device:
        with Timeline(wire=with_bytes).record(device.processor) as timeline:
            await converse(device, wire)
    [row] = page_data(timeline.to_html())[0]["running"]
    drawn = [(mark[2], mark[5]["size"], mark[5].get("bytes")) for mark in row["traffic"]]
    expected = [("sent", 2, r"b'a\n'"), ("received", 4, "b're a'"), ("sent", 2, r"b'b\n'")]
    assert drawn == [(kind, size, text if with_bytes else None) for kind, size, text in expected]
    assert "(state: OUT_OF_STEP)" in str(timeline) and "(discarded: its request" in str(timeline)


async def test_with_no_observer_no_event_is_made(wire, monkeypatch):
    made = []
    monkeypatch.setattr(logbook, "Traffic", lambda *args: made.append(args))
    async with fake_device(wire, is_event=is_event) as device:
        await converse(device, wire)
    assert made == []


@pytest.mark.parametrize("fault", [Drop(), Delay(1.5), Disconnect(), Noise(b"\0"), Corrupt(-1)])
@pytest.mark.parametrize("echo", ["none", "declared", "undeclared", "late"])
async def test_the_bytes_of_a_request_show_only_on_the_wire_log(caplog, fault, echo):
    def observe(event):
        texts.append(f"{event!r} {device!r} {device.processor!r} {device.processor.pending!r}")

    secret, texts = b"PASS " + b"hunter" + b"2", []
    wire = FakeDevice(lambda _: b"ok", LINES, echo=echo in ("declared", "undeclared"))
    options = {"echo": echo == "declared", "resync": AwaitReply(lost_after=2)}
    caplog.set_level("DEBUG")
    async with fake_device(wire, **options) as device:
        device.processor.add_observer(observe)
        with Timeline().record(device.processor) as timeline:
            for payload in (secret, b"next", secret + b"\nx", secret.decode()):
                wire.inject(fault)
                try:
                    await device.request(payload, accept=b"ok".__eq__)
                except (CommandError, trio.BrokenResourceError, ValueError, TypeError) as error:
                    texts += traceback.format_exception(error)
                if echo == "late" and payload == b"next":
                    wire.emit(secret)
    texts += str(timeline), timeline.to_html(), timeline.to_chrome_trace()
    texts += (caplog.handler.format(record) for record in caplog.records if record.name != WIRE)
    assert [text for text in texts if "hunter2" in text] == []
    assert "hunter2" in caplog.text


async def test_every_log_line_names_its_device(wire, caplog):
    caplog.set_level("DEBUG")
    with suppress(CommandTimeoutError):
        async with fake_device(wire, name="bath", on_close=lambda _: 1 / 0) as device:
            wire.emit(b"stray")
            wire.power_off()
            await trio.sleep(1)
            wire.power_on()
            raise await lose(device, wire)
    assert len(caplog.records) > 8
    assert [message for message in caplog.messages if not message.startswith("bath: ")] == []


async def test_a_message_that_repeats_is_counted_and_logged_ever_more_rarely(wire, caplog):
    async with fake_device(wire) as device:
        await device.request(b"a")
        wire.emit_bytes(b"stray\n" * 1000)
        await trio.sleep(1)
        assert len(caplog.messages) == 10 and "(512 like this so far)" in caplog.messages[-1]
        await trio.sleep(3600)
        wire.emit(b"another")
        await trio.sleep(1)
    assert "another" in caplog.messages[-1]


@pytest.mark.usefixtures("caplog")
async def test_a_framing_error_does_not_quote_an_echoed_request():
    fake = FakeDevice(lambda _: None, Delimited(b"\r"), echo=True)
    framing = Delimited(b"\n", send=b"\r", max_frame=8)
    async with open_device(fake.connect, framing, watchdog=1) as device:
        with pytest.raises(FramingError, match="echo=True") as caught:
            await device.request(b"LOGIN hunter2hunter2")
    assert "hunter" not in str(caught.value)


async def test_under_tagged_a_late_reply_is_no_warning(wire):
    wire.inject(Delay(1.5))
    async with open_device(wire.connect, Delimited(b"\n"), watchdog=1, resync=Tagged()) as device:
        with pytest.raises(CommandTimeoutError):
            await device.request(b"a", accept=b"re a".__eq__)
        assert await device.request(b"b", accept=b"re b".__eq__) == b"re b"


def test_datagrams_with_echo_are_refused(wire):
    with pytest.raises(ValueError, match="is_event"):
        open_device(wire.connect, Datagrams(), watchdog=1, echo=True)


async def test_a_timeout_says_that_all_that_came_was_empty():
    wire = FakeDevice(lambda _: b"", LINES)
    framing = Delimited(b"\n", skip_empty=True)
    async with fake_device(wire, framing, resync=Tagged()) as device:
        with pytest.raises(CommandTimeoutError, match=r"all that came was empty$"):
            await device.request(b"a", accept=bool)
        assert trio.current_time() == 1


async def test_a_timeout_says_that_all_that_came_was_the_reply_to_another_request():
    wire = FakeDevice({b"b": b"b"}.get, LINES)
    wire.inject(Delay(0.5), when=b"b".__eq__)
    async with fake_device(wire, tag_of=bytes, concurrency=2, gap=0) as device:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(device.request, b"b")
            with pytest.raises(CommandTimeoutError, match=r"was the reply to another request$"):
                await device.request(b"a")
        assert trio.current_time() == 1
        device.assume_in_sync()
