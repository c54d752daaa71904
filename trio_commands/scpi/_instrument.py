"""`Instrument`: what users call."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Generic, TypeVar, Unpack, cast

from trio_commands import (
    BlockOptions,
    CommandError,
    CommandOptions,
    CommandTimeoutError,
    RecoveryError,
    current_command,
)
from trio_commands.devices import Device, FramingError
from trio_commands.scpi._answers import block_in, completion_in, error_in, text_in, values_in
from trio_commands.scpi._messages import Message, command_of, message_of, with_block
from trio_commands.scpi._probes import Probes
from trio_commands.scpi._replies import Replies, Reply

T = TypeVar("T")
logger = logging.getLogger("trio_commands.scpi")
MOST_ERRORS = 1000
RESTARTED = (
    "the connection was lost, so the instrument may have restarted and lost its settings. Give "
    "open_instrument an on_connect that restores them, or call device.processor.clear_halt()"
)
SET_UP_AGAIN = (
    "the connection was lost, so the instrument may have restarted. "
    "on_connect has run again, but any setting that it does not make may be lost"
)
MAY_BE_A_TYPO = "An instrument meets a typo with silence. errors() tells whether this was one."
NO_TERMINATOR = (
    "a whole block came, but no terminator after it. "
    "If this instrument sends none, give open_instrument block_terminator=False"
)


class Instrument:
    """A SCPI instrument. Get one from `open_instrument`.

    Any number of tasks may share it. Every method takes `CommandOptions`, and may raise:

    - `ValueError`, if the message would put the instrument out of step. Nothing is sent.
    - `CommandTimeoutError`. An instrument answers a typo with silence, so see `errors`.
    - `FramingError`, if the reply has the wrong form. No later query gets any of that reply.
    - `Halted`, if the instrument may have been switched off and on, and so has lost its settings.
    - Any other `CommandError`, as `Device.request` does.

    Attributes:
        device: The `Device` underneath, for its `state` and its `processor`.
    """

    def __init__(self, device: Device, replies: Replies, probes: Probes, terminator: str) -> None:
        self.device = device
        self._replies = replies
        self._probes = probes
        self._terminator = terminator
        self._has_settings = False  # A command may have been written.

    def __repr__(self) -> str:
        return f"<Instrument {self.device.processor.name!r}: {self.identity}>"

    @property
    def identity(self) -> str | None:
        """The answer to `*IDN?`, read at each connection. None only before the first."""
        return None if self._probes.identity is None else self._probes.identity.decode("latin-1")

    async def write(self, command: str, **options: Unpack[CommandOptions]) -> None:
        """Send a message that has no reply. Only `errors` can tell whether it was understood.

        Args:
            command: One or several, joined with `;`. A query among them is a `ValueError`.
            options: See `CommandOptions`.
        """
        await self._send(command_of(command, self._terminator), options)

    async def write_block(
        self, command: str, data: bytes | bytearray | memoryview, **options: Unpack[CommandOptions]
    ) -> None:
        """Send a command, and then bytes as a block. A long one needs a longer `watchdog`.

        Args:
            command: A space goes after it, unless it ends in a space or a comma.
            data: Any buffer, such as bytes or an array.
            options: See `CommandOptions`.
        """
        await self._send(with_block(command_of(command, self._terminator), data), options)

    async def query(self, query: str, **options: Unpack[CommandOptions]) -> str:
        """The reply as text, without its terminator.

        A query is not `read_only` unless you say so, since some start a measurement.

        Args:
            query: One or several, joined with `;`. `*IDN?` must be alone.
            options: See `CommandOptions`.
        """
        return await self._ask(query, text_in, options)

    async def query_values(self, query: str, **options: Unpack[CommandOptions]) -> list[float]:
        """The numbers in the reply, split at `,` or `;`. 9.9e37 is infinity, and 9.91e37 is NaN.

        Args:
            query: As for `query`.
            options: See `CommandOptions`.
        """
        return await self._ask(query, values_in, options)

    async def query_block(self, query: str, **options: Unpack[CommandOptions]) -> bytes:
        """The bytes of the reply's one block, for `numpy.frombuffer` or `array`. At most 256 MiB.

        Args:
            query: As for `query`.
            options: See `CommandOptions`. The `watchdog` must cover the whole transfer.
        """
        return await self._ask(query, block_in, options)

    async def wait_until_complete(
        self, *, watchdog: float, **options: Unpack[BlockOptions]
    ) -> None:
        """Wait until the instrument has finished all that it was told to do (`*OPC?`).

        Args:
            watchdog: Seconds that it may take.
            options: See `CommandOptions`.
        """
        await self._ask("*OPC?", completion_in, {"watchdog": watchdog, **options})

    async def errors(self, **options: Unpack[CommandOptions]) -> list[tuple[int, str]]:
        """Empty the error queue (`SYST:ERR?`) into a list of `(code, text)`, of at most 1,000.

        Args:
            options: See `CommandOptions`. They are for each query.
        """
        errors: list[tuple[int, str]] = []
        while len(errors) < MOST_ERRORS:
            try:
                if (error := await self._ask("SYST:ERR?", error_in, options))[0] == 0:
                    break
            except CommandError as failure:
                if errors:
                    failure.add_note(f"Taken from the queue before that: {errors}")
                raise
            errors.append(error)
        return errors

    def _halt_if_settings_may_be_lost(self) -> None:
        """Call this once on each connection but the first."""
        if self._has_settings:
            self.device.processor.halt(RESTARTED)
            self._warn(RESTARTED)  # A poll goes on through a halt, and so meets no error.

    def _warn(self, text: str) -> None:
        logger.warning("%s: %s", self.device.processor.name, text)

    async def _send(self, data: bytes, options: CommandOptions) -> None:
        try:
            await self.device.send(data, **_named(data, options))
        except BaseException as error:
            self._has_settings |= _may_have_been_written(error)
            raise
        self._has_settings = True

    async def _ask(self, query: str, parse: Callable[[Reply], T], options: CommandOptions) -> T:
        message = message_of(query, self._terminator)
        answer, resync = _Answer(self.device, self._probes, message, parse), self._probes.resync
        try:
            await self.device.request(
                message.data, accept=answer.take, **_named(message.data, options)
            )
        except BaseException as error:
            if _may_have_been_written(error) and not self._was_held_back(resync, options):
                self._note_unanswered(message, error)
            raise
        self._has_settings |= message.has_command
        return answer.unwrap()

    def _was_held_back(self, resync: object, options: CommandOptions) -> bool:
        """Whether one resync has lasted for the whole call, and so kept its query from the wire.

        A cancellation does not tell. If each made the probes old again, a caller who often gives up
        would keep the resync from ever ending.
        """
        outer = current_command()
        is_urgent = options.get("urgent") or (outer is not None and outer.is_urgent)
        return resync is not None and resync is self._probes.resync and not is_urgent

    def _note_unanswered(self, message: Message, error: BaseException) -> None:
        self._has_settings |= message.has_command
        self._probes.note_query_unanswered(is_probe=message.asks_identity)
        if not isinstance(error, CommandTimeoutError):
            return
        if self._replies.is_waiting_after_a_block:
            error.args = (f"{self.device.processor.name}: {NO_TERMINATOR}",)
        else:
            error.add_note(MAY_BE_A_TYPO)


class _Answer(Generic[T]):
    """A reply is parsed as it arrives, as a bad one needs a resync even if its caller has gone."""

    def __init__(
        self, device: Device, probes: Probes, message: Message, parse: Callable[[Reply], T]
    ) -> None:
        self._device = device
        self._probes = probes
        self._message = message
        self._parse = parse
        self._problem: str | None = None

    def take(self, frame: bytes) -> bool:
        probes, reply = self._probes, cast(Reply, frame)
        if self._message.asks_identity:
            if not probes.is_identity(reply):
                return False
            reply = Reply(reply.removeprefix(b"*IDN "))
        elif probes.is_identity(reply):
            probes.note_identity()
            return False
        try:
            self._value = self._parse(self._checked(reply))
        except ValueError as error:
            self._problem = f"the reply {reply[:40]!r} has the wrong form: {error}"
            self._device.require_resync()
        return True

    def unwrap(self) -> T:
        if self._problem is not None:
            raise FramingError(f"{self._device.processor.name}: {self._problem}")
        if not self._message.asks_identity:
            self._probes.note_query_answered()
        return self._value

    def _checked(self, reply: Reply) -> Reply:
        if reply.problem is not None:
            raise ValueError(reply.problem)
        if reply.answers < (queries := self._message.queries):
            raise ValueError(
                f"it answers only {reply.answers} of {queries} queries: check errors(), "
                "or send one query at a time"
            )
        return reply


def _named(data: bytes, options: CommandOptions) -> CommandOptions:
    """By its first header. What follows a header may be a password."""
    return {
        "name": data[:40].split()[0].decode("latin-1") if data[:40].strip() else None,
        **options,
    }


def _may_have_been_written(error: BaseException) -> bool:
    if isinstance(error, (RecoveryError, TypeError, ValueError)):
        return False
    return not isinstance(error, CommandError) or error.command is None or error.command.started
