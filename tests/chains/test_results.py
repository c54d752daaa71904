"""A step that did not succeed leaves no older value under its `store_as`."""

from contextlib import nullcontext

import pytest
import trio

from tests.helpers import fail, stubborn
from trio_commands.chains import (
    CommandExecutor,
    ForEach,
    Parallel,
    Race,
    TryCatch,
    current_context,
    manual,
    retry,
    with_timeout,
)
from trio_commands.tracing import observe

swallow = manual(lambda error, chain: chain.next())


async def measure(ctx):
    """Takes 1 s. On the second rail it fails, after 4 s."""
    await (fail(OSError(), 4) if ctx["rail"] == 2 else trio.sleep(1))
    return ctx["rail"] * 10


def storing(block, step=measure):
    return block.add(step, store_as="volts")


def caught(step):
    return TryCatch().add(step).do_catch()


def jam(ctx):
    return fail(OSError(), 2) if ctx["rail"] == 2 else None


def slow(ctx):
    return trio.sleep(2)


async def volts_by_rail(step, *, skip_at=None):
    seen = []
    loop = ForEach("rail", [1, 2, 3]).add(step).add(lambda ctx: seen.append(ctx.get("volts")))
    async with CommandExecutor(loop).open_run({"volts": "outer"}) as run:
        if skip_at is not None:
            await trio.sleep(skip_at)
            run.skip()
    return seen


@pytest.mark.parametrize("is_observed", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        storing(TryCatch()),
        storing(TryCatch(), lambda ctx: stubborn(1, ctx["rail"] * 10)),
        storing(Parallel()),
        storing(Race(slow)),
        Parallel(storing(TryCatch())),
    ],
    ids=["plain", "returns anyway", "parallel", "race", "block in a branch"],
)
async def test_a_skipped_step(step, is_observed):
    with observe(lambda event: None) if is_observed else nullcontext():
        assert await volts_by_rail(step, skip_at=1.5) == [10, None, 30]


WAYS_TO_FAIL = {
    "caught": storing(TryCatch()).do_catch(OSError),
    "swallowed": storing(TryCatch()).on_failure(swallow),
    "swallowed in a branch": storing(Parallel()).on_failure(swallow),
    "out of attempts": caught(storing(TryCatch(), retry(measure, on=OSError))),
    "timed out with its block": caught(with_timeout(2, storing(TryCatch()))),
    "failed its parallel": caught(storing(Parallel())),
    "cancelled by another branch": caught(storing(Parallel(jam))),
    "in a failed parallel": caught(storing(Parallel(jam), lambda ctx: ctx["rail"] * 10)),
    "deep in a failed parallel": caught(Parallel(jam, Parallel(storing(TryCatch())))),
    "lost a race": storing(Race(slow)),
    "in a block that lost a race": Race(slow, storing(TryCatch())),
    "done in a block that lost a race": Race(
        slow, storing(TryCatch(), lambda ctx: ctx["rail"] * 10).add(measure)
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_FAIL)
async def test_a_step_that_failed_or_whose_result_was_dropped(way):
    assert await volts_by_rail(WAYS_TO_FAIL[way]) == [10, None, 30]


async def test_the_winner_of_a_race_stores_under_a_name_that_it_shares_with_the_losers():
    race = storing(storing(Race(slow), lambda _: "at once"), slow)
    assert await volts_by_rail(race) == ["at once"] * 3


async def test_the_variable_is_missing_in_every_way_until_it_is_set():
    chain = storing(CommandExecutor()).on_failure(swallow)
    scope = await chain.run({"rail": 2, "volts": "outer"})
    assert ("volts" in scope, dict(scope), scope.pop("volts", None)) == (False, {"rail": 2}, None)
    with pytest.raises(KeyError, match="the step that stores it did not succeed"):
        scope["volts"]
    with pytest.raises(KeyError):
        del scope["volts"]
    scope["volts"] = 5
    assert scope.require("volts", int) == 5


async def test_a_finally_block_does_not_see_the_older_value_of_a_cancelled_step():
    seen = []
    block = storing(TryCatch()).do_finally().add(lambda ctx: seen.append(ctx.get("volts")))
    with trio.move_on_after(2):
        await CommandExecutor(ForEach("rail", [1, 2]).add(block)).run()
    assert seen == [10, None]


async def test_a_handler_can_set_a_fallback():
    block = storing(TryCatch()).on_failure(lambda error: current_context().set("volts", 0))
    assert await volts_by_rail(block.on_failure(swallow)) == [10, 0, 30]


async def test_a_step_reads_its_own_earlier_result_and_one_that_is_not_reached_keeps_it():
    count = TryCatch().add(jam).add(lambda ctx: ctx["volts"] + "+", store_as="volts").do_catch()
    assert await volts_by_rail(count) == ["outer+", "outer+", "outer++"]
