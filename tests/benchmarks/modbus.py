"""The Modbus rows of `wire`. Each client is a context manager that gives the same four calls."""

import asyncio
import itertools
import struct
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import trio
from pymodbus import FramerType, ModbusException
from pymodbus.client import AsyncModbusSerialClient, AsyncModbusTcpClient

from tests.benchmarks import servers
from tests.benchmarks.harness import best_of, on_asyncio, show, show_cpu
from tests.benchmarks.servers import HOST, LIVE_UNITS, serving
from trio_commands import CommandError
from trio_commands.devices import TCP, Serial, Sized, Tagged, open_device
from trio_commands.modbus import open_modbus

HAS_TMODBUS = sys.version_info >= (3, 12)
CALLS = 800  # In one round of a row that measures CPU time.
COILS, REGISTERS = [n % 3 == 0 for n in range(1968)], list(range(1000, 1123))


class Calls(NamedTuple):
    read: Callable  # Holding registers. It alone also takes a unit.
    read_coils: Callable = None
    write_coils: Callable = None
    write_registers: Callable = None


# The clients


@asynccontextmanager
async def ours(connect, **options):
    async with open_modbus(connect, **options) as bus:
        units = [bus.unit(address) for address in range(7)]
        yield Calls(
            lambda address, count, unit=1: units[unit].read_holding_registers(address, count),
            units[1].read_coils,
            units[1].write_coils,
            units[1].write_registers,
        )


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
        yield Calls(read)


@asynccontextmanager
async def pymodbus(client):
    async def read(address, count, unit=1):
        return (await client.read_holding_registers(address, count=count, device_id=unit)).registers

    async def read_coils(address, count):
        return (await client.read_coils(address, count=count)).bits

    async with client:
        yield Calls(read, read_coils, client.write_coils, client.write_registers)


def pymodbus_tcp(port, mode="tcp"):
    framer = FramerType.SOCKET if mode == "tcp" else FramerType(mode)
    return pymodbus(AsyncModbusTcpClient(HOST, port=int(port), framer=framer, timeout=5))


def pymodbus_rtu(path, baudrate, timeout=5):
    return pymodbus(AsyncModbusSerialClient(path, baudrate=baudrate, timeout=timeout, retries=0))


@asynccontextmanager
async def tmodbus_bare(transport):
    """With no lock, no retries and no reconnecting. Its manual does not use it this way."""
    from tmodbus import pdu

    send, read = transport.send_and_receive, pdu.ReadHoldingRegistersPDU
    await transport.open()
    try:
        yield Calls(
            lambda address, count, unit=1: send(unit, read(address, count)),
            lambda *args: send(1, pdu.ReadCoilsPDU(*args)),
            lambda *args: send(1, pdu.WriteMultipleCoilsPDU(*args)),
            lambda *args: send(1, pdu.WriteMultipleRegistersPDU(*args)),
        )
    finally:
        await transport.close()


def tmodbus_bare_tcp(port, mode="tcp"):
    from tmodbus.transport import AsyncRtuOverTcpTransport, AsyncTcpTransport

    kind = {"tcp": AsyncTcpTransport, "rtu": AsyncRtuOverTcpTransport}[mode]
    return tmodbus_bare(kind(HOST, int(port), timeout=5))


def tmodbus_bare_rtu(path, baudrate, timeout=5):
    from tmodbus.transport import AsyncRtuTransport

    return tmodbus_bare(AsyncRtuTransport(path, baudrate=baudrate, timeout=timeout))


@asynccontextmanager
async def tmodbus_tcp(port, mode="tcp"):
    """Its usual client, which holds a lock for each request."""
    from tmodbus import create_async_rtu_over_tcp_client, create_async_tcp_client

    create = {"tcp": create_async_tcp_client, "rtu": create_async_rtu_over_tcp_client}[mode]
    async with create(HOST, int(port), unit_id=1, timeout=5) as client:
        writes = client.write_multiple_coils, client.write_multiple_registers
        yield Calls(client.read_holding_registers, client.read_coils, *writes)


def tcp_peers(port, mode="tcp"):
    clients = {"pymodbus": pymodbus_tcp}
    if HAS_TMODBUS and mode != "ascii":  # It has ASCII only on a serial port.
        clients |= {"tmodbus": tmodbus_tcp, "tmodbus, bare": tmodbus_bare_tcp}
    return {name: partial(client, port, mode) for name, client in clients.items()}


def rtu_peers(*settings):
    clients = {"pymodbus": pymodbus_rtu}
    if HAS_TMODBUS:
        clients["tmodbus, bare"] = tmodbus_bare_rtu
    return {name: partial(client, *settings) for name, client in clients.items()}


# The work of one task


async def read_registers(calls, address, times, count=1):
    for _ in range(times):
        assert (await calls.read(address, count))[0] == address


async def read_coils(calls, address, times):
    for _ in range(times):
        assert (await calls.read_coils(address, 2000))[1999]


async def write_coils(calls, address, times):
    for _ in range(times):
        await calls.write_coils(address, COILS)


async def write_registers(calls, address, times):
    for _ in range(times):
        await calls.write_registers(address, REGISTERS)


