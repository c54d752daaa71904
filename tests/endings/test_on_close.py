"""`on_close` is tried again, may be a list, starts soon, and says so when it fails."""

import socket
import struct
from contextlib import suppress
from functools import partial

import pytest
import trio

from tests.devices.wires import LINES, PATIENT, echoing, fake_device, lose, takes
from tests.helpers import fail
from trio_commands import CommandTimeoutError, RecoveryError
from trio_commands.devices import TCP, AwaitReply, Marker, Reconnect, open_device
from trio_commands.testing import Delay, Disconnect, Drop, FakeDevice

UNSAFE = "bath: on_close failed, so the device may not be safe"


@pytest.fixture
def wire(log):
    return FakeDevice(lambda request: log(request.decode()) or echoing(request), LINES)


def bath(wire, on_close, **options):
    return fake_device(wire, on_close=on_close, **{"gap": 0, "name": "bath", **options})


def asks(*payloads):
    async def ask(device):
        for payload in payloads:
            await device.request(payload)

    return ask


def sends(payload):
    return lambda device: device.send(payload)


def bus(wire, on_close, **options):
    """`1a` is a request to unit 1."""
    return bath(wire, on_close, tag_of=lambda frame: frame.removeprefix(b"re:")[:1], **options)


# It is tried again


async def test_it_waits_for_the_device_and_runs_again_from_its_start(wire, log):
    wire.inject(Delay(1.5), when=lambda request: request == b"b")
    async with bath(wire, asks(b"a", b"b")):
        pass
    assert log == [("a", 0), ("b", 0), ("a", 1.5), ("b", 1.5)]


async def test_it_runs_three_times_at_most_and_all_waits_share_one_recover_timeout(
    wire, log, caplog
):
    with takes(8), pytest.raises(CommandTimeoutError) as caught:
        async with bath(wire, asks(b"!a")):
            pass
    assert log == [("!a", 0), ("!a", 6), ("!a", 7)]
    assert caught.value.__notes__[-1] == UNSAFE


async def test_it_waits_only_for_the_tag_that_failed(wire, log):
    async with bus(wire, asks(b"2b"), resync=AwaitReply(lost_after=2)) as device:
        await lose(device, wire, payload=b"1a")
        wire.inject(Delay(1.5))
    assert log == [("1a", 0), ("2b", 1), ("2b", 2.5)]


async def test_a_probe_may_get_the_device_back_in_step_for_it(wire, log):
    wire.inject(Drop(), when=lambda request: request == b"a")
    async with bath(wire, asks(b"a"), resync=Marker(lambda: (b"mark", b"re:mark".__eq__))):
        log.clear()
    assert log.names == ["a", "mark", "a"]


@pytest.mark.parametrize("error", [ValueError(), RecoveryError("offline")])
async def test_neither_a_bug_nor_a_recovery_error_is_tried_again(wire, log, error):
    with pytest.raises(type(error)):
        async with bath(wire, lambda _: log("run") or fail(error)):
            pass
    assert log.names == ["run"]


async def test_on_connect_does_not_start_once_it_has_begun(wire, log, caplog):
    async with bath(wire, asks(b"stop"), on_connect=asks(b"start"), resync=Reconnect()):
        wire.inject(Disconnect())
    assert log.names == ["start", "stop", "stop"]


@pytest.mark.real_time
@pytest.mark.parametrize(("resets", "heard"), [(0, [b"OFF\n"]), (1, [b"OFF\n"]), (2, [])])
async def test_a_last_send_that_draws_a_reset_is_repeated_once(nursery, caplog, resets, heard):
    async def gateway(stream):
        """After its restart it knows nothing of the connection, and so resets that."""
        connections.append(stream)
        if len(connections) <= resets:
            await trio.lowlevel.wait_readable(stream.socket)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        else:
            received.extend([data async for data in stream])

    connections, received = [], []
    [listener] = await nursery.start(partial(trio.serve_tcp, gateway, 0, host="127.0.0.1"))
    address = TCP(*listener.socket.getsockname())
    async with open_device(address, LINES, watchdog=PATIENT, gap=0, on_close=sends(b"OFF")):
        pass
    assert (received, len(connections)) == (heard, min(resets + 1, 2))
    assert ("reset twice" in caplog.text) == (resets == 2)


@pytest.mark.real_time
@pytest.mark.parametrize(("busy_for", "is_heard"), [(1, True), (PATIENT, False)])
async def test_it_stays_for_a_device_that_is_too_busy_to_read(nursery, caplog, busy_for, is_heard):
    async def instrument(stream):
        """Its reply draws a reset if we have gone, and it then reads no more."""
        await stream.receive_some()
        asked.set()
        await trio.sleep(busy_for)
        with suppress(trio.BrokenResourceError):
            for part in (b"4", b"2\n"):
                await stream.send_all(part)
                await trio.sleep(0.05)
            received.extend([data async for data in stream])

    options = {"watchdog": 0.2, "close_within": PATIENT if is_heard else 1}
    asked, received = trio.Event(), []
    [listener] = await nursery.start(partial(trio.serve_tcp, instrument, 0, host="127.0.0.1"))
    address = TCP(*listener.socket.getsockname())
    with trio.CancelScope() as scope:
        async with open_device(address, LINES, on_close=sends(b"OFF"), **options) as device:
            device.processor.enqueue_nowait(device.request, b"SLOW?", watchdog=PATIENT)
            await asked.wait()
            scope.cancel()
    assert received == [b"OFF\n"] * is_heard
    assert ("may not have read it" in caplog.text) is not is_heard


