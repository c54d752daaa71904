"""Busy programs to interrupt: `python -m tests.devices.heater PORT PROGRAM`."""

import itertools
import logging
import signal
import sys
from contextlib import suppress
from traceback import walk_stack

import trio

from trio_commands import CommandError
from trio_commands.devices import TCP, AwaitReply, Delimited, open_device


def open_heater(connect, **options):
    return open_device(
        connect,
        Delimited(b"\n"),
        watchdog=0.02,
        gap=0.005,
        resync=AwaitReply(lost_after=0.03),
        is_event=lambda frame: frame.startswith(b"EVT"),
        on_close=switch_off,
        **options,
    )


async def switch_off(device):
    await device.send(b"OFF", watchdog=30)


async def poll(device):
    for number in itertools.count():
        with suppress(CommandError, trio.BrokenResourceError):
            if number % 3:
                await device.request(b"a")
                continue
            async with device.exchange() as x:
                await x.send(b"b", is_last=bool)
                await x.receive()


async def poll_briefly(device):
    with trio.move_on_after(0.05):
        await poll(device)


async def poll_from_many_tasks(device):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(poll, device)
        await device.processor.enqueue(poll_briefly, device, watchdog=60)
        await poll(device)


PROGRAMS = {"one": poll, "many": poll_from_many_tasks}


def is_starting_a_task(frame):
    """In a nursery of these programs' own, which a signal can hang, as docs/limits.md says."""
    return any(
        inner.f_code.co_name == "start_soon" and outer.f_code.co_filename == __file__
        for (inner, _), (outer, _) in itertools.pairwise(walk_stack(frame))
    )


def exit_soon(_, frame):
    if not is_starting_a_task(frame):
        sys.exit(3)
    signal_again()


def signal_again():
    signal.setitimer(signal.ITIMER_REAL, 0.001)


def make_up_for(ignored):
    """Python drops whatever is raised in a finalizer."""
    if ignored.exc_type is SystemExit:
        signal_again()


async def main(port, program):
    async with open_heater(TCP("127.0.0.1", port)) as device:
        print("on", flush=True)
        await program(device)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
    signal.signal(signal.SIGTERM, exit_soon)
    signal.signal(signal.SIGALRM, exit_soon)
    sys.unraisablehook = make_up_for
    trio.run(main, int(sys.argv[1]), PROGRAMS[sys.argv[2]])
