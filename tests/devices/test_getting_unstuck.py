"""Noise, stalls and outages do not block a device for good, or for long, on any wire."""

import itertools
import socket
import ssl
from contextlib import suppress

import pytest
import trio

from tests.devices.wires import (
    LINES,
    PATIENT,
    ask,
    assert_in_step,
    attempt,
    fake_device,
    is_event,
    only_on,
    tls_contexts,
    until,
)
from trio_commands import CommandCancelled, CommandTimeoutError, RecoveryError, State
from trio_commands.devices import (
    TCP,
    AwaitReply,
    ConnectionLost,
    Datagrams,
    Delimited,
    Sized,
    Tagged,
    open_device,
)
from trio_commands.testing import FakeDevice

MBAP = Sized(lambda buffer: 6 + int.from_bytes(buffer[4:6]) if len(buffer) >= 6 else None)


@pytest.mark.parametrize("events", [None, is_event], ids=["no events", "events"])
async def test_a_noise_byte_on_the_idle_line_or_after_a_terminator(peer, events):
    async with peer.open(is_event=events) as device:
        for noise in (b"\0", b"stray\n\0"):
            (await peer.prepare(noise))()
            await assert_in_step(device, 2)


async def test_a_line_feed_that_the_delimiter_leaves_over(peer):
    peer.framing = Delimited(b"\r", send=b"\r\n")
    async with peer.open(Delimited(b"\r")) as device:
        await assert_in_step(device, 3)


@only_on("memory")  # On a real wire, a stall of the machine could hide the silence.
async def test_an_event_behind_a_noise_byte_and_a_silence_is_not_lost(peer):
    async with peer.open(is_event=is_event) as device:
        (await peer.prepare(b"\0"))()
        await trio.sleep(peer.second)
        await peer.write(b"EVT 1\n")
        await assert_in_step(device, 2)
        assert device.events.receive_nowait() == b"EVT 1"


async def test_the_tail_of_an_event_that_stalled_is_still_no_reply(peer, nursery):
    async def finish():
        await peer.hears(b"!a")
        await peer.write(b"21.50\nre:a\n")

    async with peer.open(is_event=is_event) as device:
        (await peer.prepare(b"EVT t="))()
        nursery.start_soon(finish)
        assert await ask(device, b"!a") == b"re:a"
        assert device.events.receive_nowait() == b"EVT t=21.50"


async def test_after_a_loss_in_mid_event_it_listens_for_one_watchdog(peer):
    async with peer.open(is_event=is_event) as device:
        await peer.write(b"EVT 1\nEVT t=")
        await device.events.receive()
        peer.waiting = b"21.50\n"
        peer.hang_up()
        await until(lambda: len(peer.streams) == 2)
        await assert_in_step(device)
        assert peer.has_taken(peer.second, since=peer.attempts[-1])


async def test_a_stall_just_before_a_write_cuts_nothing(peer):
    async def stall(ticks):
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        peer.stall(0.03)

    def stall_at_the_start(command):
        if command.state is State.RUNNING and command.name == "at once":
            peer.stall(0.03)

    async with peer.open(watchdog=0.02) as device:
        device.processor.add_listener(stall_at_the_start)
        for ticks in range(8):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(stall, ticks)
                with suppress(CommandTimeoutError):
                    assert await device.request(b"a", name="a" if ticks else "at once") == b"re:a"
            await assert_in_step(device, 1)


async def test_assume_in_sync_covers_a_request_that_is_still_unwinding(peer, nursery):
    async def request():
        with pytest.raises(CommandCancelled):
            await ask(device, b"!lost")

    async with peer.open() as device:
        nursery.start_soon(request)
        await peer.hears(b"!lost")
        device.processor.cancel_all()
        device.assume_in_sync()
        await assert_in_step(device)


async def test_a_length_that_is_one_too_many_costs_at_most_two_more_replies(peer):
    def read(number):
        return number.to_bytes(2) + bytes.fromhex("0000 0006 01 03 0000 0001")

    def answer(request):
        rest = "0000 0004 01 83 02" if request == read(0) else "0000 0005 01 03 02 1234"
        return request[:2] + bytes.fromhex(rest)

    def is_for(number):
        return lambda frame: frame[:2] == number.to_bytes(2)

    peer.framing, peer.respond = MBAP, answer
    async with peer.open(MBAP, resync=Tagged()) as device:
        for number in range(3):
            await peer.time_out(device, read(number), accept=is_for(number))
        for number in range(3, 50):
            assert await ask(device, read(number), accept=is_for(number)) == answer(read(number))


