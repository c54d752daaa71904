"""Requests, exchanges and events."""

import gc
import tracemalloc
from contextlib import suppress

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from tests.helpers import logged_errors, noop
from trio_commands import CommandTimeoutError, RecoveryError
from trio_commands.devices import (
    Delimited,
    FramingError,
    Reconnect,
    Sized,
    Tagged,
    open_device,
)
from trio_commands.testing import Delay, FakeDevice, Split

LINES = Delimited(b"\n")


def is_event(frame):
    return b"+" in frame


@pytest.fixture
async def device(wire):
    async with open_device(wire.connect, LINES, watchdog=1, is_event=is_event) as device:
        yield device


async def test_request_request_until_and_send(device, wire):
    assert await device.request(b"a") == b"re a"
    assert await device.request_until(b"a,b", lambda f: f == b"re b") == [b"re a", b"re b"]
    with assert_checkpoints():
        await device.send(b"!c")
    async with device.processor.exclusive(watchdog=1):
        assert await device.request(b"nested") == b"re nested"
    assert wire.received == [b"a", b"a,b", b"!c", b"nested"]
    assert repr(device) == "<Device 'device': idle, 0 pending; connected>"


async def test_a_rejected_frame_and_one_that_began_earlier_never_answer(device, wire, caplog):
    caplog.set_level("INFO")
    assert await device.request(b"a,b", accept=lambda f: f == b"re b") == b"re b"
    wire.inject(Split(2, 0.01))
    await device.send(b"odd")
    await wait_all_tasks_blocked()
    assert await device.request(b"c") == b"re c"
    assert [message.split("'")[1] for message in caplog.messages] == ["re a", "re odd"]


async def test_events_go_to_their_channel_unless_claimed(device, wire):
    wire.emit(b"+1")
    assert await device.request(b"+2,a") == b"re a"
    async with device.exchange(claim=lambda frame: b"+4" in frame) as x:
        await x.send(b"+3,+4")
        assert await x.receive() == b"re +4"
    assert [await device.events.receive() for _ in range(3)] == [b"+1", b"re +2", b"re +3"]


async def test_is_event_sees_each_frame_once_and_events_end_with_the_device(wire):
    seen = []
    async with open_device(
        wire.connect, LINES, watchdog=1, is_event=lambda f: seen.append(f) or is_event(f)
    ) as device:
        await device.request_until(b"a,+,b", lambda frame: frame == b"re b")
    assert seen == [b"re a", b"re +", b"re b"]
    assert [event async for event in device.events] == [b"re +"]
    assert repr(device) == "<Device 'device': closed>"
    for use in (device.request, device.send_now):
        with pytest.raises(trio.ClosedResourceError):
            await use(b"a")


async def test_a_flood_of_events_keeps_the_newest(device, wire, caplog):
    for batch in range(11):
        wire.emit_bytes(b"".join(b"+%d\n" % (10_000 * batch + n) for n in range(10_000)))
        assert await device.request(b"a") == b"re a"
    assert (device.dropped_events, len(caplog.records)) == (10_000, 14)
    assert await device.events.receive() == b"+10000"
    await device.events.aclose()
    assert await device.request(b"+,a") == b"re a"


async def test_a_hundred_megabytes_with_no_delimiter_leave_memory_flat(caplog):
    class Flood(trio.abc.Stream):
        sent = 0

        async def receive_some(self, max_bytes=None):
            await trio.sleep(0.001)
            Flood.sent += 65536
            return b"x" * 65536

        async def send_all(self, data):
            pass

        aclose = wait_send_all_might_not_block = staticmethod(noop)

    async def connect():
        return Flood()

    tracemalloc.start()
    gc.disable()  # Memory must not depend on when the collector runs.
    try:
        async with open_device(connect, LINES, watchdog=1, gap=0, resync=Reconnect()) as device:
            while Flood.sent < 100e6:
                with pytest.raises(FramingError, match="max_frame=1048576"):
                    await device.request(b"a")
                caplog.clear()
    finally:
        gc.enable()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6


async def test_an_exchange_can_go_in_lockstep_or_pipeline(device, caplog):
    async with device.exchange() as x:
        await x.send(b"a,left")
        assert await x.receive() == b"re a"
        await x.send(b"b\n", raw=True)
        assert await x.receive() == b"re b"
        await x.send(b"c")
        await x.send(b"d")
        for expected in (b"c", b"d", b"e"):
            assert await x.receive() == b"re " + expected
            if expected == b"c":
                await x.send(b"e")
    assert len(caplog.records) == 1 and "re left" in caplog.text
    with pytest.raises(trio.ClosedResourceError):
        await x.receive()


async def test_an_exchange_can_only_listen_and_then_owes_nothing(device, wire, nursery):
    async def later():
        await trio.sleep(0.5)
        wire.emit(b"hello")

    nursery.start_soon(later)
    with pytest.raises(CommandTimeoutError):
        async with device.exchange() as x:
            assert await x.receive() == b"hello"
            await x.receive()
    assert await device.request(b"a") == b"re a"


@pytest.mark.parametrize("cut", range(1, 9))
async def test_a_prompt_is_a_frame_however_the_bytes_are_cut(cut):
    replies = {b"sms": b"\n> +ring\n", b"text": b"OK\n"}
    wire = FakeDevice(replies.get, Delimited(b"\n", send=b""))
    wire.inject(Split(cut, 0.1))
    async with open_device(
        wire.connect, LINES, watchdog=1, is_event=lambda f: not f or is_event(f)
    ) as device:
        async with device.exchange(prompt=b"> ") as x:
            await x.send(b"sms")
            assert await x.receive() == b"> "
            await x.send(b"text")
            assert await x.receive() == b"OK"
    assert [event async for event in device.events] == [b"", b"+ring"]


