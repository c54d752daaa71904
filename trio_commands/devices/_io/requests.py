"""A request in its caller's task: made, written once its way is clear, and waited for."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import suppress
from math import inf
from typing import NoReturn

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.callables import check_plain
from trio_commands._common.errors import reraise
from trio_commands._common.signals import guard
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.supervision import Handle, check_hashable
from trio_commands.devices._io.connecting import Connector
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.ending import OPEN
from trio_commands.devices._io.errors import ConnectionLost
from trio_commands.devices._io.readiness import Readiness
from trio_commands.devices._protocol.diagnosis import why_unanswered
from trio_commands.devices._protocol.entries import (
    ANY_TAG,
    QUEUED,
    Check,
    Entry,
    FrameTest,
    Mailbox,
    Request,
    always,
)
from trio_commands.devices._protocol.errors import Broken, FramingError
from trio_commands.devices._protocol.framing import check_bytes
from trio_commands.devices._protocol.resync import FORGET
from trio_commands.devices._protocol.vocabulary import READY

URGENT_ATTEMPTS = 3
NEEDS_ACCEPT = (
    "with resync=Tagged(), a request needs accept=, a test that a frame carries its id. "
    "If it has no reply, use device.send()"
)
_UNADDRESSED = object()  # The tag of a `send_now`, if there are tags.
EntryMaker = Callable[[Request, Handle | None], Entry]


def lone_entry(request: Request, command: Handle | None) -> Entry:
    """The entry for a request that is part of no exchange."""
    return Entry(request, Mailbox(Wakeup(), command))


class Requester:
    def __init__(self, driver: Driver, connector: Connector, readiness: Readiness) -> None:
        self._driver = driver
        self._core = driver.core
        self._settings = settings = driver.core.settings
        self._connector = connector
        self._readiness = readiness
        self._encode = settings.framing.encode
        self._is_half_duplex = settings.is_half_duplex
        self._needs_accept = settings.policy.missing is FORGET

    # A request is made before its command is queued, so a bad one does not wait for a turn.

    def make_request(
        self,
        payload: bytes,
        accept: FrameTest | None,
        is_last: FrameTest | None,
        tag: Hashable,
        before_write: Check | None = None,
        *,
        raw: bool = False,
    ) -> Request:
        if accept is not None:
            check_plain("accept", accept)
        elif self._needs_accept:
            raise TypeError(NEEDS_ACCEPT)
        if before_write is not None:
            check_plain("before_write", before_write)
        data = check_bytes("payload", payload) if raw else self._encode(payload)
        return Request(data, self._tag_for(payload, tag), accept, is_last, before_write)

    def make_send(self, payload: bytes, tag: Hashable, before_write: Check | None) -> Request:
        request = self.make_request(payload, always, None, tag, before_write)
        return request._replace(expects_reply=False)

    def make_send_now(self, payload: bytes, *, raw: bool) -> Request:
        data = check_bytes("payload", payload) if raw else self._encode(payload)
        tag = None if self._settings.tag_of is None else _UNADDRESSED
        return Request(data, tag, expects_reply=False, is_send_now=True)

    def make_listener(self) -> Request:
        """A request that writes nothing, and takes whatever comes next, with any tag.

        Under `Tagged()` that could be any late reply, so it is allowed only for a greeting, while
        `on_connect` is due.
        """
        if self._needs_accept and not self._core.link.needs_on_connect:
            raise TypeError(NEEDS_ACCEPT)
        has_tags = self._needs_accept or self._settings.tag_of is not None
        return Request(b"", ANY_TAG if has_tags else None, is_listener=True)

    def _tag_for(self, payload: bytes, tag: Hashable) -> Hashable:
        if (tag_of := self._settings.tag_of) is None:
            if tag is not None:
                raise ValueError("tag= needs open_device(tag_of=...), to find it in the replies")
            return None
        check_hashable("a tag", tag := tag_of(payload) if tag is None else tag)
        return tag

    # The bodies of commands. Each command is named after its method here.

    @enable_ki_protection
    async def request(self, request: Request) -> Mailbox:
        return (await self.transact(request, Handle.current(), Entry.is_answered)).reply

    @enable_ki_protection
    async def send(self, request: Request) -> None:
        await self.transact(request, Handle.current(), Entry.is_sent)

    async def transact(
        self,
        request: Request,
        command: Handle | None,
        is_done: Callable[[Entry], bool],
        make_entry: EntryMaker = lone_entry,
    ) -> Entry:
        """Write a request, and wait until `is_done`. With no command, readiness is not checked.

        An urgent request whose connection ends before a byte of it is written tries the next.
        """
        for _ in range(URGENT_ATTEMPTS):
            try:
                if command is not None and self._is_half_duplex:
                    request = request._replace(pause_after=command.delay_before_next)
                if command is not None and not self._may_write_at_once(request, command):
                    request = await self._readiness.prepare(request, command)
                if request.before_write is not None:
                    request.before_write()
                entry = make_entry(request, command)
            except BaseException:
                self.cancel_rivals(command)
                raise
            reply, connection = entry.reply, self._connector.connection
            assert connection is not None
            try:
                connection.submit(entry)
                while reply.error is None and not is_done(entry):
                    await reply.waiter.wait()
                if reply.error is None:
                    if connection.drained_at != -inf and is_done is Entry.is_sent:
                        await trio.sleep_until(entry.written_at or 0)
                    return entry
            except SystemExit:
                with suppress(Exception):  # It may have landed in the core, and must stay an exit.
                    self._stop_waiting(entry)
                raise
            except BaseException:
                self._stop_waiting(entry)
                raise
            if not (request.is_urgent and entry.went_nowhere and type(reply.error) is Broken):
                break
        self._stop_waiting(entry)
        self.raise_error(entry)

    def _may_write_at_once(self, request: Request, command: Handle) -> bool:
        """The usual case: an ordinary command that has just got its turn, on a ready device."""
        core = self._core
        is_special = command.is_urgent or request.conversation
        is_open = core.state is READY and self._driver.ending.stage is OPEN and not guard.signal
        return is_open and not is_special and core.ledger.is_clear_for(request)

    def cancel_rivals(self, command: Handle | None) -> None:
        """Cancel the requests that an urgent command has cut off, if it then writes nothing.

        Usually its write does that. Without a write, their callers would not be told.
        """
        if command is not None and command.is_urgent:
            self._core.cancel_rivals()
            self._driver.act()

    def _stop_waiting(self, entry: Entry) -> None:
        """Abandon the entry, unless an exchange wrote it, whose `receive` may yet read it."""
        if entry.request.conversation is None or entry.stage is QUEUED:
            self.abandon(entry)

    def abandon(self, entry: Entry) -> None:
        command, now = entry.reply.command, self._driver.now()
        self.explain_timeout(entry)
        self._core.abandon(entry, now, now if command is None else command.deadline)
        self._driver.act()

    def explain_timeout(self, entry: Entry) -> None:
        if (command := entry.reply.command) is not None:
            command.explain_timeout(lambda: why_unanswered(self._core, entry, self._driver.now()))

    def raise_error(self, entry: Entry) -> NoReturn:
        """Raise the entry's error. One that many requests share is copied, so each has its own."""
        error, label = entry.reply.error, self._driver.label
        assert error is not None
        if isinstance(error, Broken):
            raise ConnectionLost(f"{label}{error}") from error.__cause__
        if type(error) is FramingError:
            raise FramingError(f"{label}{error}") from error.__cause__
        reraise(error)
