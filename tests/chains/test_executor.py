"""Steps, scopes, failures and runs."""

import pickle
import traceback
import tracemalloc
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from tests.helpers import fail, logged_errors, stubborn
from trio_commands import CommandCancelled, open_processor
from trio_commands.chains import (
    ChainInterrupted,
    CommandExecutor,
    Context,
    ForEach,
    Parallel,
    TryCatch,
    WhileLoop,
    current_context,
    manual,
    pipeline_builder,
    queue_builder,
    wiretap,
    with_timeout,
)


def raises(error):
    def explode(ctx):
        raise error

    return explode


def test_a_context_reads_outwards_and_writes_in_place():
    outer = Context({"a": 1, "b": 2})
    inner = outer._child()
    inner.set("b", 3)
    assert (dict(inner), len(inner), inner.get("c", 0), outer["b"]) == ({"a": 1, "b": 3}, 2, 0, 2)
    assert repr(pickle.loads(pickle.dumps(inner))) == "Context({'a': 1, 'b': 3})"
    assert inner.require("a", int) == 1
    with pytest.raises(TypeError, match="must be <class 'str'>"):
        inner.require("a", str)
    with pytest.raises(KeyError, match="store_as"):
        inner.require("c", int)
    with pytest.raises(KeyError, match="outer scope"):
        del inner["a"]
    inner.clear()
    assert inner == outer
    for outside_a_chain in (inner.interrupt, current_context):
        with pytest.raises(RuntimeError):
            outside_a_chain()
    with pytest.raises(TypeError, match="mapping"):
        Context([1])


@pytest.mark.parametrize("kind", [dict, Context])
async def test_a_run_has_its_own_scope_and_a_nested_executor_another(kind):
    async def helper():
        return current_context()["a"]

    inner = CommandExecutor(lambda ctx: ctx.set("a", 3)).add(lambda _: helper(), store_as="seen")
    chain = CommandExecutor(lambda ctx: ctx.set("a", 2)).add(inner, store_as="inner")
    scope = await chain.run(given := kind({"a": 1}))
    assert (given, scope["a"], scope["inner"]["seen"], "seen" in scope) == ({"a": 1}, 2, 3, False)
    assert (await inner(Context()))["seen"] == 3
    with assert_checkpoints():
        await CommandExecutor().run()


async def test_any_awaitable_is_awaited():
    class Later:
        def __await__(self):
            return stubborn(1, "value").__await__()

    assert (await CommandExecutor().add(lambda _: Later(), store_as="x").run())["x"] == "value"


async def test_one_chain_runs_twice_at_once_and_again_with_no_state_shared(log):
    def add_one(ctx, chain):
        chain.add(lambda ctx: log.work((ctx["who"], ctx["n"]), 1))
        chain.next()

    chain = pipeline_builder().loop(ForEach("n", range(2))).exec(manual(add_one)).end().build()
    async with trio.open_nursery() as nursery:
        for who in "ab":
            nursery.start_soon(chain.run, {"who": who})
    await chain.run({"who": "c"})
    assert sorted(log) == [((w, n), n + 2 * (w == "c")) for w in "abc" for n in (0, 1)]


async def test_a_chain_as_one_command_nests_its_commands(log):
    async with open_processor(watchdog=5) as processor:
        step = lambda _: processor.run(log.work, "nested", 1)  # noqa: E731
        processor.enqueue_nowait(CommandExecutor(step, Parallel(step, step)).run, {})
        processor.enqueue_nowait(log.work, "next")
    assert log == [("nested", 0), ("nested", 1), ("nested", 2), ("next", 3)]


async def test_a_manual_step_ends_when_it_has_returned_and_answered(log, caplog):
    chains = []

    async def step(ctx, chain):
        chains.append(chain)
        chain.next("first")
        chain.next("second")
        chain.fail(OSError())
        chain.add(lambda _: log("too late"))
        await fail(KeyError(), after=1)

    def stale(ctx, chain):
        chains[0].next()
        chains.append(chain)

    chain = CommandExecutor().add(manual(step), store_as="x").add(manual(stale))
    with pytest.raises(TypeError, match="takes an exception object"):
        async with chain.open_run() as run:
            await trio.sleep(5)
            assert repr(run) == "<ChainRun 'executor': at step 2 (stale)>"
            chains[1].fail("oops")
    assert (run.context["x"], log, trio.current_time()) == ("first", [], 5)
    assert [type(error) for error in logged_errors(caplog)] == [KeyError]
    assert repr(run) == "<ChainRun 'executor': ended with TypeError>"


async def test_a_manual_failure_that_cancellation_overtakes_is_logged(caplog):
    async def step(ctx, chain):
        chain.fail(error)
        await trio.sleep_forever()

    error = OSError()
    with trio.move_on_after(1):
        await CommandExecutor(manual(step)).run()
    assert logged_errors(caplog) == [error]


@dataclass(frozen=True)
class Frozen(Exception):
    pass


