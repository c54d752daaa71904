"""Waiting until a device is ready: connected, in step, and with `on_connect` done.

One loop does the work. `_work_on_trouble` sends a probe if one is due, and otherwise waits for a
change. Three callers need that loop, and they differ only in who holds the processor's turn:

recover       Nobody. This is the processor's recovery, which runs before the next command, and the
              only place where `on_connect` runs. It lasts while any command waits, and turns each
              away after `recover_timeout`. So an impatient caller cuts no `on_connect` short.
prepare       The request itself, as in an exchange. If the device is not READY, the request has a
              recovery run inside its own command. An urgent request waits only for a connection.
wait_until    `on_close`, between its runs.

A processor recovers only for a command that waits. So where no request does, as at the opening or
after an idle device has been reset, `set_up` queues a command that does nothing. Its name is
`connect`, and a pause holds it like any other.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import CommandCancelled, CommandProcessor, RecoveryError
from trio_commands._common.calling import call_user
from trio_commands._common.nurseries import BareNursery
from trio_commands._processor.supervision import Handle, Recovery
from trio_commands.devices._io.connecting import Connector
from trio_commands.devices._io.dialling import MAX_BACKOFF
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.ending import IS_CLOSED, SWITCHING_OFF
from trio_commands.devices._io.errors import ConnectionLost
from trio_commands.devices._protocol.diagnosis import SLOW_ON_CONNECT, why_hopeless, why_not_ready
from trio_commands.devices._protocol.entries import Entry, Mailbox, Request
from trio_commands.devices._protocol.errors import OutOfStep
from trio_commands.devices._protocol.link import CLOSED, CUT, OPEN
from trio_commands.devices._protocol.vocabulary import READY

BUSY = (
    "another exchange on this device still expects frames: "
    "use its send() and receive(), or call its done() first"
)
NO_RECOVERY = (
    "the device cannot become READY, since this urgent command keeps on_connect from running: "
    "give it a start_within that leaves time for that, or send again without waiting"
)
_inside_on_connect: ContextVar[object] = ContextVar("inside_on_connect", default=None)


class Readiness:
    def __init__(
        self, driver: Driver, connector: Connector, on_connect: Callable[[], object]
    ) -> None:
        # True while `open_device` waits for the first set-up, and would raise `on_connect`'s error.
        self._is_opening = False
        self._driver = driver
        self._core = driver.core
        self._settings = driver.core.settings
        self._connector = connector
        self._on_connect = on_connect
        self._on_connect_scope: trio.CancelScope | None = None
        self._on_connect_began = 0.0
        self._trouble_since: float | None = None

    @property
    def is_in_on_connect(self) -> bool:
        return self._on_connect_scope is not None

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
        while not core.is_usable:
            if core.is_on_connect_due:
                await self._call_on_connect(recovery)
            else:
                await self._work_on_trouble(None)

    async def _work_on_trouble(self, command: Handle | None) -> None:
        """Send a probe if one is due, or else wait for a change. Then look again."""
        core, driver = self._core, self._driver
        if core.link.phase is CLOSED:
            raise trio.ClosedResourceError(IS_CLOSED)
        if (why := why_hopeless(core)) is not None:
            raise OutOfStep(why)
        if trio.current_time() < (
            probe_at := max(core.probe_due_at, driver.supervision.settled_at)
        ):
            with self._connector.in_demand(), trio.move_on_at(probe_at):
                await driver.changed.wait()
            # Let requests that time out at this instant go first: then no probe may be needed.
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        elif driver.supervision.has_urgent_beside(command):
            await driver.supervision.wait_out_urgent(command)
        else:
            core.probe(trio.current_time(), Mailbox(command=driver.supervision.recovery))
            driver.act()

    async def _call_on_connect(self, recovery: Recovery) -> None:
        """Run `on_connect` once. Its error is raised, unless it was merely interrupted.

        A lost connection, a reset or an urgent request can interrupt it. It then stays due.
        """
        core = self._core
        session, setbacks = core.link.session, self._setbacks
        self._on_connect_began = trio.current_time() - recovery.held_for
        self._on_connect_scope = scope = trio.CancelScope()
        token = _inside_on_connect.set(scope)
        try:
            with scope:
                await call_user(self._on_connect)
                core.on_connect_ran(session, trio.current_time())
                return self._driver.act()
            raise OutOfStep(self._after_timeout(self._why_on_connect_is_slow()))
        except Exception as error:
            is_lost = core.link.session != session and not self._is_opening
            is_cut_off = is_lost or self._setbacks != setbacks
            if is_cut_off and isinstance(error, (trio.BrokenResourceError, CommandCancelled)):
                return  # It is simply due again.
            core.on_connect_failed(session, trio.current_time())
            self._driver.act()
            raise
        finally:
            self._on_connect_scope = None
            _inside_on_connect.reset(token)

    @property
    def _setbacks(self) -> int:
        """Counts what can end an `on_connect` through no fault of its own."""
        return self._core.link.resets + self._core.ledger.rivals_cancelled

    def _why_on_connect_is_slow(self) -> str:
        first = self._core.ledger.first_of(None)
        is_probing = first is not None and first.request.is_probe
        return why_not_ready(self._core, trio.current_time()) if is_probing else SLOW_ON_CONNECT

    @enable_ki_protection
    async def _turn_away_overdue(self, recovery: Recovery) -> None:
        """Fail each command that has waited for `recover_timeout`. With none left, stop recovery.

        A command that is queued during a round is due after all those in it, so it can wait for the
        next round.
        """
        assert self._trouble_since is not None
        await self._sleep_out(recovery, self._trouble_since)
        waiting_for = self._driver.supervision.waiting_for
        while True:
            waiting = [command for command in waiting_for(recovery) if not command.is_urgent]
            for command in sorted(waiting, key=lambda command: command.queued_at):
                if command.is_waiting:
                    await self._sleep_out(recovery, command.queued_at)
                if command.is_waiting:
                    command.turn_away(self._cause())
            if not waiting_for(recovery) and self._on_connect_scope is None:
                return recovery.abandon()
            if not waiting:
                await self._sleep_out(recovery, trio.current_time(), least=0.1)

    async def _sleep_out(self, recovery: Recovery, since: float, least: float = 0) -> None:
        """Sleep until a wait that began at `since` has used up its `recover_timeout`.

        Time for which urgent commands held up the recovery does not count. Meanwhile, an
        `on_connect` that has itself run for `recover_timeout` is cancelled.
        """
        timeout = self._settings.recover_timeout
        held_before = 0 if since <= (self._trouble_since or since) else recovery.held_for
        while True:
            await self._driver.supervision.wait_out_urgent(None)
            now = trio.current_time()
            due = self._core.recover_timeout_starts_at(since) + max(timeout, least)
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

    def _cause(self) -> Exception:
        why = self._after_timeout(why_not_ready(self._core, trio.current_time()))
        is_offline = self._core.link.phase not in (OPEN, CUT)
        return ConnectionLost(why) if is_offline else OutOfStep(why)

    def _after_timeout(self, why: str) -> str:
        return f"after recover_timeout={self._settings.recover_timeout:g} s, {why}"

    # For a request that has its turn already

    async def prepare(self, request: Request, command: Handle) -> Request:
        """Wait until the request may be written, and return it with what its command adds.

        The watchdog stops while the device is not ready, since `recover_timeout` bounds that wait.
        But only the watchdog bounds a wait for the reply to the same exchange's last send.
        """
        request = request._replace(
            is_urgent=command.is_urgent,
            is_from_on_connect=self._is_caller_in_on_connect(),
        )
        while not self._may_write(request, command):
            if self._core.ledger.waits_for_own_exchange(request):
                await self._driver.changed.wait()
                await trio.lowlevel.checkpoint_if_cancelled()
            else:
                await self._wait_for_device(request, command)
                break
        return request

    async def _wait_for_device(self, request: Request, command: Handle) -> None:
        try:
            with command.watchdog_stopped():
                await (self._reach if request.is_urgent else self._clear_the_way)(request, command)
                await trio.lowlevel.checkpoint_if_cancelled()  # A cancel may follow the wake-up.
        except (OutOfStep, ConnectionLost) as cause:
            message = f"{self._driver.label}nothing was sent: {cause}"
            raise RecoveryError(message, command.command) from cause

    def refusal(self) -> Exception | None:
        """The error to raise, if the caller may not write as the device is closing or closed."""
        driver = self._driver
        why = driver.ending.refusal(
            driver.label, is_from_on_connect=self._is_caller_in_on_connect()
        )
        has_crashed = why is None and self._core.link.phase is CLOSED
        return trio.ClosedResourceError(IS_CLOSED) if has_crashed else why

    def refuse_if_closed(self) -> None:
        if (why := self.refusal()) is not None:
            raise why

    def _is_caller_in_on_connect(self) -> bool:
        return self.is_in_on_connect and _inside_on_connect.get() is self._on_connect_scope

    def _may_write(self, request: Request, command: Handle) -> bool:
        """True if the request may be written now.

        Under `Reconnect()`, asking this for an urgent request may drop the connection.
        """
        core, supervision = self._core, self._driver.supervision
        self.refuse_if_closed()
        if request.is_urgent and core.link.phase is OPEN:
            core.make_way(request, trio.current_time(), self._is_being_cancelled)
            self._driver.act()
            return core.link.phase is OPEN
        is_up = core.link.phase is OPEN if request.is_from_on_connect else core.state is READY
        return (
            is_up
            and core.ledger.is_clear_for(request)
            and not supervision.has_urgent_beside(command)
        )

    def _is_being_cancelled(self, entry: Entry) -> bool:
        is_shut_out = self._driver.ending.stage >= SWITCHING_OFF and not entry.request.is_urgent
        return is_shut_out or is_unwinding(entry)

    async def _reach(self, request: Request, command: Handle) -> None:
        """Wait for a connection, for at most `recover_timeout`. An urgent request needs no more."""
        timeout = self._settings.recover_timeout
        with self._connector.in_demand(is_urgent=True), trio.move_on_after(timeout):
            while not self._may_write(request, command):
                if self._core.link.phase is CUT:
                    raise OutOfStep(self._core.link.outage)
                await self._driver.changed.wait()
            return
        raise self._cause()

    async def _clear_the_way(self, request: Request, command: Handle) -> None:
        """Wait until an ordinary request may be written, running a recovery inside its command."""
        core, supervision = self._core, self._driver.supervision
        while not self._may_write(request, command):
            if supervision.has_urgent_beside(command):
                await supervision.wait_out_urgent(command)
            elif self._is_busy(request):
                raise RuntimeError(BUSY)
            elif self._settings.tag_of and (why := self._driver.refusal((request.tag,))):
                raise why
            elif core.state is READY or request.is_from_on_connect:
                await self._work_on_trouble(command)
            else:
                supervision.set_needs_recovery(True)
                await supervision.run_inside(command, _nothing, name="resync")

    def _is_busy(self, request: Request) -> bool:
        """Whether the request would wait for an exchange that is itself waiting for it."""
        lane = self._core.ledger.lanes.get(request.tag, ())
        ends = (lane[0], lane[-1]) if lane else ()
        return any(e.request.conversation and not (e.debt or e.is_with(request)) for e in ends)

    # With no request waiting

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Work on getting the device ready until `condition()` holds, or until no wait can help."""
        with suppress(OutOfStep):
            while not condition():
                await self._work_on_trouble(None)

    async def set_up_first(self, processor: CommandProcessor) -> None:
        self._is_opening = True
        try:
            await self.set_up(processor)
        finally:
            self._is_opening = False

    async def set_up(self, processor: CommandProcessor) -> None:
        """Have recovery run now, by queueing an empty command that has to wait for it."""
        processor.require_recovery()
        await processor.run(
            _nothing, name="connect", priority=-sys.maxsize, delay_before_next=0, read_only=True
        )

    @enable_ki_protection
    async def keep_set_up(self, processor: CommandProcessor) -> None:
        """Set the device up whenever that is due, even if no request is waiting.

        `on_connect` may be what switches the device's events on, so it cannot wait for a request. A
        command that waits for `READY` runs this too, since it holds the turn that set-up needs.
        """
        driver, supervision = self._driver, self._driver.supervision
        with suppress(trio.ClosedResourceError):
            while True:
                while not self._needs_setting_up:
                    await driver.state_changed.wait()
                if driver.ending.bars_on_connect() and not supervision.is_caller_urgent():
                    return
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
            self._driver.logbook.log(
                logging.WARNING, "set-up", "it is still not ready", error.__cause__
            )
            await trio.sleep(MAX_BACKOFF)

    async def _set_up_without_recovery(self) -> None:
        """In an urgent command that skipped recovery: probe or wait, but run no `on_connect`."""
        core = self._core
        if core.is_on_connect_due or (core.link.needs_on_connect and core.is_usable):
            raise RecoveryError(NO_RECOVERY)
        await self._work_on_trouble(None)

    @property
    def _needs_setting_up(self) -> bool:
        core = self._core
        if core.link.phase is not OPEN:
            return False
        if core.ledger.is_out_of_step and self._settings.policy.probe is None:
            return False
        is_awaited = core.ledger.is_out_of_step and bool(self._driver.state_watchers)
        return core.link.needs_on_connect or core.link.needs_probe or is_awaited


def is_unwinding(entry: Entry) -> bool:
    """True if the entry's caller has been cancelled or timed out, but has yet to abandon it."""
    has_left = entry.request.conversation is None and not entry.reply.waiter.is_awaited
    return bool(has_left or entry.reply.command.is_unwinding)


async def _nothing() -> None:
    pass
