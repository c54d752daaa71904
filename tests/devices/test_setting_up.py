"""Getting ready again after trouble: connecting, greetings, logins and probes."""

from itertools import pairwise

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from tests.devices.test_resync import marker
from tests.devices.wires import LINES, attempt, fake_device, lose, takes
from trio_commands import RecoveryError
from trio_commands.devices import AwaitReply, DeviceState, Reconnect, Tagged, open_device
from trio_commands.testing import Delay, Disconnect, Drop, FakeDevice

READY = DeviceState.READY


def log_in(device):
    return device.request(b"login")


async def hang_up_on(device, wire, **options):
    wire.inject(Disconnect())
    with pytest.raises(trio.BrokenResourceError):
        await device.request(b"a", **options)


# Attempts to connect that hang


class Network:
    """An attempt takes as long as `delay` was when it began."""

    def __init__(self, wire):
        self.wire, self.delay, self.attempts = wire, 0, []

    async def connect(self):
        self.attempts.append(round(trio.current_time(), 6))
        await trio.sleep(self.delay)
        return await self.wire.connect()

    async def go_dark(self, device, seconds):
        self.delay = float("inf")
        device.reconnect()
        await trio.sleep(seconds)
        self.delay = 0


@pytest.mark.parametrize("urgent", [False, True])
async def test_a_request_does_not_wait_for_an_attempt_that_hangs(wire, urgent, caplog):
    network = Network(wire)
    async with open_device(network.connect, LINES, watchdog=1) as device:
        await network.go_dark(device, 3.2)
        with takes(0.05):
            assert await device.request(b"a", urgent=urgent) == b"re a"


async def test_nor_does_on_close(wire, caplog):
    network = Network(wire)
    async with open_device(
        network.connect, LINES, watchdog=1, on_close=lambda device: device.send(b"!OFF")
    ) as device:
        await network.go_dark(device, 3.2)
    assert wire.received == [b"!OFF"]


async def test_a_link_that_has_become_slow_gets_longer_after_each_attempt_that_is_cut_off(
    wire, caplog
):
    network = Network(wire)
    async with open_device(network.connect, LINES, watchdog=1, gap=0, recover_timeout=20) as device:
        network.delay = 4.2
        device.reconnect()
        with takes(7.6 + 4.2):
            assert await device.request(b"a") == b"re a"
    assert network.attempts == [0, 0.1, 0.6, 1.6, 3.6, 7.6]


async def test_an_attempt_is_not_cut_off_while_no_request_waits(wire):
    network = Network(wire)
    async with open_device(network.connect, LINES, watchdog=1, gap=0) as device:
        network.delay = 42
        device.reconnect()
        with takes(42.1):
            await device.wait_for(READY)


async def test_a_first_attempt_that_hangs_ends_after_a_minute():
    with takes(60), pytest.raises(TimeoutError, match=r"oven: connecting took longer than 60 s"):
        async with open_device(trio.sleep_forever, LINES, watchdog=1, name="oven"):
            pass


@pytest.mark.parametrize("waits", [False, True])
async def test_a_link_that_was_always_slow_is_left_to_connect(wire, waits):
    network = Network(wire)
    network.delay = 4
    async with open_device(network.connect, LINES, watchdog=1, gap=0, wait=waits) as device:
        assert await device.request(b"a") == b"re a"
        device.reconnect()
        await trio.sleep(2)
        assert await device.request(b"b", urgent=True) == b"re b"
    assert network.attempts == [0, 4.1]


async def test_attempts_keep_coming_however_long_the_outage(wire, nursery, caplog):
    network = Network(wire)
    async with open_device(network.connect, LINES, watchdog=1, recover_timeout=999) as device:
        waiting = attempt(nursery, device.request, b"a")
        await network.go_dark(device, 125)
    assert (waiting.value, waiting.after) == (b"re a", 125.15)
    pauses = [round(b - a, 6) for a, b in pairwise(network.attempts[1:])]
    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 60, 0.5, 1]


@pytest.mark.parametrize(("before", "now", "wait"), [(7, 0, 0), (0, 0.6, 0.6)])
async def test_a_fresh_attempt_gets_through_though_the_speed_has_changed(
    wire, before, now, wait, caplog
):
    network = Network(wire)
    network.delay = before
    async with open_device(network.connect, LINES, watchdog=1, gap=0) as device:
        await network.go_dark(device, 10)
        network.delay = now
        with takes(wait):
            await device.send(b"!OFF", urgent=True)


