"""What the random programs do not reach."""

import pytest
import trio
from trio.lowlevel import currently_ki_protected

from tests.helpers import fail, logged_errors
from trio_commands.chains import (
    CommandExecutor,
    Context,
    ForEach,
    Loop,
    Parallel,
    Race,
    TimedLoop,
    TryCatch,
    background,
    manual,
    pipeline_builder,
    wiretap,
)


async def run(*steps):
    return await CommandExecutor(*steps).run()


async def test_a_loop_of_ones_own_and_async_items(log):
    class Twice(Loop):
        def __init__(self):
            pass

        def values(self, ctx):
            return "ab"

    async def fetch(ctx):
        return [1, 2]

    await run(Twice().add(ForEach("n", fetch).add(lambda ctx: log(ctx["n"]))))
    assert log.names == [1, 2, 1, 2]
    with pytest.raises(NotImplementedError, match="values"):
        await run(Loop("n"))


async def test_an_async_generator_is_closed_when_its_loop_fails(log):
    async def items(ctx):
        try:
            yield 1
        finally:
            log("closed")

    with pytest.raises(OSError):
        await run(ForEach("n", items).add(lambda _: fail(OSError())))
    assert log.names == ["closed"]


async def test_a_timed_loop_tests_before_each_pass(log):
    await run(TimedLoop("cycle", 4).add(lambda ctx: log.work(ctx["cycle"], 2)))
    assert log == [(0, 0), (1, 2)]


@pytest.mark.parametrize(
    ("error", "caught_by"),
    [
        (ConnectionResetError(), ConnectionError),
        (ExceptionGroup("", [BrokenPipeError(), ExceptionGroup("", [TimeoutError()])]), OSError),
        (ExceptionGroup("", [OSError(), KeyError()]), ExceptionGroup),
    ],
)
async def test_the_nearest_catch_runs(error, caught_by):
    block = TryCatch().add(lambda _: fail(error))
    for kind in (ExceptionGroup, OSError, ConnectionError):
        block.do_catch(kind, store_as="error").add(lambda _, kind=kind: kind, store_as="by")
    assert await run(block) == {"error": error, "by": caught_by}


async def test_errors_from_catch_and_finally_keep_the_earlier_as_context():
    first, second, third = OSError(), KeyError(), IndexError()
    block = TryCatch().add(lambda _: fail(first))
    block.do_catch().add(manual(lambda _, chain: chain.fail(second)))
    block.do_finally().add(CommandExecutor(lambda _: fail(third)))
    with pytest.raises(IndexError):
        await run(block)
    assert (third.__context__, second.__context__, first.__context__) == (second, first, None)


@pytest.mark.parametrize(
    ("body_takes", "cancel_at", "ends_at"), [(9, 1, 4), (1, 6, 9), (1, 99, 21)]
)
async def test_cleanup_has_its_time_from_the_cancellation(body_takes, cancel_at, ends_at, caplog):
    block = TryCatch(cleanup_timeout=3).add(lambda _: trio.sleep(body_takes))
    with trio.move_on_after(cancel_at) as scope:
        await run(block.do_finally().add(lambda _: trio.sleep(20)))
    assert trio.current_time() == ends_at
    assert scope.cancelled_caught == ("cleanup_timeout of 3 s" in caplog.text) == (cancel_at < 99)


async def test_an_error_in_cleanup_is_logged_and_the_cancellation_goes_on(caplog):
    block = TryCatch().add(lambda _: trio.sleep(9)).do_finally().add(lambda _: fail(OSError(), 1))
    with trio.move_on_after(1) as scope:
        await run(block)
    assert scope.cancelled_caught and [type(e) for e in logged_errors(caplog)] == [OSError]


@pytest.mark.parametrize("around", [CommandExecutor, Parallel, background])
async def test_ctrl_c_is_not_caught_runs_finally_and_comes_out_bare(log, around):
    block = TryCatch().add(lambda _: log(currently_ki_protected()))
    block.add(around(lambda _: fail(KeyboardInterrupt()))).add(lambda _: trio.sleep(1))
    block.on_failure(log).do_catch().add(log).do_finally().add(lambda _: log.work("finally", 1))
    with pytest.raises(KeyboardInterrupt):
        await run(block)
    assert log.names == [False, "finally"]


async def test_the_values_of_parallel_and_race(log):
    def branch(name, seconds):
        return lambda ctx: ctx.set("last", name) or log.work(name, seconds)

    both = Parallel(branch("a", 2)).add(branch("b", 1), store_as="b")
    scope = await CommandExecutor().add(both, store_as="all").run()
    assert scope == {"all": ["a", "b"], "last": "b", "b": "b"}
    scope = await CommandExecutor().add(Race(branch("a", 1), branch("b", 9)), store_as="won").run()
    assert (scope, trio.current_time()) == ({"won": "a", "last": "a"}, 3)


async def test_the_builder_assembles_the_same_blocks(log):
    chain = (
        pipeline_builder()
        .loop(ForEach("n", range(3)))
        .choice()
        .when(lambda ctx: ctx["n"] == 0).wiretap(lambda _: log("tap")).end()
        .when(lambda ctx: log.work(ctx["n"] == 1, 1))
        .do_try().exec(lambda _: fail(OSError())).on_failure(lambda _: log("handler"))
        .do_catch(OSError).exec(lambda _: log("catch"))
        .do_finally().exec(lambda _: log("finally")).end()
        .end()
        .otherwise().exec(lambda ctx: ctx["n"], store_as="last").end()
        .end()
        .end()
        .build()
    )  # fmt: skip
    assert await chain.run() == {"last": 2}
    assert [name for name in log.names if isinstance(name, str)] == [
        "tap",
        "handler",
        "catch",
        "finally",
    ]
    assert repr(chain) == "<CommandExecutor 'executor'>"


async def test_a_block_outside_a_chain_says_what_to_do():
    with pytest.raises(RuntimeError, match="CommandExecutor"):
        await TryCatch()(Context())


async def test_a_wiretap_and_a_background_step_work_in_the_cleanup_of_a_cancelled_run(log):
    block = TryCatch().add(lambda _: trio.sleep_forever()).do_finally()
    block.add(background(lambda _: log.work("keep-alive", 99))).add(
        wiretap(lambda _: log.work("tap", 2))
    )
    with trio.move_on_after(1):
        await run(block)
    assert (log, trio.current_time()) == ([("keep-alive", 1), ("tap", 1)], 3)


async def test_the_first_to_return_wins_a_race_even_if_it_then_yields():
    def entrant(name):
        return lambda _: order.append(name) or name

    for steps_before in range(110, 135):  # So that a yield falls on each step of the race in turn.
        order, race = [], Race(entrant("a"), entrant("b"))
        scope = await CommandExecutor(*[len] * steps_before).add(race, store_as="winner").run()
        assert scope["winner"] == order[0]
