"""`do_rollback`: the section that runs whenever the try section does not finish."""

import pytest
import trio

from tests.helpers import fail, logged_errors
from trio_commands import CommandTimeoutError
from trio_commands.chains import (
    ChainInterrupted,
    CommandExecutor,
    TryCatch,
    conditional,
    pipeline_builder,
    with_timeout,
)


def guarded(log, step, rollback=None, **options):
    builder = pipeline_builder().do_try(**options).exec(step)
    builder.do_rollback().exec(rollback or (lambda _: log.work("rollback", 2)))
    builder.do_catch(OSError).exec(lambda _: log("catch"))
    return builder.do_finally().exec(lambda _: log.work("finally", 2)).end().build()


async def test_a_try_section_that_finishes_is_not_rolled_back(log):
    await guarded(log, lambda _: trio.sleep(1)).run()
    assert log == [("finally", 1)]


async def test_the_order_is_rollback_catch_finally(log):
    await guarded(log, lambda _: fail(OSError(), 1)).run()
    assert log == [("rollback", 1), ("catch", 3), ("finally", 3)]


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda _: fail(KeyError(), 1), KeyError),
        (lambda _: fail(KeyboardInterrupt(), 1), KeyboardInterrupt),
        (with_timeout(1, lambda _: trio.sleep(9)), CommandTimeoutError),
        (CommandExecutor(lambda _: trio.sleep(1), lambda ctx: ctx.interrupt()), ChainInterrupted),
        (lambda _: trio.sleep(9), trio.TooSlowError),
    ],
)
async def test_it_runs_after_any_stop_and_swallows_nothing(log, step, error):
    with pytest.raises(error), trio.fail_after(1 if error is trio.TooSlowError else 99):
        await guarded(log, step).run()
    assert log == [("rollback", 1), ("finally", 3)]


async def test_its_error_replaces_the_first_and_passes_this_blocks_catches(log):
    first, second = OSError("first"), OSError("second")
    with pytest.raises(OSError, match="second") as caught:
        await guarded(log, lambda _: fail(first), lambda _: fail(second)).run()
    assert (caught.value.__context__, log.names) == (first, ["finally"])
    assert "> rollback > step 1" in second.__notes__[0]


async def test_after_a_cancellation_its_error_is_logged(log, caplog):
    error = OSError()
    with trio.move_on_after(1):
        await guarded(log, lambda _: trio.sleep(9), lambda _: fail(error)).run()
    assert (logged_errors(caplog), log.names) == ([error], ["finally"])


async def test_it_and_the_finally_section_each_have_the_whole_cleanup_timeout(log, caplog):
    with trio.move_on_after(1):
        await guarded(
            log, lambda _: trio.sleep(9), lambda _: trio.sleep(9), cleanup_timeout=3
        ).run()
    assert (log, trio.current_time()) == ([("finally", 4)], 6)
    assert caplog.messages == ["a rollback block passed its cleanup_timeout of 3 s"]


async def test_it_is_neither_paused_nor_skipped(log):
    with pytest.raises(KeyError):
        async with guarded(log, lambda _: fail(KeyError(), 1)).open_run() as run:
            await trio.sleep(0.5)
            run.pause()
            await trio.sleep(1)
            run.skip()
    assert log == [("rollback", 1), ("finally", 3)]


async def test_an_error_in_a_catch_does_not_run_it_again(log):
    block = TryCatch().add(lambda _: fail(OSError())).do_rollback().add(log)
    with pytest.raises(KeyError):
        await CommandExecutor(block.do_catch().add(lambda _: fail(KeyError()))).run()
    assert len(log) == 1


async def test_it_does_not_run_if_a_pause_held_the_first_step(log):
    def pause_and_enter(ctx):
        run.pause()
        return block(ctx)

    block = TryCatch().add(log).do_rollback().add(log)
    with pytest.raises(ChainInterrupted):
        async with CommandExecutor(pause_and_enter).open_run() as run:
            await trio.sleep(1)
            run.interrupt()
    assert log == []


async def test_it_does_not_run_if_the_stop_came_first(log):
    block = TryCatch().add(log).do_rollback().add(log)
    with pytest.raises(ChainInterrupted):
        await CommandExecutor(conditional(lambda ctx: ctx.interrupt() or True, block)).run()
    assert log == []


@pytest.mark.parametrize("earlier", ["do_rollback", "do_catch", "do_finally"])
def test_it_must_be_written_right_after_the_try_section(earlier):
    with pytest.raises(ValueError, match="right after its try section"):
        getattr(TryCatch(), earlier)().do_rollback()


def test_the_builder_says_where_it_belongs():
    with pytest.raises(ValueError, match=r"directly in a do_try\(\)"):
        pipeline_builder().do_rollback()
