"""No-op commands, each under a watchdog. Every contender can wait for any command's outcome."""

import asyncio
import math
import tracemalloc
from functools import partial

import aiojobs
import anyio
import outcome
import trio

from tests.benchmarks.harness import compare, noop, on_asyncio
from trio_commands import open_processor
from trio_commands._processor.rules.publisher import Publisher
from trio_commands._processor.rules.state import PENDING, RUNNING, TRANSITIONS
from trio_commands.tracing import Timeline

SIZE = 20_000


async def burst(stopwatch, size, prepare=lambda processor: None):
    async with open_processor(watchdog=5, max_pending=size) as processor:
        prepare(processor)
        with stopwatch:
            for _ in range(size):
                last = processor.enqueue_nowait(noop)
            await last.wait()


async def one_by_one(stopwatch, size):
    async with open_processor(watchdog=5) as processor:
        with stopwatch:
            for _ in range(size):
                await processor.run(noop)


class Ticket:
    __slots__ = ("done", "fn", "outcome")

    def __init__(self, fn, done):
        self.fn, self.done = fn, done

    async def result(self):
        await self.done.wait()
        return self.outcome.unwrap()


async def work(tickets, fail_after):
    async for ticket in tickets:
        try:
            with fail_after(5):
                ticket.outcome = outcome.Value(await ticket.fn())
        except Exception as error:
            ticket.outcome = outcome.Error(error)
        ticket.done.set()


async def channel_worker(library, waits_for_each, stopwatch, size):
    """The queue that people write by hand, on Trio or on AnyIO."""
    if library is trio:
        group, (send, receive) = trio.open_nursery(), trio.open_memory_channel(math.inf)
    else:
        group, (send, receive) = (
            anyio.create_task_group(),
            anyio.create_memory_object_stream(math.inf),
        )
    async with receive, group as tasks, send:
        tasks.start_soon(work, receive, library.fail_after)
        with stopwatch:
            for _ in range(size):
                send.send_nowait(ticket := Ticket(noop, library.Event()))
                if waits_for_each:
                    await ticket.result()
            await ticket.done.wait()


async def scheduler(waits_for_each, stopwatch, size):
    async def timed():
        async with asyncio.timeout(5):
            return await noop()

    async with aiojobs.Scheduler(limit=1, pending_limit=size) as jobs:
        with stopwatch:
            for _ in range(size):
                job = await jobs.spawn(timed())
                if waits_for_each:
                    await job.wait()
            await job.wait()


async def floor(yields, stopwatch, size):
    with stopwatch:
        for _ in range(size):
            with trio.move_on_after(5):
                await noop()
            if yields:
                await trio.lowlevel.checkpoint()


async def recorded(stopwatch, size):
    async with open_processor(watchdog=5) as processor:
        with Timeline().record(processor), stopwatch:
            for _ in range(size):
                last = processor.enqueue_nowait(noop)
            await last.wait()


class Deaf(Publisher):
    """What the processor would be, had it no observers to look for."""

    def publish(self, job, state, replaces=None, tell=True):
        if job.listeners:  # Whoever waits for the last command.
            super().publish(job, state, replaces, tell)
        elif state is not PENDING:
            assert state in TRANSITIONS[job.state]
            job.state = state
            if state is not RUNNING:
                self.counts[state] += 1
                job.listeners = job.context = job.command = None


def deafen(processor):
    processor._scheduler.publisher = Deaf()


async def pending_bytes():
    async with open_processor(watchdog=5) as processor:
        tracemalloc.start()
        for _ in range(SIZE):
            processor.enqueue_nowait(noop)
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    return size / SIZE


def main():
    for title, ours, each in (("Burst", burst, False), ("One by one", one_by_one, True)):
        peers = {
            "AnyIO worker on Trio": partial(channel_worker, anyio, each),
            "aiojobs": on_asyncio(partial(scheduler, each)),
            "Trio channel worker": partial(channel_worker, trio, each),
            "Trio's floor: no queue at all": partial(floor, each),
        }
        compare(title, SIZE, ours, peers)
    peers = {
        "with the event seam cut out": partial(burst, prepare=deafen),
        "with a Timeline": recorded,
    }
    compare("Burst with no observer", SIZE, burst, peers)
    print(f"\nA pending command: {trio.run(pending_bytes):.0f} bytes")
