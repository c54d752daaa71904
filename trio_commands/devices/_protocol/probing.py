"""When a `Marker`'s probe is due, and when to stop insisting on one. No I/O here."""

from __future__ import annotations

from math import inf

from trio_commands.devices._protocol.core import Core
from trio_commands.devices._protocol.ledger import OWED, Request
from trio_commands.devices._protocol.vocabulary import OPEN

REFUSALS_BEFORE_LOGIN = 2


class Prober:
    """A probe that is not answered is repeated after `recover_timeout`.

    While a reply is owed, it comes before `on_connect`. But a device may refuse it until it has had
    its login. So the login goes first after all, if the device has no old reply left to send: it
    was reset, or it answers probes with something else.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._refusals = 0  # In a row.
        self._follows_reset = False  # The last probe stands for debts that would be forgotten.

    @property
    def due_at(self) -> float:
        """When to call `probe`, if anybody waits for the device to be ready."""
        core = self._core
        is_wanted = core.is_out_of_step or (core.needs_probe and not core.needs_on_connect)
        if not core.has_marker or core.link is not OPEN or not is_wanted:
            return inf
        if any(request.stage is not OWED for request in core.ledger.requests()):
            return inf
        earlier = self._unanswered
        return -inf if earlier is None else earlier.made_at + core.settings.recover_timeout

    def probe(self, now: float, job: object = None) -> None:
        core, earlier = self._core, self._unanswered
        was_refused = earlier is not None and self._was_refused(earlier, now)
        self._refusals = self._refusals + 1 if was_refused and core.needs_on_connect else 0
        is_in_vain = self._refusals == REFUSALS_BEFORE_LOGIN or (earlier and self._follows_reset)
        if is_in_vain and core.needs_on_connect:
            return core.put_off_probe(now)
        self._follows_reset = all(debt.forget_at is not None for debt in core.ledger.requests())
        core.probe(now).job = job

    @property
    def _unanswered(self) -> Request | None:
        last = self._core.last_question
        return last if last is not None and last.is_probe and last.stage is OWED else None

    def _was_refused(self, probe: Request, now: float) -> bool:
        """Whether it drew some other frame at once, and then silence."""
        core = self._core
        soon = probe.made_at + min(core.settings.watchdog, (now - probe.made_at) / 2)
        has_drawn_a_frame = core.last_discard is not None and core.last_discard[0] > probe.mark
        return has_drawn_a_frame and core.heard_at <= soon
