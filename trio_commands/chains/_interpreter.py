"""Running the steps of a section. Every block and executor comes down to `run_section`."""

from __future__ import annotations

from collections.abc import Awaitable, Iterable
from contextlib import nullcontext
from functools import partial
from types import CoroutineType
from typing import Any

import trio
from trio.lowlevel import disable_ki_protection

from trio_commands._common.callables import is_awaitable
from trio_commands._common.calling import call_user
from trio_commands._common.events import chain_observers
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.workarounds.interruptions import raise_if_interrupted
from trio_commands.chains._context import NO_RESULT, Context
from trio_commands.chains._cursor import (
    STEPS_BETWEEN_CHECKS,
    Cursor,
    calling_cursor,
    check_for_stop,
    current_cursor,
    unwatched,
)
from trio_commands.chains._dropped_work import plain_types, refuse_dropped_work
from trio_commands.chains._failures import handling
from trio_commands.chains._manual import Manual
from trio_commands.chains._reporting import Report, reported
from trio_commands.chains._steering import skippable
from trio_commands.chains._structure import PlacedStep, Section, innermost

# One item for each pass: None to go ahead, or something to await that says whether to.
Passes = Iterable[Awaitable[object] | None]
_NOTHING = nullcontext()


@disable_ki_protection
async def run_section(
    cursor: Cursor, ctx: Context, entries: Iterable[PlacedStep], passes: Passes = (None,)
) -> None:
    """Run `entries` once for each of `passes`.

    This is the hot loop, in one piece because a call for each step would double its cost.

    It checks for a cancellation or a pause after any step that really waited, and otherwise every
    `STEPS_BETWEEN_CHECKS` steps.

    To detect a wait, `_check` stores the cursor in the task's `custom_sleep_data`, which Trio
    clears whenever it reschedules the task.
    """
    run, task, steering, observers = cursor.run, cursor.task, cursor.steering, chain_observers.get()
    assert task is not None
    watchdog = None if steering is None else steering.watchdog
    token = current_cursor.set(cursor)
    try:
        if steering is not None:
            steering.enter(cursor)
        is_paused = await _check(cursor)
        for condition in passes:
            if condition is not None and not await _has_another_pass(condition, cursor):
                break
            # A loop's condition may have interrupted or paused the run.
            if condition is not None or run.steps_until_check <= 0:
                is_paused = await _check(cursor)
            cursor.passes += 1
            batch: Iterable[PlacedStep] | None = entries
            while batch is not None:
                for entry in map(partial(_observed, cursor), batch) if observers else batch:
                    cursor.entry = entry
                    if is_paused:
                        await _hold_before_step(cursor)
                        is_paused = False
                    try:
                        result: Any = entry.step(ctx)
                        if result is not None and type(result) not in plain_types:
                            if type(result) is CoroutineType or is_awaitable(result):
                                result = await (
                                    result if steering is None else _steered(result, cursor)
                                )
                            if result is not None and type(result) not in plain_types:
                                refuse_dropped_work(cursor, result)
                    except BaseException as error:
                        ctx._store(entry.store_as, NO_RESULT)
                        if not (isinstance(error, Exception) and await _swallows(cursor, error)):
                            raise
                    else:
                        if entry.store_as is not None:
                            ctx._store(entry.store_as, result)
                    if watchdog is not None:  # This is `watchdog.lap`, without the call.
                        began, cursor.since = cursor.since, watchdog.now()
                        if cursor.since >= began + watchdog.seconds:
                            watchdog.on_expiry(cursor.path)
                    run.steps_until_check -= 1
                    if run.steps_until_check <= 0 or task.custom_sleep_data is not cursor:
                        is_paused = await _check(cursor)
                batch, cursor.added = cursor.added, None
    finally:
        cursor.task = None
        current_cursor.reset(token)
        if steering is not None:
            steering.leave(cursor)


async def run_in_nursery(
    cursor: Cursor, ctx: Context, entries: Iterable[PlacedStep], passes: Passes = (None,)
) -> None:
    """`run_section`, with a nursery of its own for the background steps, which end with it.

    Those steps are not watched, so the wait for their cleanup is not either.
    """
    watchdog = cursor.watchdog
    with _NOTHING if watchdog is None else watchdog.excusing(cursor.parent):
        async with BareNursery() as cursor.nursery:
            await run_section(cursor, ctx, entries, passes)
            if cursor.nursery.child_tasks:
                cursor.nursery.cancel_scope.cancel()


def run_child(parent: Cursor, section: Section, ctx: Context) -> Awaitable[None]:
    return run_section(parent.child(section), ctx, section.entries)


async def _check(cursor: Cursor) -> bool:
    """Let other tasks run if it is time, and raise a pending cancellation. True if paused."""
    run = cursor.run
    if run.steps_until_check <= 0:
        run.steps_until_check = STEPS_BETWEEN_CHECKS
        if run.pace.is_due(STEPS_BETWEEN_CHECKS):
            with unwatched(cursor):  # This is other tasks' time.
                await trio.lowlevel.cancel_shielded_checkpoint()
            run.pace.restart()
    await run.check()
    cursor.task.custom_sleep_data = cursor  # type: ignore[union-attr]
    return cursor.steering is not None and cursor.is_paused


async def _has_another_pass(condition: Awaitable[object], cursor: Cursor) -> bool:
    cursor.entry = None
    answer = bool(await condition)
    cursor.restart_watchdog()
    if not answer:
        await _check(cursor)
    return answer


async def _hold_before_step(cursor: Cursor) -> None:
    cursor.is_step_unstarted = True
    await hold_if_paused()
    cursor.is_step_unstarted = False


async def hold_if_paused(*, after: float | None = None) -> None:
    """Wait while the caller's run is paused, and then raise a pending cancellation or interrupt.

    A wrapper that has waited calls this before it starts its step. `after` is a delay to sleep
    first. No step runs during that delay, so a pause takes hold at once.
    """
    cursor = calling_cursor()
    steering = cursor.steering if cursor and not cursor.cleanup else None
    held = steering.between_steps(cursor) if cursor and steering else _NOTHING
    with held, unwatched(cursor):
        if after is not None:
            await trio.sleep(after)
        if cursor and steering and steering.is_paused:
            with Report(cursor, "paused", "paused"):
                await steering.wait_resumed()
    await check_for_stop()


def _steered(step: Awaitable[object], cursor: Cursor) -> Awaitable[object]:
    assert cursor.entry is not None
    return step if cursor.cleanup or cursor.entry.is_block else skippable(cursor, step)


async def _swallows(cursor: Cursor, error: Exception) -> bool:
    """Call the section's handlers. True if a manual handler has swallowed the error."""
    raise_if_interrupted(error)
    cursor.note_path(error)
    cursor.restart_watchdog()
    for handler in cursor.section.handlers:
        with handling(error):
            await cursor.run.check()
            await call_user(handler, error)
        if isinstance(innermost(handler), Manual):
            return True
    return False


def do_nothing(ctx: Context) -> None:
    """Stands in for the body of an empty loop, so that its passes count and it can be cancelled."""


def _observed(cursor: Cursor, entry: PlacedStep) -> PlacedStep:
    return entry if entry.step is do_nothing else reported(cursor, entry)
