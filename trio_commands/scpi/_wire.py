"""How an instrument is reached, and what it tells that wire about each message."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from trio_commands import CommandOptions
from trio_commands.devices import Connect, Device, Framing
from trio_commands.scpi._messages import Message
from trio_commands.scpi._replies import Replies

Hooks = list[Callable[[Any], object]]


class Wire:
    """A socket or a serial port, which brings replies unasked and so ignores all that it is told.

    `VisaWire` is the kind that needs to know.
    """

    def __init__(self, connect: Connect, terminator: str, block_terminator: bool) -> None:
        self.connect, self.terminator = connect, terminator
        self.replies = Replies(terminator.encode(), block_terminator=block_terminator)
        self.framing: Framing = self.replies

    def prepare(
        self, message: Message, options: CommandOptions, *, is_query: bool
    ) -> tuple[bytes, CommandOptions]:
        """The payload and the options to give the device for this message."""
        return message.data, options

    async def wait_before_query(self, device: Device) -> None:
        """Return when a query may be given to the device."""

    def note_reply(self, payload: bytes, *, is_answer: bool) -> None:
        """A reply was offered to that query. If it was not the answer, a further reply is due."""

    def around_on_close(self, theirs: Hooks) -> Hooks:
        """All that runs at the end, given the user's own `on_close`."""
        return theirs
