"""Urgent requests, `on_close` and `send_now`, rule by rule."""

from contextlib import nullcontext, suppress
from contextvars import Context
from functools import partial

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.devices.wires import attempt, fake_device, lose, takes
from tests.helpers import logged_errors
from trio_commands import CommandCancelled, CommandTimeoutError, Halted, RecoveryError
from trio_commands.devices import AwaitReply, Delimited, DeviceState, Reconnect, Tagged, open_device
from trio_commands.devices._protocol.entries import Entry
from trio_commands.testing import Delay, Drop


async def switch_off(device):
    await device.send(b"!OFF")


async def test_it_is_written_before_on_connect(wire):
    async with fake_device(wire, on_connect=lambda device: device.send(b"!login")) as device:
        device.reconnect()
        await device.send(b"!OFF", urgent=True)
        await device.wait_for(DeviceState.READY)
    assert wire.received == [b"!login", b"!OFF", b"!login"]


async def test_it_has_the_connection_tried_at_once_and_waits_outside_its_watchdog(wire, caplog):
    async with fake_device(wire) as device:
        wire.power_off()
        await trio.sleep(3.2)
        wire.power_on()
        with takes(0.05):
            assert await device.request(b"a", urgent=True, watchdog=0.01) == b"re a"


async def test_it_waits_for_a_connection_for_recover_timeout(wire, caplog):
    async with fake_device(wire) as device:
        wire.power_off()
        await device.wait_for(DeviceState.CONNECTING)
        with takes(5), pytest.raises(RecoveryError, match="offline") as caught:
            await device.send(b"!OFF", urgent=True)
    assert isinstance(caught.value.__cause__, trio.BrokenResourceError)


@pytest.mark.parametrize("is_abandoned", [False, True])
async def test_under_reconnect_it_takes_a_new_connection_if_anything_is_owed(wire, is_abandoned):
    async with fake_device(wire, resync=Reconnect()) as device, trio.open_nursery() as nursery:
        wire.inject(Delay(0.9))
        first = attempt(nursery, device.request, b"a", watchdog=0.5 if is_abandoned else 1)
        await trio.sleep(0.5)
        await wait_all_tasks_blocked()
        with takes(0.05):
            assert await device.request(b"b", urgent=True) == b"re b"
    assert first.type is (CommandTimeoutError if is_abandoned else CommandCancelled)


async def test_it_never_overtakes_a_write_that_was_accepted(wire, nursery):
    async with fake_device(wire) as device:
        wire.emit_bytes(b"a head, for which the next request waits")
        await wait_all_tasks_blocked()
        first = attempt(nursery, device.request, b"a")
        await wait_all_tasks_blocked()
        assert wire.received == []
        await device.send(b"!OFF", urgent=True)
    assert (wire.received, first.value) == ([b"a", b"!OFF"], b"re a")


async def test_behind_a_debt_it_is_confirmed_once_the_earlier_reply_has_come(wire):
    async with fake_device(wire) as device:
        await lose(device, wire, Delay(1.5))
        with takes(0.5):
            assert await device.request(b"b", urgent=True) == b"re b"
        assert device.state is DeviceState.READY


async def test_behind_a_debt_it_takes_no_frame_that_the_other_rejects(wire, caplog):
    async with fake_device(wire) as device:
        await lose(device, wire, accept=b"re a".__eq__)
        with pytest.raises(CommandTimeoutError, match="written, but could not be confirmed"):
            await device.request(b"b", urgent=True)
    assert wire.received == [b"a", b"b"]


async def test_its_lost_after_starts_when_the_one_before_it_is_settled(wire):
    async with fake_device(wire, resync=AwaitReply(lost_after=3)) as device:
        with takes(6):
            await lose(device, wire)
            await lose(device, wire, payload=b"b", urgent=True)
            assert await device.request(b"c") == b"re c"


async def test_it_is_not_confirmed_if_the_earlier_reply_was_only_given_up(wire):
    async with fake_device(wire, resync=AwaitReply(lost_after=1.2)) as device:
        await lose(device, wire)
        wire.inject(Delay(0.5))
        with pytest.raises(CommandTimeoutError, match="could not be confirmed"):
            await device.request(b"b", urgent=True)
        assert await device.request(b"c") == b"re c"