def on_trio(client, work=read_registers, tasks=1):
    async def contender(stopwatch, size):
        async with client() as calls:
            with stopwatch:
                async with trio.open_nursery() as nursery:
                    for address in range(tasks):
                        nursery.start_soon(work, calls, address, size // tasks)

    return contender


def on_peers(clients, work=read_registers, tasks=1):
    async def contender(client, stopwatch, size):
        async with client() as calls:
            with stopwatch:
                await asyncio.gather(*(work(calls, n, size // tasks) for n in range(tasks)))

    return {name: on_asyncio(partial(contender, client)) for name, client in clients.items()}


# The rows


def throughput():
    with serving(servers.modbus_tcp, 0.005) as (port, _):
        peers = on_peers(tcp_peers(port), tasks=16)
        runs = [(on_trio(partial(our_tcp, port, concurrency=16), tasks=16), 960)]
        # The others have one request in flight, so they take as long over fewer.
        runs += [(peer, 960 if name == "tmodbus, bare" else 64) for name, peer in peers.items()]
        mine, *theirs = (1e6 / each for each in best_of(runs, clock=time.perf_counter))
    for name, rate in zip(peers, theirs, strict=True):
        show("modbus, 16 tasks, 5 ms round trip", name, mine / rate, mine, rate, "reads a second")


def loopback(title, work=read_registers, tasks=1):
    with serving(servers.modbus_tcp, 0) as (port, _):
        mine = on_trio(partial(our_tcp, port, concurrency=tasks), work, tasks)
        show_cpu(f"modbus, {title}", CALLS, mine, on_peers(tcp_peers(port), work, tasks))


def over_tcp(mode, server):
    """On a serial port, the pause between frames would hide what the envelope costs."""
    with serving(server) as (port, _):
        mine, peers = on_trio(partial(our_tcp, port, mode=mode)), on_peers(tcp_peers(port, mode))
        show_cpu(f"modbus, {mode.upper()} over TCP", CALLS, mine, peers)


def one_shot():
    async def contender(client, stopwatch, size):
        with stopwatch:
            for _ in range(size):
                async with client() as calls:
                    await read_registers(calls, 7, 1)

    with serving(servers.modbus_tcp, 0) as (port, _):
        mine = partial(contender, partial(our_tcp, port))
        peers = {name: on_asyncio(partial(contender, c)) for name, c in tcp_peers(port).items()}
        show_cpu("modbus, open, read once and close", 20, mine, peers, time.perf_counter)


def device():
    with serving(servers.modbus_tcp, 0) as (port, _):
        mine = on_trio(partial(our_device, port))
        show_cpu("open_device, one task", CALLS, mine, on_peers(tcp_peers(port)))


def recording():
    with serving(servers.modbus_tcp, 0) as (port, _), tempfile.TemporaryDirectory() as folder:
        mine = on_trio(partial(our_tcp, port, record=f"{folder}/modbus.jsonl"))
        plain = on_trio(partial(our_tcp, port))
        show_cpu("record=, one task", CALLS, mine, {"no recording": plain})


async def good_polls(client, units, *periods):
    """How many a second in each period, as one task polls the units in turn."""
    rates = []
    async with client() as calls:
        for seconds in periods:
            good, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds:
                for unit in units:
                    with suppress(CommandError, ModbusException, TimeoutError):
                        assert await calls.read(unit, 1, unit) == [unit]
                        good += 1
            rates.append(good / elapsed)
    return rates


def show_polls(rates, peers, units):
    for name, peer in peers.items():
        [rate] = asyncio.run(good_polls(peer, units, 5))
        for work, mine in rates.items():
            show(work, name, mine / rate, mine, rate, "good polls a second")


def bus():
    # Rests take about 45 s to grow to their longest. The steady state is two rounds of those.
    with serving(servers.modbus_rtu, 0.01) as (path, _):
        settings, units = (path, 115_200, 0.1), range(1, 7)
        early, _, steady = trio.run(good_polls, partial(our_rtu, *settings), units, 15, 30, 27)
        rates = {"3 of 6 dead, steady state": steady, "3 of 6 dead, first 15 s": early}
        show_polls(rates, rtu_peers(*settings), units)


def scan():
    with serving(servers.modbus_rtu, 0.004, 10 / 9600) as (path, _):
        [mine] = trio.run(good_polls, partial(our_rtu, path, 9600), LIVE_UNITS, 5)
        peers = rtu_peers(path, 9600)
        del peers["pymodbus"]  # It keeps no pause between frames, which the standard asks for.
        show_polls({"modbus, a scan at 9600 baud": mine}, peers, LIVE_UNITS)


ROWS = {
    "throughput": throughput,
    "bus": bus,
    "scan": scan,
    "tcp": partial(loopback, "one task"),
    "registers": partial(loopback, "125 registers", partial(read_registers, count=125)),
    "loopback": partial(loopback, "16 tasks", tasks=16),
    "read_coils": partial(loopback, "read 2,000 coils", read_coils),
    "write_coils": partial(loopback, "write 1,968 coils", write_coils),
    "write_registers": partial(loopback, "write 123 registers", write_registers),
    "rtu": partial(over_tcp, "rtu", servers.rtu_over_tcp),
    "ascii": partial(over_tcp, "ascii", servers.ascii_over_tcp),
    "once": one_shot,
    "device": device,
    "record": recording,
}
