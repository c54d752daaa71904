"""The ways to get back in step, after a request has ended while its reply was owed."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

import trio

from trio_commands._common.callables import check_plain
from trio_commands._common.errors import CommandError
from trio_commands._common.quantities import check_duration
from trio_commands._common.yielding import let_others_catch_up
from trio_commands.devices._ledger import FrameTest, Reply, always
from trio_commands.devices._link import Link

_OTHER_CHOICES = (
    "If the reply may never come, choose resync=AwaitReply(lost_after=...), Marker(...), "
    "Reconnect() or Tagged(), or call device.assume_in_sync()"
)


class OutOfStep(CommandError):
    """The cause of a device's `RecoveryError`."""


class Resync:
    """The base of the strategies. They keep no state, so devices can share one."""

    async def _work_on_debt(self, link: Link) -> None:
        """Do something about the debt, or wait for news. Called until there is none."""
        raise NotImplementedError

    def _on_trouble(self, link: Link) -> None:
        """The connection has ended, or a write on it was cut."""

    def _explain(self) -> str:
        return f"the reply to an earlier request is still owed. {_OTHER_CHOICES}"


class AwaitReply(Resync):
    """Wait for the owed reply, and discard it.

    `lost_after` is your promise that no reply comes later than that after its request.
    """

    def __init__(self, *, lost_after: float = inf) -> None:
        self._lost_after = check_duration("lost_after", lost_after)

    async def _work_on_debt(self, link: Link) -> None:
        if self._lost_after == inf and link.ledger.has_unknown_debt:
            raise OutOfStep(
                "an unknown amount is owed, which waiting cannot clear: an exchange was cut short "
                f"with no is_last, or a connection ended in mid-frame. {_OTHER_CHOICES}"
            )
        with trio.move_on_at(self._give_up_at(link)[0]) as patience:
            await link.news.wait()
        if patience.cancelled_caught:
            await let_others_catch_up()  # A reply that came in time may not be read yet.
            when, may_be_the_reply = self._give_up_at(link)
            if link.ledger.has_debt and trio.current_time() >= when:
                link.forgive(unfinished_too=may_be_the_reply)

    def _give_up_at(self, link: Link) -> tuple[float, bool]:
        """When, and whether an unfinished frame may be half the reply. That gets time to end."""
        due = max((reply.written_at for reply in link.ledger.owed), default=0) + self._lost_after
        since = link.intake.unfinished_since
        if since is None or since > due:
            return due, False
        return max(due, since + self._lost_after), True


class Marker(Resync):
    """Send a request whose reply is unmistakable, and discard everything before that.

    `probe()` returns a payload with a fresh nonce, and a predicate for its reply.
    """

    def __init__(self, probe: Callable[[], tuple[bytes, FrameTest]]) -> None:
        check_plain("probe", probe)
        self._probe = probe

    async def _work_on_debt(self, link: Link) -> None:
        payload, is_marker = self._probe()
        data, connection = link.framing.encode(payload), link.connection
        if any(isinstance(reply, _MarkerReply) for reply in link.ledger.owed):
            link.intake.restart()  # Half a lost reply may be what spoilt the last marker.
        link.ledger.strike_out(None)
        link.ledger.owe(marker := _MarkerReply(None, is_marker, always), trio.current_time())
        await connection.write(data, link.watchdog)
        while marker in link.ledger.owed and connection.trouble is None:
            await link.news.wait()

    def _explain(self) -> str:
        return "the marker was not answered: check the probe, or raise recover_timeout"


class _MarkerReply(Reply):
    __slots__ = ()


class Reconnect(Resync):
    """Connect again. You promise that this is a new session: no gateway, and no serial port."""

    async def _work_on_debt(self, link: Link) -> None:
        link.start_new_session()

    def _on_trouble(self, link: Link) -> None:
        link.start_new_session()


class Tagged(Resync):
    """Replies carry their request's id, which each request's `accept` checks. Nothing waits."""

    async def _work_on_debt(self, link: Link) -> None:
        link.forgive(unfinished_too=False)
