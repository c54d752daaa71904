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
    CommandCancelled,
    CommandError,
    CommandPool,
    State,
    current_command,
    open_processor,
    reserve,
)
from trio_commands._processor.rules.scheduler import WAIT
from trio_commands.testing import TrioStateMachine, check_invariants, initialize, invariant, rule
from trio_commands.tracing import EventKind

seconds = st.sampled_from([0, 0.5, 1, 2, 3])
rarely = st.sampled_from([False, False, True])
options = st.fixed_dictionaries(
    {},
    optional={
        "priority": st.integers(-1, 1),
        "key": st.sampled_from("ab"),
        "preempt": rarely,
        "urgent": rarely,
        "read_only": st.booleans(),
        "start_within": seconds,
        "time_limit": seconds,
        "delay_before_next": seconds,
    },
) | st.just({})


class Boom(Exception):
    pass


@dataclass
class Plan:
    takes: float
    cleanup: float
    raises: bool
    nested: list = field(default_factory=list)  # Of (way, plan, options).
    last_word: dict | None = None  # The options of a command in its shielded cleanup.


def plans_around(inner):
    ways = st.sampled_from(["run", "run", "exclusive", "reserve"])
    last_words = st.sampled_from(
        [None, None, None, {}, {"urgent": True}, {"urgent": True, "start_within": 1}]
    )
    nested = st.lists(st.tuples(ways, inner, options), max_size=2)
    return st.builds(Plan, seconds, st.sampled_from([0, 0, 1]), rarely, nested, last_words)


simple_plans = st.builds(Plan, seconds, st.sampled_from([0, 0, 1]), rarely)
plans = plans_around(simple_plans | plans_around(simple_plans))


