"""Staying in step: late and lost replies, cut writes, and new connections."""

import itertools
from contextlib import suppress

import pytest
import trio
from trio.testing import memory_stream_pair, wait_all_tasks_blocked

from tests.helpers import fail
from trio_commands import CommandTimeoutError, RecoveryError
from trio_commands.devices import (
    AwaitReply,
    Delimited,
    Marker,
    Reconnect,
    Tagged,
    open_device,
)
from trio_commands.testing import Delay, Disconnect, Drop, Split

LINES = Delimited(b"\n")


def marker():
    nonces = itertools.count()

    def probe():
        nonce = b"#%d" % next(nonces)
        return nonce, lambda frame: frame == b"re " + nonce

    return Marker(probe)


def opened(connect, **options):
    return open_device(connect, LINES, watchdog=1, gap=0, **options)  # Whole times read better.


async def times_out(request):
    with pytest.raises(CommandTimeoutError):
        await request


@pytest.mark.parametrize(
    ("resync", "fault", "answered_at"),
    [
        (AwaitReply(), Delay(3.5), 3.5),
        (AwaitReply(), Split(2, 3.5), 3.5),
        (AwaitReply(lost_after=3), Delay(3), 3),
        (AwaitReply(lost_after=3), Drop(), 3),
        (marker(), Delay(3.5), 3.5),
        (marker(), Drop(), 1),
        (Reconnect(), Delay(3.5), 1),
    ],
)
async def test_the_next_request_gets_its_own_answer(wire, resync, fault, answered_at):
    async with opened(wire.connect, resync=resync) as device:
        wire.inject(fault)
        await times_out(device.request(b"a"))
        assert (await device.request(b"b"), trio.current_time()) == (b"re b", answered_at)


async def test_tagged_waits_for_nothing(wire):
    wire.inject(Delay(1.5))
    async with opened(wire.connect, resync=Tagged()) as device:
        await times_out(device.request(b"a", accept=lambda f: f == b"re a"))
        assert await device.request(b"b", accept=lambda f: f == b"re b") == b"re b"
    assert trio.current_time() == 1.5


async def test_nothing_is_written_while_a_reply_is_owed(wire):
    wire.inject(Drop())
    async with opened(wire.connect) as device:
        await times_out(device.request(b"a"))
        assert "owed a reply" in repr(device)
        with pytest.raises(RecoveryError, match=r"lost_after.*Marker.*Reconnect.*Tagged") as caught:
            await device.request(b"b")
        assert (trio.current_time(), caught.value.command.started) == (6, False)
        await device.send_now(b"!heater off")
        device.assume_in_sync()
        assert await device.request(b"c") == b"re c"
    assert wire.received == [b"a", b"!heater off", b"c"]


async def test_the_rest_of_a_long_reply_is_awaited_by_its_own_tests(wire):
    wire.inject(Split(6, 2))
    async with opened(wire.connect) as device:
        await times_out(device.request_until(b"a,b,c", lambda frame: frame == b"re c"))
        assert await device.request(b"d") == b"re d"


async def test_an_exchange_cut_short_without_is_last_cannot_be_waited_out(wire, caplog):
    async with opened(wire.connect) as device:
        with suppress(OSError):
            async with device.exchange() as x:
                await x.send(b"a")
                raise OSError
        with pytest.raises(RecoveryError, match="unknown amount"):
            await device.request(b"b")
        assert trio.current_time() == 0


class Scripted:
    """A peer whose bytes the test writes itself, on a line that can be slow or blocked."""

    def __init__(self):
        self.written, self.connections, self.byte_takes = [], 0, 0

    async def connect(self):
        stream, self.peer = memory_stream_pair()
        self.connections += 1
        self.written.append(written := bytearray())

        async def send_all(data):
            for byte in data:
                await trio.sleep(self.byte_takes)
                written.append(byte)

        stream.send_stream.send_all = send_all
        return stream

    async def say(self, data, at):
        await trio.sleep_until(at)
        await self.peer.send_all(data)


