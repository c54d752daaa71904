"""How a `ProcessorThread` ends, `thread.open`, and `acall` under asyncio's cancellation."""

import asyncio
import random
import threading
import time
from concurrent.futures import Future
from contextlib import asynccontextmanager, nullcontext, suppress

import pytest
import trio

from tests.devices.wires import LINES, echoing, fake_device
from tests.endings.bench import PATIENT, RUNS, until
from tests.helpers import fail, stubborn
from trio_commands import CommandCancelled, ProcessorThread
from trio_commands.testing import FakeDevice


@pytest.fixture
def thread():
    with ProcessorThread() as thread:
        yield thread


@pytest.fixture
def left():
    return []


@pytest.fixture
def thing(left):
    @asynccontextmanager
    async def thing(name, before=trio.lowlevel.checkpoint, after=trio.lowlevel.checkpoint):
        await before()
        try:
            yield name
            await after()
            left.append(name)
        except BaseException as error:
            left.append((name, type(error)))
            raise

    return thing


def device(**options):
    return fake_device(FakeDevice(echoing, LINES), gap=0, watchdog=PATIENT, **options)


def in_a_thread(fn, *args, daemon):
    def run():
        try:
            future.set_result(fn(*args))
        except Exception as error:
            future.set_exception(error)

    future = Future()
    threading.Thread(target=run, daemon=daemon).start()
    return future


# Shutting down


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt, None])
def test_in_a_hurry_what_was_entered_is_left_in_order_without_waiting_for_jobs(thing, left, error):
    def job():
        started.set()
        until(lambda: len(left) == 2)

    started = threading.Event()
    with pytest.raises(error) if error else nullcontext(), ProcessorThread(watchdog=600) as thread:
        thread.enter(thing("a"))
        thread.enter(thing("b"))
        future = thread.submit(job)
        started.wait()
        if error:
            raise error
        thread.shutdown(cancel_futures=True)
    assert [each[0] for each in left] == ["b", "a"] and future.exception() is None


def test_any_shutdown_cancels_a_daemons_call_but_waits_for_other_calls():
    async def wait(seconds):
        started.release()
        await trio.sleep(seconds)
        return "done"

    started = threading.Semaphore(0)
    with ProcessorThread(watchdog=600) as thread:
        daemon = in_a_thread(thread.call, wait, 600, daemon=True)
        other = in_a_thread(thread.call, wait, 0.05, daemon=False)
        job = thread.submit(thread.call, wait, 0.05)
        for _ in range(3):
            started.acquire()
    assert "shut down" in str(daemon.exception(PATIENT))
    assert (other.result(PATIENT), job.result(PATIENT)) == ("done", "done")


@pytest.mark.parametrize("way", ["enter", "open"])
def test_a_pause_that_nobody_will_end_does_not_hold_up_the_shutdown(thread, way):
    meter = thread.enter(device()) if way == "enter" else thread.open(device()).__enter__()
    thread.call(meter.processor.pause)
    call = in_a_thread(thread.call, meter.request, b"a", daemon=False)
    until(lambda: thread.call(lambda: len(meter.processor.pending)))
    thread.shutdown(wait=False)
    try:
        assert isinstance(call.exception(PATIENT), CommandCancelled)
    finally:
        thread.shutdown(cancel_futures=True)


def test_only_submit_needs_a_watchdog(thread):
    assert thread.call(int) == 0
    with pytest.raises(RuntimeError, match=r"give ProcessorThread\(watchdog="):
        thread.submit(int)


def test_a_device_that_is_used_from_the_wrong_loop_recommends_call_or_acall(thread):
    with pytest.raises(RuntimeError, match=r"call\(\) in blocking code, or acall\(\)"):
        asyncio.run(thread.enter(device()).request(b"a"))


def test_a_hook_that_uses_call_is_told_to_await_instead(thread):
    def off(meter):
        thread.call(meter.send, b"OFF")

    with pytest.raises(RuntimeError, match="`async def`, and `await`"):
        with thread.open(device(on_close=off)):
            pass


# thread.open


def test_a_block_closes_its_one_thing_and_blocks_end_in_any_order(thread, thing, left):
    first, second = thread.open(thing("a")), thread.open(thing("b"))
    thread.enter(thing("c"))
    assert (first.__enter__(), second.__enter__()) == ("a", "b")
    first.__exit__(None, None, None)
    assert left == ["a"]
    thread.shutdown()
    second.__exit__(None, None, None)
    assert left == ["a", "b", "c"]


