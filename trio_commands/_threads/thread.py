"""A processor on a thread of its own, for programs that are not Trio programs."""

from __future__ import annotations

import sys
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context, copy_context
from functools import partial
from math import inf
from typing import Any, ParamSpec, TypeVar, Unpack, overload

import trio

from trio_commands._common.callables import check_callable, is_async, is_awaitable, name_of
from trio_commands._common.errors import has_cancellation, reraise
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.signals import ctrl_c_noted, guard
from trio_commands._common.trio_thread import (
    TrioThread,
    current_trio_thread,
    lent_to,
    works_for_a_task,
)
from trio_commands._processor.lifetime import ProcessorOptions, open_processor
from trio_commands._processor.processor import CommandProcessor
from trio_commands._processor.rules.job import Failure, logger, running_job
from trio_commands._processor.rules.state import ABORTED
from trio_commands._processor.running.command import Command
from trio_commands._processor.running.futures import employer_in
from trio_commands._threads.at_exit import call_at_exit
from trio_commands._threads.calls import SHUT_DOWN, Call, Latch, deliver_due_cancellation
from trio_commands._threads.entered import HostedBlock, ThreadBlock
from trio_commands._threads.host import Caller, Host

T = TypeVar("T")
P = ParamSpec("P")
AWAIT_IT = (
    "this code is on the thread's loop already, as on_connect and on_close are. "
    "Define it with `async def`, and `await` the function instead"
)
NO_WATCHDOG = (
    "submit needs to know how long a job may run: give ProcessorThread(watchdog=seconds). "
    "To use a device, use call() instead"
)