@pytest.mark.usefixtures("caplog")
async def test_an_exchange_cut_at_its_prompt_owes_an_unknown_amount():
    wire = FakeDevice(lambda _: b"> ", Delimited(b"\n", send=b""))
    async with open_device(wire.connect, LINES, watchdog=1) as device:
        with trio.CancelScope() as scope:
            async with device.exchange(prompt=b"> ") as x:
                await x.send(b"sms", is_last=lambda _: True)
                await x.receive()
                scope.cancel()
                await x.send(b"text")
        with pytest.raises(RecoveryError, match="unknown amount"):
            await device.request(b"would become the text")
    assert wire.received == [b"sms"]


async def test_done_says_that_nothing_is_owed_and_allows_a_nested_request(device):
    with suppress(OSError):
        async with device.exchange() as x:
            await x.send(b"a")
            await x.receive()
            with pytest.raises(RuntimeError, match="done"):
                await device.request(b"b")
            x.done()
            assert await device.request(b"c") == b"re c"
            raise OSError
    assert await device.request(b"d") == b"re d"


@pytest.mark.usefixtures("caplog")
async def test_a_send_after_a_nested_timeout_resyncs_outside_the_watchdog(device, wire):
    wire.inject(Delay(4))
    async with device.exchange(watchdog=2) as x:
        with pytest.raises(CommandTimeoutError):
            await device.request(b"late")
        await x.send(b"a")
        assert (await x.receive(), trio.current_time(), x.command.deadline) == (b"re a", 4.05, 6.05)
        x.done()
        with pytest.raises(CommandTimeoutError):
            await device.request(b"!never")
        with pytest.raises(RecoveryError, match="still owed"):
            await x.send(b"b")


async def test_a_test_that_raises_fails_the_request_and_the_reply_stays_owed(device, wire, caplog):
    with pytest.raises(ZeroDivisionError):
        await device.request(b"a", accept=lambda _: 1 / 0)
    wire.emit(b"b")
    with pytest.raises(RecoveryError):
        await device.request(b"c")
    device.assume_in_sync()
    async with device.exchange() as x:
        wire.inject(Delay(0.1))
        await x.send(b"d", is_last=lambda _: {}[0])
        await trio.sleep(0.2)
    assert [type(error) for error in logged_errors(caplog)] == [ZeroDivisionError, KeyError]


async def test_misuse(wire):
    for arguments, options, message in [
        ((wire.connect(), LINES), {}, "coroutine object"),
        ((wire.connect, b"\n"), {}, "Delimited"),
        ((wire.connect, LINES), {"resync": Tagged}, r"Tagged\(\)"),
        ((wire.connect, LINES), {"is_event": noop}, "is async"),
        ((wire.connect, LINES), {"recover": noop}, "recover"),
        ((noop, LINES), {}, "trio.abc.Stream"),
    ]:
        with pytest.raises(TypeError, match=message):
            async with open_device(*arguments, watchdog=1, **options):
                pass
    async with open_device(wire.connect, Sized(len), watchdog=1, resync=Tagged()) as device:
        with pytest.raises(TypeError, match="needs accept="):
            await device.request(b"a")
        with pytest.raises(TypeError, match="bytes"):
            await device.send("text")
        with pytest.raises(TypeError, match="unknown option"):
            await device.send(b"a", timeout=1)
    assert wire.received == []


@pytest.mark.usefixtures("caplog")
async def test_a_pipeline_cut_short_owes_an_unknown_amount_if_a_request_had_no_is_last(device):
    with suppress(OSError):
        async with device.exchange() as x:
            await x.send(b"a,OK")
            await x.send(b"b,OK", is_last=lambda frame: frame == b"re OK")
            raise OSError
    with pytest.raises(RecoveryError, match="unknown amount"):
        await device.request(b"c")


async def test_a_pipelined_send_keeps_a_half_received_frame_of_an_unread_reply(device, wire):
    wire.inject(Split(7, 0.5))
    async with device.exchange() as x:
        await x.send(b"a,b")
        await wait_all_tasks_blocked()
        await x.send(b"c")
        assert [await x.receive() for _ in range(3)] == [b"re a", b"re b", b"re c"]


@pytest.mark.usefixtures("caplog")
async def test_an_error_from_is_last_is_raised_though_the_reply_then_ends(device):
    def is_last(frame):
        return {b"re a": False, b"re c": True}[frame]

    with pytest.raises(KeyError):
        await device.request_until(b"a,b,c", is_last)
    with pytest.raises(KeyError):
        async with device.exchange() as x:
            await x.send(b"a,b,c", is_last=is_last)
            await x.receive()


async def test_two_tasks_cannot_receive_at_once(device):
    async with device.exchange() as x, trio.open_nursery() as nursery:
        nursery.start_soon(x.receive)
        await wait_all_tasks_blocked()
        with pytest.raises(trio.BusyResourceError):
            await x.receive()
        nursery.cancel_scope.cancel()


@pytest.mark.usefixtures("caplog")
async def test_a_reply_that_ends_with_the_prompt_is_over_though_that_is_unread():
    wire = FakeDevice(lambda _: b"42\n> ", Delimited(b"\n", send=b""))
    async with open_device(wire.connect, LINES, watchdog=1) as device:
        async with device.exchange(prompt=b"> ") as x:
            await x.send(b"get", is_last=b"> ".__eq__)
            assert await x.receive() == b"42"
        assert await device.request(b"get") == b"42"
