"""The kit finds each planted bug, and shrinks it to four steps or fewer."""

from contextlib import suppress

import pytest
import trio
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from tests.helpers import fail, order_of_arrival
from trio_commands.devices import Delimited
from trio_commands.testing import FakeDevice, TrioStateMachine, faults, initialize, invariant, rule


class GoesOnAfterATimeout(TrioStateMachine):
    drain_for = 0

    @initialize()
    async def connect(self):
        self.wire = FakeDevice(lambda request: request, Delimited(b"\n"))
        self.stream, self.asked = await self.wire.connect(), 0

    @rule(fault=faults())
    async def ask(self, fault):
        self.wire.inject(fault)
        self.asked += 1
        request, reply = b"%d\n" % self.asked, b""
        with trio.move_on_after(1), suppress(trio.BrokenResourceError):
            await self.stream.send_all(request)
            while not reply.endswith(b"\n"):
                reply += await self.stream.receive_some(1) or b"hung up\n"
            assert reply in (request, b"hung up\n"), "wrong answer"
            return
        with trio.move_on_after(self.drain_for):
            async for _ in self.stream:
                pass


class DrainsTooBriefly(GoesOnAfterATimeout):
    drain_for = 3


class NeedsOneTaskOrder(TrioStateMachine):
    @rule()
    async def race(self):
        order = await order_of_arrival(4)
        assert order != [2, 0, 3, 1], "unlucky order"


class Deadlocks(TrioStateMachine):
    shield = False

    @initialize()
    def make_locks(self):
        self.locks = [trio.Lock(), trio.Lock()]

    async def take_both(self, first):
        with trio.CancelScope(shield=self.shield):
            async with self.locks[first]:
                await trio.sleep(1)
                async with self.locks[1 - first]:
                    pass

    @rule(first=st.integers(0, 1))
    def in_the_background(self, first):
        self.nursery.start_soon(self.take_both, first)

    @rule()
    async def in_the_foreground(self):
        await self.take_both(0)


class DeadlocksUnderAShield(Deadlocks):
    shield = True


class DeadlocksBesideATicker(Deadlocks):
    deadlock_after = 100

    @initialize()
    def make_locks(self):
        async def tick():
            while True:
                await trio.sleep(1)

        super().make_locks()
        self.nursery.start_soon(tick)


class CrashesInTheBackground(TrioStateMachine):
    @rule()
    def start(self):
        self.nursery.start_soon(fail, OSError("crashed"), 5)

    @rule()
    async def wait(self):
        await trio.sleep(10)

    @invariant()
    async def is_checked(self):
        await trio.lowlevel.checkpoint()


def find(machine, kind):
    with pytest.raises(kind) as caught:
        quick = settings(
            settings.get_profile("quick"),
            stateful_step_count=8,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
        )
        run_state_machine_as_test(seed(1)(machine), settings=quick)
    lines = "\n".join(caught.value.__notes__).splitlines()
    plumbing = ("shuffle_tasks", "is_checked", "teardown")
    trace = [line for line in lines if line.startswith("state.")]
    return caught.value, trace, [line for line in trace if not any(p in line for p in plumbing)]


@pytest.mark.parametrize(
    ("machine", "kind", "message"),
    [
        (GoesOnAfterATimeout, AssertionError, "wrong answer"),
        (DrainsTooBriefly, AssertionError, "wrong answer"),
        (NeedsOneTaskOrder, AssertionError, "unlucky order"),
        (Deadlocks, AssertionError, "at take_both"),
        (DeadlocksUnderAShield, AssertionError, "deadlock in in_the_foreground: every task"),
        (DeadlocksBesideATicker, AssertionError, "deadlock in in_the_foreground: it has not"),
        (CrashesInTheBackground, OSError, "crashed"),
    ],
)
def test_the_bug_is_found_and_shrunk(machine, kind, message):
    error, _, steps = find(machine, kind)
    assert message in str(error) and 1 <= len(steps) <= 3  # And one that draws the task order.
    assert trio.run(trio.sleep, 0) is None  # The guest run was ended.


def test_the_same_seed_gives_the_same_trace():
    assert find(NeedsOneTaskOrder, AssertionError)[1] == find(NeedsOneTaskOrder, AssertionError)[1]
