r"""What happens to debts when the device is reset, the connection is lost, or we close it.

None of those proves that an owed reply will never come, since a gateway or a USB adapter may still
hold that reply. So no debt is forgotten at once.

After a reset, each debt gets one more watchdog, or `lost_after` if that is longer:

    device              BOOT\n     21.5\n           the reply was in a buffer, and pays its debt
    us       T?    x               |      V?
                        |--- one watchdog ---|      otherwise the debt is forgotten here

A connection that ends in the middle of a frame *tears* that frame. A gateway may bring the rest on
the next connection, where it would look like a whole reply. That *tail* is a debt too:

    device   EVENT 2   ... connection lost ...   1.5\n
    us                                           |      V?        `1.5` must not answer V?

A lone tail is waited for during one watchdog of the new connection. But if a reply was owed as
well, nobody can tell which frames are the tail and which are the reply. The debt is then a *tail
and more*: it swallows every frame, until the device's `resync` gives it up.

A `Reconnect()` device owes nothing on a new connection. With ids or tags, a tail is no debt.

These cases remain, in which the bytes do not say what they are:

- If a reply was missing when the connection dropped, the device's next greeting can be mistaken for
  that reply.
- A tail can pass for a reply if it comes more than one watchdog into the next connection, or if it
  happens to hold a valid tag. So can a reply that is still later than its wait after a reset.
- A reply that comes while a serial port is closed is never seen, so it stays owed until
  `lost_after`.
"""

from __future__ import annotations

from math import inf

from trio_commands.devices._protocol.entries import DebtKind, Entry, Mailbox, Request
from trio_commands.devices._protocol.ledger import Ledger
from trio_commands.devices._protocol.reader import Reader
from trio_commands.devices._protocol.resync import OWE
from trio_commands.devices._protocol.vocabulary import Settings


class Outages:
    """The part of the ledger that moves the clocks of debts. It keeps no state of its own."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self._settings = settings
        self._ledger = ledger

    def note_reset(self, now: float) -> None:
        """Set when each debt is forgotten. A lone tail now waits as long as any other debt."""
        ledger = self._ledger
        for entry in ledger.entries():
            if entry.debt is not None:
                if entry.owes(DebtKind.TAIL):
                    entry.debt = entry.debt._replace(kind=DebtKind.TAIL_AND_MORE)
                entry.forget_at = now + ledger.expiry.after_reset
                ledger.set_timer(entry)

    def note_hang_up(self, now: float, reader: Reader, *, is_torn: bool) -> None:
        """Keep the debts for the next connection, and add a tail if a frame `is_torn`.

        A reply that had begun in time gets a whole `lost_after` from its last byte.
        """
        ledger = self._ledger
        for entry in ledger.entries():
            if reader.may_hold_reply(entry, ledger.expiry.due(entry)):
                entry.clock_from = max(entry.clock_from, reader.heard_at)
        if is_torn and self._settings.policy.missing is OWE and self._settings.tag_of is None:
            if is_only_tail := all(entry.owes(DebtKind.TAIL) for entry in ledger.entries()):
                ledger.forgive(now)
            ledger.owe_unknown(None, now, DebtKind.TAIL if is_only_tail else DebtKind.TAIL_AND_MORE)
        for tail in self._tails():
            tail.written_at = None  # With no connection, it can neither come nor be given up.

    def note_abandoned(self, entry: Entry) -> None:
        """If a lost connection failed this entry, a tail may be the rest of its reply.

        So if the entry had a longer watchdog than usual, the tail is waited for that much longer.
        """
        if entry.reply.error is not None and self._ledger.expiry.extra_time(entry):
            for tail in self._tails():
                self._ledger.outlast(tail, [tail, entry])

    def note_connected(self, now: float) -> None:
        """The wait for a tail starts now, however long the outage was."""
        self._ledger.note_connected()
        for tail in self._tails():
            if tail.owes(DebtKind.TAIL):
                tail.forget_at = now + self._settings.watchdog
            self._ledger.start_clock(tail, now)

    def bequests(self, now: float, *, is_torn: bool) -> list[tuple[Request, float]]:
        """The debts of a device that has closed, each with the time when it is to be given up.

        A request with no watchdog leaves a debt that never expires. That one gets `lost_after`.
        """
        expiry, left = self._ledger.expiry, []
        for entry in self._ledger.entries():
            ends_at = now + expiry.lost_after if (due := expiry.due(entry)) == inf else due
            left += [] if ends_at == inf else [(_tests_of(entry, is_torn), ends_at)]
        return left

    def inherit(self, request: Request, now: float, ends_at: float) -> None:
        """Take over a debt from the wire's last owner, to be given up at `ends_at`."""
        self._ledger.enter(entry := Entry(request, Mailbox(), mark=0, written_at=now), now)
        if (lost_after := self._ledger.expiry.lost_after) == inf:
            entry.forget_at = ends_at
        else:
            entry.written_at = ends_at - lost_after
        self._ledger.owe(entry, DebtKind.REPLY, now)

    def _tails(self) -> list[Entry]:
        return [e for e in self._ledger.lanes.get(None, ()) if e.debt and e.debt.is_tail]


def _tests_of(debt: Entry, is_torn: bool) -> Request:
    """What the wire's next owner needs to recognise this reply: its tag, `accept` and `is_last`.

    If an echo, a prompt or the tail of a torn frame may still come, those tests cannot tell where
    the reply ends. The next owner then gets the tag alone, and swallows all of that tag's frames
    until the debt expires.
    """
    request = debt.request
    if is_torn or debt.awaits_echo or request.conversation is not None:
        return Request(b"", request.tag)
    return Request(b"", request.tag, request.accept, request.is_last)
