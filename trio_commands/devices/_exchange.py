"""A conversation of many sends and receives, while one command holds the device."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Coroutine, Hashable
from contextlib import AbstractAsyncContextManager, suppress
from types import TracebackType
from typing import Any

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import Command
from trio_commands._common.callables import check_plain
from trio_commands._common.errors import reraise
from trio_commands._common.workarounds.wakeup import Broadcast
from trio_commands._processor.supervision import Handle
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.errors import ConnectionLost
from trio_commands.devices._io.readiness import Readiness
from trio_commands.devices._io.requests import Requester
from trio_commands.devices._protocol.entries import (
    ANY_TAG,
    OVER,
    QUEUED,
    Conversation,
    Entry,
    FrameTest,
    Mailbox,
    Request,
)
from trio_commands.devices._protocol.errors import Broken


class _Part:
    """One send or listen of an exchange, and how far the caller has got with its reply."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.is_given_up = False  # A send or a receive has stopped waiting for it.
        self.is_finished_with = False  # A later send has ended it, so `receive` skips its frames.
        self.is_error_raised = False

    @property
    def is_unfinished(self) -> bool:
        """True if its reply must stay owed when the exchange ends, unless that reply is over.

        An open-ended reply is taken to be complete once it has had a frame, unless it has failed.
        """
        entry = self.entry
        if entry.request.is_listener:
            return False
        is_spoilt = self.is_error_raised and not isinstance(entry.reply.error, Broken)
        return bool(entry.request.is_last or not entry.count or is_spoilt or entry.is_doubtful)

    @property
    def is_left_at_prompt(self) -> bool:
        """True if the device has prompted, and may send nothing more until it is given input.

        That is so if the prompt passes `is_last`, or if the caller has read all that came and has
        not tried to receive more.
        """
        request, frames = self.entry.request, self.entry.reply.frames
        if not self.entry.has_prompted:
            return False
        assert request.conversation is not None and request.conversation.prompt is not None
        with suppress(Exception):  # The test need not know about prompts.
            if request.is_last and request.is_last(request.conversation.prompt):
                return True
        return not (frames or self.is_given_up)


