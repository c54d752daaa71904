"""Units that share a bus, and many requests in flight."""

import gc
import random
import tracemalloc
import zlib
from contextlib import suppress

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.devices.wires import LINES, attempt, fake_device, lose, takes
from trio_commands import CommandCancelled, CommandTimeoutError, Halted, RecoveryError
from trio_commands.devices import (
    AwaitReply,
    DeviceState,
    Marker,
    OutOfStep,
    Reconnect,
    Silence,
    Sized,
    Tagged,
)
from trio_commands.testing import Corrupt, Delay, Disconnect, FakeDevice


def open_bus(wire, lost_after=2, **options):
    """The tag is the last character."""
    resync = AwaitReply(lost_after=lost_after)
    return fake_device(wire, resync=resync, tag_of=lambda frame: frame[-1:], **options)


@pytest.mark.parametrize("resync", [Tagged(), Reconnect(), Marker(lambda: (b"", bool))])
def test_tag_of_needs_await_reply(wire, resync):
    with pytest.raises(ValueError, match="tag_of needs resync=AwaitReply"):
        fake_device(wire, tag_of=bytes, resync=resync)


def test_concurrency_needs_a_way_to_tell_replies_apart(wire):
    with pytest.raises(ValueError, match="concurrency above 1 needs"):
        fake_device(wire, concurrency=2)


async def test_a_given_tag_replaces_that_of_the_payload(caplog):
    wire = FakeDevice(lambda request: b"from 7", LINES)
    async with open_bus(wire) as bus:
        assert await bus.request(b"read", tag=b"7") == b"from 7"
        assert await bus.request_until(b"read", bool, tag=b"7") == [b"from 7"]
        async with bus.exchange() as x:
            await x.send(b"read", tag=b"7")
            assert await x.receive() == b"from 7"
        with pytest.raises(CommandTimeoutError, match="no request has its tag"):
            await bus.request(b"read")


async def test_one_request_for_each_tag_is_in_flight(wire):
    async with open_bus(wire, concurrency=8) as bus, trio.open_nursery() as nursery:
        wire.inject(Delay(0.5))
        calls = []
        for payload in (b"a1", b"b1", b"a2"):
            calls.append(attempt(nursery, bus.request, payload))
            await wait_all_tasks_blocked()
        assert wire.received == [b"a1", b"a2"]
    assert [call.value for call in calls] == [b"re a1", b"re b1", b"re a2"]


async def test_requests_of_one_tick_for_one_tag_take_turns(wire):
    async with open_bus(wire, concurrency=8) as bus, trio.open_nursery() as nursery:
        for _ in range(4):
            wire.inject(Delay(0.9))
        calls = [attempt(nursery, bus.request, b"%d 1" % n) for n in range(4)]
    assert [call.value for call in calls] == [b"re %d 1" % n for n in range(4)]
    assert sorted(call.after for call in calls) == [0.9, 1.8, 2.7, 3.6]


async def test_a_debt_holds_its_own_tag_in_order_and_no_other(wire):
    async with open_bus(wire) as bus, trio.open_nursery() as nursery:
        await lose(bus, wire, payload=b"a1")
        for payload in (b"b1", b"c1", b"d1"):
            attempt(nursery, bus.request, payload, name=payload.decode())
            await wait_all_tasks_blocked()
        with takes(0):
            assert await bus.request(b"a2") == b"re a2"
        assert [command.name for command in bus.processor.pending] == ["b1", "c1", "d1"]
    assert wire.received == [b"a1", b"a2", b"b1", b"c1", b"d1"]


async def test_an_id_that_wraps_around_does_not_get_the_late_reply(wire):
    async with open_bus(wire, concurrency=4) as bus:
        await lose(bus, wire, Delay(1.5), b"old 1")
        assert await bus.request(b"new 1") == b"re new 1"


@pytest.mark.parametrize("way", ["key", "cancel_pending", "halt"])
async def test_requests_that_wait_for_their_tag_can_be_reached(wire, way):
    async with open_bus(wire) as bus, trio.open_nursery() as nursery:
        await lose(bus, wire, payload=b"a1")
        waiting = attempt(nursery, bus.request, b"b1", key="setpoint")
        await wait_all_tasks_blocked()
        if way == "key":
            await bus.request(b"c1", key="setpoint")
        else:
            getattr(bus.processor, way)()
    assert (waiting.type, waiting.after) == (Halted if way == "halt" else CommandCancelled, 0)
    assert b"b1" not in wire.received


