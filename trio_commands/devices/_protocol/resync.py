"""The ways to get back in step after a request has ended while its reply was owed.

Each is plain data that the core consults. They keep no state, so devices can share one.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from trio_commands._common.callables import check_plain
from trio_commands._common.quantities import check_duration

Probe = Callable[[], tuple[bytes, Callable[[bytes], object]]]


class Missing(enum.Enum):
    """What to do about a reply that is still missing when its caller goes."""

    OWE = enum.auto()  # It could pass for the next reply, so it becomes a debt.
    HANG_UP = enum.auto()
    FORGET = enum.auto()  # Its id tells it apart. It is a debt only to spare the device a backlog.


OWE, HANG_UP, FORGET = Missing


class Policy(NamedTuple):
    missing: Missing
    lost_after: float = inf
    probe: Probe | None = None


class Resync:
    """The base of `AwaitReply`, `Marker`, `Reconnect` and `Tagged`, for type annotations."""

    _policy: Policy


class AwaitReply(Resync):
    """Wait for the owed reply, and discard it. This is the default.

    Args:
        lost_after: Your promise that no reply begins later than this after the last byte of its
            request. Without it, a reply that never comes blocks the device until
            `Device.assume_in_sync`. A request whose watchdog is longer than the device's gets that
            much longer, and a frame that is still arriving is waited for. A reply that is owed when
            the device closes is then also awaited by the next to open its wire in this process.
    """

    def __init__(self, *, lost_after: float = inf) -> None:
        self._policy = Policy(OWE, check_duration("lost_after", lost_after))


class Marker(Resync):
    """Send a request whose reply is unmistakable, and discard everything before that reply.

    A probe that is not answered is repeated after `recover_timeout`. The device also probes on each
    new connection, after `on_connect`, in case another process has left a reply behind.

    Args:
        probe: Returns a payload with a fresh nonce, and a test that only its reply passes.
    """

    def __init__(self, probe: Probe) -> None:
        check_plain("probe", probe)
        self._policy = Policy(OWE, probe=probe)


class Reconnect(Resync):
    """Connect again. You promise that this is a new session: no gateway, and no serial port."""

    _policy = Policy(HANG_UP)


class Tagged(Resync):
    """Replies carry their request's id, which each request's `accept` checks.

    You promise that no id is used again while a reply to it can still come. If ids are few, or
    are addresses, use `AwaitReply` with `tag_of` instead.

    Args:
        lost_after: By default nothing waits for a missing reply. But a gateway that serves requests
            in turn builds up a backlog if we send more meanwhile. With this many seconds, counted
            from its request, a missing reply holds up ordinary requests until it comes or the
            device hangs up. Urgent requests and closing never wait. It needs `concurrency=1`.
    """

    def __init__(self, *, lost_after: float = 0) -> None:
        self._policy = Policy(FORGET, check_duration("lost_after", lost_after))


def policy_of(resync: object) -> Policy:
    if not isinstance(resync, Resync) or type(resync) is Resync:
        raise TypeError(
            f"resync must be AwaitReply(), Marker(probe), Reconnect() or Tagged(), not {resync!r}"
        )
    return resync._policy
