"""When a `Marker`'s probe is due, and when to stop insisting on one.

A *probe* is a request whose reply cannot be mistaken for any other. All that comes before that
reply is old, and is discarded. A probe that is not answered is repeated after `recover_timeout`.

While a reply is owed, the probe comes before `on_connect`. But a device may refuse all probes until
it has had its login:

    us       probe             probe             login
    device        "who?"            "who?"

Such a device has no old reply left to send, so after two refusals the login goes first after all.
After a reset, one unanswered probe is enough. That rule can be wrong in two ways:

- A device that ignores probes before its login, in silence, looks busy for ever. It needs
  `Reconnect()`.
- A busy device that happens to report progress just after each of two probes seems to refuse them.
  `on_connect` can then get the late reply.
"""

from __future__ import annotations

from math import inf

from trio_commands.devices._protocol.entries import DebtKind, Entry
from trio_commands.devices._protocol.ledger import Ledger
from trio_commands.devices._protocol.link import OPEN, Link
from trio_commands.devices._protocol.vocabulary import Settings

REFUSALS_BEFORE_LOGIN = 2


class Prober:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # The link's session at the last probe. In a new session, the next probe is due at once.
        self._session = -1
        self._refusals = 0  # In a row.
        # True if the device was reset after all the requests whose debts the last probe replaced.
        self._follows_reset = False

    def due_at(self, link: Link, ledger: Ledger) -> float:
        """When to probe, if anybody waits for the device. Never while a caller awaits a reply."""
        is_wanted = ledger.is_out_of_step or (link.needs_probe and not link.awaits_on_connect)
        if self._settings.policy.probe is None or link.phase is not OPEN or not is_wanted:
            return inf
        if any(entry.debt is None for entry in ledger.entries()):
            return inf
        earlier = self._unanswered(link, ledger)
        return -inf if earlier is None else earlier.made_at + self._settings.recover_timeout

    def _unanswered(self, link: Link, ledger: Ledger) -> Entry | None:
        """The last probe, unless anything has happened since that calls for another."""
        lane = ledger.lanes.get(None)
        is_current = self._session == link.session
        return lane[-1] if is_current and lane and lane[-1].owes(DebtKind.PROBE) else None

    def insists(self, link: Link, ledger: Ledger, heard_at: float, now: float) -> bool:
        """Call this when a probe is due. True to send it, and False if `on_connect` goes first."""
        earlier = self._unanswered(link, ledger)
        was_refused = earlier is not None and self._was_refused(earlier, ledger, heard_at, now)
        self._refusals = self._refusals + 1 if was_refused and link.awaits_on_connect else 0
        is_in_vain = self._refusals == REFUSALS_BEFORE_LOGIN or (earlier and self._follows_reset)
        if is_in_vain and link.awaits_on_connect:
            return False
        self._session = link.session
        self._follows_reset = all(entry.forget_at is not None for entry in ledger.entries())
        return True

    def note_banner(self) -> None:
        self._session = -1

    def _was_refused(self, probe: Entry, ledger: Ledger, heard_at: float, now: float) -> bool:
        """Whether the probe drew some other frame at once, and then silence."""
        soon = probe.made_at + min(self._settings.watchdog, (now - probe.made_at) / 2)
        has_drawn_a_frame = ledger.last_discard is not None and ledger.last_discard[0] > probe.mark
        return has_drawn_a_frame and heard_at <= soon
