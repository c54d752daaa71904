"""Running the steps of a section. Every block and executor comes down to `run_section`."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable
from functools import partial
from types import CoroutineType

import trio
from trio.lowlevel import disable_ki_protection

from trio_commands._common.callables import call_user, is_awaitable, name_of
from trio_commands._common.events import (
    Event,
    EventKind,
    Observer,
    call_observer,
    chain_observers,
    enclosing_id,
    new_id,
)
from trio_commands._common.nurseries import BareNursery
from trio_commands.chains._context import Context
from trio_commands.chains._failures import handling
from trio_commands.chains._frame import STEPS_BETWEEN_CHECKS, Frame, current_frame
from trio_commands.chains._manual import Manual
from trio_commands.chains._structure import Entry, Section, Step, innermost

# One item for each pass: None to go ahead, or something to await that says whether to.
Passes = Iterable[Awaitable[object] | None]


@disable_ki_protection
async def run_section(
    frame: Frame, ctx: Context, entries: Iterable[Entry], passes: Passes = (None,)
) -> None:
    """The hot loop, in one piece because a call for each step would double its cost.

    It stops to breathe only when its credit is spent, or when its mark has gone from the task,
    which means that something waited and a cancellation may have come.
    """
    run, task, observers = frame.run, frame.task, chain_observers.get()
    assert task is not None
    token = current_frame.set(frame)
    try:
        await _breathe(frame)
        for gate in passes:
            if gate is not None and not await _open(gate, frame):
                break
            if run.credit <= 0:  # A loop's own condition has interrupted the run.
                await _breathe(frame)
            frame.passes += 1
            batch: Iterable[Entry] | None = entries
            while batch is not None:
                for entry in map(partial(_observed, observers), batch) if observers else batch:
                    frame.entry = entry
                    try:
                        result = entry.step(ctx)
                        if result is not None and (
                            type(result) is CoroutineType
                            or (hasattr(result, "__await__") and is_awaitable(result))
                        ):
                            result = await result
                    except Exception as error:
                        if not await _is_swallowed(error, frame):
                            raise
                    else:
                        if entry.store_as is not None:
                            ctx._values[entry.store_as] = result
                    run.credit -= 1
                    if run.credit <= 0 or task.custom_sleep_data is not frame:
                        await _breathe(frame)
                batch, frame.added = frame.added, None
    finally:
        frame.task = None
        current_frame.reset(token)


async def run_in_nursery(
    frame: Frame, ctx: Context, entries: Iterable[Entry], passes: Passes = (None,)
) -> None:
    """`run_section`, with a nursery of its own for the background steps, which end with it."""
    async with BareNursery() as frame.nursery:
        await run_section(frame, ctx, entries, passes)
        if frame.nursery.child_tasks:
            frame.nursery.cancel_scope.cancel()


def run_child(parent: Frame, section: Section, ctx: Context) -> Awaitable[None]:
    return run_section(parent.child(section), ctx, section.entries)


async def _breathe(frame: Frame) -> None:
    """Let a cancellation in, and let other tasks run if it is time."""
    run = frame.run
    if run.credit <= 0:
        run.credit = STEPS_BETWEEN_CHECKS
        if run.pace.is_due(STEPS_BETWEEN_CHECKS):
            await trio.lowlevel.cancel_shielded_checkpoint()
            run.pace.restart()
    await run.check()
    frame.task.custom_sleep_data = frame  # type: ignore[union-attr]


async def _open(gate: Awaitable[object], frame: Frame) -> bool:
    is_open = bool(await gate)
    await _breathe(frame)
    return is_open


async def _is_swallowed(error: Exception, frame: Frame) -> bool:
    frame.note_path(error)
    for handler in frame.section.handlers:
        with handling(error):
            await frame.run.check()
            await call_user(handler, error)
        if isinstance(innermost(handler), Manual):
            return True
    return False


def do_nothing(ctx: Context) -> None:
    """Stands in for the body of an empty loop, so that its passes count and it can be cancelled."""


def _observed(observers: tuple[Observer, ...], entry: Entry) -> Entry:
    if entry.step is do_nothing:
        return entry
    return Entry(_Reported(observers, entry.step), entry.store_as, entry.number)


class _Reported:
    """A step that tells observers of its start and its end."""

    def __init__(self, observers: tuple[Observer, ...], step: Step) -> None:
        self.__name__ = name_of(step)
        self._observers = observers
        self._step = step
        self._id = new_id()
        self._parent_id = enclosing_id.get()

    async def __call__(self, ctx: Context) -> object:
        self._emit(EventKind.STEP_STARTED, None)
        token, ending = enclosing_id.set(self._id), None
        try:
            return await call_user(self._step, ctx)
        except BaseException as error:
            ending = error
            raise
        finally:
            enclosing_id.reset(token)
            self._emit(EventKind.STEP_ENDED, ending)

    def _emit(self, kind: EventKind, error: BaseException | None) -> None:
        event = Event(kind, self._id, self._parent_id, self.__name__, 0, trio.current_time(), error)
        for observer in self._observers:
            call_observer(observer, event)
