"""`urgent=True`: what must happen although something is wrong."""

from contextlib import suppress
from functools import partial

import pytest
import trio

from tests.helpers import fail, logged_errors, noop
from trio_commands import Command, CommandCancelled, CommandTimeoutError, State, reserve


@pytest.fixture(params=["run", "enqueue", "exclusive"])
def urgently(request, log):
    """Do `log.work` as an urgent command, in each of the ways, and wait for it."""

    async def submit(processor, *work, **options):
        if request.param == "run":
            await processor.run(log.work, *work, urgent=True, **options)
        elif request.param == "enqueue":
            await (await processor.enqueue(log.work, *work, urgent=True, **options)).wait()
        else:
            async with processor.exclusive(watchdog=99, urgent=True, **options):
                await log.work(*work)

    return submit


async def test_it_starts_beside_what_runs_and_cancels_nothing(checked, log, urgently):
    async with checked() as processor:
        processor.enqueue_nowait(log.work, "slow", 5)
        processor.enqueue_nowait(log.work, "queued")
        await trio.sleep(1)
        await urgently(processor, "stop", 1)
    assert log == [("slow", 0), ("stop", 1), ("queued", 5)]
    assert processor.statistics().finished == 3


async def test_it_goes_ahead_of_priority_and_preemption(checked, log):
    async with checked() as processor:
        processor.enqueue_nowait(log.work, "high", 1, priority=1e9)
        processor.enqueue_nowait(log.work, "preempts", 1, preempt=True)
        processor.enqueue_nowait(log.work, "gentle", 1, urgent=True, start_within=9, priority=-1)
        processor.enqueue_nowait(log.work, "stop", 1, urgent=True, priority=-2)
    assert log == [("stop", 0), ("gentle", 1), ("preempts", 2), ("high", 3)]


@pytest.mark.parametrize("patience", [0, 5])
async def test_it_passes_a_pause_a_halt_and_a_full_queue(checked, log, urgently, patience):
    async with checked(max_pending=1) as processor:
        processor.pause()
        processor.halt()
        processor.enqueue_nowait(log.work, "held", read_only=True)
        await urgently(processor, "stop", start_within=patience)
    assert log == [("stop", 0)]


@pytest.mark.parametrize(("patience", "start"), [(0, 1), (1, 2), (9, 3)])
async def test_it_passes_a_reservation(checked, log, urgently, patience, start):
    async def procedure():
        async with reserve(processor, watchdog=99):
            await processor.run(log.work, "first step", 3)
            await trio.sleep(5)

    async with checked() as processor, trio.open_nursery() as nursery:
        nursery.start_soon(procedure)
        await trio.sleep(1)
        await urgently(processor, "stop", start_within=patience)
    assert log == [("first step", 0), ("stop", start)]


@pytest.mark.parametrize(
    ("patience", "expected"),
    [
        (0, [("stop", 0)]),
        (1, [("stop", 1)]),
        (3, [("stop", 3)]),
        (5, [("recover", 4), ("stop", 5)]),
        (9, [("recover", 4), ("stop", 6)]),
    ],
    ids=["at once", "turn", "settling", "recovery", "none left"],
)
async def test_it_waits_only_for_start_within(checked, log, urgently, caplog, patience, expected):
    async with checked(recover=partial(log.work, "recover", 2)) as processor:
        processor.enqueue_nowait(fail, OSError(), 2, delay_before_next=2)
        await trio.testing.wait_all_tasks_blocked()
        await urgently(processor, "stop", start_within=patience)
    assert log == expected


async def test_settling_and_recovery_that_it_skipped_are_still_due(checked, log, urgently):
    async with checked(recover=partial(log.work, "recover", 1)) as processor:
        await processor.run(noop, delay_before_next=5)
        processor.require_recovery()
        await urgently(processor, "stop", delay_before_next=1)
        await processor.run(log.work, "next")
    assert log == [("stop", 0), ("recover", 5), ("next", 6)]


async def test_a_failed_recovery_is_logged_and_it_starts_at_once(checked, log, urgently, caplog):
    error = OSError()
    async with checked(recover=partial(fail, error, 1)) as processor:
        processor.require_recovery()
        await urgently(processor, "stop", start_within=9)
        assert processor.statistics().needs_recovery
    assert (log, logged_errors(caplog)) == ([("stop", 1)], [error])


async def test_a_failed_recovery_does_not_reorder_those_that_wait(checked, log, caplog):
    async with checked(recover=partial(fail, OSError(), 2)) as processor:
        processor.require_recovery()
        processor.enqueue_nowait(noop)
        await trio.sleep(1)
        for name in "abc":
            processor.enqueue_nowait(log.work, name, 2, urgent=True)
    assert log == [("a", 1), ("b", 3), ("c", 5)]


