"""Real programs in child processes, and a heater on 127.0.0.1 that notes all that it is told."""

import os
import random
import signal
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from textwrap import dedent

import pytest

from tests.helpers import ROOT

PATIENT = 60
RUNS = range(int(os.environ.get("SIGNAL_RUNS", "1")))
long = pytest.mark.long
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

PRELUDE = """
import asyncio, contextlib, os, signal, sys, threading, time, trio
from trio_commands import CommandError, Halted, ProcessorThread, open_all
from trio_commands.devices import TCP, Delimited, open_device

def says(*lines):
    async def say(device):
        for line in lines:
            await device.request(line)
    return say

def heater(on_close=says(b"OFF"), **options):
    options = {"watchdog": 60, "gap": 0.001, "on_close": on_close, **options}
    return open_device(TCP("127.0.0.1", PORT), Delimited(b"\\n"), **options)
"""

# Each calls `work(device)` for ever, on the device that `opening()` gives.
KINDS = {
    "trio": """
        async def main():
            async with opening() as device:
                while True:
                    await work(device)
        trio.run(main)
    """,
    "open_all": """
        async def main():
            async with open_all(opening(), heater(None)) as (device, _):
                while True:
                    await work(device)
        trio.run(main)
    """,
    "blocking": """
        with ProcessorThread() as thread:
            device = thread.enter(opening())
            while True:
                thread.call(work, device)
    """,
    "no with": """
        thread = ProcessorThread()
        device = thread.enter(opening())
        while True:
            thread.call(work, device)
    """,
    "thread.open": """
        thread = ProcessorThread()
        with thread.open(opening()) as device:
            while True:
                thread.call(work, device)
    """,
    "asyncio": """
        async def main():
            with ProcessorThread() as thread:
                async with thread.open(opening()) as device:
                    while True:
                        await thread.acall(work, device)
        asyncio.run(main())
    """,
}


def kinds(*quick):
    """A test of every kind of program. Only those that are named are in the default suite."""
    cases = [pytest.param(kind, marks=() if kind in quick else long) for kind in KINDS]
    return pytest.mark.parametrize("kind", cases)


def until(condition):
    deadline = time.monotonic() + PATIENT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class _Heater(socketserver.StreamRequestHandler):
    """Answers at once, but `HOLD` only after `release()`, and `!` never."""

    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            for line in self.rfile:
                self.server.heard.append(line.decode().strip())
                if line.startswith(b"HOLD"):
                    self.server.released.wait()
                if not line.startswith(b"!"):
                    self.wfile.write(b"OK\n")


class Bench(socketserver.ThreadingTCPServer):
    def __init__(self, seed):
        super().__init__(("127.0.0.1", 0), _Heater)
        self.chance = random.Random(seed)
        self.heard, self.released, self.children = [], threading.Event(), []
        self.release = self.released.set
        self.prelude = f"PORT = {self.server_address[1]}{PRELUDE}"

    def start(self, *parts, through=(), file=None, **options):
        """Give a `file` to a program that must be able to import itself."""
        program = self.prelude + "\n".join(map(dedent, parts))
        if file is not None:
            file.write_text(program)
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {
            **pipes,
            "preexec_fn": default_signals if os.name == "posix" else None,
            **options,
        }
        command = [*through, sys.executable, *(["-c", program] if file is None else [file])]
        environment = {**os.environ, "PYTHONPATH": str(ROOT)}
        self.child = subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **options)
        self.children.append(self.child)
        return self.child

    def dawdle(self, at_most):
        """The delays depend on the name of the test alone, so that a failure can be replayed."""
        time.sleep(self.chance.uniform(0, at_most))

    def hears(self, *lines):
        until(lambda: set(lines) <= set(self.heard) or self.child.poll() is not None)
        assert set(lines) <= set(self.heard), self.child.communicate()

    def status(self):
        self.output, self.errors = self.child.communicate(timeout=PATIENT)
        print(self.errors)  # For the report of a failure.
        return self.child.returncode


def default_signals():
    """The tests may themselves run under nohup, or as a background job."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # SIGQUIT would leave a core file.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def open_bench(seed=0):
    with Bench(seed) as bench:
        threading.Thread(target=bench.serve_forever, args=[0.005]).start()
        try:
            yield bench
        finally:
            bench.release()
            for child in bench.children:
                with child:
                    child.kill()
            bench.shutdown()
