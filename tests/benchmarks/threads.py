"""Submitting from another thread. The CPU time of all threads counts."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import trio

from tests.benchmarks.harness import compare, noop
from trio_commands import ProcessorThread


def submitting(make_executor, work, waits_for_each, stopwatch, size):
    with make_executor() as executor, stopwatch:
        for _ in range(size):
            future = executor.submit(work)
            if waits_for_each:
                future.result()
        future.result()


async def from_thread(stopwatch, size):
    async def timed():
        with trio.fail_after(5):
            await noop()

    def submit(token):
        with stopwatch:
            for _ in range(size):
                trio.from_thread.run(timed, trio_token=token)

    await trio.to_thread.run_sync(submit, trio.lowlevel.current_trio_token())


def main():
    thread, pool = partial(ProcessorThread, watchdog=5), partial(ThreadPoolExecutor, 1)
    for title, each in (("burst", False), ("one by one", True)):
        peers = {
            "ThreadPoolExecutor(1), no timeout": partial(submitting, pool, int, each),
            "trio.from_thread.run, which always waits": from_thread,
            "ours with a blocking function": partial(submitting, thread, int, each),
        }
        compare(f"From a thread, {title}", 5000, partial(submitting, thread, noop, each), peers)