@pytest.mark.parametrize(("half_at", "sent_at"), [(0.5, 2.5), (1.75, 3.75)])
async def test_half_a_lost_reply_does_not_spoil_the_next(nursery, half_at, sent_at):
    line = Scripted()
    async with opened(line.connect, resync=AwaitReply(lost_after=2)) as device:
        nursery.start_soon(line.say, b"ha", half_at)
        nursery.start_soon(line.say, b"whole\n", sent_at + 0.9)
        await times_out(device.request(b"a"))
        assert await device.request(b"b") == b"whole"


async def test_an_event_in_mid_arrival_survives_giving_up_on_a_reply(nursery):
    line = Scripted()
    resync = AwaitReply(lost_after=2)
    async with opened(line.connect, resync=resync, is_event=lambda f: b"+" in f) as device:
        nursery.start_soon(line.say, b"+ev", 3)
        nursery.start_soon(line.say, b"ent\nwhole\n", 4.5)
        await times_out(device.request(b"a"))
        await trio.sleep_until(4)
        assert await device.request(b"b") == b"whole"
        assert await device.events.receive() == b"+event"


async def test_a_marker_spoilt_by_half_a_reply_is_tried_again_with_a_new_nonce(nursery):
    async def peer():
        await trio.sleep(0.01)
        for data, at in script:
            await line.say(data, at)

    line = Scripted()
    script = (b"re #0\n", 0), (b"ha", 0.5), (b"re #1", 2), (b"re #2\n", 7), (b"whole\n", 7.5)
    nursery.start_soon(peer)
    async with opened(line.connect, resync=marker()) as device:
        await times_out(device.request(b"a"))
        with pytest.raises(RecoveryError, match="marker was not answered"):
            await device.request(b"b")
        assert await device.request(b"c") == b"whole"
    assert line.written == [b"#0\na\n#1\n#2\nc\n"]


async def test_neither_cancellation_nor_the_close_cuts_a_write():
    line = Scripted()
    line.byte_takes = 0.125
    with trio.move_on_after(0.3):
        async with opened(line.connect) as device:
            await device.send(b"SET 25")
    assert (line.written, trio.current_time()) == ([b"SET 25\n"], 0.875)


async def test_send_now_goes_between_writes_and_one_not_begun_is_withdrawn(nursery, caplog):
    line = Scripted()
    line.byte_takes = 0.125
    async with opened(line.connect) as device, device.exchange(watchdog=9) as x:
        nursery.start_soon(device.send_now, b"now")
        await wait_all_tasks_blocked()
        with trio.move_on_after(0.1):
            await x.send(b"withdrawn")
        await x.send(b"a longer one")
    assert line.written == [b"now\na longer one\n"]


@pytest.mark.parametrize("options", [{}, {"concurrency": 2, "resync": Tagged()}])
async def test_no_write_begins_after_its_caller_was_cancelled(options):
    """Even if the caller has not run since. So the cancellation lands in each tick in turn."""

    async def send_all(data):
        writes.append((data, scope.cancel_called))

    async def send_until_cancelled():
        with scope:
            await device.send_now(b"x")

    async def connect():
        stream.send_stream.send_all = send_all
        return stream

    (stream, _peer), writes = memory_stream_pair(), []
    async with opened(connect, **options) as device:
        for ticks in [*range(12)] * 20:
            async with trio.open_nursery() as nursery:
                scope = trio.CancelScope()
                nursery.start_soon(device.send_now, b"a")
                nursery.start_soon(send_until_cancelled)
                for _ in range(ticks):
                    await trio.lowlevel.checkpoint()
                scope.cancel()
    assert {is_late for data, is_late in writes if b"x" in data} == {False}
    assert b"".join(data for data, _ in writes).count(b"a") == 240


