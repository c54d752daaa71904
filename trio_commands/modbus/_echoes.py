"""Finding out whether a serial adapter hears itself, when the user has not said.

The reply to some writes repeats the request, and so does such an adapter. A dead unit would then
seem to obey. No reply to a read of register 0 repeats its request, so that read is our *test*:

              a write                     the test
    us        01 06 00 07 00 2A ...       01 03 00 00 00 01 ...
    heard     01 06 00 07 00 2A ...       01 03 00 00 00 01 ...
              an echo, or the reply       an echo, beyond doubt

Most programs need no test. Any request that draws nothing but its reply ends the doubt, unless that
reply is like an echo. Otherwise the test goes before the first write, in one command with it.

It must not go after the write. A unit that ignores the test owes a reply for `lost_after`, and
what the write had switched on could not be switched off until then. For the same reason, an urgent
write waits for no test.
"""

from __future__ import annotations

from trio_commands import Command, CommandCancelled, CommandTimeoutError
from trio_commands.devices import DeviceState, FramingError
from trio_commands.modbus._functions import BROADCAST, Question, read_registers
from trio_commands.modbus._lines import (
    Options,
    SerialLine,
    also_before_write,
    follow_up,
    is_urgent,
    nested,
    one_command,
)

TEST = read_registers("read", 3, 0, 1)
ECHOES = (
    "the adapter seems to send back what we write, so a dead unit would seem to obey: "
    "give open_modbus echo=True, or echo=False if you know that it does not"
)
GAVE_WAY = (
    "was not sent, as an urgent write came during the test for an echo that goes before it. "
    "With echo=True or echo=False, open_modbus needs no such test"
)


class DoubtedLine(SerialLine):
    """A serial line whose adapter may echo."""

    _is_in_doubt = True
    _misfits = 0  # Good frames that did not fit a request. An echo may be cut into such a frame.
    _echoes = 0  # Those that were the request itself.
    _failed_tests = 0  # Those that were the test itself.
    _unsent_write: Command[None] | None = None  # It holds the bus, and waits for its test.

    async def ask(self, unit: int, question: Question, options: Options) -> bytes:
        if self._unsent_write and not options["read_only"] and is_urgent(options):
            self._give_way(self._unsent_write)
        if not self._is_in_doubt or unit == BROADCAST:
            return await super().ask(unit, question, options)
        if question.is_read or is_urgent(options):
            return await self._ask_in_doubt(unit, question, options)
        return await self._test_and_write(unit, question, options)

    async def _ask_in_doubt(self, unit: int, question: Question, options: Options) -> bytes:
        oddities = self._misfits + self._envelope.false_starts
        reply = await super().ask(unit, question, options)
        is_like_echo = self._is_like_echo(unit, question, reply)
        if question.is_read and (is_like_echo or self._failed_tests):
            await self._test(unit, follow_up(options))
        elif is_like_echo and self._is_in_doubt and self._echoes:
            raise FramingError(f"{self._device.processor.name}: {ECHOES}")
        elif not is_like_echo and oddities == self._misfits + self._envelope.false_starts:
            self._is_in_doubt = False
        return reply

    def _is_like_echo(self, unit: int, question: Question, reply: bytes) -> bool:
        """A CRC often stays right if a zero is added to its frame, or taken off."""
        request, frame = (self._envelope.wrap(unit, each) for each in (question.message, reply))
        return frame.startswith(request) or request.startswith(frame)

    def _needs_test(self, unit: int, write: Question) -> bool:
        if write.reply_size != len(write.reply_start):  # Only the unit knows the whole reply.
            return self._is_in_doubt
        return self._is_in_doubt and self._is_like_echo(unit, write, write.reply_start)

    async def _test_and_write(self, unit: int, question: Question, options: Options) -> bytes:
        """A write that needs no test takes this way too, so that it keeps its place among them."""

        def stop_giving_way() -> None:
            self._unsent_write = None

        async with one_command(self._device, options) as self._unsent_write:
            try:
                options = nested(options)
                if self._needs_test(unit, question):
                    await self._test(unit, options | {"name": f"echo test of unit {unit}"})
                options["before_write"] = also_before_write(options, stop_giving_way)
                return await self._ask_in_doubt(unit, question, options)
            finally:
                stop_giving_way()

    def _give_way(self, write: Command[None]) -> None:
        """`on_connect` is spared, since it would run again, and then undo the urgent write."""
        if self._device.state is not DeviceState.CONNECTING:
            message = f"{self._device.processor.name}: {write.name} {GAVE_WAY}"
            write.abort(CommandCancelled(message, write))

    async def _test(self, unit: int, options: Options) -> None:
        """Any good frame but our own passes, and so does silence. Garbage may be a damaged echo."""
        echoes, false_starts = self._echoes, self._envelope.false_starts
        try:
            await super().ask(unit, TEST, options)
            is_answered = True
        except CommandTimeoutError as error:
            if not error.command.started:
                raise
            is_answered = False
        was_noisy = self._envelope.false_starts > false_starts
        if self._echoes > echoes or (was_noisy and not is_answered):
            raise FramingError(f"{self._device.processor.name}: {ECHOES}")
        self._is_in_doubt &= was_noisy

    def _note_misfit(self, question: Question, message: bytes) -> None:
        self._misfits += 1
        self._failed_tests += message == TEST.message
        if message == question.message:  # It may come late, after a silence has ended the doubt.
            self._echoes += 1
            self._is_in_doubt = True
