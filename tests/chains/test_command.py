"""A chain as a command: steering it, and the watchdog of each step."""

import copy
import gc
import math
import threading
import weakref

import pytest
import trio

from tests.helpers import fail, noop, stubborn
from trio_commands import (
    CommandCancelled,
    CommandPool,
    CommandTimeoutError,
    Halted,
    ProcessorThread,
    State,
    current_command,
    open_processor,
    reserve,
)
from trio_commands.chains import (
    ChainInterrupted,
    Choice,
    CommandExecutor,
    ForEach,
    Parallel,
    ParallelForEach,
    Race,
    TryCatch,
    WhileLoop,
    background,
    conditional,
    in_thread,
    retry,
    wiretap,
    with_timeout,
)
from trio_commands.devices import Delimited, open_device
from trio_commands.testing import FakeDevice


def sleeps(seconds, result=None):
    async def nap(ctx):
        await trio.sleep(seconds)
        return result

    return nap


def slow_values(*delays):
    async def values(ctx):
        for delay in delays:
            await trio.sleep(delay)
            yield delay

    return values


def nothing(ctx):
    pass


async def ending_of(*steps, **options):
    """When the command ended, and what it timed out in, if anything."""
    async with open_processor(watchdog=5) as processor:
        try:
            await processor.run(CommandExecutor(*steps, name="job").command(), **options)
        except CommandTimeoutError as error:
            assert error.command.state is State.WATCHDOG
            return trio.current_time(), str(error).partition(" s in ")[2] or str(error)
    return trio.current_time(), None


async def test_its_value_is_the_scope_and_its_name_is_the_chains():
    chain = CommandExecutor(name="double").add(lambda ctx: 2 * ctx["n"], store_as="n")
    given = {"n": 21}
    async with open_processor(watchdog=1) as processor:
        job = chain.command(given)
        assert (job.name, job.context["n"], job.position) == ("double", 21, ())
        assert await processor.run(job) is job.context
    assert (job.context["n"], given, job.position) == (42, {"n": 21}, ())


async def test_a_copy_is_a_new_run():
    job = CommandExecutor().add(lambda ctx: ctx["n"] + 1, store_as="n").command({"n": 0})
    twin = copy.copy(job)
    job.pause()
    async with open_processor(watchdog=1) as processor:
        assert (await processor.run(twin))["n"] == 1
    assert job.context["n"] == 0


async def test_the_chain_itself_is_refused_with_the_cure():
    async with open_processor(watchdog=1) as processor:
        with pytest.raises(TypeError, match=r"chain\.command\(\)"):
            await processor.run(CommandExecutor())
        with pytest.raises(TypeError, match=r"chain\.command\(\)"):
            processor.enqueue_nowait(CommandExecutor())


def flaky(seconds):
    return lambda ctx: fail(OSError(), seconds)


def attempts(seconds, **options):
    return TryCatch().add(retry(flaky(seconds), on=OSError, **options)).do_catch(OSError)


def only_twice(seconds):
    answers = [False, True, True]

    async def is_more(ctx):
        await trio.sleep(seconds)
        return answers.pop()

    return is_more


IN_TIME = {
    "steps": (lambda: [sleeps(4)] * 3, 12),
    "attempts": (lambda: [attempts(4, backoff=0)], 12),
    "a backoff": (lambda: [attempts(1, attempts=2, backoff=50)], 52),
    "a backoff in cleanup": (
        lambda: [TryCatch().do_finally().add(attempts(1, attempts=2, backoff=50))],
        52,
    ),
    "predicates": (lambda: [Choice().when(sleeps(4)).when(sleeps(4, True)).add(sleeps(4))], 12),
    "a conditional": (lambda: [conditional(sleeps(4, True), sleeps(4))], 8),
    "a while loop": (lambda: [WhileLoop(only_twice(4)).add(sleeps(4))], 20),
    "a loop's values": (lambda: [ForEach("n", slow_values(4, 4)).add(sleeps(4))], 16),
    "a full fan-out": (
        lambda: [ParallelForEach("n", "ab", concurrency=1).add(sleeps(4)).add(sleeps(4))],
        16,
    ),
    "with_timeout": (lambda: [with_timeout(math.inf, sleeps(900)), sleeps(4)], 904),
    "attempts in with_timeout": (
        lambda: [
            TryCatch().add(with_timeout(99, retry(flaky(9), on=OSError, backoff=0))).do_catch()
        ],
        27,
    ),
    "background steps": (lambda: [background(sleeps(99)), sleeps(4), sleeps(4)], 8),
    "a wiretap": (lambda: [wiretap(sleeps(12)), sleeps(4), sleeps(4)], 12),
    "a chain that a step runs": (lambda: [CommandExecutor(sleeps(4), sleeps(4)).run], 8),
}


