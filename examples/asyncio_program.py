"""An asyncio program that shares one device between its tasks."""

import asyncio

from trio_commands import ProcessorThread
from trio_commands.devices import Delimited, open_device
from trio_commands.testing import FakeDevice

LINES = Delimited(b"\n")


async def main(thread, connect):
    async with thread.open(open_device(connect, LINES, watchdog=1)) as meter:
        volts, amps = thread.acall(meter.request, b"volts?"), thread.acall(meter.request, b"amps?")
        print(await asyncio.gather(volts, amps))


if __name__ == "__main__":
    fake = FakeDevice({b"volts?": b"12.0", b"amps?": b"0.5"}.get, LINES)
    with ProcessorThread() as thread:
        asyncio.run(main(thread, fake.connect))
