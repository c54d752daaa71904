"""Send a signal at each moment at which its handler could run, and list those that go wrong.

`python -m tests.devices.signal_sweep SIGNAL PROGRAM STRIDE` tries every STRIDE-th moment. After
SIGINT, the heater must be switched off, and what a chain had begun must be rolled back. After
SIGTERM, whose handler calls `sys.exit`, the program must end. Each try gets its own process, since
it may leave Trio broken. Time and the order of tasks are the same in every run, and SEED in the
environment picks another order.
"""

import dis
import gc
import itertools
import logging
import os
import signal
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import trio

from tests.devices import heater
from trio_commands import CommandError, open_poll, open_processor, reserve
from trio_commands.chains import (
    CommandExecutor,
    Parallel,
    ParallelForEach,
    Race,
    TryCatch,
    background,
    pipeline_builder,
    retry,
    wiretap,
    with_timeout,
)
from trio_commands.devices import DeviceState
from trio_commands.modbus import open_modbus
from trio_commands.scpi import open_instrument

REQUESTS = 14  # Moments are taken from this many. A program that makes 1,000 has lost its signal.
OFF = b"OFF", b":010600000000F9"  # The second is Modbus ASCII, for a 0 in register 0 of unit 1.
half_done = (
    set()
)  # The hosts that `rollout` has begun on, and has neither finished nor rolled back.


class World(trio.abc.Clock):
    """Virtual time, and a heater that answers whenever all tasks wait. It loses one reply in 5."""

    def __init__(self):
        self.now = self.idle_ticks = 0
        self.requests = []
        self.socket = None

    async def connect(self):
        await trio.sleep(0.001)
        with unwatched():
            ours, self.socket = socket.socketpair()
            self.socket.setblocking(False)
            return trio.SocketStream(trio.socket.from_stdlib_socket(ours))

    def start_clock(self):
        pass

    def current_time(self):
        return self.now

    def deadline_to_sleep_time(self, deadline):
        with unwatched():
            self.idle_ticks += 1
            self.answer()
            if self.idle_ticks > 3:
                self.now, self.idle_ticks = max(self.now, deadline), 0
            if self.now > 200 or len(self.requests) > 1000:
                os._exit(1)
        return 0

    def answer(self):
        with suppress(OSError):
            for request in self.socket.recv(4096).split() if self.socket else ():
                self.now, self.idle_ticks = self.now + 0.001, 0
                self.requests.append(request)
                if len(self.requests) % 5 or request in (*OFF, b"*IDN?"):
                    self.socket.send(reply_to(request))


def reply_to(request):
    if request.startswith(b":"):
        return request + b"\r\n"  # A Modbus write is confirmed with its own bytes.
    if request.endswith(b"?"):
        return b"ACME,Heater,1,1\n" if request == b"*IDN?" else b"1\n"
    return b"" if request in (b"OFF", b"STOP", b"ON") else b"EVT\nre:%s\n" % request


@contextmanager
def unwatched():
    watch = sys.getprofile()
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watch)


async def log_in(device):
    await device.request(b"login")


async def rig(device):
    """A poll, and a chain that goes on after any failure."""

    async def read(_=None):
        with trio.fail_after(1):
            return await device.request(b"a")

    async def rest(_):
        if next(rests) == 2:
            device.reconnect()
        await trio.sleep(0.01)

    rests = itertools.count()
    persist = retry(with_timeout(1, read), on=Exception, backoff=0.01)
    attempt = pipeline_builder().do_try().exec(wiretap(read)).exec(persist)
    chain = attempt.do_catch(Exception).exec(rest).do_finally().exec(rest).end().build()
    async with open_poll(read, every=0.05):
        while True:
            await chain.run()


async def recipe(device):
    """The other ways to hold a device and to start tasks. It ends, so closing has moments too."""

    async def read(_=None):
        with suppress(CommandError, trio.BrokenResourceError):
            await device.request(b"a", read_only=True)

    async def soak(_):
        async with reserve(device.processor, watchdog=9):
            device.reconnect()
            await device.wait_for(DeviceState.READY)
            await read()

    async def stop(_):
        device.processor.halt()
        await device.send(b"STOP", urgent=True)
        device.processor.clear_halt()

    async def listen(_):
        async for _ in device.events:
            pass

    steps = background(listen), Parallel(read, soak), Race(read, read), stop, read
    async with CommandExecutor(*steps).open_run() as steered:
        steered.pause()
        await steered.wait_paused()
        steered.resume()


