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
from trio_commands._common.wakeup import Broadcast
from trio_commands._processor.supervision import Job, explain_timeout
from trio_commands.devices._io.driver import Driver, is_sent, raise_error
from trio_commands.devices._io.errors import ConnectionLost
from trio_commands.devices._protocol.diagnosis import why_unanswered
from trio_commands.devices._protocol.errors import Broken
from trio_commands.devices._protocol.ledger import ANY_TAG, OVER, QUEUED, Request
from trio_commands.devices._protocol.vocabulary import Fate, FrameTest


class Exchange:
    """A conversation with a device, as one command. Get one from `Device.exchange`.

    It stays on the connection of its first write. Once the block has ended, its methods raise
    `trio.ClosedResourceError`.

    Attributes:
        command: The block's command. Call its `reset_watchdog` when the device needs longer.
    """

    command: Command[Any]
    _job: Job

    def __init__(self, driver: Driver, claim: FrameTest | None, prompt: bytes | None) -> None:
        self._driver = driver
        self._core = driver.core
        self._claim = claim
        self._prompt = prompt
        self._requests: deque[Request] = deque()  # Whose frames are yet to be received, in order.
        self._last_sent: Request | None = None
        self._session: int | None = None
        self._is_closed = self._is_receiving = self._is_guessing = False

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
        drops its unread frames.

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
        request = self._adopt(self._driver.make_request(payload, accept, is_last, tag, raw=raw))
        await trio.lowlevel.checkpoint()
        try:
            await self._driver.transact(request, self._job, is_sent, self._before_writing)
        except BaseException:
            self._give_up(request)
            if request.went_nowhere and request in self._requests:
                self._requests.remove(request)
            raise
        if self._session is None:
            self._session = self._core.session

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
                if not self._requests:
                    await self._listen()
                try:
                    if (frame := await self._next_frame(request := self._requests[0])) is not None:
                        return frame
                except BaseException:
                    self._give_up(request)
                    raise
                if self._requests and self._requests[0] is request:
                    self._requests.popleft()
        finally:
            self._is_receiving = False

    @enable_ki_protection
    def done(self) -> None:
        """Say that nothing more is owed, whatever ends the exchange: an optional reply, say."""
        self._is_guessing = False
        while self._requests and self._requests[0].stage is not QUEUED:
            self._release(self._requests.popleft())

    def _adopt(self, request: Request) -> Request:
        request.exchange, request.claim, request.prompt = self, self._claim, self._prompt
        request.follows = self._open_ended()
        return request

    def _open_ended(self) -> Request | None:
        last = self._requests[-1] if self._requests else None
        return last if last is not None and (last.is_last is None or last.has_prompted) else None

    def _before_writing(self, request: Request) -> None:
        self._check_usable()  # It may have waited, and another task may have left the block.
        is_first, self._last_sent = self._last_sent in (None, request), request
        # An urgent first write that went nowhere is tried on the next connection.
        self._session = None if is_first and request.is_urgent else self._core.session
        if self._requests and self._requests[-1] is request:
            self._requests.pop()
        if self._requests and self._requests[-1].tag is ANY_TAG:  # It cannot take this reply.
            self._release(self._requests.pop())
        request.follows = earlier = self._open_ended()
        if earlier is not None and earlier.was_read:  # The user has had it all.
            self._core.discard_unread(earlier, Fate.UNREAD)
            earlier.is_finished_with = True
        elif earlier is not None and earlier.tag == request.tag:
            self._is_guessing = True  # The ledger can only guess where the earlier reply ends.
        self._requests.append(request)

    async def _listen(self) -> None:
        """Expect frames that no request of ours has declared."""
        if (last := self._last_sent) is not None:
            request = Request(None, last.tag, last.accept, None)
        else:
            request = self._driver.make_listener()
        self._check_usable()
        request.job, request.waiter = self._job, Broadcast()
        request.is_urgent = self._job.options.urgent
        await self._driver.prepare(self._adopt(request), self._job)
        self._check_usable()
        self._session = self._core.session
        self._requests.append(request)
        self._core.listen(request, trio.current_time())
        self._driver.act()

    async def _next_frame(self, request: Request) -> bytes | None:
        """None once the reply is over."""
        while True:
            is_failed = request.error is not None and not request.is_error_raised
            if is_failed and not (request.frames and isinstance(request.error, Broken)):
                raise_error(request)
            if request.frames and not request.is_finished_with:
                request.is_given_up = False
                return request.take()
            if request.stage is OVER and not request.is_doubtful:
                return None
            await self._wait_if_cut_off()
            self._check_usable()
            await request.waiter.wait()

    async def _wait_if_cut_off(self) -> None:
        """For the urgent request that took the connection, whose caller our error may cancel."""
        if self._session != self._core.session and not self._is_closed:
            for request in list(self._requests):
                while request.is_cut_off and request.error is None:
                    await request.waiter.wait()

    def _give_up(self, request: Request) -> None:
        request.is_given_up = True
        if self._job.is_overdue():
            explain_timeout(self._job, why_unanswered(self._core, request))

    def _check_open(self) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError("this exchange has ended: open another")

    def _check_usable(self) -> None:
        self._check_open()
        if self._session not in (None, self._core.session):
            raise ConnectionLost(
                "the connection was lost, or the device was reset, during this exchange"
            )

    def _release(self, request: Request) -> None:
        self._core.release(request, trio.current_time())
        self._finish_with(request)

    def _finish_with(self, request: Request) -> None:
        error = request.error
        if error is not None and not (request.is_error_raised or isinstance(error, Broken)):
            self._driver.log(logging.ERROR, "test", "a test of a frame raised", error)
        if request.went_nowhere and error is None:
            request.error = trio.ClosedResourceError("nothing was sent, as its exchange has ended")
        request.waiter.wake()
        self._driver.act()

    def _close(self, *, is_cut_short: bool) -> None:
        self._is_closed = True
        if self._core.prompt is self._prompt:
            self._core.prompt = None
        owes = is_cut_short and self._last_sent is not None
        owes_guessed = False
        for request in self._requests:
            if request.has_prompted and _is_left_at_prompt(request):
                request.is_last = None  # No further frame can end it.
            if owes or self._is_unfinished(request):
                owes_guessed |= request.takes_one or is_cut_short
                owes |= request.stage is not OVER  # The replies behind it have not come either.
                self._driver.abandon(request)
                self._finish_with(request)
            else:
                self._release(request)
        if owes_guessed and self._is_guessing and self._last_sent is not None:
            self._core.owe_unknown(self._last_sent.tag, trio.current_time())
            self._driver.act()

    def _is_unfinished(self, request: Request) -> bool:
        """Whether more of its reply is known to be due."""
        if request.data is None:
            return False
        is_spoilt = request.is_error_raised and not isinstance(request.error, Broken)
        is_missing = request.is_given_up and not request.count
        return request.is_last is not None or is_spoilt or is_missing or request.is_doubtful


def _is_left_at_prompt(request: Request) -> bool:
    """Whether its prompt is the last that its caller expects of it."""
    with suppress(Exception):  # The test need not know about prompts.
        if request.is_last and request.prompt and request.is_last(request.prompt):
            return True
    return not (request.frames or request.is_given_up)


class ExchangeBlock:
    """What `device.exchange()` returns: an exchange, inside an exclusive block."""

    def __init__(
        self, exclusive: AbstractAsyncContextManager[Command[None], None], exchange: Exchange
    ) -> None:
        self._exclusive = exclusive
        self._exchange = exchange

    @enable_ki_protection
    async def __aenter__(self) -> Exchange:
        command = self._exchange.command = await self._exclusive.__aenter__()
        self._exchange._job = command._job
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