def insist(condition, problem):
    if not condition:
        raise SystemExit(problem)  # An Exception would only fail the command.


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
        concurrency=st.sampled_from([1, 1, 2, 3, math.inf]),
        max_pending=st.sampled_from([1, 3, math.inf]),
        recoveries=st.lists(plans, max_size=3),
        watchdog=st.sampled_from([2, 7]),
    )
    async def open(self, concurrency, max_pending, recoveries, watchdog):
        self.commands, self.scopes, self.inside = [], [], []
        self.raised, self.reported = [], []
        self.endings, self.waiting, self.settled_at = Counter(), 0, 0
        self.recoveries, self.max_pending = recoveries, max_pending
        self.concurrency, self.watchdog = concurrency, watchdog
        self.is_closed = self.is_halted = False
        self.close_now, self.owner = trio.Event(), trio.CancelScope()
        await self.enter(logged(self.reported))
        self.processor, self.others = await self.nursery.start(self.own_the_processor)

    async def own_the_processor(self, task_status):
        """With two others to reserve: one that is taken before it, and one after."""
        with ExitStack() as checks:
            async with open_processor(watchdog=2) as earlier:
                with self.owner:
                    async with (
                        open_processor(
                            watchdog=self.watchdog,
                            concurrency=self.concurrency,
                            max_pending=self.max_pending,
                            recover=self.recover,
                            recover_timeout=2,
                        ) as processor,
                        open_processor(watchdog=2) as later,
                    ):
                        for each in (earlier, processor, later):
                            checks.enter_context(check_invariants(each))
                        processor.add_listener(self.hear)
                        processor.add_observer(self.check_settling)
                        task_status.started((processor, [earlier, later]))
                        await self.close_now.wait()
        assert self.inside == [] and all(command.state.is_terminal for command in self.commands)
        self.is_closed = True

    def hear(self, command):
        if command.state is State.PENDING:
            self.commands.append(command)
            self.nursery.start_soon(self.wait_for, command)
        elif command.state.is_terminal:
            self.endings[command.state] += 1

    def check_settling(self, event):
        if event.kind is EventKind.SETTLING:
            self.settled_at = max(self.settled_at, event.time + event.detail)
        elif event.kind is EventKind.RECOVERY_STARTED:
            insist(event.time >= self.settled_at, "recovery began while settling")

    async def wait_for(self, command):
        self.waiting += 1
        assert (await command.wait()).is_terminal
        self.waiting -= 1

    async def recover(self):
        if self.recoveries:
            # It may be for an urgent command, so only `check_invariants` can judge what is in it.
            await self.body(self.recoveries.pop(), {"urgent": True})

    async def body(self, plan, flags, siblings=None):
        """`siblings` are the bodies that it must take turns with."""
        if not flags.get("urgent"):
            insist(trio.current_time() >= self.settled_at, "a body began while settling")
            insist(flags.get("read_only") or not self.is_halted, "a body began during a halt")
            if siblings is not None:
                limit = self.concurrency if siblings is self.inside else 1
                insist(siblings.count("ordinary") < limit, "too many bodies overlapped")
        kind = "special" if flags.get("urgent") or flags.get("reserves") else "ordinary"
        siblings = [] if siblings is None else siblings
        siblings.append(kind)
        try:
            async with trio.open_nursery() as nursery:
                children = []
                inherited = {name: True for name in ("urgent", "read_only") if flags.get(name)}
                for way, nested, options in plan.nested:
                    nursery.start_soon(self.submit, way, nested, options, inherited, children)
            await trio.sleep(plan.takes)
        finally:
            with trio.CancelScope(shield=True):
                if plan.last_word is not None:
                    await self.submit("run", Plan(0.5, 0, False), plan.last_word, inherited, [])
                await trio.sleep(plan.cleanup)
            siblings.remove(kind)
            if plan.raises:
                self.raised.append(Boom())
                raise self.raised[-1]

    async def submit(self, way, plan, options, inherited, siblings):
        flags = options | inherited
        try:
            if way == "exclusive":
                async with self.processor.exclusive(watchdog=self.watchdog, **options):
                    await self.body(plan, flags, siblings)
            elif way == "reserve":
                async with reserve(self.processor, watchdog=self.watchdog, **options):
                    await self.body(plan, flags | {"reserves": True}, siblings)
            elif way == "reserve all":
                async with reserve(self.processor, *self.others, watchdog=self.watchdog, **options):
                    # It had its turn here before it waited for the last one.
                    await self.body(plan, flags | {"urgent": True}, siblings)
            else:
                await getattr(self.processor, way)(self.body, plan, flags, siblings, **options)
        except (Boom, CommandError, trio.ClosedResourceError) as error:
            self.reported.append(error)

    @rule(
        way=st.sampled_from(["run", "run", "enqueue", "exclusive", "reserve", "reserve all"]),
        plan=plans,
        options=options,
        patience=seconds | st.just(math.inf),
    )
    def submit_from_a_task(self, way, plan, options, patience):
        async def caller():
            with scope:
                await self.submit(way, plan, options, {}, self.inside)

        self.scopes.append(scope := trio.move_on_after(patience))
        self.nursery.start_soon(caller)

    @rule(way=st.sampled_from(["run", "enqueue"]), plan=simple_plans)
    def monitor(self, way, plan):
        self.submit_from_a_task(way, plan, {"read_only": True}, math.inf)

    @rule(which=st.integers(0, 1), action=st.sampled_from(["occupy", "halt", "cancel_all"]))
    def disturb_another_processor(self, which, action):
        other = self.others[which]
        if action == "occupy":
            with suppress(trio.ClosedResourceError):
                other.enqueue_nowait(trio.sleep, 1.5)
        else:
            getattr(other, action)()
            other.clear_halt()

    @rule(after=seconds, ticks=st.integers(0, 3), clears=st.booleans())
    async def halt(self, after, ticks, clears):
        await trio.sleep(after)
        for _ in range(ticks):
            await trio.lowlevel.checkpoint()
        self.is_halted = True
        self.processor.halt("test")
        if clears:
            self.clear_halt()

    @precondition(lambda self: self.is_halted)
    @rule()
    def clear_halt(self):
        self.is_halted = False
        self.processor.clear_halt()

    @rule(plans=st.lists(plans, min_size=1, max_size=3), options=options)
    def enqueue_nowait(self, plans, options):
        for plan in plans:
            with suppress(trio.WouldBlock, trio.ClosedResourceError):
                self.processor.enqueue_nowait(self.body, plan, options, self.inside, **options)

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
        assert stats.halted == self.is_halted

    @invariant()
    def nothing_waits_without_a_reason(self):
        """A lost wakeup or a deadlock would otherwise pass for a watchdog that ran out."""
        scheduler, top = self.processor._scheduler, self.processor._scheduler.top
        turns = list(top.all_turns())
        for level in (top, *(turn.inner for turn in turns if turn.inner)):
            job = scheduler.next_in(level)
            # Its own task may still be leaving the nested recovery that it gave up on.
            is_unwinding = job is not None and job.scope is not None and scheduler.gate.recovery
            assert job is None or is_unwinding or scheduler.action_for(job) is WAIT
        if trio.current_time() >= self.settled_at:
            innermost = [turn for turn in turns if not (turn.inner and turn.inner.turns)]
            assert not turns or any(not turn.inner or turn.inner.is_idle for turn in innermost)
            assert turns or scheduler.is_paused or not scheduler.queue.size

    async def teardown(self):
        if not hasattr(self, "processor"):
            return
        self.close_now.set()
        await trio.sleep(1000)
        assert self.is_closed and self.waiting == 0
        assert self.nursery.child_tasks == set() and current_command() is None
        reported = {id(e) for error in self.reported for e in (error, error.__cause__)}
        failures = [
            c.outcome.error
            for c in self.commands
            if c.state in (State.ABORTED, State.WATCHDOG)
            # A reservation that two of its processors have cancelled raises only one of the two.
            and not (c.name == "reserve" and isinstance(c.outcome.error, CommandCancelled))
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


TestProcessor = pytest.mark.usefixtures("caplog")(ProcessorMachine.TestCase)
TestPool = pytest.mark.usefixtures("caplog")(PoolMachine.TestCase)
