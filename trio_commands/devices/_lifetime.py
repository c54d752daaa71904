"""Putting a device together, and taking it apart in the right order.

    recording   connection   processor   on_connect   the block   on_close   and back out

The connection is outside the processor, so that it outlasts the last command, which is `on_close`.
A signal runs `on_close` from a task of its own, while the block is still open, and cancels the
block afterwards. Either way, this is the only code that advances the device's `Ending`.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import CommandProcessor, RecoveryError
from trio_commands._common.errors import reraise
from trio_commands._common.events import opened_devices
from trio_commands._common.last_rites import is_expected_at_the_end
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.signals import Ward, guard
from trio_commands._common.workarounds.blocks import protected_block
from trio_commands._processor.supervision import Gate, ProcessorPlan, Supervision
from trio_commands.devices._device import Device
from trio_commands.devices._hooks import Hook, await_all
from trio_commands.devices._io.bequests import inheriting
from trio_commands.devices._io.connecting import Connector
from trio_commands.devices._io.dialling import Dialler
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.ending import (
    BY_SIGNAL,
    CLOSED,
    DRAINING,
    FLUSHING,
    SWITCHING_OFF,
    Ending,
)
from trio_commands.devices._io.readiness import Readiness
from trio_commands.devices._io.recorder import Recorder
from trio_commands.devices._io.switching_off import SwitchOff
from trio_commands.devices._io.transports import Connect
from trio_commands.devices._protocol.errors import OutOfStep
from trio_commands.devices._protocol.link import LISTENING
from trio_commands.devices._protocol.vocabulary import Settings

UNGUARDED = (
    "on_close will not run after SIGTERM, since only the main thread can take signals. "
    "Open the device there, or on a ProcessorThread that was made there"
)


def is_address(connect: object) -> bool:
    """Whether `connect` names a real device, as `TCP` does. Any other may be a fake."""
    return getattr(connect, "is_address", None) is True


@dataclass
class Lifetime:
    """The checked arguments of `open_device`, and the block that they make."""

    connect: Connect
    settings: Settings
    plan: ProcessorPlan
    wrap: Callable[[Device], object]
    on_connect: Sequence[Hook]
    on_close: Sequence[Hook]
    waits: bool
    record: str | os.PathLike[str] | None
    close_within: float

    @protected_block
    async def open(self) -> AsyncIterator[Any]:
        self._assemble()
        with self._guarded(), inheriting(self._driver.core, self.connect):
            async with Recorder(self._driver, self.record), BareNursery(patient=True) as services:
                self._services = services
                try:
                    with self._block:
                        async with self._open_processor() as processor, BareNursery() as nursery:
                            try:
                                yield await self._start(processor, nursery)
                            finally:  # Another device's `on_close` may need this processor.
                                if self.ending.signal is not None:
                                    await guard.wait_until_all_are_safe()
                            self._driver.supervision.begin_closing()
                            nursery.cancel_scope.cancel()
                finally:
                    self._flush()

    # Opening

    def _assemble(self) -> None:
        name = self.plan.name or self.plan.default_name
        self.ending = ending = Ending(self.close_within, self.plan.watchdog, len(self.on_close))
        self._handled_outside = sys.exception()
        self._block = trio.CancelScope()
        self._ward = Ward(self._note_signal, ending.has_on_close, ending.seconds_in_all)
        self._driver = driver = Driver(self.settings, name, ending)
        self._connector = connector = Connector(driver, Dialler(driver, self.connect))
        self._readiness = Readiness(driver, connector, partial(self._call, *self.on_connect))
        functions = [partial(self._call, hook) for hook in self.on_close]
        begin = partial(ending.advance, SWITCHING_OFF)
        self._switch_off = SwitchOff(driver, connector, self._readiness, functions, begin)
        # A `ProcessorThread` holds this block for another thread, which a signal unwinds instead.
        self._is_hosted = (names := opened_devices.get()) is not None
        if names is not None:
            names.add(name)

    async def _call(self, *hooks: Hook) -> None:
        for hook in hooks:
            await await_all(hook(self._subject))

    def _open_processor(self) -> AbstractAsyncContextManager[CommandProcessor]:
        return self.plan.open(Gate(self._readiness.recover, inf), self._driver, self._last)

    async def _start(self, processor: CommandProcessor, nursery: trio.Nursery) -> object:
        driver, connector = self._driver, self._connector
        driver.supervise(Supervision(processor, driver.label))
        self._subject = self.wrap(Device(driver, connector, self._readiness, processor))
        if self.waits:
            await connector.connect()
        connector.start(self._services, on_closed=partial(guard.remove, self._ward))
        if self.waits:
            await self._wait_until_set_up(processor)
        nursery.start_soon(self._readiness.keep_set_up, processor, name="device set-up")
        return self._subject

    async def _wait_until_set_up(self, processor: CommandProcessor) -> None:
        driver, link = self._driver, self._driver.core.link
        while link.phase is LISTENING:
            await driver.changed.wait()
        try:
            if link.needs_on_connect or link.needs_probe:
                await self._readiness.set_up_first(processor)
        except RecoveryError as error:
            cause = error.__cause__
            if link.needs_on_connect:
                reraise(error if cause is None or isinstance(cause, OutOfStep) else cause)
            driver.logbook.log(logging.WARNING, "set-up", str(cause))

    # The end of the block

    async def _last(self) -> None:
        """`on_close` gets a task of its own, since Ctrl-C goes to the main task when that waits."""
        self.ending.advance(DRAINING)
        if not self.on_close:
            return
        in_flight = None if sys.exception() is self._handled_outside else sys.exception()
        if not isinstance(in_flight, Exception | None):
            self._connector.wait_for_no_owed_reply()
        try:
            async with BareNursery() as nursery:
                nursery.start_soon(self._switch_off.run, name="on_close")
        except BaseException as interruption:
            in_flight = interruption
            raise
        finally:
            if in_flight is not None or self.ending.signal is not None:
                self._switch_off.log_failure()
        self._switch_off.raise_failure()

    def _flush(self) -> None:
        self.ending.advance(FLUSHING)
        self._ward.is_safe = True
        self._connector.close()

    # A signal

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """After a signal, no block begins, and each that is open ends with a `SystemExit`."""
        has_begun = False
        try:
            guard.add(self._ward)  # Before the check, so that no signal falls between the two.
            if (refusal := self.ending.refusal(self._driver.label)) is not None:
                raise refusal
            has_begun = True
            self._warn_if_unguarded()
            yield
        except BaseException as error:
            if not (has_begun and self._must_exit and is_expected_at_the_end(error)):
                raise
        finally:
            self.ending.advance(CLOSED)
            guard.remove(self._ward)
        if self._must_exit:
            raise SystemExit(128 + (self.ending.signal or 0))

    @property
    def _must_exit(self) -> bool:
        return self.ending.signal is not None and not self._is_hosted

    def _warn_if_unguarded(self) -> None:
        is_real = self.on_close and is_address(self.connect)
        if is_real and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._driver.logbook.log(logging.WARNING, "signals", UNGUARDED)

    def _note_signal(self) -> None:
        self._connector.wait_for_no_owed_reply()
        if self.ending.signal is not None and self.ending.stage < FLUSHING:
            self._services.start_soon(self._end_by_signal, name="signal")

    @enable_ki_protection
    async def _end_by_signal(self) -> None:
        """Whatever goes wrong here, the other devices must not wait for this one."""
        self.ending.advance(DRAINING)
        with suppress(BaseException):
            self._driver.supervision.halt(BY_SIGNAL)
            await self._switch_off.run()
        self._switch_off.log_failure()
        self._ward.is_safe = True
        await guard.wait_until_all_are_safe()
        self._flush()  # Now, since the block may never end.
        if self._must_exit:
            self._block.cancel()
