"""State machines for the processor and the pool. `--hypothesis-profile long` runs more."""

import logging
import math
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

import pytest
import trio
from hypothesis import strategies as st
from hypothesis.stateful import precondition

from trio_commands import (
    CallbackCommand,
    CommandError,
    CommandPool,
    State,
    current_command,
    open_processor,
)
from trio_commands.testing import TrioStateMachine, check_invariants, initialize, invariant, rule

pytestmark = pytest.mark.usefixtures("caplog")
seconds = st.sampled_from([0, 0.5, 1, 2, 3])
options = st.fixed_dictionaries(
    {},
    optional={
        "priority": st.integers(-1, 1),
        "key": st.sampled_from("ab"),
        "preempt": st.booleans(),
        "start_within": seconds,
        "time_limit": seconds,
        "delay_before_next": seconds,
    },
)


class Boom(Exception):
    pass


@dataclass
class Plan:
    takes: float
    cleanup: float
    raises: bool
    nested: list = field(default_factory=list)


simple_plans = st.builds(Plan, seconds, st.sampled_from([0, 0, 1]), st.booleans())
plans = st.builds(
    Plan, seconds, st.sampled_from([0, 0, 1]), st.booleans(), st.lists(simple_plans, max_size=2)
)


@asynccontextmanager
async def logged(into):
    handler = logging.Handler(logging.ERROR)
    handler.emit = lambda record: into.append(record.exc_info[1])
    logging.getLogger("trio_commands").addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger("trio_commands").removeHandler(handler)


class ProcessorMachine(TrioStateMachine):
    """Mixes every operation. `check_invariants` models the order; the rest is modelled here."""

    @initialize(
        max_pending=st.sampled_from([1, 3, 100]), recoveries=st.lists(simple_plans, max_size=3)
    )
    async def open(self, max_pending, recoveries):
        self.commands, self.scopes, self.inside = [], [], []
        self.raised, self.reported = [], []
        self.endings, self.waiting = Counter(), 0
        self.recoveries, self.max_pending = recoveries, max_pending
        self.is_closed = False
        self.close_now, self.owner = trio.Event(), trio.CancelScope()
        await self.enter(logged(self.reported))
        self.processor = await self.nursery.start(self.own_the_processor)

    async def own_the_processor(self, task_status):
        with ExitStack() as checks, self.owner:
            async with open_processor(
                watchdog=2, max_pending=self.max_pending, recover=self.recover, recover_timeout=2
            ) as processor:
                checks.enter_context(check_invariants(processor))
                processor.add_listener(self.hear)
                task_status.started(processor)
                await self.close_now.wait()
        assert self.inside == [] and all(command.state.is_terminal for command in self.commands)
        self.is_closed = True

    def hear(self, command):
        if command.state is State.PENDING:
            self.commands.append(command)
            self.nursery.start_soon(self.wait_for, command)
        elif command.state.is_terminal:
            self.endings[command.state] += 1

    async def wait_for(self, command):
        self.waiting += 1
        assert (await command.wait()).is_terminal
        self.waiting -= 1

    async def recover(self):
        if self.recoveries:
            await self.body(self.recoveries.pop(), depth=len(self.inside))

    async def body(self, plan, depth=0):
        if len(self.inside) != depth:
            raise SystemExit("two bodies overlapped")  # An Exception would only fail the command.
        self.inside.append(plan)
        try:
            async with trio.open_nursery() as nursery:
                for nested in plan.nested:
                    nursery.start_soon(
                        self.report, self.processor.run(self.body, nested, depth + 1)
                    )
            await trio.sleep(plan.takes)
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(plan.cleanup)
            self.inside.pop()
            if plan.raises:
                self.raised.append(Boom())
                raise self.raised[-1]

    async def report(self, submission):
        try:
            await submission
        except (Boom, CommandError, trio.ClosedResourceError) as error:
            self.reported.append(error)

    async def exclusive(self, body, plan, **options):
        async with self.processor.exclusive(watchdog=2, **options):
            await body(plan)

    @rule(
        way=st.sampled_from(["run", "enqueue", "exclusive"]),
        plan=plans,
        options=options,
        patience=seconds | st.just(math.inf),
    )
    def submit_from_a_task(self, way, plan, options, patience):
        async def caller():
            submit = self.exclusive if way == "exclusive" else getattr(self.processor, way)
            with scope:
                await self.report(submit(self.body, plan, **options))

        self.scopes.append(scope := trio.move_on_after(patience))
        self.nursery.start_soon(caller)

    @rule(plans=st.lists(plans, min_size=1, max_size=3), options=options)
    def enqueue_nowait(self, plans, options):
        for plan in plans:
            with suppress(trio.WouldBlock, trio.ClosedResourceError):
                self.processor.enqueue_nowait(self.body, plan, **options)

    @precondition(lambda self: self.commands)
    @rule(
        back=st.integers(1, 4),
        signal=st.sampled_from(["cancel", "abort", "reset_watchdog"]),
        after=seconds,
    )
    async def signal(self, back, signal, after):
        await trio.sleep(after)  # So that it can fall in the same tick as anything else.
        getattr(self.commands[-back:][0], signal)()

    @precondition(lambda self: self.scopes)
    @rule(back=st.integers(1, 4), after=seconds, ticks=st.integers(0, 3), makes_room=st.booleans())
    async def cancel_a_caller(self, back, after, ticks, makes_room):
        await trio.sleep(after)
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        self.scopes[-back:][0].cancel()
        if makes_room:
            self.processor.cancel_pending()

    @rule(
        control=st.sampled_from(
            ["resume", "pause", "require_recovery", "cancel_pending", "cancel_all"]
        )
    )
    def control(self, control):
        getattr(self.processor, control)()

    @rule(time=seconds)
    async def wait(self, time):
        await trio.sleep(time)

    @precondition(lambda self: len(self.commands) > 12)
    @rule(gracefully=st.booleans())
    def close(self, gracefully):
        self.close_now.set() if gracefully else self.owner.cancel()

    @invariant()
    def the_books_agree(self):
        stats, states = self.processor.statistics(), Counter(c.state for c in self.commands)
        ended = [stats.finished, stats.cancelled, stats.aborted, stats.watchdog]
        assert ended == [self.endings[s] for s in State if s.is_terminal]
        assert ended == [states[s] for s in State if s.is_terminal]
        assert stats.running == states[State.RUNNING]
        assert self.waiting == states[State.PENDING] + states[State.RUNNING]
        assert not stats.waiting_for_room or stats.pending >= self.max_pending

    async def teardown(self):
        if not hasattr(self, "processor"):
            return
        self.close_now.set()
        await trio.sleep(1000)
        assert self.is_closed and self.waiting == 0
        assert self.nursery.child_tasks == set() and current_command() is None
        reported = {id(e) for error in self.reported for e in (error, error.__cause__)}
        failures = [
            c.outcome.error for c in self.commands if c.state in (State.ABORTED, State.WATCHDOG)
        ]
        assert {id(error) for error in self.raised + failures} <= reported


