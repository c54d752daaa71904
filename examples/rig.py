"""A small rig: a bath and a pump, polled all the while, with a recipe and an emergency stop.

    python examples/rig.py [recipe.toml]

The bath is switched on late. Ctrl-C and SIGTERM end it with the heater and the pump off.
"""

import logging
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import trio
from rich.live import Live
from rich.table import Table
from rich.text import Text

from bath import Bath, open_bath
from rig_recipe import PUMP, RecipeError, load_recipe
from trio_commands import CommandError, Halted, Poll, open_all, open_poll, reserve
from trio_commands.chains import ChainRun, CommandExecutor, TryCatch
from trio_commands.devices import TCP, Connect, Device, DeviceState, Sized, open_device
from trio_commands.modbus import Bus, Unit, open_modbus

PLC = 1  # Its address as a Modbus unit.
KEYS = "p pause   r resume   s skip   space STOP   c clear the stop   q quit"


@dataclass
class Rig:
    bath: Bath
    plc: Unit
    unsafe: dict[Device, str]  # Why each could not be switched off.
    polls: list[tuple[Device, str, Poll[Any], str]] = field(default_factory=list)
    run: ChainRun | None = None
    status: str = "waiting for the devices"

    async def follow(self, recipe: CommandExecutor) -> None:
        devices = self.bath.device, self.plc.device
        for device in devices:
            await device.wait_for(DeviceState.READY)
        guarded = TryCatch().add(recipe).do_finally().add(lambda _: self.make_safe(), name="safe")
        try:
            async with (
                reserve(*(device.processor for device in devices), watchdog=8 * 3600),
                CommandExecutor(guarded).open_run({"bath": self.bath, "plc": self.plc}) as self.run,
            ):
                self.status = "running"
            self.status = "finished"
        except CommandError as error:
            self.status = "stopped" if isinstance(error, Halted) else f"failed: {error}"

    async def stop(self) -> None:
        """The halt latches: until it is cleared, only reads and urgent commands get through."""
        for device in (self.bath.device, self.plc.device):
            device.processor.halt("emergency stop")
        await self.make_safe()

    async def make_safe(self) -> None:
        async def attempt(device: Device, command: Callable[[], Awaitable[None]]) -> None:
            try:
                await command()
                self.unsafe.pop(device, None)
            except CommandError as error:
                self.unsafe[device] = str(error)

        # The bath misses a command that comes too soon after another, so let it settle first.
        heater_off = partial(self.bath.turn_off, urgent=True, start_within=1)
        pump_off = partial(self.plc.write_register, PUMP, 0, urgent=True)
        async with trio.open_nursery() as nursery:  # A dead device must not delay the other.
            nursery.start_soon(attempt, self.bath.device, heater_off)
            nursery.start_soon(attempt, self.plc.device, pump_off)

    def press(self, key: str, nursery: trio.Nursery) -> None:
        if key == " ":
            nursery.start_soon(self.stop)
        elif key == "c":
            self.bath.device.processor.clear_halt()
            self.plc.device.processor.clear_halt()
        elif key == "q":
            nursery.cancel_scope.cancel()
        elif key in "prs" and self.run is not None and not self.run.done:
            {"p": self.run.pause, "r": self.run.resume, "s": self.run.skip}[key]()
            self.status = {"p": "paused", "r": "running"}.get(key, self.status)


@asynccontextmanager
async def open_rig(to_bath: Connect, to_plc: Connect) -> AsyncIterator[Rig]:
    async def pump_off(bus: Bus) -> None:
        await bus.unit(PLC).write_register(PUMP, 0)

    async def pump_speed() -> int:
        [percent] = await rig.plc.read_holding_registers(PUMP, 1)
        return percent

    async def catch_up(link: Bath | Bus) -> None:
        """A device that was offline when it was to be switched off must not come back on."""
        if link.device.processor.statistics().halted or link.device in unsafe:
            await (pump_off(link) if isinstance(link, Bus) else link.turn_off())
            unsafe.pop(link.device, None)

    unsafe: dict[Device, str] = {}
    async with open_all(  # Side by side, so that a dead device does not delay the other's end.
        open_bath(to_bath, name="bath", wait=False, on_connect=catch_up),
        open_modbus(
            to_plc, mode="tcp", name="PLC", wait=False, on_connect=catch_up, on_close=pump_off
        ),
    ) as (bath, bus):
        rig = Rig(bath, bus.unit(PLC), unsafe)
        async with open_all(
            open_poll(partial(bath.temperature, read_only=True), every=1, name="temperature"),
            open_poll(partial(bath.is_on, read_only=True), every=2, name="heater on"),
            open_poll(pump_speed, every=0.2, name="pump"),
        ) as (temperature, heater, pump):
            rig.polls = [
                (bath.device, "temperature", temperature, "°C"),
                (bath.device, "heater on", heater, ""),
                (bus.device, "pump", pump, "%"),
            ]
            yield rig


