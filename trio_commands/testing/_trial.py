"""One run of a scenario, and the chances that it gives to disturb it.

A trial decides nothing. It offers each chance to a plan, does what the plan says, and writes that
down for the story. The chances are where real life has them::

    the clock reaches a timer ── stall ── timers fire ── cancel ── a task's step ── cancel, stall
                                                                    ├ enters a scope ── cancel
                                                                    └ makes a request ── fault

A stall before timers fire makes near ones fire together. A cancellation before a step finds a task
that has been woken, and has yet to run. Each chance also says which line of the user's code ran
last, so that a plan can aim at a line that runs once as well as at one that runs all day.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import outcome
import trio
from hypothesis import strategies as st
from trio.lowlevel import Task
from trio.testing import MockClock

from trio_commands._common.errors import reraise
from trio_commands.devices._protocol.errors import preview
from trio_commands.testing._fake_device import FakeDevice
from trio_commands.testing._faults import Fault, check_fault, faults
from trio_commands.testing._guest import GuestRun, Limits
from trio_commands.testing._places import Place, calling_line, cancelled_at, users_lines, waiting_in
from trio_commands.testing._plans import Chance, Kind, Moment, Plan

T = TypeVar("T")
Draw = Callable[[st.SearchStrategy[Any]], Any]
_CLEAN_FAULTS = faults()
MOST_TASKS_TOLD = 5


class Trial:
    """What a scenario uses to say what may go wrong. Get one from `explore`."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @contextmanager
    def cancellable(self) -> Iterator[trio.CancelScope]:
        """`with` this for a cancel scope that may be cancelled at any step while it is open.

        There may be several, in any tasks. The scenario goes on after the block.
        """
        with trio.CancelScope() as scope, self._run.watching(scope):
            yield scope

    def inject_faults(
        self, fake: FakeDevice, strategy: st.SearchStrategy[Fault | None] = _CLEAN_FAULTS
    ) -> None:
        """From now on, any request to a fake device may get a fault.

        Args:
            fake: The faults that its `inject` has queued still go first.
            strategy: Where the faults are drawn from. By default, `faults()`.

        Raises:
            TypeError: `fake` is not a `FakeDevice`, or `strategy` is not a strategy.
        """
        if not isinstance(fake, FakeDevice):
            raise TypeError(f"fake must be a FakeDevice, not {fake!r}")
        _check_strategy(strategy)
        fake._unqueued_fault = lambda request: self._run.fault_for(
            request, len(fake.received) + 1, strategy
        )

    def draw(self, strategy: st.SearchStrategy[T]) -> T:
        """A value that varies from run to run, and shrinks with a failure.

        Args:
            strategy: Any of Hypothesis's.

        Raises:
            TypeError: It is not a strategy.
        """
        _check_strategy(strategy)
        value: T = self._run.draw(strategy)
        self._run.tell(f"the scenario drew {value!r}")
        return value


def _check_strategy(strategy: object) -> None:
    if not isinstance(strategy, st.SearchStrategy):
        raise TypeError(f"strategy must be a Hypothesis strategy, not {strategy!r}")


class _Target:
    """A scope that may be cancelled."""

    def __init__(self, scope: trio.CancelScope) -> None:
        self.scope = scope
        self.task = trio.lowlevel.current_task()
        self.outer_nurseries = len(self.task.child_nurseries)
        self.told: list[Place] = []  # Where its tasks were when it was cancelled.


