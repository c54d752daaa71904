"""Wrappers that change when and how often a step runs. Each keeps the name of its step."""

from __future__ import annotations

import random
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from math import inf
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.callables import check_plain, name_of
from trio_commands._common.calling import call_user
from trio_commands._common.errors import (
    CommandCancelled,
    CommandTimeoutError,
    describe,
    is_deliberate,
    leaves,
)
from trio_commands._common.quantities import check_count, check_duration
from trio_commands._common.workarounds.interruptions import raise_if_interrupted
from trio_commands.chains._context import Context, current_scope
from trio_commands.chains._cursor import Cursor, calling_cursor, enclosing_cursor, unwatched
from trio_commands.chains._failures import (
    check_error_types,
    distance,
    handling,
    logger,
)
from trio_commands.chains._interpreter import hold_if_paused, run_in_nursery, run_section
from trio_commands.chains._reporting import Report
from trio_commands.chains._structure import (
    PlacedStep,
    Predicate,
    Section,
    Step,
    Wrapper,
    check_takes_one,
)


def with_timeout(seconds: float, step: Step) -> Step:
    """Limit a step's time. A late step is cancelled, and fails with `CommandTimeoutError`.

    In a `ChainCommand`, this limit takes the place of the step's watchdog, so it can also give a
    step longer. If `step` is a block, the steps inside it keep their watchdogs.

    Args:
        seconds: How long it may take, or `math.inf`. The clock goes on during a pause.
        step: Any step or block.

    Raises:
        TypeError: The step cannot be called with one argument.
        ValueError: `seconds` is negative.
    """
    check_duration("seconds", seconds)

    async def run(ctx: Context) -> object:
        with unwatched(calling_cursor()), trio.move_on_after(seconds) as timer:
            result = await call_user(step, ctx)
            if not timer.cancel_called:
                return result
        raise CommandTimeoutError(f"step {name_of(step)!r} passed its timeout of {seconds:g} s")

    return Wrapper(f"timeout {seconds:g} s", run, step)


def conditional(predicate: Predicate, step: Step, otherwise: Step | None = None) -> Step:
    """Run a step only if a predicate is true. For more cases, see `Choice`.

    Args:
        predicate: A function of the context, plain or async.
        step: Runs if the predicate is true.
        otherwise: Runs if the predicate is false. By default nothing runs, and the result is None.

    Raises:
        TypeError: One of them cannot be called with one argument.
    """
    check_takes_one("a predicate", predicate, "ctx")

    async def run(ctx: Context) -> object:
        chosen = step if await call_user(predicate, ctx) else otherwise
        await hold_if_paused()  # The predicate may have taken long.
        return None if chosen is None else await call_user(chosen, ctx)

    steps = [step] if otherwise is None else [step, otherwise]
    return Wrapper("", run, *steps, predicate=predicate)


def logged(name: str, step: Step) -> Step:
    """Give a step a name, and log its start, end and duration at `INFO`.

    Args:
        name: What logs, error notes and traces call it. For a name alone, use `add(name=...)`.
        step: Any step or block.

    Raises:
        TypeError: `name` is not a string, or the step cannot be called with one argument.
    """
    if not isinstance(name, str):
        raise TypeError(f"logged takes the name first, as a str, not {name!r}")

    async def run(ctx: Context) -> object:
        logger.info("step %r started", name)
        start, ending = trio.current_time(), "finished"
        try:
            return await call_user(step, ctx)
        except BaseException as error:
            ending = "failed" if isinstance(error, Exception) else "was cancelled"
            raise
        finally:
            logger.info("step %r %s after %.3f s", name, ending, trio.current_time() - start)

    wrapper = Wrapper("", run, step)
    wrapper.__name__ = name
    return wrapper


