"""The processor's own tasks: workers for enqueued jobs and recovery, an alarm and a watcher."""

from __future__ import annotations

from contextvars import copy_context
from math import inf

import trio
from trio.lowlevel import Abort, current_task, enable_ki_protection, wait_task_rescheduled

from trio_commands._common.errors import reraise
from trio_commands._common.workarounds.contexts import start_in
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._common.yielding import Pace, let_others_catch_up
from trio_commands._processor.rules.job import Job, logger
from trio_commands._processor.rules.scheduler import RECOVER, START, WAIT, Scheduler
from trio_commands._processor.running.execution import execute
from trio_commands._processor.running.futures import Inbox
from trio_commands._processor.running.recovery import recover

YIELD_INTERVAL = 0.001
MOST_IDLE = 128


class Workers:
    """One task for each enqueued job that is running. Tasks are started when first needed.

    Workers are shielded from outside cancellation, so they serve until the block's body has
    unwound.
    """

    def __init__(
        self, scheduler: Scheduler, inbox: Inbox, nursery: trio.Nursery, name: str
    ) -> None:
        self.body = trio.CancelScope()  # Surrounds the body of the processor's block.
        self.interruption: BaseException | None = None
        self._scheduler = scheduler
        self._inbox = inbox
        self._nursery = nursery
        self._name = name
        # Workers start in this context, so that none inherits the contextvars of a submitter.
        self._context = copy_context()
        self._idle: list[Wakeup] = []
        self._scopes: set[trio.CancelScope] = set()
        self._one_is_coming = self._is_stopped = False
        self._pace = Pace(scheduler.now, YIELD_INTERVAL)
        self._watch = trio.CancelScope()
        nursery.start_soon(self._ring_alarms, name=f"{name} alarm")
        nursery.start_soon(self._watch_block, name=f"{name} watcher")

    def wake(self) -> None:
        """See that a worker looks at the queue soon."""
        if self._one_is_coming or self._is_stopped:
            return
        self._one_is_coming = True
        if self._idle:
            self._idle.pop().wake()
        else:
            self._context.run(self._start_one)

    def _start_one(self) -> None:
        self._nursery.start_soon(self._work, name=f"{self._name} worker")

    def stop(self) -> None:
        self._is_stopped = True
        for scope in (*self._scopes, self._watch):
            scope.cancel()
        self._scheduler.deadlines.alarm.ring_by(-inf)

    def pass_on(self, interruption: BaseException) -> None:
        """Raise a listener's `SystemExit` or the like.

        If another thread caused the transition, no caller is here to receive the exception. The
        processor's block raises the exception instead.
        """
        if not self._scheduler.trio_thread.is_flushing:
            reraise(interruption)
        self._interrupt(interruption)

    def _interrupt(self, interruption: BaseException) -> None:
        self.interruption = interruption
        self.body.cancel()
        self._watch.cancel()

    @enable_ki_protection
    async def _watch_block(self) -> None:
        """End a pause when the block is cancelled, since its cleanup may need the processor.

        The jobs that the pause held for workers and outside tasks must not start then. Those jobs
        are noted in the instant of the cancellation, before any cleanup can submit more.
        """

        def note_held(_raise_cancel: object) -> Abort:
            if scheduler.is_paused and not self._is_stopped:
                held.extend(job for job in scheduler.queue.everyone() if not self._is_for_body(job))
            return Abort.SUCCEEDED

        scheduler, held = self._scheduler, list[Job]()
        with self._watch:
            try:
                await wait_task_rescheduled(note_held)
            finally:
                if not self._is_stopped:
                    scheduler.end_pausing(held)

    def _is_for_body(self, job: Job) -> bool:
        """Whether a task in the processor's block waits to run the job, perhaps as cleanup."""
        if job.context is not None or job.wakeup is None or (task := job.wakeup.sleeper) is None:
            return False
        owner = self._nursery.parent_task
        while task is not owner and (nursery := task.parent_nursery) is not None:
            if nursery.parent_task is owner:
                opened = owner.child_nurseries  # The outermost first.
                return opened.index(nursery) >= opened.index(self._nursery)
            task = nursery.parent_task
        return task is owner

    @enable_ki_protection
    async def _ring_alarms(self) -> None:
        while not self._is_stopped:
            await self._scheduler.deadlines.alarm.wait()
            self._scheduler.on_alarm()

    @enable_ki_protection
    async def _work(self) -> None:
        while not self._is_stopped:
            self._scopes.add(scope := trio.CancelScope(shield=True))
            try:
                with scope:
                    return await self._serve()
            except Exception:
                if not self._is_stopped:
                    raise
                # The error came in a group with our cancellation, so no job has recorded it.
                logger.exception("a command or recovery raised while its processor closed")
            except BaseException as interruption:
                # Ctrl-C in a command. The block's body will clean up, and may need this worker.
                self._interrupt(interruption)
                self._one_is_coming = True  # This worker comes back, so wake no other.
                # Let the body call `halt()` before the next job starts.
                await let_others_catch_up()
            finally:
                self._scopes.remove(scope)

    async def _serve(self) -> None:
        scheduler, inbox, pace = self._scheduler, self._inbox, self._pace
        top, task, wakeup = scheduler.top, current_task(), Wakeup()
        self._one_is_coming = False
        while True:
            job = scheduler.next_in(top)
            action = WAIT if job is None else scheduler.action_for(job)
            if action is RECOVER:
                await recover(scheduler, top)
            elif job is None or action is not START or (context := job.context) is None:
                scheduler.wake(top)
                if len(self._idle) >= MOST_IDLE:
                    return
                self._idle.append(wakeup)
                await wakeup.wait()
                self._one_is_coming = False
                pace.restart()
            elif scheduler.may_still_start(job) and (not inbox.unclaimed or inbox.claim(job)):
                if (rest := start_in(context, execute(scheduler, job, task))) is not None:
                    await rest
                elif pace.is_due(1):
                    await trio.lowlevel.checkpoint()
                    pace.restart()
