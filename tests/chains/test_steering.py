"""Pausing, skipping, `position`, and steps' names."""

import threading
from contextlib import nullcontext, suppress

import pytest
import trio

from tests.helpers import fail, logged_errors, stubborn
from trio_commands import CommandTimeoutError
from trio_commands.chains import (
    ChainInterrupted,
    CommandExecutor,
    ForEach,
    Parallel,
    Race,
    TryCatch,
    WhileLoop,
    background,
    conditional,
    manual,
    pipeline_builder,
    retry,
    wiretap,
    with_timeout,
)
from trio_commands.tracing import observe, to_mermaid


def step(log, name, seconds=1):
    async def run(ctx):
        return await log.work(name, seconds)

    run.__name__ = name
    return run


async def test_a_pause_lets_the_running_step_end_and_holds_the_next(log):
    async with CommandExecutor(step(log, "a"), step(log, "b"), name="job").open_run() as run:
        await trio.sleep(0.5)
        run.pause()
        assert run.position == ("job > step 1 (a)",)
        await run.wait_paused()
        assert (trio.current_time(), run.position) == (1, ("job > step 2 (b)",))
        assert repr(run) == "<ChainRun 'job': at step 2 (b), paused>"
        await trio.sleep(4)
        run.resume()
    assert (log, run.position) == ([("a", 0), ("b", 5)], ())


async def test_a_pause_holds_every_branch_and_nested_executor(log):
    inner = CommandExecutor(step(log, "c", 2), step(log, "d"), name="inner")
    called = CommandExecutor(step(log, "e", 3), step(log, "f"), name="called")
    branches = Parallel(inner, lambda ctx: called.run())
    async with CommandExecutor(branches, name="job").open_run() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        assert trio.current_time() == 3
        assert run.position == (
            "job > step 1 (parallel) > step 1 (inner) > step 2 (d)",
            "job > step 1 (parallel) > step 2 (<lambda>) > called > step 2 (f)",
        )
        run.resume()
    assert sorted(log) == [("c", 0), ("d", 3), ("e", 0), ("f", 3)]


async def test_a_plain_step_can_pause_its_own_run_exactly():
    seen = []
    loop = ForEach("n", range(50)).add(lambda ctx: seen.append(ctx["n"]))
    async with CommandExecutor(
        loop.add(lambda ctx: ctx["n"] == 20 and run.pause())
    ).open_run() as run:
        await run.wait_paused()
        assert seen == list(range(21))
        run.resume()
    assert seen == list(range(50))


async def test_finally_blocks_wiretaps_and_background_steps_are_never_held(log):
    def twice(name):
        return CommandExecutor(step(log, name, 2), step(log, name, 0))

    block = TryCatch().add(step(log, "try")).do_finally().add(twice("finally"))
    chain = CommandExecutor(wiretap(twice("tap")), background(twice("back")), block, step(log, "z"))
    async with chain.open_run() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        assert sorted(log)[:4] == [("back", 0), ("back", 2), ("finally", 1), ("finally", 3)]
        assert (("tap", 2) in log, trio.current_time(), len(run.position)) == (True, 3, 1)
        run.resume()


@pytest.mark.parametrize("how", ["interrupt", "cancel"])
async def test_a_paused_run_can_be_stopped(log, how):
    block = TryCatch().add(step(log, "a")).add(step(log, "b")).do_finally().add(step(log, "off"))
    with trio.CancelScope() as scope, suppress(ChainInterrupted):
        async with CommandExecutor(block).open_run() as run:
            await trio.sleep(0.5)
            run.pause()
            await trio.sleep(5)
            run.interrupt() if how == "interrupt" else scope.cancel()
    assert log == [("a", 0), ("off", 5.5)]


async def test_a_step_that_a_stopped_run_held_stays_in_a_consuming_executor(log):
    queue = CommandExecutor(step(log, "a"), step(log, "b"), consume=True)
    async with queue.open_continuous() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        run.interrupt()
    await queue.run()
    assert log == [("a", 0), ("b", 1)]


async def test_wait_paused_returns_when_the_run_ends_or_is_idle(log):
    async with CommandExecutor(step(log, "last")).open_run() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        assert (run.done, trio.current_time()) == (True, 1)
    async with CommandExecutor(step(log, "first")).open_continuous() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        assert (run.position, trio.current_time()) == ((), 2)
        run.add(step(log, "added"), name="late")
        await trio.sleep(1)
        assert run.position == ("executor > step 2 (late)",)
        run.resume()
    assert log[-1] == ("added", 3)