async def test_after_a_reset_it_is_forgotten_one_watchdog_after_the_one_before_it(wire):
    async with fake_device(wire, is_reset=b"boot".__eq__) as device:
        await lose(device, wire)
        wire.emit(b"boot")
        with takes(2):
            await trio.sleep(0.5)
            await lose(device, wire, payload=b"b", urgent=True)
            assert await device.request(b"c") == b"re c"


@pytest.mark.parametrize("way", ["request_until", "exchange"])
async def test_behind_a_debt_only_a_plain_request_can_be_confirmed(wire, way):
    async with fake_device(wire) as device:
        await lose(device, wire, Delay(1.5))
        with pytest.raises(CommandTimeoutError, match="could not be confirmed"):
            if way == "request_until":
                await device.request_until(b"b", bool, urgent=True)
            async with device.exchange(urgent=True) as x:
                await x.send(b"b", is_last=bool)
                await x.receive()
        assert await device.request(b"c") == b"re c"


async def test_repeating_it_never_confirms_it_but_waiting_for_ready_does(wire):
    async with fake_device(wire, resync=AwaitReply(lost_after=2)) as device:
        await lose(device, wire)
        for _ in range(5):
            with pytest.raises(CommandTimeoutError, match=r"wait_for\(DeviceState.READY\)"):
                await device.request(b"b", urgent=True)
        await device.wait_for(DeviceState.READY)
        assert await device.request(b"c", urgent=True) == b"re c"


@pytest.mark.parametrize("way", ["request", "exchange"])
async def test_it_cancels_what_awaits_a_reply_that_could_be_confused(wire, nursery, way):
    async def exchange(payload):
        async with device.exchange() as x:
            await x.send(payload, is_last=bool)
            await x.receive()

    async with fake_device(wire) as device:
        wire.inject(Delay(0.5))
        first = attempt(nursery, device.request if way == "request" else exchange, b"a")
        await wait_all_tasks_blocked()
        assert await device.request(b"b", urgent=True) == b"re b"
    assert first.type is CommandCancelled and "urgent" in str(first.error)


async def test_it_cancels_only_its_own_tag(wire, nursery):
    async with fake_device(wire, tag_of=lambda frame: frame[-1], concurrency=2) as device:
        wire.inject(Delay(0.5))
        same = attempt(nursery, device.request, b"a1")
        await wait_all_tasks_blocked()
        other = attempt(nursery, device.request, b"a2")
        await wait_all_tasks_blocked()
        assert await device.request(b"b1", urgent=True) == b"re b1"
    assert (same.type, other.value) == (CommandCancelled, b"re a2")


async def test_under_tagged_it_cancels_nothing(wire, nursery):
    async with fake_device(wire, resync=Tagged()) as device:
        wire.inject(Delay(0.5))
        first = attempt(nursery, device.request, b"a", accept=b"re a".__eq__)
        await wait_all_tasks_blocked()
        assert await device.request(b"b", urgent=True, accept=b"re b".__eq__) == b"re b"
    assert first.value == b"re a"


async def test_an_urgent_send_cancels_nothing_but_an_exchange_waits_for_it(wire, nursery):
    async def stop():
        await device.send(b"!1")
        await trio.sleep(0.5)
        await device.send(b"!2")

    async with fake_device(wire) as device, device.exchange() as x:
        wire.inject(Delay(0.2))
        await x.send(b"a", is_last=bool)
        nursery.start_soon(partial(device.processor.run, stop, urgent=True))
        assert await x.receive() == b"re a"
        await x.send(b"b", is_last=bool)
        assert await x.receive() == b"re b"
    assert wire.received == [b"a", b"!1", b"!2", b"b"]


