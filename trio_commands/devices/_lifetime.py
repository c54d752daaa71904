"""Putting a device together, and taking it apart in the right order.

    recording   connection   processor   on_connect   the block   on_close   and back out

The connection is outside the processor, so that it outlasts the last command, which is `on_close`.
"""

from __future__ import annotations

import logging
import os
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
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.signals import Ward, guard
from trio_commands._common.workarounds.blocks import protected_block
from trio_commands._processor.supervision import Gate, ProcessorPlan, Supervision
from trio_commands.devices._device import Device
from trio_commands.devices._hooks import Hook, call_hook
from trio_commands.devices._io.bequests import inheriting
from trio_commands.devices._io.connecting import Connector
from trio_commands.devices._io.dialling import Dialler
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.readiness import ENDING, Readiness
from trio_commands.devices._io.recorder import Recorder
from trio_commands.devices._io.switching_off import SwitchOff
from trio_commands.devices._io.transports import Connect
from trio_commands.devices._protocol.errors import OutOfStep
from trio_commands.devices._protocol.link import LISTENING
from trio_commands.devices._protocol.vocabulary import Settings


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

    @protected_block
    async def open(self) -> AsyncIterator[Any]:
        await guard.stay_if_ending()
        self._assemble()
        try:
            with inheriting(self._driver.core, self.connect):
                async with (
                    Recorder(self._driver, self.record),
                    BareNursery(patient=True) as services,
                ):
                    with self._guarded(services):
                        async with self._open_processor() as processor, BareNursery() as nursery:
                            await self._start(processor, services, nursery)
                            try:
                                yield self._subject
                            finally:  # Another device's `on_close` may need this processor.
                                await guard.stay_if_ending()
                            self._driver.supervision.begin_closing()
                            nursery.cancel_scope.cancel()
        finally:
            await guard.stay_if_ending()

    # Opening

    def _assemble(self) -> None:
        self._handled_outside = sys.exception()
        self._driver = driver = Driver(self.settings, self.plan.name or self.plan.default_name)
        self._connector = connector = Connector(driver, Dialler(driver, self.connect))
        self._readiness = Readiness(driver, connector, partial(self._call, *self.on_connect))
        functions = [partial(self._call, hook) for hook in self.on_close]
        self._switch_off = SwitchOff(driver, connector, self._readiness, functions)
        if (names := opened_devices.get()) is not None:
            names.add(driver.name)

    async def _call(self, *hooks: Hook) -> None:
        for hook in hooks:
            await call_hook(hook, self._subject)

    def _open_processor(self) -> AbstractAsyncContextManager[CommandProcessor]:
        return self.plan.open(Gate(self._readiness.recover, inf), self._driver, self._last)

    async def _start(
        self, processor: CommandProcessor, services: trio.Nursery, nursery: trio.Nursery
    ) -> None:
        driver, connector = self._driver, self._connector
        driver.supervise(Supervision(processor, driver.label))
        self._device = Device(driver, connector, self._readiness, processor)
        self._subject = self.wrap(self._device)
        if self.waits:
            await connector.connect()
        connector.start(services)
        if self.waits:
            await self._wait_until_set_up(processor)
        nursery.start_soon(self._readiness.keep_set_up, processor, name="device set-up")
        await guard.stay_if_ending()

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
            if in_flight is not None or guard.signal is not None:
                self._switch_off.log_failure()
            await guard.stay_if_ending()
        self._switch_off.raise_failure()

    # A signal

    @contextmanager
    def _guarded(self, services: trio.Nursery) -> Iterator[None]:
        def make_safe() -> None:
            if not self._connector.is_closing:
                services.start_soon(self._make_safe, ward, name="signal")

        ward = Ward(make_safe, has_on_close=bool(self.on_close))
        try:
            guard.add(ward)
            yield
        finally:
            self._connector.close()
            guard.remove(ward)

    @enable_ki_protection
    async def _make_safe(self, ward: Ward) -> None:
        """Whatever goes wrong here, the process must still end."""
        self._driver.core.begin_closing()
        self._connector.wait_for_no_owed_reply()
        with trio.CancelScope(shield=True), suppress(BaseException):
            try:
                self._device.processor.halt(ENDING)
                await self._switch_off.run()
            finally:
                self._switch_off.log_failure()
                ward.is_safe = True
                await guard.wait_until_all_are_safe()
                await self._connector.confirm_last_write()
        guard.remove(ward)
