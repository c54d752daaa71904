"""A Julabo bath, which is told to stop heating however the program ends. Try Ctrl-C.

    python examples/bath.py [target]

A real one is at `Serial(path, baudrate=4800, byte_size=7, parity="E")`, and obeys only in remote
mode. Checked against the Julabo driver of dvg-devices 1.8, which cites the manual, and lewis 1.4.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Unpack

import trio

from trio_commands import CommandError, CommandOptions
from trio_commands.devices import AwaitReply, Connect, Delimited, Device, DeviceOptions, open_device

# A real bath never answers an OUT_ command, but lewis does, with an empty line.
LINES = Delimited(b"\r\n", send=b"\r", skip_empty=True)


class Bath:
    """Nothing confirms a setting, so read it back where that matters."""

    def __init__(self, device: Device) -> None:
        self.device = device

    async def temperature(self, **options: Unpack[CommandOptions]) -> float:
        return float(await self.device.request(b"IN_PV_00", **options))

    async def target(self, **options: Unpack[CommandOptions]) -> float:
        return float(await self.device.request(b"IN_SP_00", **options))

    async def is_on(self, **options: Unpack[CommandOptions]) -> bool:
        return bool(int(await self.device.request(b"IN_MODE_05", **options)))

    async def set_target(self, celsius: float, **options: Unpack[CommandOptions]) -> None:
        await self.device.send(b"OUT_SP_00 %.2f" % celsius, **options)

    async def turn_on(self, **options: Unpack[CommandOptions]) -> None:
        await self.device.send(b"OUT_MODE_05 1", **options)

    async def turn_off(self, **options: Unpack[CommandOptions]) -> None:
        await self.device.send(b"OUT_MODE_05 0", **options)


async def heater_off(bath: Bath) -> None:
    """The command may be lost on its way. After a `CommandError`, `on_close` is run again."""
    await bath.turn_off()
    if await bath.is_on():
        raise CommandError("the bath is still heating: is it in remote mode?")


def open_bath(
    connect: Connect,
    *,
    watchdog: float = 1,
    on_connect: Callable[[Bath], object] | None = None,
    **options: Unpack[DeviceOptions],
) -> AbstractAsyncContextManager[Bath]:
    """The keywords go to `open_device`.

    At the end "heater off" is written and read back, even if the bath is halted or out of step.
    That cannot help if the cable is out or the process is killed, so set the bath's own safety
    temperature too.
    """
    options.setdefault("delay_before_next", 0.25)  # The manual's pause between commands.
    return open_device(
        connect,
        LINES,
        watchdog=watchdog,
        resync=AwaitReply(lost_after=2),  # An unknown command is answered with silence.
        driver=Bath,
        on_connect=on_connect,
        on_close=heater_off,
        **options,
    )


async def main(target: float) -> None:
    from simulators import julabo_bath

    async with julabo_bath(speed=30) as connect:
        try:
            async with open_bath(connect, watchdog=5) as bath:
                await bath.set_target(target)
                await bath.turn_on()
                while abs((celsius := await bath.temperature()) - target) > 0.1:
                    print(f"{celsius:.1f} C", flush=True)
                print(f"reached {celsius:.1f} C")
        finally:
            with trio.CancelScope(shield=True):  # Only to show you: ask on a new connection.
                async with open_bath(connect, watchdog=5) as bath:
                    print("heater is", "ON" if await bath.is_on() else "off")


if __name__ == "__main__":
    trio.run(main, float(sys.argv[1]) if sys.argv[1:] else 30)