@pytest.mark.parametrize("state", ["idle", "pause", "halt"])
@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt, SystemExit, "cancel"])
async def test_on_close_runs_however_the_block_ends(wire, state, ending):
    raises = pytest.raises(ending) if isinstance(ending, type) else nullcontext()
    with raises, trio.CancelScope() as scope:
        async with fake_device(wire, on_close=switch_off) as device:
            getattr(device.processor, state, lambda: None)()
            if ending == "cancel":
                scope.cancel()
                await trio.sleep_forever()
            elif ending:
                raise ending
    assert wire.received == [b"!OFF"]


@pytest.mark.parametrize("waits", [False, True])
async def test_on_close_does_not_run_if_connect_never_returned(wire, waits, caplog):
    calls = []
    wire.power_off()
    with pytest.raises(ConnectionRefusedError) if waits else nullcontext():
        async with fake_device(wire, on_close=calls.append, wait=waits):
            await trio.sleep(1)
    assert calls == []


async def test_on_close_runs_if_the_first_on_connect_fails(wire, caplog):
    with pytest.raises(ZeroDivisionError):
        async with fake_device(wire, on_connect=lambda _: 1 / 0, on_close=switch_off):
            pass
    assert wire.received == [b"!OFF"]


@pytest.mark.parametrize("fails", [False, True])
async def test_on_close_follows_the_draining_or_cancelling_of_the_queue(wire, fails):
    with suppress(ValueError):
        async with fake_device(wire, on_close=switch_off) as device:
            device.processor.enqueue_nowait(device.request, b"a")
            if fails:
                raise ValueError
    assert wire.received == [b"a", b"!OFF"][fails:]


async def test_nothing_can_cancel_on_close(wire, caplog):
    async def on_close(device):
        device.processor.cancel_all()
        device.processor.halt()
        scope.cancel()
        await trio.sleep(2)
        replies.append(await device.request(b"a"))

    replies = []
    with trio.CancelScope() as scope:
        async with fake_device(wire, on_close=on_close):
            pass
    assert replies == [b"re a"]


async def test_nothing_can_cancel_a_request_of_on_close(wire, nursery):
    async def on_close(device):
        wire.inject(Delay(0.5))
        nursery.start_soon(cancel_soon)
        replies.append(await device.request(b"a"))

    async def cancel_soon():
        await trio.sleep(0.1)
        device.processor.cancel_all()
        device.processor.halt()

    replies = []
    async with fake_device(wire, on_close=on_close) as device:
        pass
    assert replies == [b"re a"]


@pytest.mark.parametrize(("fault", "start"), [(Delay(1.5), 0.5), (Drop(), 1)])
async def test_on_close_tries_to_get_in_step_for_one_watchdog(wire, log, fault, start, caplog):
    async with fake_device(wire, on_close=lambda _: log("on_close")) as device:
        await lose(device, wire, fault)
        left_at = trio.current_time()
    assert log == [("on_close", pytest.approx(left_at + start))]


async def test_each_request_of_on_close_has_its_watchdog_and_the_whole_has_thirty_seconds(
    wire, caplog
):
    async def on_close(device):
        with takes(1):
            await lose(device, wire)
        device.assume_in_sync()
        await trio.sleep_forever()

    with takes(30.05), pytest.raises(CommandTimeoutError, match="on_close"):
        async with fake_device(wire, on_close=on_close):
            pass


async def test_nothing_else_is_written_once_on_close_has_begun(wire, nursery):
    async def on_close(device):
        calls = device.send_now, device.send, partial(device.send, urgent=True)
        others.extend(Context().run(attempt, nursery, call, b"!ON") for call in calls)
        await device.send_now(b"!OFF 1")
        await trio.sleep(1)
        await device.send(b"!OFF 2")

    others = []
    async with fake_device(wire, on_close=on_close):
        pass
    assert wire.received == [b"!OFF 1", b"!OFF 2"]
    assert [other.type for other in others] == [trio.ClosedResourceError] * 3


async def test_on_connect_does_not_start_once_on_close_has_begun(wire, caplog):
    async def on_close(device):
        for _ in range(2):
            await switch_off(device)
            wire.emit(b"boot")
            await trio.sleep(1)

    def on_connect(device):
        return device.send(b"!login")

    options = {"on_connect": on_connect, "on_close": on_close, "is_reset": b"boot".__eq__}
    async with fake_device(wire, **options):
        pass
    assert wire.received == [b"!login", b"!OFF", b"!OFF"]


