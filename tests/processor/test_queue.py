"""Order, room, keys, preemption and control."""

import tracemalloc
from functools import partial
from itertools import pairwise

import pytest
import trio
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from tests.helpers import logged_errors, noop
from trio_commands import (
    CommandCancelled,
    CommandTimeoutError,
    LambdaCommand,
    State,
    open_processor,
    open_queue,
)


async def start(nursery, fn, *args, **options):
    nursery.start_soon(partial(fn, *args, **options))
    await wait_all_tasks_blocked()


async def test_all_four_ways_share_one_line_by_priority_then_arrival(log):
    async def block():
        async with processor.exclusive(watchdog=5):
            await log.work("exclusive", 1)

    async with open_queue() as processor, trio.open_nursery() as nursery:
        processor.enqueue_nowait(log.work, "first", 1)
        await start(nursery, processor.run, log.work, "run", 1)
        processor.enqueue_nowait(log.work, "low", 1, priority=-1)
        await start(nursery, block)
        await processor.enqueue(log.work, "enqueue", 1)
        await start(nursery, processor.run, log.work, "high", 1, priority=0.5)
        assert [c.name for c in processor.pending] == ["work", "work", "exclusive", "work", "work"]
    order = ["first", "high", "run", "exclusive", "enqueue", "low"]
    assert log == list(zip(order, range(6), strict=True))


async def test_a_cancelled_command_leaves_the_line_at_once():
    async with open_queue() as processor:
        first, second, third = (processor.enqueue_nowait(noop) for _ in range(3))
        second.cancel()
        assert (second.state, second.started) == (State.CANCELLED, False)
        assert processor.pending == (first, third)


async def test_a_caller_cancelled_in_line_or_as_its_turn_comes_never_starts(log):
    async with open_queue() as processor:
        ahead = processor.enqueue_nowait(trio.sleep, 2)
        with trio.move_on_after(1):
            await processor.run(log.work, "in line")
        with trio.CancelScope() as scope:
            ahead.add_listener(lambda _: scope.cancel())
            await processor.run(log.work, "woken")
        await processor.run(log.work, "next")
        assert processor.statistics().cancelled == 2
    assert log == [("next", 2)]


async def test_submitters_wait_for_room_in_order(log):
    async def submit(name):
        await processor.enqueue(log.work, name, 1, priority=ord(name))
        log(f"admitted {name}")

    async with open_queue(max_pending=1) as processor, trio.open_nursery() as nursery:
        processor.enqueue_nowait(trio.sleep, 1)
        with pytest.raises(trio.WouldBlock, match="max_pending=1"):
            processor.enqueue_nowait(noop)
        await start(nursery, submit, "a")
        await start(nursery, submit, "b")
        await start(nursery, processor.run, log.work, "c", 1)
        await start(nursery, submit, "d")
        assert processor.statistics().waiting_for_room == 3
    assert sorted(log) == [
        ("a", 1), ("admitted a", 0), ("admitted b", 1), ("admitted d", 3),
        ("b", 2), ("c", 3), ("d", 4),
    ]  # fmt: skip


async def test_a_command_that_found_no_room_can_be_submitted_again():
    command = LambdaCommand(lambda command: command.finish("ran"))
    async with open_queue(max_pending=1) as processor:
        processor.pause()
        processor.enqueue_nowait(noop)
        with pytest.raises(trio.WouldBlock):
            processor.enqueue_nowait(command)
        with trio.move_on_after(1):
            await processor.enqueue(command, start_within=2)
        await trio.sleep(5)
        processor.resume()
        assert await processor.run(command) == "ran"


async def test_a_key_replaces_in_place_even_when_full(log):
    async with open_queue(max_pending=2) as processor:
        old = processor.enqueue_nowait(log.work, "old", key="k")
        processor.enqueue_nowait(log.work, "other")
        processor.enqueue_nowait(log.work, "new", 1, key="k")
        with pytest.raises(CommandCancelled, match="replaced"):
            old.unwrap()
        await trio.sleep(0.5)
        processor.enqueue_nowait(log.work, "not the running one", key="k")
    assert log.names == ["new", "other", "not the running one"]


async def test_a_replacement_with_another_priority_goes_by_that(log):
    async with open_queue() as processor:
        processor.enqueue_nowait(log.work, "other")
        processor.enqueue_nowait(log.work, "old", key=0)
        processor.enqueue_nowait(log.work, "new", key=0, priority=1)
    assert log.names == ["new", "other"]


@pytest.mark.parametrize("preempt", [False, True])
async def test_an_older_key_that_waited_for_room_never_replaces_a_newer(log, preempt):
    async with open_queue(max_pending=1) as processor, trio.open_nursery() as nursery:
        processor.pause()
        processor.enqueue_nowait(noop)
        await start(nursery, processor.enqueue, log.work, "oldest", key="k")
        await start(nursery, processor.enqueue, log.work, "older", key="k")
        await start(nursery, processor.enqueue, log.work, "new", key="k", preempt=preempt)
        processor.resume()
    assert log.names == ["new"]


async def test_preemption_goes_next_when_full_and_paused_but_spares_its_like(log):
    async with open_queue(max_pending=1, delay_before_next=1) as processor:
        victim = processor.enqueue_nowait(trio.sleep_forever)
        await trio.sleep(1)
        processor.enqueue_nowait(log.work, "waiting", priority=99)
        processor.pause()
        processor.enqueue_nowait(log.work, "stop", 2, preempt=True)
        await trio.sleep(2)
        await processor.run(log.work, "stop again", preempt=True)
        await trio.sleep(5)
        processor.resume()
    assert log == [("stop", 2), ("stop again", 5), ("waiting", 10)]
    with pytest.raises(CommandCancelled, match="preempted"):
        victim.unwrap()


