"""The last look at a message, just before it is written.

A message can wait a long time for its turn, and may be wrong to write by then. An urgent write
may have overtaken it:

    calls    OUTP ON    OUTP OFF, urgent
    wire     ..busy.....OUTP OFF..............OUTP ON     this would undo the stop

Or the instrument may have restarted, and would answer with 0 A. The processor's halt does not
cover that, since a halt lets read-only queries through, and `on_connect` too.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from trio_commands import CommandCancelled, CommandOptions, Halted, current_command
from trio_commands.devices import Device, DeviceState
from trio_commands.scpi._messages import Message

logger = logging.getLogger("trio_commands.scpi")
RESTARTED = (
    "the connection was lost, so the instrument may have restarted and lost its settings. Give "
    "open_instrument an on_connect that restores them, or call device.processor.clear_halt()"
)
SET_UP_AGAIN = (
    "the connection was lost, so the instrument may have restarted. "
    "on_connect has run again, but any setting that it does not make may be lost"
)
OVERTAKEN = "nothing was sent, since an urgent write came after this one, which could undo it"
WAITS_FOR_CLEAR_HALT = "on_connect may switch an output on, so it waits for clear_halt()"


class Interlock:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._processor = device.processor
        # Messages are numbered in the order of their calls. A stop is an urgent write.
        self._last_call = self._last_stop = 0
        self._has_settings = False  # A command may have been written.
        self._was_set_up = False  # If so, `on_connect` runs again only for a new connection.
        self._stop_watching_halt: Callable[[], None] | None = None  # Set during a restart's halt.

    # For each message

    def admit(self, message: Message, options: CommandOptions) -> Callable[[], None]:
        """Call this as a message is given. Call the result just before that is written."""

        def check() -> None:
            if _is_in_urgent_command():
                self._note_urgent(message, number)
            elif self._device.state is not DeviceState.CONNECTING:
                self._check_ordinary(message, number)
            elif not message.asks_identity:  # Only `on_connect` writes in this state.
                self.refuse_set_up_if_halted()
            self._has_settings |= message.has_command

        number = self._last_call = self._last_call + 1
        if options.get("urgent") or _is_in_urgent_command():
            self._note_urgent(message, number)  # It counts even if it never reaches the wire.
        return check

    def _note_urgent(self, message: Message, number: int) -> None:
        if message.has_command:
            self._last_stop = max(self._last_stop, number)

    def _check_ordinary(self, message: Message, number: int) -> None:
        if self._stop_watching_halt is not None:
            raise Halted(f"{self._processor.name}: {RESTARTED}", current_command())
        if message.has_command and number < self._last_stop:
            raise CommandCancelled(f"{self._processor.name}: {OVERTAKEN}", current_command())

    # For each connection

    def refuse_set_up_if_halted(self) -> None:
        """The device tries `on_connect` again after it has failed."""
        if self._processor.statistics().halted:
            raise Halted(WAITS_FOR_CLEAR_HALT)

    def note_settings_restored(self) -> None:
        self.refuse_set_up_if_halted()  # The user's function may have swallowed a refusal.
        if self._was_set_up:
            logger.warning("%s: %s", self._processor.name, SET_UP_AGAIN)
        self.note_set_up()

    def note_set_up(self) -> None:
        self._was_set_up = True

    def halt_if_settings_may_be_lost(self) -> None:
        """One restart is one halt, however many tries it then takes to learn the identity."""
        if self._was_set_up and self._has_settings:
            self._processor.halt(RESTARTED)
            if self._stop_watching_halt is None:
                self._stop_watching_halt = self._processor.add_observer(self._watch_halt)
            logger.warning("%s: %s", self._processor.name, RESTARTED)
        self._was_set_up = False

    def _watch_halt(self, _event: object) -> None:
        """Once this halt is cleared, a later one is the operator's, and lets reads pass."""
        if self._stop_watching_halt is not None and not self._processor.statistics().halted:
            self._stop_watching_halt()
            self._stop_watching_halt = None


def _is_in_urgent_command() -> bool:
    return (command := current_command()) is not None and command.is_urgent