@pytest.mark.parametrize("error", [OSError(), Frozen(), ExceptionGroup("own", [OSError()])])
async def test_a_failure_is_the_users_own_with_a_path_and_a_short_traceback(error):
    def write(ctx):
        if ctx["block"] == "b":
            raise error

    path = "in chain flash > step 2 (upload) > step 1 (for block) > pass 2 > step 3 (write)"
    loop = ForEach("block", "ab").add(len).add(len).add(write)
    chain = CommandExecutor(len, CommandExecutor(loop, name="upload"), name="flash")
    for _ in range(20):  # One exception object, raised again and again.
        try:
            await chain.run()
        except Exception as caught:
            assert caught is error
        frames = traceback.extract_tb(error.__traceback__)
        assert len(frames) <= 4 and frames[-1].name == "write"
        error.with_traceback(None)
        assert error.__notes__ == [path]


async def test_handlers_run_before_a_catch_and_the_error_goes_on(log):
    block = (
        TryCatch().on_failure(lambda e: log.work(("handler", e))).add(raises(error := OSError()))
    )
    block.do_catch(OSError, store_as="e").add(lambda _: log("catch")).add(lambda c: fail(c["e"]))
    with pytest.raises(OSError):
        await CommandExecutor(block).on_failure(lambda e: log(("outer", e))).run()
    assert log.names == [("handler", error), "catch", ("outer", error)]
    assert error.__notes__ == ["in chain executor > step 1 (try) > step 1 (explode)"]


async def test_a_handler_can_replace_the_error_and_a_manual_one_can_swallow_it(log):
    def decide(error, chain):
        chain.next() if isinstance(error, OSError) else chain.fail(KeyError())

    chain = CommandExecutor(
        raises(OSError()), lambda _: log("went on"), raises(first := IndexError())
    )
    with pytest.raises(KeyError) as caught:
        await chain.on_failure(manual(decide)).run()
    assert (log.names, caught.value.__context__) == (["went on"], first)
    with pytest.raises(ZeroDivisionError):
        await CommandExecutor(raises(OSError())).on_failure(lambda _: 1 / 0).run()


async def test_runs_of_a_consuming_executor_share_its_steps(log):
    builder = queue_builder()
    for n in range(4):
        builder.exec(lambda _, n=n: log.work(n, 1))
    queue = builder.build()
    with trio.move_on_after(0.5):
        await queue.run()
    async with queue.open_run(), queue.open_run():
        pass
    await queue.run()
    assert log == [(0, 0), (1, 0.5), (2, 0.5), (3, 1.5)]


@pytest.mark.parametrize("consume", [False, True])
async def test_a_continuous_run_takes_steps_in_the_order_they_were_added(log, consume):
    executor = CommandExecutor(lambda _: log.work("first", 1), consume=consume)
    async with executor.open_continuous() as run:
        await run.wait_idle()
        assert (trio.current_time(), run.done, "waiting" in repr(run)) == (1, False, True)
        run.add(lambda _: log.work("a", 1), store_as="a")
        executor.add(lambda _: log.work("b", 1))
        run.add(lambda _: log.work("c", 1))
    assert log == [("first", 0), ("a", 1), ("b", 2), ("c", 3)]
    assert run.done and (await run.wait())["a"] == "a"
    with pytest.raises(trio.ClosedResourceError):
        run.add(len)
    await executor.run()
    assert log.names[4:] == ([] if consume else ["first", "b"])


async def test_a_continuous_run_stays_flat_in_memory():
    """The benchmark's soak feeds it a million."""
    async with CommandExecutor().open_continuous() as run:
        tracemalloc.start()
        for _ in range(200):
            for _ in range(100):
                run.add(lambda ctx: None)
            await run.wait_idle()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert size < 50_000


async def test_a_failure_in_the_background_cancels_the_body_and_comes_out_bare(nursery, log):
    async def outsider():
        await run.wait_idle()
        with pytest.raises(OSError):
            await run.wait()
        log("told")

    with pytest.raises(OSError):
        async with CommandExecutor(lambda _: fail(OSError(), 1)).open_continuous() as run:
            nursery.start_soon(outsider)
            await trio.sleep_forever()
    await wait_all_tasks_blocked()
    assert log == [("told", 1)]


async def test_an_error_in_the_body_cancels_the_run_and_comes_out_bare(log):
    block = TryCatch().add(lambda _: trio.sleep_forever()).do_finally().add(lambda _: log("clean"))
    with pytest.raises(OSError):
        async with CommandExecutor(block).open_run():
            await fail(OSError(), 1)
    assert log == [("clean", 1)]


async def test_waiting_for_a_run_from_its_own_step_is_refused():
    with pytest.raises(RuntimeError, match="deadlock"):
        async with CommandExecutor().open_continuous() as run:
            run.add(lambda _: run.wait_idle())


