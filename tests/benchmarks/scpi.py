"""The SCPI rows of `wire`, against pyvisa-py as it comes."""

import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import partial

import pyvisa

from tests.benchmarks import servers
from tests.benchmarks.harness import show_cpu
from tests.benchmarks.servers import BLOCK_SIZE, HOST, VALUES, serving
from tests.scpi import vxi11
from trio_commands.devices import TCP
from trio_commands.scpi import Visa, open_instrument


def compare(work, size, ours, peers, clock=time.process_time):
    async def on_trio(stopwatch, size):
        async with open_instrument(TCP(HOST, int(port)), watchdog=30) as scope:
            with stopwatch:
                for _ in range(size):
                    await ours(scope)

    def on_visa(theirs, stopwatch, size):
        options = {"read_termination": "\n", "write_termination": "\n", "timeout": 30_000}
        with closing(pyvisa.ResourceManager("@py")) as manager:
            scope = manager.open_resource(f"TCPIP::{HOST}::{port}::SOCKET", **options)
            scope.query("*IDN?")
            with stopwatch:
                for _ in range(size):
                    theirs(scope)

    with serving(servers.oscilloscope) as (port, _):
        show_cpu(work, size, on_trio, {k: partial(on_visa, v) for k, v in peers.items()}, clock)


def write_and_query():
    async def ours(scope):
        await scope.write("VOLT 1")
        assert await scope.query_values("VOLT?") == [1]

    def theirs(scope):
        scope.write("VOLT 1")
        assert scope.query_ascii_values("VOLT?") == [1]

    compare("scpi, a write and then a query", 20, ours, {"pyvisa-py": theirs}, time.perf_counter)


def query():
    async def ours(scope):
        assert await scope.query("VOLT?") == "+1.000000E+00"

    def theirs(scope):
        assert scope.query("VOLT?") == "+1.000000E+00"

    compare("scpi, a lone query", 1000, ours, {"pyvisa-py": theirs}, time.perf_counter)


def block():
    async def ours(scope):
        assert len(await scope.query_block("CURV?")) == BLOCK_SIZE

    def as_usual(scope):
        assert len(scope.query_binary_values("CURV?", datatype="s", container=bytes)) == BLOCK_SIZE

    def by_hand(scope):
        """Faster, since otherwise each newline among the samples ends a read."""
        scope.read_termination, scope.chunk_size = None, 2**20
        scope.write("CURV?")
        length = int(scope.read_bytes(int(scope.read_bytes(2)[1:])))
        assert len(scope.read_bytes(length + 1)[:-1]) == BLOCK_SIZE

    compare("scpi, a 10 MB block", 1, ours, {"pyvisa-py": as_usual, "its raw reads": by_hand})


def values():
    async def ours(scope):
        assert len(await scope.query_values("DATA?")) == VALUES

    def theirs(scope):
        assert len(scope.query_ascii_values("DATA?")) == VALUES

    compare("scpi, 100,000 values", 1, ours, {"pyvisa-py": theirs})


@contextmanager
def serving_vxi11(status, round_trip):
    command = [sys.executable, vxi11.__file__, status, str(round_trip)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield child.stdout.readline().decode().strip()


def visa():
    """Each call takes 1 ms. A query makes two, or three if it polls the status byte."""

    async def ours(stopwatch, size):
        async with open_instrument(Visa(resource, "@py"), watchdog=30) as smu:
            with stopwatch:
                for _ in range(size):
                    assert await smu.query("ECHO? 1") == "1"

    def theirs(stopwatch, size):
        with closing(pyvisa.ResourceManager("@py")) as manager:
            smu = manager.open_resource(resource, write_termination="\n", timeout=30_000)
            with stopwatch:
                for _ in range(size):
                    assert smu.query("ECHO? 1") == "1\n"

    for status, work in {"mav": "polled", "blank": "no status byte"}.items():
        with serving_vxi11(status, 0.001) as resource:
            show_cpu(f"visa at 1 ms, {work}", 200, ours, {"pyvisa-py": theirs}, time.perf_counter)


ROWS = {"write": write_and_query, "query": query, "block": block, "values": values, "visa": visa}