async def test_a_tag_rests_ever_longer_from_its_third_loss_until_it_answers(wire):
    async with open_bus(wire, lost_after=1) as bus:
        for rest in (0, 0, 1, 2, 4, 8, 10, 10):
            with takes(1):
                await lose(bus, wire, payload=b"a1")
            await trio.sleep(max(0.001, rest - 0.001))
            if rest:
                with takes(0), pytest.raises(RecoveryError, match="rests") as caught:
                    await bus.request(b"a1")
                assert isinstance(caught.value.__cause__, OutOfStep)
                await trio.sleep(0.002)
        assert await bus.request(b"a1") == b"re a1"
        await lose(bus, wire, payload=b"a1")
        assert await bus.request(b"a1") == b"re a1"


async def test_a_tag_that_has_rested_keeps_no_request_waiting_for_its_next_loss(wire):
    async with open_bus(wire) as bus:
        for _ in range(3):
            await lose(bus, wire, payload=b"a1")
        await trio.sleep(3)
        await lose(bus, wire, Delay(1.5), payload=b"a1")
        with takes(0), pytest.raises(RecoveryError, match="rests while another is missing"):
            await bus.request(b"a1")
        await trio.sleep(0.6)
        assert await bus.request(b"a1") == b"re a1"


async def test_urgent_requests_ignore_a_rest(wire):
    async with open_bus(wire, lost_after=1, on_close=lambda bus: bus.send(b"!OFF 1")) as bus:
        for _ in range(3):
            await lose(bus, wire, payload=b"a1")
        await trio.sleep(0.1)
        with takes(0):
            await bus.send(b"!OFF 1", urgent=True)
    assert wire.received[3:] == [b"!OFF 1"] * 2


async def test_an_urgent_request_that_is_answered_ends_the_rest(wire):
    async with open_bus(wire, lost_after=1) as bus:
        for _ in range(3):
            await lose(bus, wire, payload=b"a1")
        await trio.sleep(0.1)
        with takes(0):
            assert await bus.request(b"b1", urgent=True) == b"re b1"
            assert await bus.request(b"c1") == b"re c1"


async def test_a_debt_that_cannot_expire_fails_its_tag_after_recover_timeout(wire):
    async with open_bus(wire, lost_after=float("inf")) as bus:
        await lose(bus, wire, payload=b"a1")
        for wait in (5, 0):
            with takes(wait), pytest.raises(RecoveryError, match="still owed"):
                await bus.request(b"b1")
        assert await bus.request(b"a2") == b"re a2"
        bus.assume_in_sync()
        assert await bus.request(b"c1") == b"re c1"


async def test_a_request_that_waits_for_its_tag_still_learns_that_the_device_is_offline(
    wire, caplog
):
    async with open_bus(wire) as bus:
        await lose(bus, wire, payload=b"a1")
        wire.power_off()
        with trio.fail_after(7), pytest.raises(RecoveryError, match="offline"):
            await bus.request(b"b1")


async def test_a_connection_that_ends_in_mid_frame_adds_no_unknown_debt(wire):
    async with open_bus(wire, lost_after=float("inf")) as bus:
        wire.emit_bytes(b"half a fra")
        await wait_all_tasks_blocked()
        with takes(0.15):
            bus.reconnect()
            assert await bus.request(b"a1") == b"re a1"


@pytest.mark.long
async def test_what_is_kept_about_lost_tags_is_bounded():
    async def lose_many(tags):
        for tag in tags:
            with suppress(CommandTimeoutError):
                await bus.request(b"%d" % tag)
        wire.received.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    wire = FakeDevice(lambda _: None, LINES)
    async with fake_device(wire, tag_of=bytes, resync=AwaitReply(lost_after=2)) as bus:
        tracemalloc.start()
        try:
            before, after = await lose_many(range(200)), await lose_many(range(200, 1200))
        finally:
            tracemalloc.stop()
    assert after - before < 30_000


@pytest.mark.parametrize("options", [{"resync": Tagged()}, {"tag_of": lambda frame: frame[-1]}])
async def test_a_timeout_neither_drains_nor_delays_the_others(wire, options, caplog):
    def start(payload, **more):
        return attempt(nursery, bus.request, payload, accept=(b"re " + payload).__eq__, **more)

    async with fake_device(wire, concurrency=2, **options) as bus, trio.open_nursery() as nursery:
        lost, slow = start(b"!1"), start(b"!2", watchdog=3)
        await wait_all_tasks_blocked()
        queued = start(b"3")
        assert bus.state is DeviceState.READY
    assert [(call.type, call.after) for call in (lost, slow, queued)] == [
        (CommandTimeoutError, 1),
        (CommandTimeoutError, 3),
        (None, 1),
    ]


