"""`ProcessorThread`, and Ctrl-C as a real signal."""

import asyncio
import threading
import time
from concurrent.futures import Executor, as_completed, wait

import pytest
import trio

from tests.helpers import fail, interrupted, python
from trio_commands import CommandCancelled, CommandTimeoutError, LambdaCommand, ProcessorThread
from trio_commands.devices import Delimited, open_device
from trio_commands.testing import FakeDevice


async def echo(value):
    await trio.sleep(0)
    return value


def test_it_is_an_executor_for_every_kind_of_work():
    async def in_asyncio():
        return await asyncio.wrap_future(thread.submit(echo, 6))

    with ProcessorThread(watchdog=30, name="own thread") as thread:
        assert isinstance(thread, Executor) and "idle" in repr(thread)
        futures = [
            thread.submit(LambdaCommand(lambda command: command.finish(1))),
            thread.submit(echo, value=2),
            thread.submit(int, "11", base=2),
            thread.submit(lambda: echo(4)),
            thread.submit(lambda name: name, name=5),
        ]
        assert sorted(future.result() for future in as_completed(futures)) == [1, 2, 3, 4, 5]
        assert list(thread.map(pow, [2, 3], [2, 2])) == [4, 9]
        assert asyncio.run(in_asyncio()) == 6
        last = thread.submit(time.sleep, 0.01)
    assert last.done() and "own thread" not in [thread.name for thread in threading.enumerate()]
    thread.shutdown()
    for refused in (lambda: thread.submit(int), lambda: thread.enter(trio.Lock())):
        with pytest.raises(RuntimeError, match="after shutdown"):
            refused()


def test_a_blocking_job_holds_its_turn_past_the_watchdog(caplog):
    order = []
    with ProcessorThread(watchdog=30) as thread:
        work = lambda: order.append(time.sleep(0.3) or "first")  # noqa: E731
        first = thread.processor.enqueue_from_thread(trio.to_thread.run_sync, work, watchdog=0.1)
        thread.submit(order.append, "second")
    assert order == ["first", "second"] and isinstance(first.exception(), CommandTimeoutError)


def test_shutdown_can_cancel_what_has_not_started_and_not_wait():
    thread, started, release = ProcessorThread(watchdog=30), threading.Event(), threading.Event()
    running = thread.submit(lambda: started.set() or release.wait())
    started.wait()
    queued = [thread.submit(int) for _ in range(100)]
    thread.shutdown(wait=False, cancel_futures=True)
    assert all(future.cancelled() for future in queued) and not running.cancel()
    release.set()
    thread.shutdown()
    assert running.result() and not wait(queued, timeout=0).not_done


def test_waiting_on_itself_is_an_error_and_no_deadlock(caplog):
    async def enter():
        thread.enter(trio.Lock())

    with ProcessorThread(watchdog=30) as thread:
        for job in (lambda: thread.submit(int).result(), thread.shutdown, enter):
            assert isinstance(thread.submit(job).exception(), RuntimeError)


def test_a_blocking_program_can_use_a_device():
    wire, lines = FakeDevice(bytes.upper, Delimited(b"\n")), Delimited(b"\n")
    with ProcessorThread(watchdog=30) as thread:
        with pytest.raises(ConnectionRefusedError):
            thread.enter(open_device(lambda: fail(ConnectionRefusedError()), lines, watchdog=30))
        device = thread.enter(open_device(wire.connect, lines, watchdog=30))
        futures = [thread.submit(device.request, b"a%d" % n) for n in range(50)]
    assert [future.result() for future in futures] == [b"A%d" % n for n in range(50)]
    assert "closed" in repr(device)


def test_a_job_that_exits_ends_the_thread_and_shutdown_says_so():
    thread = ProcessorThread(watchdog=30)
    assert isinstance(thread.submit(fail, SystemExit(3)).exception(), CommandCancelled)
    with pytest.raises(SystemExit):
        thread.shutdown()


def test_a_program_that_forgets_to_shut_it_down_finishes_its_work_and_exits():
    program = (
        "import time, trio_commands\n"
        "thread = trio_commands.ProcessorThread(watchdog=30)\n"
        "thread.submit(lambda: time.sleep(0.1) or print('done'))"
    )
    result = python("-c", program)
    assert (result.returncode, result.stdout, result.stderr) == (0, "done\n", "")


CTRL_C = """
import sys, trio, trio_commands

async def waiting():
    print("started", flush=True)
    await trio.sleep_forever()

async def busy():
    print("started", flush=True)
    while True:
        pass

async def nothing():
    pass

async def heater_off():
    await trio.sleep(0.01)
    print("heater off")

async def main(way, work):
    async def submit(work):
        await (processor.run(work) if way == "run" else processor.enqueue_nowait(work).wait())

    async with trio_commands.open_processor(watchdog=60) as processor:
        try:
            if work is nothing:  # Then the signal is likely to land in the bookkeeping.
                print("started", flush=True)
            while True:
                await submit(work)
        finally:
            with trio.CancelScope(shield=True):
                processor.cancel_all()
                await submit(heater_off)

trio.run(main, sys.argv[1], globals()[sys.argv[2]])
"""


@pytest.mark.parametrize("way", ["run", "enqueue"])
@pytest.mark.parametrize("work", ["waiting", "busy", "nothing"])
def test_a_real_ctrl_c_lets_the_heater_go_off_and_comes_out_bare(way, work):
    assert interrupted("-c", CTRL_C, way, work, after="started", wait=0.05) == "heater off\n"