def retry(
    step: Step,
    *,
    on: type[Exception] | tuple[type[Exception], ...] | Callable[[Any], object],
    attempts: int = 3,
    backoff: float = 0.1,
    max_backoff: float = 60,
    jitter: float = 0,
) -> Step:
    """Run a step again when it fails. The last attempt's error is raised.

    A pause holds the next attempt. `CommandCancelled` is never retried, since a cancellation is
    deliberate::

        retry(with_timeout(2, read_level), on=CommandTimeoutError, attempts=5)

    Args:
        step: Any step or block.
        on: The errors to retry: a class, a tuple of classes, or a plain function of the error that
            says whether to. There is no default, since a write that timed out may have happened.
            An `ExceptionGroup` is retried if every error in it would be.
        attempts: How many in all, with the first.
        backoff: Seconds before the second attempt. It doubles each time.
        max_backoff: The doubling stops here, or at `backoff` if that is more.
        jitter: The most seconds that are added at random to each wait, so that many chains that
            failed together do not all come back together.

    Raises:
        TypeError: `on` is async, or has a type that is not a subclass of `Exception`.
        ValueError: `attempts` is below 1, or a duration is negative.
    """
    matches = _test_of_errors(on)
    check_count("attempts", attempts)
    longest = max(check_duration("backoff", backoff), check_duration("max_backoff", max_backoff))
    if check_duration("jitter", jitter) == inf:
        raise ValueError("jitter must be finite")

    async def attempt(number: int, ctx: Context) -> object:
        cursor = calling_cursor()
        with Report(cursor, "attempt", f"attempt {number}") if cursor else nullcontext():
            return await call_user(step, ctx)

    async def run(ctx: Context) -> object:
        delay = backoff
        for number in range(1, attempts):
            try:
                return await attempt(number, ctx)
            except Exception as error:
                raise_if_interrupted(error)
                if not _is_worth_retrying(error, matches):
                    raise
                logger.info("retrying step %r after %s", name_of(step), describe(error))
                with handling(error):
                    await hold_if_paused(after=delay + (jitter and random.uniform(0, jitter)))
            delay = min(2 * delay, longest)
        return await attempt(attempts, ctx)

    return Wrapper(f"up to {attempts} attempts", run, step)


def _test_of_errors(on: Any) -> Callable[[Exception], bool]:
    if callable(on) and not isinstance(on, type):
        check_plain("on", on)
        check_takes_one("on", on, "error")
        return lambda error: all(map(on, leaves(error)))
    check_error_types("on", types := on if isinstance(on, tuple) else (on,))
    return lambda error: distance(error, types) is not None


def _is_worth_retrying(error: Exception, matches: Callable[[Exception], bool]) -> bool:
    was_cancelled = any(isinstance(leaf, CommandCancelled) for leaf in leaves(error))
    return not was_cancelled and matches(error)


def background(step: Step) -> Step:
    """Run a step beside the later steps, until its executor ends.

    If the step fails, the whole executor fails with an `ExceptionGroup`, and the executor's own
    handlers are not called. The step is never paused or skipped::

        CommandExecutor(background(keep_alive), erase, write, verify)

    Args:
        step: Any step or block. It shares the scope, and is cancelled when the executor ends.

    Raises:
        TypeError: It cannot be called with one argument.
    """

    @enable_ki_protection
    async def task(parent: Cursor, ctx: Context, task_status: trio.TaskStatus[None]) -> None:
        cursor = parent.child(Section("background"))
        cleanup = cursor.cleanup
        is_outside_shield = cleanup is not None and cleanup.nursery is cursor.nursery
        with cleanup.shield.extend() if cleanup and is_outside_shield else nullcontext():
            task_status.started()
            await run_section(cursor, ctx, [PlacedStep(step, None, 0)])

    @enable_ki_protection
    async def run(ctx: Context) -> None:
        cursor = enclosing_cursor()
        with trio.CancelScope(shield=True):  # Or a skip of this step would cancel the task.
            await cursor.nursery.start(task, cursor.frozen(), ctx, name=name_of(step))

    return Wrapper("background", run, step, needs_context=True)


def wiretap(step: Step) -> Step:
    """Run a step on the side, to watch the chain without affecting it.

    The chain goes on at once, and a failure of the step is only logged. The outermost run waits
    for the step before it ends. The step is never paused or skipped.

    Args:
        step: Any step or block. It gets a snapshot of the context.

    Raises:
        TypeError: It cannot be called with one argument.
    """

    @enable_ki_protection
    async def task(parent: Cursor, snapshot: Context) -> None:
        current_scope.set(snapshot)
        cursor, cleanup = parent.child(Section("wiretap")), parent.cleanup
        work = partial(run_in_nursery, cursor, snapshot, [PlacedStep(step, None, 0)])
        try:
            # A finally block started this task, but outside its shield, so the task needs a copy.
            if cleanup is not None and cleanup.wiretaps is cursor.wiretaps:
                await cleanup.shield.copy().protect("a wiretap in a finally block", work)
            else:
                await work()
        except Exception as error:
            raise_if_interrupted(error)
            if not (is_deliberate(error) and trio.current_effective_deadline() == -inf):
                logger.exception("wiretap %r failed", name_of(step))

    @enable_ki_protection
    async def run(ctx: Context) -> None:
        cursor = enclosing_cursor()
        cursor.wiretaps.start_soon(task, cursor.frozen(), ctx._snapshot(), name=name_of(step))

    return Wrapper("wiretap", run, step, needs_context=True)
