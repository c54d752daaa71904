"""pymodbus's server, as unit 1, with a framer on a serial port or "tcp". Register n holds n."""

import asyncio
import os
import sys

from pymodbus import FramerType
from pymodbus.server import ModbusSerialServer, ModbusTcpServer
from pymodbus.simulator import DataType, SimData, SimDevice


async def serve(framer, where):
    bits = [[SimData(0, values=[False] * 2000, datatype=DataType.BITS)] for _ in range(2)]
    words = [[SimData(0, values=list(range(1000)), datatype=DataType.REGISTERS)] for _ in range(2)]
    unit, options = SimDevice(id=1, simdata=(*bits, *words)), {"framer": FramerType(framer)}
    if where == "tcp":
        server = ModbusTcpServer(unit, address=("127.0.0.1", 0), **options)
    else:
        server = ModbusSerialServer(unit, port=where, broadcast_enable=True, **options)
    await server.serve_forever(background=True)
    os.write(1, b"%d\n" % (server.transport.sockets[0].getsockname()[1] if where == "tcp" else 0))
    await server.serving


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
