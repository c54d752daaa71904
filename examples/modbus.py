"""A Modbus TCP driver that several tasks share, and that survives a late reply.

python examples/modbus.py [timeline.html]
"""

import itertools
import struct
import sys
from functools import partial
from pathlib import Path

import trio

from simulators import HOST, modbus_server
from trio_commands import CommandTimeoutError
from trio_commands.devices import Sized, open_device
from trio_commands.tracing import Timeline

MBAP = Sized(lambda buffer: 6 + int.from_bytes(buffer[4:6]) if len(buffer) >= 6 else None)


class ModbusError(Exception):
    pass


class Modbus:
    def __init__(self, device, unit=1):
        self.device, self.unit, self.ids = device, unit, itertools.count()

    async def read(self, register, **options):
        return int.from_bytes((await self.call(3, register, 1, **options))[1:])

    async def write(self, register, value, **options):
        await self.call(6, register, value, **options)

    async def call(self, function, *words, **options):
        request = struct.pack(">HHHBBHH", next(self.ids) % 65536, 0, 6, self.unit, function, *words)
        reply = await self.device.request(request, accept=lambda r: r[:2] == request[:2], **options)
        if reply[7] != function:
            raise ModbusError(f"exception code {reply[8]}")
        return reply[8:]


async def count_up(plc, register):
    for _ in range(2):
        async with plc.device.processor.exclusive(watchdog=2, name=f"increment {register}"):
            value = await plc.read(register, name="read")  # Nobody gets in before the write.
            await plc.write(register, value + 1, name="write")
        print(f"register {register}: {value} -> {value + 1}")


async def read_the_slow_register(plc):
    await trio.sleep(0.01)
    try:
        await plc.read(999, name="read 999")
    except CommandTimeoutError as error:
        print(f"{error}; recovery waits for its late reply, and discards it")


async def main(page=None):
    async with modbus_server() as port:
        connect = partial(trio.open_tcp_stream, HOST, port)
        # Modbus TCP replies carry ids, so resync=Tagged() would even spare the wait.
        async with open_device(
            connect, MBAP, watchdog=0.3, delay_before_next=0.04, name="PLC"
        ) as device:
            plc = Modbus(device)
            with Timeline().record(device.processor) as timeline:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(count_up, plc, 10)
                    nursery.start_soon(count_up, plc, 20)
                    nursery.start_soon(read_the_slow_register, plc)
            print(device.processor.statistics())
    if page:
        Path(page).write_text(timeline.to_html(), encoding="utf-8")
        print(f"wrote {page}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
