"""Running `on_close`: soon, again if it fails, and whatever else happens.

wait for a turn   run each function   wait, and run those that failed   end the connection
|-- up to 2 s --|                     twice more at most                a reset repeats a send
                |------------------------------ close_within -----------------------------|
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import CommandError, CommandTimeoutError, RecoveryError
from trio_commands._common.errors import add_note, leaves, reraise
from trio_commands._common.last_rites import silence_dead_outputs
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.workarounds.interruptions import interruptions_in
from trio_commands.devices._io.connecting import UNREAD, Connector
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.ending import SLACK, inside_on_close
from trio_commands.devices._io.readiness import Readiness

WARN_AFTER = 2.0
MOST_RUNS = 3
MOST_CTRL_CS = 100  # Only a function that raises KeyboardInterrupt itself gets this far.
UNSAFE = "on_close failed, so the device may not be safe"
JOINED = "on_close may have been joined to a write that was cut, so the device may not be safe"


@dataclass
class _Function:
    """One function of `on_close`, and what became of its last run."""

    call: Callable[[], Awaitable[None]]
    has_run: bool = False
    follows_a_cut: bool = False
    error: Exception | None = None
    owing_tags: list[Hashable] = field(default_factory=list)
    resets_before: int | None = None  # The count of TCP resets, if its writes are unconfirmed.

    @property
    def is_worth_retrying(self) -> bool:
        """A `RecoveryError` has waited for the device already, and any other error is a bug."""
        errors = [] if self.error is None else list(leaves(self.error))
        return any(isinstance(e, CommandError) and not isinstance(e, RecoveryError) for e in errors)


class SwitchOff:
    """The end of the block and a signal both ask for `on_close`, and it runs once."""

    def __init__(
        self,
        driver: Driver,
        connector: Connector,
        readiness: Readiness,
        functions: Sequence[Callable[[], Awaitable[None]]],
        on_begin: Callable[[], None],
    ) -> None:
        self._ending = driver.ending
        self._on_begin = on_begin
        self._driver = driver
        self._core = driver.core
        self._log = driver.logbook.log
        self._connector = connector
        self._readiness = readiness
        self._functions = [_Function(function) for function in functions]
        self._has_ended: trio.Event | None = None
        self._interruption: BaseException | None = None
        self._failure: Exception | None = None

    @enable_ki_protection
    async def run(self) -> None:
        """Nothing can cancel this. Only Ctrl-C and the like come out, after the work is done."""
        with trio.CancelScope(shield=True):
            if self._has_ended is not None:
                return await self._has_ended.wait()
            self._has_ended = trio.Event()
            try:
                if self._functions and self._connector.connection is not None:
                    await self._run_as_last_command()
            finally:
                self._has_ended.set()
        if self._interruption is not None:
            reraise(self._interruption)

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            add_note(failure, f"{self._driver.name}: {UNSAFE}")
            reraise(failure)

    def log_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            self._log(logging.ERROR, "on_close", UNSAFE, failure)

    # Getting a turn

    async def _run_as_last_command(self) -> None:
        ending, errors = self._ending, list[Exception]()
        self._connector.make_way_for_on_close()
        async with BareNursery() as nursery:
            nursery.start_soon(self._stop_waiting, name="on_close patience")
            try:
                await self._driver.supervision.run_last(
                    self._switch_off,
                    name="on_close",
                    watchdog=ending.longest_run + SLACK,  # Each function is cut off before this.
                    start_within=ending.least_first_run,
                    nested_start_within=ending.wait_to_start,
                )
            except Exception as error:
                errors.append(error)
            nursery.cancel_scope.cancel()
        errors += [function.error for function in self._functions if function.error is not None]
        if errors:
            self._failure = errors[0] if len(errors) == 1 else ExceptionGroup(UNSAFE, errors)

    @enable_ki_protection
    async def _stop_waiting(self) -> None:
        """A login may be what lets `on_close` be obeyed, so a login keeps its whole watchdog."""
        await trio.sleep(self._ending.wait_to_start)
        if not self._readiness.is_in_on_connect:
            self._driver.supervision.start_last_now()

    # The runs

    async def _switch_off(self) -> None:
        self._on_begin()
        inside_on_close.set(self._ending)
        async with BareNursery() as nursery:
            nursery.start_soon(self._warn_if_slow, name="on_close warning")
            await self._run_with_retries(self._functions)
            if lost := await self._find_lost_sends():
                await self._run_with_retries(lost)
                if await self._find_lost_sends():
                    text = "on_close drew a TCP reset twice, and so may not have arrived"
                    self._log(logging.WARNING, "reset", text)
            if any(function.follows_a_cut and not function.error for function in self._functions):
                self._log(logging.WARNING, "cut", JOINED)
            nursery.cancel_scope.cancel()

    @enable_ki_protection
    async def _warn_if_slow(self) -> None:
        await trio.sleep(WARN_AFTER)
        seconds = self._ending.longest_run
        limit = "with no time limit" if seconds == inf else f"for at most {seconds:g} s"
        text = f"still switching off, {limit}. Ctrl-C cannot stop on_close"
        self._log(logging.WARNING, "slow", text)

    async def _run_with_retries(self, functions: list[_Function]) -> None:
        ending = self._ending
        for _ in range(MOST_RUNS):
            for place, function in enumerate(functions):
                time_left = max(0, ending.began_at + ending.close_within - trio.current_time())
                least = 0 if function.has_run else ending.least_first_run
                if time_left or function.error is None:  # Or it would pass for a success.
                    await self._run_within(
                        max(least, time_left / (len(functions) - place)), function
                    )
            functions = [function for function in functions if function.is_worth_retrying]
            self._driver.supervision.skip_recovery_in_last()  # From now on, we do the waiting.

    async def _run_within(self, seconds: float, function: _Function) -> None:
        connector, ledger = self._connector, self._core.ledger
        with trio.move_on_after(seconds) as scope:
            connector.make_way_for_on_close()
            if function.error is not None:
                with connector.closing_wait():
                    await self._readiness.wait_until(partial(self._is_ready_for, function))
            began_at, resets = trio.current_time(), connector.resets
            function.has_run, function.follows_a_cut = True, self._core.link.may_hold_half
            try:
                function.error = await self._call(function)
            finally:
                owed = (entry for entry in ledger.entries() if entry.made_at >= began_at)
                function.owing_tags = [entry.request.tag for entry in owed]
            is_sure = self._core.outbox.is_confirmed and resets == connector.resets
            function.resets_before = None if is_sure or function.error else resets
        if scope.cancelled_caught:
            label = self._driver.label
            function.error = CommandTimeoutError(f"{label}on_close used up its {seconds:.3g} s")

    def _is_ready_for(self, function: _Function) -> bool:
        """A write that XOFF holds up would make each new run time out behind it."""
        core = self._core
        is_free = core.is_usable and not core.outbox.writing
        return is_free and core.ledger.lanes.keys().isdisjoint(function.owing_tags)

    async def _call(self, function: _Function) -> Exception | None:
        """Start it again at once after what is no fault of the device, and count no run for that.

        Ctrl-C is kept out of the function, but can still land in a command that it runs. And a
        `print` can meet a terminal that has closed, before any signal has said so.
        """
        for _ in range(MOST_CTRL_CS):
            try:
                await function.call()
                return None
            except BaseException as error:
                if interruptions := interruptions_in(error):
                    self._interruption = self._interruption or interruptions[0]
                    if isinstance(interruptions[0], SystemExit):
                        break
                elif not isinstance(error, Exception):
                    raise
                elif not _may_be_from_dead_output(error):
                    return error
        return None

    async def _find_lost_sends(self) -> list[_Function]:
        """After a gateway has restarted, a write seems to succeed, and then draws a TCP reset."""
        if unconfirmed := [f for f in self._functions if f.resets_before is not None]:
            with trio.move_on_at(self._ending.deadline) as scope:
                await self._connector.confirm_last_write()
            if scope.cancelled_caught:
                self._log(logging.WARNING, "unread", UNREAD)
        return [f for f in unconfirmed if f.resets_before != self._connector.resets]


def _may_be_from_dead_output(error: Exception) -> bool:
    return any(isinstance(leaf, OSError) for leaf in leaves(error)) and silence_dead_outputs()