class Exchange:
    """A conversation with a device, as one command. Get one from `Device.exchange`.

    It stays on the connection of its first write. Once the block has ended, its methods raise
    `trio.ClosedResourceError`.

    Attributes:
        command: The block's command. Call its `reset_watchdog` when the device needs longer.
    """

    command: Command[Any]
    _handle: Handle

    def __init__(
        self, driver: Driver, readiness: Readiness, requester: Requester, conversation: Conversation
    ) -> None:
        self._driver = driver
        self._core = driver.core
        self._link = driver.core.link
        self._readiness = readiness
        self._requester = requester
        self._conversation = conversation
        # The parts whose frames are yet to be received, in order.
        self._parts: deque[_Part] = deque()
        self._last_sent: Request | None = None
        self._session: int | None = None  # The link's session that it is bound to, once it is.
        self._is_closed = self._is_receiving = False
        # Whether a send has followed an unread open-ended reply, whose end can only be guessed.
        self._is_guessing = False

    @enable_ki_protection
    async def send(
        self,
        payload: bytes,
        *,
        raw: bool = False,
        accept: FrameTest | None = None,
        is_last: FrameTest | None = None,
        tag: Hashable = None,
    ) -> None:
        """Write a request. You may send several before you receive.

        Once you have read from a reply that has no `is_last`, the next `send` ends that reply, and
        drops its unread frames. A send that has had no frame when the block ends stays owed, so
        call `done` if the device never answers it.

        Args:
            payload: The request.
            raw: Write it as it is, without the framing.
            accept: If given, only frames for which this is true can answer it.
            is_last: Tells where the reply ends. Give it if you can: without it, an exchange that
                is cut short owes an unknown amount.
            tag: Its tag, in place of `tag_of(payload)`.

        Raises:
            ConnectionLost: The connection was lost, or the device was reset.
            RecoveryError: The device could not be brought back in step first.
        """
        await self._wait_if_cut_off()
        self._check_usable()
        if is_last is not None:
            check_plain("is_last", is_last)
        request = self._requester.make_request(payload, accept, is_last, tag, raw=raw)
        await trio.lowlevel.checkpoint()
        attempts: list[_Part] = []

        def make_entry(request: Request, _: object) -> Entry:
            if attempts:
                self._forget_if_unsent(attempts[-1])
            attempts.append(self._add_send(request, is_retry=bool(attempts)))
            return attempts[-1].entry

        try:
            await self._requester.transact(
                self._adopt(request), self._handle, Entry.is_sent, make_entry
            )
        except BaseException as error:
            for part in attempts[-1:]:
                self._note_failed_send(part, error)
            raise
        if self._session is None:
            self._session = self._link.session

    @enable_ki_protection
    async def receive(self) -> bytes:
        """The next frame of the replies, in the order of their requests.

        With no request unanswered, it waits for whatever the device says next.

        Raises:
            ConnectionLost: The connection was lost, or the device was reset.
            FramingError: The bytes made no sense, or the reply may have lost a frame.
            trio.BusyResourceError: Another task is receiving already.
        """
        self._check_open()
        await trio.lowlevel.checkpoint()
        if self._is_receiving:
            raise trio.BusyResourceError("another task is in this exchange's receive() already")
        self._is_receiving = True
        try:
            while True:
                if not self._parts:
                    await self._listen()
                try:
                    if (frame := await self._next_frame(part := self._parts[0])) is not None:
                        return frame
                except BaseException:
                    self._give_up(part)
                    raise
                if self._parts and self._parts[0] is part:
                    self._parts.popleft()
        finally:
            self._is_receiving = False

    @enable_ki_protection
    def done(self) -> None:
        """Say that nothing more is owed: a send is never answered, or its reply is optional."""
        self._is_guessing = False
        while self._parts and self._parts[0].entry.stage is not QUEUED:
            self._release(self._parts.popleft())

    # Sending

    def _adopt(self, request: Request) -> Request:
        return request._replace(conversation=self._conversation)

    def _add(self, request: Request, follows: Entry | None = None) -> _Part:
        self._parts.append(_Part(Entry(request, Mailbox(Broadcast(), self._handle), follows)))
        return self._parts[-1]

    def _add_send(self, request: Request, *, is_retry: bool) -> _Part:
        """Add the part for a send. If the reply before it is open-ended, this send ends that."""
        self._check_usable()  # The send may have waited, and another task may have left the block.
        # An urgent first write that goes nowhere is tried on the next connection.
        is_first = self._last_sent is None or (is_retry and self._session is None)
        self._session = None if is_first and request.is_urgent else self._link.session
        self._last_sent = request
        if self._parts and self._parts[-1].entry.request.tag is ANY_TAG:
            # A listener for any tag must not take this send's reply.
            self._release(self._parts.pop())
        if not (self._parts and self._parts[-1].entry.is_open_ended):
            return self._add(request)
        earlier = self._parts[-1]
        if earlier.entry.was_read:  # The user has had all that they want of that reply.
            self._core.discard_unread(earlier.entry)
            earlier.is_finished_with = True
        elif earlier.entry.may_go_on and earlier.entry.request.tag == request.tag:
            self._is_guessing = True
        return self._add(request, earlier.entry)

    def _note_failed_send(self, part: _Part, error: BaseException) -> None:
        part.is_error_raised = isinstance(error, Exception) and part.entry.reply.error is not None
        self._give_up(part)
        self._forget_if_unsent(part)

    def _forget_if_unsent(self, part: _Part) -> None:
        if part.entry.went_nowhere and part in self._parts:
            self._parts.remove(part)

    # Receiving

    async def _listen(self) -> None:
        """For a `receive` with no reply outstanding: add a part that takes whatever comes next."""
        if (last := self._last_sent) is not None:
            request = Request(b"", last.tag, last.accept, is_listener=True)
        else:
            request = self._requester.make_listener()
        self._check_usable()
        try:
            request = await self._readiness.prepare(self._adopt(request), self._handle)
        finally:
            self._requester.cancel_rivals(self._handle)
        self._check_usable()
        self._session = self._link.session
        self._core.listen(self._add(request).entry, trio.current_time())
        self._driver.act()

    async def _next_frame(self, part: _Part) -> bytes | None:
        """The part's next frame, or None once its reply is over.

        Frames that came before the connection was lost are given out first. Any other error is
        raised at once, since the frames may then be wrong.
        """
        entry, reply = part.entry, part.entry.reply
        while True:
            is_failed = reply.error is not None and not part.is_error_raised
            if is_failed and not (reply.frames and isinstance(reply.error, Broken)):
                part.is_error_raised = True
                self._requester.raise_error(entry)
            if reply.frames and not part.is_finished_with:
                part.is_given_up = False
                return reply.take()
            if entry.stage is OVER and not entry.is_doubtful:
                return None
            await self._wait_if_cut_off()
            self._check_usable()
            await reply.waiter.wait()

    async def _wait_if_cut_off(self) -> None:
        """If an urgent request has taken our connection, wait until that request has been written.

        This happens under `Reconnect()`. If we raised `ConnectionLost` at once, our error could
        cancel a nursery in which the urgent request still waits for its new connection.
        """
        if self._session != self._link.session and not self._is_closed:
            for entry in [part.entry for part in self._parts]:
                while entry in self._core.ledger.rivals and entry.reply.error is None:
                    await entry.reply.waiter.wait()

    def _give_up(self, part: _Part) -> None:
        part.is_given_up = True
        self._requester.explain_timeout(part.entry)

    def _check_open(self) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError("this exchange has ended: open another")

    def _check_usable(self) -> None:
        self._check_open()
        if self._session not in (None, self._link.session):
            raise ConnectionLost(
                f"{self._driver.label}the connection was lost, or the device was reset, "
                "during this exchange"
            )

    # Ending

    def _release(self, part: _Part) -> None:
        self._core.release(part.entry, trio.current_time())
        self._finish_with(part)

    def _finish_with(self, part: _Part) -> None:
        """Log an error of this part that nobody has seen, and wake any task that waits for it."""
        entry, error = part.entry, part.entry.reply.error
        if error is not None and not (part.is_error_raised or isinstance(error, Broken)):
            self._driver.logbook.log(logging.ERROR, "test", "a test of a frame raised", error)
        if entry.went_nowhere:
            ended = trio.ClosedResourceError("nothing was sent, as its exchange has ended")
            self._core.fail(entry, ended)
        entry.reply.waiter.wake()
        self._driver.act()

    def _close(self, *, is_cut_short: bool) -> None:
        """The block has ended: decide which replies stay owed.

        If the block was cut short by an error or a cancellation, all that are not over do.
        Otherwise each unfinished reply stays owed, and so do those after it.

        If the exchange sent ahead without `is_last`, it had to guess where one reply ends and the
        next begins. A debt must not rest on a guess, so an unknown amount is then owed.
        """
        self._is_closed = True
        self._core.end_exchange(self._conversation)
        owes = is_cut_short and self._last_sent is not None
        owes_guessed = False
        for part in self._parts:
            if part.is_left_at_prompt:  # No further frame can end that reply.
                self._core.leave_open_ended(part.entry)
            if owes or part.is_unfinished:
                owes_guessed |= part.entry.takes_one or is_cut_short
                owes |= part.entry.stage is not OVER
                self._requester.abandon(part.entry)
                self._finish_with(part)
            else:
                self._release(part)
        if owes_guessed and self._is_guessing and self._last_sent is not None:
            self._core.owe_unknown(self._last_sent.tag, trio.current_time())
            self._driver.act()


class ExchangeBlock:
    """What `device.exchange()` returns: an exchange, inside an exclusive block."""

    def __init__(
        self, exclusive: AbstractAsyncContextManager[Command[None], None], exchange: Exchange
    ) -> None:
        self._exclusive = exclusive
        self._exchange = exchange

    @enable_ki_protection
    async def __aenter__(self) -> Exchange:
        self._exchange.command = await self._exclusive.__aenter__()
        self._exchange._handle = Handle.current()
        return self._exchange

    # Not `async def`: Ctrl-C could land between that call and its await, and keep the turn.
    @enable_ki_protection
    def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> Coroutine[Any, Any, None]:
        try:
            self._exchange._close(is_cut_short=error is not None)
        except BaseException as trouble:  # From a signal handler's `sys.exit`, now or just before.
            error = error if isinstance(error, SystemExit) else trouble
            self._exclusive.__aexit__(type(error), error, None).close()
            reraise(error)
        return self._exclusive.__aexit__(kind, error, traceback)
