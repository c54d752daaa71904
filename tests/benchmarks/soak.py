"""Long runs, virtual and on real sockets. Memory, tasks and descriptors must stay flat."""

import gc
import logging
import os
import random
import sys
from contextlib import suppress
from functools import partial

import trio
from trio.testing import MockClock

from tests.benchmarks.harness import noop
from tests.helpers import fail
from trio_commands import CommandError, LambdaCommand, open_processor
from trio_commands.chains import CommandExecutor
from trio_commands.devices import Delimited, Reconnect, open_device

STAGES = 10


async def stays_flat(title, stage):
    readings = []
    for _ in range(STAGES):
        await stage()
        gc.collect()
        tasks = trio.lowlevel.current_statistics().tasks_living
        readings.append((sys.getallocatedblocks(), tasks, len(os.listdir("/dev/fd"))))
    print(f"{title}: (memory blocks, tasks, descriptors) {readings[1]} -> {readings[-1]}")
    growth = [last - early for early, last in zip(readings[1], readings[-1], strict=True)]
    assert growth[0] < 10_000 and max(growth[1:]) <= 1, readings


async def commands():
    async def stage():
        for _ in range(5_000_000 // STAGES // 100):
            for _ in range(99):
                work, options = choose.choices(kinds, weights)[0]()
                command = processor.enqueue_nowait(*work, **options)
                if choose.random() < 0.05:
                    command.cancel()
            with suppress(CommandError):
                await processor.run(noop, priority=-9)

    choose, weights = random.Random(1), [70, 5, 5, 2, 2, 5, 5, 5, 1]
    kinds = [
        lambda: ([noop], {}),
        lambda: ([trio.sleep, 0.1], {}),
        lambda: ([LambdaCommand(LambdaCommand.finish)], {}),
        lambda: ([trio.sleep_forever], {}),
        lambda: ([fail, OSError()], {"delay_before_next": 0.1}),
        lambda: ([noop], {"priority": choose.random()}),
        lambda: ([noop], {"key": choose.randrange(3)}),
        lambda: ([noop], {"start_within": choose.choice([1, 1e9])}),
        lambda: ([processor.run, noop], {"preempt": True}),
    ]
    async with open_processor(watchdog=1, recover=noop) as processor:
        await stays_flat("5,000,000 commands", stage)
        print(processor.statistics())


async def steps():
    async def stage():
        for _ in range(1_000_000 // STAGES // 1000):
            for _ in range(1000):
                run.add(lambda ctx: None)
            await run.wait_idle()

    async with CommandExecutor().open_continuous() as run:
        await stays_flat("1,000,000 steps of a continuous run", stage)


async def reconnections():
    async def echo(stream):
        with suppress(trio.BrokenResourceError):
            async for data in stream:
                await stream.send_all(data)

    async def stage():
        for n in range(10_000 // STAGES):
            assert await device.request(b"%d" % n) == b"%d" % n
            with suppress(LookupError):
                async with device.exchange() as x:
                    await x.send(b"abandoned")
                    raise LookupError

    async with trio.open_nursery() as nursery:
        [listener] = await nursery.start(partial(trio.serve_tcp, echo, 0, host="127.0.0.1"))
        connect = partial(trio.open_tcp_stream, *listener.socket.getsockname())
        async with open_device(connect, Delimited(b"\n"), watchdog=5, resync=Reconnect()) as device:
            await stays_flat("10,000 reconnections", stage)
        nursery.cancel_scope.cancel()


def main():
    logging.disable()
    trio.run(commands, clock=MockClock(autojump_threshold=0))
    trio.run(steps)
    trio.run(reconnections)
