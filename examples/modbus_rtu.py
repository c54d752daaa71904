"""Modbus RTU on an RS-485 bus. Noise gives no wrong value, and a dead unit holds up only itself.

    python examples/modbus_rtu.py

The units are pymodbus's server, behind a noisy adapter that hears itself. For a real bus, give
its port: `Serial("/dev/ttyUSB0", baudrate=19200, parity="E")`.
"""

import trio

from trio_commands import CommandError
from trio_commands.devices import Serial
from trio_commands.modbus import open_modbus


async def main() -> None:
    from simulators.rs485 import rs485_bus

    async with (
        rs485_bus(echo=True, noise=b"\x00\xff") as path,
        open_modbus(Serial(path, baudrate=19200), echo=True, watchdog=2) as bus,
    ):
        print("Each reply has noise before it, which is logged. There is no unit 9.", flush=True)
        for address in (1, 9, 2):
            try:
                print(f"unit {address}:", await bus.unit(address).read_holding_registers(7, 2))
            except CommandError as error:
                print(f"unit {address}:", error)


if __name__ == "__main__":
    trio.run(main)
