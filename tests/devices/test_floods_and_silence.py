"""A device that says too much, or nothing of use, is survived and explained, on any wire."""

import logging

import pytest
import trio

from tests.devices.wires import PATIENT, ask, assert_in_step, only_on, until
from trio_commands.devices import AwaitReply, Delimited, DeviceState, FramingError


async def test_a_timeout_shows_a_reply_with_the_wrong_delimiter(peer):
    peer.framing = Delimited(b"\n", send=b"\r")
    async with peer.open() as device:
        error = await peer.time_out(device, b"a")
        device.assume_in_sync()
    assert r"b're:a\r' came, but made no frame: a frame must end with b'\n'" in str(error)


@pytest.mark.parametrize("raises", [False, True], ids=["strays", "is_event raises"])
async def test_a_flood_is_logged_sparingly_and_lets_other_tasks_run(peer, nursery, caplog, raises):
    def is_event(frame):
        nonlocal seen
        seen += 1
        return raises and frame == b"stray" and 1 / 0

    seen = most_at_once = 0
    caplog.set_level("INFO")
    async with peer.open(is_event=is_event) as device:
        await assert_in_step(device, 1)
        nursery.start_soon(peer.write, b"stray\n" * 30_000)
        with trio.fail_after(PATIENT):
            while (before := seen) <= 30_000:
                await trio.lowlevel.checkpoint()
                most_at_once = max(most_at_once, seen - before)
        await assert_in_step(device)
    assert 0 < len(caplog.records) < 36
    assert most_at_once <= 2 * 3 * 256  # Three tasks read, each perhaps twice between our turns.


@pytest.mark.parametrize("ticks", range(4))
async def test_one_stray_frame_is_no_flood_though_an_urgent_request_cannot_wait(
    peer, caplog, ticks
):
    async with peer.open(gap=0) as device:
        for _ in range(10):
            await assert_in_step(device, 1)
            (await peer.prepare(b"stray\n"))()
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
            assert await ask(device, b"a", urgent=True) == b"re:a"


@only_on("pty_with_threads")  # There every write needs the writer task.
@pytest.mark.parametrize("ticks", range(6))
async def test_a_write_goes_out_though_the_writer_task_sorts_a_flood(peer, caplog, ticks):
    async with peer.open() as device:
        for lines in (200, 300, 500, 600) * 5:
            await assert_in_step(device, 1)
            (await peer.prepare(b"x\n" * lines))()
            while device._core.reader.backlog is None and peer.streams[-1]._port.num_unread_bytes():
                await trio.lowlevel.checkpoint()
            for _ in range(ticks):
                await trio.lowlevel.checkpoint()
        await assert_in_step(device, 1)


async def test_a_reply_that_never_ends_fails_past_64_mib(peer, nursery):
    async def go_on_and_on():
        nonlocal sent
        await peer.hears(b"!dump")
        while sent < 70 * 2**20:
            await peer.write(b"x" * 65_535 + b"\n")
            sent += 65_536
        await peer.write(b"END\n")

    sent = 0
    async with peer.open() as device:
        nursery.start_soon(go_on_and_on)
        with pytest.raises(FramingError, match="64 MiB"):
            await device.request_until(b"!dump", b"END".__eq__, watchdog=4 * PATIENT)
        assert sent >= 64 * 2**20
        await assert_in_step(device)


@only_on("memory")
async def test_a_larger_max_frame_lets_a_larger_reply_through(peer, nursery):
    async def dump():
        await peer.hears(b"!dump")
        await peer.write((b"x" * 2**20 + b"\n") * 66 + b"END\n")

    async with peer.open(Delimited(b"\n", max_frame=2**27)) as device:
        nursery.start_soon(dump)
        assert len(await device.request_until(b"!dump", b"END".__eq__)) == 67


def levels(caplog, text):
    return [record.levelno for record in caplog.records if text in record.getMessage()]


async def test_the_loss_of_an_idle_connection_is_no_warning(peer, caplog):
    caplog.set_level("INFO")
    async with peer.open() as device:
        await assert_in_step(device, 1)
        peer.hang_up()
        await device.wait_for(DeviceState.CONNECTING)
        await assert_in_step(device, 1)
    assert levels(caplog, "the connection was") == [logging.INFO]
    assert max(levels(caplog, "")) == logging.INFO


async def test_a_loss_that_hits_a_request_is_a_warning_as_is_failing_to_reconnect(peer, caplog):
    def hang_up(request):
        peer.is_offline = True
        peer.hang_up()

    peer.respond = hang_up
    async with peer.open() as device:
        with pytest.raises(trio.BrokenResourceError):
            await ask(device, b"a")
        await until(lambda: levels(caplog, "connecting failed"))
    assert levels(caplog, "the connection was") == [logging.WARNING]
    assert set(levels(caplog, "connecting failed")) == {logging.WARNING}


async def test_a_pipeline_that_is_answered_in_reverse_takes_linear_work(peer):
    def tag_of(frame):
        return frame[1:]

    def accept(frame):
        tested.append(frame)
        return True

    numbers, tested = range(5000), []
    async with peer.open(resync=AwaitReply(), tag_of=tag_of) as device:
        async with device.exchange(watchdog=4 * PATIENT) as x:
            for number in numbers:
                await x.send(b"!%d" % number, accept=accept, is_last=bool)
            await peer.write(b"".join(b"=%d\n" % number for number in reversed(numbers)))
            assert [await x.receive() for _ in numbers] == [b"=%d" % number for number in numbers]
    assert len(tested) == 5000
