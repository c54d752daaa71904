"""Modbus TCP, shared between tasks. A late reply holds up nobody, and answers nobody.

    python examples/modbus.py [timeline.html]

The PLC is pymodbus's server. For a real one, give its address: `TCP("192.0.2.7", 502)`.
"""

import sys
from pathlib import Path

import trio

from trio_commands import CommandTimeoutError
from trio_commands.devices import TCP
from trio_commands.modbus import Unit, open_modbus
from trio_commands.tracing import Timeline


async def poll(plc: Unit, address: int) -> None:
    values = []
    for _ in range(4):
        values += await plc.read_holding_registers(address, 1, name=f"read {address}")
    print(f"register {address}: {values}")


async def read_the_slow_register(plc: Unit) -> None:
    print("Register 999 takes 0.5 s to read. We allow it 0.3 s, while three other tasks poll.")
    try:
        await plc.read_holding_registers(999, 1, name="read 999", watchdog=0.3)
    except CommandTimeoutError as error:
        print(f"register 999 timed out, as planned ({error})")
    await plc.write_register(7, 42, name="write 7")
    # The late reply comes while this read waits for its own, and is discarded.
    [value] = await plc.read_holding_registers(930, 1, name="read 930")
    print(f"register 930: {value}, although the late reply for 999 came during this read")


async def main(page: str | None) -> None:
    from simulators import HOST, modbus_server

    # The simulator takes 0.5 s to read register 999, and 10 ms for each step above 900.
    async with (
        modbus_server() as port,
        open_modbus(TCP(HOST, port), watchdog=5, concurrency=16, name="PLC") as bus,
    ):
        with Timeline(wire=True).record(bus.device.processor) as timeline:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(read_the_slow_register, bus.unit(1))
                for address in (908, 911, 914):
                    nursery.start_soon(poll, bus.unit(1), address)
    if page:
        Path(page).write_text(timeline.to_html(), encoding="utf-8")
        print(f"wrote {page}")


if __name__ == "__main__":
    trio.run(main, sys.argv[1] if sys.argv[1:] else None)
