"""Real simulators for the examples and tests, as child processes on 127.0.0.1 or a pty."""

import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import trio

HOST = "127.0.0.1"


@asynccontextmanager
async def child(*arguments):
    # In a session of its own, so that Ctrl-C leaves the device there for our cleanup.
    process = await trio.lowlevel.open_process(
        [sys.executable, *arguments], stdout=subprocess.PIPE, start_new_session=True
    )
    try:
        yield process
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


@asynccontextmanager
async def modbus_server(where="0"):
    """pymodbus's server, on a TCP port (0 for any) or a serial port. Yields which it is on."""
    async with child(Path(__file__).with_name("modbus_server.py"), where) as process:
        with trio.fail_after(60):
            ready = await process.stdout.receive_some()
        yield int(ready) if where.isdigit() else where


@asynccontextmanager
async def julabo_bath(speed=1):
    """The Julabo bath of lewis. Yields a function that connects to it, once it is up."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]

    async def connect():
        with trio.fail_after(60):
            while True:
                try:
                    return await trio.open_tcp_stream(HOST, port)
                except OSError:
                    await trio.sleep(0.05)

    protocol = f"julabo-version-1: {{bind_address: {HOST}, port: {port}}}"
    options = ["-p", protocol, "--speed", str(speed), "--cycle-delay", "0.01", "-o", "none"]
    async with child("-m", "lewis", "julabo", *options):
        yield connect
