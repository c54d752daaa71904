"""Wrappers for work that is done off the Trio thread."""

from __future__ import annotations

import contextvars
from collections.abc import Awaitable, Callable
from concurrent import futures
from concurrent.futures import Executor, Future
from functools import partial
from threading import get_ident
from types import CoroutineType
from typing import Any
from weakref import WeakKeyDictionary

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import Command, CommandCancelled
from trio_commands._common.callables import check_callable, is_async, name_of
from trio_commands._common.calling import call_user
from trio_commands._common.errors import reraise
from trio_commands._common.quantities import check_flag
from trio_commands._common.trio_thread import TrioThread, current_trio_thread, lent_to
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands.chains._context import Context, current_scope
from trio_commands.chains._failures import log_dropped
from trio_commands.chains._manual import Manual
from trio_commands.chains._structure import Compound, Step, Wrapper, check_step, check_takes_one

Pending = Future[Any] | Command[Any]

# A future's callbacks cannot be removed, so all the waits for a future share one callback.
_waiting: WeakKeyDictionary[Future[Any], dict[Wakeup, TrioThread]] = WeakKeyDictionary()


def in_thread(
    step: Step, *, abandon_on_cancel: bool = False, limiter: trio.CapacityLimiter | None = None
) -> Step:
    """Run a blocking step on one of Trio's worker threads.

    A thread cannot be stopped. So by default a cancellation, a skip or Ctrl-C waits for the step,
    and so do the finally blocks. For a step that may block for long, such as a prompt::

        in_thread(lambda ctx: input("Serial number? "), abandon_on_cancel=True)

    Args:
        step: A plain function of the context, or a `manual` one.
        abandon_on_cancel: Do not wait, as in `trio.to_thread.run_sync`. The thread goes on, and
            its result or error is dropped. It can still write to the context, or to a device.
            Beware: an abandoned `input` swallows the next line that is typed. If it still waits on
            a pipe when the program ends, Python aborts during its own shutdown.
        limiter: Bounds how many run at once. By default, Trio's own.

    Raises:
        TypeError: The step is async, a block or another wrapper.
    """
    check_flag("abandon_on_cancel", abandon_on_cancel)
    send = partial(trio.to_thread.run_sync, abandon_on_cancel=abandon_on_cancel, limiter=limiter)
    return _offloaded("in_thread", step, send)


def in_executor(executor: Executor, step: Step) -> Step:
    """Run a blocking step on a thread pool or a process pool.

    A cancellation withdraws the step if it has not started, and otherwise waits for it.

    Args:
        executor: A process gets a pickled snapshot of the context, so only the result comes back.
        step: A plain function of the context or, for threads, a `manual` one.

    Raises:
        TypeError: `executor` is not an `Executor`, or the step is async, a block or a wrapper.
    """
    if not isinstance(executor, Executor):
        raise TypeError(f"in_executor takes a concurrent.futures.Executor first, not {executor!r}")
    if isinstance(step, Manual) and isinstance(executor, futures.ProcessPoolExecutor):
        raise TypeError("a manual step's chain cannot go to another process: return the result")

    async def send(fn: Callable[..., object], *args: object) -> object:
        return await _wait_or_withdraw(executor.submit(_Call(fn, *args)))

    return _offloaded("in_executor", step, send)


def on_event_queue(post: Callable[[Callable[[], None]], object], step: Step) -> Step:
    """Run a step on a UI toolkit's thread.

    A cancellation withdraws the step if it has not started, and otherwise waits for it.

    Args:
        post: The toolkit's thread-safe "call soon". It is given a function of no arguments.
        step: A plain function of the context, or a `manual` one.

    Raises:
        TypeError: `post` is not callable, or the step is async, a block or another wrapper.
    """
    check_callable("post", post)

    async def send(fn: Callable[..., object], *args: object) -> object:
        future: Future[object] = Future()
        post(partial(_fulfil, future, _Call(fn, *args)))
        return await _wait_or_withdraw(future)

    return _offloaded("on_event_queue", step, send)


