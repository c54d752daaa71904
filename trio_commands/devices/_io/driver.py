"""The driver does what the core says, and tells the scheduler what the core knows."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import trio

from trio_commands._common.alarm import Alarm
from trio_commands._common.workarounds.wakeup import Broadcast, Wakeup
from trio_commands._processor.supervision import Handle, Supervision
from trio_commands.devices._io.ending import Ending
from trio_commands.devices._io.events import Events
from trio_commands.devices._io.logbook import Logbook
from trio_commands.devices._protocol.core import Core
from trio_commands.devices._protocol.diagnosis import shown, why_refused
from trio_commands.devices._protocol.errors import OutOfStep
from trio_commands.devices._protocol.link import CLOSED
from trio_commands.devices._protocol.vocabulary import (
    READY,
    Action,
    Cancel,
    Deliver,
    DeviceState,
    Fate,
    HangUp,
    HoldBack,
    Report,
    Settings,
    Unblock,
    Wake,
)
from trio_commands.devices._recording import Happening

UNNAMED = "device"
FOR_URGENT = "was cancelled, as its reply could be confused with an urgent request's"


class Driver:
    """Carries out the core's actions. Whoever gives the core an input must then call `act`."""

    supervision: Supervision

    def __init__(self, settings: Settings, name: str, ending: Ending) -> None:
        self.name = name
        self.ending = ending
        self.label = "" if name == UNNAMED else f"{name}: "  # What errors begin with.
        self.core = core = Core(settings, ending.bars_on_connect)
        core.reader.cutter.show = partial(shown, core)
        self.logbook = Logbook(name, core)
        self.events = Events()
        self.now = trio.lowlevel.current_clock().current_time
        self.alarm = Alarm()
        self.writer = Wakeup()
        self.changed = Broadcast()  # Woken after every input.
        self.state_changed = Broadcast()
        self.state_watchers: dict[Callable[[DeviceState], object], None] = {}
        self.on_hang_up: Callable[[HangUp], None] = lambda _: None
        self.record: Callable[[Happening, bytes | None], None] = lambda event, data: None
        self._is_acting = False

    def supervise(self, supervision: Supervision) -> None:
        self.supervision = self.logbook.supervision = supervision
        supervision.set_needs_recovery(True)

    def close(self) -> None:
        if self.core.link.phase is not CLOSED:
            self.core.close(self.now())
            self.act()
            self.events.close()

    @contextmanager
    def watching(self, watcher: Callable[[DeviceState], object]) -> Iterator[None]:
        self.state_watchers[watcher] = None
        self.state_changed.wake()  # Under Marker, somebody who waits is worth a probe.
        try:
            yield
        finally:
            del self.state_watchers[watcher]

    # What the scheduler asks about a tag. A command's `group` is a tuple of its tag.

    def is_blocked(self, group: Any) -> bool:
        """True if this tag's commands must wait, since the tag has yet to answer a request."""
        ledger, (tag,) = self.core.ledger, group
        return tag in ledger.lanes and self.refusal(group) is None

    def refusal(self, group: Any) -> OutOfStep | None:
        """The cause with which this tag's commands fail at once, if the tag is resting or stuck."""
        ledger, (tag,) = self.core.ledger, group
        is_healthy = tag not in ledger.lanes and tag not in ledger.rests
        why = None if is_healthy else why_refused(self.core, tag, self.now())
        return None if why is None else OutOfStep(why)

    # Doing what the core says

    def act(self) -> None:
        """Carry out the core's actions, and wake the tasks that have something to do.

        An action may call user code that calls `act` again. The outer call then does the new
        actions too, so that they stay in order.
        """
        core = self.core
        if core.actions and not self._is_acting:
            self._is_acting = True
            try:
                while core.actions:
                    if type(action := core.actions.popleft()) is not Wake:
                        self._do(action)
                    elif (waiter := action.entry.reply.waiter) is not None:
                        waiter.wake()
            finally:
                self._is_acting = False
        if (deadline := core.deadline) < self.alarm.rings_at:
            self.alarm.ring_by(deadline)
        if core.outbox.waiting or core.outbox.writing or core.reader.backlog is not None:
            self.writer.wake()
        if self.changed.sleepers:
            self.changed.wake()

    def _do(self, action: Action) -> None:
        match action:
            case Unblock(tag):
                self.supervision.unblock((tag,))
            case HoldBack(until):
                self.supervision.hold_back(until)
            case Deliver(event) if not self.events.put(event):
                text = "old events were dropped: read device.events faster"
                self.logbook.log(logging.WARNING, "events", text)
            case Report(_, fate, entry):
                if fate is Fate.REPLY and entry is not None and entry.request.is_probe:
                    self.supervision.settle()
                self.logbook.received(action, self.now())
            case Cancel(entry) if isinstance(entry.reply.command, Handle):
                entry.reply.command.cancel(FOR_URGENT)
            case HangUp():
                self.on_hang_up(action)
            case DeviceState():
                self._announce(action)

    def _announce(self, state: DeviceState) -> None:
        self.supervision.set_needs_recovery(state is not READY)
        self.logbook.state_changed(state, self.now())
        self.state_changed.wake()
        for watcher in list(self.state_watchers):
            watcher(state)
