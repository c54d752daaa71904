"""Many of one thing at once, for `paths`. This is where a quadratic cost would hide."""

from contextlib import suppress
from functools import partial

import trio

from tests.benchmarks.harness import noop, with_processor
from trio_commands import CommandPool, LambdaCommand, open_processor
from trio_commands.chains import CommandExecutor, ForEach, Parallel, Race, background, wiretap
from trio_commands.tracing import Timeline


async def all_at_once(size, fn, *args):
    async with trio.open_nursery() as nursery:
        for _ in range(size):
            nursery.start_soon(fn, *args)


async def waiting_for_room(processor, size):
    await all_at_once(size, processor.enqueue, noop)


async def waiting_for_a_command(processor, size):
    await all_at_once(size, processor.enqueue_nowait(trio.sleep, 0.001).wait)


async def waiting_for_idleness(processor, size):
    async def submit_and_wait():
        processor.enqueue_nowait(trio.lowlevel.checkpoint)
        await processor.wait_idle()

    await all_at_once(size, submit_and_wait)


async def waiting_for_the_pool(processor, size):
    async def borrow(pool):
        async with pool.lease() as command:
            await processor.run(command)

    await all_at_once(size, borrow, CommandPool(lambda: LambdaCommand(LambdaCommand.finish), 2))


async def siblings(processor, size):
    await processor.run(all_at_once, size, processor.run, trio.lowlevel.checkpoint)


async def failing(processor, size):
    async def fail():
        raise OSError

    for _ in range(size):
        with suppress(OSError):
            await processor.run(fail)


async def yielding(ctx):
    await trio.lowlevel.checkpoint()


def chain(make):
    async def contender(stopwatch, size):
        executor = CommandExecutor(make(size))
        with stopwatch:
            await executor.run()

    return contender


def exported(export):
    async def contender(stopwatch, size):
        async with open_processor(watchdog=600) as processor:
            with Timeline().record(processor) as timeline:
                await waiting_for_room(processor, size)
                await processor.wait_idle()
        with stopwatch:
            export(timeline)

    return contender


def repeated(step, size):
    return ForEach("n", range(size)).add(step)


PATHS = {
    "tasks waiting for room": (1000, with_processor(waiting_for_room, max_pending=1)),
    "tasks waiting for one command": (1000, with_processor(waiting_for_a_command)),
    "tasks waiting for idleness": (1000, with_processor(waiting_for_idleness)),
    "tasks waiting for a pool": (1000, with_processor(waiting_for_the_pool)),
    "nested siblings": (1000, with_processor(siblings)),
    "a failure and its recovery": (1000, with_processor(failing, recover=noop)),
    "branch of a wide parallel": (1000, chain(lambda size: Parallel(*[yielding] * size))),
    "branch of a wide race": (1000, chain(lambda size: Race(*[yielding] * size))),
    "wiretap": (1000, chain(partial(repeated, wiretap(yielding)))),
    "background step": (1000, chain(partial(repeated, background(yielding)))),
    "command in a timeline's table": (1000, exported(str)),
    "command in a timeline's page": (1000, exported(Timeline.to_html)),
    "command in a Chrome trace": (1000, exported(Timeline.to_chrome_trace)),
}
