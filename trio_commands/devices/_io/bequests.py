"""Debts that outlast their device, for whoever opens the same wire next in this process.

    first block    open   read 10?   x close
    next block                             open          read 20?
    unit                                            10            20
                                                    ^ pays the first block's debt

A cancelled block must end promptly, so it cannot wait for its late reply. Only debts that expire
are passed on, since any other could block the wire for as long as the process lives.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import trio

from trio_commands.devices._io.serial import Serial
from trio_commands.devices._protocol.core import Core
from trio_commands.devices._protocol.entries import Request
from trio_commands.devices._protocol.resync import OWE


class _Bequest(NamedTuple):
    wire: object
    request: Request
    ends_at: float
    now: Callable[[], float]  # Each run of Trio has a clock of its own.


_on_the_real_clock: list[_Bequest] = []
_in_this_run = trio.lowlevel.RunVar[list[_Bequest]]("bequests")


@contextmanager
def inheriting(core: Core, connect: object) -> Iterator[None]:
    """Take over the wire's debts for this block, and pass on those that are left at its end."""
    policy, clock = core.settings.policy, trio.lowlevel.current_clock()
    if policy.missing is not OWE:
        yield
        return
    address = os.path.realpath(str(connect)) if isinstance(connect, Serial) else connect
    wire, now = (address, core.settings.tag_of is None), clock.current_time
    _in_this_run.set(bequests := _in_this_run.get([]))
    if type(clock).__name__ == "SystemClock":  # A virtual clock stops when its run ends.
        bequests = _on_the_real_clock
    for bequest in list(bequests):
        if (left := bequest.ends_at - bequest.now()) <= 0 or bequest.wire == wire:
            with suppress(ValueError):  # Another thread was first.
                bequests.remove(bequest)
                if left > 0:
                    core.inherit(bequest.request, now(), now() + left)
    try:
        yield
    finally:
        debts = core.bequests(now(), is_torn=core.reader.has_unfinished)
        bequests += [_Bequest(wire, request, ends_at, now) for request, ends_at in debts]
