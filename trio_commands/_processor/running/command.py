"""`Command`: one operation, and all that users can do with it."""

from __future__ import annotations

import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, cast

import outcome
import trio
from trio.lowlevel import current_task, disable_ki_protection, enable_ki_protection

from trio_commands._common.callables import check_plain
from trio_commands._common.errors import CommandAborted
from trio_commands._common.events import EventKind, Progress
from trio_commands._common.quantities import check_duration
from trio_commands._common.trio_thread import current_trio_thread
from trio_commands._common.workarounds.wakeup import Wakeup
from trio_commands._processor.rules.job import (
    EXECUTING,
    NEW,
    ON_REQUEST,
    Cancellation,
    Failure,
    Job,
    running_job,
)
from trio_commands._processor.rules.options import NO_OPTIONS
from trio_commands._processor.rules.publisher import Publisher, call_listener
from trio_commands._processor.rules.state import (
    ABORTED,
    CANCELLED,
    FINISHED,
    RUNNING,
    WATCHDOG,
    State,
)

T = TypeVar("T")
ATTRIBUTE_OPTIONS = ("watchdog", "delay_before_next")

# Held while a job gets its processor, since another thread may cancel or abort it meanwhile.
submitting = threading.RLock()


class _Name:
    """`Command.name`: the option if one was given, else the class's own name for its commands."""

    def __init__(self, default: str | None = None) -> None:
        self._default = default

    def __get__(self, command: Command[Any] | None, owner: type) -> str:
        if command is not None:
            return command._job.options.name or self._default or command._default_name()
        # Otherwise a dataclass would take this descriptor for the default of its `name` field.
        if self._default is None:
            raise AttributeError("name")
        return self._default


