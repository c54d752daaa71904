"""The side of a `ProcessorThread` that lives on its Trio thread.

It serves until the shutdown, and then ends in this order:

1. It waits for the jobs and the calls, since they may need what was entered. Once it has been told
   to hurry, it waits only for the cancelled calls to unwind, and not for long.
2. It leaves the blocks of `open` that are left, and then what was entered, the newest first.
3. It waits for any jobs that are still running.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from math import inf
from typing import Any
from weakref import WeakSet

import trio

from trio_commands._common.calling import call_user
from trio_commands._common.events import opening_hooks
from trio_commands._common.trio_thread import current_trio_thread
from trio_commands._common.workarounds.interruptions import PATIENCE_AT_EXIT
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.lifetime import drain
from trio_commands._processor.processor import CommandProcessor
from trio_commands._processor.running.futures import employer_in
from trio_commands._threads.calls import Call
from trio_commands._threads.entered import Entered, HostedBlock

CHECK_INTERVAL = 0.1
_Entry = tuple[AbstractAsyncContextManager[Any], Call]


class Caller(enum.Enum):
    JOB = enum.auto()
    DAEMON = enum.auto()  # Nothing waits for its thread, so it may never mean to stop.
    OTHER = enum.auto()


class Host:
    def __init__(self, processor: CommandProcessor, nursery: trio.Nursery) -> None:
        self._processor = processor
        self._nursery = nursery
        self._entered = Entered()
        self._blocks: dict[HostedBlock, None] = {}
        self._hosted: WeakSet[CommandProcessor] = WeakSet()  # Such as those of devices.
        self._calls: dict[Call, Caller] = {}
        self._call_ended = Wakeup()
        self._entries, self._to_enter = trio.open_memory_channel[_Entry](inf)
        self._patience = trio.CancelScope()
        self._is_exiting = False
        opening_hooks.set((self._hosted.add,))

    # What other threads ask for

    def start_call(self, work: Callable[[], object], caller: Caller, call: Call) -> None:
        self._calls[call] = caller
        self._nursery.start_soon(self._run_call, work, call, name="call")

    async def run_call_in_place(self, work: Callable[[], object], call: Call) -> None:
        """In the task that waits for the worker thread, as in another it would queue behind that.

        It is shielded if it may be cleanup: in a job, or once that task has been cancelled.
        """
        if is_for_job := employer_in(self._processor._scheduler) is not None:
            self._calls[call] = Caller.JOB
        call.scope.shield = is_for_job or trio.current_effective_deadline() <= trio.current_time()
        await self._run_call(work, call)

    async def _run_call(self, work: Callable[[], object], call: Call) -> None:
        try:
            await call.run(partial(call_user, work))
        finally:
            self._calls.pop(call, None)
            self._call_ended.wake()

    def enter(self, manager: AbstractAsyncContextManager[Any], call: Call) -> None:
        try:
            self._entries.send_nowait((manager, call))
        except trio.ClosedResourceError:  # A shutdown made on this thread has overtaken it.
            call.refuse()

    def open(self, block: HostedBlock, entry: Call) -> None:
        async def hold() -> None:
            try:
                await block.hold(entry)
            finally:
                del self._blocks[block]

        self._blocks[block] = None
        self._nursery.start_soon(hold, name="open")

    def stop(self, *, cancels_calls: bool) -> None:
        self._entries.close()
        self._cancel_calls(*(Caller if cancels_calls else [Caller.DAEMON]))
        if cancels_calls:
            self._patience.cancel()

    def fail(self, cause: BaseException) -> None:
        for entered in self._all_entered():
            entered.fail(cause)
        self._patience.cancel()

    def note_exit(self) -> None:
        self._is_exiting = True
        for entered in self._all_entered():
            entered.note_exit()

    def cancel_jobs(self) -> None:
        self._processor.cancel_all()

    def _all_entered(self) -> list[Entered]:
        return [self._entered, *(block.entered for block in self._blocks)]

    def _cancel_calls(self, *callers: Caller) -> None:
        for call, caller in self._calls.items():
            if caller in callers:
                call.scope.cancel()

    # Serving, and ending

    async def serve(self, refuse_new_work: Callable[[], None]) -> None:
        async with self._entered:
            try:
                async for manager, call in self._to_enter:
                    await self._entered.enter(manager, call)
            finally:
                refuse_new_work()
                self._refuse_entries()
            self._nursery.start_soon(self._end_what_would_wait_for_ever)
            await self._wait_for_work()
            for block in reversed(list(self._blocks)):
                block.leave()
                await block.has_ended.wait()
        await drain(self._processor)
        self._nursery.cancel_scope.cancel()

    def _refuse_entries(self) -> None:
        current_trio_thread().flush()
        for _ in range(self._to_enter.statistics().current_buffer_used):
            self._to_enter.receive_nowait()[1].refuse()

    async def _wait_for_work(self) -> None:
        with self._patience:
            await drain(self._processor)
            await self._wait_for_calls(*Caller)
        self._cancel_calls(Caller.DAEMON, Caller.OTHER)
        with trio.move_on_after(PATIENCE_AT_EXIT):
            await self._wait_for_calls(Caller.DAEMON, Caller.OTHER)

    async def _wait_for_calls(self, *callers: Caller) -> None:
        while any(caller in callers for caller in self._calls.values()):
            await self._call_ended.wait()

    async def _end_what_would_wait_for_ever(self) -> None:
        """Neither a pause that nobody will end, nor a job that is stuck, may keep a heater on."""
        while True:
            await trio.sleep(CHECK_INTERVAL)
            jobs = list(self._processor._scheduler.top.running_jobs())
            if self._patience.cancel_called or all(job.is_overdue() for job in jobs):
                for processor in list(self._hosted):
                    processor._scheduler.cancel_paused()
            stuck_at = max((job.deadline for job in jobs), default=inf) + PATIENCE_AT_EXIT
            if self._is_exiting and trio.current_time() >= stuck_at:
                self._patience.cancel()
