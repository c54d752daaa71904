"""Each kind of connection, for real."""

import socket
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
import trio

from tests.devices.wires import (
    LINES,
    PATIENT,
    assert_in_step,
    only_on,
    tls_contexts,
    until,
)
from trio_commands.devices import (
    TCP,
    UDP,
    Datagrams,
    DeviceState,
    Reconnect,
    Serial,
    open_device,
)

pytestmark = pytest.mark.real_time


async def answer_lines(stream, received=None):
    decoder = LINES.decoder()
    try:
        async for data in stream:
            for request in list(decoder.feed(data)):
                if received is not None:
                    received.append(request)
                if not request.startswith(b"!"):
                    await stream.send_all(b"re:" + request + b"\n")
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        pass


async def serve(nursery, handler=answer_lines):
    [listener] = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, handler, [listener])
    return listener.socket.getsockname()


async def test_tcp_names_the_device(nursery):
    host, port = await serve(nursery)
    async with open_device(TCP(host, port), LINES, watchdog=PATIENT) as device:
        await assert_in_step(device)
    assert device.processor.name == f"127.0.0.1:{port}"


async def test_a_refused_connection_is_raised_by_open_device():
    with trio.socket.socket() as not_listening:
        await not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(OSError, match=r"connect to 127\.0\.0\.1"):
            async with open_device(TCP(*not_listening.getsockname()), LINES, watchdog=1):
                pass


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: TCP(b"127.0.0.1", 1), TypeError),
        (lambda: TCP("127.0.0.1", "502"), TypeError),
        (lambda: UDP("127.0.0.1", 65536), ValueError),
        (lambda: Serial("port", baudrate=0), ValueError),
        (lambda: Serial("port", baudrate=9600, party="E"), TypeError),
        (lambda: Serial("port", baudrate=9600, parity="?"), ValueError),
        (lambda: open_device(TCP("127.0.0.1", 1), Datagrams(), watchdog=1), ValueError),
    ],
)
def test_a_bad_address_is_refused_at_once(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize("connect", [lambda: None, trio.lowlevel.checkpoint])
async def test_connect_must_give_a_connection(connect):
    with pytest.raises(TypeError, match="connect must be"):
        async with open_device(connect, LINES, watchdog=1):
            pass


@only_on("tcp", "tls")
async def test_a_tcp_socket_gets_keep_alive(peer):
    async with peer.open():
        stream = getattr(peer.streams[0], "transport_stream", peer.streams[0])
        assert stream.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's names for the options")
@pytest.mark.parametrize(
    "names",
    [
        lambda idle: {"TCP_KEEPIDLE": idle},
        lambda idle: {"TCP_KEEPALIVE": idle},
        lambda idle: {"TCP_KEEPIDLE": 9999, "TCP_KEEPALIVE": idle},
    ],
    ids=["linux", "macos", "one is refused"],
)
@only_on("tcp")
async def test_a_vanished_peer_is_noticed_in_a_minute(peer, monkeypatch, names, caplog):
    options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
    monkeypatch.delattr(socket, "TCP_KEEPIDLE")
    for name, number in names(options[0]).items():
        monkeypatch.setattr(socket, name, number, raising=False)
    async with peer.open():
        assert [peer.streams[0].getsockopt(socket.IPPROTO_TCP, o) for o in options] == [30, 10, 3]


async def test_the_tls_handshake_is_part_of_connecting(nursery):
    async def connect():
        streams.append(trio.SSLStream(await address(), client, server_hostname="127.0.0.1"))
        return streams[-1]

    def answer_securely(stream):
        return answer_lines(trio.SSLStream(stream, server, server_side=True))

    (client, server), streams = tls_contexts(), []
    address = TCP(*await serve(nursery, answer_securely))
    async with open_device(connect, LINES, watchdog=PATIENT) as device:
        assert streams[0].version().startswith("TLS")
        await assert_in_step(device)


@pytest.mark.parametrize("is_secure", [False, True])
async def test_an_anyio_stream(nursery, is_secure):
    async def connect():
        tls = {"ssl_context": client} if is_secure else {}
        streams.append(await anyio.connect_tcp(*address, **tls))
        return streams[-1]

    async def answer(stream):
        theirs.append(stream)
        secure = trio.SSLStream(stream, server, server_side=True)
        await answer_lines(secure if is_secure else stream, received)

    (client, server), streams, theirs, received = tls_contexts(), [], [], []
    address = await serve(nursery, answer)
    async with open_device(connect, LINES, watchdog=PATIENT) as device:
        await assert_in_step(device)
        raw = streams[0].extra(anyio.abc.SocketAttribute.raw_socket)
        assert raw.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        await theirs[0].aclose()
        await until(lambda: len(streams) == 2)
        await assert_in_step(device)
        await device.send(b"!OFF")
    await until(lambda: b"!OFF" in received)


class Mailbox(trio.abc.Channel):
    """Like a wrapper around a WebSocket. It answers each message, in `pieces`."""

    def __init__(self, pieces):
        self.put, self._get = trio.open_memory_channel(100)
        self._pieces = pieces

    async def send(self, value):
        for piece in self._pieces(b"re:" + value):
            await self.put.send(piece)

    async def receive(self):
        return await self._get.receive()

    async def aclose(self):
        await self._get.aclose()


@pytest.mark.parametrize(
    ("framing", "pieces"),
    [(Datagrams(), lambda reply: [reply]), (LINES, lambda reply: [reply[:2], b"", reply[2:]])],
)
async def test_a_channel(framing, pieces):
    async def connect():
        channels.append(Mailbox(pieces))
        return channels[-1]

    channels = []
    async with open_device(connect, framing, watchdog=PATIENT) as device:
        await assert_in_step(device)
        channels[0].put.close()
        await device.wait_for(DeviceState.CONNECTING)
        await assert_in_step(device)


@asynccontextmanager
async def udp_server():
    with trio.socket.socket(type=socket.SOCK_DGRAM) as server:
        await server.bind(("127.0.0.1", 0))
        yield server, UDP(*server.getsockname())


async def test_udp_keeps_datagrams_apart_even_empty_ones(nursery):
    async def answer():
        for _ in range(2):
            request, sender = await server.recvfrom(100)
            for reply in (request, b"", b"end"):
                await server.sendto(reply, sender)

    async with udp_server() as (server, address):
        nursery.start_soon(answer)
        async with open_device(address, Datagrams(), watchdog=PATIENT) as device:
            for payload in (b"a\nb", b""):
                assert await device.request_until(payload, b"end".__eq__) == [payload, b"", b"end"]
        assert device.processor.name == f"127.0.0.1:{address.port}"


async def test_under_reconnect_a_late_datagram_never_arrives(nursery, caplog):
    async def answer():
        _, first = await server.recvfrom(100)
        scope.cancel()
        _, second = await server.recvfrom(100)
        await server.sendto(b"late", first)
        await server.sendto(b"re:b", second)

    async with udp_server() as (server, address):
        nursery.start_soon(answer)
        async with open_device(address, Datagrams(), watchdog=PATIENT, resync=Reconnect()) as d:
            with trio.CancelScope() as scope:
                await d.request(b"a")
            assert await d.request(b"b") == b"re:b"


async def test_a_datagram_that_is_too_long_is_not_a_cut_write(caplog):
    async with udp_server() as (server, address):
        async with open_device(address, Datagrams(), watchdog=PATIENT) as device:
            with pytest.raises(trio.BrokenResourceError, match=r"too long|WinError 10040"):
                await device.request(b"x" * 70_000)
            await device.send(b"next")
        assert await server.recv(100) == b"next"
    assert "the connection was lost" in caplog.text


async def test_ctrl_c_while_connecting_comes_out_bare(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("trio._highlevel_open_tcp_stream.socket", interrupt)
    with pytest.raises(KeyboardInterrupt):
        async with open_device(TCP("127.0.0.1", 9), LINES, watchdog=1):
            pass