class Run(trio.abc.Instrument):
    """The inside of a trial. `story` tells what was done to it."""

    def __init__(self, plan: Plan, max_stall: float) -> None:
        self.story: list[str] = []
        self._plan = plan
        self._stall_left = max_stall
        self._stop: BaseException | None = None
        self._targets: list[_Target] = []
        self._steps = 0
        self._place = Place()
        self._time_seen = 0.0

    def perform(
        self, scenario: Callable[[Trial], Awaitable[object]], name: str, limits: Limits, draw: Draw
    ) -> None:
        async def main() -> None:
            trio.lowlevel.add_instrument(self)
            try:
                await scenario(Trial(self))
            finally:
                trio.lowlevel.remove_instrument(self)

        self._draw = draw
        try:
            guest = GuestRun(main, limits)
            guest.run_until(lambda: False, name)
            if isinstance(guest.ending, outcome.Error):
                reraise(guest.ending.error)
        finally:
            if self._stop is not None:
                reraise(self._stop)

    def tell(self, text: str) -> None:
        self.story.append(f"after {trio.current_time():g} s, {text}")

    def draw(self, strategy: st.SearchStrategy[Any]) -> Any:
        try:
            return self._draw(strategy)
        except BaseException as stop:  # How Hypothesis ends an example. Trio must not lose it.
            self._stop = self._stop or stop
            raise

    # The chances

    def after_io_wait(self, timeout: float) -> None:
        if trio.current_time() != self._time_seen:
            self._offer_stall(Moment.TIMER)

    def before_task_step(self, task: Task) -> None:
        self._place = users_lines(task) or self._place
        self._offer_cancellation(Moment.BEFORE_STEP)

    def after_task_step(self, task: Task) -> None:
        self._steps += 1
        self._place = users_lines(task) or self._place
        self._offer_cancellation(Moment.AFTER_STEP)
        self._offer_stall(Moment.AFTER_STEP)

    @contextmanager
    def watching(self, scope: trio.CancelScope) -> Iterator[None]:
        self._targets.append(target := _Target(scope))
        place = calling_line()
        if self._plan.strike(Chance(Kind.CANCEL, Moment.ENTRY, place)) is not None:
            self._cancel(target, "on entry", [place])
        try:
            yield
        except BaseException as error:
            # A task that had been woken already goes on to its next checkpoint.
            line = cancelled_at(error)
            if target.told and line and not any(line[0] in place for place in target.told):
                self.tell(f"the cancellation was raised at {line}")
            raise
        finally:
            if not target.told:
                self._targets.remove(target)

    def fault_for(
        self, request: bytes, number: int, strategy: st.SearchStrategy[Fault | None]
    ) -> Fault | None:
        if self._plan.strike(Chance(Kind.FAULT, Moment.REQUEST, self._place)) is None:
            return None
        if (fault := check_fault(self.draw(strategy))) is not None:
            self.tell(f"request {number}, {preview(request)}, got {fault}")
        return fault

    def _offer_stall(self, moment: Moment) -> None:
        if self._stall_left > 0:
            luck = self._plan.strike(Chance(Kind.STALL, moment, self._place))
            if luck is not None:
                self._stall(self._stall_left * min(1, 3 * luck), moment)  # Most take all there is.
        self._time_seen = trio.current_time()

    def _offer_cancellation(self, moment: Moment) -> None:
        if self._targets:
            luck = self._plan.strike(Chance(Kind.CANCEL, moment, self._place))
            if luck is not None:
                target = self._targets[int(luck * len(self._targets))]
                places = waiting_in(target.task, target.outer_nurseries)
                self._cancel(target, f"at step {self._steps}", places)

    # Doing it

    def _stall(self, seconds: float, moment: Moment) -> None:
        where = "as a timer was due" if moment is Moment.TIMER else f"at {self._place}"
        self.tell(f"the clock jumped {seconds:.3g} s, {where}")
        clock = trio.lowlevel.current_clock()
        assert isinstance(clock, MockClock)
        clock.jump(seconds)
        self._stall_left -= seconds

    def _cancel(self, target: _Target, when: str, places: list[Place]) -> None:
        target.told = places
        lines = places[:MOST_TASKS_TOLD]
        self.tell(f"the block was cancelled {when}, at " + "\n    and at ".join(map(str, lines)))
        self._targets.remove(target)
        target.scope.cancel()