class Command(Generic[T]):
    """One operation, used once. Subclass it and define `async def on_execute(self) -> T`.

    A subclass may be a dataclass, and need not call `super().__init__()`. A copy of a command is
    a new command::

        class Fetch(Command[list[int]]):
            watchdog = 10

            async def on_execute(self):
                return await read_samples()

    Attributes:
        name: What errors, logs and timelines call the command.
        watchdog: Overrides the processor's watchdog. Setting this attribute while the command runs
            resets the watchdog.
        delay_before_next: Overrides the processor's delay, and may be set until the command ends.
            An option of the same name overrides each of these three attributes.
    """

    __slots__ = ("__weakref__", "_job")
    _job: Job
    watchdog: float
    delay_before_next: float
    if TYPE_CHECKING:
        name: str
    else:
        name = _Name()

        def __setattr__(self, name, value):
            if name in ATTRIBUTE_OPTIONS and value is not None and self._job.phase is not NEW:
                self._job.call_soon(_set_option, self._job, name, check_duration(name, value))
            super().__setattr__(name, value)

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        command = super().__new__(cls)
        command._renew()
        return command

    def __init__(self) -> None:
        """Without an `__init__`, stray arguments would be accepted in silence."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(name := vars(cls).get("name"), str):
            cls.name = _Name(name)  # type: ignore[assignment]

    def __getstate__(self) -> object:
        """A copy is a new command. If the copy shared the job, it would run the original."""
        attributes, slots = cast(Any, super().__getstate__())
        return attributes, {name: value for name, value in slots.items() if name != "_job"}

    def __repr__(self) -> str:
        job = self._job
        doing = job.state.name
        if job.state is RUNNING:
            doing += f" for {job.owner.now() - job.since:.3g} s"
        elif job.phase is NEW and job.verdict is None:
            doing += ", not submitted"
        return f"<Command {job.options.name or self.name!r}: {doing}>"

    async def on_execute(self) -> T:
        """The work. Returning succeeds, and raising fails."""
        raise NotImplementedError

    def on_post_processing(self) -> Awaitable[None] | None:
        """Override this hook, plain or async, to run after success and before `FINISHED` shows.

        The hook is shielded, and has a fresh watchdog. If the hook raises, the command ends as
        `ABORTED`. If the hook runs out of time, the command ends as `WATCHDOG`.
        """

    def on_reset(self) -> None:
        """Called by a `CommandPool` each time that it hands this command out."""

    @property
    def state(self) -> State:
        """The command's state. A terminal state shows only once the body has unwound."""
        return self._job.state

    @property
    def started(self) -> bool:
        """Whether the command has started. Work that never started can safely be submitted anew."""
        return self._job.has_started

    @property
    def is_urgent(self) -> bool:
        """True if submitted as urgent, or nested in an urgent command or in `on_close`."""
        return self._job.options.urgent

    @property
    def deadline(self) -> float:
        """When the command times out, on Trio's clock: by `start_within`, then by its watchdog."""
        return self._job.deadline

    @property
    def cancel_requested(self) -> bool:
        """Whether the body should stop. Code that cannot await should poll this property.

        It is true as soon as the command times out, or any thread cancels or halts the command. It
        is also true after `abort`, until the body has unwound.
        """
        job = self._job
        if job.verdict is ABORTED:
            return job.state is RUNNING
        if job.verdict is not None:
            return job.verdict is CANCELLED or job.verdict is WATCHDOG
        if job.sent is not None or (job.phase is not NEW and job.owner.halts(job)):
            return True  # Another thread asked, and the Trio thread has not acted on that yet.
        return job.is_overdue() or (running_job.get() is job and _is_cancelled_from_outside())

    @property
    def late_outcome(self) -> outcome.Outcome[T] | None:
        """What the body returned or raised after the command's ending was decided, or None.

        A late error is also logged, unless it is a `CommandCancelled` from a cancelled command.
        """
        return self._job.late_outcome

    @property
    def outcome(self) -> outcome.Outcome[T] | None:
        """What `unwrap` would do, or None before the end."""
        job = self._job
        if not job.state.is_terminal:
            return None
        if job.state is FINISHED:
            return outcome.Value(job.result)
        return outcome.Error(job.error)

    def unwrap(self) -> T:
        """Return the command's value or raise its error, as often as you like.

        Raises:
            trio.WouldBlock: The command has not ended yet.
            CommandCancelled: The command was cancelled, preempted, replaced or halted.
            CommandTimeoutError: The command passed its watchdog, `time_limit` or `start_within`.
            Exception: Whatever the body raised, or `abort` was given.
        """
        if not self._job.state.is_terminal:
            raise trio.WouldBlock(f"{self!r} has not ended; `await command.wait()` first")
        return self._job.unwrap()  # type: ignore[no-any-return]

    @enable_ki_protection
    async def wait(self) -> State:
        """Wait for the command to end, and return its terminal state.

        Any number of tasks may wait. Cancelling a wait does not cancel the command.

        Raises:
            RuntimeError: The caller is inside a command of the same processor, so would deadlock.
        """
        job = self._job
        if job.state.is_terminal:
            await trio.lowlevel.checkpoint()
            return job.state
        if job.phase is not NEW:
            owner = job.owner
            owner.trio_thread.require(
                "command.wait", "the future from processor.enqueue_from_thread"
            )
            owner.refuse_deadlock(current_task(), f"command {job.name!r}", job)
        trio_thread, wakeup = current_trio_thread(), Wakeup()
        remove = job.when_ended(lambda: trio_thread.call(wakeup.wake))
        try:
            while not job.state.is_terminal:
                await wakeup.wait()
        finally:
            remove()
        return job.state

    @enable_ki_protection
    def add_listener(self, listener: Callable[[Self], object]) -> Callable[[], None]:
        """Hear of each transition. If the command has ended, the listener is called at once.

        The rules of `CommandProcessor.add_listener` apply here too.

        Args:
            listener: A plain function of the command, called on the Trio thread. Its error is
                logged, and changes nothing.

        Returns:
            A function that removes the listener.

        Raises:
            RuntimeError: The command was submitted already, and this is not its Trio thread.
        """
        check_plain("a listener", listener)
        job = self._job
        if job.state.is_terminal:
            call_listener(listener, self)
            return lambda: None
        if job.phase is not NEW:
            owner = job.owner
            owner.trio_thread.require("command.add_listener")
        return job.listen(listener)

    def cancel(self) -> None:
        """End the command as `CANCELLED`, unless its ending is decided. Works from any thread."""
        _send_signal(self._job, CANCELLED, ON_REQUEST)

    def abort(self, error: Exception | None = None) -> None:
        """End the command as `ABORTED`, unless its ending is decided. Works from any thread.

        Args:
            error: What `unwrap` is to raise. By default, `CommandAborted`.
        """
        if not isinstance(error, Exception):
            reason = "" if error is None else f": {error!r}"
            error = CommandAborted(
                f"command {self._job.options.name or self.name!r} was aborted{reason}", self
            )
        _send_signal(self._job, ABORTED, Failure(error, error.__traceback__))

    def reset_watchdog(self, seconds: float | None = None) -> None:
        """A heartbeat: start the watchdog again, within `time_limit`. Works from any thread.

        Args:
            seconds: The new interval, from now on. By default, the interval stays the same.
        """
        if seconds is not None:
            check_duration("seconds", seconds)
        if self._job.state is RUNNING:
            self._feed_watchdog(seconds)

    def report_progress(self, done: float, total: float) -> None:
        """Tell the processor's observers how far the work has come. Works from any thread.

        Args:
            done: How much is done, in any unit.
            total: How much there is in all.
        """
        if (job := self._job).state is RUNNING:
            job.call_soon(job.owner.report, job, EventKind.PROGRESS, Progress(done, total))

    def _feed_watchdog(self, seconds: float | None) -> None:
        self._job.call_soon(self._job.reset_watchdog, seconds)

    def _default_name(self) -> str:
        return type(self).__name__

    def _renew(self) -> None:
        # Not a plain assignment, which a frozen dataclass would refuse.
        object.__setattr__(self, "_job", Job(self, NO_OPTIONS, None, None, None))

    @disable_ki_protection
    async def _perform(self) -> T:
        return await self.on_execute()

    def _hook_after(self, verdict: State | None) -> Callable[[], object] | None:
        if verdict is FINISHED and type(self).on_post_processing is not Command.on_post_processing:
            return self.on_post_processing
        return None


