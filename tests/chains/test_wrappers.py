import itertools
import logging
import os
import queue
import threading
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import pytest
import trio

from tests.helpers import fail, logged_errors, stubborn
from trio_commands import CommandCancelled, CommandTimeoutError, open_queue
from trio_commands.chains import (
    CommandExecutor,
    Parallel,
    TryCatch,
    background,
    conditional,
    current_context,
    from_future,
    in_executor,
    in_thread,
    logged,
    manual,
    on_event_queue,
    retry,
    wiretap,
    with_timeout,
)


async def value_of(step, **context):
    return (await CommandExecutor().add(step, store_as="value").run(context))["value"]


def where(ctx):
    ctx["wrote"] = True
    return os.getpid(), threading.get_ident(), current_context()["n"]


def test_wrappers_keep_the_name():
    step = wiretap(
        background(retry(with_timeout(1, conditional(len, in_thread(where))), on=OSError))
    )
    assert step.__name__ == "where"


async def test_with_timeout():
    assert await value_of(with_timeout(2, lambda _: stubborn(1, "in time"))) == "in time"
    for slow in (lambda _: trio.sleep(9), lambda _: stubborn(2)):
        with pytest.raises(CommandTimeoutError, match="timeout of 1 s") as caught:
            await value_of(with_timeout(1, slow))
    assert (trio.current_time(), caught.value.command) == (4, None)


async def test_conditional(log):
    assert await value_of(conditional(lambda _: stubborn(1, True), lambda _: "yes")) == "yes"
    assert await value_of(conditional(len, log, lambda _: "no")) == "no"
    assert await value_of(conditional(len, log)) is None
    with trio.move_on_after(1):
        await value_of(conditional(lambda _: stubborn(2, True), log))
    assert log == []


async def test_logged(caplog):
    caplog.set_level(logging.INFO)
    await value_of(logged("warm up", lambda _: trio.sleep(2)))
    with pytest.raises(OSError, match=r"step 1 \(erase\)"):
        await value_of(logged("erase", lambda _: fail(OSError())))
    assert caplog.messages == [
        "step 'warm up' started",
        "step 'warm up' finished after 2.000 s",
        "step 'erase' started",
        "step 'erase' failed after 0.000 s",
    ]


@pytest.mark.parametrize(
    ("error", "times"),
    [(OSError(), [0, 1, 3]), (KeyError(), [0]), (CommandCancelled("x"), [0])],
)
@pytest.mark.parametrize("around", [CommandExecutor, Parallel])
async def test_retry(log, error, times, around):
    step = around(lambda _: log("attempt") or fail(error))
    with pytest.raises((type(error), ExceptionGroup)):
        await value_of(retry(step, on=(OSError, CommandCancelled), backoff=1))
    assert [time for _, time in log] == times


async def test_retry_returns_a_success_and_logs_what_cancellation_drops(caplog):
    results = iter([OSError(), "ok", error := OSError()])
    step = retry(lambda _: stubborn(0, next(results)), on=OSError, backoff=2)
    assert await value_of(step) == "ok"
    with trio.move_on_after(1):
        await value_of(step)
    assert logged_errors(caplog) == [error]


async def test_a_wiretap_has_a_snapshot_and_the_outermost_run_waits_for_it(log, caplog):
    async def tap(ctx):
        await trio.sleep(2)
        log(current_context()["n"])
        raise OSError

    inner = CommandExecutor(wiretap(tap))
    chain = CommandExecutor(inner, lambda ctx: ctx.set("n", 2), lambda _: fail(KeyError(), 1))
    with pytest.raises(KeyError):
        await chain.run({"n": 1})
    assert log == [(1, 2)]
    [error] = logged_errors(caplog)
    assert error.__notes__ == ["in chain executor > step 1 (executor) > step 1 (tap) > wiretap"]


async def test_background_lasts_as_long_as_its_executor(log):
    async def keep_alive(ctx):
        while True:
            await log.work("beat", 2)

    inner = CommandExecutor(background(keep_alive), lambda _: log.work("work", 3))
    await CommandExecutor(inner, lambda _: trio.sleep(9)).run()
    assert log == [("beat", 0), ("work", 0), ("beat", 2)]


async def test_a_background_failure_fails_the_executor_in_a_group():
    with pytest.RaisesGroup(OSError):
        await CommandExecutor(
            background(lambda _: fail(OSError(), 1)), lambda _: trio.sleep(9)
        ).run()
    assert trio.current_time() == 1


async def test_from_future(log):
    done, failed, cancelled, never = (Future() for _ in range(4))
    done.set_result(1)
    failed.set_exception(OSError())
    cancelled.cancel()
    assert await value_of(from_future(done)) == await value_of(from_future(lambda _: done)) == 1
    for source, kind in ((failed, OSError), (cancelled, CommandCancelled), (len, TypeError)):
        with pytest.raises(kind):
            await value_of(from_future(source))
    with trio.move_on_after(1):
        await value_of(from_future(never))
    assert not never.cancelled()
    async with open_queue() as processor:
        assert await value_of(from_future(processor.enqueue_nowait(log.work, "a", 1))) == "a"
        assert await value_of(from_future(lambda _: processor.enqueue(log.work, "b"))) == "b"