async def test_only_a_tcp_connection_is_opened_again_after_three_silent_timeouts(peer):
    async with peer.open(resync=AwaitReply(lost_after=0)) as device:
        for number in range(3):
            assert len(peer.attempts) == 1
            await peer.time_out(device, b"!%d" % number)
        await assert_in_step(device)
    assert len(peer.streams) == (2 if peer.kind in ("tcp", "tls") else 1)


@pytest.mark.real_time
async def test_a_bad_certificate_is_raised_by_open_device(nursery):
    async def shake_hands(stream):
        with suppress(trio.BrokenResourceError):
            await trio.SSLStream(stream, tls_contexts()[1], server_side=True).do_handshake()

    async def connect():
        stream = await TCP(*listener.socket.getsockname())()
        return trio.SSLStream(stream, ssl.create_default_context(), server_hostname="127.0.0.1")

    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, shake_hands, [listener])
    with pytest.raises(trio.BrokenResourceError) as caught:
        async with open_device(connect, LINES, watchdog=PATIENT):
            pass
    assert isinstance(caught.value.__cause__, ssl.SSLCertVerificationError)


async def test_while_a_request_waits_connecting_is_tried_every_half_second(peer, nursery, caplog):
    async def come_back():
        await (trio.sleep(3.2) if peer.is_virtual else until(lambda: len(peer.attempts) > 5))
        peer.is_offline = False

    async with peer.open(recover_timeout=5) as device:
        peer.is_offline = True
        peer.hang_up()
        nursery.start_soon(come_back)
        await until(lambda: len(peer.attempts) > 1)
        await assert_in_step(device)
    pauses = [later - earlier for earlier, later in itertools.pairwise(peer.attempts)]
    assert max(pauses) == pytest.approx(0.5) or not peer.is_virtual


async def test_it_reconnects_if_the_user_closes_the_stream(peer):
    async with peer.open() as device:
        await trio.aclose_forcefully(peer.streams[0])
        await until(lambda: len(peer.streams) == 2)
        await assert_in_step(device)


class Disguised(trio.socket.SocketType):
    """What a `SocketFactory` makes: a socket with no descriptor of its own."""

    def __init__(self, real):
        self.real = real

    def __getattribute__(self, name):
        if name in ("real", "__class__"):
            return object.__getattribute__(self, name)
        return (lambda: -1) if name == "fileno" else getattr(self.real, name)


@only_on("tcp")
async def test_a_socket_from_a_socket_factory_works(peer):
    async def connect():
        return trio.SocketStream(Disguised((await peer.connect()).socket))

    async with open_device(connect, LINES, watchdog=PATIENT) as device:
        await assert_in_step(device)
        assert peer.streams[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@pytest.mark.usefixtures("caplog")
@pytest.mark.parametrize("frame", [b"more", b"BOOT"])
async def test_an_endless_reply_or_a_boot_loop_does_not_keep_a_request_waiting(
    wire, nursery, frame
):
    async def chatter():
        while True:
            await trio.sleep(0.25)
            wire.emit(frame)

    options = {"resync": AwaitReply(lost_after=2), "is_reset": b"BOOT".__eq__, "gap": 0}
    async with open_device(wire.connect, Delimited(b"\n"), watchdog=1, **options) as device:
        nursery.start_soon(chatter)
        with pytest.raises((CommandTimeoutError, trio.BrokenResourceError)):
            await device.request_until(b"!stream", b"end".__eq__)
        start = trio.current_time()
        with pytest.raises(RecoveryError, match="still owed"):
            await device.request(b"stop")
        assert trio.current_time() - start == 2 * 2 + 5


@pytest.mark.parametrize("ticks", range(8))
async def test_a_bad_frame_cuts_no_write_that_never_had_to_wait(wire, nursery, ticks, caplog):
    async with fake_device(wire, Delimited(b"\n", max_frame=9)) as device:
        attempt(nursery, device.send, b"!a")
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        wire.emit(b"longer than max_frame")
        await trio.sleep(2)  # If that came first, the send waits one watchdog for its tail.
        await device.send(b"!OFF", urgent=True)
    assert wire.received[-1] == b"!OFF"


async def test_a_message_is_never_cut(nursery, caplog):
    async def connect():
        channel = await wire.connect()
        send = channel.send

        async def acknowledged_send(message):
            await trio.sleep(0.1)
            await send(message)

        channel.send = acknowledged_send
        return channel

    wire = FakeDevice(lambda request: None, Datagrams())
    async with open_device(connect, Datagrams(), watchdog=1) as device:
        first = attempt(nursery, device.send, b"a")
        await trio.sleep(0.05)
        wire.power_off()
        wire.power_on()
        await trio.sleep(1)
        await device.send(b"OFF")
    assert (first.type, wire.received) == (ConnectionLost, [b"OFF"])
