"""Steps that do nothing, in a row and in a loop."""

from functools import partial

import async_btree
import py_trees

from tests.benchmarks.harness import compare
from trio_commands import open_processor
from trio_commands.chains import CommandExecutor, ForEach


def plain(ctx=None):
    return True


async def awaited(ctx=None):
    return True


def shape(is_loop, size):
    """How many passes, and how many steps in each."""
    return (size // 3, 3) if is_loop else (1, 1000)


def runs(is_loop, size):
    return range(1 if is_loop else size // 1000)


def chain_of(step, is_loop, size):
    passes, steps = shape(is_loop, size)
    block = ForEach("n", range(passes)) if is_loop else CommandExecutor()
    for _ in range(steps):
        block.add(step)
    return CommandExecutor(block) if is_loop else block


async def as_command(step, stopwatch, size):
    chain = chain_of(step, True, size)
    async with open_processor(watchdog=600) as processor:
        with stopwatch:
            await processor.run(chain.command())


async def steered(step, stopwatch, size):
    chain = chain_of(step, True, size)
    with stopwatch:
        async with chain.open_run():
            pass


async def ours(step, is_loop, stopwatch, size):
    chain = chain_of(step, is_loop, size)
    with stopwatch:
        for _ in runs(is_loop, size):
            await chain.run()


async def python(step, is_loop, stopwatch, size):
    _, count = shape(is_loop, size)
    steps, ctx = [step] * count, {}
    with stopwatch:
        for ctx["n"] in range(size // count):
            for step in steps:
                step(ctx) if step is plain else await step(ctx)


async def btree(step, is_loop, stopwatch, size):
    passes, steps = shape(is_loop, size)
    tree = async_btree.sequence([async_btree.action(step) for _ in range(steps)])
    tree = async_btree.repeat_n(tree, passes) if is_loop else tree
    with stopwatch:
        for _ in runs(is_loop, size):
            await tree()


class Action(py_trees.behaviour.Behaviour):
    def update(self):
        return py_trees.common.Status.SUCCESS if plain() else py_trees.common.Status.FAILURE


def trees(is_loop, stopwatch, size):
    _, steps = shape(is_loop, size)
    root = py_trees.composites.Sequence("steps", True, [Action("step") for _ in range(steps)])
    with stopwatch:
        for _ in range(size // steps):
            root.tick_once()


def main():
    for is_loop, title in ((False, "1,000 in a row"), (True, "10,000 x 3")):
        for step, kind in ((plain, "Plain"), (awaited, "Async")):
            peers = {"async-btree": partial(btree, step, is_loop)}
            if step is plain:
                peers["py_trees"] = partial(trees, is_loop)
            peers["plain Python"] = partial(python, step, is_loop)
            compare(f"{kind} steps, {title}", 30_000, partial(ours, step, is_loop), peers)
    for step, kind in ((plain, "Plain"), (awaited, "Async")):
        peers = {"the same under open_run": partial(steered, step)}
        compare(f"{kind} steps of a ChainCommand", 30_000, partial(as_command, step), peers)