@pytest.mark.parametrize("ending", [trio.ClosedResourceError, trio.TooSlowError])
async def test_a_waiting_send_ends_cleanly_when_another_task_ends_its_exchange(ending, nursery):
    async def send():
        with pytest.raises(ending), trio.fail_after(0.2):
            await x.send(b"withdrawn")
        ended.append(trio.current_time())

    line, ended = Scripted(), []
    line.byte_takes = 0.125
    async with opened(line.connect) as device, device.exchange() as x:
        nursery.start_soon(device.send_now, b"now")
        await wait_all_tasks_blocked()
        nursery.start_soon(send)
        await trio.sleep(0.1)
        x.done()
        await trio.sleep(0.2 if ending is trio.TooSlowError else 0)
    assert (line.written, ended) == ([b"now\n"], [0.2 if ending is trio.TooSlowError else 0.1])


@pytest.mark.parametrize("call", [lambda x: x.send(b"late"), lambda x: x.receive()])
@pytest.mark.parametrize("ticks", range(4))
async def test_a_call_that_races_the_end_of_its_exchange_leaves_the_line_free(wire, call, ticks):
    async def race(x):
        with suppress(trio.ClosedResourceError):
            await call(x)

    wire.inject(Drop())
    async with opened(wire.connect) as device:
        async with trio.open_nursery() as nursery, device.exchange() as x:
            nursery.start_soon(race, x)
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
        await wait_all_tasks_blocked()
        if not wire.received:
            await device.send(b"takes the fault")
        assert (await device.request(b"a"), trio.current_time()) == (b"re a", 0)


async def test_the_end_of_an_exchange_withdraws_all_its_waiting_sends(nursery):
    async def send(payload):
        with pytest.raises(trio.ClosedResourceError):
            await x.send(payload)

    line = Scripted()
    line.byte_takes = 0.125
    async with opened(line.connect) as device:
        async with device.exchange() as x:
            for write, payload in ((device.send_now, b"now"), (send, b"a"), (send, b"b")):
                nursery.start_soon(write, payload)
                await wait_all_tasks_blocked()
        await device.send(b"c")
    assert (line.written, trio.current_time()) == ([b"now\nc\n"], 0.75)


async def test_a_request_cannot_get_in_behind_an_exchanges_waiting_send(nursery, caplog):
    line = Scripted()
    line.byte_takes = 0.125
    async with opened(line.connect) as device, device.exchange() as x:
        for send in (device.send_now, x.send):
            nursery.start_soon(send, b"a")
            await wait_all_tasks_blocked()
        with pytest.raises(RuntimeError, match="still expects frames"):
            await device.request(b"b")
        await trio.sleep(0.75)
    assert line.written == [b"a\na\n"]


async def test_an_exchange_that_listened_stays_on_its_connection(nursery, caplog):
    line = Scripted()
    async with opened(line.connect) as device, device.exchange() as x:
        nursery.start_soon(line.say, b"challenge\n", 0.1)
        assert await x.receive() == b"challenge"
        await line.peer.aclose()
        await trio.sleep(0.5)
        with pytest.raises(trio.BrokenResourceError):
            await x.send(b"response")
    assert line.written == [b"", b""]


@pytest.mark.parametrize("method", ["send", "request", "send_now"])
async def test_after_a_cut_write_nothing_goes_out_until_the_user_says_so(method):
    line = Scripted()
    line.byte_takes = 0.15
    async with opened(line.connect, resync=AwaitReply(lost_after=1)) as device:
        with pytest.raises((CommandTimeoutError, trio.BrokenResourceError)):
            await getattr(device, method)(b"SET_SP 25")
        await wait_all_tasks_blocked()
        with pytest.raises(RecoveryError, match="assume_in_sync"):
            await device.send(b"")
        with pytest.raises(trio.BrokenResourceError, match="cut short"):
            await device.send_now(b"")
        await line.peer.aclose()
        await trio.sleep(60)
        assert line.connections == 1
        device.assume_in_sync()
        await device.send(b"ok")
    assert line.written == [b"SET_SP", b"ok\n"]


async def test_reconnect_gets_past_a_cut_write(caplog):
    line = Scripted()
    line.byte_takes = 0.15
    async with opened(line.connect, resync=Reconnect()) as device:
        await times_out(device.send(b"SET_SP 25"))
        await device.send(b"ok")
    assert line.written == [b"SET_SP", b"ok\n"]


