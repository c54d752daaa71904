"""A program's own handler, which turns SIGTERM into Ctrl-C. `SIGNAL_RUNS=100` runs it at length."""

import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
RUNS = int(os.environ.get("SIGNAL_RUNS", "3"))
RECIPE = """
import signal

def stop_on_sigterm():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job may ignore it.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
"""
COMMON = """
import asyncio, contextlib, sys, trio
from trio_commands import CommandError, ProcessorThread
from trio_commands.devices import TCP, AwaitReply, Delimited, open_device

async def heater_off(heater):
    await heater.send(b"OFF")

def open_heater():
    return open_device(
        TCP("127.0.0.1", int(sys.argv[1])), Delimited(b"\\n"), watchdog=0.05, gap=0.01,
        resync=AwaitReply(lost_after=0.1), on_close=heater_off,
    )

async def heat(heater):
    with contextlib.suppress(CommandError):
        await heater.request(b"ON")

stop_on_sigterm()
"""
PROGRAMS = {
    "trio": """
async def main():
    async with open_heater() as heater:
        while True:
            await heat(heater)

trio.run(main)
""",
    "blocking": """
with ProcessorThread(watchdog=5) as thread:
    heater = thread.enter(open_heater())
    while True:
        thread.call(heat, heater)
""",
    "asyncio": """
async def main():
    while True:
        await thread.acall(heat, heater)

with ProcessorThread(watchdog=5) as thread:
    heater = thread.enter(open_heater())
    asyncio.run(main())
""",
}


def serve(connection, received, chance):
    """Loses some of its replies."""
    with connection, connection.makefile("rb") as lines:
        for line in lines:
            received.append(line)
            if line == b"ON\n" and chance.random() > 0.002:
                connection.sendall(b"OK\n")


@pytest.mark.parametrize("kind", PROGRAMS)
def test_sigterm_at_any_moment_leaves_the_heater_off(kind):
    chance = random.Random(kind)
    for _ in range(RUNS):
        with socket.create_server(("127.0.0.1", 0)) as server:
            server.settimeout(60)
            program = RECIPE + COMMON + PROGRAMS[kind]
            with subprocess.Popen(
                [sys.executable, "-c", program, str(server.getsockname()[1])],
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_IGN),  # As under nohup.
            ) as child:
                try:
                    received = []
                    losses = random.Random(
                        chance.random()
                    )  # Its own, or it would shift the delays.
                    peer = threading.Thread(
                        target=serve, args=(server.accept()[0], received, losses)
                    )
                    peer.start()
                    while not received and child.poll() is None:
                        time.sleep(0.001)
                    time.sleep(chance.uniform(0, 0.15))
                    child.terminate()
                    errors = child.communicate(timeout=60)[1]
                finally:
                    child.kill()
            peer.join()
        assert received[-1] == b"OFF\n", errors
        assert errors.splitlines()[-1] == "KeyboardInterrupt", errors
