"""The link knows what state the connection is in, and what is due before requests may use it.

Each connection goes through the same steps. The device is READY only after the last:

    connect   listen for `gap`   get back in step   on_connect   probe, under Marker
              |                  |                               |
              what comes now     a gateway may still bring       another process may
              is from before     the replies that were owed      have left a reply

A reset starts the last three steps again, on the same connection. Both begin a new *session*, so
an exchange or an `on_connect` can tell that the device it was talking to has gone.

What the device says before our first write is its *greeting*. The link keeps that for `on_connect`.

Under `Tagged()` no old reply can pass for a new one, so listening takes no time, unless the device
has `is_reset`.

A write is *cut* if only a part of it went out. The device would join the next write to that half,
so in the phase CUT nothing is written. `Core._note_cut` says which devices connect again instead.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from math import inf

from trio_commands.devices._protocol.dead_peers import SILENT_TIMEOUTS, SilentTimeouts
from trio_commands.devices._protocol.entries import OVER, DebtKind, Entry
from trio_commands.devices._protocol.ledger import Ledger
from trio_commands.devices._protocol.vocabulary import READY, DeviceState, HangUp, Settings

MOST_GREETING = 64
CUT_WRITE = (
    "a write was cut short, so the device may hold half a request. "
    "Clear it and call device.assume_in_sync()"
)
AFTER_CUT = HangUp("a write was cut short, so we hung up", at_once=True, failed_a_request=True)
TO_RESYNC = HangUp("the connection was dropped to resync", at_once=True)
DEAD_PEER = HangUp(f"the device was silent through {SILENT_TIMEOUTS} timeouts")


class LinkPhase(enum.Enum):
    DOWN = enum.auto()
    LISTENING = enum.auto()
    OPEN = enum.auto()
    LEAVING = enum.auto()  # The connection is dropped once the accepted writes have ended.
    CUT = enum.auto()  # The device may hold half a request, so nothing more may be written.
    CLOSED = enum.auto()


DOWN, LISTENING, OPEN, LEAVING, CUT, CLOSED = LinkPhase
_MOVES = {
    DOWN: {LISTENING, CLOSED},
    LISTENING: {OPEN, LEAVING, DOWN, CLOSED},
    OPEN: {LEAVING, CUT, DOWN, CLOSED},
    LEAVING: {CUT, DOWN, CLOSED},
    CUT: {DOWN, CLOSED},
    CLOSED: set(),
}
_STATES = {CUT: DeviceState.OUT_OF_STEP, CLOSED: DeviceState.CLOSED}


class Link:
    def __init__(self, settings: Settings, is_closing: Callable[[], bool]) -> None:
        self.phase = DOWN
        self.outage = "it has not connected yet"  # Why the phase is not OPEN.
        self.leaving = TO_RESYNC  # Why the phase is LEAVING.
        self.deadline = inf  # When listening ends.
        self.session = self.resets = 0
        self.has_answered = False  # Whether any write on this connection has had a reply.
        self.needs_on_connect = self.needs_probe = False
        self.is_closing = is_closing
        self.may_hold_half = False  # A write was cut, and no probe has been answered since.
        self.greeting: list[tuple[int, bytes]] = []  # Frames, with their positions.
        # Whether `on_connect` has listened for a greeting on this connection.
        self.was_greeting_wanted = False
        self._settings = settings
        self._has_marker = settings.policy.probe is not None
        # None except on TCP, where a new connection can cure a silence.
        self._silent_timeouts: SilentTimeouts | None = None

    def state(self, ledger: Ledger, writing: Entry | None) -> DeviceState:
        if self.phase is not OPEN:
            return _STATES.get(self.phase, DeviceState.CONNECTING)
        if ledger.debts and ledger.is_out_of_step:
            is_first_probe = self.needs_probe and ledger.lanes[None][0].owes(DebtKind.PROBE)
            return DeviceState.CONNECTING if is_first_probe else DeviceState.OUT_OF_STEP
        if self.needs_on_connect or self.needs_probe:
            return DeviceState.CONNECTING
        if writing is not None and writing.is_abandoned:  # That write may yet be cut.
            return DeviceState.OUT_OF_STEP
        return READY

    # The connection

    def connect(self, now: float, *, may_be_dead: bool) -> None:
        self._move(LISTENING)
        self.deadline = now + (self._settings.gap if self._settings.minds_old_bytes else 0)
        self.has_answered = self.was_greeting_wanted = False
        self.needs_on_connect, self.needs_probe = self._settings.has_on_connect, self._has_marker
        self._silent_timeouts = SilentTimeouts() if may_be_dead else None

    def on_timer(self, now: float) -> None:
        if now >= self.deadline:
            self._move(OPEN)

    def leave(self, why: HangUp) -> None:
        if self.phase in (LISTENING, OPEN):
            self._move(LEAVING)
            self.leaving = why

    def hang_up(self, why: str) -> None:
        """The connection has ended. The phase CUT stays, as a gateway may keep the half request."""
        if self.phase is not CUT:
            self._move(DOWN)
            self.outage = why

    def note_failed_connect(self, why: str) -> None:
        self.outage = why

    def cut(self) -> None:
        self._move(CUT)
        self.outage = CUT_WRITE

    def note_half_request(self) -> None:
        self.may_hold_half = True

    def end_cut(self) -> None:
        self._move(DOWN)

    def close(self) -> None:
        self._move(CLOSED)

    def seems_dead_after(self, timed_out: Entry, heard_at: float, now: float) -> bool:
        timeouts = self._silent_timeouts
        return timeouts is not None and timeouts.add(timed_out.made_at, heard_at, now)

    def _move(self, phase: LinkPhase) -> None:
        assert phase in _MOVES[self.phase], f"{self.phase} cannot become {phase}"
        self.session += phase in (DOWN, CUT, CLOSED)
        self.phase, self.deadline = phase, inf

    # Setting up

    @property
    def awaits_on_connect(self) -> bool:
        """Once the device is closing, `on_connect` does not start: it could undo `on_close`."""
        return self.needs_on_connect and not self.is_closing()

    def reset(self) -> None:
        self.session += 1
        self.resets += 1
        self.needs_on_connect = self._settings.has_on_connect

    def note_on_connect_ran(self) -> None:
        self.needs_on_connect = False

    def require_probe(self) -> None:
        self.needs_probe = self._has_marker

    def note_answer(self, entry: Entry, *, has_written: bool) -> None:
        """A frame has answered `entry`. A probe's reply shows that the device is in step.

        If `on_connect` has yet to run, another probe is still due after it.
        """
        self.has_answered |= has_written
        if entry.request.is_probe and entry.stage is OVER:
            self.needs_probe &= self.awaits_on_connect
            self.may_hold_half = False

    def assume_in_sync(self) -> None:
        self.needs_probe = self.may_hold_half = False

    # The greeting

    def keep_greeting(self, start: int, frame: bytes) -> bool:
        """Keep a frame for `on_connect`. False if no `on_connect` is due, or too many are kept."""
        if is_kept := self.needs_on_connect and len(self.greeting) < MOST_GREETING:
            self.greeting.append((start, frame))
        return is_kept

    def take_greeting(self, *, for_on_connect: bool = False) -> list[tuple[int, bytes]]:
        self.was_greeting_wanted |= for_on_connect
        greeting, self.greeting = self.greeting, []
        return greeting
