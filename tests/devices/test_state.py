"""A device's state, resets, and how long requests wait for it to be ready."""

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from tests.devices.wires import attempt, fake_device, lose, takes
from trio_commands import CommandTimeoutError, RecoveryError, reserve
from trio_commands.devices import AwaitReply, ConnectionLost, DeviceState, Marker, OutOfStep
from trio_commands.testing import Delay, Drop

CONNECTING, READY, OUT_OF_STEP, CLOSED = DeviceState
is_banner = b"boot".__eq__


def log_in(device):
    return device.request(b"login")


async def test_the_states_of_a_life(wire):
    states = []
    async with fake_device(wire, on_connect=lambda device: states.append(device.state)) as device:
        states.append(device.state)
        await lose(device, wire, Delay(2))
        states.append(device.state)
    assert [*states, device.state] == [CONNECTING, READY, OUT_OF_STEP, CLOSED]


async def test_a_debt_of_one_tag_leaves_it_ready(wire):
    async with fake_device(wire, tag_of=lambda frame: frame[-1]) as device:
        await lose(device, wire, Delay(2))
        assert device.state is READY


async def test_wait_for_returns_at_once_and_misses_no_state(wire, nursery):
    async with fake_device(wire) as device:
        with takes(0), assert_checkpoints():
            assert await device.wait_for(OUT_OF_STEP, READY) is READY
        seen = attempt(nursery, device.wait_for, OUT_OF_STEP)
        await lose(device, wire)
        device.assume_in_sync()
        await wait_all_tasks_blocked()
        assert (seen.value, device.state) == (OUT_OF_STEP, READY)


async def test_wait_for_raises_at_the_close_unless_that_is_awaited(wire, nursery):
    async with fake_device(wire) as device:
        other, closed = (attempt(nursery, device.wait_for, s) for s in (OUT_OF_STEP, CLOSED))
        await wait_all_tasks_blocked()
    await wait_all_tasks_blocked()
    assert (other.type, closed.value) == (trio.ClosedResourceError, CLOSED)
    assert await device.wait_for(CLOSED) is CLOSED
    with pytest.raises(trio.ClosedResourceError):
        await device.wait_for(READY)
    with pytest.raises(TypeError, match="one or more"):
        await device.wait_for()


async def test_after_the_close_even_a_tag_that_is_stuck_says_so(wire, caplog):
    async with fake_device(wire, tag_of=lambda f: f[-1], recover_timeout=1) as device:
        await lose(device, wire)
    for call in (device.request, device.send, device.send_now):
        with pytest.raises(trio.ClosedResourceError):
            await call(b"a")


async def test_without_wait_the_first_connection_is_retried_like_any_other(wire, caplog):
    wire.power_off()
    async with fake_device(wire, wait=False, on_connect=log_in) as device:
        assert (trio.current_time(), device.state) == (0, CONNECTING)
        await trio.sleep(10)
        wire.power_on()
        await device.wait_for(READY)
        assert wire.received == [b"login"] and trio.current_time() < 12.1


async def test_a_first_probe_that_fails_only_warns(wire, caplog):
    wire.inject(Drop())
    async with fake_device(wire, resync=Marker(lambda: (b"mark", b"re mark".__eq__))) as device:
        assert "the marker was not answered" in caplog.text
        assert await device.request(b"a") == b"re a"


async def test_reconnect_is_like_any_loss(wire, nursery, caplog):
    async with fake_device(wire, on_connect=log_in) as device:
        with takes(0.15):
            device.reconnect()
            assert device.state is CONNECTING
            await device.wait_for(READY)
        wire.inject(Drop())
        active = attempt(nursery, device.request, b"a")
        await wait_all_tasks_blocked()
        device.reconnect()
        await device.wait_for(OUT_OF_STEP)
    assert active.type is ConnectionLost
    assert wire.received == [b"login", b"login", b"a"]