def sealed(body):
    return body + zlib.crc32(body).to_bytes(4)


RTU = Sized(lambda _: 7, check=lambda frame: frame == sealed(frame[:3]))


async def poll_a_bus(tasks, dead=(), damage=0.0, seconds=60):
    """Six units at 10 ms a transaction. Returns the share of the time that gave right values."""

    async def respond(request):
        if request[0] in dead:
            return None
        await trio.sleep(0.01)
        return sealed(request[:1] + request[1:3][::-1])

    async def poll(units):
        nonlocal answers
        while True:
            for unit in units:
                number = chance.randbytes(2)
                is_damaged = chance.random() < damage
                wire.inject(Corrupt(chance.randrange(7)) if is_damaged else None)
                try:
                    reply = await bus.request(sealed(bytes([unit]) + number))
                except (CommandTimeoutError, RecoveryError):
                    await trio.sleep(0.01 if len(units) == 1 else 0)
                else:
                    assert reply == sealed(bytes([unit]) + number[::-1])
                    answers += 1

    wire, chance, answers = FakeDevice(respond, RTU), random.Random(0), 0
    options = {"watchdog": 0.1, "resync": AwaitReply(lost_after=0.5), "tag_of": lambda f: f[0]}
    async with fake_device(wire, RTU, **options) as bus, trio.open_nursery() as nursery:
        for first in range(tasks):
            nursery.start_soon(poll, range(1 + first, 7, tasks))
        await trio.sleep(seconds)
        nursery.cancel_scope.cancel()
    return answers * 0.01 / seconds


@pytest.mark.parametrize("tasks", [1, 6])
@pytest.mark.long
async def test_dead_units_leave_most_of_the_wire_to_the_others(tasks):
    assert await poll_a_bus(tasks, dead={2, 3, 5}) >= 0.85


@pytest.mark.parametrize("tasks", [1, 6])
async def test_damaged_replies_give_no_wrong_value(tasks, caplog):
    assert await poll_a_bus(tasks, damage=0.05, seconds=20) > 0.2


async def test_a_tag_whose_request_had_no_watchdog_is_stuck_and_does_not_hang(wire, caplog):
    async with open_bus(wire) as bus:
        wire.inject(Disconnect())
        with pytest.raises(trio.BrokenResourceError):
            await bus.request(b"a1", watchdog=float("inf"))
        with takes(5), pytest.raises(RecoveryError, match="still owed"):
            await bus.request(b"b1")


async def test_under_silence_a_timeout_drops_no_frame_of_another_request(nursery):
    async def respond(request):
        if request == b"1?":
            await trio.sleep(0.93)
            return [b"1a", b"1b", b"1end"]

    wire, options = FakeDevice(respond, Silence(0.1)), {"resync": Tagged(), "concurrency": 2}
    async with fake_device(wire, Silence(0.1), **options) as device:
        dead = attempt(nursery, device.request, b"2?", accept=b"2".__eq__, watchdog=1.1)
        await trio.sleep(0.1)
        frames = await device.request_until(b"1?", b"1end".__eq__, accept=bool, watchdog=5)
    assert (dead.type, frames) == (CommandTimeoutError, [b"1a", b"1b", b"1end"])


@pytest.mark.parametrize("is_last", [None, bool])
async def test_the_watchdog_ends_a_send_that_waits_for_its_exchanges_lost_reply(wire, is_last):
    async with open_bus(wire) as device:
        with takes(1), pytest.raises(CommandTimeoutError, match="nothing was received"):
            async with device.exchange() as x:
                await x.send(b"!lost 1", is_last=is_last)
                await x.send(b"next 1")
    assert wire.received == [b"!lost 1"]


async def test_a_receive_that_drew_nothing_does_not_hold_up_the_next_send_to_its_tag(wire):
    async with open_bus(wire) as device, device.exchange() as x:
        with takes(0.2):
            for _ in range(2):
                await x.send(b"1", is_last=bool)
                assert await x.receive() == b"re 1"
                with trio.move_on_after(0.1):
                    await x.receive()