@pytest.mark.parametrize("case", IN_TIME)
async def test_each_wait_has_the_watchdogs_time_afresh(case):
    steps, seconds = IN_TIME[case]
    assert await ending_of(*steps()) == (seconds, None)


HANGS = {
    "a step": ([sleeps(4), sleeps(9)], 9, "job > step 2 (nap)"),
    "a tie": ([sleeps(5), nothing], 5, "job > step 1 (nap)"),
    "a branch beside a busy one": (
        [Parallel(ForEach("n", range(99)).add(sleeps(1)), sleeps(9))],
        5,
        "job > step 1 (parallel) > step 2 (nap)",
    ),
    "a predicate": ([sleeps(1), Choice().when(sleeps(9))], 6, "job > step 2 (choice)"),
    "a loop's value": ([ForEach("n", slow_values(1, 9))], 6, "job > step 1 (for n)"),
    "a fan-out's value": (
        [ParallelForEach("n", slow_values(1, 9)).add(with_timeout(99, sleeps(50)))],
        6,
        "job > step 1 (for n)",
    ),
    "a pass": (
        [ParallelForEach("n", [1, 9]).add(lambda ctx: trio.sleep(ctx["n"]), name="wait")],
        5,
        "job > step 1 (for n) > pass 2 > step 1 (wait)",
    ),
    "a block in with_timeout": (
        [with_timeout(99, CommandExecutor(sleeps(9), name="inner"))],
        5,
        "job > step 1 (inner) > step 1 (nap)",
    ),
    "an attempt": ([retry(sleeps(9), on=Exception)], 5, "job > step 1 (nap)"),
    "the last wiretap": ([wiretap(sleeps(99)), sleeps(1)], 6, "the wait for its last wiretaps"),
}


@pytest.mark.parametrize("case", HANGS)
async def test_the_watchdog_names_what_hung(case):
    steps, seconds, path = HANGS[case]
    assert await ending_of(*steps) == (seconds, path)


async def test_a_step_that_blocks_for_too_long_is_the_last(clock, log):
    assert await ending_of(lambda _: clock.jump(4), lambda _: clock.jump(6), log) == (
        10,
        "job > step 2 (<lambda>)",
    )
    assert log == []


async def test_a_hang_is_rolled_back_but_not_caught_and_slow_cleanup_draws_no_warning(log):
    block = TryCatch().add(sleeps(9)).do_rollback().add(lambda _: log.work("rollback", 4))
    block.do_catch().add(lambda _: log("catch")).do_finally().add(lambda _: log.work("finally", 4))
    assert (await ending_of(block))[0] == 13
    assert log == [("rollback", 5), ("finally", 9)]


async def test_cleanup_excuses_a_plain_command_too_and_those_around_it():
    chain = CommandExecutor(TryCatch().add(sleeps(9)).do_finally().add(sleeps(0.4)))
    async with open_processor(watchdog=1) as processor:
        with pytest.raises(CommandTimeoutError):
            async with processor.exclusive(watchdog=1):
                await processor.run(chain.run, watchdog=9)
    assert trio.current_time() == 1.4


@pytest.mark.parametrize(
    ("step", "warns_at"),
    [
        (lambda _: stubborn(20), 5.1),
        (TryCatch(2).add(sleeps(9)).do_finally().add(lambda _: stubborn(20)), 7.1),
    ],
)
async def test_a_step_or_a_cleanup_that_cannot_be_stopped_is_still_reported(caplog, step, warns_at):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(ending_of, step)
        await trio.sleep(warns_at - 0.01)
        assert caplog.messages == []
        await trio.sleep(0.02)
        assert "ignores its watchdog" in caplog.text


async def test_nested_commands_do_not_feed_the_watchdog():
    async def chatter(ctx):
        while True:
            await processor.run(trio.sleep, 1.5)

    async with open_processor(watchdog=5) as processor:
        with pytest.raises(CommandTimeoutError, match="chatter"):
            await processor.run(CommandExecutor(chatter).command())
    assert trio.current_time() == 5


