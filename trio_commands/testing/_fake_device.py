"""A peer in memory, which can be told to misbehave."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from typing import Any

import trio
from trio.lowlevel import RunVar

from trio_commands._common.callables import check_callable, check_plain
from trio_commands._common.quantities import check_flag
from trio_commands.devices import Datagrams, FrameTest, Framing
from trio_commands.devices._io.serial import opening_device
from trio_commands.devices._protocol.framing import check_bytes
from trio_commands.testing._fake_wire import (
    Backend,
    ChannelConnection,
    Connection,
    StreamConnection,
)
from trio_commands.testing._faults import Deaf, Fault, check_fault
from trio_commands.testing._peers import Model, Peer
from trio_commands.testing._replay import Replay


class Overseer:
    """Sees every request to every fake of a Trio run. A trial is one; this one does nothing."""

    def fault_for(self, fake: FakeDevice) -> Fault | None:
        """For a request that no queued fault is meant for."""
        return None

    def note_request(self, fake: FakeDevice, request: bytes, fault: Fault | None) -> None:
        """Called before the request is carried out."""


overseer = RunVar("overseer", default=Overseer())


class FakeDevice:
    r"""A peer in memory. Give its `connect` to `open_device`::

        meter = FakeDevice({b"volts?": b"12.0"}.get, Delimited(b"\n"))
        meter.inject(Delay(1.5))

    Args:
        respond: Called with each request as it arrives. It returns a frame, a list of frames, or
            None for no reply. If it is async, the next request waits for it.
        framing: The peer's own, so it decodes what the driver encodes.
        name: What the story of a failure calls it. By default, the name of the device that
            opened it last.
        echo: Whether all that is written to it comes straight back.
        gateway: Whether late replies come on the next connection, as from a gateway or a serial
            port. Otherwise they end with their own.

    Attributes:
        received: Every request so far.
    """

    def __init__(
        self,
        respond: Callable[[bytes], Any],
        framing: Framing,
        *,
        name: str | None = None,
        echo: bool = False,
        gateway: bool = False,
    ) -> None:
        check_callable("respond", respond)
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not {name!r}")
        self.received: list[bytes] = []
        self._name = name
        self._opened_by: str | None = None
        self._peer: Peer = Model(respond, framing)
        self._echo = check_flag("echo", echo)
        self._is_gateway = check_flag("gateway", gateway)
        self._faults: deque[tuple[Fault | None, FrameTest | None]] = deque()
        self._newest: Connection | None = None
        self._connections: list[Connection] = []  # Those that a power cut may still affect.
        self._unread: list[bytes] = []
        self._is_powered = True

    @property
    def name(self) -> str | None:
        """The name that it was given, or else that of the device that opened it last, if any."""
        return self._name or self._opened_by

    @staticmethod
    def replaying(
        path: str | os.PathLike[str],
        *,
        name: str | None = None,
        ids: slice | None = None,
        otherwise: Callable[[bytes], Any] | None = None,
    ) -> FakeDevice:
        """A fake device that does what a real one did while `open_device(record=path)` ran.

        A request gets the bytes that followed it in the recording, with the same delays, and so
        does a new connection. Asked again, it gets the next that were recorded, and the last
        repeat. `received`, `when`, `ids` and `otherwise` see a request as it was on the wire.

        Args:
            path: The file. Every recording in it is used.
            name: As for `FakeDevice`.
            ids: Which bytes of a request differ from run to run, such as `slice(0, 2)` for Modbus
                TCP. They are ignored in matching, and copied from a request into its reply.
            otherwise: Called with a request that was not recorded. It returns the bytes to send,
                or None. Without it, such a request is like a `respond` that raises `LookupError`.

        Raises:
            OSError: The file cannot be read.
            TypeError: An argument has the wrong type.
            ValueError: A line is bad, or a recording was made with `concurrency` above 1.
        """
        if ids is not None and not isinstance(ids, slice):
            raise TypeError(f"ids must be a slice, such as slice(0, 2), not {ids!r}")
        if otherwise is not None:
            check_callable("otherwise", otherwise)
        fake = FakeDevice(bytes, Datagrams(), name=name)  # The recording replaces these two.
        fake._peer = Replay(path, ids or slice(0), otherwise)
        return fake

    async def connect(self) -> Any:
        """A new connection. Without `gateway`, replies to an older one never reach it.

        Returns:
            A `trio.abc.Stream` or, with `Datagrams`, a `trio.abc.Channel`.

        Raises:
            ConnectionRefusedError: It is powered off.
        """
        await trio.lowlevel.checkpoint()
        if not self._is_powered:
            raise ConnectionRefusedError("the fake device is powered off")
        self._opened_by = opening_device.get()
        backend = self._shared_backend() or Backend(self._peer)
        kind = ChannelConnection if self._peer.has_datagrams else StreamConnection
        self._newest = connection = kind(backend, self._admit, echo=self._echo)
        self._connections = [*(each for each in self._connections if each.is_live), connection]
        backend.serve(connection)
        while self._unread:
            connection.put(self._unread.pop(0))
        return connection

    def inject(self, fault: Fault | None, *, when: FrameTest | None = None) -> None:
        """Queue a fault. Each request takes the first that is meant for it.

        Args:
            fault: What is to happen to the request or its reply, or None for nothing.
            when: A test of the request. By default, the fault is meant for any.

        Raises:
            TypeError: `fault` is not a fault, or `when` is not a plain function.
        """
        if when is not None:
            check_plain("when", when)
        self._faults.append((check_fault(fault), when))

    def emit(self, frame: bytes) -> None:
        """Send a frame that nobody asked for. With no connection, it is lost.

        Args:
            frame: It is encoded by the framing.
        """
        data = self._peer.encode(frame)
        if self._newest is not None:
            self._newest.put(data)

    def emit_bytes(self, data: bytes) -> None:
        """Send bytes as they are. With no connection they wait for the next, as in a serial port.

        Args:
            data: Noise, half a frame, or anything else.
        """
        data = check_bytes("data", data)
        if self._newest is not None and self._newest.is_open:
            self._newest.put(data)
        else:
            self._unread.append(data)

    def power_off(self) -> None:
        """Break all connections, forget all work, and refuse to connect until `power_on`."""
        self._is_powered = False
        for connection in self._connections:
            if connection.is_open:
                connection.end(trio.BrokenResourceError("the fake device was powered off"))
        for connection in self._connections:
            connection.backend.stop()

    def power_on(self) -> None:
        """Accept connections again."""
        self._is_powered = True

    def _shared_backend(self) -> Backend | None:
        """A gateway's. One from an earlier Trio run will not do, as its times mean nothing now."""
        if not self._is_gateway or self._newest is None:
            return None
        backend = self._newest.backend
        return backend if backend.clock is trio.lowlevel.current_clock() else None

    def _admit(self, request: bytes) -> Fault | None:
        fault = self._fault_for(request)
        overseer.get().note_request(self, request, fault)
        if not isinstance(fault, Deaf):
            self.received.append(request)
        return fault

    def _fault_for(self, request: bytes) -> Fault | None:
        for number, (fault, when) in enumerate(self._faults):
            if when is None or when(request):
                del self._faults[number]
                return fault
        return overseer.get().fault_for(self)
