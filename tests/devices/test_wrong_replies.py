"""Nothing that is stale, late or partial is taken for an answer, on any wire."""

import itertools

import pytest
import trio

from tests.devices.wires import PATIENT, ask, assert_in_step, fake_device, is_event, only_on, until
from trio_commands import RecoveryError
from trio_commands.devices import AwaitReply, Delimited, DeviceState, Marker


def marker():
    def probe():
        nonce = b"mark%d" % next(numbers)
        return nonce, (b"re:" + nonce).__eq__

    numbers = itertools.count()
    return Marker(probe)


async def test_a_line_that_waits_at_the_open_answers_nothing(peer):
    peer.waiting, start = b"old\n", trio.current_time()
    async with peer.open() as device:
        assert peer.has_taken(0.05, since=start)
        await assert_in_step(device, 50)


async def test_a_line_that_waits_at_a_reconnect_settles_the_old_debt(peer):
    async with peer.open() as device:
        await peer.abandon(device.request, b"!slow")
        peer.waiting = b"re:slow\n"
        peer.hang_up()
        await until(lambda: len(peer.streams) == 2)
        await assert_in_step(device)


async def test_on_connect_can_read_a_greeting(peer):
    async def on_connect(device):
        async with device.exchange(watchdog=PATIENT) as x:
            greetings.append(await x.receive())

    peer.waiting, greetings = b"hello\n", []
    async with peer.open(on_connect=on_connect) as device:
        await assert_in_step(device)
    assert greetings == [b"hello"]


async def test_what_has_arrived_is_read_before_every_write(peer):
    async with peer.open() as device:
        for count in (1, 2, 15):
            arrive = await peer.prepare(*[b"stray\n"] * count)
            arrive()
            await assert_in_step(device)


async def test_closing_waits_for_an_owed_reply_so_that_the_next_user_does_not_get_it(peer, nursery):
    async with peer.open() as device:
        await peer.time_out(device, b"!slow")
        start = trio.current_time()
        await nursery.start(peer.write_later, b"re:slow\n", 2)
    assert peer.has_taken(2 * peer.second, since=start)
    assert peer.received == [b"!slow"]
    async with peer.open() as device:
        await assert_in_step(device)


async def test_closing_warns_of_a_reply_that_stays_owed(peer, caplog):
    async with peer.open(recover_timeout=2 * peer.second) as device:
        await peer.abandon(device.request, b"!lost")
        start = trio.current_time()
    assert peer.has_taken(2 * peer.second, since=start)
    assert "closed while a reply was owed" in caplog.text


async def test_a_cancelled_block_does_not_wait_for_an_owed_reply(peer):
    with trio.CancelScope() as scope:
        async with peer.open(recover_timeout=3600) as device:
            await peer.abandon(device.request, b"!lost")
            start = trio.current_time()
            scope.cancel()
    assert trio.current_time() - start <= (0 if peer.is_virtual else PATIENT)


async def test_a_marker_follows_the_login_and_covers_a_reply_that_another_process_left(peer):
    async def log_in(device):
        await device.send(b"!login", watchdog=PATIENT)
        await nursery.start(peer.write_later, b"re:theirs\n", 1)

    async with trio.open_nursery() as nursery:
        async with peer.open(resync=marker(), on_connect=log_in) as device:
            await assert_in_step(device)
    assert peer.received[:3] == [b"!login", b"mark0", b"0"]


@pytest.mark.parametrize("is_last", [None, b"re:slow".__eq__], ids=["open", "is_last"])
async def test_a_reply_that_an_exchange_gave_up_on_stays_owed(peer, nursery, is_last):
    resync = marker() if is_last is None else AwaitReply()
    async with peer.open(resync=resync) as device:
        async with device.exchange(watchdog=PATIENT) as x:
            await x.send(b"!slow", is_last=is_last)
            with trio.move_on_after(peer.second / 2):
                await x.receive()
        assert device.state is DeviceState.OUT_OF_STEP
        await nursery.start(peer.write_later, b"re:slow\n", 1)
        await assert_in_step(device)


async def test_done_says_that_an_optional_reply_is_not_owed(peer):
    async with peer.open() as device:
        async with device.exchange(watchdog=PATIENT) as x:
            await x.send(b"!optional", is_last=bool)
            with trio.move_on_after(peer.second / 2):
                await x.receive()
            x.done()
        await assert_in_step(device)


@pytest.mark.parametrize("when", ["open", "assume_in_sync"])
async def test_the_tail_of_a_streamed_event_is_no_reply(peer, nursery, when):
    async def stream():
        for frame in itertools.chain([b"21.50\n"] * (when == "open"), itertools.repeat(event)):
            async with peer.writing:
                for at in range(len(frame)):
                    await peer.write_part(frame[at : at + 1])
                    if frame is event and at == 5:
                        in_mid_frame.unpark_all()
                    await trio.sleep(0.001)

    event, in_mid_frame, peer.on_open = b"EVT t=21.50\n", trio.lowlevel.ParkingLot(), stream
    async with peer.open(is_event=is_event, gap=0.05 if peer.is_virtual else 0.3) as device:
        for _ in range(2):
            if when == "assume_in_sync":
                await in_mid_frame.park()
                device.assume_in_sync()
            await assert_in_step(device, 3)
        assert await device.events.receive() == event[:-1]


