"""Making a transition, and telling listeners and observers about it in order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any

from trio_commands._common.errors import reraise
from trio_commands._common.events import Admission, Event, EventKind, Observer, call_observer
from trio_commands._processor.rules.job import Job, Listener, logger, subscribe
from trio_commands._processor.rules.state import FINISHED, PENDING, RUNNING, TRANSITIONS, State

_KINDS = {state: EventKind[state.name] for state in State}


class Publisher:
    """Makes and announces the transitions of one processor's jobs.

    In a *round*, every listener hears of one transition, and learns the new state by reading
    `command.state`. So a transition that a listener causes must wait for the round to end, or later
    listeners would never see the earlier state.
    """

    def __init__(self) -> None:
        self.listeners: dict[object, Listener] = {}
        self.observers: dict[object, Observer] = {}
        self.counts = dict.fromkeys(State, 0)
        self.may_be_heard = False  # Stays true for one round after the last subscriber has left.
        # Called with what a listener raises that is no `Exception`, such as `SystemExit`.
        self.pass_on: Callable[[BaseException], None] = reraise
        self._backlog: deque[tuple[Context, Job, State, Job | None]] = deque()
        self._in_round = False
        self._escaping: BaseException | None = None

    def add_listener(self, listener: Listener) -> Callable[[], None]:
        self.may_be_heard = True
        return subscribe(self.listeners, listener)

    def add_observer(self, observer: Observer) -> Callable[[], None]:
        self.may_be_heard = True
        return subscribe(self.observers, observer)

    def publish(
        self, job: Job, state: State, replaces: Job | None = None, tell: bool = True
    ) -> None:
        """Make a transition.

        If anyone may be listening, the transition gets a round. The round then calls this method
        again, with `tell=False`, to change the state.
        """
        if (self.may_be_heard or job.listeners) and tell:
            self._hold_rounds(job, state, replaces)
        elif state is not PENDING:
            assert state in TRANSITIONS[job.state], f"{job.state} cannot become {state}"
            job.state = state
            if state is not RUNNING:
                self.counts[state] += 1
                job.listeners = job.context = None
                if state is FINISHED:
                    job.command = None

    def report(self, job: Job, kind: EventKind, detail: Any) -> None:
        """Tell the observers about a job that has not ended yet."""
        if self.observers and not job.state.is_terminal:
            self.emit(job.event(kind, detail))

    def emit(self, event: Event) -> None:
        for observer in tuple(self.observers.values()):
            try:
                call_observer(observer, event)
            except BaseException as error:  # The other observers must still be called.
                self._escaping = error
        if self._escaping is not None and not self._in_round:
            self._let_escape(self._escaping)

    def _let_escape(self, escaping: BaseException) -> None:
        self._escaping = None
        self.pass_on(escaping)

    def _hold_rounds(self, job: Job, state: State, replaces: Job | None) -> None:
        if self._in_round:
            self._backlog.append((copy_context(), job, state, replaces))
            return
        self._in_round = self.may_be_heard = True
        try:
            self._announce(job, state, replaces)
            while self._backlog:
                context, *transition = self._backlog.popleft()
                context.run(self._announce, *transition)  # type: ignore[arg-type]
        finally:
            self._in_round = False
            self.may_be_heard = bool(self.listeners or self.observers)
        if self._escaping is not None:
            self._let_escape(self._escaping)

    def _announce(self, job: Job, state: State, replaces: Job | None) -> None:
        command = job.command
        event = job.event(_KINDS[state], _detail(job, state, replaces)) if self.observers else None
        audiences = [self.listeners]
        if state is not PENDING:
            if job.listeners:
                audiences.insert(0, job.listeners)
            self.publish(job, state, tell=False)
        if event is not None:
            self.emit(event)
        for audience in audiences:
            for ticket, listener in tuple(audience.items()):
                try:
                    if ticket in audience:
                        call_listener(listener, command)
                except BaseException as error:  # The other listeners must still be called.
                    self._escaping = error


def call_listener(listener: Callable[[Any], object], command: object) -> None:
    try:
        listener(command)
    except Exception:
        logger.exception("listener %r failed on %r", listener, command)


def _detail(job: Job, state: State, replaces: Job | None) -> object:
    if state is not PENDING:
        return None if state is RUNNING or state is FINISHED else job.error
    options = job.options
    return Admission(
        preempt=options.preempt,
        replaces=None if replaces is None else replaces.id,
        urgent=options.urgent,
        read_only=options.read_only,
        exclusive=options.is_exclusive,
        reserves=options.reserves,
        out_of_order=options.group is not None or options.passes_pause,
    )
