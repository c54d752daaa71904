"""Pauses, prompts and unanswered sends give a right reply or an error, which names its cause."""

import random
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import memory_stream_pair, wait_all_tasks_blocked

from tests.devices.wires import LINES, attempt, fake_device, lose, takes
from trio_commands import CommandError, CommandTimeoutError, Halted, RecoveryError
from trio_commands.devices import (
    AwaitReply,
    ConnectionLost,
    Delimited,
    DeviceState,
    FramingError,
    Marker,
    Reconnect,
    Sized,
    Tagged,
    open_device,
)
from trio_commands.testing import Delay, Disconnect, Drop, FakeDevice

PLUS = {"is_event": lambda frame: frame.startswith(b"+")}


@asynccontextmanager
async def by_hand(framing=LINES, **options):
    """A device, and a function that sends it bytes. A number among them is a pause."""

    async def connect():
        return ours

    async def say(*script):
        await wait_all_tasks_blocked()
        for item in script:
            await (theirs.send_all(item) if isinstance(item, bytes) else trio.sleep(item))
            await wait_all_tasks_blocked()

    ours, theirs = memory_stream_pair()
    async with open_device(connect, framing, watchdog=1, **options) as device:
        yield device, say


def events_of(device):
    return [
        device.events.receive_nowait()
        for _ in range(device.events.statistics().current_buffer_used)
    ]


# Pauses inside a frame


@pytest.mark.parametrize("way", ["request_until", "exchange"])
async def test_a_line_whose_tail_looks_like_an_event_does_not_vanish_from_a_reply(nursery, way):
    async def converse(payload, is_last):
        async with device.exchange() as x:
            await x.send(payload, is_last=is_last)
            return [await x.receive(), await x.receive()]

    async with by_hand(**PLUS) as (device, say):
        ask = converse if way == "exchange" else device.request_until
        reply = attempt(nursery, ask, b"q", b"OK".__eq__)
        await say(b"a 1.5E+03\nb 2.5E", 0.06, b"+03\nOK\n")
    assert reply.type is FramingError


async def test_a_loop_that_was_busy_has_observed_no_silence(nursery, clock):
    async with by_hand(**PLUS) as (device, say):
        reply = attempt(nursery, device.request_until, b"q", b"OK".__eq__)
        await say(b"a 1.5E+03\nb 2.5E")
        stream = device._requester._connector.connection.transport._stream
        stream.receive_stream.put_data(b"+03\nOK\n")
        clock.jump(0.06)
        await wait_all_tasks_blocked()
        assert (reply.value, events_of(device)) == ([b"a 1.5E+03", b"b 2.5E+03", b"OK"], [])


@pytest.mark.parametrize(
    ("line", "events"), [(b"NOT READY", [b"NOT READY"]), (b"DISCONNECTED", [])]
)
async def test_a_frame_that_comes_a_byte_at_a_time_is_not_cut(line, events):
    def is_event(frame):
        seen.append(frame)
        return frame in (b"NOT READY", b"CONNECTED")

    seen, set_ups = [], []
    options = {"is_event": is_event, "is_reset": b"READY".__eq__, "on_connect": set_ups.append}
    async with by_hand(**options) as (device, say):
        await say(*[item for byte in line + b"\n" for item in (bytes([byte]), 0.001)])
        assert (seen, events_of(device), len(set_ups)) == ([line], events, 1)


async def test_no_empty_frame_follows_a_prompt(nursery):
    async def converse():
        async with device.exchange(prompt=b"> ") as x:
            await x.send(b"AT+CMGS", is_last=b"> ".__eq__)
            return await x.receive()

    seen = []
    lines = Delimited(b"\r\n", skip_empty=True)
    async with by_hand(lines, is_event=lambda frame: seen.append(frame) or True) as (device, say):
        prompt = attempt(nursery, converse)
        await say(b"> \r\nRING\r\n")
    assert (prompt.value, seen) == (b"> ", [b"RING"])


