"""Random programs of all the blocks, against a plain-Python reading of each."""

import itertools
import logging
import math
from collections import ChainMap, Counter
from contextlib import asynccontextmanager, suppress
from functools import partial

import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock

from trio_commands import open_processor
from trio_commands._common.errors import leaves
from trio_commands.chains import (
    ChainInterrupted,
    Choice,
    CommandExecutor,
    ForEach,
    ForLoop,
    Parallel,
    ParallelForEach,
    Race,
    TimedLoop,
    TryCatch,
    WhileLoop,
    manual,
)

ERRORS = [KeyError, IndexError, OSError]
keys = st.sampled_from("xy")
actions = st.one_of(
    st.tuples(st.just("write"), keys),
    st.tuples(st.just("sleep"), st.integers(0, 2)),
    st.tuples(st.just("raise"), st.sampled_from(ERRORS)),
)
steps = st.tuples(st.just("step"), st.sampled_from(["direct", "manual"]), actions)


def blocks(nodes):
    bodies = st.lists(nodes, max_size=3)
    catches = st.dictionaries(st.sampled_from([*ERRORS, LookupError]), bodies, max_size=2)
    loops = st.sampled_from(["for", "each", "async each", "while", "timed"])
    return st.one_of(
        st.tuples(st.just("executor"), bodies),
        st.tuples(st.just("loop"), loops, keys, st.integers(0, 2), bodies),
        st.tuples(st.just("choice"), st.lists(st.tuples(keys, bodies), max_size=2), bodies),
        st.tuples(st.just("try"), bodies, st.none() | bodies, catches, st.none() | bodies),
        st.tuples(st.just("try"), bodies, st.none() | bodies, catches, bodies),
        st.tuples(st.just("fan out"), keys, st.integers(0, 3), st.integers(1, 2), bodies),
        st.tuples(st.sampled_from(["parallel", "race"]), st.lists(nodes, min_size=1, max_size=3)),
    )


programs = st.lists(st.recursive(steps, blocks, max_leaves=12), min_size=1, max_size=4)


def head_start(path):
    """A different delay for each branch, so that no two ever act at the same instant."""
    return 1 / math.sqrt(2.5 + sum((n + 1) * math.e**depth for depth, n in enumerate(path)))


async def stagger(path):
    """Branches that are cancelled together must not clean up at the same instant either."""
    parent = trio.lowlevel.current_task().parent_nursery.parent_task
    if parent is not trio.lowlevel.current_root_task():
        await trio.sleep(head_start((*path, 9)))


class World:
    """What the steps do, and the record of it."""

    def __init__(self, stop_at=None, stop=None):
        self.trace, self.raised, self.caught = [], [], []
        self.entered, self.cleaned = Counter(), Counter()
        self.begun, self.settled = Counter(), Counter()  # Try sections that have a rollback.
        self.stop_at, self.stop = stop_at, stop

    def act(self, path, action, scope):
        self.trace.append((path, trio.current_time(), scope.get("x"), scope.get("y")))
        if len(self.trace) == self.stop_at:
            self.stop()
        match action:
            case "write", key:
                scope[key] = len(self.trace)
            case "sleep", seconds:
                return trio.sleep(seconds)
            case "raise", kind:
                self.raised.append(kind(path))
                raise self.raised[-1]


def build(node, path, world):
    def fill(block, body, section=0):
        for n, child in enumerate(body):
            block.add(build(child, (*path, section, n), world))
        return block

    match node:
        case "step", "direct", action:
            return lambda ctx: world.act(path, action, ctx)
        case "step", "manual", action:

            async def step(ctx, chain):
                await (world.act(path, action, ctx) or trio.lowlevel.checkpoint_if_cancelled())
                chain.next()

            return manual(step)
        case "executor", body:
            return fill(CommandExecutor(), body)
        case "loop", kind, key, count, body:
            return fill(make_loop(kind, key, count, path), body)
        case "choice", whens, otherwise:
            choice = Choice()
            for n, (key, body) in enumerate(whens, 1):
                fill(choice.when(lambda ctx, key=key: key in ctx), body, n)
            return fill(choice.otherwise(), otherwise)
        case "fan out", key, count, places, body:
            loop = ParallelForEach(key, range(count), concurrency=places)
            return fill(loop.add(lambda ctx: trio.sleep(head_start((*path, ctx[key])))), body)
        case "try", body, rollback, catches, cleanup:

            def begin(ctx):
                world.entered.update([] if cleanup is None else [path])
                world.begun.update([] if rollback is None else [path])

            block = fill(TryCatch(math.inf).add(begin), body)
            if rollback is not None:
                block.add(lambda _: world.settled.update([path]))
                block.do_rollback().add(lambda _: world.settled.update([path]))
                fill(block.add(lambda _: stagger((*path, 8))), rollback, 8)
            for n, (kind, handler) in enumerate(catches.items(), 1):
                block.do_catch(kind, store_as="error")
                fill(block.add(lambda ctx: world.caught.append(ctx.pop("error"))), handler, n)
            if cleanup is None:
                return block
            block.do_finally().add(lambda _: world.cleaned.update([path]))
            return fill(block.add(lambda _: stagger(path)), cleanup, 9)
        case kind, children:
            branches = [
                TryCatch()
                .add(lambda _, n=n: trio.sleep(head_start((*path, n))))
                .add(build(child, (*path, n), world))
                for n, child in enumerate(children)
            ]
            return (Parallel if kind == "parallel" else Race)(*branches)


