"""Getting back in step with nothing but `*IDN?`. No I/O here.

An instrument answers in order, so its identity shows that all earlier replies have come or never
will. But each identity looks like every other, and an earlier probe's must not end the resync:

    us           P1   P2        Q    (timeout)  P3          P4
    instrument             id                        id          reply to Q   id
                           ^ P1's                    ^ P2's                   ^ P3's: in step

So we count. The probes that were unanswered when a query was written are *old*, until some query is
answered. An identity pays off one old probe, and another probe goes at once, since the old ones may
have been lost. With none old, the identity must belong to a probe from after the query.

Counting too many probes as old costs a round trip each. Counting too few gives a wrong answer.
"""

from __future__ import annotations

import enum

from trio_commands.scpi._replies import Reply

LONGEST_IDENTITY = 1024


class Verdict(enum.Enum):
    IN_STEP = enum.auto()
    PROBE_AGAIN = enum.auto()
    KEEP_WAITING = enum.auto()


class Probes:
    def __init__(self) -> None:
        self.identity: bytes | None = None
        self.resync: object = None  # Stands for the resync that is under way, if any.
        self._unanswered = self._old = 0
        self.learn_identity()

    def learn_identity(self) -> None:
        """It is the first reply that comes twice running, as another process may have left one."""
        self._repeats_needed = 2
        self._candidate: bytes | None = None
        self._repeats = 0

    def is_identity(self, reply: bytes) -> bool:
        return self.identity is not None and _without_header(reply) == self.identity

    def note_probe(self) -> None:
        self._unanswered += 1
        self.resync = self.resync or object()

    def judge(self, reply: Reply) -> Verdict:
        """A reply has come while a probe waits."""
        if self._repeats_needed:
            if not self._learn_from(reply):
                return Verdict.PROBE_AGAIN
        elif not self.is_identity(reply):  # An identity may be glued to a reply that is broken.
            may_hide_identity = reply.problem or reply.endswith(self.identity or ())
            return Verdict.PROBE_AGAIN if may_hide_identity else Verdict.KEEP_WAITING
        is_old = self._old > 0
        self.note_identity()
        if is_old:
            return Verdict.PROBE_AGAIN
        self.resync = None
        return Verdict.IN_STEP

    def note_identity(self) -> None:
        self._unanswered, self._old = max(0, self._unanswered - 1), max(0, self._old - 1)

    def note_query_answered(self) -> None:
        """Only for a query whose caller got the answer, as no probe can have followed that."""
        self._unanswered, self._old, self.resync = 0, 0, None

    def note_query_unanswered(self, *, is_probe: bool) -> None:
        self._unanswered += is_probe
        self._old = self._unanswered
        if self._repeats_needed:  # Its late reply could be the same as that of another query.
            self._repeats_needed += 1

    def _learn_from(self, reply: bytes) -> bool:
        """Only the last repeat pays off a probe, since another process may have left the first."""
        text = _without_header(reply)
        self._repeats = self._repeats + 1 if text is not None and text == self._candidate else 1
        self._candidate = text
        if is_sure := self._repeats >= self._repeats_needed:
            self.identity, self._repeats_needed = text, 0
        return is_sure


def _without_header(reply: bytes) -> bytes | None:
    return reply.removeprefix(b"*IDN ") if len(reply) <= LONGEST_IDENTITY else None
