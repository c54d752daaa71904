"""A peer in memory, which can be told to misbehave."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NamedTuple

import trio
from trio.testing import MemoryReceiveStream

from trio_commands._common.callables import call_user, check_callable
from trio_commands._common.errors import is_cancellation
from trio_commands.devices import Framing
from trio_commands.testing._faults import Delay, Disconnect, Drop, Fault, Split
from trio_commands.testing._guest import report_crash


class FakeDevice:
    """Answers each request with `respond(request)`: a frame, a list of frames, or None.

    `framing` is the peer's own, so it decodes what the driver encodes. `respond` may be async.
    """

    def __init__(self, respond: Callable[[bytes], Any], framing: Framing) -> None:
        check_callable("respond", respond)
        self.received: list[bytes] = []
        self._respond = respond
        self._framing = framing
        self._faults: deque[Fault | None] = deque()
        self._session: _Session | None = None

    async def connect(self) -> trio.abc.Stream:
        """A new connection, which is a new session: replies to an older one never reach it."""
        await trio.lowlevel.checkpoint()
        self._session = _Session(self)
        return self._session

    def inject(self, fault: Fault | None) -> None:
        """Queue a fault, or None for no fault. Each request takes one."""
        if fault is not None and not isinstance(fault, Fault):
            raise TypeError(
                f"a fault is Delay(s), Drop(), Split(at, s), Disconnect() or None, not {fault!r}"
            )
        self._faults.append(fault)

    def emit(self, frame: bytes) -> None:
        """Send a frame that nobody asked for. With no connection, it is lost."""
        data = self._framing.encode(frame)
        if self._session is not None:
            self._session.put(data)


class _Request(NamedTuple):
    frame: bytes
    fault: Fault | None
    arrived_at: float


class _Session(trio.abc.Stream):
    """The driver's end of one connection.

    `connect()` is given no nursery, so a system task answers, and lives only while there is work.
    """

    def __init__(self, device: FakeDevice) -> None:
        self._device = device
        self._decoder = device._framing.decoder()
        self._requests: deque[_Request] = deque()
        self._output = MemoryReceiveStream()
        self._held: list[bytes] | None = None  # Events, which must not land inside a split reply.
        self._answering: trio.CancelScope | None = None
        self._ending: Exception | None = None
        self._crash: BaseException | None = None

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await trio.lowlevel.checkpoint()
        if self._ending is not None:
            raise self._ending.with_traceback(None)
        device = self._device
        for frame in self._decoder.feed(bytes(data)):
            device.received.append(frame)
            fault = device._faults.popleft() if device._faults else None
            self._requests.append(_Request(frame, fault, trio.current_time()))
        if self._requests and self._answering is None:
            self._answering = scope = trio.CancelScope()
            trio.lowlevel.spawn_system_task(self._answer_all, scope, context=copy_context())

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        data = await self._output.receive_some(max_bytes)
        if not data and self._crash is not None:
            raise trio.BrokenResourceError(f"respond() raised {self._crash!r}") from self._crash
        return data

    async def aclose(self) -> None:
        self._end(trio.ClosedResourceError("this connection was closed"))
        await self._output.aclose()

    def put(self, data: bytes) -> None:
        if self._held is not None:
            self._held.append(data)
        elif self._ending is None and data:
            self._output.put_data(data)

    def _end(self, ending: Exception) -> None:
        self._ending = ending
        self._output.put_eof()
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
                self._end(trio.BrokenResourceError("the fake device's respond() raised"))
        self._answering = None

    async def _answer(self, request: bytes, fault: Fault | None, arrived_at: float) -> None:
        reply = await call_user(self._device._respond, request)
        frames = [] if reply is None else reply if isinstance(reply, (list, tuple)) else [reply]
        data = b"".join(map(self._device._framing.encode, frames))
        match fault:
            case Drop():
                return
            case Disconnect():
                self._end(trio.BrokenResourceError("the fake device hung up"))
            case Delay(seconds):
                await trio.sleep_until(arrived_at + seconds)
            case Split(at, seconds):
                self.put(data[:at])
                self._held = []
                await trio.sleep(seconds)
                data = data[at:] + b"".join(self._held)
                self._held = None
        self.put(data)
