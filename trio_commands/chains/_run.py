"""One run of a chain, from its start to its one ending."""

from __future__ import annotations

from typing import cast

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import CommandCancelled, reraise
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.text import printable
from trio_commands.chains._context import Context, current_scope
from trio_commands.chains._cursor import Cursor, RunState
from trio_commands.chains._failures import ChainInterrupted, log_dropped, shorten_traceback
from trio_commands.chains._interpreter import run_in_nursery
from trio_commands.chains._steering import Steering
from trio_commands.chains._step_queue import StepQueue, StepSource
from trio_commands.chains._structure import Section, Step


class ChainRun:
    """A chain that runs in the background. Get one from `open_run` or `open_continuous`.

    All but its async methods work from any thread.

    Attributes:
        context: The run's scope.
    """

    def __init__(
        self,
        section: Section,
        source: StepSource,
        scope: Context,
        steering: Steering | None,
        *,
        is_continuous: bool = False,
    ) -> None:
        self.context = scope
        self._section = section
        self._is_continuous = is_continuous
        self._state = RunState(steering)
        self._queue = StepQueue(source, self._state.trio_thread, stays_open=is_continuous)
        self._ended = trio.Event()
        self._error: Exception | None = None
        self._body_cancel_scope = trio.CancelScope()  # Around the `async with` block, if any.
        self._task: trio.lowlevel.Task | None = None

    def __repr__(self) -> str:
        cursor = self._queue.cursor
        if self.done:
            doing = "done" if self._error is None else f"ended with {type(self._error).__name__}"
        elif self._queue.is_idle or cursor is None or cursor.entry is None:
            doing = "waiting"
        else:
            doing = f"at step {cursor.entry.number} ({printable(cursor.entry.name)})"
        is_paused = self._steering.is_paused and not self.done
        return f"<ChainRun {self._section.label!r}: {doing}{', paused' if is_paused else ''}>"

    @property
    def done(self) -> bool:
        """Whether it has ended, in any way."""
        return self._ended.is_set()

    @property
    def position(self) -> tuple[str, ...]:
        """Where the run is: the path of each running step or, while paused, of the next one.

        Each branch has one path, as in error notes: `"wash > step 2 (heat)"`. The tuple is empty
        if the run is idle or has ended.
        """
        cursors = [cast(Cursor, each) for each in self._steering.innermost()]
        cursors = [
            cursor for cursor in cursors if cursor.entry is not None or cursor.parent is not None
        ]
        return tuple(
            cursor.path for cursor in sorted(cursors, key=lambda cursor: cursor.step_numbers)
        )

    @property
    def _steering(self) -> Steering:
        assert self._state.steering is not None
        return self._state.steering

    @enable_ki_protection
    def add(self, step: Step, *, store_as: str | None = None, name: str | None = None) -> None:
        """Give this run one more step. The executor and its other runs do not get the step.

        Args:
            step: A function of the context, plain or async, or a block.
            store_as: The variable that keeps what it returns.
            name: What error notes, `position` and traces call it. By default, its function's name.

        Raises:
            TypeError: It cannot be called with one argument.
            trio.ClosedResourceError: The run has ended.
        """
        self._queue.add(step, store_as, name)

    @enable_ki_protection
    def pause(self) -> None:
        """Start no further step or attempt of a `retry`, in any branch or nested executor.

        Running steps end as usual. Rollback and finally sections, wiretaps and background steps are
        never held, and nor is a chain that a step starts with `open_run` or in another task. The
        clocks of `with_timeout`, `TimedLoop` and `time_limit` go on. So does the watchdog of any
        command but a `ChainCommand`.
        """
        self._steering.pause()

    @enable_ki_protection
    def resume(self) -> None:
        """Undo `pause`, and start the steps that it held."""
        self._steering.resume()

    @enable_ki_protection
    def skip(self) -> None:
        """Cancel the innermost running step of each branch, and go on to the next step.

        The step counts as done, so it can win a `Race`, but its `store_as` variable becomes
        missing. A `retry` is skipped with all its attempts, even while it is paused between two.
        Blocks, rollback and finally steps, and steps that have yet to start are never skipped.
        """
        self._steering.skip()

    def interrupt(self) -> None:
        """Cancel the running steps, run their cleanup, and end with `ChainInterrupted`.

        A continuous run ends with no error.
        """
        self._state.interrupt()

    async def wait(self) -> Context:
        """Wait for the end, and return the run's scope.

        Raises:
            ChainInterrupted: It was interrupted.
            CommandCancelled: It was cancelled.
            Exception: Whatever a step raised.
        """
        self._check_may_wait("run.wait")
        await self._ended.wait()
        if self._error is not None:
            reraise(self._error)
        return self.context

    async def wait_idle(self) -> None:
        """Wait until the run has run all that it was given, or has ended.

        Raises:
            RuntimeError: The caller is a step of this run, so would deadlock.
        """
        self._check_may_wait("run.wait_idle")
        await trio.lowlevel.checkpoint()
        while not self._queue.is_idle:
            await self._queue.idle.wait()
        await trio.lowlevel.checkpoint_if_cancelled()  # A failed run cancels its block.

    async def wait_paused(self) -> None:
        """Wait until a pause has taken hold, so that no step runs; or until the run has ended.

        Raises:
            RuntimeError: The caller is a step of this run, so would deadlock.
        """
        self._check_may_wait("run.wait_paused")
        await trio.lowlevel.checkpoint()
        while not (self.done or self._is_held()):
            await self._steering.changed.wait()

    def _is_held(self) -> bool:
        if not self._steering.is_paused:
            return False
        if self._steering.cursors:
            return self._queue.is_idle or not self._steering.running
        # With no cursor, the run has yet to start, is about to end, or has only wiretaps left.
        # Wiretaps are never held and may take long, so that last case counts as paused.
        return self._queue.is_closed and bool(self._state.wiretaps.child_tasks)

    def _check_may_wait(self, method: str) -> None:
        self._state.trio_thread.require(method, f"trio.from_thread.run({method}, trio_token=...)")
        if trio.lowlevel.current_task() is self._task and not self.done:
            raise RuntimeError(f"{method}() in a step of that run would deadlock: wait outside it")

    @enable_ki_protection
    async def _drive(self, parent: Cursor | None) -> None:
        self._task = trio.lowlevel.current_task()
        try:
            await self._run_until_interrupted(parent)
            if self._state.is_interrupted and not self._is_continuous:
                raise ChainInterrupted(f"chain {self._section.label!r} was interrupted")
        except Exception as error:
            self._error = error
            shorten_traceback(error)
            raise
        except BaseException:
            self._error = CommandCancelled(f"chain {self._section.label!r} was cancelled")
            raise
        finally:
            self._ended.set()
            if self._state.steering is not None:
                self._steering.changed.wake()

    async def _run_until_interrupted(self, parent: Cursor | None) -> None:
        state = self._state
        try:
            with state.cancel_scope:
                async with BareNursery(patient=True) as state.wiretaps:
                    await self._run_steps(parent)
        except Exception as error:
            if not state.is_interrupted:
                raise
            log_dropped(error)

    async def _run_steps(self, parent: Cursor | None) -> None:
        try:
            await run_executor(self._section, self._queue, self.context, parent, self._state)
        except Exception:
            if not self._state.is_interrupted:
                self._body_cancel_scope.cancel()  # The error is raised only after the wiretaps end.
            raise


async def run_executor(
    section: Section, queue: StepQueue, scope: Context, parent: Cursor | None, state: RunState
) -> None:
    token = current_scope.set(scope)
    try:
        queue.cursor = Cursor(section, parent, state)
        await run_in_nursery(queue.cursor, scope, queue, queue.passes())
    finally:
        queue.close()
        current_scope.reset(token)
