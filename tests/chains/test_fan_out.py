"""`ParallelForEach`, and the new blocks under `explore`."""

import gc
import itertools
import weakref
from contextlib import suppress

import pytest
import trio

from tests.helpers import fail
from trio_commands import CommandError, State, open_processor
from trio_commands.chains import (
    CommandExecutor,
    Parallel,
    ParallelForEach,
    current_context,
    pipeline_builder,
    retry,
)
from trio_commands.testing import explore


async def wait(ctx):
    assert current_context() is ctx
    await trio.sleep(ctx["n"])
    return trio.current_time()


async def test_scopes_come_in_the_order_of_the_items_and_nothing_is_merged():
    loop = ParallelForEach("n", [5, 1, 2, 1], concurrency=2)
    chain = (
        pipeline_builder().loop(loop, store_as="passes").exec(wait, store_as="end").end().build()
    )
    scope = await chain.run({"n": "outer"})
    assert [(each["n"], each["end"]) for each in scope["passes"]] == [
        (5, 5),
        (1, 1),
        (2, 3),
        (1, 4),
    ]
    assert (scope["n"], "end" in scope) == ("outer", False)


async def test_its_scopes_are_kept_through_wrappers_and_branches():
    branch = retry(ParallelForEach("n", [1]), on=OSError)
    scope = await CommandExecutor().add(Parallel(branch), store_as="all").run()
    assert [each["n"] for each in scope["all"][0]] == [1]


async def test_ten_run_at_once_by_default():
    await CommandExecutor(ParallelForEach("n", [1] * 21).add(wait)).run()
    assert trio.current_time() == 3


@pytest.mark.parametrize("is_async", [False, True])
async def test_items_are_drawn_only_as_places_come_free(log, is_async):
    def plain(ctx):
        for n in (2, 3, 1):
            log(n)
            yield n

    async def awaited(ctx):
        for n in plain(ctx):
            yield n

    loop = ParallelForEach("n", awaited if is_async else plain, concurrency=2)
    await CommandExecutor(loop.add(wait)).run()
    assert log == [(2, 0), (3, 0), (1, 2)]


async def test_endless_items_leave_nothing_behind():
    class Item:
        pass

    def items(ctx):
        for _ in itertools.count():
            alive.add(item := Item())
            yield item

    alive, loop = weakref.WeakSet(), ParallelForEach("item", items).add(lambda _: trio.sleep(1))
    async with CommandExecutor(loop).open_continuous() as run:
        await trio.sleep(50.5)
        gc.collect()
        assert len(alive) == 10
        run.interrupt()


async def test_a_failure_cancels_the_other_passes_and_closes_the_items(log):
    async def items(ctx):
        try:
            for n in (9, 1, 9):
                yield n
        finally:
            log("closed")

    loop = ParallelForEach("n", items, concurrency=2).add(lambda ctx: fail(OSError(), ctx["n"]))
    with pytest.raises(ExceptionGroup) as caught:
        await CommandExecutor(loop, name="job").run()
    [error] = caught.value.exceptions
    assert error.__notes__ == ["in chain job > step 1 (for n) > pass 2 > step 1 (<lambda>)"]
    assert log == [("closed", 1)]


async def test_each_pass_is_a_branch_for_steering():
    loop = ParallelForEach("n", [9, 8, 1, 7], concurrency=3).add(wait).add(lambda _: None, name="b")
    async with CommandExecutor(loop, name="job").open_run() as run:
        await trio.sleep(2)
        assert run.position == tuple(
            f"job > step 1 (for n) > pass {n} > step 1 (wait)" for n in (1, 2, 4)
        )
        run.pause()
        run.skip()
        await run.wait_paused()
        assert [path[-10:] for path in run.position] == ["step 2 (b)"] * 3
        run.resume()
    assert trio.current_time() == 2


async def test_a_pause_holds_the_drawing_of_items(log):
    def items(ctx):
        for n in itertools.count():
            yield log(n) or 1

    async with CommandExecutor(
        ParallelForEach("n", items, concurrency=2).add(wait)
    ).open_continuous() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        await trio.sleep(9)
        assert (log.names, run.position) == ([0, 1], ("executor > step 1 (for n)",))
        run.interrupt()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="concurrency"):
        ParallelForEach("n", [], concurrency=0)
    with pytest.raises(TypeError, match="only once"):
        ParallelForEach("n", iter([]))
    with pytest.raises(TypeError, match="store_as"):
        pipeline_builder().loop(ParallelForEach("n", []), store_as=1)


def test_a_steered_fan_out_is_all_or_nothing_wherever_it_is_cancelled():
    async def scenario(trial):
        async def set_to(version, ctx):
            await trio.sleep(0.5)
            versions[ctx["host"]] = version

        async def operate():
            await trio.sleep(0.5)
            job.pause()
            await job.wait_paused()
            await trio.sleep(9)
            job.resume()

        versions, locks = dict.fromkeys("abc", "old"), []
        builder = pipeline_builder().do_try().exec(locks.append)
        builder.loop(ParallelForEach("host", "abc", concurrency=2)).exec(
            lambda ctx: set_to("new", ctx)
        ).end()
        builder.do_rollback().loop(ParallelForEach("host", "abc")).exec(
            lambda ctx: set_to("old", ctx)
        ).end()
        job = builder.do_finally().exec(lambda _: locks.clear()).end().build().command()
        async with open_processor(watchdog=2) as processor, trio.open_nursery() as nursery:
            nursery.start_soon(operate)
            with trial.cancellable(), suppress(CommandError):
                await processor.run(job)
        assert job.state is not State.WATCHDOG and not locks
        assert len(set(versions.values())) == 1
        assert job.state is not State.FINISHED or versions["a"] == "new"

    assert explore(scenario, runs=120, seed=1) > 60