class Pooled(CallbackCommand):
    def on_execute(self):
        pass


class PoolMachine(TrioStateMachine):
    """The model: a place is taken while its command is held, or released but not yet ended."""

    SIZE = 3

    @initialize()
    async def open(self):
        self.processor = await self.enter(open_processor(watchdog=2))
        self.pool = CommandPool(Pooled, self.SIZE)
        self.held, self.submitted, self.spoilt = [], [], []
        self.waiters = 0

    def receive(self, command):
        assert (command.state, command.outcome, command.started) == (State.PENDING, None, False)
        assert command not in self.held + self.spoilt + self.submitted
        self.held.append(command)

    def note_ending(self, command):
        if command.state.is_terminal:
            self.submitted.remove(command)
            if command.started and command.state in (State.CANCELLED, State.WATCHDOG):
                self.spoilt.append(command)

    @property
    def taken(self):
        return len({*self.held, *self.submitted})

    @rule()
    def acquire_nowait(self):
        if self.taken < self.SIZE:
            self.receive(self.pool.acquire_nowait())
        else:
            with pytest.raises(trio.WouldBlock):
                self.pool.acquire_nowait()

    @rule(patience=seconds)
    def acquire(self, patience):
        async def wait():
            self.waiters += 1
            with trio.move_on_after(patience):
                self.receive(await self.pool.acquire())
            self.waiters -= 1

        self.nursery.start_soon(wait)

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 2), submit=st.booleans(), release=st.booleans())
    def use(self, which, submit, release):
        command = self.held[which % len(self.held)]
        if submit and command.state is State.PENDING and command not in self.submitted:
            self.submitted.append(command)
            self.processor.enqueue_nowait(command).add_listener(self.note_ending)
        if release:
            self.held.remove(command)
            self.pool.release(command)

    @precondition(lambda self: self.submitted)
    @rule(which=st.integers(0, 2), signal=st.sampled_from(["finish", "abort", "cancel"]))
    def signal(self, which, signal):
        getattr(self.submitted[which % len(self.submitted)], signal)()

    @rule(time=seconds)
    async def wait(self, time):
        await trio.sleep(time)

    @invariant()
    def nobody_waits_while_there_is_a_place(self):
        assert self.taken == self.SIZE if self.waiters else self.taken <= self.SIZE


TestProcessor = ProcessorMachine.TestCase
TestPool = PoolMachine.TestCase