async def beat(ctx):
    for _ in range(5):
        await trio.sleep(3)
        current_command().reset_watchdog()


async def test_a_heartbeat_feeds_its_own_step_and_not_the_next_branch():
    assert await ending_of(beat) == (15, None)
    assert await ending_of(Parallel(beat, sleeps(9))) == (
        20,
        "job > step 1 (parallel) > step 2 (nap)",
    )


async def test_a_heartbeat_from_the_background_feeds_every_step():
    assert await ending_of(background(beat), Parallel(sleeps(19), sleeps(18))) == (19, None)


@pytest.mark.parametrize("seconds", [1, 7])
@pytest.mark.parametrize("how", ["method", "attribute"])
async def test_a_new_interval_is_for_each_step_from_then_on(how, seconds):
    def change(ctx):
        job = current_command()
        job.reset_watchdog(seconds) if how == "method" else setattr(job, "watchdog", seconds)

    ending = await ending_of(change, sleeps(seconds - 0.5), sleeps(9))
    assert ending == (2 * seconds - 0.5, "job > step 3 (nap)")


async def test_time_limit_bounds_the_whole_with_its_pauses():
    ending = await ending_of(sleeps(4), lambda _: current_command().pause(), nothing, time_limit=60)
    assert ending == (60, "command 'job' passed its time_limit of 60 s")


async def test_a_paused_command_keeps_its_turn_and_is_not_watched(log):
    chain = CommandExecutor(sleeps(2), sleeps(4), sleeps(4), name="job")
    async with open_processor(watchdog=5) as processor:
        job = await processor.enqueue(chain.command())
        await processor.enqueue(log.work, "next")
        await trio.sleep(1)
        job.pause()
        assert (job.position, job.deadline) == (("job > step 1 (nap)",), 5)
        await job.wait_paused()
        assert (job.position, job.deadline) == (("job > step 2 (nap)",), math.inf)
        await trio.sleep_until(100)
        job.resume()
        await trio.sleep(1)
        job.skip()
        assert await job.wait() is State.FINISHED
    assert log == [("next", 105)]


async def test_it_can_be_steered_while_it_is_queued(log):
    async with open_processor(watchdog=5) as processor:
        await processor.enqueue(trio.sleep, 3)
        job = await processor.enqueue(CommandExecutor(lambda _: log("first")).command())
        job.skip()
        job.pause()
        await job.wait_paused()
        assert (trio.current_time(), job.position) == (0, ())
        await trio.sleep(50)
        assert job.position == ("executor > step 1 (<lambda>)",)
        job.resume()
    assert log == [("first", 50)]


@pytest.mark.parametrize(("pause_at", "ends_at"), [(0, 0), (1, 3), (4, 7)])
async def test_a_closing_processor_cancels_it_once_a_pause_holds_it(log, pause_at, ends_at):
    block = TryCatch().add(sleeps(3)).add(sleeps(4)).add(sleeps(1)).do_rollback().add(log)

    async def pause():
        await trio.sleep(pause_at)
        job.pause()

    job = CommandExecutor(block).command()
    if not pause_at:
        job.pause()
    async with trio.open_nursery() as nursery, open_processor(watchdog=5) as processor:
        await processor.enqueue(job)
        nursery.start_soon(pause)
    assert [time for _, time in log] == [ends_at] * bool(pause_at)
    with pytest.raises(CommandCancelled, match="its processor closed"):
        job.unwrap()
    assert trio.current_time() == ends_at


async def test_a_pause_in_the_last_step_does_not_cancel_a_closing_command():
    chain = CommandExecutor(wiretap(sleeps(2)), lambda _: current_command().pause())
    async with open_processor(watchdog=5) as processor:
        job = await processor.enqueue(chain.command())
    assert job.state is State.FINISHED


STOPS = {
    "cancel": (lambda processor, job: job.cancel(), CommandCancelled),
    "halt": (lambda processor, job: processor.halt(), Halted),
    "interrupt": (lambda processor, job: job.context.interrupt(), CommandCancelled),
}


