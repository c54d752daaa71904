"""Real signals at random moments, and other ends that a program does not plan.

`SIGNAL_RUNS=200 SIGNAL_STRIDE=1 pytest tests/devices/test_signals.py` tries more moments.
"""

import os
import random
import signal
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from itertools import product

import pytest
import trio

from tests.devices.wires import PATIENT, ask, fake_device, lose, only_on
from tests.helpers import ROOT
from trio_commands import open_processor
from trio_commands._common.workarounds.wakeup import Broadcast, Wakeup

RUNS = range(int(os.environ.get("SIGNAL_RUNS", "3")))
STRIDE = os.environ.get("SIGNAL_STRIDE", "23")
posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


class Heater(socketserver.StreamRequestHandler):
    """Loses a reply now and then, but mostly keeps the driver's code running."""

    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            for line in self.rfile:
                self.server.received.append(line.strip())
                if line != b"OFF\n" and self.server.chance.random() > 0.01:
                    self.wfile.write(b"EVT\nre:" + line)


@contextmanager
def heater(seed):
    """Leaving the block waits until all that was sent has been read."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Heater) as server:
        server.received, server.chance = [], random.Random(seed)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def interrupt(signal_number, run):
    """Returns the program's exit status, its errors, and what the heater received."""
    with heater(run) as server:
        arguments = str(server.server_address[1]), ("one", "many")[run % 2]
        command = [sys.executable, "-m", "tests.devices.heater", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as child:
            try:
                assert child.stdout.readline() == "on\n"
                time.sleep(random.Random(run).uniform(0, 0.15))
                child.send_signal(signal_number)
                _, errors = child.communicate(timeout=25)
            finally:
                child.kill()
    return child.returncode, errors, server.received


@posix_only
@pytest.mark.parametrize("run", RUNS)
def test_on_close_reaches_the_device_after_ctrl_c(run):
    _, errors, received = interrupt(signal.SIGINT, run)
    assert received[-1:] == [b"OFF"], errors
    assert "KeyboardInterrupt" in errors and "on_close failed" not in errors, errors


@posix_only
@pytest.mark.parametrize("run", RUNS)
def test_exiting_from_a_signal_handler_never_hangs(run):
    status, errors, _ = interrupt(signal.SIGTERM, run)
    assert status > 0, errors


@posix_only
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "program"),
    [
        *product(["SIGINT", "SIGTERM"], ["one", "many", "rig"]),
        *product(["SIGINT"], ["recipe", "rollout", "modbus", "scpi"]),
    ],
)
def test_a_signal_works_wherever_it_lands(name, program):
    """A program that closes has moments at which `sys.exit` hangs it, as docs/limits.md says."""
    command = [sys.executable, "-m", "tests.devices.signal_sweep", name, program, STRIDE]
    tried, *wrong = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert int(tried) * int(STRIDE) > 1000
    assert wrong == []


@only_on("tcp")
@pytest.mark.usefixtures("caplog")
@pytest.mark.parametrize("place", ["send", "recv"])
async def test_on_close_outlasts_an_exit_just_after_a_system_call(peer, place):
    def exit_there(frame, event, function):
        if place == "recv":
            is_there = event == "call" and frame.f_code.co_name == "received"
        else:
            is_there = event == "c_return" and function.__name__ == "extend"
        if is_there and frame.f_globals["__name__"].startswith("trio_commands.devices"):
            sys.setprofile(None)
            sys.exit(3)

    def switch_off(device):
        return device.send(b"OFF", watchdog=PATIENT)

    with pytest.raises(SystemExit):
        async with peer.open(on_close=switch_off) as device:
            sys.setprofile(exit_there)
            try:
                await ask(device, b"a")
            finally:
                sys.setprofile(None)
    await peer.hears(b"OFF")
    assert peer.received == [b"a", b"OFF"]


@pytest.mark.usefixtures("caplog")
@pytest.mark.filterwarnings("ignore:Async generator .* was garbage collected:ResourceWarning")
@pytest.mark.skipif(trio.__version__ < "0.31", reason="a bare nursery crashes Trio there too")
@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("is_owed", [False, True])
def test_an_abandoned_generator_loses_neither_the_error_nor_on_close(wire, clock, is_kept, is_owed):
    async def readings():
        async with fake_device(wire, on_close=lambda device: device.send(b"!OFF")) as device:
            yield await (lose(device, wire) if is_owed else device.request(b"a"))

    async def main():
        kept = readings() if is_kept else None
        async for _ in kept or readings():
            raise ValueError("mine")

    with pytest.raises(RuntimeError, match="stack corrupted") as caught:  # As with any nursery.
        trio.run(main, clock=clock)
    assert repr(caught.value.__context__) == "ValueError('mine')"
    assert wire.received == [b"a", b"!OFF"]


@pytest.mark.usefixtures("caplog")
async def test_on_close_outlasts_an_exit_while_the_writer_is_being_woken(wire):
    def exit_there(frame, event, _):
        is_waking = event == "call" and frame.f_code.co_name == "reschedule"
        if is_waking and frame.f_back.f_back.f_code.co_name == "submit":
            sys.setprofile(None)
            sys.exit(3)

    with pytest.raises(SystemExit):
        async with fake_device(wire, on_close=lambda device: device.send(b"!OFF")) as device:
            await trio.sleep(1)
            sys.setprofile(exit_there)
            try:
                await device.request(b"a")
            finally:
                sys.setprofile(None)
    assert wire.received == [b"!OFF"]


@contextmanager
def exit_after(function, *, inside):
    """`sys.exit` lands just after that built-in function returns, and the caller goes on."""

    def exit_there(frame, event, called):
        if event == "c_return" and (called.__name__, frame.f_code.co_name) == (function, inside):
            sys.setprofile(None)
            sys.exit(3)

    with pytest.raises(SystemExit):
        sys.setprofile(exit_there)
        try:
            yield
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize("queued", [0, 1])
async def test_an_exit_while_a_job_is_being_queued_leaves_the_queue_whole(log, queued):
    async with open_processor(watchdog=5) as processor:
        for _ in range(queued):
            processor.enqueue_nowait(log.work, "before", 1)
        with exit_after("append", inside="add"):
            processor.enqueue_nowait(log.work, "lost")
        for _ in range(2):
            processor.enqueue_nowait(log.work, "after", 1)
    assert log == [("before", 0)] * queued + [("after", queued), ("after", queued + 1)]


@pytest.mark.parametrize("kind", [Wakeup, Broadcast])
async def test_an_exit_while_a_task_is_being_woken_does_not_wake_it_twice(kind):
    async with trio.open_nursery() as nursery:
        nursery.start_soon((wakeup := kind()).wait)
        await trio.sleep(1)
        with exit_after("append", inside="reschedule"):
            wakeup.wake()
        wakeup.wake()
    assert (wakeup.is_awaited, trio.current_time()) == (False, 1)