def make_loop(kind, key, count, path):
    async def numbers(ctx):
        for n in range(count):
            yield n

    def another(ctx):
        done = ctx.pop(str(path), 0)
        if done < count:
            ctx[str(path)] = done + 1
        return done < count

    return {
        "for": lambda: ForLoop(key, int, lambda n: n < count, lambda n: n + 1),
        "each": lambda: ForEach(key, range(count)),
        "async each": lambda: ForEach(key, numbers),
        "while": lambda: WhileLoop(another),
        "timed": lambda: TimedLoop(key, count * 0.99).add(lambda _: trio.sleep(1)),
    }[kind]()


async def read(node, path, scope, world):
    """The same program, as plain Python."""

    async def each(body, scope, section=0):
        for n, child in enumerate(body):
            await read(child, (*path, section, n), scope, world)

    async def clean_up(body, place, section):
        try:
            with trio.CancelScope(shield=True):
                if body is not None:
                    await stagger(place)
                    await each(body, scope, section)
        except Exception:
            if trio.current_effective_deadline() != -math.inf:
                raise

    await trio.lowlevel.checkpoint_if_cancelled()
    match node:
        case "step", _, action:
            await (world.act(path, action, scope) or trio.lowlevel.checkpoint_if_cancelled())
        case "executor", body:
            await each(body, scope.new_child())
        case "loop", "while", _, count, body:
            while (done := scope.maps[0].pop(str(path), 0)) < count:
                scope[str(path)] = done + 1
                await each(body, scope)
        case "loop", kind, key, count, body:
            earlier, end = dict(scope.maps[0]), trio.current_time() + count * 0.99
            try:
                for n in itertools.count() if kind == "timed" else range(count):
                    if kind == "timed" and trio.current_time() >= end:
                        break
                    scope[key] = n
                    if kind == "timed":
                        await trio.sleep(1)
                    await each(body, scope)
            finally:
                scope.maps[0].pop(key, None)
                scope.update({key: earlier[key]} if key in earlier else {})
        case "choice", whens, otherwise:
            chosen = [(body, n) for n, (key, body) in enumerate(whens, 1) if key in scope]
            body, section = (*chosen, (otherwise, 0))[0]
            await each(body, scope, section)
        case "fan out", key, count, places, body:

            async def one_pass(n):
                await trio.sleep(head_start((*path, n)))
                await each(body, scope.new_child({key: n}))
                free.release()

            free = trio.Semaphore(places)
            async with without_cancellations() as nursery:
                for n in range(count):
                    await free.acquire()
                    nursery.start_soon(one_pass, n)
        case "try", body, rollback, catches, cleanup:
            try:
                await each(body, scope)
            except BaseException as error:
                await clean_up(rollback, (*path, 8), 8)
                kinds = [k for k in catches if all(isinstance(e, k) for e in leaves(error))]
                if not kinds:
                    raise
                await trio.lowlevel.checkpoint_if_cancelled()
                kind = min(kinds, key=lambda kind: kind is LookupError)
                await each(catches[kind], scope, list(catches).index(kind) + 1)
            finally:
                await clean_up(cleanup, path, 9)
            await trio.lowlevel.checkpoint_if_cancelled()
        case kind, children:
            await read_branches(kind, children, path, scope, world)


@asynccontextmanager
async def without_cancellations():
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
    except BaseExceptionGroup as group:
        raise group.split(trio.Cancelled)[1] or group from None


async def read_branches(kind, children, path, scope, world):
    async def branch(n):
        await trio.sleep(head_start((*path, n)))
        await read(children[n], (*path, n), scopes[n], world)
        finished.append(n)
        if kind == "race":
            nursery.cancel_scope.cancel()

    scopes, finished = [scope.new_child() for _ in children], []
    async with without_cancellations() as nursery:
        for n in range(len(children)):
            nursery.start_soon(branch, n)
    for n in finished[:1] if kind == "race" else sorted(finished):
        scope.update(scopes[n].maps[0])