async def test_a_connection_is_used_if_its_attempt_could_not_be_cut_off(wire):
    async def connect():
        with trio.CancelScope(shield=True):
            await trio.sleep(next(delays))
            return await wire.connect()

    delays = iter([0, 0.7, 9])
    async with open_device(connect, LINES, watchdog=1, gap=0) as device:
        device.reconnect()
        with takes(0.7):
            await device.send(b"!OFF", urgent=True)


# An on_connect that is cut off


@pytest.mark.parametrize("trouble", ["urgent request", "lost connection"])
async def test_waiting_requests_outlast_an_on_connect_that_is_cut_off(wire, trouble):
    resync = AwaitReply(lost_after=0.5)
    async with fake_device(wire, on_connect=log_in, resync=resync) as device:
        wire.inject(Delay(0.3))
        device.reconnect()
        async with trio.open_nursery() as nursery:
            waiting = attempt(nursery, device.request, b"a")
            await trio.sleep(0.25)
            if trouble == "urgent request":
                assert await device.request(b"OFF", urgent=True) == b"re OFF"
            else:
                device.reconnect()
    assert (waiting.value, wire.received[-2:]) == (b"re a", [b"login", b"a"])


async def test_a_connection_that_is_lost_in_the_first_on_connect_is_raised_at_once(wire, caplog):
    wire.inject(Disconnect())
    with takes(0.05), pytest.raises(trio.BrokenResourceError):
        async with fake_device(wire, on_connect=log_in):
            pass


# Greetings


def greeted(wire, greetings, **options):
    async def connect():
        stream = await wire.connect()
        wire.emit(b"hello")
        return stream

    async def on_connect(device):
        async with device.exchange() as x:
            greetings.append(await x.receive())

    return open_device(connect, LINES, watchdog=1, on_connect=on_connect, **options)


@pytest.mark.parametrize("options", [{"tag_of": lambda frame: frame[-1]}, {"resync": Tagged()}])
async def test_a_greeting_needs_no_tag(wire, options):
    async with greeted(wire, greetings := [], **options) as device:
        assert await device.request(b"a", accept=b"re a".__eq__) == b"re a"
    assert greetings == [b"hello"]


@pytest.mark.parametrize("options", [{"tag_of": lambda frame: frame[-1]}, {"resync": Tagged()}])
async def test_a_greeting_that_never_came_holds_up_no_reply(wire, options):
    async def on_connect(device):
        async with device.exchange() as x:
            with trio.move_on_after(0.5):
                await x.receive()
            await x.send(b"a", accept=b"re a".__eq__, is_last=bool)
            replies.append(await x.receive())

    replies = []
    async with fake_device(wire, on_connect=on_connect, **options):
        assert replies == [b"re a"]


async def test_an_urgent_request_leaves_the_greeting_to_on_connect(wire):
    async with greeted(wire, greetings := [], resync=Reconnect()) as device:
        await lose(device, wire)
        with takes(0.05):
            assert await device.request(b"OFF", urgent=True) == b"re OFF"
            await device.wait_for(READY)
    assert greetings == [b"hello"] * 2


@pytest.mark.parametrize("resync", [AwaitReply, marker])
async def test_an_on_connect_that_has_missed_its_greeting_gets_a_new_connection(
    wire, resync, caplog
):
    async with greeted(wire, greetings := [], resync=resync()) as device:
        await hang_up_on(device, wire)  # The next greeting is taken for the reply that is owed.
        await trio.sleep(10)
        assert (device.state, greetings) == (READY, [b"hello"] * 2)


# A device that refuses the marker until it has had its login


class Guarded(FakeDevice):
    def __init__(self):
        super().__init__(self.respond, LINES)

    def respond(self, request):
        self.is_logged_in |= request == b"login"
        return b"re " + request if self.is_logged_in else b"log in first"

    async def connect(self):
        self.is_logged_in = False
        return await super().connect()


async def test_on_connect_goes_first_once_two_probes_were_refused(caplog):
    wire = Guarded()
    async with fake_device(wire, resync=marker(), on_connect=log_in) as device:
        await hang_up_on(device, wire)
        with takes(0.15 + 2 * (5 + 2)):  # Each waits for recover_timeout, and a pause follows.
            await device.wait_for(READY)
        assert await device.request(b"b") == b"re b"
    assert wire.received[2:] == [b"a", b"#1", b"#2", b"login", b"#3", b"b"]


@pytest.mark.parametrize("progress_every", [0.4, 2, 3, 99])
async def test_a_device_that_is_still_at_work_has_refused_no_probe(wire, progress_every, caplog):
    async with fake_device(wire, resync=marker(), on_connect=log_in) as device:
        await hang_up_on(device, wire)
        for _ in range(50):
            wire.inject(Drop())
        with trio.move_on_after(60):
            while True:
                await trio.sleep(progress_every)
                wire.emit(b"working")
    assert wire.received.count(b"login") == 1


