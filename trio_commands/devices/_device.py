"""`Device`: what users call."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Hashable
from contextlib import AbstractAsyncContextManager
from threading import get_ident
from typing import Any, Unpack

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands import CommandOptions, CommandProcessor, CommandTimeoutError, RecoveryError
from trio_commands._common.callables import check_plain
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.signals import guard
from trio_commands._common.trio_thread import current_trio_thread
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.supervision import GROUP
from trio_commands.devices._exchange import Exchange, ExchangeBlock
from trio_commands.devices._io.connecting import Connector
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.ending import IS_CLOSED
from trio_commands.devices._io.errors import ConnectionLost
from trio_commands.devices._io.readiness import Readiness, is_unwinding
from trio_commands.devices._io.requests import Requester, lone_entry
from trio_commands.devices._protocol.diagnosis import why_not_ready, why_unanswered
from trio_commands.devices._protocol.entries import (
    Conversation,
    Entry,
    FrameTest,
    Mailbox,
    Request,
    always,
)
from trio_commands.devices._protocol.framing import check_bytes
from trio_commands.devices._protocol.link import CLOSED, LEAVING, LISTENING, OPEN
from trio_commands.devices._protocol.vocabulary import DeviceState, HangUp


class Device:
    """Requests and replies over one connection, never out of step. Get one from `open_device`.

    Any number of tasks may share it. After its block has ended, its async methods raise
    `trio.ClosedResourceError`.

    Attributes:
        processor: Runs each request as a command. Use it for `exclusive`, `halt`, `statistics`
            and observers. Requests inside one of its commands are nested.
        events: A receive channel of the frames for which `is_event` is true. It keeps the newest
            100,000, or 64 MiB, and ends with the device.
    """

    def __init__(
        self,
        driver: Driver,
        connector: Connector,
        readiness: Readiness,
        processor: CommandProcessor,
    ) -> None:
        self.processor = processor
        self.events: trio.abc.ReceiveChannel[bytes] = driver.events.channel
        self._driver = driver
        self._readiness = readiness
        self._requester = Requester(driver, connector, readiness)
        self._core = driver.core
        self._settings = driver.core.settings
        self._trio_thread = current_trio_thread()

    def __repr__(self) -> str:
        link, name = self._core.link, self.processor.name
        if link.phase is CLOSED:
            return f"<Device {name!r}: closed>"
        wire = "connected" if link.phase in (LISTENING, OPEN) else link.outage
        debt = ", owed a reply" if self._core.ledger.debts else ""
        return f"<Device {name!r}: {self.processor.activity}; {wire}{debt}>"

    @property
    def state(self) -> DeviceState:
        """Whether it can take a request now. Works from any thread."""
        return self._core.state

    @property
    def dropped_events(self) -> int:
        """How many events were dropped because `events` was full."""
        return self._driver.events.dropped

    async def request(
        self,
        payload: bytes,
        *,
        accept: FrameTest | None = None,
        tag: Hashable = None,
        before_write: Callable[[], object] | None = None,
        **options: Unpack[CommandOptions],
    ) -> bytes:
        """Write the payload, and return the one frame that answers it.

        It is written at most once, and never sent again::

            celsius = float(await bath.request(b"IN_PV_00"))

        Args:
            payload: The request, without what the framing adds.
            accept: If given, only a frame for which this is true can be the reply.
            tag: Its tag, in place of `tag_of(payload)`.
            before_write: A last check, for drivers. This plain function is called in the request's
                command, once all its waiting is over. If the function raises, nothing is written,
                and the request raises that error.
            options: See `CommandOptions`. With `urgent=True` it is written even if the device is
                out of step.

        Raises:
            CommandTimeoutError: No reply came in time. The message says what did come.
            RecoveryError: Nothing was written, as the device is offline or out of step.
            ConnectionLost: The connection was lost, or the device was reset. The
                request may have been carried out.
            FramingError: The bytes from the device made no sense.
            CommandCancelled: It was cancelled or halted, or an urgent request was written.
        """
        request = self._requester.make_request(payload, accept, always, tag, before_write)
        reply: Mailbox = await self._run("request", self._requester.request, request, options)
        return reply.frames[0]

    async def request_until(
        self,
        payload: bytes,
        is_last: FrameTest,
        *,
        accept: FrameTest | None = None,
        tag: Hashable = None,
        before_write: Callable[[], object] | None = None,
        **options: Unpack[CommandOptions],
    ) -> list[bytes]:
        """Write the payload, and return all the frames of its reply.

        Args:
            payload: The request.
            is_last: True for the reply's last frame, which is returned too.
            accept: If given, only frames for which this is true belong to the reply.
            tag: Its tag, in place of `tag_of(payload)`.
            before_write: As for `request`.
            options: See `CommandOptions`.

        Raises:
            FramingError: The reply may have lost a frame, or has passed 64 MiB.
            CommandError: As for `request`.
        """
        check_plain("is_last", is_last)
        request = self._requester.make_request(payload, accept, is_last, tag, before_write)
        reply: Mailbox = await self._run("request_until", self._requester.request, request, options)
        return list(reply.frames)

    async def send(
        self,
        payload: bytes,
        *,
        tag: Hashable = None,
        before_write: Callable[[], object] | None = None,
        **options: Unpack[CommandOptions],
    ) -> None:
        """Write a payload that the device never answers.

        If it does answer, use `request`, or that answer could pass for the next one.

        Args:
            payload: The request.
            tag: Its tag, in place of `tag_of(payload)`.
            before_write: As for `request`.
            options: See `CommandOptions`.

        Raises:
            CommandError: As for `request`.
        """
        request = self._requester.make_send(payload, tag, before_write)
        await self._run("send", self._requester.send, request, options)

    def exchange(
        self,
        *,
        claim: FrameTest | None = None,
        prompt: bytes | None = None,
        **options: Unpack[CommandOptions],
    ) -> AbstractAsyncContextManager[Exchange, None]:
        """Open an `Exchange` with `async with`: any number of sends and receives, as one command.

        A reply that has not come, or not ended, when the block ends stays owed::

            async with modem.exchange(prompt=b"> ", watchdog=60) as x:
                await x.send(b'AT+CMGS="123"', is_last=is_final)
                await x.receive()

        Args:
            claim: Frames for which this is true go to the exchange, though `is_event` takes them.
            prompt: A frame with no delimiter, such as a modem's `b"> "`.
            options: See `CommandOptions`. The watchdog is for the whole block.

        Raises:
            CommandError: As for `request`.
        """
        self._require_own_thread("exchange")
        if guard.signal is not None:
            self._readiness.refuse_if_closed()
        if claim is not None:
            check_plain("claim", claim)
        if prompt is not None:
            prompt = check_bytes("prompt", prompt)
        given: Any = {"name": "exchange", "watchdog": self._settings.watchdog, **options}
        exchange = Exchange(
            self._driver, self._readiness, self._requester, Conversation(claim, prompt)
        )
        return ExchangeBlock(self.processor.exclusive(**given), exchange)

    @enable_ki_protection
    async def send_now(self, payload: bytes, *, raw: bool = False) -> None:
        """Write a payload that is never answered and cannot wait, such as a keep-alive.

        It is no command: it needs no turn and no resync, and passes a halt. It goes between other
        writes, under the device's watchdog.

        Args:
            payload: The request.
            raw: Write it as it is, without the framing.

        Raises:
            ConnectionLost: The device is offline, or a write was cut.
            CommandTimeoutError: The write, or its echo, took longer than the watchdog.
        """
        self._require_own_thread("send_now")
        driver, core, watchdog = self._driver, self._core, self._settings.watchdog
        entry = lone_entry(self._requester.make_send_now(payload, raw=raw), None)
        await trio.lowlevel.checkpoint()
        with trio.move_on_after(watchdog):
            while core.link.phase is LISTENING:
                await driver.changed.wait()
                await trio.lowlevel.checkpoint_if_cancelled()
            self._readiness.refuse_if_closed()
            if core.link.phase not in (OPEN, LEAVING):
                raise ConnectionLost(driver.label + why_not_ready(core, driver.now()))
            await self._requester.transact(entry.request, None, Entry.is_sent, lambda *_: entry)
            return
        why = why_unanswered(core, entry, driver.now())
        raise CommandTimeoutError(
            f"{driver.label}send_now passed its watchdog of {watchdog:g} s: {why}"
        )

    @enable_ki_protection
    async def wait_for(self, *states: DeviceState) -> DeviceState:
        """Wait until the device is in one of these states, however briefly, and return which.

        Args:
            states: One or more.

        Raises:
            trio.ClosedResourceError: The device has closed, and `CLOSED` is not among them.
            RecoveryError: The caller is in an urgent command, which keeps `on_connect` waiting.
        """

        def watch(state: DeviceState) -> None:
            if not reached and (state in states or state is DeviceState.CLOSED):
                reached.append(state)
                wakeup.wake()

        self._require_own_thread("wait_for")
        if not states or not all(isinstance(state, DeviceState) for state in states):
            raise TypeError(f"wait_for takes one or more members of DeviceState, not {states!r}")
        reached, wakeup = list[DeviceState](), Wakeup()
        watch(self.state)
        with self._driver.watching(watch):
            async with BareNursery(lone_child=True) as nursery:
                if DeviceState.READY in states and self._driver.supervision.is_caller_nested():
                    nursery.start_soon(self._readiness.keep_set_up, self.processor)
                await (trio.lowlevel.checkpoint() if reached else wakeup.wait())
                nursery.cancel_scope.cancel()
        if reached[0] not in states:
            raise trio.ClosedResourceError(IS_CLOSED)
        return reached[0]

    @enable_ki_protection
    def reconnect(self) -> None:
        """Drop the connection. It is opened again as after any loss, and what was owed still is."""
        self._require_own_thread("reconnect", "run_sync")
        why = HangUp("the connection was dropped by device.reconnect()")
        self._core.drop(trio.current_time(), why)
        self._driver.act()

    @enable_ki_protection
    def assume_in_sync(self) -> None:
        """Give your word that no owed reply is on its way, and the device holds no half request.

        That covers requests that were cancelled and are still unwinding, but no live request. It
        also lets a tag that is resting, after it lost several replies, take requests again.
        """
        self._require_own_thread("assume_in_sync", "run_sync")
        core, now = self._core, trio.current_time()
        for entry in [entry for entry in core.ledger.awaited if is_unwinding(entry)]:
            core.release(entry, now)
        core.assume_in_sync(now)
        self._driver.act()

    @enable_ki_protection
    def require_resync(self) -> None:
        """Say that a reply made no sense, so that an unknown amount is now owed.

        This is for drivers, and is the opposite of `assume_in_sync`. Call it from `accept` or
        `is_last`, since those see a reply even if its caller has gone. It takes effect after the
        frame that is being tested. Under `Marker`, the next probe is then due at once.

        Raises:
            RuntimeError: The device has `tag_of`, so nobody can tell which tag would owe.
        """
        self._require_own_thread("require_resync", "run_sync")
        if self._settings.tag_of is not None:
            raise RuntimeError("require_resync cannot tell which tag owes: reject it with accept=")
        self._core.require_resync(trio.current_time())
        self._driver.act()

    def _require_own_thread(self, method: str, verb: str = "run") -> None:
        self._trio_thread.require(
            f"device.{method}",
            "its ProcessorThread's call() in blocking code, or acall() in asyncio. "
            f"If it is on no ProcessorThread, use trio.from_thread.{verb}",
        )

    def _run(
        self, method: str, body: Any, request: Request, options: Any
    ) -> Coroutine[Any, Any, Any]:
        if get_ident() != self._trio_thread.ident:
            self._require_own_thread(method)
        if guard.signal is not None and (refusal := self._readiness.refusal()) is not None:
            return _refuse(refusal)
        if self._settings.tag_of is not None:
            options[GROUP] = group = (request.tag,)
            if (why := self._driver.refusal(group)) and self._is_refused_here(options):
                return _refuse(RecoveryError(f"{self._driver.label}nothing was sent: {why}"), why)
        return self.processor.run(body, request, **options)

    def _is_refused_here(self, options: Any) -> bool:
        """True if a request for a resting or stuck tag should fail now, without waiting for a turn.

        An urgent request is written even so, and a closed device raises its own error.
        """
        is_urgent = options.get("urgent") or self._driver.supervision.is_caller_urgent()
        return not is_urgent and self._core.link.phase is not CLOSED


async def _refuse(error: Exception, cause: Exception | None = None) -> None:
    """Raise the error after a checkpoint, so a loop that retries at once lets other tasks run."""
    await trio.lowlevel.checkpoint()
    raise error from cause
