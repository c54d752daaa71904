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
from trio_commands.testing._fake_device import FakeDevice, Overseer, overseer
from trio_commands.testing._faults import Fault, check_fault, faults
from trio_commands.testing._guest import GuestRun, Limits, is_abandoned
from trio_commands.testing._places import (
    Place,
    called,
    calling_line,
    cancelled_at,
    family,
    places_of,
    users_lines,
)
from trio_commands.testing._plans import Chance, Kind, Moment, Plan
from trio_commands.testing._story import Story

T = TypeVar("T")
Draw = Callable[[st.SearchStrategy[Any]], Any]
_CLEAN_FAULTS = faults()


class Trial:
    """What a scenario uses to say what may go wrong. Get one from `explore`."""

    def __init__(self, run: Run) -> None:
        self._run = run

    @contextmanager
    def cancellable(self) -> Iterator[trio.CancelScope]:
        """`with` this for a cancel scope that may be cancelled at any step while it is open.

        There may be several, in any tasks. The scenario goes on after the block.
        """
        with self._run.cancellable(f"the block at {calling_line()}") as scope:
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
        self._run.fault_strategies[fake] = strategy

    def draw(self, strategy: st.SearchStrategy[T]) -> T:
        """A value that varies from run to run, and shrinks with a failure.

        Args:
            strategy: Any of Hypothesis's.

        Raises:
            TypeError: It is not a strategy.
        """
        _check_strategy(strategy)
        value: T = self._run.draw(strategy)
        self._run.story.tell(f"the scenario drew {value!r}")
        return value


def _check_strategy(strategy: object) -> None:
    if not isinstance(strategy, st.SearchStrategy):
        raise TypeError(f"strategy must be a Hypothesis strategy, not {strategy!r}")


class _Target:
    """A scope that may be cancelled."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.scope = trio.CancelScope()
        self.task = trio.lowlevel.current_task()
        self.told: list[Place] | None = None  # Where the tasks were when it was cancelled.


class Run(trio.abc.Instrument, Overseer):
    """The inside of a trial. `story` tells what was done to it."""

    def __init__(self, plan: Plan, max_stall: float) -> None:
        self.story = Story()
        self.fault_strategies: dict[FakeDevice, st.SearchStrategy[Fault | None]] = {}
        self._plan = plan
        self._stall_left = max_stall
        self._stop: BaseException | None = None
        self._targets: list[_Target] = []
        self._place = Place()
        self._time_seen = 0.0
        self._steps_after_stall: dict[float, list[str]] = {}  # By the time at which it ended.

    def perform(
        self, scenario: Callable[[Trial], Awaitable[object]], name: str, limits: Limits, draw: Draw
    ) -> None:
        async def main() -> None:
            self._main_task = trio.lowlevel.current_task()
            overseer.set(self)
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
        steps = self._steps_after_stall.get(trio.current_time())
        if steps is not None and not is_abandoned() and (place := users_lines(task)):
            steps.append(f"then {called(task)} went on from {Place(place[-1:])}")

    def after_task_step(self, task: Task) -> None:
        self._place = users_lines(task) or self._place
        self._offer_cancellation(Moment.AFTER_STEP)
        self._offer_stall(Moment.AFTER_STEP)

    @contextmanager
    def cancellable(self, name: str) -> Iterator[trio.CancelScope]:
        self._targets.append(target := _Target(name))
        with target.scope:
            if self._plan.strike(Chance(Kind.CANCEL, Moment.ENTRY, name)) is not None:
                self._cancel(target, {target.task: calling_line()})
            try:
                yield target.scope
            except BaseException as error:
                # A task may go on from where it was: if it was awake already, or in a `finally`.
                place = cancelled_at(error)
                if target.told is not None and place and str(place) not in map(str, target.told):
                    self.story.tell(f"the cancellation interrupted {place}")
                raise
            finally:
                if target.told is None:
                    self._targets.remove(target)

    def fault_for(self, fake: FakeDevice) -> Fault | None:
        if fake not in self.fault_strategies:
            return None
        if self._plan.strike(Chance(Kind.FAULT, Moment.REQUEST, self._place)) is None:
            return None
        return check_fault(self.draw(self.fault_strategies[fake]))

    def note_request(self, fake: FakeDevice, request: bytes, fault: Fault | None) -> None:
        self.story.note_request(fake, request, fault)

    def _offer_stall(self, moment: Moment) -> None:
        if self._stall_left > 0:
            luck = self._plan.strike(Chance(Kind.STALL, moment, self._place))
            if luck is not None:
                self._stall(self._stall_left * min(1, 3 * luck))  # Most take all there is.
        self._time_seen = trio.current_time()

    def _offer_cancellation(self, moment: Moment) -> None:
        if self._targets:
            luck = self._plan.strike(Chance(Kind.CANCEL, moment, self._place))
            if luck is not None:
                target = self._targets[int(luck * len(self._targets))]
                # Not only the block's tasks: a command that it awaits runs in the processor's.
                self._cancel(target, places_of([*family(target.task), *family(self._main_task)]))

    # Doing it

    def _stall(self, seconds: float) -> None:
        """The story has the steps that follow, as their order is what a stall changes."""
        steps = self.story.tell(f"the whole program stalled for {seconds:.3g} s")
        clock = trio.lowlevel.current_clock()
        assert isinstance(clock, MockClock)
        clock.jump(seconds)
        self._stall_left -= seconds
        self._steps_after_stall[clock.current_time()] = steps

    def _cancel(self, target: _Target, places: dict[Task, Place]) -> None:
        target.told = list(places.values())
        details = [f"{called(task)} was at {place}" for task, place in places.items()]
        self.story.tell(f"{target.name} was cancelled in {called(target.task)}", *details)
        self._targets.remove(target)
        target.scope.cancel()
