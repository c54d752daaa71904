"""What becomes of the bytes that arrive: a reply, an event, or a line in the log. No I/O here."""

from __future__ import annotations

import logging

import trio

from trio_commands.devices._framing import Framing, preview
from trio_commands.devices._ledger import FrameTest, Ledger, Reply

logger = logging.getLogger("trio_commands.devices")
MAX_EVENTS = 1024
LONG_FRAME = 256


class Events:
    """The newest events. A reader that is slow, or absent, never stalls the replies."""

    def __init__(self) -> None:
        self._send, self.channel = trio.open_memory_channel[bytes](MAX_EVENTS)
        self.dropped = 0

    def put(self, frame: bytes) -> None:
        try:
            self._send.send_nowait(frame)
        except trio.BrokenResourceError:  # The user closed the channel, and wants no more.
            pass
        except trio.WouldBlock:
            self.channel.receive_nowait()
            self._send.send_nowait(frame)
            self.dropped += 1
            if self.dropped.bit_count() == 1:  # Ever more rarely, or a flood would fill the log.
                logger.warning("%d old events dropped: read device.events faster", self.dropped)

    def close(self) -> None:
        self._send.close()


class Intake:
    def __init__(self, framing: Framing, is_event: FrameTest | None) -> None:
        self.ledger = Ledger()
        self.events = Events()
        self.prompt: bytes | None = None
        self.unfinished_since: float | None = None
        self._framing = framing
        self._is_event = is_event
        self._decoder = framing.decoder()
        self._is_in_long_frame = False
        self._count = 0

    @property
    def is_in_mid_frame(self) -> bool:
        return bool(self._decoder.pending)

    def expect(self, reply: Reply, now: float) -> None:
        """Enter a reply. A frame that has begun already cannot be part of it."""
        has_begun = self.unfinished_since is not None and self.is_in_mid_frame
        self.ledger.expect(reply, self._count + has_begun, now)

    def restart(self) -> None:
        """Forget an unfinished frame."""
        self._decoder = self._framing.decoder()
        self._is_in_long_frame, self.unfinished_since = False, None

    def feed(self, data: bytes, now: float) -> None:
        count = self._count
        for frame in self._decoder.feed(data):
            self._sort(self._after_prompt(frame) if self.prompt else frame)
        if self._count == count and self._is_in_long_frame:
            return  # Copying it once for each of its pieces would be quadratic.
        pending = self._decoder.pending
        self._is_in_long_frame = len(pending) > LONG_FRAME
        if not pending:
            self.unfinished_since = None
        elif self.prompt and (rest := self._after_prompt(pending)) != pending:
            self.restart()
            self.feed(rest, now)
        elif self._count != count or self.unfinished_since is None:
            self.unfinished_since = now

    def _after_prompt(self, data: bytes) -> bytes:
        """Deliver the prompt, if `data` starts with it, and return the rest."""
        assert self.prompt
        if not (
            data.startswith(self.prompt) and self.ledger.route_prompt(self.prompt, self._count)
        ):
            return data
        self._count += 1
        return data.removeprefix(self.prompt)

    def _sort(self, frame: bytes) -> None:
        number = self._count
        self._count += 1
        try:
            is_event = self._is_event is not None and bool(self._is_event(frame))
            reply = self.ledger.route(frame, number, is_event)
        except Exception as error:  # The frame counts for nothing, so what was owed still is.
            if not self.ledger.fail(error):
                logger.exception("dropped %s, since a test of it raised", preview(frame))
            return
        if reply is None and is_event:
            self.events.put(frame)
        elif reply is None:
            log_stray(frame)
        elif reply.owner is None:
            log_unwanted(frame)


def log_unwanted(frame: bytes) -> None:
    logger.info("discarded %s, whose request was cut short", preview(frame))


def log_stray(frame: bytes) -> None:
    logger.warning("dropped %s, which answers no request and is no event", preview(frame))
