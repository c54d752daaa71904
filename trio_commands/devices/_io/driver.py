"""The core's hands on one connection: reading, writing, the timer, and doing what it says.

Nothing is decided here. A write is tried at once, in its caller's task. Whatever has to wait is
left to the writer task, which no caller's cancellation and no Ctrl-C can reach.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import inf
from typing import Any, NoReturn

import trio
from trio.lowlevel import enable_ki_protection

from trio_commands._common.callables import check_plain
from trio_commands._common.errors import describe, reraise
from trio_commands._common.interruptions import raise_if_interrupted
from trio_commands._common.nurseries import BareNursery
from trio_commands._common.wakeup import Broadcast, Wakeup
from trio_commands._common.yielding import let_others_catch_up
from trio_commands._processor.supervision import (
    Cancellation,
    Job,
    Supervision,
    check_hashable,
    explain_timeout,
    running_job,
)
from trio_commands.devices._io.errors import ConnectionLost
from trio_commands.devices._io.events import Events
from trio_commands.devices._io.logbook import Logbook, wire_logger
from trio_commands.devices._io.transports import Transport
from trio_commands.devices._protocol.core import Action, Core
from trio_commands.devices._protocol.diagnosis import shown, sighting, why_refused, why_unanswered
from trio_commands.devices._protocol.errors import Broken, FramingError, OutOfStep
from trio_commands.devices._protocol.framing import check_bytes
from trio_commands.devices._protocol.ledger import ANY_TAG, QUEUED, Request
from trio_commands.devices._protocol.resync import Tagged
from trio_commands.devices._protocol.vocabulary import (
    READY,
    Cancel,
    Deliver,
    DeviceState,
    Fate,
    FrameTest,
    HangUp,
    Link,
    Report,
    Sent,
    Settings,
    TagState,
    Unblock,
)

MOST_CATCH_UP = 8 * 2**20  # More bytes than a kernel holds back. Past this, it is a flood.
URGENT_ATTEMPTS = 3
LONE_RUN = 32
MOST_JOINED = 64
UNADDRESSED = object()  # For a write that is addressed to no tag, if there are tags.
FOR_URGENT = Cancellation("was cancelled, as its reply could be confused with an urgent request's")


class Driver:
    """`transport` is None while there is no connection."""

    supervision: Supervision
    prepare: Callable[[Request, Job], Awaitable[None]]  # Waits until it may be written.
    pass_on: Callable[[SystemExit], None]  # Has the device's block raise it.

    def __init__(self, settings: Settings, name: str, *, joins_writes: bool) -> None:
        self.core = core = Core(settings)
        core.cutter.show = partial(shown, core)
        self.logbook = Logbook(name, self.core)
        self.log = self.logbook.log
        self.events = Events()
        self.changed = Broadcast()  # Woken after every input.
        self.state_changed = Broadcast()
        self.state_watchers: dict[Callable[[DeviceState], object], None] = {}
        self.transport: Transport | None = None
        self.hang_up: HangUp | None = None  # How the last connection ended.
        self.is_closing = False
        self.drained_at = -inf
        self.write_deadline = -inf
        self._settings = settings
        self._encode = settings.framing.encode
        self._joins_writes = joins_writes
        self._lone_requests = 0  # In a row.
        self._needs_accept = isinstance(settings.resync, Tagged)
        self._now = trio.lowlevel.current_clock().current_time
        self._taken: list[int] = []  # How much of this write `send_nowait` took, once it has.
        self._unsent: bytes | None = None
        self._has_sent_part = self._is_acting = False
        self._hurry_at = inf
        self._writer = Wakeup()
        self._connection = trio.CancelScope()
        self._alarm, self._alarm_at = trio.CancelScope(), inf

    def supervise(self, supervision: Supervision) -> None:
        self.supervision = self.logbook.supervision = supervision
        supervision.set_needs_recovery(True)

    @contextmanager
    def watching(self, watcher: Callable[[DeviceState], object]) -> Iterator[None]:
        self.state_watchers[watcher] = None
        self.state_changed.wake()  # Under Marker, somebody who waits is worth a probe.
        try:
            yield
        finally:
            del self.state_watchers[watcher]

    # Making requests. It comes before their turn, so that a bad one costs none.

    def make_request(
        self,
        payload: bytes,
        accept: FrameTest | None,
        is_last: FrameTest | None,
        tag: Hashable,
        *,
        raw: bool = False,
    ) -> Request:
        self._check_accept(accept)
        data = check_bytes("payload", payload) if raw else self._encode(payload)
        return Request(data, self._tag_for(payload, tag), accept, is_last)

    def make_send(self, payload: bytes, tag: Hashable, *, raw: bool = False) -> Request:
        data = check_bytes("payload", payload) if raw else self._encode(payload)
        request = Request(data, self._tag_for(payload, tag), None, None)
        request.expects_reply = False
        return request

    def make_listener(self) -> Request:
        """For whatever comes next, with any tag. Under `Tagged()`, only a greeting may."""
        if not self.core.needs_on_connect:
            self._check_accept(None)
        has_tags = self._needs_accept or self._settings.tag_of is not None
        return Request(None, ANY_TAG if has_tags else None, None, None)

    def _check_accept(self, accept: FrameTest | None) -> None:
        if accept is not None:
            check_plain("accept", accept)
        elif self._needs_accept:
            raise TypeError(
                "with resync=Tagged(), a request needs accept=, a test that a frame carries its "
                "id. If it has no reply, use device.send()"
            )

    def _tag_for(self, payload: bytes, tag: Hashable) -> Hashable:
        if (tag_of := self._settings.tag_of) is None:
            if tag is not None and tag is not UNADDRESSED:
                raise ValueError("tag= needs open_device(tag_of=...), to find it in the replies")
            return None
        check_hashable("a tag", tag := tag_of(payload) if tag is None else tag)
        return tag

    # The bodies of commands, under the names that those get

    @enable_ki_protection
    async def request(self, request: Request) -> None:
        await self.transact(request, running_job.get(), _is_answered)

    @enable_ki_protection
    async def send(self, request: Request) -> None:
        await self.transact(request, running_job.get(), is_sent)

    async def transact(
        self,
        request: Request,
        job: Job | None,
        is_done: Callable[[Request], bool],
        before_writing: Callable[[Request], None] | None = None,
    ) -> None:
        """Write a request, and wait until `is_done`. With no job, nothing is waited for first.

        An urgent one whose connection ends before a byte of it is written tries the next.
        """
        request.job, request.waiter = job, Broadcast()
        request.is_urgent = job is not None and job.options.urgent
        for attempt in range(URGENT_ATTEMPTS):
            try:
                if job is not None and not self._may_write_at_once(request):
                    await self.prepare(request, job)
                if before_writing is not None:
                    before_writing(request)
            except BaseException:
                self.core.cancel_rivals(request)
                self.act()
                raise
            if attempt:
                request.renew()
            try:
                self._submit(request)
                while request.error is None and not is_done(request):
                    await request.waiter.wait()
                if request.error is None:
                    if self.drained_at != -inf and is_done is is_sent:
                        await trio.sleep_until(request.written_at or 0)
                    return
            except SystemExit:
                with suppress(Exception):  # It may have landed in the core, and must stay an exit.
                    self._stop_waiting(request)
                raise
            except BaseException:
                self._stop_waiting(request)
                raise
            if not (request.is_urgent and request.went_nowhere and type(request.error) is Broken):
                break
        self._stop_waiting(request)
        raise_error(request)

    def _stop_waiting(self, request: Request) -> None:
        """The reply to an exchange's request is still the exchange's."""
        if request.exchange is None or request.stage is QUEUED:
            self.abandon(request)

    def abandon(self, request: Request) -> None:
        job, now = request.job, self._now()
        if job is not None and job.is_overdue():
            explain_timeout(job, why_unanswered(self.core, request))
        self.core.abandon(request, now, now if job is None else job.deadline)
        self.act()

    def _may_write_at_once(self, request: Request) -> bool:
        """The usual case: a command that has just got its turn, on a device that is ready."""
        core = self.core
        is_plain = request.exchange is None and not self.supervision.has_last
        return is_plain and core.state is READY and core.is_clear_for(request)

    # What the scheduler asks about a tag

    def is_blocked(self, group: Any) -> bool:
        ledger, (tag,) = self.core.ledger, group
        return tag in ledger.lanes and ledger.state_of(tag, self._now()) is TagState.BUSY

    def refusal(self, group: Any) -> OutOfStep | None:
        ledger, (tag,) = self.core.ledger, group
        is_healthy = tag not in ledger.lanes and tag not in ledger.losses
        why = None if is_healthy else why_refused(self.core, tag, self._now())
        return None if why is None else OutOfStep(why)

    # One connection

    def adopt(self, transport: Transport) -> None:
        self.transport, self._connection, self._unsent = transport, trio.CancelScope(), None
        self.core.sent_so_far = partial(self._sent, transport)
        self.core.connected(self._now(), may_be_dead=transport.is_tcp)
        self.act()

    async def serve(self, transport: Transport) -> None:
        """Until the core hangs up, or the device is closed."""
        with self._connection:
            async with BareNursery() as nursery:
                read_all = partial(self._read_all, transport)
                nursery.start_soon(self.outlast_exit, read_all, name="device reader")
                await self.outlast_exit(partial(self._write_all, transport))

    @enable_ki_protection
    async def outlast_exit(self, work: Callable[[], Awaitable[None]]) -> None:
        """A signal handler's `sys.exit` can land in any task, and `on_close` still needs ours."""
        while True:
            try:
                return await work()
            except SystemExit as exit:
                self.pass_on(exit)

    def close(self) -> None:
        if self.core.link is not Link.CLOSED:
            self.transport = None
            self._connection.cancel()
            self.core.close(self._now())
            self.act()
            self.events.close()

    def _lose(self, transport: Transport, error: Exception | None) -> None:
        raise_if_interrupted(error)
        if transport is not self.transport:
            return
        why = "the connection was closed by the device"
        if error is not None and not isinstance(error, trio.EndOfChannel):
            why = f"the connection was lost: {describe(error)}"
        if not self.core.has_answered and (seen := sighting(self.core, 0)):
            why += f". Before that, {seen}"
        lost = Broken(why)
        lost.__cause__ = error
        self.core.lost(self._now(), lost, self._sent(transport))
        self.act()

    # Reading

    @enable_ki_protection
    async def _read_all(self, transport: Transport) -> None:
        core, events = self.core, self.events
        while transport is self.transport:
            try:
                await transport.wait_readable()
            except Exception as error:  # Streams differ: a serial port raises a bare OSError.
                return self._lose(transport, error)
            while self._read_once(transport) and (core.backlog is not None or events.is_crowded):
                await self._let_others_run()

    def _read_once(self, transport: Transport) -> bool:
        """False if nothing has come."""
        core = self.core
        if transport is not self.transport:
            return False
        if core.backlog is not None:
            core.work_off(self._now())
        else:
            try:
                data = transport.receive_nowait()
            except BlockingIOError:
                return False
            except Exception as error:
                self._lose(transport, error)
                return True
            if not (data or transport.has_messages):
                self._lose(transport, None)
                return True
            core.is_watched = self._is_watched()
            core.received(data, self._now())
        self.act()
        return True

    async def _let_others_run(self) -> None:
        await trio.lowlevel.checkpoint()
        await self.events.let_reader_catch_up()

    async def _catch_up(self, is_in_a_hurry: Callable[[], bool]) -> bool:
        """Read all that has arrived. False if a flood or the hurry has cut that short."""
        limit = self.core.cutter.end + MOST_CATCH_UP
        while (transport := self.transport) is not None:
            if self._read_once(transport):
                await self._let_others_run()
            elif await transport.is_quiet():
                break
            if self.core.cutter.end > limit or is_in_a_hurry():
                return False
        return True

    # Writing

    def _submit(self, request: Request) -> None:
        core, transport = self.core, self.transport
        assert transport is not None
        core.submit(request, self._now())
        if request.is_urgent:
            self._hurry_at = min(self._hurry_at, self._now() + self._settings.gap)
        may_go = (not self._expects_company() or request.is_urgent) and len(core.outbox) == 1
        if may_go and transport.is_exact and not self._read_once(transport):
            self._start_write(transport, has_read_all=True)
        else:
            self._writer.wake()

    def _expects_company(self) -> bool:
        """Whether to leave a write to the writer task, which joins those of one tick.

        That detour costs a lone task a sixth of its time, so a run of lone requests ends it.
        """
        core = self.core
        is_lone = len(core.outbox) == 1 and not core.ledger.awaited
        self._lone_requests = self._lone_requests + 1 if is_lone else 0
        return self._joins_writes and self._lone_requests <= LONE_RUN

    async def _write_all(self, transport: Transport) -> None:
        core = self.core
        while transport is self.transport:
            if core.writing and self._unsent is None:  # An exit has cut `_start_write` short.
                data = b"".join(request.data or b"" for request in core.writing)
                self._note_taken(transport, data, self._now())
                self.act()
            if self._unsent is not None:
                await self._finish_write(transport, self._unsent)
                continue
            if core.outbox or core.backlog is not None:
                await self._wait_for_company()
                has_read_all = await self._catch_up(lambda: self._now() >= self._hurry_at)
                self._withdraw_cancelled()
                if self._start_write(transport, has_read_all) or core.backlog is not None:
                    continue
            await self._writer.wait()

    async def _wait_for_company(self) -> None:
        """Queued commands start one a tick, and their requests too are worth one write."""
        while self._joins_writes and self._hurry_at == inf and self.supervision.is_starting_more():
            size = len(self.core.outbox)
            for _ in range(2):  # It may run after us in its tick.
                await trio.lowlevel.checkpoint()
            if not size < len(self.core.outbox) < MOST_JOINED:
                return

    def _withdraw_cancelled(self) -> None:
        """A task that was cancelled may not have run yet, and its write must not go out."""
        for request in [r for r in self.core.outbox if r.waiter and not r.waiter.sleepers]:
            self.core.release(request, self._now())
        self.act()

    def _start_write(self, transport: Transport, has_read_all: bool) -> bool:
        core, now = self.core, self._now()
        if transport is not self.transport:
            return False
        if not core.writing:
            self._taken.clear()
        if (data := core.next_write(now, has_read_all=has_read_all)) is None:
            self.act()
            return False
        self._hurry_at, self._has_sent_part, transport.sent = inf, False, Sent.NOTHING
        batch = core.writing
        try:
            # `map` stores the count before a signal handler can run, whose `sys.exit` most often
            # lands just after a system call. The writer task then ends this write from it.
            self._taken.extend(map(transport.send_nowait, (data,)))
        except BlockingIOError:
            self._unsent = data
        except Exception as error:
            self._lose(transport, error)
        else:
            self._note_taken(transport, data, now)
        if self._is_watched():
            for request in batch:
                self.logbook.sent(request, now)
        self.act()
        return True

    def _note_taken(self, transport: Transport, data: bytes, now: float) -> None:
        if self._taken and self._taken[0] == len(data):
            self._note_written(transport, now)
        else:
            self._unsent, self._has_sent_part = data[sum(self._taken) :], any(self._taken)

    async def _finish_write(self, transport: Transport, rest: bytes) -> None:
        """Its deadline applies only once it has had to wait, so that it always gets its attempt."""
        jobs = [request.job for request in self.core.writing if isinstance(request.job, Job)]
        deadline = max([self._now() + self._settings.watchdog, *(job.deadline for job in jobs)])
        self.write_deadline = deadline
        with trio.CancelScope() as scope:
            try:
                await transport.send_rest(rest, lambda: setattr(scope, "deadline", deadline))
            except Exception as error:
                self._lose(transport, error)
        if transport is not self.transport:
            return
        self._unsent = None
        if scope.cancelled_caught:
            why = Broken("the device took no byte of the write in time")
            self.core.write_failed(self._now(), why, self._sent(transport))
        else:
            self._note_written(transport, self._now())
        self.act()

    def _sent(self, transport: Transport) -> Sent:
        sent = Sent.PART if self._has_sent_part else transport.sent
        return Sent.ALL_OR_NOTHING if transport.has_messages and sent is Sent.PART else sent

    def _note_written(self, transport: Transport, now: float) -> None:
        if transport.seconds_per_byte:
            size = sum(len(request.data or b"") for request in self.core.writing)
            self.drained_at = max(self.drained_at, now) + size * transport.seconds_per_byte
        self.core.wrote(now, max(now, self.drained_at))

    # The timer

    async def keep_time(self) -> None:
        core = self.core
        while True:
            with self._alarm:
                await trio.sleep_forever()
            await self._read_up_to(now := self._now())
            self._alarm, self._alarm_at = trio.CancelScope(), inf
            core.on_timer(now)
            self.act()
            self.state_changed.wake()  # Listening may have ended, with `on_connect` now due.

    async def _read_up_to(self, now: float) -> None:
        """A reply that came in time must be read before it is given up."""
        if self.core.ledger.next_timer <= now:
            await let_others_catch_up()
            await self._catch_up(lambda: False)
        else:
            await self._catch_up(lambda: self._now() >= now + self._settings.gap)

    # Doing what the core says

    def act(self) -> None:
        """Call this after each input. Listeners may call back in, so it keeps the order."""
        core = self.core
        if core.actions and not self._is_acting:
            self._is_acting = True
            try:
                while core.actions:
                    if type(action := core.actions.popleft()) is not Request:
                        self._do(action)
                    elif action.waiter is not None:
                        action.waiter.wake()
            finally:
                self._is_acting = False
        if core.deadline < self._alarm_at:
            self._alarm_at = self._alarm.deadline = core.deadline
        if core.outbox or core.writing or core.backlog is not None:
            self._writer.wake()
        if self.changed.sleepers:
            self.changed.wake()

    def _do(self, action: Action) -> None:
        match action:
            case Unblock(tag):
                self.supervision.unblock((tag,))
            case Deliver(event) if not self.events.put(event):
                text = "old events were dropped: read device.events faster"
                self.logbook.log(logging.WARNING, "events", text)
            case Report(_, fate, request):
                if fate is Fate.REPLY and request.is_probe:
                    self.supervision.settle()
                self.logbook.received(action, self._now())
            case Cancel(request) if isinstance(request.job, Job):
                request.job.cancel(FOR_URGENT)
            case HangUp():
                self.transport, self.hang_up = None, action
                self._connection.cancel()
            case DeviceState():
                self.supervision.set_needs_recovery(action is not READY)
                self.logbook.state_changed(action, self._now())
                self.state_changed.wake()
                for watcher in list(self.state_watchers):
                    watcher(action)

    def _is_watched(self) -> bool:
        return bool(self.supervision.observers) or wire_logger.isEnabledFor(logging.DEBUG)


def _is_answered(request: Request) -> bool:
    return request.is_answered


def is_sent(request: Request) -> bool:
    return request.is_sent


def is_unwinding(request: Request) -> bool:
    """Whether it was cancelled, and its task has yet to say so."""
    has_left = request.exchange is None and not request.waiter.sleepers
    return has_left or request.job.verdict is not None or request.job.is_overdue()


def raise_error(request: Request) -> NoReturn:
    """Raise what it failed with. Trouble with the connection is shared, so each gets a copy."""
    error, request.is_error_raised = request.error, True
    assert error is not None
    if isinstance(error, Broken):
        raise ConnectionLost(str(error)) from error.__cause__
    if isinstance(error, FramingError):
        raise FramingError(str(error)) from error.__cause__
    reraise(error)
