"""The Modbus rows of `wire`. Each client gives a function that reads some registers."""

import asyncio
import itertools
import struct
import sys
import tempfile
import time
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from pymodbus import ModbusException
from pymodbus.client import AsyncModbusSerialClient, AsyncModbusTcpClient

from tests.benchmarks import servers
from tests.benchmarks.harness import best_of, on_asyncio, show, show_cpu
from tests.benchmarks.servers import HOST, LIVE_UNITS, serving
from trio_commands import CommandError
from trio_commands.devices import TCP, Serial, Sized, Tagged, open_device
from trio_commands.modbus import open_modbus

HAS_TMODBUS = sys.version_info >= (3, 12)


@asynccontextmanager
async def ours(connect, **options):
    async with open_modbus(connect, **options) as bus:
        units = [bus.unit(address) for address in range(7)]
        yield lambda address, count, unit=1: units[unit].read_holding_registers(address, count)


def our_tcp(port, **options):
    return ours(TCP(HOST, int(port)), watchdog=5, **options)


def our_rtu(path, baudrate, timeout=5):
    return ours(Serial(path, baudrate=baudrate), watchdog=timeout)


@asynccontextmanager
async def our_device(port):
    """The least that a driver of one's own does."""

    async def read(address, count):
        request = struct.pack(">HHHBBHH", next(ids) & 0xFFFF, 0, 6, 1, 3, address, count)
        reply = await device.request(request, accept=lambda frame: frame[:2] == request[:2])
        return [int.from_bytes(reply[9:11])]

    ids = itertools.count()
    framing = Sized(lambda buffer: 6 + int.from_bytes(buffer[4:6]) if len(buffer) >= 6 else None)
    async with open_device(TCP(HOST, int(port)), framing, watchdog=5, resync=Tagged()) as device:
        yield read


@asynccontextmanager
async def pymodbus(client):
    async def read(address, count, unit=1):
        return (await client.read_holding_registers(address, count=count, device_id=unit)).registers

    async with client:
        yield read


def pymodbus_tcp(port):
    return pymodbus(AsyncModbusTcpClient(HOST, port=int(port), timeout=5))


def pymodbus_rtu(path, baudrate, timeout=5):
    return pymodbus(AsyncModbusSerialClient(path, baudrate=baudrate, timeout=timeout, retries=0))


@asynccontextmanager
async def tmodbus(transport):
    from tmodbus.pdu import ReadHoldingRegistersPDU as Read

    await transport.open()
    try:
        yield lambda address, count, unit=1: transport.send_and_receive(unit, Read(address, count))
    finally:
        await transport.close()


def tmodbus_tcp(port):
    from tmodbus.transport import AsyncTcpTransport

    return tmodbus(AsyncTcpTransport(HOST, int(port), timeout=5))


def tmodbus_rtu(path, baudrate):
    from tmodbus.transport import AsyncRtuTransport

    return tmodbus(AsyncRtuTransport(path, baudrate=baudrate, timeout=5))


async def poll(read, address, count, times):
    for _ in range(times):
        assert (await read(address, count))[0] == address


def on_trio(client, tasks=1, count=1):
    async def contender(stopwatch, size):
        async with client() as read:
            with stopwatch:
                async with trio.open_nursery() as nursery:
                    for address in range(tasks):
                        nursery.start_soon(poll, read, address, count, size // tasks)

    return contender


def tcp_peers(port, tasks=1, count=1):
    async def contender(client, stopwatch, size):
        async with client(port) as read:
            with stopwatch:
                await asyncio.gather(*(poll(read, n, count, size // tasks) for n in range(tasks)))

    clients = {"pymodbus": pymodbus_tcp} | ({"tmodbus": tmodbus_tcp} if HAS_TMODBUS else {})
    return {name: on_asyncio(partial(contender, client)) for name, client in clients.items()}


def throughput():
    with serving(servers.modbus_tcp, 0.005) as (port, _):
        peers = tcp_peers(port, 16)
        runs = [(on_trio(partial(our_tcp, port, concurrency=16), 16), 1600)]
        # pymodbus has one request in flight, so it takes as long over fewer.
        runs += [(peer, 112 if name == "pymodbus" else 1600) for name, peer in peers.items()]
        mine, *theirs = (1e6 / each for each in best_of(runs, clock=time.perf_counter))
    for name, rate in zip(peers, theirs, strict=True):
        show("modbus, 16 tasks, 5 ms round trip", name, mine / rate, mine, rate, "reads a second")


def loopback(work, tasks=1, count=1):
    with serving(servers.modbus_tcp, 0) as (port, _):
        mine = on_trio(partial(our_tcp, port, concurrency=tasks), tasks, count)
        show_cpu(work, 3200, mine, tcp_peers(port, tasks, count))


def device():
    with serving(servers.modbus_tcp, 0) as (port, _):
        show_cpu("open_device, one task", 3200, on_trio(partial(our_device, port)), tcp_peers(port))


def recording():
    with serving(servers.modbus_tcp, 0) as (port, _), tempfile.TemporaryDirectory() as folder:
        mine = on_trio(partial(our_tcp, port, record=f"{folder}/modbus.jsonl"))
        show_cpu("record=, one task", 3200, mine, {"no recording": on_trio(partial(our_tcp, port))})


async def good_polls(client, units, *periods):
    """How many a second in each period, as one task polls the units in turn."""
    rates = []
    async with client as read:
        for seconds in periods:
            good, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                for unit in units:
                    with suppress(CommandError, ModbusException):
                        assert await read(unit, 1, unit) == [unit]
                        good += 1
            rates.append(good / elapsed)
    return rates


def bus():
    async def theirs():
        return await good_polls(pymodbus_rtu(path, 115_200, 0.1), range(1, 7), 5)

    # Rests take about 45 s to grow to their longest. The steady state is two rounds of those.
    with serving(servers.modbus_rtu, 0.01) as (path, _):
        early, steady = trio.run(good_polls, our_rtu(path, 115_200, 0.1), range(1, 7), 45, 27)
        [rate] = asyncio.run(theirs())
    for when, mine in (("steady state", steady), ("first 45 s", early)):
        show(f"3 of 6 dead, {when}", "pymodbus", mine / rate, mine, rate, "good polls a second")


def scan():
    async def theirs():
        return await good_polls(tmodbus_rtu(path, 9600), LIVE_UNITS, 5)

    work = "modbus, a scan at 9600 baud"
    if not HAS_TMODBUS:
        return print(f"{work:38} {'tmodbus':13} skipped: it needs Python 3.12")
    with serving(servers.modbus_rtu, 0.004, 10 / 9600) as (path, _):
        [mine] = trio.run(good_polls, our_rtu(path, 9600), LIVE_UNITS, 5)
        [rate] = asyncio.run(theirs())
    show(work, "tmodbus", mine / rate, mine, rate, "good polls a second")


ROWS = {
    "throughput": throughput,
    "bus": bus,
    "scan": scan,
    "tcp": partial(loopback, "modbus, one task"),
    "registers": partial(loopback, "modbus, 125 registers", count=125),
    "loopback": partial(loopback, "modbus, 16 tasks", tasks=16),
    "device": device,
    "record": recording,
}
