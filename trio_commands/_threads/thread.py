"""A processor on a thread of its own, for programs that are not Trio programs."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context, copy_context
from functools import partial
from math import inf
from typing import Any, ParamSpec, TypeVar, Unpack, overload
from weakref import WeakSet

import trio

from trio_commands._common.callables import check_callable, is_async, is_awaitable, name_of
from trio_commands._common.calling import call_user
from trio_commands._common.errors import has_cancellation, reraise
from trio_commands._common.events import opening_hooks
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.trio_thread import (
    TrioThread,
    current_trio_thread,
    lent_to,
    works_for_a_task,
)
from trio_commands._common.wakeup import Wakeup
from trio_commands._processor.lifetime import ProcessorOptions, drain, open_processor
from trio_commands._processor.processor import CommandProcessor
from trio_commands._processor.rules.job import Failure, logger, running_job
from trio_commands._processor.rules.state import ABORTED
from trio_commands._processor.running.command import Command
from trio_commands._processor.running.futures import employer_in
from trio_commands._threads.calls import SHUT_DOWN, Call
from trio_commands._threads.entered import Entered

T = TypeVar("T")
P = ParamSpec("P")
PAUSE_CHECK_INTERVAL = 0.1
_Entry = tuple[AbstractAsyncContextManager[Any], Call]


class ProcessorThread(Executor):
    r"""A Trio loop on a thread of its own, for blocking programs, asyncio and GUIs.

    It is a `concurrent.futures.Executor` that runs one job at a time, each under a watchdog. It
    also hosts devices, which have queues of their own::

        with ProcessorThread(watchdog=5) as thread:
            meter = thread.enter(open_device(TCP(host, 5025), Delimited(b"\n"), watchdog=1))
            print(thread.call(meter.request, b"*IDN?"))

    Its methods work from any thread. After the shutdown, or in a forked child, those that take
    work raise `RuntimeError`.

    Args:
        watchdog: Seconds that a submitted job may run.
        options: The other keywords of `open_processor`.

    Attributes:
        processor: The processor itself. Its `enqueue_from_thread` takes options for one command.
    """

    processor: CommandProcessor
    _trio_thread: TrioThread
    _nursery: trio.Nursery

    def __init__(self, *, watchdog: float, **options: Unpack[ProcessorOptions]) -> None:
        opening = open_processor(watchdog=watchdog, **options)
        self._lock = threading.RLock()
        self._is_shut_down = False
        self._has_ended = threading.Event()
        self._crash: BaseException | None = None
        self._entered = Entered()
        self._hosted: WeakSet[CommandProcessor] = WeakSet()  # Such as those of devices.
        self._calls: set[Call] = set()  # Only the Trio thread touches this.
        self._call_ended = Wakeup()
        self._entries, self._to_enter = trio.open_memory_channel[_Entry](inf)
        started: Future[None] = Future()
        # A daemon, since Python joins other threads before it calls `atexit`.
        self._thread = threading.Thread(
            target=Context().run,
            args=(self._run, opening, started),
            name=options.get("name"),
            daemon=True,
        )
        self._thread.start()
        started.result()

    def __repr__(self) -> str:
        return f"<ProcessorThread {self.processor.name!r}: {self.processor.activity}>"

    @overload
    def submit(self, fn: Command[T], /) -> Future[T]: ...
    @overload
    def submit(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue a job, and return its future. For a device, use `call` instead.

        Args:
            fn: A `Command`, an async function, or a blocking one. That runs on a worker thread,
                which may be a different one each time.
            args: For the function.
            kwargs: For the function.
        """
        if isinstance(fn, Command):
            return self._enqueue(fn, *args, **kwargs)
        check_callable("work", fn)
        call = partial(fn, **kwargs) if kwargs else fn
        if is_async(fn):
            return self._enqueue(call, *args)
        return self._enqueue(_run_blocking, call, args, name=name_of(fn))

    @overload
    def call(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    @overload
    def call(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run a function on the thread's loop, outside its queue, and block for the result.

        Ctrl-C cancels the work, and waits for it to unwind. A blocking job may use this too, even
        while the shutdown waits for that job. So may any worker thread of the loop, and
        commands that it runs are nested in the one that it works for.

        Args:
            fn: Plain or async. A plain one runs on the loop too, so it must not block.
            args: For the function.
            kwargs: For the function.

        Raises:
            RuntimeError: The caller is on the loop itself, or the thread has shut down.
            Exception: Whatever the function raised.
        """
        check_callable("fn", fn)
        work = partial(fn, *args, **kwargs)
        call = self._plan_call("call", work)
        if not self._is_in_worker_thread():
            return call.wait(self._has_ended)
        trio.from_thread.run(self._run_call_in_place, work, call)
        return call.unwrap()

    @overload
    async def acall(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def acall(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def acall(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`call` for asyncio. Cancelling it cancels the work, and waits for that to unwind.

        Args:
            fn: Plain or async, on Trio.
            args: For the function.
            kwargs: For the function.

        Raises:
            RuntimeError: The thread has shut down.
            Exception: Whatever the function raised.
        """
        check_callable("fn", fn)
        return await self._plan_call("acall", partial(fn, *args, **kwargs)).wait_in_asyncio()

    def enter(self, manager: AbstractAsyncContextManager[T]) -> T:
        """Enter an async context manager on the thread's loop, until the shutdown.

        Ctrl-C cancels an entry that hangs. If it crashes later, that is logged, the thread ends,
        and `shutdown` raises the error. If an error ends the thread's `with` block, it is left with
        a `KeyboardInterrupt` or `RuntimeError` that stands for that.

        Args:
            manager: Such as `open_device(...)`.

        Returns:
            What `async with manager as ...` would give.
        """
        self._refuse_deadlock("enter", "use `async with` here")
        send = partial(self._send, partial(self._queue_entry, manager))
        return Call(self._trio_thread, send).wait(self._has_ended)  # type: ignore[no-any-return]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new work, finish the rest, leave what was entered, and end the thread.

        Args:
            wait: Block until all that is done.
            cancel_futures: Cancel the jobs that have not started, and the calls in progress. If an
                error is being handled, what was entered is then left as after one in `with`.

        Raises:
            RuntimeError: A job would wait for its own end.
            BaseException: What ended the thread early, if anything did.
        """
        scheduler, inbox = self.processor._scheduler, self.processor._inbox
        if self._trio_thread.is_in_parent_process:
            return
        if wait and (threading.current_thread() is self._thread or employer_in(scheduler)):
            raise RuntimeError("a job cannot wait for its own end: use shutdown(wait=False)")
        inbox.refuse()
        if cancel_futures:
            for future in inbox.unresolved.copy():
                future.cancel()
            self._give_up(sys.exception())
        with self._lock:
            self._is_shut_down = True
            self._trio_thread.call(self._stop_serving, cancel_futures)
        if wait:
            try:
                self._has_ended.wait()  # A `join` that Ctrl-C has interrupted never waits again.
            except KeyboardInterrupt as ctrl_c:
                if self._entered.error is None:  # The first cuts the work short, not the cleanup.
                    self._give_up(ctrl_c)
                    self._has_ended.wait()
                raise
            self._thread.join()
            if (crash := self._crash) is not None:
                self._crash = None
                reraise(crash)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._give_up(error)
        self.shutdown()

    # On the caller's thread

    def _shut_down_at_exit(self) -> None:
        if isinstance(last_error := getattr(sys, "last_value", None), KeyboardInterrupt):
            self._give_up(last_error)  # It has ended the program.
        self.shutdown()

    def _give_up(self, error: BaseException | None) -> None:
        if error is not None and not self._trio_thread.is_in_parent_process:
            self._trio_thread.call(self._entered.fail, error)
            self._trio_thread.call(self._call_ended.wake)

    def _enqueue(self, work: Any, /, *args: Any, **options: Any) -> Future[Any]:
        try:
            return self.processor.enqueue_from_thread(work, *args, **options)
        except trio.ClosedResourceError:
            raise RuntimeError(SHUT_DOWN) from self._crash

    def _plan_call(self, method: str, work: Callable[[], object]) -> Call:
        self._refuse_deadlock(method, "call the function directly")
        context = copy_context()

        def start(call: Call) -> None:
            context.run(self._start_call, work, call)

        return Call(self._trio_thread, partial(self._send, start))

    def _is_in_worker_thread(self) -> bool:
        """Whether a task of our loop waits for this thread, perhaps while it holds a turn."""
        if trio.lowlevel.in_trio_run() or lent_to.get() == threading.get_ident():
            return False
        with suppress(trio.RunFinishedError):  # It was some other loop's.
            if works_for_a_task():
                return trio.from_thread.run_sync(current_trio_thread) is self._trio_thread
        return False

    def _refuse_deadlock(self, method: str, cure: str) -> None:
        self._trio_thread.refuse_fork()
        if threading.current_thread() is self._thread:
            raise RuntimeError(f"{method} would deadlock on its own thread: {cure}")

    def _send(self, start: Callable[[Call], object], call: Call) -> None:
        with self._lock:
            if self._is_shut_down:
                call.refuse()
            else:
                self._trio_thread.call(self._receive, start, call)

    # On the Trio thread

    def _receive(self, start: Callable[[Call], object], call: Call) -> None:
        call.has_arrived = True
        start(call)

    def _queue_entry(self, manager: AbstractAsyncContextManager[Any], call: Call) -> None:
        try:
            self._entries.send_nowait((manager, call))
        except trio.ClosedResourceError:  # A shutdown made on this thread has overtaken it.
            call.refuse()

    async def _run_call_in_place(self, work: Callable[[], object], call: Call) -> None:
        """In the task that waits for the worker thread, as in another it would queue behind that.

        It is shielded if it may be cleanup: in a job, or once that task has been cancelled.
        """
        if is_for_job := employer_in(self.processor._scheduler) is not None:
            self._calls.add(call)
        call.scope.shield = is_for_job or trio.current_effective_deadline() <= trio.current_time()
        await self._run_call(work, call)

    def _start_call(self, work: Callable[[], object], call: Call) -> None:
        self._calls.add(call)
        self._nursery.start_soon(self._run_call, work, call, name="call")

    async def _run_call(self, work: Callable[[], object], call: Call) -> None:
        try:
            await call.run(partial(call_user, work))
        finally:
            self._calls.discard(call)
            self._call_ended.wake()

    def _stop_serving(self, cancels_calls: bool) -> None:
        self._entries.close()
        if cancels_calls:
            self._cancel_calls()

    def _cancel_calls(self) -> None:
        for call in self._calls:
            call.scope.cancel()

    def _run(
        self, opening: AbstractAsyncContextManager[CommandProcessor], started: Future[None]
    ) -> None:
        atexit.register(self._shut_down_at_exit)
        try:
            trio.run(self._serve, opening, started)
        except BaseException as crash:
            if started.done():
                self._note_crash(crash)
            else:
                self._crash = crash
                started.set_exception(crash)
        else:
            atexit.unregister(self._shut_down_at_exit)
        finally:
            self._has_ended.set()

    async def _serve(
        self, opening: AbstractAsyncContextManager[CommandProcessor], started: Future[None]
    ) -> None:
        self._trio_thread = current_trio_thread()
        async with opening as self.processor, BareNursery() as self._nursery:
            opening_hooks.set((self._hosted.add,))
            try:
                started.set_result(None)
                await self._serve_until_shutdown()
            except Exception as crash:
                self._note_crash(crash)  # Now: closing the processor waits for a blocking job.
                raise

    async def _serve_until_shutdown(self) -> None:
        async with self._entered:
            try:
                async for manager, call in self._to_enter:
                    await self._entered.enter(manager, call)
            finally:
                self._refuse_the_rest()
            self._nursery.start_soon(self._cancel_what_is_paused)
            # Jobs and calls may need what was entered.
            await drain(self.processor)
            while self._calls:
                if self._entered.error is not None:
                    self._cancel_calls()
                await self._call_ended.wait()
        self._nursery.cancel_scope.cancel()

    async def _cancel_what_is_paused(self) -> None:
        """Once no job is left that could resume it, it would keep `on_close` waiting for ever."""
        while True:
            await trio.sleep(PAUSE_CHECK_INTERVAL)
            jobs = self.processor._scheduler.top.running_jobs()
            if self._entered.error is not None or all(job.is_overdue() for job in jobs):
                for processor in list(self._hosted):
                    processor._scheduler.cancel_paused()

    def _note_crash(self, crash: BaseException) -> None:
        if crash is not self._crash and isinstance(crash, Exception):
            logger.error("the thread of %r has crashed", self.processor.name, exc_info=crash)
        self._crash = crash

    def _refuse_the_rest(self) -> None:
        with self._lock:
            self._is_shut_down = True
        self._trio_thread.flush()
        for _ in range(self._to_enter.statistics().current_buffer_used):
            self._to_enter.receive_nowait()[1].refuse()


async def _run_blocking(fn: Callable[..., Any], args: tuple[object, ...]) -> object:
    try:
        # In a list, or Trio would refuse the coroutine that a lambda may return.
        [result] = await trio.to_thread.run_sync(lambda: [fn(*args)], thread_name=name_of(fn))
    except (Exception, SystemExit, KeyboardInterrupt):
        raise
    except BaseException as error:  # Another framework's, such as asyncio.CancelledError.
        if has_cancellation(error) or (job := running_job.get()) is None:
            raise
        job.signal(ABORTED, Failure(error, error.__traceback__))
        await trio.sleep_forever()
    return await result if is_awaitable(result) else result
