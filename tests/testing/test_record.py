"""`open_device(record=)`, and replaying what it wrote."""

import json
import signal
import stat
import sys

import pytest
import trio

from tests.helpers import python
from trio_commands import CommandError
from trio_commands.devices import Datagrams, Delimited, Reconnect, Sized, open_device
from trio_commands.devices._recording import Moment, read
from trio_commands.testing import Delay, Disconnect, Drop, FakeDevice, Split

LINES = Delimited(b"\n")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's files and signals")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "wire.jsonl"


def entries(path):
    return [tuple(item) for _, item in read(path) if isinstance(item, Moment)]


def faulty_device():
    fake = FakeDevice(bytes.upper, LINES)
    for fault in (Split(1, 0.02), Disconnect(), Drop(), Delay(0.5)):
        fake.inject(fault)
    return fake


async def converse(fake, **options):
    """How each request ends, and when."""
    endings, began = [], trio.current_time()
    options |= {"watchdog": 1, "resync": Reconnect()}
    async with open_device(fake.connect, LINES, **options) as device:
        for request in (b"ab", b"c", b"d", b"\xb0"):
            try:
                ending = await device.request(request)
            except CommandError as error:
                ending = type(error)
            endings.append((ending, round(trio.current_time() - began, 6)))
    return endings


async def test_the_file_has_each_request_chunk_and_connection_with_its_time(path, caplog):
    await trio.sleep(100)
    await converse(faulty_device(), record=path, name="bath")
    header, _, sent, *_ = path.read_text().splitlines()
    assert json.loads(header) | {"began": 0} == {
        "trio_commands_recording": 1,
        "concurrency": 1,
        "datagrams": False,
        "device": "bath",
        "began": 0,
    }
    assert sent == r'{"time": 0.050000, "event": "sent", "text": "ab\n"}'
    assert entries(path) == [
        (0, "connected", b""),
        (0.05, "sent", b"ab\n"),
        (0.05, "received", b"A"),
        (0.07, "received", b"B\n"),
        (0.07, "sent", b"c\n"),
        (0.07, "lost", b""),
        (0.17, "connected", b""),
        (0.22, "sent", b"d\n"),
        (1.22, "closed", b""),
        (1.22, "connected", b""),
        (1.27, "sent", b"\xb0\n"),
        (1.77, "received", b"\xb0\n"),
        (1.77, "closed", b""),
    ]


async def test_recording_changes_nothing_and_a_replay_goes_the_same_way(path, caplog):
    plain = await converse(faulty_device())
    assert await converse(faulty_device(), record=path) == plain
    assert await converse(FakeDevice.replaying(path)) == plain


async def test_a_recording_is_appended_after_a_torn_line(path, caplog):
    await converse(faulty_device(), record=path)
    once = entries(path)
    path.write_bytes(path.read_bytes()[:-9])
    await converse(faulty_device(), record=str(path))
    assert entries(path) == once[:-1] + once


async def test_datagrams_are_replayed_as_datagrams(path):
    async def ask(fake, **options):
        async with open_device(fake.connect, Datagrams(), watchdog=1, **options) as device:
            return await device.request_until(b"?", lambda frame: frame == b"end")

    recorded = await ask(FakeDevice(lambda _: [b"a", b"", b"end"], Datagrams()), record=path)
    assert await ask(FakeDevice.replaying(path)) == recorded == [b"a", b"", b"end"]


@pytest.mark.real_time
async def test_a_write_that_the_kernel_takes_in_parts_is_one_request(path):
    async def connect():
        return ours

    async def answer():
        size = 0
        while size < len(image):
            size += len(await theirs.receive_some())
        await theirs.send_all(b"!")

    image, framing = bytes(range(256)) * 8_000, Sized(lambda buffer: 1)
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
    async with theirs, trio.open_nursery() as nursery:
        nursery.start_soon(answer)
        async with open_device(connect, framing, watchdog=60, record=path) as device:
            await device.request(image)
    assert [data for _, _, data in entries(path)] == [b"", image, b"!", b""]


async def test_a_file_that_cannot_be_opened_is_refused_before_connecting(path):
    with pytest.raises(TypeError, match="record must be a path"):
        open_device(pytest.fail, LINES, watchdog=1, record=True)
    with pytest.raises(FileNotFoundError):
        async with open_device(pytest.fail, LINES, watchdog=1, record=path / "below"):
            pass


@on_linux
async def test_a_new_file_is_private_and_for_one_device_at_a_time(path):
    connect = FakeDevice(bytes.upper, LINES).connect
    async with open_device(connect, LINES, watchdog=1, record=path):
        with pytest.raises(ValueError, match="another device is recording"):
            async with open_device(connect, LINES, watchdog=1, record=path):
                pass
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert [event for _, event, _ in entries(path)] == ["connected", "closed"]


@on_linux
async def test_a_disk_that_is_full_from_the_start_changes_nothing(caplog):
    assert await converse(faulty_device(), record="/dev/full") == await converse(faulty_device())
    assert caplog.text.count("recording has stopped") == 1


CHILD = """
import os, resource, sys, trio
from trio_commands.devices import Delimited, open_device

async def main(path, most_bytes):
    async def connect():
        return ours

    resource.setrlimit(resource.RLIMIT_FSIZE, (int(most_bytes),) * 2)
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
    async with open_device(connect, Delimited(b"\\n"), watchdog=60, record=path) as device:
        for number in range(20):
            await device.send(b"%d" % number)
        print((await theirs.receive_some()).split()[-1], flush=True)
        os.kill(os.getpid(), 9)

trio.run(main, *sys.argv[1:])
"""


@on_linux
def test_what_was_recorded_outlives_a_process_that_is_killed(path):
    assert python("-B", "-c", CHILD, path, "99999").returncode == -signal.SIGKILL
    assert [data for _, _, data in entries(path)[1:]] == [b"%d\n" % n for n in range(20)]


@on_linux
def test_the_device_goes_on_when_the_file_can_grow_no_more(path):
    child = python("-B", "-c", CHILD, path, "500")
    assert child.stdout == "b'19'\n" and child.stderr.count("recording has stopped") == 1
    assert path.stat().st_size == 500 and entries(path)[1][2] == b"0\n"
