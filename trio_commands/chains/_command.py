"""`ChainCommand`: where the processor and the chains join. It is one run of a chain."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from math import inf
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import Command
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.trio_thread import current_trio_thread
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.rules.job import WITH_PROCESSOR
from trio_commands._processor.running.kinds import NO_RESULT
from trio_commands.chains._context import Context, scope_inside
from trio_commands.chains._cursor import current_cursor
from trio_commands.chains._failures import ChainInterrupted
from trio_commands.chains._run import ChainRun
from trio_commands.chains._steering import Steering
from trio_commands.chains._step_queue import StepSource
from trio_commands.chains._structure import Section
from trio_commands.chains._watchdog import StepWatchdog


class ChainCommand(Command[Context]):
    """One run of a chain, as a command that you can steer. Get one from `CommandExecutor.command`.

    Its value is the run's scope. It can be steered from any thread, even while it is queued::

        job = await processor.enqueue(deploy.command({"hosts": hosts}), time_limit=3600)
        job.pause()
        await job.wait_paused()
        print(job.position)
        job.resume()

    **The watchdog guards each step, not the whole chain.** Each step, each attempt of a `retry`,
    and each wait for a predicate, a loop's next value or the last wiretaps has the watchdog's time.
    A pause and a backoff do not count, and wiretaps and background steps are not watched. A step in
    `with_timeout` has that limit instead. Nested commands do not feed the watchdog, but
    `reset_watchdog` does. Only `time_limit` bounds the whole, pauses included.

    The watchdog cancels the whole command, so rollback and finally sections run, but catches and
    `retry` do not. `cancel`, a halt and `Context.interrupt` end the command as `CANCELLED`. So does
    a pause, once the processor is closing.

    Attributes:
        context: The run's scope.
    """

    def __init__(
        self, section: Section, source: StepSource, context: Mapping[str, Any] | None
    ) -> None:
        self.context = scope_inside(context)
        # Weakly, or the scope that this command returns would be part of a reference cycle.
        self.context._interrupt = partial(_interrupt, weakref.ref(self))
        self._section, self._source = section, source
        self._steering = Steering()
        self._run: ChainRun | None = None

    def __copy__(self) -> ChainCommand:
        """A copy is a new command, so it must not share this one's scope or its pause."""
        return ChainCommand(self._section, self._source, self.context.parent)

    @property
    def position(self) -> tuple[str, ...]:
        """As `ChainRun.position`. It is empty before the command starts, and after it ends."""
        return () if self._run is None else self._run.position

    @property
    def deadline(self) -> float:
        """When the command times out, unless its running steps end first."""
        watchdog = self._steering.watchdog
        return min(super().deadline, inf if watchdog is None else watchdog.deadline)

    @enable_ki_protection
    def pause(self) -> None:
        """As `ChainRun.pause`. A paused command keeps its turn, so the queue waits for it."""
        self._steering.pause()

    @enable_ki_protection
    def resume(self) -> None:
        """Undo `pause`, and start the steps that it held."""
        self._steering.resume()

    @enable_ki_protection
    def skip(self) -> None:
        """As `ChainRun.skip`: cancel the running step of each branch, and go on to the next."""
        self._steering.skip()

    async def wait_paused(self) -> None:
        """Wait until a pause has taken hold, or the command has ended. If it is queued, return.

        Raises:
            RuntimeError: The caller is a step of this command, so would deadlock.
        """
        current_trio_thread()  # In asyncio, its error names the cure.
        await (trio.lowlevel.checkpoint() if self._run is None else self._run.wait_paused())

    @enable_ki_protection
    async def on_execute(self) -> Context:
        """Run the chain. Only the processor calls this."""
        job, steering = self._job, self._steering
        steering.watchdog = watchdog = StepWatchdog(job.options.watchdog, self._time_out)
        job.reset_watchdog(inf)  # The command's own cancel scope is left with `time_limit`.
        job.wakeup = _OnVerdict(steering.check_after_steps)
        self._run = run = ChainRun(self._section, self._source, self.context, steering)
        async with BareNursery() as nursery:
            nursery.start_soon(watchdog.keep_watch, name=f"{self.name} watchdog")
            nursery.start_soon(self._cancel_if_left_paused, name=f"{self.name} closer")
            try:
                await run._drive(None)
            except ChainInterrupted:
                if not run._state.is_interrupted:  # It is the error of some other run.
                    raise
            finally:
                watchdog.stop()
                steering.watchdog = None
            nursery.cancel_scope.cancel()
        return NO_RESULT if run._state.is_interrupted else self.context

    def on_reset(self) -> None:
        """Each use from a `CommandPool` is a new run, with a scope of its own and no pause."""
        ChainCommand.__init__(self, self._section, self._source, self.context.parent)

    def _default_name(self) -> str:
        return self._section.label

    def _feed_watchdog(self, seconds: float | None) -> None:
        if (watchdog := self._steering.watchdog) is None:  # A listener has heard of the start.
            super()._feed_watchdog(seconds)
        else:
            self._job.call_soon(watchdog.reset, seconds, current_cursor.get())

    def _time_out(self, path: str) -> None:
        if self._steering.watchdog is None:  # It has ended.
            return
        self._job.time_out(
            f"passed its watchdog of {self._steering.watchdog.seconds:g} s in {path}"
        )

    @enable_ki_protection
    async def _cancel_if_left_paused(self) -> None:
        """A closing processor waits for its commands, and nobody is left to call `resume`.

        One held branch is enough, since the others may be waiting for it, as in a `Race`.
        """
        await self._job.owner.refuses_work.wait()
        while not self._steering.holds_a_branch:
            await self._steering.changed.wait()
        self._job.cancel(WITH_PROCESSOR)


def _interrupt(reference: weakref.ref[ChainCommand]) -> None:
    if (command := reference()) is not None:
        command.cancel()
        if command._run is not None:  # From another thread, only this stops the very next step.
            command._run.interrupt()


class _OnVerdict(Wakeup):
    """A step that never waits would not notice that it has cancelled or halted its own command."""

    def __init__(self, notify: Callable[[], None]) -> None:
        super().__init__()
        self._notify = notify

    def wake(self) -> None:
        self._notify()
