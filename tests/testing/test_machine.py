import time
from contextlib import ExitStack, asynccontextmanager

import pytest
import trio
from hypothesis import assume, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    precondition,
    run_state_machine_as_test,
)

from tests.helpers import fail
from trio_commands.testing import TrioStateMachine, initialize, invariant, rule


def run(machine, examples=1):
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, stateful_step_count=8)
    )


def run_one_rule(body, **attributes):
    run(type("Machine", (TrioStateMachine,), {"only": rule()(body), **attributes}))


def test_hypothesis_features_work_and_time_moves_only_while_a_rule_waits():
    used = set()

    class Machine(TrioStateMachine):
        naps = Bundle("naps")
        slept = 0

        @rule(target=naps, data=st.data())
        async def choose(self, data):
            self.nursery.start_soon(trio.sleep, 1)
            await trio.lowlevel.checkpoint()
            assume((seconds := data.draw(st.integers(0, 5))) != 3)
            note(seconds)
            return seconds

        @rule(seconds=naps)
        async def sleep(self, seconds):
            await trio.sleep(seconds)
            self.slept += seconds

        @precondition(lambda self: self.slept)
        @rule()
        async def outside(self):
            used.add(("outside", self.slept > 0))
            await self.sleep(1)

        @rule()
        @precondition(lambda self: self.slept)
        async def inside(self):
            used.add(("inside", self.slept > 0))

        @invariant()
        def the_clock_agrees(self):
            assert trio.current_time() == self.slept

    run(Machine, examples=50)
    assert used == {("outside", True), ("inside", True)}


def test_teardown_ends_the_override_then_the_nursery_then_what_was_entered():
    order = []

    @asynccontextmanager
    async def resource():
        async with trio.open_nursery():
            yield "entered"
            await trio.sleep(1)
            order.append("resource")

    async def task():
        try:
            await trio.sleep_forever()
        finally:
            order.append("task")

    class Machine(TrioStateMachine):
        @initialize()
        async def start(self):
            assert await self.enter(resource()) == "entered"
            self.nursery.start_soon(task)

        @rule()
        def nothing(self):
            pass

        async def teardown(self):
            order.append("override")

    run(Machine, examples=5)
    assert order[-3:] == ["override", "task", "resource"]


def test_an_override_of_teardown_does_not_hide_a_crash():
    calls = []
    with pytest.raises(OSError):
        run_one_rule(
            lambda self: self.nursery.start_soon(fail, OSError()),
            teardown=lambda _: calls.append(1),
        )
    assert calls


def test_a_long_sleep_and_a_thread_are_no_deadlock():
    async def patient(self):
        await trio.sleep(1e9)
        await trio.to_thread.run_sync(time.sleep, 0.005)
        done.append(True)

    done = []
    run_one_rule(patient)
    assert done


def test_even_a_shield_that_cannot_be_found_does_not_keep_the_run_alive():
    async def stuck(self):
        with ExitStack() as stack:
            stack.enter_context(trio.CancelScope(shield=True))
            await trio.sleep_forever()

    with pytest.raises(
        AssertionError, match=r"(?s)deadlock in stuck.*at stuck \(test_machine.py:\d+\)"
    ):
        run_one_rule(stuck)
    assert not trio.lowlevel.in_trio_run()


def test_misuse():
    class Early(TrioStateMachine):
        def __init__(self):
            super().__init__()
            self.nursery.start_soon(trio.sleep, 1)

        @rule()
        def nothing(self):
            pass

    with pytest.raises(RuntimeError, match="@initialize"):
        run(Early)
    with pytest.raises(TypeError, match="derive from TrioStateMachine"):
        run(type("Plain", (RuleBasedStateMachine,), {"only": rule()(lambda self: None)}))
