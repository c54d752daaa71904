"""`exclusive`: a job whose body is an `async with` block.

It is executed like any other. `__aenter__` steps `execute` as far as the body, and `__aexit__`
steps it through the rest. Neither stretch waits for Trio, since a block has no hooks.
"""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator
from types import TracebackType
from typing import Any

from trio.lowlevel import (
    cancel_shielded_checkpoint,
    checkpoint_if_cancelled,
    current_task,
    enable_ki_protection,
)

from trio_commands._processor.command import Command
from trio_commands._processor.execution import execute
from trio_commands._processor.inline import wait_for_turn
from trio_commands._processor.job import Job
from trio_commands._processor.options import Options
from trio_commands._processor.state import ABORTED
from trio_commands._processor.turn import Turn

_AT_BODY = object()


class _Pause:
    def __await__(self) -> Iterator[object]:
        return iter([_AT_BODY])  # A generator would turn the block's StopIteration into an error.


class _Block(Command[None]):
    __slots__ = ()

    def _perform(self) -> Any:
        return _Pause()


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
        if error is None:
            next(self._execution, None)
            self._job.unwrap()
        else:
            self._end_with(error)
            error.with_traceback(traceback)  # Without the frames that it was thrown through.
        return _yield_unless_waited(self._job)

    def _end_with(self, error: BaseException) -> None:
        """Return if the block's own error should go on. Else raise what takes its place."""
        job = self._job
        try:
            self._execution.throw(error)
        except StopIteration:
            pass
        except BaseException as escaping:
            if escaping is error:
                return
            raise  # What is left of a group, without our cancellation.
        if not (job.verdict is ABORTED and job.error is error):
            job.unwrap()


async def _yield_unless_waited(job: Job) -> None:
    """The second half of a checkpoint. It cannot be cancelled, so it cannot lose a value."""
    if current_task().custom_sleep_data is job:
        await cancel_shielded_checkpoint()
