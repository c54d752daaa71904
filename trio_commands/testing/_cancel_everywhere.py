"""Cancelling a scenario at each point where it could be cancelled."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable

from hypothesis import strategies as st
from outcome import Error, Outcome, capture

from trio_commands._common.callables import check_callable, check_plain, name_of
from trio_commands._common.errors import add_note, reraise
from trio_commands.testing._guest import DEADLOCK_AFTER, MAX_STEPS, Limits
from trio_commands.testing._plans import Kind, Moment, Plan
from trio_commands.testing._searching import check_outside_trio, once
from trio_commands.testing._story import UNDISTURBED
from trio_commands.testing._trial import Run, Trial

_STEPS = Kind.CANCEL, Moment.AFTER_STEP
Scenario = Callable[[], Awaitable[object]]


def cancel_everywhere(
    scenario: Scenario,
    *,
    check: Callable[[], object] | None = None,
    deadlock_after: float = DEADLOCK_AFTER,
    max_steps: float = MAX_STEPS,
) -> int:
    """Test that cleanup works wherever a cancellation lands.

    The scenario runs undisturbed, and then once for each of its scheduling steps, cancelled at
    that step. Each run is fresh, in virtual time, with the same order of tasks. Call it from a
    plain test, not from an async one or under `@given`::

        def test_the_heater_always_ends_off():
            cancel_everywhere(heat_and_cool, check=lambda: not heater.is_on)

    Args:
        scenario: An async function of no arguments.
        check: A plain function, called after each run. It fails by raising or by returning False.
        deadlock_after: Virtual seconds after which a run whose tasks keep ticking is stuck.
        max_steps: How many task steps one run may take, or `math.inf`.

    Returns:
        The number of runs.

    Raises:
        AssertionError: A run deadlocked or hit a limit, or `check` returned False.
        Exception: Whatever `scenario` or `check` raised, with a note of where each task was.
        RuntimeError: It was called inside Trio.
        TypeError: An argument has the wrong type.
        ValueError: `deadlock_after` is negative, or `max_steps` is below 1.
    """
    limits = Limits(deadlock_after, max_steps)
    check_callable("scenario", scenario)
    if check is not None:
        check_plain("check", check)
    check_outside_trio("cancel_everywhere")

    async def cancellable(trial: Trial) -> None:
        with trial._run.cancellable("the scenario"):
            await scenario()

    def attempt(plan: Plan, heading: str) -> None:
        def perform(data: st.DataObject) -> None:
            """A failure is kept from Hypothesis, which would run the scenario a second time."""
            endings.append(capture(run.perform, cancellable, name_of(scenario), limits, data.draw))

        run, endings = Run(plan, max_stall=0), list[Outcome[None]]()
        try:
            once(perform)
            if isinstance(endings[0], Error):
                reraise(endings[0].error)
            if check is not None:
                _call_check(check)
        except BaseException as error:
            add_note(error, run.story.under(heading))
            raise

    attempt(first := Plan(), UNDISTURBED)
    steps = first.counts[_STEPS]
    for step in range(1, steps + 1):
        attempt(Plan({(_STEPS, step): 0}), f"The run that was cancelled at step {step} failed")
    return steps + 1


def _call_check(check: Callable[[], object]) -> None:
    verdict = check()
    if inspect.iscoroutine(verdict):
        verdict.close()
        raise TypeError("check gave a coroutine, and nothing would await it: make it plain")
    if verdict is False:
        raise AssertionError("check() returned False")
