"""`explore` finds each planted bug, blames nothing that is mended, and tells the story."""

import math
import re
from contextlib import suppress
from functools import partial

import pytest
import trio
from hypothesis import assume, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase

from tests.helpers import order_of_arrival
from tests.testing import bugs
from trio_commands.testing import Deaf, Drop, FakeDevice, explore

STALL = r"the whole program stalled for \S+ s"
STORIES = {
    bugs.finally_with_no_shield: "the block at finally_with_no_shield was cancelled .*",
    bugs.await_between_acquire_and_try: "the block at .* was cancelled in the main task",
    bugs.lost_wake_up: STALL,
    bugs.log_closed_before_its_sampler_stops: STALL,
    bugs.item_handed_to_a_cancelled_waiter: "the block at take was cancelled in task 'take'",
    bugs.locks_in_opposite_orders: STALL,
    bugs.cleanup_skipped_in_a_back_off: r"request \d to the fake 'device' got .*\nthe block .*",
}


def story_of(scenario, kind=(AssertionError, ExceptionGroup), **options):
    """Its numbered lines, without their numbers, times and files."""
    with pytest.raises(kind) as caught:
        explore(scenario, **{"seed": 0} | options)
    [note] = caught.value.__notes__
    return re.findall(r"^  \d+\. At \S+ s, (.*)", re.sub(r" \(\S+\.py:\d+\)", "", note), re.M)


@pytest.mark.parametrize("bug", bugs.BUGS)
def test_the_bug_is_found_and_its_story_has_nothing_to_spare(bug, caplog):
    story = story_of(partial(bug, is_mended=False))
    told = "\n".join(line for line in story if "interrupted" not in line)
    assert re.fullmatch(STORIES[bug], told)


@pytest.mark.parametrize("bug", bugs.BUGS)
def test_its_mended_twin_passes(bug, caplog):
    assert 100 <= explore(partial(bug, is_mended=True), runs=100, seed=0) <= 110


def test_the_first_run_is_undisturbed_and_its_failure_is_raised_as_it_is():
    async def scenario(trial):
        raise OSError(trial.draw(st.integers(3, 9)))

    with pytest.raises(OSError, match="3\nThe undisturbed run failed"):
        explore(scenario)
    assert story_of(scenario, OSError) == ["the scenario drew 3"]


def test_the_order_of_tasks_varies():
    async def scenario(trial):
        order = await order_of_arrival(3)
        orders.add(tuple(order))

    orders = set()
    explore(scenario, runs=60, seed=0)
    assert len(orders) == 6


@pytest.mark.parametrize("max_stall", [0, 0.5])
def test_the_clock_jumps_by_max_stall_at_most(max_stall):
    async def scenario(trial):
        for _ in range(4):
            await trio.sleep(1)
        lateness.add(round(trio.current_time() - 4, 9))

    lateness = set()
    explore(scenario, runs=50, max_stall=max_stall, seed=0)
    assert (min(lateness), max(lateness)) == (0, max_stall)


def test_one_block_is_cancelled_and_the_others_go_on():
    async def scenario(trial):
        async def work(name):
            with trial.cancellable():
                await trio.sleep(1)
                done.add(name)

        done = set()
        async with trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(work, name)
        endings.add("".join(sorted(done)))

    endings = set()
    explore(scenario, runs=100, seed=0)
    assert endings == {"", "a", "b", "ab"}


def test_a_block_can_be_cancelled_before_its_first_line():
    async def scenario(trial):
        with trial.cancellable() as scope:
            assert not scope.cancel_called

    assert story_of(scenario) == ["the block at scenario was cancelled in the main task"]


def test_a_retry_that_the_first_run_never_made_can_fail_too():
    async def scenario(trial):
        trial.inject_faults(fake := FakeDevice(bytes.upper, bugs.LINES), st.just(Drop()))
        stream = await fake.connect()
        for _ in range(2):
            with trio.move_on_after(1):
                await stream.send_all(b"a\n")
                return await stream.receive_some()
        raise TimeoutError

    story = story_of(scenario, TimeoutError, runs=2_000)  # About one run in 60 has both faults.
    assert story == ["request 1 to the fake got Drop()", "request 2 to the fake got Drop()"]


def test_data_shrinks_and_may_be_rejected():
    async def scenario(trial):
        assume(number := trial.draw(st.integers(0, 999)))
        assert number < 70

    assert story_of(scenario) == ["the scenario drew 70"]


def test_a_draw_that_hypothesis_stops_inside_a_write_is_no_failure():
    async def scenario(trial):
        never = st.just(Deaf()).filter(lambda fault: False)
        trial.inject_faults(fake := FakeDevice(bytes.upper, bugs.LINES), never)
        stream = await fake.connect()
        try:
            await stream.send_all(b"a\n")
        finally:
            assert fake.received == [b"a"]

    assert explore(scenario, runs=20, seed=0) > 20


def test_the_crash_of_a_fake_is_not_hidden_by_what_follows_from_it():
    async def scenario(trial):
        stream = await FakeDevice(lambda request: 1 / 0, bugs.LINES).connect()
        try:
            await stream.send_all(b"a\n")
        finally:
            raise OSError

    assert story_of(scenario, ZeroDivisionError) == []


def test_a_seed_repeats_the_search_and_the_database_remembers_a_failure():
    def runs_of(seed):
        async def scenario(trial):
            drawn.append(trial.draw(st.integers(0, 999)))
            assert drawn[-1] % 10 != 7

        drawn = []
        with suppress(AssertionError):
            explore(scenario, seed=seed)
        return drawn

    before = settings.get_current_profile_name()
    settings.register_profile("keeping", database=InMemoryExampleDatabase(), derandomize=False)
    settings.load_profile("keeping")
    try:
        assert runs_of(1) == runs_of(1) != runs_of(2)
        smallest = runs_of(None)[-1]
        assert runs_of(None)[:2] == [0, smallest]
    finally:
        settings.load_profile(before)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda trial: trial.inject_faults(print), "must be a FakeDevice"),
        (lambda trial: trial.inject_faults(FakeDevice(print, bugs.LINES), Drop()), "a Hypothesis"),
        (lambda trial: trial.draw([1, 2]), "must be a Hypothesis strategy"),
    ],
)
def test_a_trial_refuses_the_wrong_type(misuse, message):
    async def scenario(trial):
        misuse(trial)

    with pytest.raises(TypeError, match=message):
        explore(scenario)


@pytest.mark.parametrize("options", [{"runs": 0}, {"max_stall": -1}, {"max_stall": math.inf}])
def test_a_bad_number_is_refused(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        explore(print, **options)
