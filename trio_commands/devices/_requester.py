"""What a command does with the line once it has the turn: clear it, write, and await the reply."""

from __future__ import annotations

from collections.abc import Callable
from math import inf
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import Command, RecoveryError, current_command
from trio_commands._common.callables import check_plain
from trio_commands._common.errors import describe
from trio_commands.devices._connection import BUSY, Connection, Write
from trio_commands.devices._intake import log_unwanted, logger
from trio_commands.devices._ledger import FrameTest, Reply
from trio_commands.devices._link import Link
from trio_commands.devices._recovery import Recovery
from trio_commands.devices._resync import Tagged


class Requester:
    """One for each device. In the ledger, it owns the replies that belong to no exchange."""

    def __init__(self, link: Link, recovery: Recovery) -> None:
        self._link = link
        self._recovery = recovery

    def check_accept(self, accept: FrameTest | None) -> None:
        if accept is not None:
            check_plain("accept", accept)
        elif isinstance(self._recovery.resync, Tagged):
            raise TypeError(
                "with resync=Tagged(), a request needs accept=, a test that a frame carries its "
                "id. If it has no reply, use device.send()"
            )

    @enable_ki_protection
    async def request(
        self, data: bytes, accept: FrameTest | None, is_last: FrameTest, watchdog: float
    ) -> list[bytes]:
        """The body of a command. It is woken only for the reply, not for the write."""
        link = self._link
        if link.ledger.owed:
            await self.clear_the_line(self, running_command(), watchdog)
        connection, reply = link.connection, Reply(self, accept, is_last)
        self.start(connection, data, reply)
        try:
            while not reply.is_over and reply.error is None:
                connection.check()
                await link.news.wait()
            if reply.error is not None:
                reply.raise_error()
        except BaseException:
            connection.withdraw_requests(self)
            link.ledger.abandon(self)
            discard(reply, log_unwanted)
            raise
        return list(reply.frames)

    @enable_ki_protection
    async def send(self, data: bytes, watchdog: float) -> None:
        """The body of a command."""
        if self._link.ledger.owed:
            await self.clear_the_line(self, running_command(), watchdog)
        connection = self._link.connection
        await connection.finish(self.start(connection, data, None))

    async def clear_the_line(self, owner: object, command: Command[Any], watchdog: float) -> None:
        """Deal with what is owed to others than `owner`: a debt needs a resync."""
        if any(reply.owner not in (owner, None) for reply in self._link.ledger.owed):
            raise RuntimeError(BUSY)
        command.reset_watchdog(inf)  # A resync has recover_timeout instead.
        try:
            await self._recovery.recover_within_command()
        except Exception as error:
            message = f"nothing was sent, because recovery failed: {describe(error)}"
            raise RecoveryError(message, command) from error
        finally:
            command.reset_watchdog(watchdog)

    def start(
        self,
        connection: Connection,
        data: bytes,
        reply: Reply | None,
        prompt: bytes | None = None,
        command: Command[Any] | None = None,
    ) -> Write:
        write = connection.start(data, self._link.watchdog, reply)
        if not write.is_done:  # It may take as long as its command has left.
            deadline = (command or running_command()).deadline
            write.timeout = max(write.timeout, deadline - trio.current_time())
        self._link.intake.prompt = prompt
        return write


def running_command() -> Command[Any]:
    command = current_command()
    assert command is not None
    return command


def discard(reply: Reply, log: Callable[[bytes], None]) -> None:
    """Log what nobody will ever read."""
    for frame in reply.frames:
        log(frame)
    if reply.error is not None:
        logger.error("a test of a frame raised", exc_info=reply.error)