async def test_a_receive_that_begins_in_mid_frame_gets_the_next_whole_frame(nursery):
    async with by_hand() as (device, say), device.exchange() as x:
        await say(b"21.")
        reading = attempt(nursery, x.receive)
        await say(b"50\n21.51\n")
    assert reading.value == b"21.51"


@pytest.mark.parametrize(("before", "after"), [(0.1, 0), (0, 0.1)])
async def test_a_receive_does_not_skip_a_frame_that_is_glued_to_noise(
    nursery, before, after, caplog
):
    async with by_hand() as (device, say), device.exchange() as x:
        await say(b"\0", before)
        reading = attempt(nursery, x.receive)
        await say(after, b"first\nsecond\n")
    assert reading.type is FramingError


# Sends of an exchange


async def test_a_send_that_has_had_no_frame_stays_owed(wire, caplog):
    async with fake_device(wire) as device:
        wire.inject(Delay(0))
        wire.inject(Delay(0.5))
        async with device.exchange() as x:
            await x.send(b"a")
            await x.send(b"b")
            assert await x.receive() == b"re a"
        with pytest.raises(RecoveryError, match=r"call x\.done\(\)"):
            await device.request(b"c")
    assert wire.received == [b"a", b"b"]


async def test_done_says_that_a_send_is_never_answered(wire):
    async with fake_device(wire) as device:
        async with device.exchange() as x:
            await x.send(b"!a")
            x.done()
        with takes(0):
            assert await device.request(b"c") == b"re c"


async def test_a_receive_that_gave_up_does_not_take_the_reply_to_the_next_send(wire):
    async with fake_device(wire) as device:
        async with device.exchange() as x:
            await x.send(b"a", is_last=bool)
            await x.receive()
            with trio.move_on_after(0.1):
                await x.receive()
            await x.send(b"b", is_last=bool)
            assert await x.receive() == b"re b"
        assert device.state is DeviceState.READY


# Work that grows


async def test_other_tasks_run_while_noise_is_checked(nursery, caplog):
    async def count_between_turns():
        while True:
            checked.append(0)
            await trio.lowlevel.checkpoint()

    def check(frame):
        checked[-1] += len(frame)
        return False

    checked = [0]
    sized = Sized(lambda b: 2 + int.from_bytes(b[:2]) if len(b) > 1 else None, check=check)
    async with by_hand(sized, gap=0) as (device, _):
        stream = device._requester._connector.connection.transport._stream
        stream.receive_stream.put_data(random.Random(0).randbytes(70_000))
        nursery.start_soon(count_between_turns)
        while sum(checked[-200:]) or sum(checked) == 0:
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    assert sum(checked) > 10**8 and max(checked) < 4 * (100_000 + 65_537)


async def test_an_event_is_tested_once_however_many_sends_are_unanswered(wire):
    claimed = []
    async with fake_device(wire, **PLUS) as device:
        async with device.exchange(claim=claimed.append) as x:
            for _ in range(100):
                await x.send(b"!a")
            wire.emit(b"+event")
            assert await device.events.receive() == b"+event"
            x.done()
    assert claimed == [b"+event"]


async def test_no_prompt_is_looked_for_once_its_exchange_has_ended(nursery):
    class Lines:
        """Each look at the unfinished frame copies all of it."""

        encode, looks = staticmethod(LINES.encode), 0

        def decoder(self):
            self.inner = LINES.decoder()
            self.feed = self.inner.feed
            return self

        @property
        def pending(self):
            self.looks += 1
            return self.inner.pending

    async with by_hand(framing := Lines()) as (device, say):
        async with device.exchange(prompt=b"> ") as x:
            await x.send(b"a")
            x.done()
        reply = attempt(nursery, device.request, b"b")
        await say(*[b"x" * 1000] * 50, b"\n")
    assert len(reply.value) == 50_000 and framing.looks < 10


# What errors say