async def test_a_long_reply_is_not_given_up_while_it_is_arriving(peer, nursery):
    async def dribble():
        async with peer.writing:
            await peer.hears(b"!long")
            for _ in range(40):
                await peer.write_part(b"x" * 250_000)
                await trio.sleep(lost_after / 25)
            await peer.write_part(b"\n")

    lost_after = 1 if peer.is_virtual else 0.5
    framing, resync = Delimited(b"\n", max_frame=2**24), AwaitReply(lost_after=lost_after)
    async with peer.open(framing, resync=resync, watchdog=PATIENT) as device:
        nursery.start_soon(dribble)
        await peer.abandon(device.request, b"!long")
        await assert_in_step(device)


@pytest.mark.parametrize("how", ["given", "reset"])
async def test_a_longer_watchdog_extends_lost_after(peer, nursery, how):
    async def in_exchange(payload, watchdog):
        async with device.exchange(watchdog=PATIENT / 2) as x:
            x.command.reset_watchdog(watchdog)
            await x.send(payload, is_last=bool)
            await x.receive()

    async with peer.open(resync=AwaitReply(lost_after=peer.second)) as device:
        call = device.request if how == "given" else in_exchange
        await peer.abandon(call, b"!slow", watchdog=5 if peer.is_virtual else PATIENT)
        await nursery.start(peer.write_later, b"re:slow\n", 3)
        await assert_in_step(device)


async def test_all_that_arrived_during_a_stall_is_read_before_a_reply_is_given_up(peer, caplog):
    caplog.set_level("INFO")
    resync = AwaitReply(lost_after=3 * peer.second)
    async with peer.open(resync=resync, is_event=is_event, watchdog=PATIENT) as device:
        arrive = await peer.prepare(*[b"EVT\n"] * 15, b"re:slow\n")
        await peer.abandon(device.request, b"!slow")
        arrive()
        peer.stall(4 * peer.second)
        await assert_in_step(device)
        assert device.events.statistics().current_buffer_used == 15
    assert "b're:slow', as its request had timed out" in caplog.text or not peer.is_virtual


@only_on("memory", "tcp", "tls")
async def test_the_refusal_of_a_busy_gateway_is_shown_and_answers_nothing(peer):
    async def refuse():
        await trio.sleep(0.005 * peer.is_virtual)
        await peer.write(b"Port already in use\r\n")
        peer.hang_up()

    peer.on_open, peer.respond = refuse, lambda request: None
    gap, patience = (0.05, 10) if peer.is_virtual else (PATIENT, 0.4)
    async with peer.open(gap=gap, recover_timeout=patience) as device:
        with pytest.raises(RecoveryError) as caught:
            await ask(device, b"a")
        await until(lambda: len(peer.attempts) >= 4)
        assert "Port already in use" in f"{caught.value} {device!r}"
    pauses = [later - earlier for earlier, later in itertools.pairwise(peer.attempts)]
    assert all(pause >= least for pause, least in zip(pauses, (0.1, 0.2, 0.4), strict=False))
    assert peer.received == []


@only_on("memory")
@pytest.mark.parametrize(("proof", "pause"), [(None, 0.8), ("answer", 0.1), ("age", 0.1)])
async def test_the_backoff_starts_again_only_after_a_connection_of_some_use(peer, proof, pause):
    async with peer.open() as device:
        for _ in range(3):
            peer.hang_up()
            await device.wait_for(DeviceState.CONNECTING)
            await device.wait_for(DeviceState.READY)
        if proof == "answer":
            await ask(device, b"a")
        await trio.sleep(2 if proof == "age" else 0)
        start = trio.current_time()
        peer.hang_up()
        await trio.sleep(5)
    assert peer.attempts[-1] - start == pytest.approx(pause)


async def test_nothing_follows_a_write_that_a_hang_up_has_cut(peer, nursery, caplog):
    async def hang_up():
        await until(lambda: peer.bytes_received)
        peer.read_pause = 0
        peer.hang_up()

    peer.stop_reading_after_a_little()
    async with peer.open() as device:
        nursery.start_soon(hang_up)
        with pytest.raises(trio.BrokenResourceError, match="cut short"):
            await device.send(b"OUT_SP_00 2" + b"0" * 20_000_000, watchdog=PATIENT)
        for urgent in (False, True):
            with pytest.raises(RecoveryError, match="cut short"):
                await device.send(b"OFF", urgent=urgent)
    assert peer.bytes_received == 16


@pytest.mark.parametrize("trouble", ["hang-up", "banner", "accept raises"])
async def test_an_error_that_is_caught_inside_an_exchange_leaves_the_reply_owed(
    wire, trouble, caplog
):
    def accept(frame):
        return frame.split()[1]

    async with fake_device(wire, is_reset=b"boot".__eq__) as device:
        async with device.exchange() as x:
            await x.send(b"!slow", accept=accept)
            if trouble == "hang-up":
                device.reconnect()
            else:
                wire.emit(b"boot" if trouble == "banner" else b"junk")
            with pytest.raises((trio.BrokenResourceError, IndexError)):
                await x.receive()
        await trio.sleep(0.5)
        assert device.state is DeviceState.OUT_OF_STEP


async def test_a_reply_that_goes_on_after_a_prompt_stays_owed(wire):
    async with fake_device(wire) as device:
        async with device.exchange(prompt=b"> ") as x:
            await x.send(b"!two lines of text", is_last=b"OK".__eq__)
            wire.emit_bytes(b"> ")
            assert await x.receive() == b"> "
            with trio.move_on_after(0.2):
                await x.receive()
        assert device.state is DeviceState.OUT_OF_STEP
        wire.emit(b"OK")
        await trio.sleep(0.1)
        assert await device.request(b"a") == b"re a"
