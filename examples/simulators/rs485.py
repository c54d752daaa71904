"""A serial bus made of two ptys, with pymodbus's RTU server at the far end."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from simulators import modbus_server


@asynccontextmanager
async def pty() -> AsyncIterator[tuple[trio.abc.Stream, str]]:
    """Yields the far end of a serial port, and the port's path."""
    if sys.platform == "win32":
        sys.exit("This simulated bus needs ptys, which Windows lacks. Use a real port.")
    import tty

    far_end, port = os.openpty()
    tty.setraw(port)
    try:
        async with trio.lowlevel.FdStream(far_end) as stream:
            yield stream, os.ttyname(port)
    finally:
        os.close(port)


@asynccontextmanager
async def rs485_bus(*, echo: bool = False, noise: bytes = b"") -> AsyncIterator[str]:
    """Yields the path of the adapter, which may hear itself. `noise` follows each request."""

    async def carry_requests() -> None:
        async for data in adapter:
            async with towards_adapter:
                await adapter.send_all((data if echo else b"") + noise)
            await units.send_all(data)

    async def carry_replies() -> None:
        async for data in units:
            async with towards_adapter:
                await adapter.send_all(data)

    towards_adapter = trio.Lock()
    async with (
        pty() as (adapter, adapter_path),
        pty() as (units, units_path),
        modbus_server(units_path),
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(carry_requests)
        nursery.start_soon(carry_replies)
        yield adapter_path
        nursery.cancel_scope.cancel()
