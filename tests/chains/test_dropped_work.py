"""A step that hands back work in place of doing it must not pass for a success."""

from concurrent.futures import Future
from functools import partial
from unittest import mock

import pytest
import trio

from trio_commands import Command, open_processor
from trio_commands.chains import (
    CommandExecutor,
    ForEach,
    Parallel,
    ParallelForEach,
    Race,
    background,
    conditional,
    from_future,
    logged,
    manual,
    retry,
    with_timeout,
)
from trio_commands.tracing import observe


class Fetch(Command[int]):
    async def on_execute(self):
        return 1


async def push(ctx):
    pass


async def forgets_await(ctx):
    return push(ctx)


async def stream():
    yield


WORK = {
    "future": (lambda ctx: Future(), "from_future"),
    "block": (lambda ctx: Parallel(push), "add the block itself.*ParallelForEach"),
    "chain": (lambda ctx: CommandExecutor(push), "add the block itself"),
    "wrapper": (lambda ctx: with_timeout(1, push), "the wrapper itself"),
    "manual": (lambda ctx: manual(lambda ctx, chain: None), "the wrapper itself"),
    "from_future": (lambda ctx: from_future(Future()), "use it as the step"),
    "async function": (lambda ctx: push, r"\(push\): use it"),
    "partial": (lambda ctx: partial(push), r"\(push\): use it"),
    "command": (lambda ctx: Fetch(), r"processor\.run"),
    "coroutine": (forgets_await, r"await push\("),
    "generator": (lambda ctx: (n for n in ()), "plain or async function"),
    "async generator": (lambda ctx: stream(), "plain or async function"),
    "map": (lambda ctx: map(push, [ctx]), "plain or async function"),
    "list of coroutines": (lambda ctx: [push(ctx), push(ctx)], r"await push\("),
    "tuple with a future": (lambda ctx: (None, len, Future()), "from_future"),
}
AROUND = {
    "nothing": lambda step: step,
    "wrappers": lambda step: logged(
        "x", retry(with_timeout(1, conditional(bool, step, step)), on=OSError)
    ),
    "Parallel": Parallel,
    "Race": Race,
    "nested branches": lambda step: with_timeout(1, Parallel(Race(step))),
}
ALWAYS_DROPPED = {
    "a loop": lambda step: ForEach("n", [1]).add(step),
    "a fan-out": lambda step: ParallelForEach("n", [1]).add(step),
    "a chain": CommandExecutor,
    "background": background,
}


def refused(cure):
    return pytest.RaisesGroup(
        pytest.RaisesExc(TypeError, match=cure), flatten_subgroups=True, allow_unwrapped=True
    )


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("work", WORK)
async def test_dropped_work_is_an_error_that_names_the_cure(work, around):
    step, cure = WORK[work]
    with refused(cure):
        await CommandExecutor(AROUND[around](step)).run()
    with refused(cure), observe(lambda event: None):
        async with CommandExecutor(AROUND[around](step)).open_run():
            pass


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize("work", ["future", "block", "command", "generator", "tuple with a future"])
async def test_work_that_store_as_keeps_is_legal(work, around):
    scope = await CommandExecutor().add(AROUND[around](WORK[work][0]), store_as="kept").run()
    assert scope["kept"]


@pytest.mark.parametrize("around", ALWAYS_DROPPED)
async def test_the_store_as_of_a_block_does_not_keep_the_results_of_its_steps(around):
    chain = CommandExecutor().add(ALWAYS_DROPPED[around](WORK["future"][0]), store_as="kept")
    with refused("from_future"):
        await chain.add(lambda _: trio.sleep(1)).run()


@pytest.mark.parametrize("around", AROUND)
async def test_what_only_looks_like_dropped_work_is_legal(around, log):
    async with open_processor(watchdog=1) as processor:
        loop = ForEach("n", [1])
        steps = [
            lambda ctx: chain.add(lambda _: log("added to the running chain")),
            lambda ctx: loop.add(lambda _: log("added to a later block")),
            lambda ctx: processor.enqueue_nowait(Fetch()),
            lambda ctx: [processor.enqueue_nowait(Fetch()), print, [], 1],
            lambda ctx: log,
            lambda ctx: print,
            lambda ctx: refused,
            lambda ctx: mock.AsyncMock(),
            lambda ctx: mock.Mock(spec=Future),
            mock.MagicMock(),
            mock.AsyncMock(),
            manual(lambda ctx, chain: chain.next(Future())),
        ]
        chain = CommandExecutor(*map(AROUND[around], steps), loop)
        await chain.run()
    assert log.names == ["added to a later block", "added to the running chain"]


@pytest.mark.parametrize("command", [Fetch, Fetch()])
def test_a_command_is_no_step(command):
    with pytest.raises(TypeError, match=r"lambda ctx: processor\.run\(.*A chain needs no command"):
        CommandExecutor(command)
