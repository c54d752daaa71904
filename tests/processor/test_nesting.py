"""Commands inside commands, and `exclusive`."""

from contextlib import suppress

import pytest
import trio

from tests.helpers import fail, logged_errors, noop
from trio_commands import (
    CommandCancelled,
    CommandTimeoutError,
    RecoveryError,
    State,
    current_command,
    open_processor,
    open_queue,
)


async def test_nested_commands_skip_the_line_and_the_pause_and_take_turns(log):
    async with open_queue() as processor, processor.exclusive(watchdog=9) as outer:
        processor.enqueue_nowait(log.work, "queued")
        processor.pause()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(processor.run, log.work, "sibling", 1)
            nursery.start_soon(processor.run, processor.run, log.work, "sibling", 1)
        assert current_command() is outer
        processor.resume()
    assert log == [("sibling", 0), ("sibling", 1), ("queued", 2)]


async def test_both_watchdogs_run():
    async with open_processor(watchdog=2) as processor:
        with pytest.raises(CommandTimeoutError, match="'exclusive' passed its watchdog of 3 s"):
            async with processor.exclusive(watchdog=3):
                with pytest.raises(CommandTimeoutError, match="of 2 s"):
                    await processor.run(trio.sleep_forever)
                await processor.run(trio.sleep_forever)
        stats = processor.statistics()
    assert (trio.current_time(), stats.watchdog, stats.cancelled) == (3, 2, 1)


async def test_nested_commands_settle_and_recover(log):
    async def outer():
        with suppress(OSError):
            await processor.run(fail, OSError())
        await processor.run(log.work, "inner")

    async with open_queue(recover=lambda: log.work("recover", 1), delay_before_next=1) as processor:
        processor.enqueue_nowait(outer, delay_before_next=0)
        processor.enqueue_nowait(log.work, "next")
    assert log == [("recover", 1), ("inner", 2), ("next", 3)]


async def test_a_nested_recovery_ends_with_its_caller_and_stays_due(log):
    async with open_queue(recover=lambda: log.work("recover", 9)) as processor:
        async with processor.exclusive(watchdog=60):
            processor.require_recovery()
            with pytest.raises(CommandTimeoutError):
                await processor.run(noop, start_within=1)
            with pytest.raises(RecoveryError):
                await processor.run(noop)
    assert (log, trio.current_time()) == ([("recover", 0), ("recover", 1)], 6)


@pytest.mark.parametrize("how", ["run", "enqueue"])
async def test_a_task_in_an_outside_nursery_is_not_nested(log, how):
    async def outer():
        nursery.start_soon(processor.run, log.work, "outsider")
        await trio.sleep(1)

    async with open_queue() as processor, trio.open_nursery() as nursery:
        await getattr(processor, how)(outer)
        await processor.wait_idle()
    assert log == [("outsider", 1)]


async def test_nursery_start_moves_a_task_out_without_overlap(log):
    async def service(task_status):
        async with processor.exclusive(watchdog=9):
            task_status.started()
            await trio.sleep(1)
            assert "ended > running 'exclusive'" in repr(processor)
            await processor.run(log.work, "still nested", 1)
        await processor.run(log.work, "outside")

    async with open_queue() as processor, trio.open_nursery() as nursery:
        await processor.run(nursery.start, service)
        processor.enqueue_nowait(log.work, "queued", 1)
    assert log == [("still nested", 1), ("queued", 2), ("outside", 3)]


async def test_waiting_from_inside_is_refused():
    async with open_queue(max_pending=1) as processor, processor.exclusive(watchdog=9) as outer:
        behind = processor.enqueue_nowait(noop)
        for wait in (behind.wait, outer.wait, processor.wait_idle, lambda: processor.enqueue(noop)):
            with pytest.raises(RuntimeError, match="deadlock"):
                await wait()
    assert behind.state is State.FINISHED


async def test_a_block_ends_like_any_body(caplog):
    async with open_queue() as processor:
        with pytest.raises(OSError) as caught:
            async with processor.exclusive(watchdog=1) as failed:
                raise OSError
        with pytest.raises(CommandCancelled):
            async with processor.exclusive(watchdog=1) as cancelled:
                cancelled.cancel()
        with trio.move_on_after(0.5):
            async with processor.exclusive(watchdog=1) as left:
                await trio.sleep_forever()
        assert caplog.records == []
        with trio.move_on_after(1):
            async with processor.exclusive(watchdog=1) as tied:
                await trio.sleep_forever()
    assert failed.outcome.error is caught.value
    assert (left.state, tied.state) == (State.CANCELLED, State.WATCHDOG)
    assert logged_errors(caplog) == [tied.outcome.error]


@pytest.mark.parametrize(
    ("late", "raised"), [(OSError, CommandTimeoutError), (SystemExit, BaseExceptionGroup)]
)
async def test_an_error_in_a_blocks_cancelled_nursery_is_not_lost(late, raised, caplog):
    async with open_queue() as processor:
        with pytest.raises(raised) as caught:
            async with processor.exclusive(watchdog=1), trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                try:
                    await trio.sleep_forever()
                finally:
                    raise late
    group = caught.value if late is SystemExit else logged_errors(caplog)[0]
    assert [type(error) for error in group.exceptions] == [late]


@pytest.mark.parametrize("kind", [OSError, StopIteration, StopAsyncIteration, SystemExit])
async def test_a_blocks_error_comes_out_untouched(kind):
    async with open_queue() as processor:
        with pytest.raises(kind) as caught:
            async with processor.exclusive(watchdog=1, name=None) as command:
                raise kind
    assert command.name == "exclusive"
    assert command.state is (State.CANCELLED if kind is SystemExit else State.ABORTED)
    assert (len(caught.traceback), caught.value.__context__) == (1, None)


async def test_a_group_that_is_no_failure_comes_out_as_the_same_object():
    group = BaseExceptionGroup("", [SystemExit(), OSError()])
    async with open_queue() as processor:
        with pytest.raises(BaseExceptionGroup) as caught:
            async with processor.exclusive(watchdog=1):
                raise group
    assert caught.value is group


async def test_a_block_that_a_listener_cancels_at_its_start_never_runs(log):
    async with open_queue() as processor:
        processor.add_listener(lambda command: command.state is State.RUNNING and command.cancel())
        with pytest.raises(CommandCancelled):
            async with processor.exclusive(watchdog=1):
                log("block")
    assert log == []


async def test_the_turn_is_released_even_if_aexit_is_never_awaited():
    async with open_queue() as processor:
        block = processor.exclusive(watchdog=1)
        command = await block.__aenter__()
        block.__aexit__(None, None, None).close()
        assert command.state is State.FINISHED
        with pytest.raises(RuntimeError, match="used once"):
            await block.__aenter__()