class ProcessorThread(Executor):
    r"""A Trio loop on a thread of its own, for blocking programs, asyncio and GUIs.

    It is a `concurrent.futures.Executor` that runs one job at a time, each under a watchdog. It
    also hosts devices, which have queues of their own::

        with ProcessorThread() as thread:
            meter = thread.enter(open_device(TCP(host, 5025), Delimited(b"\n"), watchdog=1))
            print(thread.call(meter.request, b"*IDN?"))

    Its methods work from any thread. After the shutdown, or in a forked child, those that take
    work raise `RuntimeError`.

    The end of its `with` block is `shutdown()`. After an error or Ctrl-C, calls are cancelled, and
    what was entered is left with an error, without waiting for jobs. If it is still open when the
    program exits, it shuts down then, and an uncaught error counts as an error in the block. At any
    exit, what opened no device, such as a chain, is left with an error.

    Make it on the main thread, before any server is started. It then takes SIGTERM, SIGHUP and
    SIGQUIT if they are free, so that the `on_close` of its devices runs after those too.

    Args:
        watchdog: Seconds that a submitted job may run. Only `submit` needs it.
        options: The other keywords of `open_processor`.

    Attributes:
        processor: The processor itself. Its `enqueue_from_thread` takes options for one command.
    """

    processor: CommandProcessor
    _trio_thread: TrioThread
    _host: Host

    def __init__(
        self, *, watchdog: float | None = None, **options: Unpack[ProcessorOptions]
    ) -> None:
        opening = open_processor(watchdog=inf if watchdog is None else watchdog, **options)
        self._takes_jobs = watchdog is not None
        self._lock = threading.RLock()
        self._is_shut_down = self._has_given_up = self._is_past_waiting = False
        self._has_ended = Latch()
        self._crash: BaseException | None = None
        started: Future[None] = Future()
        # A daemon, since Python joins other threads before it calls `atexit`.
        self._thread = threading.Thread(
            target=Context().run,
            args=(self._run, opening, started),
            name=options.get("name"),
            daemon=True,
        )
        guard.claim(self)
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

        Raises:
            RuntimeError: The thread has no `watchdog`, or has shut down.
        """
        if not self._takes_jobs:
            raise RuntimeError(NO_WATCHDOG)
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
        trio.from_thread.run(self._host.run_call_in_place, work, call)
        return call.unwrap()

    @overload
    async def acall(
        self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def acall(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def acall(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`call` for asyncio. Cancelling it cancels the work, and waits for that to unwind.

        As in Trio, no value is lost. If the work has succeeded when the cancellation arrives, its
        value is returned, and a cancellation that is still due lands at the next `await`.

        Args:
            fn: Plain or async, on Trio.
            args: For the function.
            kwargs: For the function.

        Raises:
            RuntimeError: The thread has shut down.
            Exception: Whatever the function raised.
        """
        check_callable("fn", fn)
        await deliver_due_cancellation()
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
        guard.update_handlers()
        return self._make_call(partial(self._host.enter, manager)).wait(self._has_ended)  # type: ignore[no-any-return]

    def open(self, manager: AbstractAsyncContextManager[T]) -> ThreadBlock[T]:
        """`enter` for the length of a block: use `with` in blocking code, `async with` in asyncio.

        Leaving the block closes this one thing. Blocks may end in any order::

            with thread.open(open_modbus(TCP(host, 502))) as bus:
                print(thread.call(bus.unit(1).read_holding_registers, 0, 2))

        If the manager crashes, that is logged at once, and raised at the end of the block. A block
        that is still open at the shutdown is closed then, before what was entered.

        Args:
            manager: Such as `open_device(...)`.
        """
        self._refuse_deadlock("open", "use `async with` on the manager itself here")
        block = HostedBlock(self._trio_thread, manager)
        return ThreadBlock(self._make_call(partial(self._host.open, block)), block, self._has_ended)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new work, finish the rest, leave what was entered, and end the thread.

        Calls from daemon threads are cancelled, and so are requests that a pause holds, once no job
        is left to resume them. Ctrl-C cuts the work short, and a second one also cancels the jobs
        that run. But no number of them ends the wait while a device is open.

        Args:
            wait: Block until all that is done.
            cancel_futures: Cancel the jobs that have not started, and the calls in progress, and
                leave what was entered without waiting for jobs. If an error is being handled,
                what was entered is left as after an error in `with`.

        Raises:
            RuntimeError: A job would wait for its own end.
            BaseException: What ended the thread early, if anything did.
        """
        is_own_work = self._trio_thread.is_here or employer_in(self.processor._scheduler)
        if wait and is_own_work and not self._trio_thread.is_in_parent_process:
            raise RuntimeError("a job cannot wait for its own end: use shutdown(wait=False)")
        self._shut_down(sys.exception() if cancel_futures else None, wait, cancel_futures)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._shut_down(error)

    # Shutting down, on the caller's thread

    def _shut_down_at_exit(self) -> None:
        if not self._is_past_waiting:
            uncaught_error = getattr(sys, "last_value", None)
            self._shut_down(uncaught_error, at_exit=True)

    def _shut_down(
        self,
        error: BaseException | None,
        wait: bool = True,
        cancel_futures: bool = False,
        at_exit: bool = False,
    ) -> None:
        if self._trio_thread.is_in_parent_process:
            return
        with ctrl_c_noted(ctrl_cs := list[KeyboardInterrupt]()):
            if at_exit:
                self._trio_thread.call(self._host.note_exit)
            self.processor._inbox.refuse()
            for future in self.processor._inbox.unresolved.copy() if cancel_futures else ():
                future.cancel()
            if error is not None:
                self._give_up(error)
            with self._lock:
                self._is_shut_down = True
                self._trio_thread.call(partial(self._host.stop, cancels_calls=cancel_futures))
            if wait:
                self._wait_for_end(ctrl_cs)
        guard.update_handlers()
        if at_exit:
            guard.finish_if_exiting()
        if ctrl_cs:
            raise ctrl_cs[0]
        if wait:
            self._join()

    def _wait_for_end(self, ctrl_cs: list[KeyboardInterrupt]) -> None:
        heeded, is_impatient = 0, False
        while not self._has_ended.is_set:
            try:
                if heeded < len(ctrl_cs):
                    if is_impatient := self._has_given_up:
                        self._trio_thread.call(self._host.cancel_jobs)
                    self._give_up(ctrl_cs[heeded])
                    heeded += 1
                if is_impatient and not guard.has_devices_on(self._trio_thread.ident):
                    break
                self._has_ended.wait_briefly()
            except KeyboardInterrupt as ctrl_c:  # From a handler of the program's own.
                ctrl_cs.append(ctrl_c)
        self._is_past_waiting = bool(ctrl_cs)

    def _give_up(self, error: BaseException) -> None:
        self._has_given_up = True
        self._trio_thread.call(self._host.fail, error)

    def _join(self) -> None:
        self._thread.join()
        crash, self._crash = self._crash, None
        if crash is not None:
            reraise(crash)

    # Sending work, on the caller's thread

    def _enqueue(self, work: Any, /, *args: Any, **options: Any) -> Future[Any]:
        try:
            return self.processor.enqueue_from_thread(work, *args, **options)
        except trio.ClosedResourceError:
            raise RuntimeError(SHUT_DOWN) from self._crash

    def _plan_call(self, method: str, work: Callable[[], object]) -> Call:
        self._refuse_deadlock(method, AWAIT_IT)
        is_daemon = threading.current_thread().daemon
        caller = Caller.DAEMON if is_daemon else Caller.OTHER
        if is_daemon and employer_in(self.processor._scheduler):
            caller = Caller.JOB
        start = partial(self._host.start_call, work, caller)
        return self._make_call(partial(copy_context().run, start))

    def _make_call(self, start: Callable[[Call], object]) -> Call:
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

    def _run(
        self, opening: AbstractAsyncContextManager[CommandProcessor], started: Future[None]
    ) -> None:
        try:
            trio.run(self._serve, opening, started)
        except BaseException as crash:
            if started.done():
                self._note_crash(crash)
            else:
                self._crash = crash
                started.set_exception(crash)
        else:
            self._forget_exit_hook()
        finally:
            guard.release(self)
            self._has_ended.set()

    async def _serve(
        self, opening: AbstractAsyncContextManager[CommandProcessor], started: Future[None]
    ) -> None:
        self._trio_thread = current_trio_thread()
        async with opening as self.processor, BareNursery() as nursery:
            self._host = Host(self.processor, nursery)
            self._forget_exit_hook = call_at_exit(self._shut_down_at_exit)
            try:
                started.set_result(None)
                await self._host.serve(self._refuse_new_work)
            except Exception as crash:
                self._note_crash(crash)  # Now: closing the processor waits for a blocking job.
                raise

    def _note_crash(self, crash: BaseException) -> None:
        if crash is not self._crash and isinstance(crash, Exception):
            logger.error("the thread of %r has crashed", self.processor.name, exc_info=crash)
        self._crash = crash

    def _refuse_new_work(self) -> None:
        with self._lock:
            self._is_shut_down = True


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