def shape(error):
    return sorted(map(repr, leaves(error))), isinstance(error, ExceptionGroup)


def run(fn):
    return trio.run(fn, clock=MockClock(autojump_threshold=0))


@given(programs, st.booleans())
def test_a_chain_does_what_plain_python_does(caplog, program, as_command):
    async def as_chain():
        executor = build(("executor", program), (), chain)
        if not as_command:
            return dict(await executor.run())
        async with open_processor(watchdog=2.001) as processor:  # No step takes longer than 2 s.
            return dict(await processor.run(executor.command()))

    async def as_python():
        scope = ChainMap()
        for n, node in enumerate(program):
            await read(node, (0, n), scope, python)
        return dict(scope)

    def ending(fn):
        try:
            return run(fn)
        except Exception as error:
            return shape(error)

    chain, python = World(), World()
    assert ending(as_chain) == ending(as_python)
    assert chain.trace == python.trace


def reachable(errors):
    found, unvisited = {}, list(errors)
    while unvisited:
        if (error := unvisited.pop()) is not None and id(error) not in found:
            found[id(error)] = error
            unvisited += [error.__context__, *getattr(error, "exceptions", ())]
    return found


@given(programs, st.booleans(), st.integers(1, 8) | st.floats(0, 6))
def test_stopping_anywhere_runs_each_finally_once_and_loses_no_error(
    caplog, program, interrupt, when
):
    async def main():
        scope, contexts = trio.CancelScope(), []
        world.stop = (lambda: contexts[0].interrupt()) if interrupt else scope.cancel
        chain = CommandExecutor(contexts.append, build(("executor", program), (), world))

        async def stop_later():
            await trio.sleep(when + 1e-9)
            world.stop()

        async with trio.open_nursery() as nursery:
            if isinstance(when, float):
                nursery.start_soon(stop_later)
            try:
                with scope, suppress(ChainInterrupted):
                    await chain.run()
            except Exception as error:
                world.caught.append(error)
            nursery.cancel_scope.cancel()

    caplog.clear()
    world = World(stop_at=when if isinstance(when, int) else None)
    run(main)
    assert world.cleaned == world.entered
    assert world.begun <= world.settled <= world.begun + world.begun  # A stop may follow the end.
    logged = [r.exc_info[1] for r in caplog.records if r.levelno == logging.ERROR]
    assert {id(error) for error in world.raised} <= set(reachable(world.caught + logged))


moments = st.lists(st.tuples(st.floats(0, 3), st.sampled_from(["pause", "resume", "skip"])))


async def steer(program, world, script, when):
    """Acts at the script's times, and from inside the step numbered `when`."""

    async def operate():
        for delay, action in script:
            await trio.sleep(delay)
            getattr(chain_run, action)()
        while True:
            await trio.sleep(0.7)
            chain_run.resume()

    world.stop_at, world.stop = when, lambda: chain_run.pause()
    async with trio.open_nursery() as nursery:
        try:
            async with build(("executor", program), (), world).open_run() as chain_run:
                nursery.start_soon(operate)
            ending = dict(chain_run.context)
        except Exception as error:
            world.caught.append(error)
            ending = shape(error)
        nursery.cancel_scope.cancel()
    return ending


def depends_on_time(program):
    return any(word in repr(program) for word in ("'parallel'", "'race'", "'fan out'", "'timed'"))


@given(programs.filter(lambda p: not depends_on_time(p)), moments, st.integers(1, 6))
def test_pausing_changes_only_the_times(caplog, program, script, when):
    plain, paused = World(), World()
    script = [(delay, action) for delay, action in script if action != "skip"]
    expected = run(partial(steer, program, plain, [], None))
    assert run(partial(steer, program, paused, script, when)) == expected
    assert [(p, x, y) for p, _, x, y in paused.trace] == [(p, x, y) for p, _, x, y in plain.trace]


@given(programs, moments, st.integers(1, 6))
def test_steering_anywhere_runs_each_finally_once_and_loses_no_error(caplog, program, script, when):
    caplog.clear()
    run(partial(steer, program, world := World(), script, when))
    assert world.cleaned == world.entered
    assert world.begun <= world.settled <= world.begun + world.begun  # A stop may follow the end.
    logged = [r.exc_info[1] for r in caplog.records if r.levelno == logging.ERROR]
    assert {id(error) for error in world.raised} <= set(reachable(world.caught + logged))
