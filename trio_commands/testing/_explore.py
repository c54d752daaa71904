"""Searching for the run of a scenario that fails."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from math import inf

from hypothesis import strategies as st

from trio_commands._common.callables import check_callable, name_of, without_partials
from trio_commands._common.errors import add_note
from trio_commands._common.quantities import check_count, check_duration
from trio_commands.testing._guest import DEADLOCK_AFTER, MAX_STEPS, Limits
from trio_commands.testing._plans import PLAN_SIZE, Plan, plan_from
from trio_commands.testing._searching import check_outside_trio, once, search
from trio_commands.testing._story import UNDISTURBED, Story
from trio_commands.testing._trial import Run, Trial


def explore(
    scenario: Callable[[Trial], Awaitable[object]],
    *,
    runs: int = 300,
    max_stall: float = 0.1,
    seed: int | None = None,
    deadlock_after: float = DEADLOCK_AFTER,
    max_steps: float = MAX_STEPS,
) -> int:
    r"""Search for an order of tasks, a stall, a cancellation or a fault that breaks a scenario.

    The scenario runs again and again in virtual time, first undisturbed. It makes its own objects,
    and checks with `assert`. Call this from a plain test, not an async one or under `@given`::

        async def scenario(trial):
            bath = FakeDevice.replaying("bath.jsonl")
            trial.inject_faults(bath)
            with trial.cancellable(), suppress(CommandError):
                await warm_up(bath.connect)
            assert bath.received[-1:] in ([], [b"OUT_MODE_05 0\r"])

        def test_the_heater_ends_off():
            explore(scenario)

    Args:
        scenario: An async function that is given a `Trial`.
        runs: About how many to try.
        max_stall: How many seconds the clock may jump in one run, as when the machine is busy.
            Keep it below the scenario's shortest timeout.
        seed: Makes the search repeatable. Hypothesis also tries constants that it finds in your
            imported modules, so it can differ once those do. Without a seed, a failure is kept in
            Hypothesis's database, and is tried first the next time.
        deadlock_after: Virtual seconds after which a run whose tasks keep ticking is stuck.
        max_steps: How many task steps one run may take, or `math.inf`.

    Returns:
        The number of runs.

    Raises:
        AssertionError: A run deadlocked or hit a limit.
        Exception: Whatever `scenario` raised, with a note that tells the smallest story.
        RuntimeError: It was called inside Trio.
        TypeError: An argument has the wrong type.
        ValueError: A number is out of its range.
    """
    limits = Limits(deadlock_after, max_steps)
    check_callable("scenario", scenario)
    check_count("runs", runs)
    if check_duration("max_stall", max_stall) == inf:
        raise ValueError("max_stall must be finite: keep it below the scenario's shortest timeout")
    check_outside_trio("explore")
    count, story, first = 0, Story(), Plan()

    def attempt(plan: Plan, data: st.DataObject) -> None:
        nonlocal count, story
        run = Run(plan, max_stall)
        count, story = count + 1, run.story
        run.perform(scenario, name_of(scenario), limits, data.draw)

    def count_chances(data: st.DataObject) -> None:
        nonlocal first
        attempt(first := Plan(), data)

    def disturb(drawn: bytes, data: st.DataObject) -> None:
        attempt(plan_from(drawn, first.census), data)

    heading = UNDISTURBED
    try:
        once(count_chances)
        heading = "The smallest run that failed, with its tasks in a random order"
        if runs > 1:
            search(disturb, PLAN_SIZE, _full_name(scenario), runs - 1, seed)
    except BaseException as error:  # Hypothesis's last run is of the smallest failure.
        add_note(error, story.under(heading))
        raise
    return count


def _full_name(scenario: object) -> str:
    fn = without_partials(scenario)
    return f"{getattr(fn, '__module__', '')}.{getattr(fn, '__qualname__', name_of(fn))}"
