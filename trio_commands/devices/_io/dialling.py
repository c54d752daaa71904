"""When to try to connect, and how long to let an attempt take. Attempts go one at a time.

The pause after a failure doubles, up to 2 s, or 0.5 s while a request waits. An attempt has at most
60 s.

An attempt may hang, as when the first packets were lost in an outage. So while a request waits, an
attempt that is overdue is cut off and started again. But the link may only have turned slow, so
each attempt that is cut off doubles the time that the next is allowed. Once an attempt has had the
whole `CONNECT_TIMEOUT` in vain, slowness is not the trouble, and the next is short again.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

import trio

from trio_commands._common.errors import describe
from trio_commands._common.workarounds.interruptions import raise_if_interrupted
from trio_commands.devices._io.driver import Driver
from trio_commands.devices._io.transports import Connect, Transport, open_transport
from trio_commands.devices._protocol.link import CUT

FIRST_BACKOFF = 0.1
MAX_BACKOFF = 2.0
BACKOFF_IN_DEMAND = 0.5
CONNECT_TIMEOUT = 60.0
SLACK = 3  # An attempt is overdue once it has taken this many times as long as the fastest.


class Dialler:
    def __init__(self, driver: Driver, connect: Connect) -> None:
        self._driver = driver
        self._core = driver.core
        self._recover_timeout = driver.core.settings.recover_timeout
        self._connect = connect
        self._demand = 0  # How many requests wait.
        self._backoff = FIRST_BACKOFF
        self._skips_backoff = True
        self._needs_demand = False
        self._tried_at = self._connected_at = -inf
        self._fastest = inf  # Seconds that the fastest successful attempt took.
        self._cut_offs = 0  # How many attempts in a row were cut off as overdue.
        self._attempt = trio.CancelScope()
        self._pause = trio.CancelScope()

    async def dial_first(self) -> Transport:
        with trio.move_on_after(CONNECT_TIMEOUT):
            return await self._open()
        raise TimeoutError(
            f"{self._driver.label}connecting took longer than {CONNECT_TIMEOUT:g} s: check the "
            "address, or give wait=False to keep trying in the background"
        )

    async def dial_until_connected(self) -> Transport:
        while True:
            await self._wait_for_backoff()
            if (transport := await self._try_once()) is not None:
                return transport

    @contextmanager
    def in_demand(self, *, at_once: bool) -> Iterator[None]:
        """While a request waits, pauses are shorter, and an overdue attempt is cut off.

        `at_once` is for an urgent request. It skips the pause, and allows the current attempt only
        the usual time, even if earlier attempts had earned it more.
        """
        self._demand += 1
        self._skips_backoff |= at_once
        allowed = min(self._usual_time, self._recover_timeout) if at_once else self._allowed_time
        self._attempt.deadline = min(self._attempt.deadline, self._tried_at + allowed)
        self._pause.cancel()
        try:
            yield
        finally:
            self._demand -= 1

    def skip_backoff(self) -> None:
        self._skips_backoff = True

    def dial_only_on_demand(self) -> None:
        self._needs_demand = True

    def note_ended(self, *, has_answered: bool) -> None:
        """If the connection that has ended had a reply, or lasted 2 s, the pause is short again."""
        self._tried_at = trio.current_time()
        if has_answered or self._tried_at >= self._connected_at + MAX_BACKOFF:
            self._backoff = FIRST_BACKOFF

    async def _wait_for_backoff(self) -> None:
        while True:
            pause = min(self._backoff, BACKOFF_IN_DEMAND) if self._demand else self._backoff
            pause = 0 if self._skips_backoff else pause
            is_pointless = self._core.link.phase is CUT or (self._needs_demand and not self._demand)
            due = inf if is_pointless else self._tried_at + pause
            with trio.move_on_at(due) as self._pause:
                await self._driver.state_changed.wait()
            if trio.current_time() >= due:
                self._skips_backoff = False
                self._backoff = min(2 * self._backoff, MAX_BACKOFF) if pause else self._backoff
                return

    @property
    def _usual_time(self) -> float:
        usual = self._recover_timeout if self._fastest == inf else SLACK * self._fastest
        return max(BACKOFF_IN_DEMAND, usual)

    @property
    def _allowed_time(self) -> float:
        return min(
            self._usual_time * (1 << self._cut_offs) if self._demand else inf, CONNECT_TIMEOUT
        )

    async def _try_once(self) -> Transport | None:
        self._tried_at = trio.current_time()
        try:
            with trio.move_on_after(self._allowed_time) as self._attempt:
                return await self._open()
            took = trio.current_time() - self._tried_at
            self._cut_offs = min(self._cut_offs + 1, 16) if round(took) < CONNECT_TIMEOUT else 0
            trouble = f"connecting took longer than {took:.3g} s"
        except Exception as error:
            raise_if_interrupted(error)
            self._cut_offs, trouble = 0, f"connecting failed with {describe(error)}"
        self._core.connect_failed(trouble)
        self._driver.logbook.log(logging.WARNING, "connect", trouble)
        return None

    async def _open(self) -> Transport:
        began_at = trio.current_time()
        transport = await open_transport(self._connect, self._driver.name)
        self._connected_at = trio.current_time()
        self._fastest = min(self._fastest, self._connected_at - began_at)
        self._cut_offs, self._skips_backoff = 0, False
        return transport
