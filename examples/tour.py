"""A first look: three jobs share a queue. One hangs, is rolled back, and holds up nobody.

    python examples/tour.py [timeline.html]

The jobs drive a pump on a Modbus PLC, which here is pymodbus's server on 127.0.0.1.
"""

import logging
import sys
from pathlib import Path

import trio

from trio_commands import Command, CommandTimeoutError, State, open_processor
from trio_commands.chains import CommandExecutor, Context, pipeline_builder
from trio_commands.devices import TCP
from trio_commands.modbus import Unit, open_modbus
from trio_commands.tracing import Timeline

SPEED, IS_AT_SPEED = 950, 0  # Registers. The second stays 0, since no pump is really there.
WATCHDOG = 2
INTRODUCTION = f"""\
A processor runs jobs one at a time, each under a watchdog of {WATCHDOG} s. Three are queued here.
The second is a chain of steps, and one step will hang. That is on purpose: see the watchdog
stop it, the chain undo its work, and the queue go on.
"""


async def read_speed(plc: Unit) -> None:
    [speed] = await plc.read_holding_registers(SPEED, 1, name="read the speed")
    print(f"  the pump's speed is {speed}")


def speed_up(plc: Unit) -> CommandExecutor:
    async def note_speed(ctx: Context) -> None:
        [ctx["before"]] = await plc.read_holding_registers(SPEED, 1)

    async def set_speed(ctx: Context) -> None:
        print(f"  setting the speed to {ctx['speed']}")
        await plc.write_register(SPEED, ctx["speed"])

    async def wait_for_pump(ctx: Context) -> None:
        print("  waiting for the pump to get there, which it never will...")
        while await plc.read_holding_registers(IS_AT_SPEED, 1, name="is it there?") != [1]:
            await trio.sleep(0.6)

    async def restore_speed(ctx: Context) -> None:
        print(f"  rolling back: setting the speed to {ctx['before']} again")
        await plc.write_register(SPEED, ctx["before"])

    return (
        pipeline_builder("speed up")
        .exec(note_speed)
        .do_try()
            .exec(set_speed)
            .exec(wait_for_pump)
        .do_rollback()
            .exec(restore_speed)
        .end()
        .build()
    )  # fmt: skip


def announce(job: Command[object]) -> None:
    if job.state is State.RUNNING:
        print(f"Job {job.name!r} starts")
    elif job.state.is_terminal:
        try:
            job.unwrap()
        except CommandTimeoutError as error:
            print(f"  as expected, {error}")


async def main(page: str | None) -> None:
    from simulators import HOST, modbus_server

    print(INTRODUCTION)
    async with (
        modbus_server() as port,
        open_modbus(TCP(HOST, port), name="PLC") as bus,
        open_processor(watchdog=WATCHDOG, name="jobs") as processor,
    ):
        plc = bus.unit(1)
        processor.add_listener(announce)
        with Timeline(wire=True).record(processor, bus.device.processor) as timeline:
            await processor.enqueue(read_speed, plc, name="check")
            await processor.enqueue(speed_up(plc).command({"speed": 1400}))
            await processor.enqueue(read_speed, plc, name="check again")
            await processor.wait_idle()
    print(f"\nThis is what ran, in seconds:\n\n{timeline}")
    if page:
        Path(page).write_text(timeline.to_html(), encoding="utf-8")
        print(f"\nOpen {page} to see it drawn.")


if __name__ == "__main__":
    # The processor would log the job that fails, and `announce` has said that already.
    logging.getLogger("trio_commands.processor").setLevel(logging.CRITICAL)
    trio.run(main, sys.argv[1] if sys.argv[1:] else None)
