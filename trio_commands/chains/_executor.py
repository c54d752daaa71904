"""`CommandExecutor`: a list of steps, and the ways to run it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Self

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.nurseries import BareNursery
from trio_commands._common.quantities import check_name
from trio_commands._common.workarounds.blocks import protected_block
from trio_commands.chains._command import ChainCommand
from trio_commands.chains._context import Context, scope_inside
from trio_commands.chains._cursor import calling_cursor
from trio_commands.chains._run import ChainRun, run_executor
from trio_commands.chains._steering import Steering
from trio_commands.chains._step_queue import StepQueue, StepSource
from trio_commands.chains._structure import Block, PlacedStep, Step, make_entry


class CommandExecutor(Block):
    """A chain: steps that run in order. It is a step itself, so chains nest.

    Each run has a scope of its own, so one chain can run many times, and concurrently::

        wash = CommandExecutor(fill, heat, name="wash").add(drain, store_as="litres")
        scope = await wash.run({"celsius": 40})
        print(scope["litres"])

    To nest an executor, add it as a step. Calling its `run`, or calling it from another task,
    starts a separate run, which has its own interrupt and wiretaps.

    Args:
        steps: The first steps. `add` gives it more, and can name them.
        name: What error notes, `position` and traces call it.
        consume: Make all runs share the steps, so that each step runs once and is then dropped.

    Raises:
        TypeError: A step cannot be called with one argument, or `name` is not a string.
    """

    _as_a_command = "chain.command()"  # The cure, if a processor is given the chain itself.

    def __init__(self, *steps: Step, name: str | None = None, consume: bool = False) -> None:
        check_name("name", name)
        section = self._sections[0]
        self.name = self.__name__ = section.label = name or "executor"
        self._source = StepSource(section.entries, consume=consume)
        for step in steps:
            self.add(step)

    def add(self, step: Step, *, store_as: str | None = None, name: str | None = None) -> Self:
        """Append a step, from any thread, and return this executor. Runs in progress get it too.

        Args:
            step: A function of the context, plain or async, or a block.
            store_as: The variable that keeps what it returns.
            name: What error notes, `position` and traces call it. By default, its function's name.

        Raises:
            TypeError: It cannot be called with one argument.
            ValueError: The chain would contain itself, or nest too deep.
        """
        entry = make_entry(step, store_as, 0, name)
        self._adopt(step)
        self._source.add(entry)
        return self

    @enable_ki_protection
    async def __call__(self, ctx: Context) -> Context:
        if (parent := calling_cursor()) is None:
            return await self.run(ctx)
        scope, queue = (
            ctx._child(),
            StepQueue(self._source, parent.run.trio_thread, stays_open=False),
        )
        await run_executor(self._sections[0], queue, scope, parent, parent.run)
        return scope

    @enable_ki_protection
    async def run(self, context: Mapping[str, Any] | None = None) -> Context:
        """Run the steps in this task, and return the scope that they wrote to.

        Args:
            context: The first variables. The run has a child scope, so they are not changed.

        Raises:
            ChainInterrupted: A step called `Context.interrupt`.
            Exception: Whatever a step raised, with a note that gives the path to that step.
        """
        parent = calling_cursor()
        steering = None if parent is None else parent.steering
        run = self._new_run(context, steering, is_continuous=False)
        await run._drive(parent)
        return run.context

    def command(self, context: Mapping[str, Any] | None = None) -> ChainCommand:
        """Make a new command that runs the steps, with a watchdog for each. See `ChainCommand`.

        ::

            scope = await processor.run(deploy.command({"hosts": hosts}))

        Args:
            context: The first variables. The run has a child scope, so they are not changed.
        """
        return ChainCommand(self._sections[0], self._source, context)

    def open_run(
        self, context: Mapping[str, Any] | None = None
    ) -> AbstractAsyncContextManager[ChainRun, None]:
        """Run the steps beside an `async with` block, which gets a `ChainRun` to steer.

        Leaving the block waits for the run. A failure of the run cancels the block's body, and is
        raised from the `async with`::

            async with recipe.open_run() as run:
                await button.wait()
                run.pause()
                await run.wait_paused()
                print(run.position)
                run.resume()

        Args:
            context: The first variables. The run has a child scope, so they are not changed.

        Raises:
            ChainInterrupted: The run was interrupted.
            Exception: Whatever a step raised.
        """
        return self._open(context, is_continuous=False)

    def open_continuous(
        self, context: Mapping[str, Any] | None = None
    ) -> AbstractAsyncContextManager[ChainRun, None]:
        """Like `open_run`, but the run waits for more steps until the block is left.

        An interrupt is a normal way to stop it, and raises nothing.

        Args:
            context: The first variables. The run has a child scope, so they are not changed.

        Raises:
            Exception: Whatever a step raised.
        """
        return self._open(context, is_continuous=True)

    @protected_block
    async def _open(
        self, context: Mapping[str, Any] | None, *, is_continuous: bool
    ) -> AsyncIterator[ChainRun]:
        await trio.lowlevel.checkpoint()
        async with BareNursery(lone_child=True) as nursery:
            run = self._new_run(context, Steering(), is_continuous=is_continuous)
            nursery.start_soon(run._drive, None, name=self.name)
            with run._body_cancel_scope:
                yield run
            run._queue.finish()

    def _new_run(
        self, context: Mapping[str, Any] | None, steering: Steering | None, *, is_continuous: bool
    ) -> ChainRun:
        section, scope = self._sections[0], scope_inside(context)
        run = ChainRun(section, self._source, scope, steering, is_continuous=is_continuous)
        scope._interrupt = run._state.interrupt
        return run

    @property
    def _is_in_use(self) -> bool:
        return self._is_part or bool(self._source.queues)

    def _entries(self) -> Iterable[PlacedStep]:
        return self._source.steps()