async def test_interrupt_skips_handlers_and_catches_but_not_finally(log, caplog):
    def stop(ctx):
        ctx.interrupt()
        raise error

    error = OSError()
    block = TryCatch().add(CommandExecutor(stop)).on_failure(log).do_catch().add(log)
    block.do_finally().add(lambda _: log.work("finally", 1))
    with pytest.raises(ChainInterrupted, match="'job' was interrupted") as caught:
        await CommandExecutor(block, log, name="job").run()
    assert (log, logged_errors(caplog), caught.value.command) == ([("finally", 0)], [error], None)


async def test_interrupt_is_the_normal_stop_of_a_continuous_run_only(log):
    executor = CommandExecutor(lambda _: trio.sleep_forever(), log)
    async with executor.open_continuous() as run:
        await trio.sleep(1)
        run.interrupt()
        await run.wait()
    with pytest.raises(ChainInterrupted):
        async with executor.open_run() as run:
            run.interrupt()
    with pytest.raises(ChainInterrupted):
        await CommandExecutor(Context.interrupt, log).run()
    assert (log, trio.current_time()) == ([], 1)


async def test_no_step_starts_after_one_that_waited_out_a_cancellation(log):
    for first in (lambda _: stubborn(2), WhileLoop(lambda _: stubborn(2, True)).add(log)):
        with trio.move_on_after(1) as scope:
            await CommandExecutor(first, log).run()
        assert (scope.cancelled_caught, log) == (True, [])


@pytest.mark.parametrize(("each_takes", "most"), [(0, 128), (0.001, 16)])
async def test_steps_that_never_wait_still_yield_across_nesting(clock, each_takes, most):
    class Watch(trio.abc.Instrument):
        def before_task_step(self, task):
            seen.append(len(done))

    done, seen = [], []
    inner = ForEach("b", range(5)).add(lambda _: done.append(clock.jump(each_takes)))
    trio.lowlevel.add_instrument(Watch())
    await CommandExecutor(ForEach("a", range(200)).add(inner)).run()
    assert most / 2 < max(b - a for a, b in pairwise(seen)) <= most


@pytest.mark.parametrize("body", [[], [len]])
async def test_an_endless_loop_can_be_cancelled(body):
    loop = WhileLoop(lambda _: True)
    for step in body:
        loop.add(step)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(CommandExecutor(loop).run)
        for _ in range(5):
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    assert nursery.cancel_scope.cancelled_caught


async def test_a_stored_scope_can_be_printed_and_pickled():
    scope = await CommandExecutor().add(CommandExecutor(), store_as="inner").run({"a": 1})
    assert repr(scope) == "Context({'a': 1, 'inner': Context({'a': 1, 'inner': Context(...)})})"
    assert pickle.loads(pickle.dumps(scope))["inner"]["a"] == 1


async def test_scopes_that_hold_stored_scopes_can_be_compared():
    chain = CommandExecutor()
    for n in range(30):
        chain.add(CommandExecutor(lambda ctx: ctx.set("b", ctx["a"].pop())), store_as=f"inner {n}")
    first, same, other = [await chain.run({"a": [last] + [0] * 29}) for last in (1, 1, 2)]
    assert first == same != other


def test_scopes_found_unequal_stay_unequal_within_one_comparison():
    class AnyOf(list):
        def __eq__(self, value):
            return value in self

    one, two = Context({"n": 1}), Context({"n": 2})
    assert Context({"a": AnyOf([two, one]), "b": AnyOf([two])}) != Context({"a": one, "b": one})


async def test_a_failure_cancels_the_body_at_once_though_a_wiretap_goes_on(log):
    with pytest.raises(OSError):
        async with CommandExecutor(wiretap(lambda _: trio.sleep(50))).open_continuous() as run:
            try:
                run.add(lambda _: fail(OSError(), 1))
                await run.wait_idle()
                log("went on")
            finally:
                log("left")
    assert (log, trio.current_time()) == ([("left", 1)], 50)


async def test_waiting_for_a_cancelled_run_is_no_success():
    with trio.move_on_after(1):
        async with CommandExecutor(lambda _: trio.sleep_forever()).open_run() as run:
            pass
    with pytest.raises(CommandCancelled):
        await run.wait()


async def test_a_wrapped_manual_handler_still_decides(log):
    chain = CommandExecutor(raises(OSError()), lambda _: log("went on"))
    await chain.on_failure(with_timeout(1, manual(lambda error, chain: chain.next()))).run()
    assert log.names == ["went on"]


async def test_an_executor_called_from_another_task_is_a_run_of_its_own(log):
    inner = CommandExecutor(lambda _: trio.sleep(2), wiretap(lambda _: log("tap")))
    async with open_processor(watchdog=5) as processor:
        await CommandExecutor(partial(processor.enqueue, inner), lambda _: trio.sleep(1)).run()
    assert log == [("tap", 2)]


async def test_an_interrupt_in_a_loops_condition_starts_no_pass(log):
    with pytest.raises(ChainInterrupted):
        await CommandExecutor(WhileLoop(lambda ctx: not ctx.interrupt()).add(log)).run()
    assert log == []