def current_command() -> Command[Any] | None:
    """The command that this code runs in, or None. Also works in child tasks and threads."""
    job = running_job.get()
    return job.command if job is not None and job.state is RUNNING else None


@enable_ki_protection
def _send_signal(job: Job, verdict: State, failure: Failure | Cancellation) -> None:
    with submitting:
        if job.verdict is not None:
            return
        if is_new := job.phase is NEW:
            job.decide(verdict, failure)
        elif job.sent is None and not job.options.is_final:
            job.sent = verdict, failure
    if is_new:
        Publisher().publish(job, verdict)
    else:
        job.call_soon(_deliver_signal, job)


def _deliver_signal(job: Job) -> None:
    if job.sent is None:
        return
    if job.phase is NEW:  # The job's submission was undone meanwhile.
        _send_signal(job, *job.sent)
    else:
        job.signal(*job.sent)


def _set_option(job: Job, name: str, seconds: float) -> None:
    """Honour an attribute that was set after the command was submitted."""
    if name in job.options.keywords:
        return
    if name == "watchdog" and job.phase is EXECUTING:
        job.command._feed_watchdog(seconds)
    else:
        job.options = job.options.replaced(**{name: seconds})


def _is_cancelled_from_outside() -> bool:
    """Ask Trio, since a cancel scope around `run` cancels the body without telling the job."""
    if trio.lowlevel.in_trio_task():
        return trio.current_effective_deadline() <= trio.current_time()
    try:
        trio.from_thread.check_cancelled()
    except trio.Cancelled:
        return True
    except RuntimeError:  # Not one of Trio's threads.
        pass
    return False
