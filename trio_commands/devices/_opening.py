"""Putting a device together, and taking it apart in the right order."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from math import inf

import trio

from trio_commands import RecoveryError, open_processor
from trio_commands._common.blocks import protected_block
from trio_commands._common.callables import check_callable, check_plain
from trio_commands._common.errors import reraise
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.quantities import check_duration
from trio_commands.devices._device import Device
from trio_commands.devices._framing import Framing
from trio_commands.devices._ledger import FrameTest
from trio_commands.devices._link import Connect, Link
from trio_commands.devices._recovery import Recovery
from trio_commands.devices._resync import AwaitReply, OutOfStep, Resync

_DEFAULT_RESYNC = AwaitReply()


def open_device(
    connect: Connect,
    framing: Framing,
    *,
    watchdog: float,
    resync: Resync = _DEFAULT_RESYNC,
    is_event: FrameTest | None = None,
    on_connect: Callable[[Device], object] | None = None,
    max_pending: int = 100_000,
    delay_before_next: float = 0,
    recover_timeout: float = 5,
    name: str | None = None,
) -> AbstractAsyncContextManager[Device, None]:
    """`async with` this for a `Device` on the stream that `await connect()` returns.

    If the first connection fails, its own error is raised. Later ones are retried with backoff.
    """
    _check(connect, framing, resync, is_event, on_connect)
    link = Link(connect, framing, is_event, watchdog)
    greeting = None if on_connect is None else lambda: on_connect(device)
    recovery = Recovery(link, resync, greeting, check_duration("recover_timeout", recover_timeout))
    processing = open_processor(
        watchdog=watchdog,
        max_pending=max_pending,
        delay_before_next=delay_before_next,
        recover=recovery.recover,
        recover_timeout=inf,
        name=name or "device",
    )
    device: Device

    @protected_block
    async def opened() -> AsyncIterator[Device]:
        nonlocal device
        async with _connected(link), processing as processor:
            device = Device(link, recovery, processor)
            async with _kept_ready(device):
                yield device

    return opened()


@protected_block
async def _connected(link: Link) -> AsyncIterator[None]:
    await trio.lowlevel.checkpoint()
    async with BareNursery() as nursery:
        await link.open()
        nursery.start_soon(link.run, name="device link")
        try:
            yield
        finally:
            await link.close()


@protected_block
async def _kept_ready(device: Device) -> AsyncIterator[None]:
    link, recovery, processor = device._link, device._recovery, device.processor

    def on_trouble() -> None:
        recovery.resync._on_trouble(link)
        processor.require_recovery()

    link.on_trouble = on_trouble
    if link.connection.trouble is not None:
        on_trouble()
    try:
        await recovery.greet(processor)
    except RecoveryError as error:
        cause = error.__cause__
        reraise(error if cause is None or isinstance(cause, OutOfStep) else cause)
    async with BareNursery() as nursery:
        nursery.start_soon(recovery.greet_when_idle, processor, name="device greeter")
        yield
        nursery.cancel_scope.cancel()
    statistics = processor.statistics()
    if not statistics.pending and not statistics.running:
        recovery.abandon()


def _check(
    connect: object, framing: object, resync: object, is_event: object, on_connect: object
) -> None:
    check_callable("connect", connect)
    if isinstance(framing, type) or not isinstance(framing, Framing):
        raise TypeError(f'framing must be something like Delimited(b"\\n"), not {framing!r}')
    if not isinstance(resync, Resync):
        raise TypeError(
            f"resync must be AwaitReply(), Marker(probe), Reconnect() or Tagged(), not {resync!r}"
        )
    if is_event is not None:
        check_plain("is_event", is_event)
    if on_connect is not None:
        check_callable("on_connect", on_connect)
