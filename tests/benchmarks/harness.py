"""Timing contenders side by side, and printing the result."""

import asyncio
import gc
import inspect
import time

import trio
from trio.testing import MockClock

from trio_commands import open_processor

ROUNDS = 7


class Stopwatch:
    """`with stopwatch:` goes around the part of a contender that counts."""

    def __init__(self, clock):
        self._clock = clock

    def __enter__(self):
        gc.collect()
        self._start = self._clock()

    def __exit__(self, *_):
        self.seconds = self._clock() - self._start


def on_asyncio(contender):
    return lambda stopwatch, size: asyncio.run(contender(stopwatch, size))


def on_virtual_time(contender):
    return lambda *args: trio.run(contender, *args, clock=MockClock(autojump_threshold=0))


def with_processor(work, **options):
    async def contender(stopwatch, size):
        async with open_processor(watchdog=600, **{"max_pending": size, **options}) as processor:
            with stopwatch:
                await work(processor, size)
                await processor.wait_idle()

    return contender


def microseconds(contender, size, clock=time.process_time):
    """For each unit of work, in one run of `contender(stopwatch, size)`."""
    stopwatch = Stopwatch(clock)
    if inspect.iscoroutinefunction(contender):
        trio.run(contender, stopwatch, size)
    else:
        contender(stopwatch, size)
    return stopwatch.seconds / size * 1e6


def best_of(runs, rounds=ROUNDS, clock=time.process_time):
    """The least time for each (contender, size). They take turns, so that drift hits all alike."""
    times = [[microseconds(*run, clock) for run in runs] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def compare(title, size, ours, peers):
    mine, *theirs = best_of([(contender, size) for contender in (ours, *peers.values())])
    print(f"\n{title}: {mine:.3g} µs each")
    for name, time_ in zip(peers, theirs, strict=True):
        print(f"  {time_ / mine:6.2f}x  {name} ({time_:.3g} µs)")


def show(work, peer, ratio, ours, theirs, unit):
    figures = [f"{n:,.0f}" if n >= 100 else f"{n:.3g}" for n in (ours, theirs)]
    print(f"{work:38} {peer:13} {ratio:6.2f}x {figures[0]:>7} {figures[1]:>7}  {unit}", flush=True)


def show_cpu(work, size, ours, peers, clock=time.process_time):
    runs = [(contender, size) for contender in (ours, *peers.values())]
    mine, *theirs = best_of(runs, clock=clock)
    unit = "µs of CPU" if clock is time.process_time else "µs"
    for peer, each in zip(peers, theirs, strict=True):
        show(work, peer, each / mine, mine, each, unit)


async def noop():
    pass