@pytest.mark.parametrize("when", ["queued", "waiting", "paused", "in a plain step"])
@pytest.mark.parametrize("how", STOPS)
async def test_each_stop_ends_it_cancelled_with_nothing_logged(log, how, when):
    def stop(ctx=None):
        STOPS[how][0](processor, job)

    first = {"in a plain step": stop, "paused": lambda _: job.pause()}.get(when, sleeps(2))
    block = TryCatch().add(first).add(lambda _: log("too far"))
    block.do_rollback().add(lambda _: processor.run(log.work, "rollback", urgent=True))
    job = CommandExecutor(block).command()
    async with open_processor(watchdog=5) as processor:
        processor.enqueue_nowait(job)
        if when in ("waiting", "paused"):
            await trio.sleep(1)
        if when != "in a plain step":
            stop()
        assert await job.wait() is State.CANCELLED
    assert log.names == ([] if when == "queued" else ["rollback"])
    with pytest.raises(STOPS[how][1]):
        job.unwrap()


async def test_an_error_is_raised_with_its_path_even_another_runs_interrupt():
    inner = CommandExecutor(lambda ctx: ctx.interrupt())
    async with open_processor(watchdog=5) as processor:
        with pytest.raises(ChainInterrupted) as caught:
            await processor.run(CommandExecutor(inner.run, name="job").command())
        await processor.run(noop)
    assert caught.value.__notes__ == ["in chain job > step 1 (run)"]


def test_another_thread_steers_it_and_can_stop_its_very_next_step():
    def wait_for_the_operator(ctx):
        reached.set()
        assert pressed.wait(60)

    reached, pressed, seen = threading.Event(), threading.Event(), []
    chain = CommandExecutor(in_thread(lambda _: seen.append(1)), wait_for_the_operator, seen.append)
    with ProcessorThread(watchdog=60) as thread:
        job = chain.command()
        job.pause()
        future = thread.submit(job)
        job.resume()
        assert reached.wait(60)
        assert job.position == ("executor > step 2 (wait_for_the_operator)",)
        job.context.interrupt()
        pressed.set()
        with pytest.raises(CommandCancelled):
            future.result()
        forgotten = chain.command()
        forgotten.pause()
        thread.submit(forgotten)
    assert (seen, forgotten.state) == ([1], State.CANCELLED)


async def test_time_that_other_branches_take_is_not_counted_against_a_step(clock):
    busy = ForEach("n", range(50)).add(lambda _: clock.jump(0.25))
    assert await ending_of(Parallel(*[busy] * 8)) == (100, None)


async def test_a_listener_can_set_the_interval_as_it_starts():
    job = CommandExecutor(sleeps(7)).command()
    job.add_listener(lambda _: job.reset_watchdog(8))
    async with open_processor(watchdog=5) as processor:
        await processor.run(job)


async def test_cleanup_excuses_the_commands_around_it_on_other_processors():
    chain = CommandExecutor(TryCatch().add(sleeps(9)).do_rollback().add(sleeps(0.4)))
    async with open_processor(watchdog=50) as first, open_processor(watchdog=50) as second:
        with pytest.raises(CommandTimeoutError):
            async with reserve(first, second, watchdog=1):
                await first.run(chain.command())
    assert trio.current_time() == 1.4


async def test_an_overnight_run_keeps_none_of_its_cancelled_cleanups():
    block = TryCatch().add(sleeps(9)).do_finally().add(nothing)
    loop = ForEach("n", range(100)).add(Race(block, sleeps(1)))
    async with open_processor(watchdog=5) as processor:
        await processor.enqueue(CommandExecutor(loop).command())
        await trio.sleep(90.5)
        assert [len(ends) for ends in processor._scheduler.deadlines._excuses.values()] == [1]


@pytest.mark.parametrize("place", [Parallel, wiretap, lambda step: TryCatch().add(step).do_catch()])
@pytest.mark.parametrize("seed", range(4))
async def test_a_halt_logs_nothing_whatever_waits_for_a_nested_command(place, seed):
    async def nested(ctx):
        await (other if seed % 2 else processor).run(trio.sleep, 3)

    async with open_processor(watchdog=5) as processor, open_processor(watchdog=5) as other:
        other.pause()
        job = await processor.enqueue(CommandExecutor(Parallel(*[place(nested)] * 2)).command())
        await trio.sleep(1)
        processor.halt()
        other.halt()
        assert await job.wait() is State.CANCELLED


