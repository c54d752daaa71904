"""The connections of a fake device, and what works behind them.

::

    write ──> Connection ──> requests ──> Backend ──> respond, at once and in order
    read  <── Connection <── what is due <── Backend's schedule <── replies, as faults leave them

A backend carries out what it was sent even after the connection has ended, as a device does. Each
connection has a backend of its own, so late replies end with their connection. Behind a gateway
all connections share one backend, and what is due goes to the newest.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from math import inf
from typing import Any, NamedTuple

import trio

from trio_commands._common.callables import is_awaitable
from trio_commands._common.calling import call_user
from trio_commands._common.errors import is_cancellation
from trio_commands._common.workarounds.wakeup import Broadcast
from trio_commands.testing._faults import Deaf, Delay, Fault
from trio_commands.testing._guest import report_crash
from trio_commands.testing._peers import Peer
from trio_commands.testing._replies import Schedule, spoiled

Admit = Callable[[bytes], Fault | None]  # Told of each request, it says what happens to it.


class _Request(NamedTuple):
    frame: bytes
    fault: Fault | None
    arrived_at: float


class Backend:
    """Carries out requests one at a time, and holds their replies until they are due."""

    connection: Connection  # The newest.

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.clock = trio.lowlevel.current_clock()
        self.schedule = Schedule()
        self.changed = Broadcast()
        self._requests: deque[_Request] = deque()
        self._responding: trio.CancelScope | None = None

    @property
    def is_busy(self) -> bool:
        return self._responding is not None

    def serve(self, connection: Connection) -> None:
        """Send to this connection from now on. A hang-up that is to come was for the last one."""
        self.connection = connection
        self.schedule.forget_hang_ups()
        self.schedule.add_reply(self.peer.greet(), self.clock.current_time(), -inf)

    def take(self, frame: bytes, fault: Fault | None) -> None:
        self._requests.append(_Request(frame, fault, self.clock.current_time()))
        self._carry_out()

    def stop(self) -> None:
        """Forget all work and all replies, as at a power cut."""
        self.schedule = Schedule()
        self._requests.clear()
        if self._responding is not None:
            self._responding.cancel()

    def _carry_out(self) -> None:
        """`connect()` is given no nursery, so an async `respond` is awaited in a system task."""
        while self._requests and self._responding is None:
            request = self._requests.popleft()
            if is_awaitable(result := self.peer.respond(request.frame)):
                self._responding = trio.CancelScope()
                trio.lowlevel.spawn_system_task(
                    self._finish, request, result, self._responding, context=copy_context()
                )
            else:
                self._reply(request, result)

    async def _finish(
        self, request: _Request, work: Awaitable[Any], scope: trio.CancelScope
    ) -> None:
        try:
            with scope:
                result = await call_user(lambda: work)
                if not scope.cancel_called:
                    self._reply(request, result)
            self._responding = None
            self._carry_out()
        except BaseException as error:  # `pytest.fail` too, or Trio would blame itself.
            self._responding = None
            if is_cancellation(error):
                raise
            self.connection.crash(error)

    def _reply(self, request: _Request, result: Any) -> None:
        reply = spoiled(self.peer.reply_from(result), request.fault, self.peer.spacing)
        delay = request.fault.seconds if isinstance(request.fault, Delay) else 0
        self.schedule.add_reply(reply, self.clock.current_time(), request.arrived_at + delay)
        self.changed.wake()


class Connection(trio.abc.AsyncResource):
    """The driver's end of one connection."""

    def __init__(self, backend: Backend, admit: Admit, *, echo: bool) -> None:
        self.backend = backend
        self._admit = admit
        self._echo = echo
        self._cut = backend.peer.new_cutter()
        self._output: deque[bytes] = deque()
        self._ending: Exception | None = None
        self._crash: BaseException | None = None

    @property
    def is_open(self) -> bool:
        self._catch_up()
        return self._ending is None

    @property
    def is_live(self) -> bool:
        return self.is_open or self.backend.is_busy

    async def aclose(self) -> None:
        self.end(trio.ClosedResourceError("this connection was closed"))
        await trio.lowlevel.checkpoint()

    def put(self, data: bytes) -> None:
        if self.is_open:
            self.backend.schedule.add_event(data, self.backend.clock.current_time())
            self.backend.changed.wake()

    def end(self, ending: Exception) -> None:
        self._catch_up()
        self._ending = ending
        self.backend.changed.wake()

    def crash(self, error: BaseException) -> None:
        report_crash(error)  # A driver would take it for a lost connection, and go on.
        self._crash = error
        if self.is_open:
            self.end(trio.BrokenResourceError(f"the fake device raised {error!r}"))
        self.backend.stop()

    @property
    def _next_at(self) -> float:
        is_served = self._ending is None and self.backend.connection is self
        return self.backend.schedule.next_at if is_served else inf

    def _catch_up(self) -> None:
        while self._next_at <= self.backend.clock.current_time():
            chunk = self.backend.schedule.take()
            if chunk.hangs_up:
                self._ending = trio.BrokenResourceError("the fake device hung up")
                self.backend.changed.wake()
            elif chunk.data or self.backend.peer.has_datagrams:
                self._output.append(chunk.data)

    async def _take_in(self, data: bytes) -> None:
        await trio.lowlevel.checkpoint()
        self._catch_up()
        if self._ending is not None:
            raise self._ending.with_traceback(None)
        if self._echo:
            self.put(data)
        frames = self._cut(data)
        try:
            for frame in frames:
                if not isinstance(fault := self._admit(frame), Deaf):
                    self.backend.take(frame, fault)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # `pytest.fail` too, and Hypothesis stopping an example.
            self.crash(error)

    async def _wait_for_output(self) -> bool:
        """False at the end."""
        await trio.lowlevel.checkpoint()
        while self.is_open and not self._output:
            with trio.move_on_at(self._next_at):
                await self.backend.changed.wait()
        if isinstance(self._ending, trio.ClosedResourceError):
            raise self._ending.with_traceback(None)
        if not self._output and self._crash is not None:
            why = f"the fake device raised {self._crash!r}"
            raise trio.BrokenResourceError(why) from self._crash
        return bool(self._output)


class StreamConnection(Connection, trio.abc.Stream):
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


class ChannelConnection(Connection, trio.abc.Channel[bytes]):
    async def send(self, value: bytes) -> None:
        await self._take_in(value)

    async def receive(self) -> bytes:
        if not await self._wait_for_output():
            raise trio.EndOfChannel
        return self._output.popleft()
