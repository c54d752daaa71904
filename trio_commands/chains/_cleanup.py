"""Protecting a rollback or finally section, and what it starts, from its run's cancellation."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.nurseries import BareNursery
from trio_commands._processor.rules.job import Job, running_job
from trio_commands.chains._failures import logger


class Shield:
    """Delays a cancellation by `timeout`, counted from when the cancellation arrives."""

    def __init__(self, timeout: float, deadline: float = inf) -> None:
        self.timeout = timeout
        self.cancel_scope = trio.CancelScope(deadline=deadline, shield=True)
        self.done = trio.Event()
        self._extensions: list[trio.CancelScope] = []
        self._job = running_job.get()
        self._is_excused = False

    async def protect(self, what: str, work: Callable[[], Awaitable[None]]) -> None:
        try:
            async with BareNursery() as nursery:
                nursery.start_soon(self._watch)
                with self.cancel_scope:
                    await work()
                self.done.set()
        finally:
            self.done.set()
            for cancel_scope in self._extensions:
                cancel_scope.shield = False
            if self._is_excused:
                self._excuse_command_until(trio.current_time())
            if self.cancel_scope.cancelled_caught:
                logger.error("%s passed its cleanup_timeout of %g s", what, self.timeout)

    def copy(self) -> Shield:
        """A shield with the same timeout and deadline, for work that may outlast this one."""
        return Shield(self.timeout, self.cancel_scope.deadline)

    def extend(self) -> trio.CancelScope:
        """A cancel scope that shields another task until the protected work ends."""
        cancel_scope = trio.CancelScope(shield=not self.done.is_set())
        self._extensions.append(cancel_scope)
        return cancel_scope

    @enable_ki_protection
    async def _watch(self) -> None:
        try:
            await self.done.wait()
        except trio.Cancelled:  # Raising this again would replace an error in flight.
            self.cancel_scope.deadline = min(
                self.cancel_scope.deadline, trio.current_time() + self.timeout
            )
            if not self.done.is_set():
                self._excuse_command_until(self.cancel_scope.deadline)

    def _excuse_command_until(self, time: float) -> None:
        """Cleanup outlasts the watchdog on purpose, so the command must not be reported stuck."""
        job, self._is_excused = self._job, True
        while isinstance(job, Job) and job.token is not None and job.owner.trio_thread.is_here:
            job.owner.deadlines.excuse(job, self, time, has_ended=self.done.is_set())
            job = job.token.old_value if job.context is None else None  # The command around it.