@pytest.mark.parametrize("is_running", [True, False])
async def test_preemption_halt_and_closing_leave_it_alone(checked, log, is_running):
    with pytest.raises(OSError):
        async with checked() as processor:
            await processor.run(noop, delay_before_next=0 if is_running else 2)
            stop = processor.enqueue_nowait(log.work, "stop", 3, urgent=True, start_within=9)
            await trio.sleep(1)
            processor.enqueue_nowait(noop, preempt=True)
            processor.halt()
            raise OSError
    assert (stop.state, trio.current_time()) == (State.FINISHED, 3 if is_running else 5)


async def test_closing_a_paused_or_cancelled_processor_waits_for_it(checked, log):
    with trio.CancelScope() as scope:
        async with checked() as processor:
            processor.pause()
            processor.enqueue_nowait(log.work, "a", 1, urgent=True)
            processor.enqueue_nowait(log.work, "b", 1, urgent=True)
            scope.cancel()
    assert (log, processor.statistics().finished) == ([("a", 0), ("b", 1)], 2)


async def test_cancel_cancel_all_its_watchdog_and_its_caller_end_it(checked):
    async with checked() as processor:
        for cancel in (Command.cancel, lambda _: processor.cancel_all()):
            stop = processor.enqueue_nowait(trio.sleep_forever, urgent=True)
            await trio.sleep(1)
            cancel(stop)
            assert await stop.wait() is State.CANCELLED
        with pytest.raises(CommandTimeoutError):
            await processor.run(trio.sleep_forever, urgent=True, watchdog=1)
        with trio.move_on_after(1):
            await processor.run(trio.sleep_forever, urgent=True)
    assert (processor.statistics().cancelled, trio.current_time()) == (3, 4)


@pytest.mark.parametrize("shield", [True, False])
async def test_in_a_halted_commands_finally_it_needs_a_shield(checked, log, shield):
    async def heat():
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=shield):
                await processor.run(log.work, "off", 1, urgent=True)

    async with checked() as processor:
        processor.enqueue_nowait(heat)
        await trio.sleep(1)
        processor.halt()
    assert (log, trio.current_time()) == (([("off", 1)], 2) if shield else ([], 1))


@pytest.mark.parametrize("patience", [0, 1])
async def test_it_waits_for_another_without_expiring(checked, log, urgently, patience):
    async with checked(concurrency=5) as processor:
        processor.enqueue_nowait(log.work, "first", 5, urgent=True)
        await trio.sleep(1)
        await urgently(processor, "second", start_within=patience)
    assert log == [("first", 0), ("second", 5)]


async def test_while_it_runs_nothing_starts_at_any_depth(checked, log):
    async def outer(name, **options):
        await trio.sleep(2)
        await processor.run(log.work, name, 1, **options)

    async with checked(concurrency=5) as processor:
        processor.enqueue_nowait(outer, "nested")
        processor.enqueue_nowait(partial(outer, "nested and urgent", urgent=True))
        await trio.sleep(1)
        processor.enqueue_nowait(log.work, "stop", 3, urgent=True)
        await trio.sleep(1)
        await processor.run(log.work, "reads", read_only=True)
    assert log[:1] == [("stop", 1)]
    assert dict(log)["nested and urgent"] == 4 <= min(dict(log)["nested"], dict(log)["reads"])


async def test_what_is_nested_in_it_is_urgent_too_and_takes_turns(checked, log):
    async def stop():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(processor.run, log.work, "step", 1)
            nursery.start_soon(partial(processor.run, log.work, "step", 1, urgent=False))
        with pytest.raises(CommandCancelled):
            await other.run(log.work, "on another processor")

    async with checked(delay_before_next=5) as processor, checked() as other:
        processor.halt()
        other.halt()
        await processor.run(stop, urgent=True)
    assert log == [("step", 0), ("step", 1)]


async def test_each_nested_one_waits_for_settling_up_to_the_outer_start_within(checked, log):
    async def stop():
        await processor.run(log.work, "a", delay_before_next=1)
        await processor.run(log.work, "b", delay_before_next=9)
        await processor.run(log.work, "c")
        await processor.run(log.work, "d")

    async with checked() as processor:
        await processor.run(stop, urgent=True, start_within=2)
    assert log == [("a", 0), ("b", 1), ("c", 3), ("d", 5)]


async def test_nested_ones_do_not_wait_again_for_a_recovery_that_it_gave_up_on(checked, log):
    async def stop(depth):
        await processor.run(log.work, depth)
        if depth:
            await processor.run(stop, depth - 1)

    async with checked(recover=partial(log.work, "recover", 4)) as processor:
        processor.require_recovery()
        await processor.run(stop, 1, urgent=True, start_within=1)
    assert log == [("recover", 0), (1, 1), (0, 1)]


