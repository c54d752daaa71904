"""Waiting until a device is ready: connected, in step, and with `on_connect` done.

This is the processor's `recover`. It lasts for as long as any command waits, and turns each away
when that has waited for `recover_timeout`. So an impatient caller cuts no `on_connect` short.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import CommandCancelled, CommandProcessor, RecoveryError
from trio_commands._common.calling import call_user
from trio_commands._common.nurseries import BareNursery
from trio_commands._processor.supervision import Job, Recovery, turn_away
from trio_commands.devices._io.connecting import MAX_BACKOFF, Connector
from trio_commands.devices._io.driver import Driver, is_unwinding
from trio_commands.devices._io.errors import ConnectionLost
from trio_commands.devices._protocol.diagnosis import SLOW_ON_CONNECT, why_hopeless, why_not_ready
from trio_commands.devices._protocol.errors import OutOfStep
from trio_commands.devices._protocol.ledger import OWED, Request
from trio_commands.devices._protocol.probing import Prober
from trio_commands.devices._protocol.vocabulary import READY, Link

BUSY = (
    "another exchange on this device still expects frames: "
    "use its send() and receive(), or call its done() first"
)
NO_RECOVERY = (
    "the device cannot become READY, since this urgent command keeps on_connect from running: "
    "give it a start_within that leaves time for that, or send again without waiting"
)
CLOSED = "the device is closed: use it inside its block"
_inside_on_connect: ContextVar[object] = ContextVar("inside_on_connect", default=None)


class Readiness:
    def __init__(
        self, driver: Driver, connector: Connector, on_connect: Callable[[], object]
    ) -> None:
        self.is_opening = False  # Then `open_device` waits, to raise what `on_connect` does.
        self._driver = driver
        self._core = driver.core
        self._settings = driver.core.settings
        self._connector = connector
        self._prober = Prober(driver.core)
        self._on_connect = on_connect
        self._on_connect_scope: trio.CancelScope | None = None
        self._on_connect_began = 0.0
        self._trouble_since: float | None = None

    # The processor's recovery

    @enable_ki_protection
    async def recover(self) -> None:
        recovery = self._driver.supervision.recovery
        assert recovery is not None
        if self._trouble_since is None:
            self._trouble_since = trio.current_time()
        try:
            async with BareNursery() as nursery:
                nursery.start_soon(self._turn_away_overdue, recovery, name="device patience")
                await self._make_ready(recovery)
                nursery.cancel_scope.cancel()
        finally:
            if self._core.state is READY or not self._driver.supervision.waiting_for(recovery):
                self._trouble_since = None

    async def _make_ready(self, recovery: Recovery) -> None:
        core = self._core
        while core.state is not READY:
            if self._is_on_connect_due:
                await self._call_on_connect(recovery)
            else:
                await self._work_on_trouble(None)

    async def _work_on_trouble(self, job: Job | None) -> None:
        """Send a probe if one is due, or else wait for a change. Then look again."""
        core, driver = self._core, self._driver
        if core.link is Link.CLOSED:
            raise trio.ClosedResourceError(CLOSED)
        if (why := why_hopeless(core)) is not None:
            raise OutOfStep(why)
        if trio.current_time() < (
            probe_at := max(self._prober.due_at, driver.supervision.settled_at)
        ):
            with self._in_demand(), trio.move_on_at(probe_at):
                await driver.changed.wait()
            # Those whose time is up at this same instant go first, and may leave nobody to serve.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        elif driver.supervision.urgent_beside(job):
            await driver.supervision.wait_out_urgent(job)
        else:
            self._prober.probe(trio.current_time(), driver.supervision.recovery)
            driver.act()

    @contextmanager
    def _in_demand(self) -> Iterator[None]:
        connector = self._connector
        connector.demand += 1
        if self._core.link is Link.DOWN and connector.demand == 1:
            connector.reconsider()
        try:
            yield
        finally:
            connector.demand -= 1

    async def _call_on_connect(self, recovery: Recovery) -> None:
        core = self._core
        session, interruptions = core.session, core.interruptions
        self._on_connect_began = trio.current_time() - recovery.held_for
        self._on_connect_scope = scope = trio.CancelScope()
        token = _inside_on_connect.set(scope)
        try:
            with scope:
                await call_user(self._on_connect)
                core.on_connect_ran(session, trio.current_time())
                return self._driver.act()
            raise OutOfStep(self._after_timeout(SLOW_ON_CONNECT))
        except Exception as error:
            is_lost = core.session != session and not self.is_opening
            is_cut_off = is_lost or core.interruptions != interruptions
            if is_cut_off and isinstance(error, (trio.BrokenResourceError, CommandCancelled)):
                return  # It is simply due again.
            core.on_connect_failed(session, trio.current_time())
            self._driver.act()
            raise
        finally:
            self._on_connect_scope = None
            _inside_on_connect.reset(token)

    @enable_ki_protection
    async def _turn_away_overdue(self, recovery: Recovery) -> None:
        """Those who come later are due later, so each round needs to sort only once."""
        assert self._trouble_since is not None
        await self._sleep_out(recovery, self._trouble_since)
        waiting_for = self._driver.supervision.waiting_for
        while True:
            waiting = [job for job in waiting_for(recovery) if not job.options.urgent]
            for job in sorted(waiting, key=lambda job: job.since):
                if job.verdict is None:
                    await self._sleep_out(recovery, job.since)
                    self._turn_away(job)
            if not waiting_for(recovery) and self._on_connect_scope is None:
                return recovery.abandon()
            if not waiting:
                await self._sleep_out(recovery, trio.current_time(), least=0.1)

    async def _sleep_out(self, recovery: Recovery, since: float, least: float = 0) -> None:
        """Until `recover_timeout` has passed. Meanwhile, stop an `on_connect` that passes it."""
        timeout = self._settings.recover_timeout
        held_before = 0 if since <= (self._trouble_since or since) else recovery.held_for
        while True:
            await self._driver.supervision.wait_out_urgent(None)
            now = trio.current_time()
            due = self._core.excused_until(since) + max(timeout, least)
            due += recovery.held_for - held_before
            if now >= due:
                return
            if self._on_connect_scope is None:
                await trio.sleep_until(min(due, now + max(timeout, least)))
            elif now < (limit := self._on_connect_began + recovery.held_for + timeout):
                await trio.sleep_until(min(due, limit))
            else:
                self._on_connect_scope.cancel()
                await trio.sleep_until(due)

    def _turn_away(self, job: Job) -> None:
        if job.verdict is None and not job.has_started:
            turn_away(job, cause := self._cause(), str(cause))

    def _cause(self) -> Exception:
        why = self._after_timeout(why_not_ready(self._core, trio.current_time()))
        is_offline = self._core.link not in (Link.OPEN, Link.CUT)
        return ConnectionLost(why) if is_offline else OutOfStep(why)

    def _after_timeout(self, why: str) -> str:
        return f"after recover_timeout={self._settings.recover_timeout:g} s, {why}"

    # For a request that has its turn already

    async def prepare(self, request: Request, job: Job) -> None:
        """Return once it may be written. A wait is outside its command's watchdog."""
        run = self._on_connect_scope
        request.is_from_on_connect = run is not None and _inside_on_connect.get() is run
        if self._may_write(request, job):
            return
        watchdog = job.options.watchdog
        job.reset_watchdog(inf)
        try:
            await (self._reach if request.is_urgent else self._clear_the_way)(request, job)
            await trio.lowlevel.checkpoint_if_cancelled()  # It may have come after the wake-up.
        except (OutOfStep, ConnectionLost) as cause:
            raise RecoveryError(f"nothing was sent: {cause}", job.command) from cause
        finally:
            job.reset_watchdog(watchdog)

    def _may_write(self, request: Request, job: Job) -> bool:
        core, supervision = self._core, self._driver.supervision
        if core.link is Link.CLOSED or supervision.is_shut_out(job):
            raise trio.ClosedResourceError(CLOSED)
        if request.is_urgent and core.link is Link.OPEN:
            core.make_way(request, trio.current_time(), self._is_doomed)
            self._driver.act()
            return core.link is Link.OPEN
        is_up = core.link is Link.OPEN if request.is_from_on_connect else core.state is READY
        return is_up and core.is_clear_for(request) and not supervision.urgent_beside(job)

    def _is_doomed(self, request: Request) -> bool:
        return is_unwinding(request) or self._driver.supervision.is_shut_out(request.job)

    async def _reach(self, request: Request, job: Job) -> None:
        """An urgent request needs only a connection."""
        self._connector.hurry()
        with self._in_demand(), trio.move_on_after(self._settings.recover_timeout):
            while not self._may_write(request, job):
                if self._core.link is Link.CUT:
                    raise OutOfStep(self._core.outage)
                await self._driver.changed.wait()
            return
        raise self._cause()

    async def _clear_the_way(self, request: Request, job: Job) -> None:
        core, supervision = self._core, self._driver.supervision
        while not self._may_write(request, job):
            if supervision.urgent_beside(job):
                await supervision.wait_out_urgent(job)
            elif self._is_busy(request):
                raise RuntimeError(BUSY)
            elif self._settings.tag_of and (why := self._driver.refusal((request.tag,))):
                raise why
            elif core.state is READY or request.is_from_on_connect:
                await self._work_on_trouble(job)
            else:
                supervision.set_needs_recovery(True)
                await supervision.run_inside(job, _nothing, name="resync")

    def _is_busy(self, request: Request) -> bool:
        """Whether it would wait for an exchange that cannot go on until it returns."""
        lane = self._core.ledger.lanes.get(request.tag, ())
        ends = (lane[0], lane[-1]) if lane else ()
        return any(r.stage is not OWED and r.exchange and not r.is_with(request) for r in ends)

    # With no request waiting

    async def set_up(self, processor: CommandProcessor) -> None:
        """Have recovery run now, through a command that does nothing but follow it."""
        processor.require_recovery()
        await processor.run(
            _nothing, name="connect", priority=-sys.maxsize, delay_before_next=0, read_only=True
        )

    @enable_ki_protection
    async def keep_set_up(self, processor: CommandProcessor) -> None:
        """Events may depend on `on_connect`, so it must not wait for the next request.

        A command that waits for `READY` runs this too, since it holds the turn that this needs.
        """
        driver, supervision = self._driver, self._driver.supervision
        with suppress(trio.ClosedResourceError):
            while True:
                while not self._needs_setting_up:
                    await driver.state_changed.wait()
                if supervision.recovery is None:
                    await self._try_to_set_up(processor)
                if self._needs_setting_up and supervision.is_caller_urgent():
                    await self._set_up_without_recovery()
                elif supervision.recovery is not None:
                    await trio.sleep(0.1)

    async def _try_to_set_up(self, processor: CommandProcessor) -> None:
        try:
            with suppress(CommandCancelled):
                await self.set_up(processor)
        except RecoveryError as error:
            self._driver.log(logging.WARNING, "set-up", "it is still not ready", error.__cause__)
            await trio.sleep(MAX_BACKOFF)

    async def _set_up_without_recovery(self) -> None:
        if self._is_on_connect_due:
            raise RecoveryError(NO_RECOVERY)
        await self._work_on_trouble(None)

    @property
    def _is_on_connect_due(self) -> bool:
        core = self._core
        return core.link is Link.OPEN and core.needs_on_connect and not core.is_out_of_step

    @property
    def _needs_setting_up(self) -> bool:
        core = self._core
        if core.link is not Link.OPEN:
            return False
        if core.is_out_of_step and not core.has_marker:
            return False
        is_awaited = core.is_out_of_step and bool(self._driver.state_watchers)
        return core.needs_on_connect or core.needs_probe or is_awaited


async def _nothing() -> None:
    pass