async def test_an_owed_reply_stays_owed_on_the_next_connection(nursery, caplog):
    async def gateway():
        await trio.sleep(0.5)
        await line.peer.aclose()
        await line.say(b"re a\n", at=3)
        await line.say(b"re b\n", at=3.5)

    line = Scripted()
    async with opened(line.connect) as device:
        nursery.start_soon(gateway)
        with pytest.raises(trio.BrokenResourceError, match="closed by the device"):
            await device.request(b"a")
        assert await device.request(b"b") == b"re b"
    assert line.written == [b"a\n", b"b\n"]


async def test_reconnecting_backs_off_and_a_request_waits_within_recover_timeout(wire, log, caplog):
    async def connect():
        log("connect")
        if 0 < trio.current_time() < 7:
            raise OSError("refused")
        return await wire.connect()

    wire.inject(Disconnect())
    async with opened(connect, resync=Reconnect()) as device:
        with pytest.raises(trio.BrokenResourceError):
            await device.request(b"a")
        with pytest.raises(trio.BrokenResourceError):
            await device.send_now(b"!")
        with pytest.raises(RecoveryError, match="OSError: refused"):
            await device.request(b"b")
        assert await device.request(b"c") == b"re c"
    in_demand = [round(0.7 + 0.5 * n, 6) for n in range(14)]
    assert [round(time, 6) for _, time in log] == [0, 0.1, 0.3, *in_demand]
    assert wire.received == [b"a", b"c"]


async def test_the_order_is_connect_resync_on_connect_even_when_idle(wire, caplog):
    async def on_connect(device):
        assert await device.request(b"hello") == b"re hello"

    async with opened(wire.connect, resync=marker(), on_connect=on_connect) as device:
        assert wire.received == [b"hello", b"#0"]
        wire.inject(Disconnect())
        with pytest.raises(trio.BrokenResourceError):
            await device.request(b"a")
        await trio.sleep(1)
        assert wire.received == [b"hello", b"#0", b"a", b"#1", b"hello", b"#2"]


async def test_an_on_connect_that_retries_after_a_timeout_stays_in_step(wire, log):
    async def on_connect(device):
        await times_out(device.request(b"first"))
        log(await device.request(b"second"))

    wire.inject(Delay(3))
    async with opened(wire.connect, on_connect=on_connect):
        assert log == [(b"re second", 3)]


async def test_an_on_connect_that_fails_when_idle_is_tried_again(wire, log, caplog):
    def on_connect(device):
        log("on_connect")
        if len(log) == 2:
            raise OSError("busy")

    async with opened(wire.connect, on_connect=on_connect) as device:
        wire.inject(Disconnect())
        await device.send(b"!")
        await trio.sleep(9)
    assert [time for _, time in log] == [0, 0.1, 2.1] and "busy" in caplog.text


async def test_a_first_connection_that_fails_raises_its_own_error(wire):
    error = ConnectionRefusedError()
    for connect, on_connect in ((lambda: fail(error), None), (wire.connect, lambda _: fail(error))):
        with pytest.raises(ConnectionRefusedError) as caught:
            async with opened(connect, on_connect=on_connect):
                pass
        assert caught.value is error


async def test_a_shielded_finally_can_still_use_the_device(wire):
    with trio.move_on_after(1):
        async with opened(wire.connect) as device:
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True):
                    reply = await device.request(b"heater off")
    assert reply == b"re heater off"


async def test_the_tail_of_a_frame_torn_by_a_disconnect_answers_nothing(nursery):
    async def gateway():
        await line.say(b"+ev", at=0.5)
        await line.peer.aclose()
        await line.say(b"ent\n", at=1.5)
        await line.say(b"whole\n", at=2)

    line = Scripted()
    async with opened(line.connect, is_event=lambda frame: b"+" in frame) as device:
        nursery.start_soon(gateway)
        await trio.sleep(1)
        assert await device.request(b"a") == b"whole"


