"""Misuse gets a clear error at the call, and the queue goes on."""

import math
from datetime import timedelta
from functools import partial

import pytest

from tests.helpers import noop
from trio_commands import CallbackCommand, Command, LambdaCommand, open_processor, open_queue


def blocking():
    raise AssertionError("must not be called")


class Plain(Command):
    def on_execute(self):
        raise AssertionError("must not be called")


@pytest.fixture(params=["run", "enqueue", "enqueue_nowait", "enqueue_from_thread"])
async def submit(request):
    async def submit(*args, **options):
        result = getattr(processor, request.param)(*args, **options)
        if request.param in ("run", "enqueue"):
            await result

    async with open_processor(watchdog=1) as processor:
        yield submit
        assert await processor.run(noop) is None
        assert processor.statistics().aborted == 0


BAD_DURATIONS = [
    (-1, ValueError),
    (math.nan, ValueError),
    (timedelta(1), TypeError),
    ("1", TypeError),
]


@pytest.mark.parametrize(("value", "kind"), BAD_DURATIONS)
async def test_a_bad_duration(submit, value, kind):
    for name in ("watchdog", "delay_before_next", "start_within", "time_limit"):
        with pytest.raises(kind, match=f"{name} must be .*seconds"):
            await submit(noop, **{name: value})
    for name in ("watchdog", "delay_before_next", "recover_timeout"):
        with pytest.raises(kind, match=name):
            open_processor(**{"watchdog": 1, name: value})
    command = LambdaCommand(print)
    with pytest.raises(kind):
        command.reset_watchdog(value)
    command.watchdog = value
    with pytest.raises(kind):
        await submit(command)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"timeout": 1}, TypeError, "unknown option 'timeout': .* give watchdog="),
        ({"priorty": 1}, TypeError, "unknown option 'priorty': the options are watchdog"),
        ({"priority": "high"}, TypeError, "number"),
        ({"priority": math.nan}, ValueError, "finite"),
        ({"preempt": "no"}, TypeError, "True or False"),
        ({"key": []}, TypeError, "hashable"),
        ({"name": 1}, TypeError, "str"),
    ],
)
async def test_a_bad_option(submit, options, kind, message):
    with pytest.raises(kind, match=message):
        await submit(noop, **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [noop()], r"pass `noop` itself, not `noop\(...\)`"),
        (lambda: [blocking], "trio.to_thread.run_sync, blocking"),
        (lambda: [partial(blocking)], "plain function"),
        (lambda: [42], "must be a function"),
        (lambda: [Plain()], "CallbackCommand"),
        (lambda: [Plain], "an instance"),
        (lambda: [Command()], "define its on_execute"),
        (lambda: [CallbackCommand()], "define its on_execute"),
        (lambda: [LambdaCommand(print), 1], "no arguments"),
    ],
)
async def test_bad_work(submit, make, message):
    with pytest.raises(TypeError, match=message):
        await submit(*make())


async def test_a_command_submitted_twice(submit):
    command = LambdaCommand(lambda command: command.finish())
    await submit(command)
    with pytest.raises(RuntimeError, match="used once"):
        await submit(command)


async def test_other_misuse():
    with pytest.raises(ValueError, match="max_pending"):
        open_queue(max_pending=0)
    with pytest.raises(TypeError, match="max_pending"):
        open_queue(max_pending=1.5)
    with pytest.raises(TypeError):
        Plain(1)
    async with open_queue() as processor:
        with pytest.raises(TypeError, match="plain function"):
            await processor.run(lambda: 1)
        with pytest.raises(TypeError, match="unknown option"):
            processor.exclusive(watchdog=1, prority=1)
        for add in (processor.add_listener, processor.add_observer, Plain().add_listener):
            with pytest.raises(TypeError, match="is async"):
                add(noop)
