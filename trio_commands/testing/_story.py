"""What was done to a run, in words for somebody who has only the failure to go by.

::

    The smallest run that failed, with its tasks in a random order:
      1. At 0.05 s, request 2 to the fake 'bath' got Drop()
           The request: b'OUT_MODE_05 1'
           The fault: the request is carried out, but its reply is lost
      2. At 1.05 s, the block at scenario (test_bath.py:14) was cancelled in the main task
           The main task was at back_off (bath.py:31), called from warm_up (bath.py:58)
    The last requests to the fake 'bath':
      Request 1, at 0.05 s: b'IN_PV_00'
      Request 2, at 0.05 s: b'OUT_MODE_05 1'
"""

from __future__ import annotations

from collections import defaultdict

import trio

from trio_commands.devices._protocol.errors import preview
from trio_commands.testing._fake_device import FakeDevice
from trio_commands.testing._faults import Fault
from trio_commands.testing._guest import is_abandoned

UNDISTURBED = "The undisturbed run failed"
MOST_DETAILS = 5
MOST_REQUESTS = 5
MOST_BYTES_IN_HEX = 16


class Story:
    """It ends where the run is given up: what the kit then does to end the tasks is left out."""

    def __init__(self) -> None:
        self._events: list[tuple[str, list[str]]] = []
        self._requests = defaultdict[FakeDevice, list[tuple[float, bytes]]](list)

    def tell(self, event: str, *details: str) -> list[str]:
        """Returns the list of details, to which more may be added."""
        told = list(details)
        if not is_abandoned():
            self._events.append((f"At {trio.current_time():g} s, {event}", told))
        return told

    def note_request(self, fake: FakeDevice, request: bytes, fault: Fault | None) -> None:
        if is_abandoned():
            return
        self._requests[fake].append((trio.current_time(), request))
        if fault is not None:
            event = f"request {len(self._requests[fake])} to {_called(fake)} got {fault}"
            meaning = str(fault.__doc__).partition("\n")[0].removesuffix(".")
            self.tell(event, f"the request: {_shown(request)}", f"the fault: {meaning.lower()}")

    def under(self, heading: str) -> str:
        """The whole text, for a note on an error."""
        lines = [f"{heading}:"] + ["  It had no cancellation, stall or fault"] * (not self._events)
        for number, (event, details) in enumerate(self._events, 1):
            lines.append(f"  {number}. {event}")
            lines += [f"       {text[0].upper()}{text[1:]}" for text in details[:MOST_DETAILS]]
            if len(details) > MOST_DETAILS:
                lines.append(f"       ... and {len(details) - MOST_DETAILS} more")
        for fake, requests in self._requests.items():
            lines.append(f"The last requests to {_called(fake)}:")
            for number, (time, request) in list(enumerate(requests, 1))[-MOST_REQUESTS:]:
                lines.append(f"  Request {number}, at {time:g} s: {_shown(request)}")
        return "\n".join(lines)


def _called(fake: FakeDevice) -> str:
    return "the fake" if fake.name is None else f"the fake {fake.name!r}"


def _shown(request: bytes) -> str:
    """Text as text, and a binary frame in hex, as a device's manual has it."""
    if all(32 <= byte < 127 or byte in b"\t\r\n" for byte in request):
        return preview(request)
    return request[:MOST_BYTES_IN_HEX].hex(" ") + " ..." * (len(request) > MOST_BYTES_IN_HEX)
