"""`open_instrument`, and what happens at each connection."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Unpack, cast

import trio

from trio_commands import Halted, RecoveryError
from trio_commands.devices import (
    Connect,
    Device,
    DeviceOptions,
    FrameTest,
    Marker,
    OutOfStep,
    open_device,
)
from trio_commands.scpi._instrument import SET_UP_AGAIN, Instrument
from trio_commands.scpi._messages import IDENTIFY
from trio_commands.scpi._probes import Probes, Verdict
from trio_commands.scpi._replies import Replies, Reply

Hook = Callable[[Instrument], object]
NO_IDENTITY = (
    "open_instrument needs the same answer to *IDN? twice. Check the terminator and the baud rate. "
    "An identity that has # and digits after a comma looks like a block, and needs open_device"
)


def open_instrument(
    connect: Connect,
    *,
    watchdog: float = 2,
    terminator: str = "\n",
    block_terminator: bool = True,
    on_connect: Hook | None = None,
    on_close: Hook | Sequence[Hook] | None = None,
    **options: Unpack[DeviceOptions],
) -> AbstractAsyncContextManager[Instrument]:
    """Open an `Instrument` with `async with`. It needs to understand nothing but `*IDN?`.

    ::

        async with open_instrument(TCP("192.0.2.7", 5025)) as meter:
            [volts] = await meter.query_values("MEAS:VOLT?")

    An instrument that was switched off and on has lost its settings, and would go on to measure
    nonsense. So if the connection is lost after any command, and there is no `on_connect`, the
    instrument is halted until you call `device.processor.clear_halt()`.

    Args:
        connect: As for `open_device`: a raw socket, usually port 5025, or a serial port.
        watchdog: Seconds that a message may take, unless it says otherwise.
        terminator: What ends a message and a reply. CR, LF and NUL around a reply are dropped.
        block_terminator: False for an instrument that sends no terminator after a block.
        on_connect: Called with the instrument after each connection, and must restore every
            setting, such as the point that a sweep has reached. Since that may switch an output
            on, during a halt it waits for `clear_halt`.
        on_close: As for `open_device`, but it is given the instrument.
        options: See `DeviceOptions`.

    Raises:
        ValueError: `terminator` is not made of control characters.
        RecoveryError: The instrument did not tell its identity.
        Exception: As for `open_device`.
    """
    if not (isinstance(terminator, str) and terminator and max(terminator) < " "):
        raise ValueError(rf'terminator must be like "\n", "\r" or "\r\n", not {terminator!r}')
    if not (on_connect is None or callable(on_connect)):
        raise TypeError(f"on_connect must be a function, not {on_connect!r}")
    session = _Session(terminator, block_terminator, on_connect)
    return session.open(
        open_device(
            connect,
            session.replies,
            watchdog=watchdog,
            resync=Marker(session.probe),
            on_connect=session.set_up,
            on_close=session.given_instrument(on_close),
            **options,
        )
    )


class _Session:
    """The hooks that a device needs, for one instrument."""

    def __init__(self, terminator: str, block_terminator: bool, on_connect: Hook | None) -> None:
        self.replies = Replies(terminator.encode(), block_terminator=block_terminator)
        self._terminator = terminator
        self._on_connect = on_connect
        self._probes = Probes()
        self._instrument: Instrument | None = None
        self._was_set_up = False  # If so, `set_up` is called again only for a new connection.

    @asynccontextmanager
    async def open(self, opening: AbstractAsyncContextManager[Device]) -> AsyncIterator[Instrument]:
        try:
            async with opening as device:
                yield self._instrument_of(device)
        except RecoveryError as error:
            if self._probes.identity is None and isinstance(error.__cause__, OutOfStep):
                error.add_note(NO_IDENTITY)
            raise

    def given_instrument(self, hook: Any) -> Any:
        if isinstance(hook, (list, tuple)):
            return list(map(self.given_instrument, hook))
        return (lambda device: hook(self._instrument_of(device))) if callable(hook) else hook

    def _instrument_of(self, device: Device) -> Instrument:
        if self._instrument is None:
            self._instrument = Instrument(device, self.replies, self._probes, self._terminator)
        return self._instrument

    def probe(self) -> tuple[bytes, FrameTest]:
        self._probes.note_probe()
        return IDENTIFY.encode(), self._is_in_step

    def _is_in_step(self, frame: bytes) -> bool:
        verdict = self._probes.judge(cast(Reply, frame))
        if verdict is Verdict.PROBE_AGAIN and self._instrument is not None:
            self._instrument.device.require_resync()
        return verdict is Verdict.IN_STEP

    async def set_up(self, device: Device) -> None:
        instrument = self._instrument_of(device)
        if self._on_connect is not None:
            await self._unless_halted(instrument, self._on_connect)
            if self._was_set_up:
                instrument._warn(SET_UP_AGAIN)
        else:
            if self._was_set_up:
                instrument._halt_if_settings_may_be_lost()
            self._was_set_up = False
            await self._identify(instrument)
        self._was_set_up = True

    async def _identify(self, instrument: Instrument) -> None:
        """The query waits until the probes have learnt the identity."""
        self._probes.learn_identity()
        instrument.device.require_resync()
        await instrument.query(IDENTIFY)

    async def _unless_halted(self, instrument: Instrument, on_connect: Hook) -> None:
        """A device lets `on_connect` through a halt, and tries it again if it fails."""

        def stop_if_halted(_: object = None) -> None:
            if processor.statistics().halted:
                scope.cancel()

        processor, scope = instrument.device.processor, trio.CancelScope()
        stop_watching = processor.add_observer(stop_if_halted)
        try:
            with scope:
                stop_if_halted()
                await trio.lowlevel.checkpoint()
                await self._identify(instrument)
                if inspect.isawaitable(work := on_connect(instrument)):
                    await work
        finally:
            stop_watching()
        if scope.cancelled_caught:
            raise Halted("on_connect may switch an output on, so it waits for clear_halt()")