@pytest.mark.parametrize("is_observed", [False, True])
async def test_skip_cancels_the_innermost_step_of_each_branch_and_stores_nothing(log, is_observed):
    inner = CommandExecutor().add(step(log, "a", 9), store_as="a").add(step(log, "b"), store_as="b")
    both = Parallel().add(inner, store_as="inner").add(step(log, "c", 9), store_as="c")
    with observe(lambda event: None) if is_observed else nullcontext():
        async with CommandExecutor(background(step(log, "back", 9)), both).open_run() as run:
            await trio.sleep(0.5)
            run.skip()
    assert (trio.current_time(), list(run.context)) == (1.5, ["inner"])
    assert "a" not in run.context["inner"] and run.context["inner"]["b"] == "b"


async def test_skip_leaves_finally_blocks_held_steps_and_blocks_alone(log):
    async def slowly_false(ctx):
        await trio.sleep(1)

    block = TryCatch().do_finally().add(step(log, "off"))
    async with CommandExecutor(block, WhileLoop(slowly_false), step(log, "z")).open_run() as run:
        for _ in range(2):
            await trio.sleep(0.5)
            run.skip()
            await trio.sleep(0.25)
        run.pause()
        await run.wait_paused()
        run.skip()
        run.resume()
    assert (log, trio.current_time()) == ([("off", 0), ("z", 2)], 3)


@pytest.mark.parametrize("kind", [CommandExecutor, Parallel, Race])
async def test_a_skipped_step_that_returns_anyway_stores_nothing(kind):
    block = Race(lambda _: trio.sleep_forever()) if kind is Race else kind()
    block.add(lambda _: stubborn(2, "late"), store_as="value")
    async with CommandExecutor().add(block, store_as="block").open_run() as run:
        await trio.sleep(1)
        run.skip()
    assert "value" not in run.context and "late" not in repr(run.context)
    assert trio.current_time() == 2


async def test_skip_ends_a_manual_step_and_all_the_attempts_of_a_retry(log, caplog):
    flaky = retry(lambda _: fail(OSError()), on=OSError, backoff=9)
    chain = CommandExecutor(manual(lambda ctx, chain: None), flaky, step(log, "z"))
    async with chain.open_run() as run:
        for _ in range(2):
            await trio.sleep(1)
            run.skip()
    assert (log, [type(error) for error in logged_errors(caplog)]) == ([("z", 2)], [OSError])


async def test_a_timeout_goes_on_during_a_pause(log):
    inner = CommandExecutor(step(log, "a"), step(log, "b"))
    with pytest.raises(CommandTimeoutError):
        async with CommandExecutor(with_timeout(5, inner)).open_run() as run:
            await trio.sleep(0.5)
            run.pause()
    assert (log, trio.current_time()) == ([("a", 0)], 5)


async def test_wait_paused_does_not_wait_for_a_wiretap_after_the_last_step(log):
    async with CommandExecutor(wiretap(step(log, "tap", 9)), step(log, "last")).open_run() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        assert (trio.current_time(), run.done) == (1, False)


async def test_the_position_is_the_loop_while_its_condition_runs(log):
    async def again(ctx):
        await trio.sleep(1)
        return not log

    seen = []
    async with CommandExecutor(WhileLoop(again).add(step(log, "a")), name="job").open_run() as run:
        for time in (0.5, 1.5, 2.5):
            await trio.sleep_until(time)
            seen += run.position
    loop = "job > step 1 (while again)"
    assert seen == [loop, f"{loop} > pass 1 > step 1 (a)", loop]


@pytest.mark.real_time
async def test_a_run_is_steered_from_another_thread():
    def operate():
        assert started.wait(60)
        seen.append(run.position)
        run.pause()
        run.skip()
        trio.from_thread.run(run.wait_paused)
        seen.append(run.position)
        run.resume()

    async def forever(ctx):
        started.set()
        await trio.sleep_forever()

    started, seen = threading.Event(), []
    async with CommandExecutor(forever, len, name="job").open_run() as run:
        await trio.to_thread.run_sync(operate)
    assert seen == [("job > step 1 (forever)",), ("job > step 2 (len)",)]


async def test_a_name_shows_in_notes_events_and_charts_and_is_escaped():
    events = []
    chain = pipeline_builder("a\x1b[2Jb").exec(lambda _: fail(OSError()), name="one\ntwo").build()
    with pytest.raises(OSError) as caught, observe(events.append):
        await chain.run()
    assert caught.value.__notes__ == [r"in chain a\x1b[2Jb > step 1 (one\ntwo)"]
    assert events[0].name == "one\ntwo" and "one<br>two" in to_mermaid(chain)
    with pytest.raises(TypeError, match="name must be a str"):
        chain.add(len, name=1)


