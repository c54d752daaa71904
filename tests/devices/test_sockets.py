"""What differs on a plain socket, which is read and written without waiting."""

import pytest
import trio

from tests.devices.wires import write_now
from trio_commands import CommandTimeoutError, RecoveryError
from trio_commands.devices import Delimited, FramingError, Sized, open_device

pytestmark = pytest.mark.real_time
BIG = b"x" * 8_000_000  # More than the kernel takes in one call.


@pytest.fixture
async def pair():
    ours, theirs = map(trio.SocketStream, trio.socket.socketpair())

    async def connect():
        return ours

    async with ours, theirs:
        yield connect, theirs


async def test_a_write_in_parts_is_whole_though_its_caller_is_cancelled(pair, nursery, caplog):
    async def drain():
        async for data in peer:
            scope.cancel()
            received.extend(data)
        done.set()

    (connect, peer), received, done = pair, bytearray(), trio.Event()
    nursery.start_soon(drain)
    async with open_device(connect, Delimited(b"\n"), watchdog=60) as device:
        with trio.CancelScope() as scope:
            await device.send(BIG)
        await device.send_now(b"next")
    await done.wait()
    assert scope.cancelled_caught and received == BIG + b"\nnext\n"


async def test_a_framing_that_gives_no_bytes_breaks_the_connection_with_its_cause(pair, caplog):
    class Text(Delimited):
        def encode(self, payload):
            return "text"

    async with open_device(pair[0], Text(b"\n"), watchdog=60) as device:
        with pytest.raises(trio.BrokenResourceError, match="TypeError"):
            await device.request(b"a")


async def test_a_write_that_the_peer_does_not_take_is_cut(pair, caplog):
    async with open_device(pair[0], Delimited(b"\n"), watchdog=0.05) as device:
        with pytest.raises(CommandTimeoutError):
            await device.request(BIG)
        with pytest.raises(RecoveryError, match="cut short"):
            await device.request(b"next")


@pytest.mark.parametrize(
    ("framing", "error"),
    [(Delimited(b"\n"), CommandTimeoutError), (Sized(lambda _: -1), FramingError)],
)
async def test_bytes_that_have_arrived_but_are_not_read_yet_are_no_reply(
    pair, framing, error, caplog
):
    connect, peer = pair
    async with open_device(connect, framing, watchdog=0.05) as device:
        write_now(peer, b"stale\n")
        with pytest.raises(error):
            await device.request(b"a")


async def test_a_write_to_a_peer_that_has_gone_is_a_broken_resource(pair, caplog):
    connect, peer = pair
    async with open_device(connect, Delimited(b"\n"), watchdog=60) as device:
        peer.socket.close()
        with pytest.raises(trio.BrokenResourceError, match="connection was"):
            await device.send(b"a")