def test_an_error_in_a_block_is_shown_to_its_thing_alone(thread, thing, left):
    with thread.open(thing("a")):
        with pytest.raises(KeyError), thread.open(thing("b")):
            raise KeyError
    assert left == [("b", RuntimeError), "a"]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_failure_to_open_or_close_is_the_blocks_and_the_thread_goes_on(thread, thing, when):
    with pytest.raises(ValueError), thread.open(thing("a", **{when: lambda: fail(ValueError())})):
        pass
    assert thread.call(int) == 0


def test_a_crash_is_logged_at_once_and_raised_at_the_end_of_the_block(thread, caplog):
    with pytest.raises(ExceptionGroup), thread.open(trio_nursery()) as nursery:
        thread.call(nursery.start_soon, fail, ValueError())
        until(lambda: "has failed" in caplog.text)
    assert thread.call(int) == 0


@asynccontextmanager
async def trio_nursery():
    async with trio.open_nursery() as nursery:
        yield nursery


def test_a_block_is_used_once_and_not_after_the_shutdown(thread, thing):
    with (block := thread.open(thing("a"))):
        pass
    with pytest.raises(RuntimeError, match="used once"), block:
        pass
    thread.shutdown()
    with pytest.raises(RuntimeError, match="after shutdown"), thread.open(thing("b")):
        pass


def test_a_block_that_is_left_on_its_own_loop_says_so_and_still_closes(thread, thing, left):
    (block := thread.open(thing("a"))).__enter__()
    with pytest.raises(RuntimeError, match="leave it on another thread"):
        thread.call(block.__exit__, None, None, None)
    until(lambda: left == ["a"])


def test_in_asyncio_a_block_blocks_no_loop(thread, thing, left):
    async def main():
        async def needs_the_loop():
            answered = threading.Event()
            loop.call_soon_threadsafe(answered.set)
            assert await trio.to_thread.run_sync(answered.wait, PATIENT)

        loop = asyncio.get_running_loop()
        async with thread.open(thing("a", needs_the_loop, needs_the_loop)) as name:
            return name

    assert (asyncio.run(main()), left) == ("a", ["a"])


@pytest.mark.parametrize("when", ["before", "inside", "after"])
def test_a_timeout_of_asyncio_leaves_nothing_open(thread, thing, left, when):
    async def main():
        async def hang():
            loop.call_soon_threadsafe(timeout.reschedule, 0)
            await trio.sleep_forever()

        loop = asyncio.get_running_loop()
        async with asyncio.timeout(None) as timeout:
            async with thread.open(thing("a", **{} if when == "inside" else {when: hang})):
                if when == "inside":
                    await thread.acall(hang)
            await asyncio.sleep(PATIENT)

    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert [name for name, _ in left] == ([] if when == "before" else ["a"])


# acall


async def with_timeout(awaitable, seconds):
    async with asyncio.timeout(seconds):
        return await awaitable


@pytest.mark.parametrize("limit", [asyncio.wait_for, with_timeout])
def test_acall_loses_no_value_to_a_timeout(thread, limit):
    async def produce():
        async with sending:
            for number in numbers:
                await trio.sleep(chance.uniform(0, 0.002))
                await sending.send(number)

    async def main():
        with suppress(trio.EndOfChannel):
            while got != numbers:  # An EndOfChannel that met a timeout would be logged.
                with suppress(TimeoutError):
                    got.append(await limit(thread.acall(receiving.receive), 0.001))

    numbers, got, chance = list(range(150 * len(RUNS))), [], random.Random(0)
    sending, receiving = trio.open_memory_channel(len(numbers))
    thread.call(thread.enter(trio_nursery()).start_soon, produce)
    asyncio.run(main())
    assert got == numbers


@pytest.mark.parametrize("then", ["sleep", "acall"])
@pytest.mark.parametrize("by", ["cancel", "timeout", "itself"])
def test_a_cancellation_that_came_too_late_lands_at_the_next_await(thread, by, then):
    """`asyncio.run` answers Ctrl-C by cancelling the main task, which may be running just then."""

    async def main():
        async def work():
            if by != "itself":
                loop.call_soon_threadsafe(task.cancel if by == "cancel" else expire)
            return await stubborn(0.02, "value")

        def expire():
            timeout.reschedule(0)

        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        async with asyncio.timeout(None) as timeout:
            if by == "itself":
                task.cancel()
                loop.call_soon(time.sleep, 0.05)
            got.append(await thread.acall(work))
            await (asyncio.sleep(PATIENT) if then == "sleep" else thread.acall(got.append, "more"))

    got = []
    with pytest.raises(TimeoutError if by == "timeout" else asyncio.CancelledError):
        asyncio.run(main())
    assert got == ["value"] or (by, got) == ("itself", [])