async def rollout(device):
    """A chain as a command, with passes side by side. The second chain fails, and rolls back."""

    async def read(_):
        with suppress(CommandError, trio.BrokenResourceError):
            await device.request(b"a")

    begin, end = lambda s: half_done.add(s["host"]), lambda s: half_done.discard(s["host"])
    push = TryCatch().add(begin).add(read).add(end).do_rollback().add(end)
    fail = TryCatch().add(read).add(lambda _: 1 / 0).do_rollback().add(read)
    async with open_processor(watchdog=9) as processor:
        for body in (push, fail):
            chain = CommandExecutor(ParallelForEach("host", "abc", concurrency=2).add(body))
            with suppress(ExceptionGroup):
                await (await processor.enqueue(chain.command())).wait()


async def modbus(bus):
    for value in range(1, 7):
        with suppress(CommandError):
            await bus.unit(1).write_register(0, value)


async def scpi(instrument):
    for _ in range(3):
        with suppress(CommandError):
            await instrument.write("ON")
            await instrument.query("TEMP?")


def opening_for(program, connect):
    def stop(bus):
        return bus.unit(1).write_register(0, 0)

    if program is modbus:
        return open_modbus(connect, mode="ascii", echo=False, watchdog=0.02, on_close=stop)
    if program is scpi:
        return open_instrument(connect, watchdog=0.02, gap=0.005, on_close="OFF")
    return heater.open_heater(connect, on_connect=log_in if program in (rig, recipe) else None)


def run(program, at_each_moment):
    """Returns what the heater has received."""

    def watch(frame, event, _):
        if event == "c_return" or (event == "call" and not is_resuming_an_await(frame)):
            at_each_moment(frame, world)

    async def main():
        sys.setprofile(watch)
        try:
            async with opening_for(program, world.connect) as device:
                await program(device)
        finally:
            sys.setprofile(None)

    world = World()
    trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING = True
    trio._core._run._r.seed(int(os.environ.get("SEED", "0")))
    with suppress(BaseException):
        trio.run(main, clock=world)
    world.answer()
    return world.requests


def is_resuming_an_await(frame):
    """Python looks for signals after a C call, and as a function starts or a `yield` resumes."""
    operation, where = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    return operation != dis.opmap["RESUME"] or where & 3 > 1


def stack_of(frame):
    while frame.f_code is not run.__code__:
        yield f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}:{frame.f_code.co_name}"
        frame = frame.f_back


def find_moments(program):
    """For each stack, how many moments go by before it first occurs."""

    def note(frame, world):
        moments.setdefault(tuple(stack_of(frame)), next(numbers))
        if len(world.requests) > REQUESTS and frame.f_code.co_name == "request":
            sys.exit()

    numbers, moments = itertools.count(), {}
    run(program, note)
    return moments


def is_beyond_help(signal_number, frame):
    """The moments that docs/limits.md names. Their signal is sent at the next one."""
    code = frame.f_code
    is_before_try = code.co_name == "_close_when_told" and frame.f_lineno == code.co_firstlineno
    abandons_nursery = code.co_name == "unrolled_run" and trio.__version__ < "0.31"
    hangs_an_exit = is_before_try or abandons_nursery
    return heater.is_starting_a_task(frame) or (signal_number == signal.SIGTERM and hangs_an_exit)


def goes_well(signal_number, program, moment):
    def signal_there(frame, _):
        if next(numbers) >= moment and not is_beyond_help(signal_number, frame):
            sys.setprofile(None)
            signal.raise_signal(signal_number)

    def excuse(ignored):
        if ignored.exc_type in (SystemExit, KeyboardInterrupt):  # Python drops it in a finalizer.
            os._exit(0)

    numbers = itertools.count()
    if os.fork() == 0:
        sys.unraisablehook, sys.stderr = excuse, None
        signal.alarm(30)  # For a loop that never lets the clock run.
        requests = run(program, signal_there)
        is_safe = not half_done and all(request in OFF for request in requests[-1:])
        os._exit(signal_number == signal.SIGINT and not is_safe)
    return os.wait()[1] == 0


if __name__ == "__main__":
    signal_number = signal.Signals[sys.argv[1]]
    program = heater.PROGRAMS.get(sys.argv[2]) or globals()[sys.argv[2]]
    logging.disable(logging.CRITICAL)
    gc.disable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    find_moments(program)  # It fills the caches, so that later runs make the same calls.
    chosen = list(find_moments(program).items())[:: int(sys.argv[3])]
    print(len(chosen), flush=True)
    for stack, moment in chosen:
        if not goes_well(signal_number, program, moment):
            print(" < ".join(stack), flush=True)