def table(rig: Rig) -> Table:
    table = Table(caption=KEYS)
    for heading, width in (("Device", 6), ("State", 26), ("Reading", 11), ("Value", 22)):
        table.add_column(heading, width=width)
    for device, label, poll, unit in rig.polls:
        state = Text(device.state.name, "green" if device.state is DeviceState.READY else "yellow")
        if device.processor.statistics().halted:
            state.append(" HALTED", "bold red")
        value = Text("no reading", "dim")
        with suppress(CommandError):
            if poll.latest is not None:
                reading = poll.latest.unwrap()
                value = Text(f"{reading:.1f} {unit}" if unit else "yes" if reading else "no")
        table.add_row(device.processor.name, state, label, value)
    steps = [path.rpartition(" > ")[2] for path in (rig.run.position if rig.run else ())]
    table.add_section()
    table.add_row("recipe", Text(rig.status), "position", Text(", ".join(steps)))
    for device, why in rig.unsafe.items():
        table.add_row(device.processor.name, Text(f"MAY STILL BE ON: {why}"), style="bold red")
    return table


async def operate(rig: Rig, nursery: trio.Nursery) -> None:
    """The keyboard is a device too, so that its `on_close` restores the terminal at any ending."""
    if sys.platform == "win32":
        return  # Trio cannot read its console. Ctrl-C still ends the rig.
    import termios
    import tty

    async def connect() -> trio.abc.Stream:
        tty.setcbreak(sys.stdin)
        return trio.lowlevel.FdStream(os.open(os.ttyname(0), os.O_RDWR | os.O_NOCTTY))

    def restore(_: Device) -> None:
        with suppress(termios.error):  # After a hang-up, there is no terminal to restore.
            termios.tcsetattr(sys.stdin, termios.TCSANOW, settings)

    settings, keys = termios.tcgetattr(sys.stdin), Sized(lambda _: 1)
    async with open_device(connect, keys, watchdog=1, is_event=bool, on_close=restore) as keyboard:
        async for key in keyboard.events:
            rig.press(key.decode("latin-1"), nursery)


async def show(rig: Rig, recipe: CommandExecutor) -> None:
    with Live(auto_refresh=False) as live:
        live.console.show_cursor()  # Or it would stay hidden after SIGTERM.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(rig.follow, recipe)
            if sys.stdin.isatty():
                nursery.start_soon(operate, rig, nursery)
            while True:
                live.update(table(rig), refresh=True)
                await trio.sleep(0.1)


async def main(recipe: CommandExecutor) -> None:
    from simulators import HOST, free_port, julabo_bath, modbus_server

    async def switch_the_bath_on() -> None:
        await trio.sleep(2)
        async with julabo_bath(speed=30, port=bath_port):
            await trio.sleep_forever()

    bath_port = free_port()
    async with modbus_server() as plc_port, trio.open_nursery() as simulators:
        simulators.start_soon(switch_the_bath_on)
        async with open_rig(TCP(HOST, bath_port), TCP(HOST, plc_port)) as rig:
            await show(rig, recipe)
        simulators.cancel_scope.cancel()


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The table shows outages.
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_suffix(".toml")
    try:
        trio.run(main, load_recipe(path))
    except* (RecipeError, CommandError) as errors:
        sys.exit(str(errors.exceptions[0]))
    except* KeyboardInterrupt:
        pass
