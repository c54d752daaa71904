import math

import outcome
import pytest
import trio

from tests.helpers import fail, logged_errors, stubborn
from trio_commands import open_poll, open_processor


def meter(log, *durations):
    """Each call takes the next of `durations`, then none, and returns when it began."""
    durations = iter(durations)

    async def read():
        began = trio.current_time()
        await log.work("call", next(durations, 0))
        return began

    return read


def times(log):
    return [time for _, time in log]


async def test_calls_keep_to_the_grid_and_skip_the_ticks_that_pass(log):
    async with open_poll(meter(log, 0.25, 2.5, 1), every=1):
        await trio.sleep(6.5)
    assert times(log) == [0, 1, 4, 5, 6]


async def test_a_tenth_of_a_second_does_not_drift_or_repeat(log):
    async with open_poll(meter(log), every=0.1):
        await trio.sleep(100.05)
    assert times(log) == [n * 0.1 for n in range(1001)]


async def test_read_takes_the_latest_the_one_in_flight_or_a_new_one(log):
    async with open_poll(meter(log, 1, 1, 1), every=10) as poll:
        assert (poll.latest, await poll.read(), trio.current_time()) == (None, 0, 1)
        await trio.sleep(2)
        assert (await poll.read(), trio.current_time()) == (0, 3)
        assert (await poll.read(max_age=2), trio.current_time()) == (3, 4)
        await trio.sleep_until(10.5)
        assert (await poll.read(max_age=0), trio.current_time()) == (11, 11)
    assert times(log) == [0, 3, 10, 11]


async def test_askers_share_a_call_and_cancelling_one_leaves_it_alone(log):
    async def ask(patience):
        with trio.move_on_after(patience):
            answers.append(await poll.read(max_age=1))

    answers = []
    async with open_poll(meter(log, 0, 2), every=math.inf) as poll:
        await trio.sleep(5)
        async with trio.open_nursery() as nursery:
            for patience in (1, 9, 9):
                nursery.start_soon(ask, patience)
    assert (answers, times(log)) == ([5, 5], [0, 5])


async def test_a_failure_is_a_reading_and_only_the_first_of_a_series_is_logged(caplog):
    results = iter([1, a := OSError(), OSError(), 2, b := KeyError()])

    async def read():
        if isinstance(result := next(results), Exception):
            raise result
        return result

    async with open_poll(read, every=1) as poll:
        await trio.sleep(1.5)
        lengths = set()
        for _ in range(3):
            with pytest.raises(OSError) as caught:
                await poll.read()
            lengths.add(len(caught.traceback))
        assert (poll.latest.time, poll.latest.outcome.error, len(lengths)) == (1, a, 1)
        await trio.sleep(2)
        assert poll.latest.outcome == outcome.Value(2)
        await trio.sleep(1)
    assert logged_errors(caplog) == [a, b]


async def test_a_slow_consumer_gets_the_newest_and_the_loop_ends_with_the_block(log):
    async def consume(poll):
        async for reading in poll:
            seen.append(reading.unwrap())
            await trio.sleep(2.25)

    seen = []
    async with trio.open_nursery() as nursery, open_poll(meter(log, 0.125), every=1) as poll:
        nursery.start_soon(consume, poll)
        await trio.sleep(4.75)
    assert seen == [0, 2, 4]


async def test_inside_a_command_it_calls_in_the_callers_task_and_that_is_no_reading(log):
    async with open_processor(watchdog=9) as processor:
        async with open_poll(processor.run, meter(log), every=1) as poll:
            await trio.sleep(0.5)
            async with processor.exclusive(watchdog=9):
                assert await poll.read() == 0
                await trio.sleep(2)
                assert (await poll.read(), poll.latest.time) == (2.5, 0)


async def test_a_recovery_can_read_a_poll_whose_call_waits_for_it(log):
    async def recover():
        await trio.sleep(2)
        log(await poll.read())

    async with open_processor(watchdog=9, recover=recover) as processor:
        async with open_poll(processor.run, meter(log), every=1) as poll:
            await trio.sleep(0.5)
            with pytest.raises(trio.TooSlowError):
                await processor.run(trio.sleep_forever, watchdog=0.25)
            await processor.run(trio.sleep, 0)
    assert [entry for entry in log if entry[0] != "call"] == [(2.75, 2.75)]


async def test_a_call_that_was_asked_for_leaves_the_grid_where_it_is(log):
    async with open_poll(meter(log, 0, 0.25, 0, 1), every=1) as poll:
        for time in (0.5, 1.5):
            await trio.sleep_until(time)
            assert await poll.read(max_age=0) == time
        await trio.sleep_until(3.5)
    assert times(log) == [0, 0.5, 1, 1.5, 3]


async def test_the_end_of_the_block_cancels_the_call_and_wakes_the_askers(log, nursery):
    async def ask():
        with pytest.raises(trio.ClosedResourceError):
            await poll.read()
        log("refused")

    async with open_poll(trio.sleep_forever, every=1) as poll:
        nursery.start_soon(ask)
        await trio.sleep(2)
    await ask()
    await trio.sleep(1)
    assert log == [("refused", 2)] * 2


def test_misuse():
    with pytest.raises(ValueError, match="above 0"):
        open_poll(trio.sleep_forever, every=0)
    with pytest.raises(TypeError, match="must be a function"):
        open_poll(3, every=1)


async def test_a_max_age_of_zero_asks_anew_though_the_clock_has_not_moved():
    async def read():
        return next(counts)

    counts = iter(range(9))
    async with open_poll(read, every=1) as poll:
        assert [await poll.read(), await poll.read(max_age=0), await poll.read()] == [0, 1, 1]
    assert trio.current_time() == 0


async def test_the_cleanup_of_a_cancelled_block_can_still_read(log):
    with trio.move_on_after(2.5):
        async with open_poll(meter(log), every=1) as poll:
            try:
                await trio.sleep_forever()
            finally:
                with trio.CancelScope(shield=True, deadline=9):
                    log(await poll.read(max_age=0.1))
                    log([reading async for reading in poll])
    assert log[-2:] == [(2.5, 2.5), ([], 2.5)]


async def test_a_name_tells_polls_of_one_function_apart(caplog):
    async with open_poll(fail, OSError(), every=1, name="oven") as oven:
        async with open_poll(fail, OSError(), 0.25, every=1):
            await trio.sleep(0.5)
    assert caplog.messages == ["poll 'oven' has begun to fail", "poll 'fail' has begun to fail"]
    assert repr(oven).startswith("<Poll 'oven': closed")
    with pytest.raises(TypeError, match="name must be a str"):
        open_poll(fail, every=1, name=1)


@pytest.mark.parametrize("result", ["value", OSError()])
async def test_a_reading_has_the_time_of_day_at_which_its_call_began(monkeypatch, caplog, result):
    async with open_poll(stubborn, 0.5, result, every=2) as poll:
        await trio.sleep(1)
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda: 1e9 + trio.current_time())
            await trio.sleep(2)
    assert (poll.latest.time, poll.latest.timestamp) == (2, 1e9 + 2)
