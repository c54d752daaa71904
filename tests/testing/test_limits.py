"""When the kit gives up on a run, and what it says then."""

import math
import re

import pytest
import trio
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from tests.helpers import noop
from tests.testing.test_machine import run_one_rule
from trio_commands import open_queue
from trio_commands.devices import Delimited
from trio_commands.testing import FakeDevice, TrioStateMachine, cancel_everywhere, rule


async def recipe(self=None):
    for _ in range(100):
        await trio.sleep(1)


def lines_of(error):
    return re.sub(r" \(\S+\.py:\d+\)", "", str(error)).splitlines()


def test_the_step_limit_says_that_it_is_one_and_can_be_raised():
    with pytest.raises(AssertionError) as caught:
        run_one_rule(recipe, max_steps=50)
    assert re.fullmatch(
        r"recipe hit the limit of max_steps=50 after 4\d virtual seconds\. "
        "If it is long and not stuck, raise max_steps",
        lines_of(caught.value)[0],
    )
    run_one_rule(recipe, max_steps=200)
    run_one_rule(recipe, max_steps=math.inf)


def test_even_the_lowest_limit_leaves_no_run_behind():
    with pytest.raises(AssertionError, match="recipe hit the limit of max_steps=1 "):
        cancel_everywhere(recipe, max_steps=1)
    assert not trio.lowlevel.in_trio_run()


def test_the_time_limit_says_that_it_is_one():
    async def tick():
        while True:
            await trio.sleep(1)

    with pytest.raises(AssertionError, match=r"limit of deadlock_after=5\..*raise deadlock_after"):
        cancel_everywhere(tick, deadlock_after=5)


def test_bad_limits_are_refused():
    with pytest.raises(ValueError, match="max_steps must be 1 or more, not 0"):
        cancel_everywhere(noop, max_steps=0)
    with pytest.raises(TypeError, match="deadlock_after must be a number"):
        run_one_rule(recipe, deadlock_after=None)


def test_a_deadlock_shows_the_users_tasks_first_and_folds_the_librarys():
    async def stuck():
        await trio.sleep_forever()

    async def scenario():
        async with open_queue(name="p") as processor, trio.open_nursery() as nursery:
            processor.enqueue_nowait(stuck)
            nursery.start_soon(processor.wait_idle, name="waiter")
            async with open_queue(name="q"), open_queue(name="q"):
                await trio.sleep_forever()

    with pytest.raises(AssertionError) as caught:
        cancel_everywhere(scenario)
    head, main, first, second, folded = lines_of(caught.value)
    assert head == "deadlock in scenario: every task is waiting, and no timer is set"
    assert main == "  the main task is waiting at scenario"
    assert first == "  task 'p worker' is waiting at stuck"
    assert second.startswith("  task 'waiter' is waiting at ")
    assert folded == "  the library's own tasks: p alarm, p watcher, q alarm (2), q watcher (2)"


def test_a_teardown_that_fails_after_a_deadlock_does_not_hide_it():
    class Stuck(TrioStateMachine):
        @rule()
        async def wait(self):
            self.processor = await self.enter(open_queue())
            await trio.sleep_forever()

        async def teardown(self):
            await self.processor.run(noop)

    with pytest.raises(AssertionError, match=r"(?s)deadlock in wait.*teardown then raised"):
        run_state_machine_as_test(Stuck, settings=settings(max_examples=1))


def test_a_check_that_gives_a_coroutine_is_refused():
    with pytest.raises(TypeError, match="nothing would await it"):
        cancel_everywhere(noop, check=lambda: noop())


def test_a_fake_that_crashes_on_the_last_write_fails_the_trial():
    async def scenario():
        stream = await FakeDevice(lambda request: 1 / 0, Delimited(b"\n")).connect()
        await stream.send_all(b"a\n")

    with pytest.raises(ZeroDivisionError):
        cancel_everywhere(scenario)