@pytest.mark.parametrize(
    ("is_alone", "expected"), [(True, [("recover", 1), ("retry", 2)]), (False, [("retry", 2)])]
)
async def test_a_failure_in_it_is_recovered_from_only_if_it_is_alone(
    checked, log, is_alone, expected
):
    async def stop():
        with suppress(OSError):
            await processor.run(fail, OSError())
        await processor.run(log.work, "retry")

    async with checked(recover=partial(log.work, "recover", 1)) as processor:
        processor.enqueue_nowait(trio.sleep, 0 if is_alone else 9)
        await trio.sleep(1)
        await processor.run(stop, urgent=True, start_within=5 if is_alone else 1)
        assert processor.statistics().needs_recovery != is_alone
    assert log == expected


async def test_a_recovery_that_it_holds_up_keeps_its_recover_timeout(checked, log, caplog):
    async def recover():
        await trio.sleep(2)
        await processor.run(log.work, "reset", 9)

    async with checked(recover=recover, recover_timeout=3) as processor:
        processor.require_recovery()
        command = processor.enqueue_nowait(noop)
        await trio.sleep(1)
        await processor.run(log.work, "stop", 10, urgent=True)
        assert await command.wait() is State.ABORTED
    assert (log, trio.current_time()) == ([("stop", 1), ("reset", 11)], 12)


async def test_inside_a_command_it_is_nested_as_usual(checked, log):
    async def outer():
        await processor.run(noop, delay_before_next=5)
        await processor.run(look, urgent=True)
        await processor.run(log.work, "next")

    async def look():
        log(processor.activity)

    async with checked() as processor:
        await processor.run(outer, name="outer")
    assert log[1] == ("next", 5)
    assert log[0][0].startswith("running 'outer' > running") and log[0][1] == 0


async def test_a_nested_one_cuts_its_own_recovery_short_when_its_time_is_up(checked, log):
    async with checked(recover=partial(log.work, "recover", 3)) as processor:
        async with processor.exclusive(watchdog=99):
            processor.require_recovery()
            await processor.run(log.work, "stop", urgent=True, start_within=1)
            await processor.run(log.work, "next")
    assert log == [("recover", 0), ("stop", 1), ("recover", 1), ("next", 4)]


async def test_its_keys_are_its_own(checked, log):
    async with checked() as processor:
        processor.enqueue_nowait(log.work, "ordinary", key="k")
        processor.enqueue_nowait(log.work, "replaced", key="k", urgent=True)
        processor.enqueue_nowait(log.work, "stop", key="k", urgent=True)
        processor.enqueue_nowait(log.work, "newer", key="k")
    assert log.names == ["stop", "newer"]


@pytest.mark.parametrize("waits_for_room", [False, True])
async def test_it_replaces_the_ordinary_command_that_it_would_overtake(
    checked, log, waits_for_room
):
    async def start():
        with pytest.raises(CommandCancelled, match="replaced"):
            await processor.run(log.work, "start", key="drive")

    async with checked(max_pending=1) as processor, trio.open_nursery() as nursery:
        await processor.enqueue(log.work, "busy", 2)
        if waits_for_room:
            await processor.enqueue(trio.sleep, 1)
        nursery.start_soon(start)
        await trio.sleep(1)
        await processor.run(log.work, "stop", key="drive", urgent=True)
    assert log == [("busy", 0), ("stop", 1)]


@pytest.mark.parametrize("nested", ["start", "stop"])
async def test_it_replaces_that_command_at_any_depth(checked, log, nested):
    async def start():
        with pytest.raises(CommandCancelled, match="replaced"):
            await processor.run(log.work, "start", key="drive")

    async def queue_a_start():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(processor.run, trio.sleep, 3)
            await trio.sleep(1)
            await start()

    async with checked() as processor, trio.open_nursery() as nursery:
        nursery.start_soon(*[processor.run] * (nested == "start"), queue_a_start)
        await trio.sleep(2)
        stop = partial(processor.run, log.work, "stop", key="drive", urgent=True)
        await (processor.run(stop, urgent=True) if nested == "stop" else stop())
    assert log == [("stop", 2)]


async def test_a_command_may_wait_for_an_enqueued_one_that_is_sure_to_start(checked, log):
    async with checked() as processor:
        async with processor.exclusive(watchdog=9):
            await processor.enqueue_nowait(log.work, "stop", urgent=True, start_within=1).wait()
        async with processor.exclusive(watchdog=9, urgent=True):
            with pytest.raises(RuntimeError, match="deadlock"):
                await processor.enqueue_nowait(log.work, "after", urgent=True).wait()
    assert log == [("stop", 1), ("after", 1)]


@pytest.mark.parametrize("option", ["urgent", "read_only"])
async def test_a_flag_that_is_not_a_bool_is_refused(checked, option):
    async with checked() as processor:
        with pytest.raises(TypeError, match=option):
            processor.enqueue_nowait(noop, **{option: "no"})
