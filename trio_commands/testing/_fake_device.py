"""A peer in memory, which can be told to misbehave."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import trio

from trio_commands._common.callables import check_callable
from trio_commands._common.calling import call_user
from trio_commands._common.errors import is_cancellation
from trio_commands._common.quantities import check_flag
from trio_commands._common.wakeup import Broadcast
from trio_commands.devices import Datagrams, Framing
from trio_commands.devices._protocol.framing import check_bytes, cutter_for
from trio_commands.testing._faults import (
    Corrupt,
    Delay,
    Disconnect,
    Drop,
    Duplicate,
    Fault,
    Noise,
    Split,
)
from trio_commands.testing._guest import report_crash


class FakeDevice:
    r"""A peer in memory. Give its `connect` to `open_device`::

        meter = FakeDevice({b"volts?": b"12.0"}.get, Delimited(b"\n"))
        meter.inject(Delay(1.5))

    Args:
        respond: Called with each request, plain or async. It returns a frame, a list of frames,
            or None for no reply.
        framing: The peer's own, so it decodes what the driver encodes.
        echo: Whether all that is written to it comes straight back.

    Attributes:
        received: Every request so far.
    """

    def __init__(
        self, respond: Callable[[bytes], Any], framing: Framing, *, echo: bool = False
    ) -> None:
        check_callable("respond", respond)
        self.received: list[bytes] = []
        self._respond = respond
        self._framing = framing
        self._echo = check_flag("echo", echo)
        self._faults: deque[Fault | None] = deque()
        self._session: _Session | None = None  # The newest.
        self._sessions: list[_Session] = []  # Those that may be open.
        self._unread: list[bytes] = []
        self._is_powered = True

    async def connect(self) -> Any:
        """A new connection, which is a new session: replies to an older one never reach it.

        Returns:
            A `trio.abc.Stream` or, with `Datagrams`, a `trio.abc.Channel`.

        Raises:
            ConnectionRefusedError: It is powered off.
        """
        await trio.lowlevel.checkpoint()
        if not self._is_powered:
            raise ConnectionRefusedError("the fake device is powered off")
        kind = _ChannelSession if isinstance(self._framing, Datagrams) else _StreamSession
        self._session = session = kind(self)
        self._sessions = [*(each for each in self._sessions if each.is_open), session]
        while self._unread:
            session.put(self._unread.pop(0))
        return session

    def inject(self, fault: Fault | None) -> None:
        """Queue a fault. Each request takes one.

        Args:
            fault: What is to happen to its reply, or None for nothing.

        Raises:
            TypeError: It is not a fault.
        """
        if fault is not None and not isinstance(fault, Fault):
            raise TypeError(
                "a fault is Delay(s), Drop(), Split(at, s), Disconnect(), Noise(data), "
                f"Corrupt(at), Duplicate() or None, not {fault!r}"
            )
        self._faults.append(fault)

    def emit(self, frame: bytes) -> None:
        """Send a frame that nobody asked for. With no connection, it is lost.

        Args:
            frame: It is encoded by the framing.
        """
        data = self._framing.encode(frame)
        if self._session is not None:
            self._session.put(data)

    def emit_bytes(self, data: bytes) -> None:
        """Send bytes as they are. With no connection they wait for the next, as in a serial port.

        Args:
            data: Noise, half a frame, or anything else.
        """
        data = check_bytes("data", data)
        if self._session is not None and self._session.is_open:
            self._session.put(data)
        else:
            self._unread.append(data)

    def power_off(self) -> None:
        """Break all connections, and refuse new ones until `power_on`."""
        self._is_powered = False
        for session in self._sessions:
            if session.is_open:
                session.end(trio.BrokenResourceError("the fake device was powered off"))

    def power_on(self) -> None:
        """Accept connections again."""
        self._is_powered = True


class _Request(NamedTuple):
    frame: bytes
    fault: Fault | None
    arrived_at: float


class _Session(trio.abc.AsyncResource):
    """The driver's end of one connection.

    `connect()` is given no nursery, so a system task answers, and lives only while there is work.
    """

    def __init__(self, device: FakeDevice) -> None:
        self._device = device
        self._cutter = cutter_for(device._framing)
        self._requests: deque[_Request] = deque()
        self._output: deque[bytes] = deque()
        self._has_output = Broadcast()
        self._held: list[bytes] | None = None  # Events, which must not land inside a split reply.
        self._answering: trio.CancelScope | None = None
        self._ending: Exception | None = None
        self._crash: BaseException | None = None

    @property
    def is_open(self) -> bool:
        return self._ending is None

    async def aclose(self) -> None:
        self.end(trio.ClosedResourceError("this connection was closed"))
        await trio.lowlevel.checkpoint()

    def put(self, data: bytes) -> None:
        if self._held is not None:
            self._held.append(data)
        elif self.is_open and (data or isinstance(self, _ChannelSession)):
            self._output.append(data)
            self._has_output.wake()

    async def _take_in(self, data: bytes) -> None:
        await trio.lowlevel.checkpoint()
        if self._ending is not None:
            raise self._ending.with_traceback(None)
        device = self._device
        if device._echo:
            self.put(data)
        frames = list(self._cutter.feed(data))
        if self._cutter.spacing:  # A silence follows each write.
            frames += [frame for _, frame, _ in self._cutter.after_silence()]
        for frame in frames:
            device.received.append(frame)
            fault = device._faults.popleft() if device._faults else None
            self._requests.append(_Request(frame, fault, trio.current_time()))
        if self._requests and self._answering is None:
            self._answering = scope = trio.CancelScope()
            trio.lowlevel.spawn_system_task(self._answer_all, scope, context=copy_context())

    async def _wait_for_output(self) -> bool:
        """False at the end."""
        await trio.lowlevel.checkpoint()
        while self.is_open and not self._output:
            await self._has_output.wait()
        if isinstance(self._ending, trio.ClosedResourceError):
            raise self._ending.with_traceback(None)
        if not self._output and self._crash is not None:
            raise trio.BrokenResourceError(f"respond() raised {self._crash!r}") from self._crash
        return bool(self._output)

    def end(self, ending: Exception) -> None:
        self._ending = ending
        self._has_output.wake()
        if self._answering is not None:
            self._answering.cancel()

    async def _answer_all(self, scope: trio.CancelScope) -> None:
        with scope:
            try:
                while self._requests and self._ending is None:
                    await self._answer(*self._requests.popleft())
            except BaseException as crash:  # `pytest.fail` too, or Trio would blame itself.
                if is_cancellation(crash):
                    raise
                report_crash(crash)  # A driver would take it for a lost connection, and go on.
                self._crash = crash
                self.end(trio.BrokenResourceError("the fake device's respond() raised"))
        self._answering = None

    async def _answer(self, request: bytes, fault: Fault | None, arrived_at: float) -> None:
        reply = await call_user(self._device._respond, request)
        frames = [] if reply is None else reply if isinstance(reply, (list, tuple)) else [reply]
        parts = [self._device._framing.encode(frame) for frame in frames]
        if self._cutter.joins_writes:
            parts = [b"".join(parts)]
        for number, part in enumerate(await self._spoil(parts, fault, arrived_at)):
            if number and self._cutter.spacing:
                await trio.sleep(2 * self._cutter.spacing)
            self.put(part)

    async def _spoil(self, parts: list[bytes], fault: Fault | None, at: float) -> list[bytes]:
        """Returns what is left to send."""
        first = parts[0] if parts else b""
        match fault:
            case Drop():
                return []
            case Disconnect():
                self.end(trio.BrokenResourceError("the fake device hung up"))
            case Delay(seconds):
                await trio.sleep_until(at + seconds)
            case Noise(data):
                return [data, *parts]
            case Duplicate():
                return parts * 2
            case Corrupt(index) if any(parts):
                return _with_byte_flipped(parts, index)
            case Split(index, seconds) if parts:
                self.put(first[:index])
                self._held = held = list[bytes]()
                await trio.sleep(seconds)
                self._held = None
                return [first[index:], *parts[1:], *held]
        return parts


def _with_byte_flipped(parts: list[bytes], index: int) -> list[bytes]:
    whole = bytearray().join(parts)
    whole[index % len(whole)] ^= 0xFF
    bounds = accumulate(map(len, parts), initial=0)
    return [bytes(whole[start:end]) for start, end in pairwise(bounds)]


class _StreamSession(_Session, trio.abc.Stream):
    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._take_in(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        await self._wait_for_output()
        data = b"".join(self._output)
        self._output.clear()
        if max_bytes is not None and len(data) > max_bytes:
            self._output.append(data[max_bytes:])
        return data[:max_bytes]


class _ChannelSession(_Session, trio.abc.Channel[bytes]):
    async def send(self, value: bytes) -> None:
        await self._take_in(value)

    async def receive(self) -> bytes:
        if not await self._wait_for_output():
            raise trio.EndOfChannel
        return self._output.popleft()