@pytest.fixture(params=["in_thread", "in_executor", "on_event_queue"])
def offload(request):
    with ThreadPoolExecutor(1) as pool:
        yield {
            "in_thread": in_thread,
            "in_executor": lambda step: in_executor(pool, step),
            "on_event_queue": lambda step: on_event_queue(pool.submit, step),
        }[request.param]


@pytest.mark.real_time
async def test_offloaded_steps_share_the_scope(offload):
    scope = await CommandExecutor().add(offload(where), store_as="where").run({"n": 1})
    pid, thread, n = scope["where"]
    assert (pid, n, scope["wrote"]) == (os.getpid(), 1, True) and thread != threading.get_ident()
    answer = manual(lambda _, chain: chain.next(threading.get_ident()))
    assert await value_of(offload(answer)) != threading.get_ident()


@pytest.mark.real_time
async def test_started_work_is_waited_for_and_its_error_is_not_lost(offload, caplog):
    def work(ctx):
        trio.from_thread.run_sync(scope.cancel, trio_token=token)
        threading.Event().wait(0.02)
        raise error

    error, raised, token = OSError(), [], trio.lowlevel.current_trio_token()
    with trio.CancelScope() as scope:
        try:
            await value_of(offload(work))
        except OSError as caught:
            raised.append(caught)
    assert raised + logged_errors(caplog) == [error]


async def test_work_that_has_not_started_is_withdrawn(log):
    posted = queue.SimpleQueue()
    with trio.move_on_after(1):
        await value_of(on_event_queue(posted.put, log))
    posted.get_nowait()()
    assert log == []


@pytest.mark.real_time
async def test_a_process_pool_gets_a_snapshot():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        chain = CommandExecutor().add(in_executor(pool, where), store_as="where")
        scope = await chain.run({"n": 1})
        assert scope["where"][0] != os.getpid() and scope["where"][2] == 1 and "wrote" not in scope
        with pytest.raises(KeyError):
            await chain.run()


async def test_polling_a_future_leaves_one_callback():
    future = Future()
    for _ in range(50):
        with trio.move_on_after(1):
            await value_of(from_future(future))
    assert len(future._done_callbacks) == 1


async def test_a_coroutine_made_off_the_trio_thread_is_refused():
    with pytest.raises(TypeError, match="gave a coroutine"):
        await value_of(on_event_queue(lambda fn: fn(), lambda _: trio.sleep(1)))


@pytest.mark.real_time
async def test_a_wiretap_in_a_thread_uses_its_limiter_and_is_waited_for():
    limiter, seen = trio.CapacityLimiter(1), []
    tap = in_thread(lambda ctx: seen.append((ctx["n"], limiter.borrowed_tokens)), limiter=limiter)
    await CommandExecutor(wiretap(tap), lambda ctx: ctx.set("n", 2)).run({"n": 1})
    assert seen == [(1, 1)]


@pytest.mark.real_time
@pytest.mark.parametrize("kind", ["plain", "manual"])
async def test_a_finally_block_does_not_wait_for_an_abandoned_thread(kind):
    def prompt(ctx, chain=None):
        trio.from_thread.run_sync(scope.cancel)
        enter.wait(60)
        seen.append("answered")

    enter, seen = threading.Event(), []
    step = in_thread(manual(prompt) if kind == "manual" else prompt, abandon_on_cancel=True)
    block = TryCatch().add(step).do_finally().add(lambda _: seen.append("off"))
    with trio.CancelScope() as scope:
        await CommandExecutor(block).run()
    assert seen == ["off"]
    enter.set()
    with pytest.raises(TypeError, match="abandon_on_cancel must be True or False"):
        in_thread(prompt, abandon_on_cancel="yes")


async def waits_between(**options):
    def step(ctx):
        times.append(trio.current_time())
        raise OSError

    times = []
    with pytest.raises(OSError):
        await CommandExecutor(retry(step, on=OSError, **options)).run()
    return [later - earlier for earlier, later in itertools.pairwise(times)]


async def test_the_doubling_stops_at_max_backoff_or_at_a_longer_backoff():
    assert await waits_between(attempts=9, backoff=1) == [1, 2, 4, 8, 16, 32, 60, 60]
    assert await waits_between(attempts=4, backoff=2, max_backoff=3) == [2, 3, 3]
    assert await waits_between(attempts=3, backoff=90) == [90, 90]


async def test_jitter_adds_up_to_that_much_to_each_wait():
    waits = await waits_between(attempts=200, backoff=1, max_backoff=1, jitter=2)
    assert 1 <= min(waits) < 1.5 and 2.5 < max(waits) <= 3


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (OSError(5, "busy"), 3),
        (OSError(2, "gone"), 1),
        (ExceptionGroup("", [OSError(5, "busy"), OSError(5, "busy")]), 3),
        (ExceptionGroup("", [OSError(5, "busy"), OSError(2, "gone")]), 1),
    ],
)
async def test_a_function_can_say_what_to_retry(log, error, attempts):
    step = retry(lambda _: log("try") or fail(error), on=lambda error: error.errno == 5)
    with pytest.raises(type(error)):
        await CommandExecutor(step).run()
    assert len(log) == attempts


@pytest.mark.parametrize(
    "options",
    [{"on": fail}, {"on": lambda: True}, {"jitter": float("inf")}, {"max_backoff": -1}],
)
def test_retry_refuses_what_could_not_work(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        retry(len, **{"on": OSError, **options})