async def test_after_a_banner_one_probe_in_vain_is_enough(nursery, caplog):
    wire, options = Guarded(), {"on_connect": log_in, "is_reset": b"boot".__eq__}
    async with fake_device(wire, resync=marker(), **options) as device:
        wire.inject(Drop())
        attempt(nursery, device.request, b"a")
        await wait_all_tasks_blocked()
        wire.is_logged_in = False
        wire.emit(b"boot")
        await device.wait_for(DeviceState.OUT_OF_STEP)
        with takes(5 + 2):
            await device.wait_for(READY)
    assert wire.received[2:] == [b"a", b"#1", b"login", b"#2"]


async def test_a_reply_that_outlasts_a_banner_answers_nothing_under_marker(wire):
    async with fake_device(wire, resync=marker(), is_reset=b"boot".__eq__) as device:
        await lose(device, wire, Delay(4))
        wire.emit(b"boot")
        await trio.sleep(2)
        assert await device.request(b"b") == b"re b"


# Probes


async def test_a_keep_alive_does_not_void_the_probe(wire):
    async def keep_alive():
        while True:
            await device.send_now(b"!")
            await trio.sleep(0.2)

    async with fake_device(wire, resync=marker()) as device, trio.open_nursery() as nursery:
        await lose(device, wire)
        await trio.sleep(1)
        for _ in range(50):
            wire.inject(Delay(0.3))
        nursery.start_soon(keep_alive)
        assert await device.request(b"b") == b"re b"
        nursery.cancel_scope.cancel()
    assert [request for request in wire.received if b"#" in request] == [b"#0", b"#1"]


@pytest.mark.parametrize("place", ["exclusive", "urgent", "on_close"])
async def test_waiting_for_ready_inside_a_command_has_the_probe_sent(wire, place):
    async def insist(device):
        await lose(device, wire)
        with takes(0):
            await device.wait_for(READY)
        replies.append(await device.request(b"OFF"))

    replies, on_close = [], insist if place == "on_close" else None
    async with fake_device(wire, resync=marker(), on_close=on_close) as device:
        if place == "exclusive":
            async with device.processor.exclusive(watchdog=60):
                await insist(device)
        elif place == "urgent":
            await device.processor.run(insist, device, urgent=True, watchdog=60)
    assert replies == [b"re OFF"]


async def test_waiting_for_ready_inside_a_command_has_on_connect_run(wire):
    async with fake_device(wire, on_connect=log_in) as device:
        async with device.processor.exclusive(watchdog=60):
            device.reconnect()
            with takes(0.15):
                await device.wait_for(READY)
    assert wire.received == [b"login"] * 2


async def test_a_probe_that_a_reset_may_have_lost_is_sent_again_at_once(wire, nursery):
    async with fake_device(wire, resync=marker(), is_reset=b"boot".__eq__) as device:
        await lose(device, wire)
        wire.inject(Drop())
        waiting = attempt(nursery, device.request, b"b")
        await trio.sleep(0.5)
        wire.emit(b"boot")
    assert (waiting.value, waiting.after) == (b"re b", 0.5)


async def test_an_urgent_command_that_keeps_on_connect_from_running_is_told_so(wire):
    async def insist():
        device.reconnect()
        await device.wait_for(READY)

    async with fake_device(wire, on_connect=log_in) as device:
        with takes(0.15), pytest.raises(RecoveryError, match="start_within"):
            await device.processor.run(insist, urgent=True)
        await device.wait_for(READY)
        with takes(0.15):
            await device.processor.run(insist, urgent=True, start_within=1)


async def test_a_probe_keeps_its_distance_like_any_request(log):
    wire = FakeDevice(lambda request: log(request) or b"re " + request, LINES)
    options = {"resync": marker(), "on_connect": log_in, "delay_before_next": 0.25, "gap": 0}
    async with fake_device(wire, **options) as device:
        await lose(device, wire)
        await device.request(b"b")
    assert log == [(b"login", 0), (b"#0", 0.25), (b"a", 0.5), (b"#1", 1.75), (b"b", 2)]


@pytest.mark.parametrize("ticks", [*range(8)] * 4)  # Trio shuffles the tasks of a tick.
async def test_a_connection_that_opens_as_the_device_closes_is_closed(wire, ticks):
    async def connect():
        streams.append(stream := await wire.connect())
        return stream

    streams = []
    async with open_device(connect, LINES, watchdog=1, resync=Reconnect()) as device:
        await lose(device, wire)
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
    assert not any(stream.is_open for stream in streams)