# A list


@pytest.mark.parametrize("kind", [list, tuple])
async def test_a_lambda_may_return_several_calls(wire, log, kind):
    wire.inject(Delay(1.5), when=lambda request: request == b"a")
    async with bath(wire, lambda device: kind([device.request(b"a"), None, device.request(b"b")])):
        pass
    assert log == [("a", 0), ("a", 1.5), ("b", 1.5)]


async def test_all_have_their_first_run_before_any_has_its_second(wire, log):
    wire.inject(Delay(1.5))
    async with bus(wire, [asks(b"1a"), asks(b"2b")]):
        pass
    assert log.names == ["1a", "2b", "1a"]


async def test_each_has_an_equal_share_of_the_time_left_and_the_errors_come_in_a_group(
    wire, log, caplog
):
    async def hangs(_):
        log("hangs")
        await trio.sleep_forever()

    with takes(30), pytest.raises(ExceptionGroup) as caught:
        async with bath(wire, [hangs, lambda _: fail(ValueError(), 2), sends(b"OFF")]):
            pass
    assert log == [("hangs", 0), ("OFF", 12), ("hangs", 12)]
    assert [type(error) for error in caught.value.exceptions] == [CommandTimeoutError, ValueError]
    assert caught.value.__notes__ == [UNSAFE]


async def test_each_first_run_gets_a_watchdog_however_long_the_list(wire, log, caplog):
    dead, live = [lambda _: trio.sleep_forever()] * 35, sends(b"!OFF")
    with pytest.raises(ExceptionGroup) as caught:
        async with bath(wire, [*dead, live, *[sends(b"!x")] * 14]):
            pass
    assert (log[0], len(log), len(caught.value.exceptions)) == (("!OFF", 35), 15, 35)


@pytest.mark.parametrize("close_within", [41, float("inf")])
async def test_close_within_lets_a_long_ramp_finish(wire, log, caplog, close_within):
    async def ramp_down(device):
        await trio.sleep(40)
        await device.request(b"0 V")

    async with bath(wire, ramp_down, close_within=close_within):
        pass
    assert log == [("0 V", 40)]


@pytest.mark.parametrize("seconds", [0, -1, "30"])
def test_close_within_must_leave_some_time(wire, seconds):
    with pytest.raises((TypeError, ValueError), match="close_within"):
        bath(wire, None, close_within=seconds)


def test_a_list_must_hold_functions(wire):
    with pytest.raises(TypeError, match="on_close"):
        bath(wire, [sends(b"OFF"), b"OFF"])


# It starts soon


@pytest.mark.parametrize(("watchdog", "wait"), [(0.5, 0.5), (60, 2), (float("inf"), 2)])
async def test_it_waits_for_a_late_reply_for_one_watchdog_or_2_s(wire, log, watchdog, wait, caplog):
    async with bath(wire, sends(b"OFF"), watchdog=watchdog) as device:
        await lose(device, wire, watchdog=1)
    assert log == [("a", 0), ("OFF", 1 + wait)]


@pytest.mark.parametrize("is_stuck_for", [1.5, 100])
async def test_its_turn_and_a_late_reply_share_that_wait(wire, log, is_stuck_for, caplog):
    async def stuck():
        with trio.move_on_after(is_stuck_for, shield=True):
            await device.request(b"!a")

    with suppress(ValueError):
        async with bath(wire, sends(b"OFF"), watchdog=200) as device:
            await device.processor.enqueue(stuck)
            await trio.sleep(0.25)
            raise ValueError
    assert log[-1] == ("OFF", 2.25)


async def test_a_login_keeps_its_watchdog(wire, log):
    login = asks(b"user", b"password")
    async with bath(wire, sends(b"OFF"), watchdog=10, on_connect=login) as device:
        log.clear()
        wire.inject(Delay(4))
        device.reconnect()
    assert log == [("user", 0.1), ("password", 4.1), ("OFF", 4.1)]


# What the user is told


@pytest.mark.parametrize("seconds", [1.9, 2.1])
async def test_after_2_s_a_warning_names_the_device(wire, caplog, seconds):
    async with bath(wire, lambda _: trio.sleep(seconds)):
        pass
    warned = [text.startswith("bath: still switching off") for text in caplog.messages]
    assert warned == [True] * (seconds > 2)


async def test_its_failure_is_logged_if_another_error_is_on_its_way_out(wire, caplog):
    with pytest.raises(KeyError):
        async with bath(wire, lambda _: fail(ValueError())):
            raise KeyError
    assert caplog.messages[0].startswith(UNSAFE)
