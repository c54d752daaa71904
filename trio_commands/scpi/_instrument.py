"""`Instrument`: what users call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar, Unpack, cast

from trio_commands import BlockOptions, CommandError, CommandOptions, CommandTimeoutError
from trio_commands.devices import Device, FramingError
from trio_commands.scpi._answers import block_in, completion_in, error_in, text_in, values_in
from trio_commands.scpi._interlock import Interlock
from trio_commands.scpi._messages import Message, command_of, message_of, with_block
from trio_commands.scpi._probes import Probes
from trio_commands.scpi._replies import Reply
from trio_commands.scpi._wire import Wire

T = TypeVar("T")
MOST_ERRORS = 1000
MAY_BE_A_TYPO = "An instrument meets a typo with silence. errors() tells whether this was one."
ECHOES = "the instrument echoes what it is sent, so give open_instrument echo=True"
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
    - `CommandCancelled`, if the message holds a command, and an urgent message that holds one too
      was given while it waited. Nothing is sent, so it cannot undo that stop.
    - Any other `CommandError`, as `Device.request` does.

    Attributes:
        device: The `Device` underneath, for its `state` and its `processor`.
    """

    def __init__(self, device: Device, wire: Wire, probes: Probes, interlock: Interlock) -> None:
        self.device = device
        self._wire = wire
        self._probes = probes
        self._terminator = wire.terminator
        self._interlock = interlock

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
        message = command_of(command, self._terminator)
        await self._send(message._replace(data=with_block(message.data, data)), options)

    async def query(self, query: str, **options: Unpack[CommandOptions]) -> str:
        """The reply as text, without its terminator.

        A query is not `read_only` unless you say so, since some start a measurement. Use this for
        any message that is answered, also one that has no `?`, such as TSP's `print(...)`.

        Args:
            query: One or several, joined with `;`. `*IDN?` must be alone.
            options: See `CommandOptions`.
        """
        return await self._ask(query, text_in, options)

    async def query_values(self, query: str, **options: Unpack[CommandOptions]) -> list[float]:
        """The numbers in the reply, split at commas, semicolons and tabs.

        SCPI's 9.9e37 becomes infinity, as does any number from 9e37 up. But 9.91e37 becomes NaN, as
        does any number between 9.905e37 and 1e38.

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

    async def _send(self, message: Message, options: CommandOptions) -> None:
        check = self._interlock.admit(message, options)
        payload, options = self._wire.prepare(message, options, is_query=False)
        await self.device.send(payload, before_write=check, **_named(message, options))

    async def _ask(self, query: str, parse: Callable[[Reply], T], options: CommandOptions) -> T:
        message, may_be_written = message_of(query, self._terminator), False
        check = self._interlock.admit(message, options)

        def before_write() -> None:
            nonlocal may_be_written
            check()
            may_be_written = True

        def accept(frame: bytes) -> bool:
            self._wire.note_reply(payload, is_answer=(is_answer := answer.take(frame)))
            return is_answer

        answer = _Answer(self.device, self._probes, message, parse)
        payload, options = self._wire.prepare(message, options, is_query=True)
        await self._wire.wait_before_query(self.device)
        try:
            await self.device.request(
                payload, accept=accept, before_write=before_write, **_named(message, options)
            )
        except BaseException as error:
            if may_be_written:
                self._note_unanswered(message, error)
            raise
        return answer.unwrap()

    def _note_unanswered(self, message: Message, error: BaseException) -> None:
        self._probes.note_query_unanswered(is_probe=message.asks_identity)
        if not isinstance(error, CommandTimeoutError):
            return
        if self._wire.replies.is_waiting_after_a_block:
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
        if reply == self._message.data:
            raise ValueError(ECHOES)
        if reply.answers < (queries := self._message.queries):
            raise ValueError(
                f"it answers only {reply.answers} of {queries} queries: check errors(), "
                "or send one query at a time"
            )
        return reply


def _named(message: Message, options: CommandOptions) -> CommandOptions:
    """By its first header. What follows a header may be a password."""
    words = message.data[:40].split()
    return {"name": words[0].decode("latin-1") if words else None, **options}
