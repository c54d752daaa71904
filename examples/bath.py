"""Ramp a Julabo bath, and turn its heater off whatever happens. Try Ctrl-C.

python examples/bath.py [target]
"""

import sys

import trio

from simulators import julabo_bath
from trio_commands.devices import AwaitReply, Delimited, open_device


def open_bath(connect):
    # It answers an unknown command with silence, so an owed reply may never come.
    resync = AwaitReply(lost_after=2)
    return open_device(connect, Delimited(b"\r\n", send=b"\r"), watchdog=1, resync=resync)


async def ramp(bath, target):
    try:
        await bath.request(b"OUT_MODE_05 1")  # The simulator acknowledges with an empty line.
        celsius = float(await bath.request(b"IN_PV_00"))
        while celsius < target:
            step = min(celsius + 1, target)
            await bath.request(b"OUT_SP_00 %.1f" % step)
            while (celsius := float(await bath.request(b"IN_PV_00"))) < round(step, 1):
                await trio.sleep(0.1)
            print(f"{celsius:.1f} C", flush=True)
    finally:
        with trio.CancelScope(shield=True):  # The watchdog and recover_timeout still bound it.
            await bath.request(b"OUT_MODE_05 0", preempt=True)
            print("heater is", "off" if await bath.request(b"IN_MODE_05") == b"0" else "ON")


async def main(target=30):
    async with julabo_bath(speed=30) as connect, open_bath(connect) as bath:
        await ramp(bath, int(target))


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
