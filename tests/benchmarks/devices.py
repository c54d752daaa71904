"""Modbus TCP reads from pymodbus's server. It is a child, so only the client's CPU counts."""

import struct
import sys
from functools import partial

import trio
from pymodbus.client import AsyncModbusTcpClient

from tests.benchmarks.harness import compare, on_asyncio
from tests.helpers import ROOT
from trio_commands import ProcessorThread
from trio_commands.devices import Tagged, open_device

sys.path.append(str(ROOT / "examples"))
from modbus import MBAP, Modbus
from simulators import HOST, modbus_server


async def ours(port, stopwatch, size):
    connect = partial(trio.open_tcp_stream, HOST, port)
    async with open_device(connect, MBAP, watchdog=5, resync=Tagged()) as device:
        plc = Modbus(device)
        with stopwatch:
            for _ in range(size):
                assert await plc.read(7) == 7


async def pymodbus(port, stopwatch, size):
    async with AsyncModbusTcpClient(HOST, port=port, timeout=5) as client:
        with stopwatch:
            for _ in range(size):
                assert (await client.read_holding_registers(7)).registers == [7]


async def bare(port, stopwatch, size):
    async with await trio.open_tcp_stream(HOST, port) as stream:
        with stopwatch:
            for n in range(size):
                await stream.send_all(struct.pack(">HHHBBHH", n, 0, 6, 1, 3, 7, 1))
                assert (await stream.receive_some())[-1] == 7


def main():
    # Until glibc has freed one large block, it maps asyncio's 256 KiB buffer anew for each read.
    # That would slow pymodbus by half, in some runs and not in others.
    bytearray(2**22)
    with ProcessorThread(watchdog=5) as thread:
        port = thread.enter(modbus_server())
        peers = {
            "pymodbus's async client": on_asyncio(partial(pymodbus, port)),
            "bare Trio socket, no timeout": partial(bare, port),
        }
        compare("Modbus TCP reads", 3000, partial(ours, port), peers)
