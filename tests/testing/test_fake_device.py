"""The fake device's faults, its power switch and its echo."""

import pytest
import trio
from hypothesis import find, given
from trio.testing import wait_all_tasks_blocked

from trio_commands.devices import Datagrams, Delimited, Silence
from trio_commands.testing import (
    Corrupt,
    Deaf,
    Delay,
    Disconnect,
    Drop,
    Duplicate,
    FakeDevice,
    Noise,
    Split,
    faults,
)

LINES = Delimited(b"\n")
DIRTY = Noise, Corrupt, Duplicate, Deaf


async def read(stream):
    await wait_all_tasks_blocked()
    with trio.move_on_after(10):
        return await stream.receive_some()


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (Noise(b"\0?"), b"\0?AB\n"),
        (Corrupt(0), b"\xbeB\n"),
        (Corrupt(4), b"A\xbd\n"),
        (Corrupt(-1), b"AB\xf5"),
        (Duplicate(), b"AB\nAB\n"),
    ],
)
async def test_a_dirty_fault_spoils_one_reply(fault, expected):
    wire = FakeDevice(bytes.upper, LINES)
    wire.inject(fault)
    async with await wire.connect() as stream:
        for reply in (expected, b"AB\n"):
            await stream.send_all(b"ab\n")
            assert await read(stream) == reply


@pytest.mark.parametrize("fault", [Corrupt(3), Duplicate()])
async def test_where_there_is_no_reply_there_is_nothing_to_spoil(fault):
    wire = FakeDevice(lambda _: None, LINES)
    wire.inject(fault)
    async with await wire.connect() as stream:
        await stream.send_all(b"ab\n")
        assert await read(stream) is None


async def test_corrupt_counts_through_all_the_datagrams_of_a_reply():
    wire = FakeDevice(lambda _: [b"ab", b"cd"], Datagrams())
    wire.inject(Corrupt(2))
    async with await wire.connect() as channel:
        await channel.send(b"?")
        assert [await channel.receive(), await channel.receive()] == [b"ab", b"\x9cd"]


@pytest.mark.parametrize("make", [lambda: Noise("text"), lambda: Corrupt(0.5)])
def test_a_bad_fault_is_refused(make):
    with pytest.raises(TypeError, match="takes"):
        make()


@given(faults())
def test_dirty_faults_are_not_drawn_unasked(fault):
    assert not isinstance(fault, DIRTY)


@pytest.mark.parametrize("kind", DIRTY)
def test_dirty_faults_are_drawn_when_asked_for(kind):
    assert isinstance(find(faults(dirty=True), lambda fault: isinstance(fault, kind)), kind)


async def test_emitted_bytes_wait_for_the_next_connection_but_frames_do_not():
    wire = FakeDevice(bytes.upper, LINES)
    for _ in range(2):
        wire.emit(b"lost")
        wire.emit_bytes(b"ke")
        wire.emit_bytes(b"pt")
        async with await wire.connect() as stream:
            assert await read(stream) == b"kept"
            wire.emit_bytes(b"\0")
            assert await read(stream) == b"\0"


async def test_without_power_all_connections_break_and_are_refused():
    wire = FakeDevice(bytes.upper, LINES)
    wire.inject(Delay(1))
    streams = [await wire.connect(), await wire.connect()]
    await streams[0].send_all(b"a\n")
    wire.power_off()
    for stream in streams:
        assert await read(stream) == b""
        with pytest.raises(trio.BrokenResourceError, match="powered off"):
            await stream.send_all(b"b\n")
    with pytest.raises(ConnectionRefusedError):
        await wire.connect()
    wire.power_on()
    async with await wire.connect() as stream:
        await stream.send_all(b"c\n")
        assert await read(stream) == b"C\n"
    assert wire.received == [b"a", b"c"]


async def test_an_echo_comes_at_once_and_before_the_reply():
    wire = FakeDevice(bytes.upper, LINES, echo=True)
    async with await wire.connect() as stream:
        await stream.send_all(b"a")
        assert await read(stream) == b"a"
        await stream.send_all(b"b\n")
        assert await read(stream) == b"b\nAB\n"


async def test_a_request_behind_a_late_reply_is_carried_out_as_it_arrives(log):
    wire = FakeDevice(log, LINES)
    wire.inject(Delay(5))
    async with await wire.connect() as stream:
        await stream.send_all(b"read\noff\n")
        assert log == [(b"read", 0), (b"off", 0)]


@pytest.mark.parametrize(("loses_power", "done"), [(False, [(b"a", 1), (b"b", 2)]), (True, [])])
async def test_slow_work_outlasts_its_connection_but_not_the_power(log, loses_power, done):
    async def respond(request):
        await trio.sleep(1)
        log(request)

    wire = FakeDevice(respond, LINES)
    async with await wire.connect() as stream:
        await stream.send_all(b"a\nb\n")
    await wire.connect()
    if loses_power:
        wire.power_off()
    await trio.sleep(9)
    assert log == done


async def test_a_request_takes_the_first_fault_whose_test_it_passes():
    wire = FakeDevice(bytes.upper, LINES)
    wire.inject(Drop(), when=lambda request: request == b"c")
    wire.inject(Duplicate())
    wire.inject(Noise(b"?"), when=lambda request: request >= b"c")
    async with await wire.connect() as stream:
        await stream.send_all(b"a\nb\nc\nc\nc\n")
        assert await read(stream) == b"A\nA\nB\n?C\nC\n"
    with pytest.raises(TypeError, match="when must be a function"):
        wire.inject(Drop(), when=b"c")


async def test_a_deaf_device_never_hears_the_request(log):
    wire = FakeDevice(log, LINES)
    wire.inject(Deaf())
    async with await wire.connect() as stream:
        await stream.send_all(b"a\nb\n")
    assert wire.received == log.names == [b"b"]


@pytest.mark.parametrize(
    ("gateway", "away", "expected"),
    [(False, 0, (b"C\n", 0)), (True, 0, (b"A\nC\n", 2)), (True, 3, (b"A\nC\n", 3))],
)
async def test_only_a_gateway_sends_a_late_reply_on_the_next_connection(gateway, away, expected):
    wire = FakeDevice(bytes.upper, LINES, gateway=gateway)
    wire.inject(Delay(2))
    wire.inject(Disconnect())  # Its connection has ended by then, and the next is not its own.
    async with await wire.connect() as stream:
        await stream.send_all(b"a\nb\n")
    await trio.sleep(away)
    async with await wire.connect() as stream:
        await stream.send_all(b"c\n")
        assert (await read(stream), trio.current_time()) == expected


async def test_a_gateway_forgets_its_late_replies_without_power():
    wire = FakeDevice(bytes.upper, LINES, gateway=True)
    wire.inject(Delay(2))
    async with await wire.connect() as stream:
        await stream.send_all(b"a\n")
    wire.power_off()
    wire.power_on()
    assert await read(await wire.connect()) is None


async def test_split_counts_through_all_the_frames_of_a_reply(log):
    wire = FakeDevice(lambda _: [b"ab", b"cd"], Silence(1))
    wire.inject(Split(3, 5))
    async with await wire.connect() as stream:
        await stream.send_all(b"?")
        for _ in range(3):
            log(await read(stream))
    assert log == [(b"ab", 0), (b"c", 2), (b"d", 7)]


async def test_an_async_respond_that_raises_breaks_the_connection():
    async def respond(request):
        raise KeyError(request)

    async with await FakeDevice(respond, LINES).connect() as stream:
        await stream.send_all(b"a\n")
        with pytest.raises(trio.BrokenResourceError, match="KeyError"):
            await stream.receive_some()
