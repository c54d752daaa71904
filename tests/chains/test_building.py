"""A wrongly built chain is refused when it is built, with the cure in the message."""

from concurrent.futures import Executor, ProcessPoolExecutor

import pytest

from tests.helpers import noop
from trio_commands.chains import (
    Choice,
    CommandExecutor,
    ForEach,
    ForLoop,
    Race,
    TimedLoop,
    TryCatch,
    WhileLoop,
    from_future,
    in_executor,
    in_thread,
    logged,
    manual,
    pipeline_builder,
    retry,
    with_timeout,
)


def unended():
    builder = pipeline_builder()
    builder.do_try()
    builder.build()


def ended_twice():
    block = pipeline_builder().do_try()
    block.end()
    block.exec(len)


def reused_loop():
    loop = ForEach("n", [])
    pipeline_builder().loop(loop).end().loop(loop)


def contains_itself():
    outer, inner = CommandExecutor(), CommandExecutor()
    outer.add(TryCatch().add(with_timeout(1, inner)))
    inner.add(outer)


def wrapped(times):
    step = len
    for _ in range(times):
        step = with_timeout(1, step)
    return step


def nested(depth):
    chain = CommandExecutor(len)
    for _ in range(depth):
        chain = CommandExecutor(with_timeout(1, chain))
    return chain


async def fetch(ctx):
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: pipeline_builder().do_try().build(), r"an end\(\) is missing"),
        (lambda: pipeline_builder().end(), "too many"),
        (lambda: pipeline_builder().choice().exec(len), "after when"),
        (lambda: pipeline_builder().choice().when(len).otherwise(), r"is an end\(\) missing"),
        (lambda: pipeline_builder().choice().otherwise().end().when(len), "put otherwise"),
        (lambda: pipeline_builder().do_try().do_finally().do_finally(), "second do_finally"),
        (lambda: TryCatch().do_finally().do_catch(), "put do_finally"),
        (
            lambda: TryCatch().do_catch(OSError).do_catch(KeyError, OSError),
            "OSError is caught twice",
        ),
        (lambda: Choice().add(len), "call when"),
        (lambda: TimedLoop("n", -1), "seconds"),
        (lambda: retry(len, on=OSError, attempts=0), "attempts"),
        (Race, "at least one"),
        (unended, "'try' is still open"),
        (ended_twice, "has ended"),
        (reused_loop, "make a new loop"),
        (contains_itself, "contain itself"),
        (lambda: nested(51), "more than 50 deep"),
        (lambda: wrapped(101), "more than 100 wrappers"),
    ],
)
def test_a_wrong_shape(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CommandExecutor(lambda ctx, chain: None), "manual"),
        (lambda: with_timeout(1, lambda ctx, chain: None), "manual"),
        (lambda: CommandExecutor().on_failure(lambda error, chain: None), "manual"),
        (lambda: CommandExecutor(noop), r"noop\(ctx\)"),
        (lambda: CommandExecutor(fetch(None)), "coroutine object"),
        (lambda: CommandExecutor("name"), "must be a function"),
        (lambda: CommandExecutor(name=1), "name"),
        (lambda: CommandExecutor().add(len, store_as=1), "store_as"),
        (lambda: manual(fetch), "a step as it is"),
        (lambda: WhileLoop(True), "predicate"),
        (lambda: ForEach("n", iter([])), "only once"),
        (lambda: ForEach("n", 3), "collection"),
        (lambda: ForLoop("n", 0, bool, int), "init"),
        (lambda: pipeline_builder().loop(range(3)), "ForEach"),
        (lambda: TryCatch().do_catch(KeyboardInterrupt), "do_finally"),
        (lambda: retry(len, on=OSError()), "subclasses of Exception"),
        (lambda: logged(len, "name"), "name first"),
        (lambda: in_thread(fetch), "needs no thread"),
        (lambda: in_executor(Executor(), with_timeout(1, len)), "inside any other wrapper"),
        (lambda: in_executor(len, len), "Executor first"),
        (lambda: in_executor(ProcessPoolExecutor(), manual(divmod)), "another process"),
        (lambda: CommandExecutor(lambda ctx: (yield)), "generator function"),
        (lambda: CommandExecutor(pipeline_builder()), r"build\(\)"),
        (lambda: CommandExecutor().on_failure(CommandExecutor()), "do_catch"),
        (lambda: ForLoop("n", lambda ctx: 0, bool, int), r"calls init\(\)"),
        (lambda: from_future(3), "Future or a Command"),
    ],
)
def test_a_wrong_type(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_a_misspelt_method():
    with pytest.raises(AttributeError, match="no method 'exce'"):
        pipeline_builder().exce(len)


async def test_the_most_wrappers_run_inside_the_most_blocks():
    step = wrapped(100)
    for _ in range(49):
        step = CommandExecutor(step)
    assert await CommandExecutor(step).run({"a": 1}) == {"a": 1}


async def test_fifty_levels_run_and_hidden_recursion_is_refused():
    await nested(50).run()
    chain = CommandExecutor(lambda ctx: chain.run(ctx))
    with pytest.raises(RuntimeError, match="more than 50 deep"):
        await chain.run()
