"""What the examples and their tests talk to.

Here are real simulators, as child processes on 127.0.0.1 or a pty. The modules beside this one
have fakes in memory, for the protocols that have no such simulator.
"""

import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import trio

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])


@asynccontextmanager
async def child(*arguments: str | Path) -> AsyncIterator[trio.abc.ReceiveStream]:
    """Run Python for the length of the block. Yields its output."""
    # In a session of its own, so that Ctrl-C leaves the device there for our cleanup.
    process = await trio.lowlevel.open_process(
        [sys.executable, Path(__file__).with_name("tethered.py"), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    assert process.stdin is not None
    assert process.stdout is not None
    try:
        yield process.stdout
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdin.aclose()
            await process.stdout.aclose()


@asynccontextmanager
async def modbus_server(where: str = "0") -> AsyncIterator[Any]:
    """pymodbus's server, on a TCP port (0 for any) or a serial port. Yields which it is on."""
    async with child(Path(__file__).with_name("modbus_server.py"), where) as output:
        with trio.fail_after(60):
            if not (ready := await output.receive_some()):
                raise RuntimeError("the Modbus simulator did not start: its error is above")
        yield int(ready) if where.isdigit() else where


async def connect_once_up(port: int) -> trio.SocketStream:
    with trio.fail_after(60):
        while True:
            try:
                return await trio.open_tcp_stream(HOST, port)
            except OSError:
                await trio.sleep(0.05)


@asynccontextmanager
async def doip_server() -> AsyncIterator[Callable[[], Awaitable[trio.SocketStream]]]:
    """The gateway of doip-server. Yields a function that connects to it, once it is up."""
    async with child(Path(__file__).with_name("doip_gateway.py"), str(port := free_port())):
        yield partial(connect_once_up, port)


@asynccontextmanager
async def julabo_bath(
    speed: float = 1, port: int | None = None
) -> AsyncIterator[Callable[[], Awaitable[trio.SocketStream]]]:
    """The Julabo bath of lewis. Yields a function that connects to it, once it is up."""
    port = port or free_port()
    protocol = f"julabo-version-1: {{bind_address: {HOST}, port: {port}}}"
    options = ["-p", protocol, "--speed", str(speed), "--cycle-delay", "0.01", "-o", "none"]
    async with child("-m", "lewis", "julabo", *options):
        yield partial(connect_once_up, port)
