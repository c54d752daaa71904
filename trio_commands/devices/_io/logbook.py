"""Telling logs and observers what happens on the wire."""

from __future__ import annotations

import logging
from collections.abc import Hashable
from typing import Any

import trio

from trio_commands._common.errors import log_briefly
from trio_commands._common.events import Event, EventKind, Traffic, new_id
from trio_commands._processor.supervision import Supervision
from trio_commands.devices._protocol.core import Core
from trio_commands.devices._protocol.diagnosis import shown
from trio_commands.devices._protocol.entries import Entry
from trio_commands.devices._protocol.vocabulary import DeviceState, Fate, Report

logger = logging.getLogger("trio_commands.devices")
wire_logger = logging.getLogger("trio_commands.devices.wire")
MOST_BYTES_LOGGED = 4096
# After this many seconds with no message of a kind, the count for that kind starts again.
QUIET_SPELL = 600.0
_WELCOME = {Fate.REPLY, Fate.EVENT, Fate.ECHO}
_LEVELS = {
    Fate.LATE: logging.INFO,
    Fate.UNCLAIMED: logging.INFO,
    Fate.STALE: logging.INFO,
    Fate.BEFORE_MARKER: logging.INFO,
    Fate.UNCONFIRMED: logging.INFO,
    Fate.UNFINISHED: logging.INFO,
}


class Logbook:
    supervision: Supervision

    def __init__(self, name: str, core: Core) -> None:
        self._name = name
        self._core = core
        self._repeats: dict[Hashable, tuple[int, float]] = {}

    def log(
        self, level: int, kind: Hashable, text: str, error: BaseException | None = None
    ) -> None:
        """Log the first, second, fourth, eighth... message of a kind."""
        if (count := self._count((kind, level), trio.current_time())).bit_count() == 1:
            self._write(level, text, count, error)

    def is_watched(self) -> bool:
        """Whether anybody wants to hear of all the traffic."""
        return bool(self.supervision.observers) or wire_logger.isEnabledFor(logging.DEBUG)

    def sent(self, entry: Entry, now: float) -> None:
        data = entry.request.data
        wire_logger.debug("%s: sent %s", self._name, _Bytes(data))
        self._emit(EventKind.SENT, entry, now, Traffic(data))

    def received(self, report: Report, now: float) -> None:
        data, fate, entry, error = report
        if fate in _WELCOME:
            wire_logger.debug("%s: received %s, %s", self._name, _Bytes(data), fate.value)
            self._emit(EventKind.RECEIVED, entry, now, Traffic(data, fate.value))
            return
        if self.is_watched():
            wire_logger.debug("%s: discarded %s: %s", self._name, _Bytes(data), fate.value)
            self._emit(EventKind.DISCARDED, entry, now, Traffic(data, fate.value))
        level = _LEVELS.get(fate, logging.WARNING) if error is None else logging.ERROR
        if (count := self._count((fate, level), now)).bit_count() == 1:
            text = f"discarded {shown(self._core, data)}, as {fate.value}"
            self._write(level, text, count, error)

    def state_changed(self, state: DeviceState, now: float) -> None:
        wire_logger.debug("%s: %s", self._name, state.name)
        self._emit(EventKind.DEVICE_STATE, None, now, state)

    def _count(self, kind: Hashable, now: float) -> int:
        count, last_at = self._repeats.get(kind, (0, now))
        count = 1 if now - last_at > QUIET_SPELL else count + 1
        self._repeats[kind] = count, now
        return count

    def _write(self, level: int, text: str, count: int, error: BaseException | None) -> None:
        tally = f" ({count} like this so far)" if count > 2 else ""
        if error is None or level >= logging.ERROR:
            logger.log(level, "%s: %s%s", self._name, text, tally, exc_info=error)
        else:
            log_briefly(logger, level, f"{self._name}: {text}{tally}", error)

    def _emit(self, kind: EventKind, entry: Entry | None, now: float, detail: Any) -> None:
        if self.supervision.observers:
            command = None if entry is None else entry.reply.command
            parent_id = None if command is None else command.id
            self.supervision.emit(Event(kind, new_id(), parent_id, self._name, 0, now, detail))


class _Bytes:
    """Bytes for a log message, which are formatted only if the message is really written."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __str__(self) -> str:
        more = len(self._data) - MOST_BYTES_LOGGED
        return repr(self._data[:MOST_BYTES_LOGGED]) + (f" and {more} more" if more > 0 else "")
