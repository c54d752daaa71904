"""What users feel, against peers that do the same work. Name rows to run only those."""

import asyncio
import logging
import sys
from functools import partial

import anyio.from_thread
import async_btree

from tests.benchmarks import modbus, scpi, urgency
from tests.benchmarks.harness import noop, on_asyncio, show, show_cpu
from trio_commands import ProcessorThread
from trio_commands.chains import CommandExecutor


def urgent():
    medians = urgency.median_microseconds()
    idle, worst = medians.pop("idle"), max(urgency.STATES, key=medians.get)
    rows = {"Urgent, 1,000 queued: the worst state": medians[worst]}
    for work, each in (rows | {f"  {state}": each for state, each in medians.items()}).items():
        show(work, "idle device", each / idle, each, idle, "µs; here less is better")


def context():
    def count(ctx):
        ctx["count"] = ctx["count"] + 1
        return True

    async def ours(stopwatch, size):
        chain = CommandExecutor(*[count] * 1000)
        with stopwatch:
            for _ in range(size // 1000):
                await chain.run({"count": 0})

    async def btree(stopwatch, size):
        ctx = {}
        tree = async_btree.sequence([async_btree.action(count, ctx=ctx) for _ in range(1000)])
        with stopwatch:
            for _ in range(size // 1000):
                ctx["count"] = 0
                await tree()
        assert ctx["count"] == 1000

    show_cpu("Plain steps that read and write", 100_000, ours, {"async-btree": btree})


def calls():
    def blocking(call, stopwatch, size):
        with stopwatch:
            for _ in range(size):
                call(noop)

    async def awaiting(acall, stopwatch, size):
        with stopwatch:
            for _ in range(size):
                await acall(noop)

    def portal_acall(fn):
        """The portal has no such method. This passes cancellation on, as `acall` does."""
        return asyncio.wrap_future(portal.start_task_soon(fn))

    with (
        ProcessorThread(watchdog=5) as thread,
        anyio.from_thread.start_blocking_portal("trio") as portal,
    ):
        ours, theirs = (partial(blocking, call) for call in (thread.call, portal.call))
        show_cpu("ProcessorThread.call", 2000, ours, {"AnyIO portal": theirs})
        ours, theirs = (on_asyncio(partial(awaiting, f)) for f in (thread.acall, portal_acall))
        show_cpu("ProcessorThread.acall", 2000, ours, {"AnyIO portal": theirs})


ROWS = {
    **modbus.ROWS,
    **scpi.ROWS,
    "urgent": urgent,
    "context": context,
    "calls": calls,
}


def main(*names):
    if not set(names) <= set(ROWS):
        sys.exit(f"choose from: {', '.join(ROWS)}")
    # Until glibc has freed one large block, it maps asyncio's 256 KiB buffer anew for each read.
    # That would slow pymodbus by half, in some runs and not in others.
    bytearray(2**22)
    logging.basicConfig(handlers=[logging.NullHandler()])  # Dead units are no news.
    print(f"\n{'Work':38} {'Against':13} {'Ratio':>7} {'Ours':>7} {'Theirs':>7}")
    for name in names or ROWS:
        ROWS[name]()