@pytest.mark.parametrize(("lost_after", "wait"), [(float("inf"), 1), (0.1, 1), (3, 3)])
async def test_a_banner_fails_the_request_and_lets_its_reply_be_forgotten(
    wire, nursery, lost_after, wait
):
    resync = AwaitReply(lost_after=lost_after)
    async with fake_device(wire, is_reset=is_banner, on_connect=log_in, resync=resync) as device:
        wire.inject(Drop())
        active = attempt(nursery, device.request, b"a")
        await trio.sleep(0.5)
        wire.emit(b"boot")
        with takes(wait):
            assert await device.events.receive() == b"boot"
            assert await device.request(b"b") == b"re b"
    assert (active.type, active.after) == (ConnectionLost, 0.5)
    assert wire.received == [b"login", b"a", b"login", b"b"]


async def test_a_reply_that_follows_the_banner_answers_nothing_else(wire):
    async with fake_device(wire, is_reset=is_banner) as device:
        await lose(device, wire, Delay(1.5))
        wire.emit(b"boot")
        with takes(0.5):
            assert await device.request(b"b") == b"re b"


async def test_a_banner_has_on_connect_run_with_no_request_waiting(wire):
    async with fake_device(wire, is_reset=is_banner, on_connect=log_in):
        wire.emit(b"boot")
        await trio.sleep(0.01)
        assert wire.received == [b"login"] * 2


@pytest.mark.parametrize("cause", [OutOfStep, ConnectionLost])
async def test_callers_fail_together_each_recover_timeout_after_its_call(wire, cause, caplog):
    async with fake_device(wire) as device, trio.open_nursery() as nursery:
        if cause is OutOfStep:
            await lose(device, wire)
        else:
            wire.power_off()
            await device.wait_for(CONNECTING)
        callers = [attempt(nursery, device.request, b"b") for _ in range(4)]
        await trio.sleep(2)
        callers.append(attempt(nursery, device.request, b"b"))
    endings = [(each.type, type(each.error.__cause__), each.after) for each in callers]
    assert endings == [(RecoveryError, cause, 5)] * 5


async def test_recover_timeout_counts_from_the_trouble_if_that_is_later(wire, caplog):
    async with fake_device(wire) as device, trio.open_nursery() as nursery:
        wire.inject(Drop())
        first = attempt(nursery, device.request, b"a", watchdog=8)
        await wait_all_tasks_blocked()
        second = attempt(nursery, device.request, b"b")
    assert (first.type, second.type, second.after) == (CommandTimeoutError, RecoveryError, 13)


async def test_nested_requests_wait_as_long(wire, caplog):
    async with fake_device(wire) as device, device.processor.exclusive(watchdog=60):
        await lose(device, wire)
        for _ in range(2):
            with takes(5), pytest.raises(RecoveryError):
                await device.request(b"b")


async def test_waiting_for_lost_after_is_not_counted(wire):
    async with fake_device(wire, resync=AwaitReply(lost_after=20)) as device:
        with takes(20):
            await lose(device, wire)
            assert await device.request(b"b") == b"re b"


async def test_in_a_reservation_its_own_requests_and_its_guests_all_wait_as_long(
    wire, nursery, caplog
):
    async def poll():
        while True:
            polls.append(attempt(nursery, device.request, b"t", read_only=True))
            await trio.sleep(1)

    polls = []
    async with fake_device(wire) as device:
        async with reserve(device.processor, watchdog=3600), trio.open_nursery() as polling:
            wire.power_off()
            await device.wait_for(CONNECTING)
            kept_out = attempt(nursery, device.request, b"later")
            polling.start_soon(poll)
            await trio.sleep(0.5)
            for _ in range(3):
                with takes(5), pytest.raises(RecoveryError):
                    await device.request(b"ON")
            polling.cancel_scope.cancel()
            wire.power_on()
    assert [each.after for each in polls[:10]] == [5] * 10
    assert kept_out.value == b"re later"
