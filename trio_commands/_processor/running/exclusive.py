"""Jobs whose body is an `async with` block: the jobs of `exclusive` and `reserve`."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterable
from types import TracebackType
from typing import Any

from trio import CancelScope
from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
)

from trio_commands._common.errors import reraise
from trio_commands._processor.rules.job import Job
from trio_commands._processor.rules.levels import Level, Turn
from trio_commands._processor.rules.options import Options
from trio_commands._processor.rules.scheduler import Scheduler
from trio_commands._processor.running.command import Command
from trio_commands._processor.running.execution import (
    begin,
    end,
    note_error,
    note_return,
    wait_for_turn,
)


class _BlockCommand(Command[None]):
    __slots__ = ()
    __setattr__ = object.__setattr__

    def _default_name(self) -> str:
        return "reserve" if self._job.options.reserves else "exclusive"


class Hold:
    """The block's job on one processor."""

    __slots__ = ("_scheduler", "_turn", "_watchdog", "command", "job")
    _turn: Turn
    _watchdog: CancelScope

    def __init__(self, scheduler: Scheduler, level: Level, options: Options) -> None:
        self._scheduler = scheduler
        self.command: Command[None] = object.__new__(_BlockCommand)
        self.job = self.command._job = Job(self.command, options, scheduler, level, None)

    async def acquire(self) -> None:
        if not self._scheduler.may_skip_queue(self.job):
            await wait_for_turn(self._scheduler, self.job)
        self._turn = self._scheduler.start(self.job, current_task())
        self._watchdog = self.job.arm().__enter__()

    def begin(self) -> None:
        # A listener or a halt has ended the job.
        if not begin(self._scheduler, self.job, self._turn):
            raise _EndedAtStart

    def release(self, error: BaseException | None) -> BaseException | None:
        """End the job, given the block's error if any. Returns the error to raise, or None."""
        job, escaping = self.job, None
        try:
            if error is None:
                note_return(self._scheduler, job, None)
            error = self._leave_watchdog(error)
            if error is not None and type(error) is not _EndedAtStart:
                escaping = None if note_error(self._scheduler, job, error) else error
        finally:
            job.final_verdict()
            end(self._scheduler, job, self._turn, is_raised=escaping is None)
        return job.failure() if escaping is None else escaping

    def _leave_watchdog(self, error: BaseException | None) -> BaseException | None:
        """Returns what is left of the error, without the watchdog's own cancellation."""
        try:
            is_absorbed = self._watchdog.__exit__(
                None if error is None else type(error), error, None
            )
        except BaseException as rest_of_group:
            return rest_of_group
        return None if is_absorbed else error


class _EndedAtStart(Exception):
    """Leaves a block that never ran. `Hold.release` puts the job's own error in its place."""


class ExclusiveBlock:
    """`async with`: take the holds that `plan()` gives, in order, and release them in reverse."""

    __slots__ = ("_holds", "_plan")

    def __init__(self, plan: Callable[[], Iterable[Hold]]) -> None:
        self._plan: Callable[[], Iterable[Hold]] | None = plan
        self._holds: list[Hold] = []

    @enable_ki_protection
    async def __aenter__(self) -> Command[None]:
        plan, self._plan = self._plan, None
        if plan is None:
            raise RuntimeError("this block is used once: call exclusive() or reserve() again")
        try:
            for hold in plan():
                await checkpoint_if_cancelled()
                current_task().custom_sleep_data = self  # Trio clears this if the task yields.
                await hold.acquire()
                self._holds.append(hold)
                hold.begin()
        except BaseException as error:
            escaping = self._release(error)
        else:
            return hold.command
        assert escaping is not None
        reraise(escaping)

    # Not `async def`: if Ctrl-C landed between the call of this method and the await of its result,
    # the turn would never be released.
    @enable_ki_protection
    def __aexit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> Coroutine[Any, Any, None]:
        escaping = self._release(error)
        if escaping is not None and escaping is not error:
            raise escaping
        return self._yield_unless_waited()

    def _release(self, error: BaseException | None) -> BaseException | None:
        while self._holds:
            try:
                error = self._holds.pop().release(error)
            except BaseException as from_listener:  # The other holds must still be released.
                error = from_listener
        return error

    async def _yield_unless_waited(self) -> None:
        """Let other tasks run, if this task has not yielded since it entered the block.

        The yield is shielded, so a cancellation cannot discard a value that the block returns.
        """
        if current_task().custom_sleep_data is self:
            await cancel_shielded_checkpoint()
