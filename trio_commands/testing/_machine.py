"""Hypothesis state machines with async rules."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, TypeVar

import outcome
import trio
from hypothesis import stateful
from hypothesis import strategies as st
from trio.testing import wait_all_tasks_blocked

from trio_commands._common.callables import name_of
from trio_commands._common.calling import call_user
from trio_commands._common.errors import add_note, has_cancellation, leaves, reraise
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands.testing._guest import DEADLOCK_AFTER, MAX_STEPS, GuestRun, Limits

T = TypeVar("T")
Method = Callable[..., Any]


class _Example:
    """The Trio run of one example. Every rule runs in its main task, like lines of one function."""

    nursery: trio.Nursery

    def __init__(self, limits: Limits) -> None:
        self.stack = AsyncExitStack()
        self._request: Callable[[], object] | None = None
        self._result: outcome.Outcome[Any] | None = None
        self._settles = True
        self._is_closing = False
        self._wakeup = Wakeup()
        self._guest = GuestRun(self._main, limits)

    def call(self, fn: Callable[[], object], *, settle: bool) -> Any:
        self._request, self._result, self._settles = fn, None, settle
        self._step_until(lambda: self._result, name_of(fn))
        assert self._result is not None, "the example's Trio run was cancelled, or has ended"
        if isinstance(self._result, outcome.Error):
            reraise(self._result.error)
        return self._result.unwrap()

    @property
    def has_ended(self) -> bool:
        return self._guest.ending is not None

    def close(self, *, has_failed: bool) -> None:
        if self.has_ended:
            return
        if has_failed:  # An orderly close could hang, or hide the failure behind another.
            self._guest.abandon()
        else:
            self._is_closing = True
            self._step_until(lambda: False, "teardown")

    def _step_until(self, is_done: Callable[[], object], what: str) -> None:
        if not self.has_ended:
            self._wakeup.wake()
        self._guest.run_until(is_done, what)
        if isinstance(ending := self._guest.ending, outcome.Error):
            first, *others = leaves(ending.error)  # A task's crash, without our nurseries' groups.
            reraise(ending.error if others else first)

    async def _main(self) -> None:
        # The user's nursery has a task of its own, so that it can end before what was entered.
        async with trio.open_nursery() as outer, self.stack:
            has_ended = await outer.start(self._host_nursery, name="host of self.nursery")
            while not self._is_closing:
                if (request := self._request) is None:
                    await self._wakeup.wait()
                else:
                    self._request = None
                    self._result = await self._perform(request)
            self.nursery.cancel_scope.cancel()
            await has_ended.wait()

    async def _host_nursery(self, task_status: trio.TaskStatus[trio.Event]) -> None:
        async with trio.open_nursery() as self.nursery:
            task_status.started(has_ended := trio.Event())
            await trio.sleep_forever()
        has_ended.set()

    async def _perform(self, request: Callable[[], object]) -> outcome.Outcome[Any]:
        try:
            value = await call_user(request)
        except BaseException as error:  # Hypothesis stops an example with a BaseException.
            if has_cancellation(error):
                raise
            return outcome.Error(error)
        if self._settles:
            await wait_all_tasks_blocked()
        return outcome.Value(value)


class TrioStateMachine(stateful.RuleBasedStateMachine):
    """A `RuleBasedStateMachine` whose examples each run in a fresh Trio run, in virtual time.

    Hypothesis calls its rules in random orders, and shrinks a failure to the shortest one. The
    clock moves only while a rule waits. A rule that is stuck fails with an `AssertionError` that
    shows where each task waits::

        class Queue(TrioStateMachine):
            @initialize()
            async def open(self):
                self.processor = await self.enter(open_processor(watchdog=5))

            @rule(seconds=integers(0, 4))
            async def run(self, seconds):
                await self.processor.run(trio.sleep, seconds)

        TestQueue = Queue.TestCase

    Attributes:
        deadlock_after: Virtual seconds after which a rule is stuck, if other tasks keep ticking.
        max_steps: How many task steps one rule may take, or `math.inf`. Set both on your class.
    """

    deadlock_after: float = DEADLOCK_AFTER
    max_steps: float = MAX_STEPS

    def __init__(self) -> None:
        super().__init__()
        self.__example: _Example | None = None
        self.__handled = sys.exception()
        # Hypothesis calls this. The run must end even if an override forgets `super()`.
        self.teardown = self.__tear_down  # type: ignore[method-assign]

    @stateful.initialize(seed=st.random_module())
    def shuffle_tasks(self, seed: object) -> None:
        """Vary the order in which Trio runs tasks from one example to the next.

        Hypothesis calls this, so it shows in the steps of a failure, which replay exactly.

        Args:
            seed: Not used. Drawing it is what seeds Trio's scheduler.
        """

    @property
    def nursery(self) -> trio.Nursery:
        """A nursery for background tasks, which is cancelled at teardown.

        A crash in one of its tasks fails the current rule.

        Raises:
            RuntimeError: No rule has run yet, as in `__init__`.
        """
        return self.__current().nursery

    async def enter(self, manager: AbstractAsyncContextManager[T]) -> T:
        """Enter an async context manager, and stay in it until teardown.

        Args:
            manager: Such as `open_processor(...)`. The last one entered is the first to be left.

        Returns:
            What `async with manager` would give.

        Raises:
            RuntimeError: No rule has run yet.
            Exception: Whatever entering it raised.
        """
        return await self.__current().stack.enter_async_context(manager)

    def _call_in_trio(self, fn: Callable[[], object], *, settle: bool) -> Any:
        if self.__example is None:
            self.__example = _Example(Limits(self.deadlock_after, self.max_steps))
        return self.__example.call(fn, settle=settle)

    def __current(self) -> _Example:
        if self.__example is None:
            raise RuntimeError("Trio starts with the first rule: do this in an @initialize method")
        return self.__example

    def __tear_down(self) -> None:
        failure = sys.exception()
        has_failed = failure is not self.__handled
        has_crashed = self.__example is not None and self.__example.has_ended
        teardown = functools.partial(type(self).teardown, self)
        try:
            if type(self).teardown is not TrioStateMachine.teardown:
                if has_crashed:
                    self.__example = None  # That run has ended, so the override gets a new one.
                self._call_in_trio(teardown, settle=False)
        except Exception as error:
            if failure is None or not (has_failed and has_crashed):
                raise
            add_note(failure, f"With all that was entered closed, teardown then raised {error!r}")
        finally:
            if self.__example is not None:
                self.__example.close(has_failed=has_failed)


def _in_trio(decorate: Callable[[Method], Any], *, settle: bool) -> Callable[[Method], Method]:
    def wrap(method: Method) -> Any:
        @functools.wraps(method)
        def run(self: TrioStateMachine, *args: Any, **kwargs: Any) -> Any:
            if trio.lowlevel.in_trio_task():  # One rule is calling another.
                return method(self, *args, **kwargs)
            if not isinstance(self, TrioStateMachine):
                raise TypeError(f"{type(self).__name__} must derive from TrioStateMachine")
            return self._call_in_trio(
                functools.partial(method, self, *args, **kwargs), settle=settle
            )

        return decorate(run)

    return wrap


def rule(**arguments: Any) -> Callable[[Method], Method]:
    """Make an async or plain method of a `TrioStateMachine` a step that Hypothesis may take.

    After it, all tasks run until they block::

        @rule(celsius=integers(20, 90))
        async def set_point(self, celsius):
            await self.bath.set_point(celsius)

    Args:
        arguments: As for Hypothesis's `rule`: a strategy or bundle for each of the method's
            parameters, and `target` or `targets` for its result.

    Raises:
        hypothesis.errors.InvalidArgument: Hypothesis refuses one of the arguments.
        TypeError: When the rule runs, its class is not a `TrioStateMachine`.
    """
    return _in_trio(stateful.rule(**arguments), settle=True)


def initialize(**arguments: Any) -> Callable[[Method], Method]:
    """Make an async or plain method run once in each example, before any rule.

    Open things here, since Trio is not running yet in `__init__`.

    Args:
        arguments: As for `rule`, but with no bundles to draw from.

    Raises:
        hypothesis.errors.InvalidArgument: Hypothesis refuses one of the arguments.
        TypeError: When the method runs, its class is not a `TrioStateMachine`.
    """
    return _in_trio(stateful.initialize(**arguments), settle=True)


def invariant(*, check_during_init: bool = False) -> Callable[[Method], Method]:
    """Make an async or plain method a check that runs after every rule, and fails by raising.

    Args:
        check_during_init: Also run it before all the `initialize` methods have.

    Raises:
        TypeError: When the check runs, its class is not a `TrioStateMachine`.
    """
    return _in_trio(stateful.invariant(check_during_init=check_during_init), settle=False)
