"""What a fake device makes of the bytes that it is sent."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from trio_commands.devices import Datagrams, Framing
from trio_commands.devices._protocol.framing import cutter_for
from trio_commands.testing._replies import Chunk

Cut = Callable[[bytes], list[bytes]]


class Peer(Protocol):
    """A model of a device, or a recording of one. It knows nothing of connections or faults."""

    has_datagrams: bool
    spacing: float  # The pause that keeps two frames apart.

    def new_cutter(self) -> Cut:
        """For one connection: given a write, it returns the requests that are now whole."""

    def greet(self) -> list[Chunk]:
        """What a new connection is sent."""

    def respond(self, request: bytes) -> Any:
        """Carry out a request. The result may have to be awaited."""

    def reply_from(self, result: Any) -> list[Chunk]:
        """The result of `respond`, as it goes on the wire."""

    def encode(self, frame: bytes) -> bytes:
        """An event, as it goes on the wire."""


class Model:
    """The user's `respond`, behind a framing."""

    def __init__(self, respond: Callable[[bytes], Any], framing: Framing) -> None:
        cutter = cutter_for(framing)
        self.has_datagrams = isinstance(framing, Datagrams)
        self.spacing = 2 * cutter.spacing
        self._joins_frames = not (self.has_datagrams or self.spacing)
        self._respond = respond
        self._framing = framing

    def new_cutter(self) -> Cut:
        def cut(data: bytes) -> list[bytes]:
            frames = list(cutter.feed(data))
            if cutter.spacing:  # A silence follows each write.
                frames += [frame for _, frame, _ in filter(None, cutter.after_silence())]
            return frames

        cutter = cutter_for(self._framing)
        return cut

    def greet(self) -> list[Chunk]:
        return []

    def respond(self, request: bytes) -> Any:
        return self._respond(request)

    def reply_from(self, result: Any) -> list[Chunk]:
        frames = [] if result is None else result if isinstance(result, (list, tuple)) else [result]
        parts = [self.encode(frame) for frame in frames]
        if self._joins_frames:
            parts = [b"".join(parts)]
        return [Chunk(self.spacing if number else 0, part) for number, part in enumerate(parts)]

    def encode(self, frame: bytes) -> bytes:
        return self._framing.encode(frame)
