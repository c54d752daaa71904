"""Ctrl-C, uncaught errors and notebooks, in real processes. `SIGNAL_RUNS=100` runs more storms."""

import signal
import threading
import time

import pytest

from tests.endings.bench import KINDS, RUNS, posix_only, until

pytestmark = posix_only
SLOW_TO_CLOSE = 'opening, work = lambda: heater(says(b"HOLD", b"OFF")), says(b"ON")'
CHAIN = """
    from trio_commands.chains import CommandExecutor
    async def heat(_):
        while True:
            await device.request(b"ON")
    thread = ProcessorThread(watchdog=600)
    device = thread.enter(heater())
    thread.enter(CommandExecutor(heat).open_run())
"""


def storm(bench, seconds):
    ends_at = time.monotonic() + seconds
    while time.monotonic() < ends_at:
        bench.child.send_signal(signal.SIGINT)
        bench.dawdle(0.002)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("kind", KINDS)
def test_no_number_of_ctrl_cs_stops_on_close(bench, kind, run):
    bench.start(SLOW_TO_CLOSE, KINDS[kind])
    bench.hears("ON")
    storm(bench, 0.1)
    bench.hears("HOLD")
    storm(bench, 0.1)
    bench.release()
    storm(bench, 0.02)
    assert bench.status() != 0
    assert bench.heard[-2:] == ["HOLD", "OFF"]


@pytest.mark.parametrize("kind", ["trio", "open_all", "blocking", "asyncio"])
def test_several_ctrl_cs_come_out_as_one_bare_interrupt(bench, kind):
    child = bench.start(SLOW_TO_CLOSE, KINDS[kind])
    bench.hears("ON")
    child.send_signal(signal.SIGINT)
    bench.hears("HOLD")
    for _ in range(3):
        child.send_signal(signal.SIGINT)
        time.sleep(0.03)
    bench.release()
    assert (bench.status(), bench.heard[-1]) == (-signal.SIGINT, "OFF")


@pytest.mark.parametrize("run", RUNS)
def test_ctrl_c_at_the_interpreters_exit_stops_no_threads_on_close(bench, run):
    program = """
        for name in (b"a", b"b"):
            ProcessorThread().enter(heater(says(b"HOLD", b"OFF " + name)))
    """
    bench.start(program)
    bench.hears("HOLD")
    storm(bench, 0.1)
    bench.release()
    storm(bench, 0.1)
    bench.status()
    assert bench.heard == ["HOLD", "OFF b", "HOLD", "OFF a"]


def test_an_uncaught_error_stops_an_entered_chain_and_waits_for_no_job(bench):
    program = """
        async def job():
            await device.wait_for(DeviceState.CLOSED)
        from trio_commands.devices import DeviceState
        thread.submit(job)
        input()
    """
    bench.start(CHAIN, program)
    bench.hears("ON")
    assert (bench.status(), bench.heard[-1]) == (1, "OFF")
    assert bench.errors.splitlines()[-1].startswith("EOFError")


def test_at_an_ordinary_exit_a_chain_is_stopped_but_a_device_finishes_its_queue(bench):
    program = """
        async def last():
            await trio.sleep(0.1)
            await device.request(b"last")
        sys.stdin.read()
        thread.call(device.processor.enqueue, last)
    """
    bench.start(CHAIN, program)
    bench.hears("ON")
    assert (bench.status(), bench.errors, bench.heard[-2:]) == (0, "", ["last", "OFF"])


@pytest.mark.long
def test_a_notebook_restarts_while_another_instrument_is_off(bench, notebook):
    """Jupyter asks the kernel to exit, then sends SIGTERM, and after as long again SIGKILL."""

    def release_once_off():
        until(lambda: "OFF" in bench.heard)
        bench.release()

    kernel = notebook(
        bench.prelude,
        "thread = ProcessorThread()\nbath = thread.enter(heater())",
        "thread.enter(heater(says(b'HOLD')))",
        "await thread.acall(bath.request, b'ON')",
    )
    threading.Thread(target=release_once_off).start()
    kernel.shutdown_kernel(restart=True)  # The first half of a restart.
    assert sorted(bench.heard) == ["HOLD", "OFF", "ON"]