async def test_with_tags_an_unconfirmed_request_says_what_does_confirm_it(wire):
    options = {"tag_of": lambda frame: 1, "resync": AwaitReply(lost_after=3)}
    async with fake_device(wire, **options) as device:
        await lose(device, wire)
        with pytest.raises(CommandTimeoutError, match="Ask again without urgent=True"):
            await device.request(b"off", urgent=True)
        assert await device.request(b"off") == b"re off"


async def test_assume_in_sync_ends_a_rest(wire):
    async with fake_device(wire, tag_of=lambda frame: 1, resync=AwaitReply(lost_after=0)) as device:
        for _ in range(3):
            await lose(device, wire)
            await trio.sleep(0.1)
        with pytest.raises(RecoveryError, match="rests"):
            await device.request(b"a")
        device.assume_in_sync()
        assert await device.request(b"a") == b"re a"


async def test_errors_name_their_device(wire, caplog):
    async def fails_with(kind, **options):
        with pytest.raises(kind, match=r"^oven: ") as caught:
            await device.request(b"a", **options)
        assert isinstance(caught.value, CommandError)

    async with fake_device(wire, name="oven") as device:
        wire.inject(Disconnect())
        await fails_with(ConnectionLost)
        await fails_with(RecoveryError)
        device.assume_in_sync()
        wire.inject(Drop())
        await fails_with(CommandTimeoutError)
        await fails_with(CommandTimeoutError, start_within=1)
        device.processor.halt()
        await fails_with(Halted)


async def test_a_reply_that_is_still_arriving_blames_the_watchdog(nursery):
    async with by_hand(Sized(lambda buffer: 100)) as (device, say):
        reply = attempt(nursery, device.request, b"q")
        await say(*[b"x", 0.03] * 100)
    assert str(reply.error).endswith(
        "after 34 bytes, the reply was still arriving, so the watchdog is too short"
    )


async def test_a_timeout_shows_the_greeting_if_nothing_else_came(nursery, caplog):
    async with by_hand(wait=False) as (device, say):
        await say(b"login: admin only\n")
        with pytest.raises(CommandTimeoutError, match="Before that, b'login: admin only' came"):
            await device.request(b"q")


# require_resync


def echo_marker():
    return b"mark", b"re mark".__eq__


@pytest.mark.parametrize("caller_has_gone", [False, True])
@pytest.mark.parametrize("resync", [Marker(echo_marker), Reconnect(), AwaitReply(lost_after=2)])
async def test_a_test_of_a_frame_can_require_a_resync(resync, caller_has_gone):
    def accept(frame):
        device.require_resync()
        return True

    wire, states = FakeDevice(lambda request: b"re " + request, LINES), []
    async with fake_device(wire, resync=resync) as device:
        wire.inject(Delay(0.5))
        with trio.move_on_after(0.1 if caller_has_gone else 1):
            assert await device.request(b"a", accept=accept) == b"re a"
        await trio.sleep(0.01)
        states.append(device.state)
        wire.emit(b"more nonsense")
        assert await device.request(b"b") == b"re b"
    assert DeviceState.READY not in states


async def test_under_marker_the_next_probe_is_then_due_at_once(wire, nursery):
    async with fake_device(wire, resync=Marker(echo_marker)) as device:
        device.require_resync()
        wire.inject(Drop())
        reply = attempt(nursery, device.request, b"a")
        await trio.sleep(1)
        device.require_resync()
    assert (reply.value, reply.after) == (b"re a", 1)


async def test_a_request_in_flight_is_then_given_no_frame(wire, nursery):
    async with fake_device(wire, resync=AwaitReply(lost_after=1)) as device:
        wire.inject(Delay(0.5))
        reply = attempt(nursery, device.request, b"a")
        await trio.sleep(0.1)
        device.require_resync()
    assert reply.type is CommandTimeoutError


async def test_with_ids_nothing_needs_a_resync_and_with_tags_it_is_refused(wire):
    async with fake_device(wire, resync=Tagged()) as device:
        device.require_resync()
        assert device.state is DeviceState.READY
    async with fake_device(wire, tag_of=len) as device:
        with pytest.raises(RuntimeError, match="which tag owes"):
            device.require_resync()
