"""A nursery that does not wrap its body's error in an exception group."""

from __future__ import annotations

from types import TracebackType

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.errors import has_cancellation, is_cancellation, leaves, reraise
from trio_commands._common.workarounds.interruptions import (
    PATIENCE_AT_EXIT,
    may_have_stranded_a_task,
)


class BareNursery:
    """Like `trio.open_nursery()`, but the body's error, cancellation and Ctrl-C come out bare.

    The children's errors come in a group. With `lone_child`, a single error does not: the only
    child is the work itself, so there is no concurrency to report. A `patient` nursery lets its
    children finish even if the body fails.
    """

    def __init__(self, *, lone_child: bool = False, patient: bool = False) -> None:
        self._patient = patient
        self._lone_child = lone_child
        self._manager = trio.open_nursery()

    @enable_ki_protection
    async def __aenter__(self) -> trio.Nursery:
        self._nursery = await self._manager.__aenter__()
        return self._nursery

    @enable_ki_protection
    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> bool:
        # Only a cancellation goes through the nursery, whose scope may be the one to absorb it.
        # Any other error is held back, since the nursery would wrap the error, or copy a group.
        held = None
        if error is not None and not has_cancellation(error):
            held, kind, error = error, None, None
            if not (self._patient and isinstance(held, Exception)):
                self._nursery.cancel_scope.cancel()
            if await self._is_stuck_after(held):
                return False  # Trio will complain of the open nursery, but the program ends.
        try:
            absorbed = await self._manager.__aexit__(kind, error, None)
        except BaseExceptionGroup as group:
            escaping = self._simplify(group, held)
        except RuntimeError as corruption:  # Trio was not shown `held`, which may be the cause.
            corruption.__context__ = held or corruption.__context__
            raise
        else:
            return held is None and bool(absorbed)
        if escaping is held:
            return False
        try:
            reraise(escaping)
        finally:
            # The traceback holds this frame, so these names would make a reference cycle.
            del escaping, error, held

    async def _is_stuck_after(self, error: BaseException) -> bool:
        if not may_have_stranded_a_task(error):
            return False
        await wait_for_children([self._nursery], PATIENCE_AT_EXIT)
        return bool(self._nursery.child_tasks)

    def _simplify(
        self, group: BaseExceptionGroup[BaseException], held: BaseException | None
    ) -> BaseException:
        """Drop the cancellations if there are other errors: Trio raises cancellations again."""
        errors = [e for e in group.exceptions if e is not held and not is_cancellation(e)]
        if not errors:
            return next(leaves(group)) if held is None else held
        if held is not None:
            errors.insert(0, held)
        if all(isinstance(error, KeyboardInterrupt) for error in errors):  # Pressed several times.
            return errors[0]
        if len(errors) == 1 and (self._lone_child or not isinstance(errors[0], Exception)):
            return errors[0]
        return BaseExceptionGroup(group.message, errors)


async def wait_for_children(nurseries: list[trio.Nursery], seconds: float) -> None:
    """Wait up to `seconds` for the nurseries' tasks to end.

    A nursery's own wait has no time limit, and does not happen if the nursery is abandoned.
    """
    with trio.move_on_after(seconds, shield=True):
        while any(nursery.child_tasks for nursery in nurseries):
            await trio.sleep(0.01)
