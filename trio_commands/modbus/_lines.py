"""Asking one question over a device: on TCP, or on a serial line that many units share."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from math import inf
from typing import Any, Protocol

from trio_commands import Command, CommandTimeoutError, current_command
from trio_commands.devices import Device, FramingError
from trio_commands.modbus._envelopes import Rtu, SerialEnvelope, Tcp
from trio_commands.modbus._functions import BROADCAST, LONGEST_MESSAGE, Question

AFTER_BROADCAST = 0.1  # Seconds in which the units carry it out.
Options = dict[str, Any]  # `CommandOptions`, and `before_write`.
NO_ID = (
    "the server does not return our transaction id: it answered with id 0. Such a reply cannot be "
    "told from a late reply to an earlier request, so it is not believed. Look for a setting of "
    'the server that returns the id, or have it speak RTU and give mode="rtu"'
)
NO_COUNT = "If the reply to this function does not begin with a count of bytes, give reply_size="


class Line(Protocol):
    async def ask(self, unit: int, question: Question, options: Options) -> bytes:
        """The message that answers the question, which may be a refusal."""


def is_urgent(options: Options) -> bool:
    command = current_command()
    return bool(options.get("urgent")) or (command is not None and command.is_urgent)


def follow_up(options: Options) -> Options:
    """A call's second request must cancel nothing, such as a newer call with the same key."""
    return {**options, "key": None, "preempt": False}


def one_command(device: Device, options: Options) -> AbstractAsyncContextManager[Command[None]]:
    """A block that takes a call's place in the queue, for a call that has several steps."""
    own: Options = {**options, "watchdog": inf}
    own.pop("before_write", None)
    return device.processor.exclusive(**own)


def nested(options: Options) -> Options:
    """For a request inside `one_command`, which has done the waiting for a turn."""
    return follow_up(options) | {"start_within": inf}


def also_before_write(options: Options, action: Callable[[], object]) -> Callable[[], object]:
    check = options.get("before_write")
    return action if check is None else lambda: (check(), action())


class TcpLine:
    """The id tells whose reply a frame is, so a reply that does not fit is an error."""

    def __init__(self, device: Device, envelope: Tcp) -> None:
        self._device = device
        self._envelope = envelope

    async def ask(self, unit: int, question: Question, options: Options) -> bytes:
        request = self._envelope.wrap(unit, question.message)
        id, came_without_id = request[:2], False

        def has_our_id(frame: bytes) -> bool:
            nonlocal came_without_id
            if frame[:2] == id:
                return True
            came_without_id |= frame[:2] == b"\0\0"  # No id of ours is 0.
            return False

        try:
            frame = await self._device.request(request, accept=has_our_id, **options)
        except CommandTimeoutError as error:
            if came_without_id:
                message = f"{self._title(unit, question)} timed out, as {NO_ID}"
                raise CommandTimeoutError(message, error.command) from None
            raise
        is_from_unit = frame[6] == unit or unit in (0, 255)  # Those mean the server itself.
        if not (is_from_unit and question.fits(reply := frame[7:])):
            raise FramingError(
                f"{self._title(unit, question)} got a reply that does not fit it: "
                f"unit {frame[6]} sent {frame[7:47].hex(' ')}"
            )
        return reply

    def _title(self, unit: int, question: Question) -> str:
        return f"{self._device.processor.name}: {question.name} of unit {unit}"


class SerialLine:
    """A frame that does not fit may be another master's, so it is skipped like noise.

    Exception code 5, "acknowledge", is skipped too, since some units send the real reply after it:

        us     01 03 00 07 00 01 ...
        unit                           01 83 05 ...          01 03 02 00 2A ...

    Other units never do. Their code 5 is the call's answer once the watchdog has passed, and the
    real reply stays owed all the same, so that it cannot answer the next read.
    """

    def __init__(
        self,
        device: Device,
        envelope: SerialEnvelope,
        seconds_per_byte: float,
        watchdog: float,
        pause: float,
    ) -> None:
        self._device = device
        self._envelope = envelope
        self._seconds_per_byte = seconds_per_byte
        self._watchdog = watchdog
        self._pause = pause

    async def ask(self, unit: int, question: Question, options: Options) -> bytes:
        if unit == BROADCAST:
            return await self._broadcast(question, options)
        envelope, acknowledgement = self._envelope, b""

        def accept(frame: bytes) -> bool:
            nonlocal acknowledgement
            if not question.fits(reply := envelope.unwrap(frame)):
                self._note_misfit(question, reply)
            elif question.is_acknowledged_by(reply):
                acknowledgement = reply
            else:
                return True
            return False

        request, false_starts = envelope.wrap(unit, question.message), envelope.false_starts
        size = len(request) + envelope.size_on_wire(question.reply_size or LONGEST_MESSAGE)
        timed = self._timed(size, options)
        timed["before_write"] = also_before_write(options, lambda: envelope.expect(unit, question))
        try:
            return envelope.unwrap(await self._device.request(request, accept=accept, **timed))
        except CommandTimeoutError as error:
            if acknowledgement:
                return acknowledgement
            is_size_guessed = question.reply_size is None and isinstance(envelope, Rtu)
            if is_size_guessed and envelope.false_starts > false_starts:
                raise CommandTimeoutError(f"{error}. {NO_COUNT}", error.command) from None
            raise

    def _note_misfit(self, question: Question, message: bytes) -> None:
        """A good frame has come from the unit that was asked, and is no reply to the question."""

    async def _broadcast(self, question: Question, options: Options) -> bytes:
        if question.is_read or question.message[0] == 23:
            raise ValueError(
                f"unit 0 is a broadcast, which no unit answers: {question.name} needs a unit"
            )
        request = self._envelope.wrap(BROADCAST, question.message)
        timed = self._timed(len(request), options)
        timed["delay_before_next"] = max(timed["delay_before_next"], AFTER_BROADCAST)
        await self._device.send(request, **timed)
        return question.reply_start

    def _timed(self, size: int, options: Options) -> Options:
        timed = {
            **options,
            "watchdog": options.get("watchdog", self._watchdog) + size * self._seconds_per_byte,
            "delay_before_next": max(options.get("delay_before_next", 0), self._pause),
        }
        if options.get("urgent"):  # A stop that collides with a reply stops nothing.
            timed.setdefault("start_within", self._watchdog)
        return timed
