"""The ways to get back in step after a request has ended while its reply was owed.

Each is plain data that the core consults. They keep no state, so devices can share one.
"""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from trio_commands._common.callables import check_plain
from trio_commands._common.quantities import check_duration

Probe = Callable[[], tuple[bytes, Callable[[bytes], object]]]


class Resync:
    """The base of `AwaitReply`, `Marker`, `Reconnect` and `Tagged`, for type annotations."""

    _lost_after = inf
    _probe: Probe | None = None
    _hangs_up = False
    _keeps_debts = True


class AwaitReply(Resync):
    """Wait for the owed reply, and discard it. This is the default.

    Args:
        lost_after: Your promise that no reply begins later than this after its request. Without
            it, a reply that never comes blocks the device until `Device.assume_in_sync`. A
            request whose watchdog is longer than the device's gets that much longer.
    """

    def __init__(self, *, lost_after: float = inf) -> None:
        self._lost_after = check_duration("lost_after", lost_after)


class Marker(Resync):
    """Send a request whose reply is unmistakable, and discard everything before that.

    It also probes on each new connection, after `on_connect`.

    Args:
        probe: Returns a payload with a fresh nonce, and a test that only its reply passes.
    """

    def __init__(self, probe: Probe) -> None:
        check_plain("probe", probe)
        self._probe = probe


class Reconnect(Resync):
    """Connect again. You promise that this is a new session: no gateway, and no serial port."""

    _hangs_up = True
    _keeps_debts = False


class Tagged(Resync):
    """Replies carry their request's id, which each request's `accept` checks. Nothing waits.

    You promise that no id is used again while a reply to it can still come. If ids are few, or
    are addresses, use `AwaitReply` with `tag_of` instead.
    """

    _keeps_debts = False