async def test_an_on_connect_that_on_close_has_overtaken_writes_nothing_more(wire, caplog):
    async def on_connect(device):
        await trio.sleep(3 if wire.received else 0)
        await device.send(b"!ON")

    async def on_close(device):
        await switch_off(device)
        await trio.sleep(5)

    async with fake_device(wire, on_connect=on_connect, on_close=on_close) as device:
        device.reconnect()
        await trio.sleep(0.5)
    assert wire.received == [b"!ON", b"!OFF"]


async def test_the_error_of_on_close_is_raised_or_else_logged(wire, caplog):
    with pytest.raises(ZeroDivisionError):
        async with fake_device(wire, on_close=lambda _: 1 / 0):
            pass
    assert logged_errors(caplog) == []
    with pytest.raises(ValueError, match="mine"):
        async with fake_device(wire, on_close=lambda _: 1 / 0):
            raise ValueError("mine")
    with trio.move_on_after(1):
        async with fake_device(wire, on_close=lambda _: 1 / 0):
            await trio.sleep_forever()
    assert [type(error) for error in logged_errors(caplog)] == [ZeroDivisionError] * 2


async def test_a_banner_that_is_read_just_before_send_now_does_not_keep_it_back(wire):
    async with fake_device(wire, is_reset=b"BOOT".__eq__) as device:
        wire.emit(b"BOOT")
        await device.send_now(b"!stop")
        wire.emit(b"BOOT")
        await device.send_now(b"!stop")
    assert wire.received == [b"!stop"] * 2


async def test_an_urgent_exchange_that_only_listens_cancels_whom_it_cuts_off(wire, nursery):
    async with fake_device(wire, resync=Reconnect()) as device:
        rival = attempt(nursery, device.request, b"!a")
        await trio.sleep(0.1)
        async with device.exchange(urgent=True) as x:
            with trio.move_on_after(0.2):
                await x.receive()
    assert (rival.type, rival.after) == (CommandCancelled, 0.15)


async def test_a_send_of_an_urgent_exchange_does_not_visit_all_that_went_before(wire, monkeypatch):
    def count(entry, request, is_with=Entry.is_with):
        visits.append(entry)
        return is_with(entry, request)

    visits = []
    monkeypatch.setattr(Entry, "is_with", count)
    async with fake_device(wire) as device, device.exchange(urgent=True) as x:
        for _ in range(200):
            await x.send(b"!a", is_last=bool)
        x.done()
    assert 200 < len(visits) < 200 * 10


async def test_send_now_can_be_raw_and_passes_a_halt(wire):
    async with fake_device(wire) as device:
        device.processor.halt()
        await device.send_now(b"!", raw=True)
        await device.send_now(b"stop")
    assert wire.received == [b"!stop"]


@pytest.mark.usefixtures("caplog")
async def test_on_close_does_not_wait_for_tags_that_owe_a_reply(wire):
    async def all_off(bus):
        for unit in (1, 2):
            await bus.send(b"!off", tag=unit)

    options = {"resync": AwaitReply(lost_after=600), "tag_of": len, "on_close": all_off}
    async with open_device(
        wire.connect, Delimited(b"\n"), watchdog=30, concurrency=2, **options
    ) as bus:
        for unit in (1, 2):
            with trio.move_on_after(1):
                await bus.request(b"!", tag=unit)
    assert wire.received[2:] == [b"!off", b"!off"]


async def test_the_error_of_on_close_is_raised_inside_an_except_block_too(wire):
    try:
        raise KeyError
    except KeyError:
        with pytest.raises(ZeroDivisionError):
            async with open_device(
                wire.connect, Delimited(b"\n"), watchdog=1, on_close=lambda _: 1 / 0
            ):
                pass


def numbering_connections(wire, heard):
    """Notes, for each connection, how many requests had come before it."""

    async def connect():
        heard.append(len(wire.received))
        return await wire.connect()

    return connect


