"""pymodbus's server. Register n starts out holding n, and reading register 999 takes 0.5 s."""

import asyncio
import os
import sys

from pymodbus.server import ModbusSerialServer, ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice


async def stall(function, first, address, count, registers, values):
    if address == 999:
        await asyncio.sleep(0.5)


async def serve(where):
    registers = SimData(0, values=list(range(1000)), datatype=DataType.REGISTERS)
    device = SimDevice(id=1, simdata=[registers], action=stall)
    if where.isdigit():
        server = ModbusTcpServer(device, address=("127.0.0.1", int(where)))
    else:
        server = ModbusSerialServer(device, port=where)
    await server.serve_forever(background=True)
    ready = server.transport.sockets[0].getsockname()[1] if where.isdigit() else where
    os.write(sys.stdout.fileno(), f"{ready}\n".encode())
    await server.serving


if __name__ == "__main__":
    asyncio.run(serve(sys.argv[1]))