def from_future(future: Pending | Callable[[Context], Pending | Awaitable[Pending]]) -> Step:
    """Make a step that waits for work started elsewhere, and has its result or its error.

    The work belongs to someone else, so cancelling the step leaves it alone. If the work is
    cancelled, the step fails with `CommandCancelled`.

    Args:
        future: A `concurrent.futures.Future`, a `Command`, or a function of the context, plain or
            async, that returns one.

    Raises:
        TypeError: It is none of those.
    """
    if not isinstance(future, (Future, Command)):
        check_takes_one("from_future's argument, unless a Future or a Command,", future, "ctx")

    async def wait(ctx: Context) -> object:
        pending = future if isinstance(future, (Future, Command)) else await call_user(future, ctx)
        if isinstance(pending, Command):
            await pending.wait()
            return pending.unwrap()
        if not isinstance(pending, Future):
            raise TypeError(f"{name_of(future)} must return a Future or a Command, not {pending!r}")
        await _until_done(pending)
        return _result_of(pending)

    wait.__name__ = future.name if isinstance(future, Command) else name_of(future)
    return wait


def _offloaded(manner: str, step: Step, send: Callable[..., Awaitable[object]]) -> Step:
    check_step(step)
    fn = step.fn if isinstance(step, Manual) else step
    if is_async(fn) or isinstance(fn, Compound):
        raise TypeError(
            f"{manner} takes a plain function, and {name_of(step)} is async: it needs no thread. "
            f"Put {manner} directly around the blocking function, inside any other wrapper"
        )
    if not isinstance(step, Manual):
        return Wrapper(manner, partial(send, step), step)
    offloaded = Manual(partial(send, fn))
    offloaded.__name__ = step.__name__
    return offloaded


class _Call:
    """A call that takes the contextvars along to a thread. Pickling leaves them behind."""

    def __init__(self, fn: Callable[..., object], *args: Any) -> None:
        self._fn, self._args = fn, args
        self._context = contextvars.copy_context()

    def __call__(self) -> object:
        return self._context.run(self._call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Call, (self._fn, *self._args)

    def _call(self) -> object:
        lent_to.set(get_ident())
        if isinstance(self._args[0], Context):
            current_scope.set(self._args[0])
        result = self._fn(*self._args)
        if isinstance(result, CoroutineType):
            result.close()
            raise TypeError(
                f"{name_of(self._fn)} gave a coroutine off the Trio thread: add it as it is"
            )
        return result


def _fulfil(future: Future[object], call: _Call) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


@enable_ki_protection
async def _wait_or_withdraw(future: Future[Any]) -> object:
    """Wait for our own work: on cancellation, withdraw it or, if it has started, let it end."""
    try:
        await _until_done(future)
    except BaseException:
        if not future.cancel():
            with trio.CancelScope(shield=True):
                await _until_done(future)
            if (error := future.exception()) is not None:
                log_dropped(error)
        raise
    return _result_of(future)


async def _until_done(future: Future[Any]) -> None:
    trio_thread, wakeup = current_trio_thread(), Wakeup()
    waiting = _waiting.setdefault(future, fresh := dict[Wakeup, TrioThread]())
    waiting[wakeup] = trio_thread
    if waiting is fresh:
        future.add_done_callback(partial(_wake_all, waiting))
    try:
        while not future.done():
            await wakeup.wait()
    finally:
        del waiting[wakeup]


def _wake_all(waiting: dict[Wakeup, TrioThread], _: object) -> None:
    for wakeup, trio_thread in waiting.copy().items():
        trio_thread.call(wakeup.wake)


def _result_of(future: Future[Any]) -> object:
    if future.cancelled():
        raise CommandCancelled("the future that this step waited for was cancelled")
    if (error := future.exception()) is not None:
        reraise(error)
    return future.result()
