"""What was sent arrives, in both directions, on any wire."""

from contextlib import suppress

import pytest
import trio

from tests.devices.wires import PATIENT, assert_in_step, is_event, only_on, until
from trio_commands.devices import Delimited, Reconnect


async def collect(device, events):
    async for event in device.events:
        events.append(event)


async def test_a_burst_of_events_arrives_whole(peer, nursery):
    burst, events = [b"EVT %d" % number for number in range(5000)], []
    async with peer.open(is_event=is_event) as device:
        nursery.start_soon(collect, device, events)
        await peer.write(b"\n".join(burst) + b"\n")
        await until(lambda: events[-1:] == burst[-1:])
    assert events == burst


@only_on("memory")
async def test_a_reader_that_is_waiting_is_never_overrun(peer, nursery):
    events = []
    async with peer.open(is_event=is_event) as device:
        nursery.start_soon(collect, device, events)
        await peer.write(b"EVT\n" * 110_000)
        await trio.sleep(1)
    assert (len(events), device.dropped_events) == (110_000, 0)


@only_on("memory")
async def test_events_that_nobody_reads_are_kept_up_to_64_mib(peer, caplog):
    async with peer.open(Delimited(b"\n", max_frame=2**21), is_event=is_event) as device:
        for number in range(70):
            await peer.write((b"EVT %d" % number).ljust(2**20) + b"\n")
        await assert_in_step(device)
        assert device.dropped_events == 6
        assert device.events.receive_nowait().split() == [b"EVT", b"6"]


async def test_all_that_was_sent_reaches_a_slow_peer_that_keeps_talking(peer):
    async def chatter():
        while b"OFF" not in peer.received:
            await peer.write(b"EVT\n")
            await trio.sleep(0.002)

    peer.read_size, peer.read_pause, peer.on_open = 1024, 0.01, chatter
    async with peer.open(is_event=is_event, watchdog=PATIENT) as device:
        await device.send(b"!" * 12_000)
        await device.send(b"OFF")
    await peer.hears(b"OFF")
    assert peer.received == [b"!" * 12_000, b"OFF"]


@only_on("tcp", "tls")
async def test_a_peer_that_never_ends_holds_up_the_close_for_one_watchdog(peer):
    peer.stop_reading_after_a_little()
    with trio.fail_after(PATIENT):
        async with peer.open() as device:
            await device.send(b"OFF", watchdog=PATIENT)
            start = trio.current_time()
    assert peer.has_taken(peer.second, since=start)


@only_on("tcp", "tls")
@pytest.mark.parametrize("method", ["send", "request"])
async def test_the_peer_sees_a_clean_end(peer, method):
    async with peer.open(watchdog=PATIENT) as device:
        await getattr(device, method)(b"OFF" if method == "send" else b"a")
    await until(lambda: peer.endings)
    assert peer.endings == [None]


async def test_a_send_just_after_a_hang_up_raises_or_takes_the_next_connection(peer, caplog):
    sent = []
    async with peer.open() as device:
        await assert_in_step(device, 1)
        peer.hang_up()
        with suppress(trio.BrokenResourceError):
            await device.send(b"OFF", watchdog=PATIENT)
            sent.append(b"OFF")
        await assert_in_step(device, 1)
    assert peer.received == [b"0", *sent, b"0"]


@only_on("memory", "tcp", "tls")
async def test_reconnect_ends_the_old_session_at_the_timeout(peer):
    async with peer.open(resync=Reconnect()) as device:
        await peer.time_out(device, b"!blocking pop")
        start = trio.current_time()
        await until(lambda: peer.endings)
        assert trio.current_time() - start < 0.01 or not peer.is_virtual
        await assert_in_step(device)
