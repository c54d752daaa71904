"""`exclusive`: a job whose body is an `async with` block.

It is executed like any other. `__aenter__` steps `execute` as far as the body, and `__aexit__`
steps it through the rest. Neither stretch waits for Trio, since a block has no hooks.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from types import TracebackType, coroutine
from typing import Any

from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
)

from trio_commands._processor.command import Command
from trio_commands._processor.execution import execute, note_failure
from trio_commands._processor.inline import wait_for_turn
from trio_commands._processor.job import Job
from trio_commands._processor.kinds import NO_RESULT
from trio_commands._processor.options import Options
from trio_commands._processor.state import ABORTED
from trio_commands._processor.turn import Turn

_AT_BODY = object()


class _Block(Command[None]):
    __slots__ = ()

    @coroutine
    def _perform(self) -> Any:
        return (yield _AT_BODY)

    def _default_name(self) -> str:
        return "exclusive"


class Exclusive:
    __slots__ = ("_execution", "_find_turn", "_job", "_options")

    def __init__(self, find_turn: Callable[[str], Turn], options: Options) -> None:
        self._find_turn = find_turn
        self._options = options

    @enable_ki_protection
    async def __aenter__(self) -> Command[None]:
        if hasattr(self, "_job"):
            raise RuntimeError("an exclusive block is used once: call exclusive() again")
        block, turn = object.__new__(_Block), self._find_turn("processor.exclusive")
        self._job = block._job = job = Job(block, self._options, turn, None)
        await checkpoint_if_cancelled()
        task = current_task()
        task.custom_sleep_data = job
        if not turn.may_skip_line():
            await wait_for_turn(job)
        self._execution = execute(job, task).__await__()
        if next(self._execution, None) is not _AT_BODY:  # A listener has ended it.
            job.unwrap()
        return block

    # Not `async def`: Ctrl-C could land between that call and its await, and keep the turn.
    @enable_ki_protection
    def __aexit__(
        self, _: object, error: BaseException | None, traceback: TracebackType | None
    ) -> Coroutine[Any, Any, None]:
        job = self._job
        if error is None:
            _finish(self._execution.send, None)
        elif isinstance(error, Exception):  # Not thrown: a StopIteration would pass for a return.
            note_failure(job, error)
            _finish(self._execution.send, NO_RESULT)
        elif self._escapes(error):
            error.with_traceback(traceback)  # Without the frames that it was thrown through.
            return _yield_unless_waited(job)
        if not (job.verdict is ABORTED and job.error is error):
            job.unwrap()
        return _yield_unless_waited(job)

    def _escapes(self, error: BaseException) -> bool:
        """Pass a cancellation, or the like, through the watchdog. False if it stopped there."""
        try:
            _finish(self._execution.throw, error)
        except BaseException as escaping:
            if escaping is error:
                return True
            raise  # What is left of a group, without our cancellation.
        return False


def _finish(resume: Callable[[Any], object], argument: object) -> None:
    try:  # noqa: SIM105  # From Python 3.12, `suppress` would copy a group that passes through.
        resume(argument)
    except StopIteration:
        pass


async def _yield_unless_waited(job: Job) -> None:
    """The second half of a checkpoint. It cannot be cancelled, so it cannot lose a value."""
    if current_task().custom_sleep_data is job:
        await cancel_shielded_checkpoint()
