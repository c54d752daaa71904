"""When a debt is given up as lost, and when a tag that keeps losing replies gets a rest.

Under `AwaitReply(lost_after=...)` a debt expires, unless its reply has begun to arrive:

    us       request      x                      next request
    device                ^ watchdog
                    |-------- lost_after -------|

After a reset, `forget_at` takes the place of `lost_after`. Only the oldest debt of a tag has a
timer, since replies come in order.

On a shared wire, each request to a dead unit would hold up the healthy units for a whole watchdog.
So from its third lost reply in a row, a tag *rests* after each loss: for 1 s, doubling up to 10 s,
until it answers. While it rests, its requests fail at once. They also fail at once while a third or
later reply in a row is missing, but not yet given up.

A debt that can never expire makes its tag *stuck* after `recover_timeout`. The requests of a stuck
tag fail at once too.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from math import inf
from typing import NamedTuple

from trio_commands._common.timers import Timers
from trio_commands.devices._protocol.entries import Entry
from trio_commands.devices._protocol.reader import Reader
from trio_commands.devices._protocol.resync import FORGET
from trio_commands.devices._protocol.vocabulary import Settings

LOSSES_BEFORE_REST = 3
FIRST_REST, LONGEST_REST = 1.0, 10.0
REMEMBER_LOSSES = 60.0


class Expiry:
    """The timers of the debts. Expiry reads entries, and changes none."""

    def __init__(self, settings: Settings) -> None:
        self.timers = Timers[Entry]()
        self.lost_after = lost_after = settings.policy.lost_after
        watchdog = settings.watchdog
        # How long a debt is still waited for after the device has been reset.
        self.after_reset = watchdog if lost_after == inf else max(watchdog, lost_after)
        self._settings = settings
        self._last_loss_at = -inf
        self._longest_wait = 0.0

    def extra_time(self, entry: Entry) -> float:
        """By how much the entry's watchdog was longer than the device's."""
        if self._settings.policy.missing is FORGET:
            return 0.0  # An id tells a later reply apart, so nothing is gained by waiting longer.
        return max(0.0, entry.deadline - (entry.made_at + self._settings.watchdog))

    def due(self, entry: Entry) -> float:
        """When the debt is to be given up, if no frame is arriving then."""
        if entry.written_at is None:
            return inf
        if entry.forget_at is not None:  # A debt that is behind may date from after the reset.
            return entry.forget_at + (self.extra_time(entry) if entry.is_behind else 0)
        return max(entry.written_at, entry.clock_from) + self.lost_after + self.extra_time(entry)

    def is_stuck(self, entry: Entry, now: float) -> bool:
        """Whether the debt cannot expire, and is so old that its tag should refuse requests."""
        return now >= self._stuck_at(entry) and self.due(entry) == inf

    def _stuck_at(self, entry: Entry) -> float:
        if entry.debt is None or self._settings.tag_of is None:
            return inf
        return entry.debt.since + self._settings.recover_timeout

    def set_timer(self, entry: Entry) -> None:
        if (due := self.due(entry)) == inf:
            due = self._stuck_at(entry)
        if due != inf:
            self.timers.set(entry, due)

    def pop_overdue(self, now: float, reader: Reader) -> Iterator[Entry]:
        """The debts that are now lost, or stuck. Any whose time has moved on gets a new timer.

        A reply that began in time is waited for until it has been silent for `lost_after`.
        """
        for entry in self.timers.pop_due(now):
            if (due := self.due(entry)) == inf:
                due = self._stuck_at(entry)
            elif reader.may_hold_reply(entry, due):
                due = max(due, reader.heard_at + self.lost_after)
            if now >= due:
                self._last_loss_at = self._last_loss_at if self.is_stuck(entry, now) else now
                yield entry
            elif due != inf:
                self.timers.set(entry, due)

    def recover_timeout_starts_at(self, since: float, first: Entry | None, reader: Reader) -> float:
        """When `recover_timeout` starts to count, for a request that has waited from `since`.

        The time that the debt `first` needs to expire does not count, or every request would fail
        whose `recover_timeout` is shorter than `lost_after`. But the start is put off only so far,
        or an endless reply, or a device that keeps rebooting, would keep a request waiting for
        ever.
        """
        start = self._last_loss_at
        if first is not None and first.debt is not None and (due := self.due(first)) != inf:
            self._longest_wait, start = 2 * self.after_reset + self.extra_time(first), due
            if reader.may_hold_reply(first, due):
                start = max(due, reader.began_at + self.lost_after)
        return min(max(since, start), since + self._longest_wait)


class Losses(NamedTuple):
    in_a_row: int
    last_at: float

    @property
    def rest_until(self) -> float:
        if (extra := self.in_a_row - LOSSES_BEFORE_REST) < 0:
            return -inf
        return self.last_at + min(FIRST_REST * 2 ** min(extra, 9), LONGEST_REST)


class Rests(OrderedDict[Hashable, Losses]):
    """The tags whose last reply was lost, the oldest loss first.

    Each new loss clears out the tags that have lost nothing for `REMEMBER_LOSSES` seconds.
    """

    def note_loss(self, tag: Hashable, now: float) -> None:
        self[tag] = Losses(self.pop(tag, Losses(0, now)).in_a_row + 1, now)
        while next(iter(self.values())).last_at < now - REMEMBER_LOSSES:
            self.popitem(last=False)

    def is_next_loss_a_rest(self, tag: Hashable) -> bool:
        return tag in self and self[tag].in_a_row + 1 >= LOSSES_BEFORE_REST

    def is_resting(self, tag: Hashable, now: float) -> bool:
        return tag in self and now < self[tag].rest_until