async def test_start_within_counts_from_the_call_in_line_or_waiting_for_room(caplog):
    async with open_queue(max_pending=1) as processor:
        await processor.enqueue(trio.sleep, 10)
        with pytest.raises(CommandTimeoutError, match="start_within=1 s") as caught:
            await processor.run(noop, start_within=1)
        assert trio.current_time() == 1 and not caught.value.command.started
        tie = await processor.enqueue(noop, start_within=9)
        outside = await processor.enqueue(noop, start_within=2)
        assert (outside.state, trio.current_time()) == (State.WATCHDOG, 3)
    assert (tie.state, tie.started) == (State.WATCHDOG, False)
    assert len(logged_errors(caplog)) == 2


async def test_start_within_zero_starts_only_on_a_free_processor(caplog):
    async with open_queue() as processor:
        now = processor.enqueue_nowait(trio.sleep, 1, start_within=0)
        never = processor.enqueue_nowait(noop, start_within=0)
    assert (now.state, never.state) == (State.FINISHED, State.WATCHDOG)


async def test_start_within_holds_behind_a_body_that_blocks(clock, caplog):
    async def block():
        clock.jump(0.0005)

    async with open_queue() as processor:
        processor.enqueue_nowait(block)
        late = processor.enqueue_nowait(noop, start_within=0.0001)
    assert late.state is State.WATCHDOG


async def test_start_within_is_raised_if_its_caller_is_cancelled_just_after():
    async with open_queue() as processor:
        processor.enqueue_nowait(trio.sleep, 2)
        with trio.CancelScope() as scope:
            processor.add_listener(lambda c: c.state is State.WATCHDOG and scope.cancel())
            with pytest.raises(CommandTimeoutError):
                await processor.run(noop, start_within=1)


async def test_control_and_statistics(log):
    async with open_processor(watchdog=5, name="bath") as processor:
        await processor.run(noop)
        for name in "abcd":
            processor.enqueue_nowait(log.work, name, 1, name=name)
        await wait_all_tasks_blocked()
        processor.pause()
        assert repr(processor) == "<CommandProcessor 'bath': running 'a', 3 pending, paused>"
        assert processor.cancel_pending(lambda command: command.name in "ab") == 1
        stats = processor.statistics()
        assert (stats.pending, stats.running, stats.finished, stats.cancelled) == (2, 1, 1, 1)
        await trio.sleep(3)
        processor.resume()
        await wait_all_tasks_blocked()
        assert (processor.cancel_all(), processor.cancel_all()) == (2, 0)
        await processor.wait_idle()
        assert repr(processor) == "<CommandProcessor 'bath': idle, 0 pending>"
    assert log == [("a", 0), ("c", 3)]
    assert repr(processor) == "<CommandProcessor 'bath': closed>"


async def test_everything_async_is_a_checkpoint():
    async with open_queue() as processor:
        for call in (
            partial(processor.run, noop),
            partial(processor.enqueue, noop),
            processor.wait_idle,
        ):
            with assert_checkpoints():
                await call()
            with trio.CancelScope() as scope:
                scope.cancel()
                await call()
            assert scope.cancelled_caught
        with assert_checkpoints():
            async with processor.exclusive(watchdog=1):
                pass
    assert processor.statistics().finished == 3


@pytest.mark.parametrize(("each_takes", "most"), [(0, 128), (0.00026, 4)])
async def test_commands_that_never_wait_still_yield(clock, each_takes, most):
    async def work():
        clock.jump(each_takes)

    async with open_queue() as processor:
        last = [processor.enqueue_nowait(work) for _ in range(1000)][-1]
        seen = [0]
        while not last.state.is_terminal:
            await trio.lowlevel.checkpoint()
            seen.append(processor.statistics().finished)
    # Tasks in one batch run in any order, so two of the worker's stretches can lie between ours.
    assert most <= max(b - a for a, b in pairwise(seen)) <= 2 * most


async def test_a_pending_command_is_small():
    async with open_processor(watchdog=1) as processor:
        tracemalloc.start()
        for _ in range(5000):
            processor.enqueue_nowait(noop)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert size / 5000 < 450


async def test_priorities_keys_and_timers_leave_nothing_behind():
    async with open_queue() as processor:
        processor.pause()
        processor.enqueue_nowait(noop, priority=1)
        for n in range(2000):
            processor.enqueue_nowait(noop, priority=-n, key=n, start_within=1000).cancel()
        queue, deadlines = processor._scheduler.queue, processor._scheduler.deadlines
        assert len(queue._lists[None]) == 1 and len(deadlines._waiting) < 200
        assert not queue._by_key


async def test_a_submitter_cancelled_in_the_tick_that_admits_it_has_submitted(log):
    async def submit():
        with scope:
            log((await processor.enqueue(log.work, "ran")).name)

    async with open_queue(max_pending=1) as processor, trio.open_nursery() as nursery:
        processor.pause()
        processor.enqueue_nowait(noop)
        scope = trio.CancelScope()
        await start(nursery, submit)
        scope.cancel()
        processor.cancel_pending()
        processor.resume()
    assert sorted(log.names) == ["ran", "work"]
