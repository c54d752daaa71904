"""Putting a device together, and taking it apart in the right order."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import TypedDict

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import RecoveryError
from trio_commands._common.blocks import protected_block
from trio_commands._common.callables import check_callable, check_plain
from trio_commands._common.calling import call_user
from trio_commands._common.errors import reraise
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.quantities import check_duration, check_flag
from trio_commands._processor.supervision import Gate, Plan, Supervision
from trio_commands.devices._device import Device
from trio_commands.devices._io.addresses import TCP, UDP
from trio_commands.devices._io.connecting import Connector
from trio_commands.devices._io.dialling import Dialler
from trio_commands.devices._io.driver import UNNAMED, Driver
from trio_commands.devices._io.readiness import Readiness
from trio_commands.devices._io.recorder import Recorder
from trio_commands.devices._io.serial import Serial
from trio_commands.devices._io.transports import Connect
from trio_commands.devices._protocol.entries import FrameTest
from trio_commands.devices._protocol.errors import OutOfStep
from trio_commands.devices._protocol.framing import Datagrams, Framing
from trio_commands.devices._protocol.link import LISTENING
from trio_commands.devices._protocol.resync import AwaitReply, Resync, Tagged, policy_of
from trio_commands.devices._protocol.vocabulary import Settings

Hook = Callable[[Device], object]
ON_CLOSE_TIME = 30.0
_DEFAULT_RESYNC = AwaitReply()


class DeviceOptions(TypedDict, total=False):
    """The keywords of `open_device` that a driver passes on unchanged.

    They describe the link and the program, and not the protocol::

        def open_bath(connect: Connect, **options: Unpack[DeviceOptions]):
            return open_device(connect, LINES, watchdog=1, on_close=heater_off, **options)
    """

    wait: bool
    gap: float
    echo: bool
    concurrency: float
    max_pending: float
    delay_before_next: float
    recover_timeout: float
    name: str | None
    record: str | os.PathLike[str] | None


def open_device(
    connect: Connect,
    framing: Framing,
    *,
    watchdog: float,
    resync: Resync = _DEFAULT_RESYNC,
    is_event: FrameTest | None = None,
    is_reset: FrameTest | None = None,
    on_connect: Hook | None = None,
    on_close: Hook | None = None,
    wait: bool = True,
    gap: float = 0.05,
    echo: bool = False,
    tag_of: Callable[[bytes], Hashable] | None = None,
    concurrency: float = 1,
    max_pending: float = 100_000,
    delay_before_next: float = 0,
    recover_timeout: float = 5,
    name: str | None = None,
    record: str | os.PathLike[str] | None = None,
) -> AbstractAsyncContextManager[Device, None]:
    r"""`async with` this for a `Device`, which stays connected until the block ends.

    ::

        async def heater_off(bath):
            await bath.send(b"OUT_MODE_05 0")

        port, lines = Serial("/dev/ttyUSB0", baudrate=9600), Delimited(b"\r\n", send=b"\r")
        resync = AwaitReply(lost_after=2)
        async with open_device(port, lines, watchdog=1, resync=resync, on_close=heater_off) as bath:
            print(await bath.request(b"IN_PV_00"))

    Args:
        connect: `TCP`, `UDP` or `Serial`; or an async function that returns a `trio.abc.Stream`,
            a `trio.abc.Channel` of bytes or an AnyIO byte stream. It is called for each connection.
        framing: `Delimited`, `Sized`, `Silence`, `Datagrams`, or a `Framing` of your own.
        watchdog: Seconds that a request may take, unless it says otherwise.
        resync: How to get back in step when a reply is owed that nobody waits for: `AwaitReply`,
            `Marker`, `Reconnect` or `Tagged`. The default waits for it, for ever if it was lost.
        is_event: True for a frame that the device sends unasked, which goes to `Device.events`.
        is_reset: True for a boot banner. That is an event too, fails the active request, lets
            what is owed be forgotten, and has `on_connect` run again.
        on_connect: Called with the device, plain or async, after each connection or reset, and
            before any other request but urgent ones.
        on_close: Called with the device, plain or async, however the block ends, if it ever
            connected. Its requests are urgent, nothing can cancel it, and it has 30 s.
        wait: If False, enter the block at once, and retry the first connection like any other.
        gap: The longest silence inside a frame in normal running. It is also how long the device
            listens after connecting, before it writes.
        echo: Whether all that we write comes back, as from an RS-485 adapter or a modem.
        tag_of: Gives the address or id that a request and its reply both carry. An owed reply
            then holds up only its own tag. It needs `AwaitReply`.
        concurrency: How many requests may be in flight. Above 1 needs `tag_of` or `Tagged()`.
        max_pending: How many requests may wait in the queue.
        delay_before_next: Seconds after each request's end in which no other starts.
        recover_timeout: Seconds that a request waits for the device to be ready.
        name: What logs and timelines call it. By default its address or path, or `"device"`.
        record: A file to append all that crosses the wire to, for `FakeDevice.replaying`.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: The arguments do not fit together, or another device is recording to that file.
        OSError: The file for `record` cannot be opened.
        TimeoutError: With `wait`, the first `connect` took longer than 60 s.
        Exception: With `wait`, whatever the first `connect` or `on_connect` raised; and at the
            end, whatever `on_close` raised, unless another error is on its way out.
    """
    settings = Settings(
        framing=framing,
        watchdog=watchdog,
        policy=policy_of(resync),
        is_event=is_event,
        is_reset=is_reset,
        tag_of=tag_of,
        gap=check_duration("gap", gap),
        echo=check_flag("echo", echo),
        recover_timeout=check_duration("recover_timeout", recover_timeout),
        has_on_connect=on_connect is not None,
        is_half_duplex=tag_of is not None and concurrency == 1,
    )
    address = str(connect) if isinstance(connect, (TCP, UDP, Serial)) else UNNAMED
    plan = Plan(watchdog, concurrency, max_pending, delay_before_next, name, address)
    _check_types(connect, settings, on_connect, on_close)
    _check_fit(connect, settings, resync, concurrency)
    if record is not None and not isinstance(record, (str, os.PathLike)):
        raise TypeError(f'record must be a path, such as "bath.jsonl", not {record!r}')
    assembly = _Assembly(connect, settings, plan, on_connect, on_close)
    return assembly.open(check_flag("wait", wait), record)


class _Assembly:
    """The connection is outermost, so that it outlasts the processor and `on_close`."""

    _device: Device

    def __init__(
        self,
        connect: Connect,
        settings: Settings,
        plan: Plan,
        on_connect: Hook | None,
        on_close: Hook | None,
    ) -> None:
        self._connect = connect
        self._settings = settings
        self._plan = plan
        self._on_connect = on_connect
        self._on_close = on_close

    @protected_block
    async def open(
        self, waits: bool, record: str | os.PathLike[str] | None
    ) -> AsyncIterator[Device]:
        plan, self._handled_outside = self._plan, sys.exception()
        name = plan.name or plan.default_name
        self._driver = driver = Driver(self._settings, name)
        dialler = Dialler(driver, self._connect)
        self._connector = connector = Connector(driver, dialler, joins_writes=plan.concurrency > 1)
        self._readiness = readiness = Readiness(driver, connector, self._call_on_connect)
        async with (
            Recorder(driver, record, plan.concurrency),
            BareNursery(patient=True) as services,
        ):
            try:
                async with plan.open(Gate(readiness.recover, inf), driver, self._last) as processor:
                    driver.supervise(Supervision(processor, driver.label))
                    self._device = Device(driver, connector, readiness, processor)
                    if waits:
                        await connector.connect()
                    connector.start(services)
                    if waits:
                        await self._wait_until_set_up()
                    async with BareNursery() as nursery:
                        nursery.start_soon(readiness.keep_set_up, processor, name="device set-up")
                        yield self._device
                        nursery.cancel_scope.cancel()
                    driver.supervision.begin_closing()
            finally:
                connector.close()

    def _call_on_connect(self) -> object:
        assert self._on_connect is not None
        return self._on_connect(self._device)

    async def _wait_until_set_up(self) -> None:
        core, driver = self._driver.core, self._driver
        while core.link.phase is LISTENING:
            await driver.changed.wait()
        try:
            self._readiness.is_opening = True
            if core.link.needs_on_connect or core.link.needs_probe:
                await self._readiness.set_up(self._device.processor)
        except RecoveryError as error:
            cause = error.__cause__
            if core.link.needs_on_connect:
                reraise(error if cause is None or isinstance(cause, OutOfStep) else cause)
            driver.logbook.log(logging.WARNING, "set-up", str(cause))
        finally:
            self._readiness.is_opening = False

    async def _last(self) -> None:
        """`on_close` gets a task of its own, since Ctrl-C goes to the main one when that waits."""
        if self._on_close is None or self._connector.connection is None:
            return
        in_flight, errors = sys.exception(), list[Exception]()
        if in_flight is self._handled_outside:  # The block is merely inside an `except`.
            in_flight = None
        try:
            async with BareNursery() as nursery:
                nursery.start_soon(self._run_on_close, self._on_close, errors, name="on_close")
        except BaseException as interruption:
            in_flight = interruption
            raise
        finally:
            if errors and in_flight is not None:
                self._driver.logbook.log(logging.ERROR, "on_close", "on_close failed", errors.pop())
        if errors:
            reraise(errors.pop())

    @enable_ki_protection
    async def _run_on_close(self, on_close: Hook, errors: list[Exception]) -> None:
        async def work() -> None:
            try:
                await call_user(on_close, self._device)
            except KeyboardInterrupt:  # It landed in the very code that must run.
                await call_user(on_close, self._device)
                raise

        supervision = self._driver.supervision
        patience = min(self._settings.watchdog, ON_CLOSE_TIME)
        with trio.CancelScope(shield=True):
            try:
                await supervision.run_last(
                    work, name="on_close", watchdog=ON_CLOSE_TIME, start_within=patience
                )
            except Exception as error:
                errors.append(error)


def _check_types(connect: object, settings: Settings, *hooks: object) -> None:
    check_callable("connect", connect)
    framing = settings.framing
    if isinstance(framing, type) or not isinstance(framing, Framing):
        raise TypeError(f'framing must be something like Delimited(b"\\n"), not {framing!r}')
    for role in ("is_event", "is_reset", "tag_of"):
        if getattr(settings, role) is not None:
            check_plain(role, getattr(settings, role))
    for role, hook in zip(("on_connect", "on_close"), hooks, strict=True):
        if hook is not None:
            check_callable(role, hook)


def _check_fit(connect: object, settings: Settings, resync: Resync, concurrency: float) -> None:
    if settings.gap == inf:
        raise ValueError("gap must be finite: the device listens for that long before it writes")
    if settings.tag_of is not None and not isinstance(resync, AwaitReply):
        raise ValueError("tag_of needs resync=AwaitReply(...), which knows what each tag owes")
    if concurrency > 1 and settings.tag_of is None and not isinstance(resync, Tagged):
        raise ValueError(
            "concurrency above 1 needs tag_of= or resync=Tagged(), to tell the replies apart"
        )
    if isinstance(settings.framing, Datagrams) and settings.echo:
        raise ValueError("echo=True is for byte streams: declare an echoed datagram with is_event")
    if isinstance(settings.framing, Datagrams) and isinstance(connect, (TCP, Serial)):
        raise ValueError(f"{connect!r} has no datagrams: use Delimited, Sized or Silence")