async def test_a_framing_may_discard_bytes(nursery):
    class SkipsBlankLines(Delimited):
        def decoder(self):
            decoder = super().decoder()
            decoder.feed = lambda data, feed=decoder.feed: filter(bytes.strip, feed(data))
            return decoder

    line = Scripted()
    async with open_device(line.connect, SkipsBlankLines(b"\n"), watchdog=1) as device:
        await line.say(b" " * 1000, at=1)
        await line.say(b"\n", at=2)
        nursery.start_soon(line.say, b"whole\n", 3.5)
        await trio.sleep(1)
        assert await device.request(b"a") == b"whole"


async def test_assume_in_sync_clears_noise(nursery):
    line = Scripted()
    async with opened(line.connect) as device:
        await line.say(b"\0", at=1)
        await wait_all_tasks_blocked()
        device.assume_in_sync()
        nursery.start_soon(line.say, b"whole\n", 1.5)
        assert await device.request(b"a") == b"whole"


async def test_reconnecting_to_resync_cuts_no_write(nursery):
    async def send_now(payload, at):
        await trio.sleep_until(at)
        await device.send_now(payload)

    line = Scripted()
    line.byte_takes = 0.1
    async with opened(line.connect, resync=Reconnect()) as device:
        nursery.start_soon(send_now, b"one", 0.9)
        nursery.start_soon(send_now, b"two", 1.1)
        await times_out(device.request(b"a"))
        await device.send(b"b")
    assert line.written == [b"a\none\ntwo\n", b"b\n"]


async def test_the_close_sends_a_probe_and_waits_for_its_answer(wire, caplog):
    async with opened(wire.connect, resync=marker(), recover_timeout=60) as device:
        wire.inject(Delay(7))
        await times_out(device.request(b"a"))
    assert (trio.current_time(), wire.received, caplog.records) == (7, [b"#0", b"a", b"#1"], [])


async def test_an_on_connect_that_retries_under_reconnect_runs_again_in_the_new_session(wire):
    async def on_connect(device):
        with suppress(CommandTimeoutError):
            await device.request(b"first")
        await device.request(b"second")

    wire.inject(Drop())
    async with opened(wire.connect, resync=Reconnect(), on_connect=on_connect):
        assert wire.received == [b"first", b"second"] * 2


async def test_a_slow_on_connect_is_named(wire, caplog):
    with pytest.raises(RecoveryError, match="on_connect has not ended"):
        async with opened(wire.connect, on_connect=lambda d: d.request(b"!", watchdog=9)):
            pass


async def test_a_reply_that_comes_just_as_lost_after_runs_out_is_still_discarded(nursery):
    async def peer():
        await trio.sleep(2)
        for _ in range(5):  # As a stream with more layers would take.
            await trio.lowlevel.checkpoint()
        await line.peer.send_all(b"re a\n")
        await line.say(b"re b\n", at=2.5)

    line = Scripted()
    async with opened(line.connect, resync=AwaitReply(lost_after=2)) as device:
        nursery.start_soon(peer)
        await times_out(device.request(b"a"))
        assert await device.request(b"b") == b"re b"


async def test_lost_after_counts_from_the_end_of_the_write(nursery):
    line = Scripted()
    line.byte_takes = 0.25
    async with opened(line.connect, resync=AwaitReply(lost_after=2)) as device:
        nursery.start_soon(line.say, b"re a\n", 2.4)
        nursery.start_soon(line.say, b"re b\n", 2.95)
        await times_out(device.request(b"a"))
        assert await device.request(b"b") == b"re b"


async def test_a_request_cancelled_before_its_write_begins_is_never_written(nursery):
    line = Scripted()
    line.byte_takes = 0.125
    async with opened(line.connect) as device:
        nursery.start_soon(device.send_now, b"now")
        await wait_all_tasks_blocked()
        with trio.move_on_after(0.1):
            await device.request(b"a")
        await device.send(b"b")
    assert line.written == [b"now\nb\n"]
