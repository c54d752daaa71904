"""Asking one question over a device: on TCP, or on a serial line that many units share."""

from __future__ import annotations

from typing import Any

from trio_commands import CommandTimeoutError
from trio_commands.devices import Device, FramingError, Serial
from trio_commands.modbus._envelopes import SerialEnvelope, Tcp
from trio_commands.modbus._functions import LONGEST_MESSAGE, Question, read_registers

BROADCAST = 0
AFTER_BROADCAST = 0.1  # Seconds in which the units carry it out.
ECHO_TEST = read_registers("read", 3, 0, 1)
ECHOES = (
    "the adapter seems to send back what we write, so a dead unit would seem to obey: "
    "give open_modbus echo=True, or echo=False if you know that it does not"
)


def follow_up(options: dict[str, Any]) -> dict[str, Any]:
    """A call's second request must cancel nothing, such as a newer call with the same key."""
    return {**options, "key": None, "preempt": False}


class TcpLine:
    """The id tells whose reply a frame is, so a reply that does not fit is an error."""

    def __init__(self, envelope: Tcp) -> None:
        self._envelope = envelope

    async def ask(
        self, device: Device, unit: int, question: Question, options: dict[str, Any]
    ) -> bytes:
        request = self._envelope.wrap(unit, question.message)
        id = request[:2]
        frame = await device.request(request, accept=lambda frame: frame[:2] == id, **options)
        is_from_unit = frame[6] == unit or unit in (0, 255)  # Those mean the server itself.
        if not (is_from_unit and question.fits(reply := frame[7:])):
            raise FramingError(
                f"{device.processor.name}: {question.name} for unit {unit} got a reply that does "
                f"not fit it: unit {frame[6]} sent {frame[7:47].hex(' ')}"
            )
        return reply


class SerialLine:
    """A frame that does not fit may be another master's, so it is skipped like noise.

    The reply to some writes repeats the request, and so does an adapter that hears itself:

        us        01 06 00 07 00 2A ...       01 03 00 00 00 01 ...       read register 0
        adapter   01 06 00 07 00 2A ...       01 03 00 00 00 01 ...       an echo, beyond doubt

    So such a reply is believed only once a read has drawn no echo. The echo of a read may be cut
    in any way, so any *oddity* counts against that read: a frame that does not fit, or garbage.
    """

    def __init__(
        self,
        envelope: SerialEnvelope,
        port: Serial | None,
        watchdog: float,
        pause: float,
        *,
        may_echo: bool,
    ) -> None:
        self._envelope = envelope
        self._port = port
        self._watchdog = watchdog
        self._pause = pause
        self._looks_for_echo = self._may_echo = may_echo
        self._misfits = self._echoes_seen = 0

    async def ask(
        self, device: Device, unit: int, question: Question, options: dict[str, Any]
    ) -> bytes:
        request = self._envelope.wrap(unit, question.message)
        if unit == BROADCAST:
            return await self._broadcast(device, request, question, options)
        oddities = self._oddities()
        frame = await self._request(device, request, question, options)
        if self._may_echo:
            # A CRC often stays right if a zero is added to its frame, or taken off.
            if frame.startswith(request) or request.startswith(frame) or self._echoes_seen:
                await self._rule_out_echo(device, unit, options)
            elif question.is_read and oddities == self._oddities():
                self._may_echo = False
        return self._envelope.unwrap(frame)[1:]

    def _oddities(self) -> int:
        return self._misfits + self._envelope.false_starts

    async def _request(
        self, device: Device, request: bytes, question: Question, options: dict[str, Any]
    ) -> bytes:
        def accept(frame: bytes) -> bool:
            if not (fits := question.fits(message := self._envelope.unwrap(frame)[1:])):
                self._misfits += 1
                self._echoes_seen += message == ECHO_TEST.message
                self._may_echo |= self._looks_for_echo and frame == request  # It may come late.
            return fits

        size = len(request) + self._envelope.size_on_wire(question.reply_size or LONGEST_MESSAGE)
        return await device.request(request, accept=accept, **self._timed(size, options))

    async def _broadcast(
        self, device: Device, request: bytes, question: Question, options: dict[str, Any]
    ) -> bytes:
        if question.is_read or question.message[0] == 23:
            raise ValueError(
                f"unit 0 is a broadcast, which no unit answers: {question.name} needs a unit"
            )
        timed = self._timed(len(request), options)
        timed["delay_before_next"] = max(timed["delay_before_next"], AFTER_BROADCAST)
        await device.send(request, **timed)
        return question.reply_start

    async def _rule_out_echo(self, device: Device, unit: int, options: dict[str, Any]) -> None:
        """A refusal will do, and so will silence. But garbage may be a damaged echo."""
        echoes, oddities = self._echoes_seen, self._oddities()
        request = self._envelope.wrap(unit, ECHO_TEST.message)
        options = follow_up(options) | {"read_only": True}
        try:
            await self._request(device, request, ECHO_TEST, options)
            seems_to_echo = self._echoes_seen > echoes
        except CommandTimeoutError as error:
            if not error.command.started:
                raise
            seems_to_echo = self._oddities() > oddities
        if seems_to_echo:
            raise FramingError(f"{device.processor.name}: {ECHOES}")
        self._may_echo &= self._oddities() > oddities

    def _timed(self, size: int, options: dict[str, Any]) -> dict[str, Any]:
        on_wire = 0 if self._port is None else size * self._port.seconds_per_byte
        timed = {
            **options,
            "watchdog": options.get("watchdog", self._watchdog) + on_wire,
            "delay_before_next": max(options.get("delay_before_next", 0), self._pause),
        }
        if options.get("urgent"):  # A stop that collides with a reply stops nothing.
            timed.setdefault("start_within", self._watchdog)
        return timed


Line = TcpLine | SerialLine