@pytest.mark.parametrize(("takes", "ends_at"), [(3, 4), (60, 6.5)])
async def test_a_wiretap_in_a_finally_block_that_had_begun_runs_within_cleanup_timeout(
    log, caplog, takes, ends_at
):
    async def tap(ctx):
        await trio.sleep(takes)
        log("tapped")

    block = TryCatch(cleanup_timeout=6).do_finally().add(step(log, "a")).add(wiretap(tap))
    with trio.move_on_after(0.5):
        await CommandExecutor(block).run()
    assert (trio.current_time(), "tapped" in log.names) == (ends_at, takes == 3)
    assert ("cleanup_timeout" in caplog.text) == (takes == 60)


async def test_a_background_step_in_a_finally_block_that_had_begun_lasts_as_long_as_that(log):
    async def keep_alive(ctx):
        while True:
            await log.work("ping", 1)

    block = TryCatch().do_finally().add(background(keep_alive)).add(step(log, "a", 2.5))
    with trio.move_on_after(0.5):
        await CommandExecutor(block).run()
    assert ([t for name, t in log if name == "ping"], trio.current_time()) == ([0, 1, 2], 2.5)


@pytest.mark.parametrize("attempt", range(16))  # Trio orders the two branches at random.
async def test_a_try_block_that_is_cancelled_as_it_resumes_runs_both_parts_or_neither(log, attempt):
    block = TryCatch().add(lambda _: log("try")).do_finally().add(lambda _: log("finally"))
    race = Race(TryCatch().add(step(log, "a")).add(block), TryCatch().add(step(log, "b")).add(len))
    async with CommandExecutor(race).open_run() as run:
        await trio.sleep(0.5)
        run.pause()
        await trio.sleep(5)
        run.resume()
    assert log.names[2:] in ([], ["try", "finally"])


@pytest.mark.parametrize("attempt", range(20))  # Trio shuffles the tasks of a tick.
async def test_a_skip_that_lands_as_a_background_step_starts_leaves_it_alone(log, attempt):
    async def keep_alive(ctx):
        await trio.sleep(1)
        log("alive")

    filled = trio.Event()
    steps = lambda ctx: filled.set(), background(keep_alive), lambda ctx: stubborn(2)
    async with CommandExecutor(*steps).open_run() as run:
        await filled.wait()
        run.skip()
    assert log == [("alive", 1)]


def failing(log, backoff):
    """Three attempts, of 1 s each."""
    return retry(lambda _: log("attempt") or fail(OSError(), 1), on=OSError, backoff=backoff)


@pytest.mark.parametrize(
    ("backoff", "pause_at", "held_at", "starts"),
    [(0, 0.5, 1, [0, 10, 11]), (4, 0.5, 1, [0, 10, 19]), (20, 2, 2, [0, 21, 62])],
)
async def test_a_pause_holds_a_retry_between_attempts(log, backoff, pause_at, held_at, starts):
    with pytest.raises(OSError):
        async with CommandExecutor(failing(log, backoff)).open_run() as run:
            await trio.sleep(pause_at)
            run.pause()
            await run.wait_paused()
            assert (trio.current_time(), len(run.position)) == (held_at, 1)
            await trio.sleep_until(10)
            run.resume()
    assert [time for _, time in log] == starts


async def test_a_retry_in_a_finally_block_is_not_held_and_is_waited_for(log):
    block = TryCatch().do_finally().add(failing(log, 1)).on_failure(manual(lambda _, c: c.next()))
    async with CommandExecutor(block, len).open_run() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        assert ([time for _, time in log], trio.current_time()) == ([0, 2, 5], 6)
        run.resume()


@pytest.mark.parametrize("how", ["skip", "interrupt"])
async def test_a_held_retry_can_be_ended_and_is_not_queued_again(log, caplog, how):
    queue = CommandExecutor(failing(log, 0), consume=True)
    async with queue.open_continuous() as run:
        await trio.sleep(0.5)
        run.pause()
        await trio.sleep(5)
        getattr(run, how)()
    await queue.run()
    assert (log, [type(error) for error in logged_errors(caplog)]) == ([("attempt", 0)], [OSError])


async def test_a_pause_during_the_predicate_holds_a_conditional_step(log):
    chain = CommandExecutor(conditional(lambda _: stubborn(1, True), step(log, "a")))
    async with chain.open_run() as run:
        await trio.sleep(0.5)
        run.pause()
        await run.wait_paused()
        await trio.sleep(4)
        run.resume()
    assert log == [("a", 5)]