async def test_each_use_from_a_pool_is_a_new_run():
    chain = CommandExecutor().add(lambda ctx: ctx["n"] + 1, store_as="n")
    pool = CommandPool(lambda: chain.command({"n": 0}), 1)
    async with open_processor(watchdog=5) as processor:
        for _ in range(2):
            job = await pool.acquire()
            assert (await processor.run(job))["n"] == 1
            job.pause()
            pool.release(job)


async def test_its_scope_is_freed_without_the_garbage_collector():
    class Data:
        pass

    gc.disable()
    try:
        async with open_processor(watchdog=5) as processor:
            chain = CommandExecutor().add(lambda _: Data(), store_as="data")
            data = weakref.ref((await processor.run(chain.command()))["data"])
        assert data() is None
    finally:
        gc.enable()


async def test_another_thread_can_enqueue_it():
    job = CommandExecutor().add(lambda ctx: ctx["n"] + 1, store_as="n").command({"n": 0})
    async with open_processor(watchdog=5) as processor:
        future = await trio.to_thread.run_sync(processor.enqueue_from_thread, job)
    assert future.result(0) is job.context and job.context["n"] == 1


async def test_requests_do_not_feed_the_watchdog():
    async def chatter(ctx):
        for _ in range(9):
            await device.request(b"?")
            await trio.sleep(1.5)

    fake = FakeDevice(bytes.upper, lines := Delimited(b"\n"))
    async with open_device(fake.connect, lines, watchdog=5, gap=0) as device:
        with pytest.raises(CommandTimeoutError, match="chatter"):
            await device.processor.run(CommandExecutor(chatter).command())
        assert (trio.current_time(), len(fake.received)) == (5, 4)


async def test_a_hang_in_with_timeout_is_retried_and_caught(log):
    hang = with_timeout(8, lambda _: log.work("attempt", 99))
    block = TryCatch().add(retry(hang, on=CommandTimeoutError, attempts=2, backoff=1))
    assert await ending_of(block.do_catch().add(lambda _: log("catch"))) == (17, None)
    assert log == [("attempt", 0), ("attempt", 9), ("catch", 17)]


async def test_cleanup_that_outlasts_the_watchdog_leaves_it_cancelled_and_logs_nothing():
    block = TryCatch().add(sleeps(3)).do_rollback().add(sleeps(20)).do_finally().add(sleeps(20))
    async with open_processor(watchdog=5) as processor:
        job = await processor.enqueue(CommandExecutor(block).command())
        await trio.sleep(1)
        job.cancel()
        assert (await job.wait(), trio.current_time()) == (State.CANCELLED, 41)


async def test_a_rollback_that_hangs_after_an_error_meets_the_watchdog_and_then_its_limit(caplog):
    block = TryCatch(7).add(lambda _: fail(OSError(), 1)).do_rollback().add(sleeps(99))
    assert await ending_of(block) == (13, "job > step 1 (try) > rollback > step 1 (nap)")
    assert "a rollback block passed its cleanup_timeout of 7 s" in caplog.messages


async def test_time_limit_rolls_it_back(log):
    block = (
        TryCatch().add(sleeps(4)).add(sleeps(4)).do_rollback().add(lambda _: log.work("undo", 2))
    )
    assert await ending_of(block, time_limit=6) == (8, "command 'job' passed its time_limit of 6 s")
    assert log == [("undo", 6)]


async def test_a_closing_processor_cancels_it_though_another_branch_would_wait_for_ever():
    abort_button = with_timeout(math.inf, lambda _: trio.sleep_forever())
    job = CommandExecutor(Race(CommandExecutor(sleeps(2), sleeps(2)), abort_button)).command()
    async with open_processor(watchdog=5) as processor:
        await processor.enqueue(job)
        await trio.sleep(1)
        job.pause()
    assert (job.state, trio.current_time()) == (State.CANCELLED, 2)


@pytest.mark.parametrize("is_nested", [False, True])
async def test_the_cleanup_of_a_background_step_is_not_watched(is_nested):
    slow_to_stop = TryCatch().add(sleeps(99)).do_finally().add(sleeps(3)).add(sleeps(3))
    steps = background(slow_to_stop), sleeps(1)
    assert await ending_of(*([CommandExecutor(*steps)] if is_nested else steps)) == (7, None)
