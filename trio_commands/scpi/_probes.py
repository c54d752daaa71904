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

The identity itself is learnt at each connection. Another program may have left replies behind, so
it is the first reply that comes twice running. With some instruments, none ever does:

    us           P1        P2        P3
    instrument      id  =>    id  =>    id  =>        a prompt follows each reply

So only a few probes are sent in answer to such surprises. After that, the device sends one for
each `recover_timeout`.
"""

from __future__ import annotations

import enum
from collections import deque

from trio_commands.scpi._messages import IDENTIFY
from trio_commands.scpi._replies import Reply

LONGEST_IDENTITY = 1024
MOST_PROBES_IN_VAIN = 16


class Verdict(enum.Enum):
    IN_STEP = enum.auto()
    PROBE_AGAIN = enum.auto()
    KEEP_WAITING = enum.auto()


class Probes:
    def __init__(self, *, expects_echo: bool) -> None:
        self.identity: bytes | None = None
        self.surprises = deque[bytes](maxlen=4)  # The starts of the last few, for an error.
        self._expects_echo = expects_echo  # Then the device takes out the echoes of our own writes.
        self._unanswered = self._old = 0
        self.learn_identity()

    def learn_identity(self) -> None:
        self._repeats_needed = 2
        self._candidate: bytes | None = None
        self._repeats = 0
        self._in_vain = 0  # The probes that have followed a surprise, since the last identity.
        self._was_surprised = False  # Since the last probe.
        self.has_heard_echo = False  # Then we learn nothing, or each query would get its own echo.

    def is_identity(self, reply: bytes) -> bool:
        return self.identity is not None and _without_header(reply) == self.identity

    def note_probe(self) -> None:
        self._unanswered += 1
        self._in_vain += self._was_surprised
        self._was_surprised = False

    def judge(self, reply: Reply) -> Verdict:
        """A reply has come while a probe waits."""
        if self._repeats_needed:
            if not self._learn_from(reply):
                return self._try_again(reply, is_surprise=self._repeats == 1)
        elif not self.is_identity(reply):
            if reply.problem or reply.endswith(self.identity or ()):
                return self._try_again(reply, is_surprise=True)  # The identity may be glued to it.
            return Verdict.KEEP_WAITING
        is_old = self._old > 0
        self.note_identity()
        return Verdict.PROBE_AGAIN if is_old else Verdict.IN_STEP

    def _try_again(self, reply: bytes, *, is_surprise: bool) -> Verdict:
        if is_surprise:
            self._was_surprised = True
            self.surprises.append(reply[:80])
        return Verdict.PROBE_AGAIN if self._in_vain < MOST_PROBES_IN_VAIN else Verdict.KEEP_WAITING

    def note_identity(self) -> None:
        self._unanswered, self._old = max(0, self._unanswered - 1), max(0, self._old - 1)
        self._in_vain = 0

    def note_query_answered(self) -> None:
        """Only for a query whose caller got the answer, as no probe can have followed that."""
        self._unanswered = self._old = 0

    def note_query_unanswered(self, *, is_probe: bool) -> None:
        self._unanswered += is_probe
        self._old = self._unanswered
        if self._repeats_needed:  # Its late reply could be the same as that of another query.
            self._repeats_needed += 1

    def _learn_from(self, reply: bytes) -> bool:
        """Only the last repeat pays off a probe, since another process may have left the first."""
        is_echo = reply.endswith(IDENTIFY.encode())
        self.has_heard_echo |= is_echo and not self._expects_echo
        text = None if is_echo or self.has_heard_echo else _without_header(reply)
        self._repeats = self._repeats + 1 if text is not None and text == self._candidate else 1
        self._candidate = text
        if is_sure := self._repeats >= self._repeats_needed:
            self.identity, self._repeats_needed = text, 0
        return is_sure


def _without_header(reply: bytes) -> bytes | None:
    return reply.removeprefix(b"*IDN ") if len(reply) <= LONGEST_IDENTITY else None