@pytest.mark.parametrize(("is_halted", "connections"), [(True, [0, 1]), (False, [0])])
async def test_under_reconnect_a_send_leaves_only_a_doomed_connection(wire, is_halted, connections):
    connect = numbering_connections(wire, heard := [])
    async with open_device(connect, Delimited(b"\n"), watchdog=1, resync=Reconnect()) as device:
        async with trio.open_nursery() as nursery:
            wire.inject(Delay(0.5))
            first = attempt(nursery, device.request, b"a")
            await wait_all_tasks_blocked()
            if is_halted:
                device.processor.halt()
            await device.send(b"!OFF", urgent=True)
    assert (heard, wire.received) == (connections, [b"a", b"!OFF"])
    assert first.type is (Halted if is_halted else None)


async def test_under_reconnect_on_close_does_not_queue_behind_a_login(wire):
    connect = numbering_connections(wire, heard := [])
    options = {"on_connect": lambda d: d.request(b"login", watchdog=4), "on_close": switch_off}
    async with open_device(
        connect, Delimited(b"\n"), watchdog=1, resync=Reconnect(), **options
    ) as d:
        for _ in range(2):  # The second is for the login that on_close waits for.
            wire.inject(Delay(3))
        d.reconnect()
        await trio.sleep(0.5)
    assert (heard, wire.received) == ([0, 1, 2, 3], [b"login"] * 3 + [b"!OFF"])


@pytest.mark.parametrize("resync", [AwaitReply(lost_after=1), Reconnect()])
@pytest.mark.parametrize("rival", ["around it", "beside it", "busy beside it"])
async def test_it_goes_out_though_cancelling_its_rival_cancels_its_caller(wire, resync, rival):
    async def look_now_and_then():
        async with device.exchange() as x:
            await x.send(b"!move", is_last=bool)
            await trio.sleep(0.01)
            await x.receive()

    async with fake_device(wire, resync=resync) as device:
        with pytest.raises((CommandCancelled, ExceptionGroup)):
            if rival == "around it":
                async with device.exchange() as x:
                    await x.send(b"!move", is_last=bool)
                    await device.request(b"OFF", urgent=True)
            async with trio.open_nursery() as nursery:
                ask = partial(device.request, b"!move")
                nursery.start_soon(ask if rival == "beside it" else look_now_and_then)
                await wait_all_tasks_blocked()
                await device.request(b"OFF", urgent=True)
    assert wire.received == [b"!move", b"OFF"]


async def test_under_reconnect_its_rival_is_cancelled_even_if_it_never_goes_out(wire, nursery):
    async with fake_device(wire, resync=Reconnect()) as device:
        rival = attempt(nursery, device.request_until, b"a", b"end".__eq__, watchdog=60)
        await wait_all_tasks_blocked()
        with trio.move_on_after(0.01):
            await device.request(b"OFF", urgent=True)
    assert (rival.type, rival.after, wire.received) == (CommandCancelled, 0.01, [b"a"])


async def test_a_banner_does_not_let_it_take_a_frame_that_the_other_rejects(wire, nursery, caplog):
    async with fake_device(wire, is_reset=b"boot".__eq__) as device:
        await lose(device, wire, accept=b"re a".__eq__)
        attempt(nursery, device.request, b"!b", urgent=True)
        for frame in (b"boot", b"stray", b"re a"):
            await trio.sleep(0.1)
            wire.emit(frame)
        await wait_all_tasks_blocked()
        assert device.state is DeviceState.OUT_OF_STEP
        wire.emit(b"re b")
        with takes(0):
            assert await device.request(b"c") == b"re c"


@pytest.mark.parametrize("attempt", range(10))  # Trio shuffles the tasks of a tick.
async def test_an_urgent_exchange_that_finds_the_device_gone_says_so(wire, attempt, caplog):
    async with fake_device(wire) as device:
        with takes(5), pytest.raises(RecoveryError, match="offline"):
            async with device.exchange(urgent=True) as x:
                wire.power_off()
                await x.send(b"OFF", is_last=bool)
    assert wire.received == []
