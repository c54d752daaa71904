"""An urgent write cancels the earlier writes that it overtakes. No I/O here.

Otherwise a stop would pass a start that waits in the queue, and the drive would run:

    calls   speed = 1     speed = 0, urgent
    wire                  speed = 0             speed = 1

An earlier write can wait in many places: for room, in the queue, inside a block, or for a reply
that its unit owes. So nothing searches for it. Each write takes a number when it is called, and
checks just before it is sent whether an urgent write to its unit has taken a higher number.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from trio_commands import CommandCancelled, current_command
from trio_commands.devices import Device, DeviceState
from trio_commands.modbus._functions import BROADCAST


class WriteOrder:
    """The order in which the writes of one bus were called."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._numbers = itertools.count(1)
        self._newest_urgent: dict[int, int] = {}  # Its number, for each unit.

    def join(self, unit: int, *, is_urgent: bool) -> Callable[[], None]:
        """Call this as a write is called. It gives that write's `before_write`."""

        def check() -> None:
            command = current_command()
            assert command is not None
            if is_urgent or command.is_urgent:  # Perhaps through a command far outside it.
                self._newest_urgent[unit] = max(number, self._newest_urgent.get(unit, 0))
            elif self._newest_urgent and self._is_overtaken(unit, number):
                raise CommandCancelled(
                    f"{self._device.processor.name}: {command.name} was not sent, as it could have "
                    "undone a later, urgent write to that unit",
                    command,
                )

        number = next(self._numbers)
        if is_urgent:
            self._newest_urgent[unit] = number
        return check

    def _is_overtaken(self, unit: int, number: int) -> bool:
        """`on_connect` is spared, since it would run again, and then undo the urgent write."""
        units = self._newest_urgent if unit == BROADCAST else (unit, BROADCAST)
        is_older = any(self._newest_urgent.get(each, 0) > number for each in units)
        return is_older and self._device.state is not DeviceState.CONNECTING
