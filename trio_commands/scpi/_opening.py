"""`open_instrument`, and what happens at each connection."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from inspect import signature
from typing import Any, Unpack, cast

from trio_commands import Command, RecoveryError
from trio_commands.devices import (
    Connect,
    Device,
    DeviceOptions,
    FrameTest,
    Marker,
    OutOfStep,
    open_device,
)
from trio_commands.scpi._instrument import ECHOES, Instrument
from trio_commands.scpi._interlock import Interlock
from trio_commands.scpi._messages import IDENTIFY, command_of, message_of
from trio_commands.scpi._probes import Probes, Verdict
from trio_commands.scpi._replies import Reply
from trio_commands.scpi._visa import Visa, refuse_string
from trio_commands.scpi._wire import Wire

Function = Callable[[Instrument], object]
Hook = Function | str
TEXT = str, bytes, bytearray
DEFAULTS = {name: each.default for name, each in signature(open_device).parameters.items()}
NO_IDENTITY = (
    "open_instrument needs the same answer to *IDN? twice. Check the terminator and the baud rate. "
    "An identity that has # and digits after a comma looks like a block, and needs open_device"
)
NO_REPEAT = (
    "open_instrument needs the same answer to *IDN? twice running, but the last lines were {}. "
    "Check the baud rate, and turn any prompt off. An instrument that adds a line to each reply, "
    "or whose identity changes, needs open_device"
)


def open_instrument(
    connect: Connect | Visa,
    *,
    watchdog: float = 2,
    terminator: str = "\n",
    block_terminator: bool = True,
    on_connect: Hook | Sequence[Hook] | None = None,
    on_close: Hook | Sequence[Hook] | None = None,
    **options: Unpack[DeviceOptions],
) -> AbstractAsyncContextManager[Instrument]:
    """Open an `Instrument` with `async with`. It needs to understand nothing but `*IDN?`.

    ::

        async with open_instrument(TCP("192.0.2.7", 5025), on_close="OUTP OFF") as smu:
            await smu.write("SOUR:VOLT 1;:OUTP ON")
            [amps] = await smu.query_values("MEAS:CURR?")

    An instrument that was switched off and on has lost its settings, and would go on to measure
    nonsense. So if the connection is lost after any command, and there is no `on_connect`, the
    instrument is halted until you call `device.processor.clear_halt()`. Only urgent calls pass that
    halt.

    Args:
        connect: `TCP` for a raw socket, usually port 5025; `Serial`; `Visa` for USB, GPIB, VXI-11
            and HiSLIP; or a function, as for `open_device`.
        watchdog: Seconds that a message may take, unless it says otherwise.
        terminator: What ends a message and a reply. CR, LF and NUL around a reply are dropped.
        block_terminator: False for an instrument that sends no terminator after a block. A `Visa`
            takes both kinds.
        on_connect: Restores every setting after each connection, also the point that a sweep has
            reached. It is a command to write, a function of the instrument, or a list of those,
            which stops at the first failure. Since it may switch an output on, during a halt it
            waits for `clear_halt`.
        on_close: Makes the instrument safe, as for `open_device`. It is a command to write, a
            function of the instrument, or a list of those.
        options: See `DeviceOptions`. An instrument that echoes each message needs `echo=True`.

    Raises:
        ValueError: `terminator` is not made of control characters, or `write` would refuse a
            command in `on_connect` or `on_close`.
        ImportError: `connect` is a `Visa`, and the `visa` extra is missing.
        OSError: It cannot connect, or a `Visa` has no backend.
        RecoveryError: The instrument did not tell its identity.
        Exception: As for `open_device`.
    """
    if not (isinstance(terminator, str) and terminator and max(terminator) < " "):
        raise ValueError(rf'terminator must be like "\n", "\r" or "\r\n", not {terminator!r}')
    refuse_string(connect)
    if isinstance(connect, Visa):
        wire = _visa_wire(connect, terminator, watchdog, options)
    else:
        wire = Wire(connect, terminator, block_terminator)
    session = _Session(wire, options)
    return open_device(
        wire.connect,
        wire.framing,
        driver=session.make_instrument,
        watchdog=watchdog,
        resync=Marker(session.probe),
        on_connect=session.around(_functions_in("on_connect", on_connect, terminator)),
        on_close=wire.around_on_close(_functions_in("on_close", on_close, terminator)),
        **options,
    )


def _visa_wire(visa: Visa, terminator: str, watchdog: float, options: DeviceOptions) -> Wire:
    if options.get("echo"):
        raise ValueError("echo=True is for sockets and serial ports: nothing echoes under VISA")
    try:
        from trio_commands.scpi._visa_wire import VisaWire
    except ImportError as why:
        raise ImportError("Visa needs PyVISA: install trio-commands with its `visa` extra") from why
    return VisaWire(
        visa, terminator, watchdog, options.get("close_within", DEFAULTS["close_within"])
    )


def _functions_in(role: str, hooks: Any, terminator: str) -> list[Function]:
    """A string becomes a function that writes it. `open_device` checks all else."""

    def writing(command: Any) -> Function:
        try:
            command_of(command, terminator)
        except (TypeError, ValueError) as error:
            raise type(error)(f"text in {role} is a command to write, but {error}") from None
        return lambda instrument: instrument.write(command)

    if not isinstance(hooks, Sequence) or isinstance(hooks, TEXT):
        hooks = [] if hooks is None else [hooks]
    return [writing(hook) if isinstance(hook, TEXT) else hook for hook in hooks]


class _Session:
    """The hooks that a device needs, for one instrument."""

    def __init__(self, wire: Wire, options: DeviceOptions) -> None:
        self._wire = wire
        self._probes = Probes(expects_echo=bool(options.get("echo")))
        self._probe_time = options.get(
            "recover_timeout", DEFAULTS["recover_timeout"]
        )  # Then it is repeated.

    def make_instrument(self, device: Device) -> Instrument:
        self._device, self._interlock = device, Interlock(device)
        self._stop_explaining = device.processor.add_listener(self._explain_missing_identity)
        return Instrument(device, self._wire, self._probes, self._interlock)

    def probe(self) -> tuple[bytes, FrameTest]:
        self._probes.note_probe()
        message = message_of(IDENTIFY, self._wire.terminator)
        payload, _ = self._wire.prepare(message, {"watchdog": self._probe_time}, is_query=True)
        return payload, partial(self._is_in_step, payload)

    def _is_in_step(self, probe: bytes, frame: bytes) -> bool:
        verdict = self._probes.judge(cast(Reply, frame))
        if verdict is Verdict.PROBE_AGAIN:
            self._device.require_resync()
        else:
            self._wire.note_reply(probe, is_answer=verdict is Verdict.IN_STEP)
        return verdict is Verdict.IN_STEP

    def around(self, theirs: list[Function]) -> list[Function]:
        """All that runs after each connection, given the user's own `on_connect`."""
        if theirs:
            return [
                lambda _: self._interlock.refuse_set_up_if_halted(),
                self._identify,
                *theirs,
                lambda _: self._interlock.note_settings_restored(),
            ]
        return [
            lambda _: self._interlock.halt_if_settings_may_be_lost(),
            self._identify,
            lambda _: self._interlock.note_set_up(),
        ]

    async def _identify(self, instrument: Instrument) -> None:
        """The query waits until the probes have learnt the identity."""
        self._probes.learn_identity()
        instrument.device.require_resync()
        await instrument.query(IDENTIFY)
        self._stop_explaining()

    def _explain_missing_identity(self, command: Command[Any]) -> None:
        """If a command fails for want of the first identity, have its error say what came."""
        error = getattr(command.outcome, "error", None)
        if not (isinstance(error, RecoveryError) and isinstance(error.__cause__, OutOfStep)):
            return
        if lines := ", ".join(map(repr, self._probes.surprises)):
            why = ECHOES if self._probes.has_heard_echo else NO_REPEAT.format(lines)
            error.args = (f"{self._device.processor.name}: {why}",)
        else:
            error.add_note(NO_IDENTITY)
